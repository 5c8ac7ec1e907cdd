"""Load a mixture-of-experts model, swap its experts for FP8 ones, and stream an answer.

python examples/generate.py ["a prompt"] [--model NAME] [--eager]
"""

import argparse

import torch
from transformers import AutoModelForCausalLM, AutoTokenizer

import moefp8
from moefp8.cli.devices import describe_path
from moefp8.cli.streaming import TimedStreamer


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("prompt", nargs="?", default="In one sentence, why is the sky blue?")
    parser.add_argument("--model", default="ibm-granite/granite-3.1-1b-a400m-instruct")
    parser.add_argument("--max-new-tokens", type=int, default=48)
    parser.add_argument("--eager", action="store_true", help="skip moefp8.optimize")
    args = parser.parse_args()

    device = "cuda" if torch.cuda.is_available() else "cpu"
    if device == "cpu":  # its many small steps all stall if one thread has to share a core
        torch.set_num_threads(max(1, torch.get_num_threads() - 1))
    tokenizer = AutoTokenizer.from_pretrained(args.model)
    model = AutoModelForCausalLM.from_pretrained(args.model, device_map=device)
    before = model.get_memory_footprint()
    moefp8.replace_experts(model)
    after = model.get_memory_footprint()
    if not args.eager:
        moefp8.optimize(model)  # on a GPU, generate now decodes from CUDA graphs

    chat = [{"role": "user", "content": args.prompt}]
    inputs = tokenizer.apply_chat_template(
        chat, add_generation_prompt=True, return_dict=True, return_tensors="pt"
    ).to(device)
    if device == "cuda":  # the first call compiles, or loads what an earlier run compiled
        model.generate(**inputs, min_new_tokens=2, max_new_tokens=2)

    print(f"\n> {args.prompt}\n")
    streamer = TimedStreamer(tokenizer)
    model.generate(**inputs, max_new_tokens=args.max_new_tokens, streamer=streamer)

    print(f"\nMemory: {before / 2**20:,.0f} MiB before, {after / 2**20:,.0f} MiB after")
    print(f"Speed:  {streamer.speed()}")
    print(f"Path:   {describe_path(model.device)}")


if __name__ == "__main__":
    main()
