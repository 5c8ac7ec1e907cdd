"""Generate with the experts spread over several processes, each answering its own prompt.

torchrun --standalone --nproc-per-node 2 examples/expert_parallel.py [PROMPT ...] [--model NAME]
"""

import argparse
import os

import torch
import torch.distributed as dist
from transformers import AutoTokenizer

import moefp8

PROMPTS = ["Name the capital of Japan.", "In one sentence, why is the sky blue?"]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("prompts", nargs="*", default=PROMPTS, help="dealt out to the ranks")
    parser.add_argument("--model", default="ibm-granite/granite-3.1-1b-a400m-instruct")
    parser.add_argument("--max-new-tokens", type=int, default=48)
    args = parser.parse_args()
    if "LOCAL_RANK" not in os.environ:
        parser.error("start this with torchrun")

    # NCCL needs a GPU for each process. Gloo runs on CPUs, and lets processes share a GPU.
    gpus, device = torch.cuda.device_count(), torch.device("cpu")
    if gpus:
        device = torch.device("cuda", int(os.environ["LOCAL_RANK"]) % gpus)
        torch.cuda.set_device(device)
    dist.init_process_group("nccl" if gpus >= int(os.environ["LOCAL_WORLD_SIZE"]) else "gloo")
    rank = dist.get_rank()

    tokenizer = AutoTokenizer.from_pretrained(args.model)
    model = moefp8.from_pretrained(args.model, device_map=device, expert_parallel=True)

    prompt = args.prompts[rank % len(args.prompts)]
    chat = [{"role": "user", "content": prompt}]
    inputs = tokenizer.apply_chat_template(
        chat, add_generation_prompt=True, return_dict=True, return_tensors="pt"
    ).to(device)
    tokens = model.generate(**inputs, max_new_tokens=args.max_new_tokens)
    answer = tokenizer.decode(tokens[0, inputs.input_ids.shape[1] :], skip_special_tokens=True)

    share = next(m.share for m in model.modules() if isinstance(m, moefp8.ExpertParallel))
    print(
        f"Rank {rank} on {device}: experts {share[0]} to {share[-1]}, "
        f"{model.get_memory_footprint() / 2**20:,.0f} MiB of weights\n> {prompt}\n{answer}\n",
        flush=True,
    )
    dist.destroy_process_group()


if __name__ == "__main__":
    main()
