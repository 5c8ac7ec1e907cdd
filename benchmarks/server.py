"""Decoding through `moefp8 serve`, beside `generate` on the same model. It needs the serve extra.

python benchmarks/server.py [MODEL] [--tokens N]

Both give the same greedy answer, and the prompt's time is taken off.
"""

import argparse
import contextlib
import re
import signal
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable, Iterator
from pathlib import Path

CHAT = [{"role": "user", "content": "Write a very long story about a lighthouse, in ten chapters."}]
SHORT = 8


@contextlib.contextmanager
def started(*arguments: object, patience: float = 600) -> Iterator[Callable[[], str]]:
    """Runs a server on a free port of this machine. Gives a function that waits for its address."""
    command = [sys.executable, "-m", "moefp8", "serve", *map(str, arguments), "--port", "0"]
    with tempfile.NamedTemporaryFile() as file:
        process = subprocess.Popen(command, stdout=file, stderr=file)

        def address() -> str:
            end = time.monotonic() + patience
            while not (found := re.search(r"running on (\S+)", log := Path(file.name).read_text())):
                if process.poll() is not None or time.monotonic() > end:
                    raise RuntimeError(f"the server did not start:\n{log}")
                time.sleep(0.2)
            return found[1]

        try:
            yield address
        finally:
            process.send_signal(signal.SIGINT)
            try:
                process.wait(60)
            finally:
                process.kill()


def rate(answer: Callable[[int], int], tokens: int) -> float:
    """`answer` takes a limit, and returns how many tokens it made."""

    def timed(limit: int) -> tuple[float, int]:
        start, count = time.perf_counter(), answer(limit)
        return time.perf_counter() - start, count

    (short, few), (long, many) = (min(timed(n) for _ in range(3)) for n in (SHORT, SHORT + tokens))
    return (many - few) / (long - short)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("model", nargs="?", default="ibm-granite/granite-3.1-1b-a400m-instruct")
    parser.add_argument("--tokens", type=int, default=256)
    args = parser.parse_args()

    with started(args.model) as address:  # it loads and compiles while this process does
        import openai
        import torch
        from transformers import AutoTokenizer

        import moefp8

        device = "cuda" if torch.cuda.is_available() else "cpu"
        model = moefp8.optimize(moefp8.from_pretrained(args.model, device_map=device))
        inputs = AutoTokenizer.from_pretrained(args.model).apply_chat_template(
            CHAT, add_generation_prompt=True, return_dict=True, return_tensors="pt"
        )
        inputs = inputs.to(device)

        def generated(limit: int) -> int:
            tokens = model.generate(**inputs, max_new_tokens=limit, do_sample=False).cpu()
            return tokens.shape[1] - inputs.input_ids.shape[1]

        generated(SHORT)
        chats = openai.OpenAI(base_url=f"{address()}/v1", api_key="none").chat.completions
        request = {"model": args.model, "messages": CHAT, "temperature": 0}

        def whole(limit: int) -> int:
            return chats.create(**request, max_tokens=limit).usage.completion_tokens

        def streamed(limit: int) -> int:
            more = {"stream": True, "stream_options": {"include_usage": True}}
            *_, last = chats.create(**request, max_tokens=limit, **more)
            return last.usage.completion_tokens

        def unparsed(limit: int) -> int:
            """Without the client's own work for each piece."""
            more = {"max_tokens": limit, "stream": True, "stream_options": {"include_usage": True}}
            with chats.with_streaming_response.create(**request, **more) as response:
                return int(re.findall(rb'"completion_tokens": ?(\d+)', response.read())[-1])

        ways = {"generate": generated, "served": whole, "streamed": streamed, "unparsed": unparsed}
        for name, answer in ways.items():
            print(f"{name}: {rate(answer, args.tokens):.0f} tokens a second", flush=True)


if __name__ == "__main__":
    main()
