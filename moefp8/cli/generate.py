"""`moefp8 generate`: the answer goes to standard output, and the figures to standard error."""

import argparse
import sys

from moefp8.cli import answering
from moefp8.cli.conversation.template import Template, has_template
from moefp8.cli.devices import describe_path
from moefp8.cli.text import decoded
from moefp8.layers import QuantizedExperts


def run(args: argparse.Namespace) -> int:
    prompt = _prompt(args.prompt)
    tokenizer = answering.load_tokenizer(args)
    worded = not args.raw and has_template(tokenizer)
    if worded:
        tokens = Template(tokenizer, args.system).tokens([("user", prompt)])
    elif args.system is not None:
        raise ValueError("--system needs a chat template, and this model has none")
    else:
        tokens = tokenizer(prompt, return_tensors="pt").input_ids
    answerer = answering.Answerer(args, tokenizer, tokens)
    if not (worded or args.raw):
        print(
            "moefp8: this model has no chat template, so it continues the prompt", file=sys.stderr
        )
    model, answer = answerer.model, answerer.answer(tokens)
    if answer.cut:
        print(f"moefp8: {answer.cut}", file=sys.stderr)

    devices = {m.down_proj.device for m in model.modules() if isinstance(m, QuantizedExperts)}
    paths = {describe_path(device) for device in devices if device.type != "meta"}
    if any(device.type == "meta" for device in devices):
        paths.add("offloaded experts, which are slow")
    print(
        f"Weights: {model.get_memory_footprint() / 2**20:,.0f} MiB\n"
        f"Speed:   {answer.speed}\n"
        f"Path:    {'; '.join(sorted(paths))}",
        file=sys.stderr,
    )
    return 0


def _prompt(argument: str | None) -> str:
    if argument is not None and argument != "-":
        return argument
    if sys.stdin is None or (argument is None and sys.stdin.isatty()):
        raise ValueError("give a prompt, as an argument or on standard input")
    # The line end that `echo` and editors add is no part of the prompt.
    prompt = decoded(sys.stdin.buffer.read(), "standard input").removesuffix("\n")
    if not prompt.strip():
        raise ValueError("the prompt is empty: standard input holds no text")
    return prompt
