"""The `moefp8` command."""

import argparse
import importlib
import sys
from collections.abc import Sequence
from pathlib import Path

from moefp8 import __version__
from moefp8.kernels.runtime import support

DTYPES = ("bfloat16", "float16", "float32")
INTERRUPTED = 130


def main(argv: Sequence[str] | None = None) -> int:
    args = _parser().parse_args(argv)
    try:
        # Each command is imported alone, since most of them import transformers.
        return importlib.import_module(f"moefp8.cli.{args.command}").run(args)
    except (OSError, ValueError, RuntimeError) as error:
        if args.traceback:
            raise
        print(f"moefp8: error: {error}", file=sys.stderr)
        return 1
    except KeyboardInterrupt:
        print("\nmoefp8: interrupted", file=sys.stderr)
        return INTERRUPTED


def _count(text: str) -> int:
    if not text.isdecimal() or not int(text):
        raise argparse.ArgumentTypeError(f"must be a whole number above 0, got {text!r}")
    return int(text)


def _parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(
        prog="moefp8", description="Run the experts of mixture-of-experts models in FP8."
    )
    parser.add_argument("--version", action="version", version=f"moefp8 {__version__}")
    commands = parser.add_subparsers(dest="command", required=True)

    def command(name: str, summary: str, model: str | None = None) -> argparse.ArgumentParser:
        sub = commands.add_parser(name, help=summary, description=summary)
        sub.add_argument("model", metavar="MODEL", nargs=model, help="a hub name or a folder")
        sub.add_argument("--revision", help="a branch, tag or commit on the hub")
        sub.add_argument("--traceback", action="store_true", help="show where an error arose")
        return sub

    generate = command("generate", "answer a prompt with FP8 experts")
    generate.add_argument("prompt")
    generate.add_argument("--max-new-tokens", type=_count, default=128, help="default: 128")
    generate.add_argument("--raw", action="store_true", help="skip the model's chat template")
    generate.add_argument("--dtype", choices=DTYPES, help="of the other layers")

    convert = command("convert", "write an FP8 checkpoint from a BF16 one")
    convert.add_argument("destination", metavar="DESTINATION", help="a new or empty folder")
    convert.add_argument(
        "--linears", action="store_true", help="quantise attention and dense layers too"
    )

    precompile = command("precompile", "fill the kernel cache for a model, with or without a GPU")
    precompile.add_argument("--arch", default=support.ARCH, choices=list(support.LOOPS))
    precompile.add_argument("--dtype", choices=DTYPES, help="that the model will run in")

    check = command("check", "say which path runs here, test it, and time a model's layer", "?")
    check.add_argument(
        "--tokens", type=_count, nargs="+", metavar="N", help="the token counts to time"
    )
    check.add_argument(
        "--accuracy", action="store_true", help="compare MODEL's predictions in FP8 and in BF16"
    )
    check.add_argument("--text", type=Path, metavar="FILE", help="your own text for --accuracy")
    check.add_argument(
        "--against", metavar="MODEL", help="the BF16 original, for --accuracy on an FP8 checkpoint"
    )
    for sub in (generate, check):
        sub.add_argument("--device", help="such as cpu or cuda:1. Default: the GPUs, if any")
        sub.add_argument(
            "--trust-remote-code", action="store_true", help="run the tokenizer's own code"
        )
    return parser
