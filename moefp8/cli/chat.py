"""`moefp8 chat`: a conversation in the terminal. Only the answers go to standard output."""

import argparse
import contextlib
import importlib
import signal
import sys
from collections.abc import Iterator

from moefp8.cli import answering
from moefp8.cli.conversation.limits import TooLong
from moefp8.cli.conversation.template import Message, Template, has_template
from moefp8.cli.text import decoded

HELP = (
    "Ctrl-C stops an answer. /clear forgets the conversation, /help says this, "
    "and /exit or Ctrl-D ends it."
)


def run(args: argparse.Namespace) -> int:
    tokenizer = answering.load_tokenizer(args)
    if not has_template(tokenizer):
        raise ValueError(f"{args.model} has no chat template: use moefp8 generate")
    template = Template(tokenizer, args.system)
    answerer = answering.Answerer(args, tokenizer, template.tokens([("user", "Hello")]))
    messages: list[Message] = []
    _note(HELP)
    for line in _lines():
        command = line.strip()
        if command == "/exit":
            break
        try:
            if command == "/help":
                _note(HELP)
            elif command == "/clear":
                messages = []
                answerer.memory.clear()
            elif command:
                messages = _turn(answerer, template, [*messages, ("user", line)])
        except TooLong as error:
            _note(f"moefp8: {error}. Write less, or /clear the conversation.")
        except KeyboardInterrupt:
            print(flush=True)
            _note("[stopped, and the question is forgotten]")
    return 0


def _turn(answerer: answering.Answerer, template: Template, asked: list[Message]) -> list[Message]:
    """The messages with their answer."""
    tokens = template.tokens(asked)
    with _interruption() as interrupted:
        answer = answerer.answer(tokens, stopped=lambda: bool(interrupted))
    remarks = "stopped" if interrupted else answer.cut, answer.speed
    _note(f"[{'; '.join(filter(None, remarks))}]")
    return [*asked, ("assistant", answer.text)]


def _lines() -> Iterator[str]:
    if not sys.stdin.isatty():
        # Line by line, so that a program can wait for each answer. Only the first has a BOM.
        for line in sys.stdin.buffer:
            yield from decoded(line, "standard input", ("utf_8",)).removesuffix("\n").split("\n")
        return
    with contextlib.suppress(ImportError):
        importlib.import_module("readline")  # gives `input` editing and a history
    while True:
        try:
            if sys.stdout.isatty():
                yield input("> ")
            else:
                print("> ", end="", file=sys.stderr, flush=True)
                yield input()
        except KeyboardInterrupt:
            _note(f"\n{HELP}")
        except EOFError:
            return _note("")


@contextlib.contextmanager
def _interruption() -> Iterator[list[bool]]:
    """A list that Ctrl-C fills, so that the answer ends between two steps. A second one raises."""
    interrupted: list[bool] = []

    def note(*unused: object) -> None:
        if interrupted:
            raise KeyboardInterrupt
        interrupted.append(True)

    before = signal.signal(signal.SIGINT, note)
    try:
        yield interrupted
    finally:
        signal.signal(signal.SIGINT, before)


def _note(text: str) -> None:
    print(text, file=sys.stderr, flush=True)
