"""Load a mixture-of-experts model, swap its experts for FP8 ones, and stream an answer.

python examples/generate.py ["a prompt"] [--model NAME]
"""

import argparse
import time

import torch
from transformers import AutoModelForCausalLM, AutoTokenizer, TextStreamer

import moefp8
from moefp8.cli.devices import describe_path


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("prompt", nargs="?", default="In one sentence, why is the sky blue?")
    parser.add_argument("--model", default="ibm-granite/granite-3.1-1b-a400m-instruct")
    parser.add_argument("--max-new-tokens", type=int, default=48)
    args = parser.parse_args()

    device = "cuda" if torch.cuda.is_available() else "cpu"
    if device == "cpu":  # its many small steps all stall if one thread has to share a core
        torch.set_num_threads(max(1, torch.get_num_threads() - 1))
    tokenizer = AutoTokenizer.from_pretrained(args.model)
    model = AutoModelForCausalLM.from_pretrained(args.model, device_map=device)
    before = model.get_memory_footprint()
    moefp8.replace_experts(model)
    after = model.get_memory_footprint()

    chat = [{"role": "user", "content": args.prompt}]
    inputs = tokenizer.apply_chat_template(
        chat, add_generation_prompt=True, return_dict=True, return_tensors="pt"
    ).to(device)
    if device == "cuda":  # the first call compiles the kernels, or loads them from the cache
        model.generate(**inputs, max_new_tokens=2)

    print(f"\n> {args.prompt}\n")
    streamer = TextStreamer(
        tokenizer, skip_prompt=True, skip_special_tokens=True, clean_up_tokenization_spaces=False
    )
    start = time.perf_counter()
    tokens = model.generate(**inputs, max_new_tokens=args.max_new_tokens, streamer=streamer)
    seconds = time.perf_counter() - start

    count = tokens.shape[1] - inputs.input_ids.shape[1]
    print(f"\nMemory: {before / 2**20:,.0f} MiB before, {after / 2**20:,.0f} MiB after")
    print(f"Speed:  {count / seconds:.1f} tokens/s ({count} tokens, the prompt's time included)")
    print(f"Path:   {describe_path(model.device)}")


if __name__ == "__main__":
    main()
