"""Time `generate` before and after `moefp8.optimize`.

python examples/fast_generate.py ["a prompt"] [--model NAME]

Eager decoding waits for Python at every layer. A CUDA graph runs a whole step in one launch.
"""

import argparse
import time

import torch
from transformers import AutoTokenizer

import moefp8


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("prompt", nargs="?", default="Explain how a rainbow forms.")
    parser.add_argument("--model", default="ibm-granite/granite-3.1-1b-a400m-instruct")
    parser.add_argument("--max-new-tokens", type=int, default=128)
    args = parser.parse_args()

    device = "cuda" if torch.cuda.is_available() else "cpu"
    if device == "cpu":
        print("There is no GPU, and optimize changes nothing on a CPU: both runs will be eager.")
    tokenizer = AutoTokenizer.from_pretrained(args.model)
    model = moefp8.from_pretrained(args.model, device_map=device)
    chat = [{"role": "user", "content": args.prompt}]
    inputs = tokenizer.apply_chat_template(
        chat, add_generation_prompt=True, return_dict=True, return_tensors="pt"
    ).to(device)

    for label in ("Eager", "Compiled"):
        if label == "Compiled":
            moefp8.optimize(model)
        model.generate(**inputs, max_new_tokens=args.max_new_tokens)  # the first call compiles
        start = time.perf_counter()
        tokens = model.generate(**inputs, max_new_tokens=args.max_new_tokens)
        answer = tokens[0, inputs.input_ids.shape[1] :].tolist()
        print(f"{label}: {len(answer) / (time.perf_counter() - start):.1f} tokens/s")
    print(tokenizer.decode(answer, skip_special_tokens=True, clean_up_tokenization_spaces=False))


if __name__ == "__main__":
    main()
