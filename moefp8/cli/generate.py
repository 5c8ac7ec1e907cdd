"""`moefp8 generate`: the answer goes to standard output, and the figures to standard error."""

import argparse
import sys
import time

import torch
from transformers import TextStreamer

from moefp8.cli.devices import choose_device_map, describe_path
from moefp8.hf import from_pretrained
from moefp8.hf.source import Source
from moefp8.layers import FP8Experts


def run(args: argparse.Namespace) -> int:
    device_map = choose_device_map(args.device)
    if str(device_map) == "cpu":  # its many small steps all stall if one thread has to share a core
        torch.set_num_threads(max(1, torch.get_num_threads() - 1))
    source = Source(args.model, {"revision": args.revision})
    source.granularities()
    tokenizer = source.tokenizer(args.trust_remote_code)
    if tokenizer.chat_template and not args.raw:
        chat = [{"role": "user", "content": args.prompt}]
        inputs = tokenizer.apply_chat_template(
            chat, add_generation_prompt=True, return_dict=True, return_tensors="pt"
        )
    else:
        inputs = tokenizer(args.prompt, return_tensors="pt", return_token_type_ids=False)
    if not inputs.input_ids.numel():
        raise ValueError("the prompt is empty")
    model = from_pretrained(
        args.model, revision=args.revision, device_map=device_map, dtype=args.dtype
    )

    streamer = TextStreamer(
        tokenizer, skip_prompt=True, skip_special_tokens=True, clean_up_tokenization_spaces=False
    )
    start = time.perf_counter()
    tokens = model.generate(
        **inputs.to(model.device), max_new_tokens=args.max_new_tokens, streamer=streamer
    )
    seconds = time.perf_counter() - start

    count = tokens.shape[1] - inputs.input_ids.shape[1]
    devices = {m.down_proj.device for m in model.modules() if isinstance(m, FP8Experts)}
    paths = {describe_path(device) for device in devices if device.type != "meta"}
    if any(device.type == "meta" for device in devices):
        paths.add("offloaded experts, which are slow")
    print(
        f"Weights: {model.get_memory_footprint() / 2**20:,.0f} MiB\n"
        f"Speed:   {count / seconds:.1f} tokens/s ({count} tokens, with the prompt and warm-up)\n"
        f"Path:    {'; '.join(sorted(paths))}",
        file=sys.stderr,
    )
    return 0
