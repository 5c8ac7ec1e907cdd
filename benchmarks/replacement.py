"""The offloading cache's hit rates on a trained router, beside other policies. It needs no GPU."""

import argparse
from collections import OrderedDict
from pathlib import Path

import torch
from torch import Tensor

import moefp8
from moefp8.diagnostics import accuracy
from moefp8.hf.source import Source
from moefp8.offload import twins

GRANITE = "ibm-granite/granite-3.1-1b-a400m-instruct"


@torch.no_grad()
def routing(model: torch.nn.Module, tokens: Tensor) -> Tensor:
    """The ids [layers, tokens, top_k] that each layer is given."""
    chosen: list[Tensor] = []
    layers = [m for m in model.modules() if isinstance(m, moefp8.QuantizedExperts)]
    hooks = [m.register_forward_pre_hook(lambda _, args: chosen.append(args[1])) for m in layers]
    model(tokens[None], logits_to_keep=1)
    for hook in hooks:
        hook.remove()
    return torch.stack(chosen)


def ours(ids: Tensor, experts: int, slots: int) -> float:
    counts = torch.zeros(2, dtype=torch.int64)
    for layer in ids:
        places, scores = torch.arange(experts).int(), torch.zeros(experts).int()
        for token in layer:
            twins.choose(token, places, scores, counts, 0, slots, False)
    return 1 - int(counts[1]) / int(counts[0])


def least_recently_used(ids: Tensor, experts: int, slots: int) -> float:
    hits = 0
    for layer in ids.tolist():
        held = OrderedDict.fromkeys(range(slots))
        for token in layer:
            hits += sum(expert in held for expert in token)
            for expert in token:
                held[expert] = None
                held.move_to_end(expert)
            while len(held) > slots:
                held.popitem(last=False)
    return hits / ids.numel()


def fixed(ids: Tensor, experts: int, slots: int) -> float:
    return float((ids < slots).float().mean())


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--model", default=GRANITE)
    parser.add_argument(
        "--text", type=Path, default=Path(accuracy.__file__).with_name("sample.txt")
    )
    parser.add_argument("--tokens", type=int, default=1024)
    args = parser.parse_args()
    tokens = Source(args.model).tokenizer()(args.text.read_text(), return_tensors="pt").input_ids
    model = moefp8.from_pretrained(args.model, dtype=torch.float32)
    ids = routing(model, tokens[0, : args.tokens])
    experts = int(ids.max()) + 1
    for slots in (3 * experts // 8, experts // 2, 3 * experts // 4):
        policies = ours, least_recently_used, fixed
        rates = (f"{policy.__name__} {policy(ids, experts, slots):.1%}" for policy in policies)
        print(f"{slots} of {experts}:", ", ".join(rates), flush=True)


if __name__ == "__main__":
    main()
