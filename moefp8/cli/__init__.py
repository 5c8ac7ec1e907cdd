"""The `moefp8` command."""

import argparse
import contextlib
import importlib
import math
import os
import sys
from collections.abc import Callable, Sequence
from pathlib import Path

from moefp8 import __version__
from moefp8.core.formats import FORMATS, PRECISIONS
from moefp8.kernels.runtime import support
from moefp8.offload.budget import size_of

DTYPES = ("bfloat16", "float16", "float32")
INTERRUPTED, PIPE_CLOSED = 130, 141  # as a shell reports SIGINT and SIGPIPE


def main(argv: Sequence[str] | None = None) -> int:
    args = _parser().parse_args(argv)
    try:
        # Each command is imported alone, since most of them import transformers.
        status = importlib.import_module(f"moefp8.cli.{args.command}").run(args)
        print(end="", flush=True)
        return status
    except BrokenPipeError:  # its reader, such as `head`, has seen enough
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())  # Python flushes it at exit
        return PIPE_CLOSED
    except Exception as error:
        if args.traceback:
            raise
        # Files that load can still trip the model's own code, which may raise anything.
        foreseen = isinstance(error, OSError | ValueError | RuntimeError)
        message = error if foreseen else f"{error!r} (--traceback shows where it arose)"
        print(f"moefp8: error: {message}", file=sys.stderr)
        return 1
    except KeyboardInterrupt:
        print("\nmoefp8: interrupted", file=sys.stderr)
        return INTERRUPTED


def _count(text: str) -> int:
    if not text.isdecimal() or not int(text):
        raise argparse.ArgumentTypeError(f"must be a whole number above 0, got {text!r}")
    return int(text)


def _text(text: str) -> str:
    try:
        text.encode()
    except UnicodeEncodeError:  # Python keeps bytes that it cannot decode as surrogates
        raise argparse.ArgumentTypeError(f"must be {sys.getfilesystemencoding()} text") from None
    return text


def _name(text: str) -> str:
    if not text:  # a shell's unset variable, which would pass for no name or for this folder
        raise argparse.ArgumentTypeError("must not be empty")
    return text


def _size(text: str) -> int:
    try:
        return size_of("it", text)
    except ValueError as error:
        raise argparse.ArgumentTypeError(str(error)) from None


def _number(kind: type, allowed: Callable[[float], bool], wanted: str) -> Callable[[str], float]:
    def parse(text: str) -> float:
        with contextlib.suppress(ValueError):
            if allowed(value := kind(text)):
                return value
        raise argparse.ArgumentTypeError(f"must be {wanted}, got {text!r}")

    return parse


def _add_answer_options(sub: argparse.ArgumentParser, tokens: int) -> None:
    whole = _number(int, lambda n: 0 <= n < 2**63, "a whole number from 0 to 2^63 - 1")
    temperature = _number(float, lambda t: 0 <= t < math.inf, "a number, 0 or above")
    share = _number(float, lambda p: 0 < p <= 1, "a number above 0 and at most 1")
    add = sub.add_argument
    add("--max-new-tokens", type=_count, default=tokens, metavar="N", help=f"default: {tokens}")
    add("--temperature", type=temperature, metavar="T", help="0 always takes the likeliest token")
    add("--top-p", type=share, metavar="P", help="sample from the likeliest tokens that sum to P")
    add("--top-k", type=whole, metavar="K", help="sample from the K likeliest tokens, or 0 for all")
    add("--seed", type=whole, metavar="N", help="makes sampling repeatable")


def _parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(
        prog="moefp8", description="Run the experts of mixture-of-experts models in FP8 or 4 bits."
    )
    parser.add_argument("--version", action="version", version=f"moefp8 {__version__}")
    commands = parser.add_subparsers(dest="command", required=True)

    def command(name: str, summary: str, model: str | None = None) -> argparse.ArgumentParser:
        sub = commands.add_parser(name, help=summary, description=summary)
        about = "a hub name or a folder"
        sub.add_argument("model", type=_name, metavar="MODEL", nargs=model, help=about)
        sub.add_argument("--revision", help="a branch, tag or commit on the hub")
        sub.add_argument("--traceback", action="store_true", help="show where an error arose")
        return sub

    generate = command("generate", "answer a prompt with quantised experts")
    # Not nargs="?", with which argparse would miss a prompt that comes after an option.
    prompt = generate.add_argument(
        "prompt", type=_text, metavar="[PROMPT]", help="default: standard input"
    )
    prompt.required = False
    chat = command("chat", "hold a conversation in the terminal")
    wording = generate.add_mutually_exclusive_group()
    wording.add_argument("--raw", action="store_true", help="skip the model's chat template")
    for group in (wording, chat):
        group.add_argument("--system", type=_text, metavar="TEXT", help="a system message")
    _add_answer_options(generate, tokens=128)
    _add_answer_options(chat, tokens=2048)

    serve = command("serve", "run an OpenAI endpoint, on transformers' own server")
    port = _number(int, lambda n: 0 <= n < 2**16, "a whole number from 0 to 65535")
    serve.add_argument("--host", default="127.0.0.1", help="default: this machine alone")
    serve.add_argument("--port", type=port, default=8000, help="default: 8000. 0 takes a free one")
    answering = generate, chat, serve
    for sub in answering:
        sub.add_argument("--dtype", choices=DTYPES, help="of the other layers")
        about = "start sooner and decode slowly: compile nothing"
        sub.add_argument("--eager", action="store_true", help=about)

    convert = command("convert", "write a quantised checkpoint from a BF16 one")
    convert.add_argument(
        "destination", type=_name, metavar="DESTINATION", help="a new or empty folder"
    )
    convert.add_argument(
        "--linears", action="store_true", help="put attention and dense layers in FP8 too"
    )

    precompile = command("precompile", "fill the kernel cache for a model, with or without a GPU")
    precompile.add_argument("--arch", default=support.ARCH, choices=list(support.LOOPS))
    precompile.add_argument("--dtype", choices=DTYPES, help="that the model will run in")

    check = command("check", "say which path runs here, test it, and time a model's layer", "?")
    check.add_argument(
        "--tokens", type=_count, nargs="+", metavar="N", help="the token counts to time"
    )
    check.add_argument(
        "--accuracy", action="store_true", help="compare MODEL's predictions with BF16's"
    )
    check.add_argument("--text", type=Path, metavar="FILE", help="your own text for --accuracy")
    check.add_argument(
        "--against",
        type=_name,
        metavar="MODEL",
        help="the BF16 original, for --accuracy on a quantised checkpoint",
    )
    for sub in (*answering, check):
        sub.add_argument("--device", help="such as cpu or cuda:1, or auto for all the GPUs")
        about = "such as 40GB: what the experts may take of the GPU. Default: what is free"
        sub.add_argument("--expert-memory", type=_size, metavar="SIZE", help=about)
        sub.add_argument(
            "--trust-remote-code", action="store_true", help="run the tokenizer's own code"
        )
    plain = ", ".join(name for name in FORMATS if "-" not in name)
    for sub in (*answering, check, precompile, convert):
        about = f"what float experts become: {plain}. Default: fp8"
        sub.add_argument("--format", choices=list(FORMATS), metavar="FORMAT", help=about)
        about = "experts modules that stay floats, such as '*.layers.0.*'. It may be repeated"
        sub.add_argument("--exclude", action="append", default=[], metavar="PATTERN", help=about)
        if sub is not convert:
            about = "of the experts' products: bf16 leaves activations unquantised"
            sub.add_argument("--precision", choices=PRECISIONS, help=about)
    return parser
