"""Whether a model fits this machine, and how much of the GPU its experts get if it does not."""

import argparse
import sys
from typing import Any, NamedTuple

import torch

from moefp8.cli import placement
from moefp8.hf.source import Source
from moefp8.layers.offloading import Offloader, expert_bytes
from moefp8.offload.budget import free_host_memory, spelt


class Fit(NamedTuple):
    words: str  # which say how
    expert_memory: int | None = None  # unless the experts all stay where they are computed


def placed(args: argparse.Namespace, device: torch.device) -> dict[str, Any]:
    """Options for `from_pretrained`. It says so if they offload the experts."""
    if device.type != "cuda" and args.expert_memory is None:
        return {"device_map": device}
    model, total = _blank(args, device)
    found = _fit(args, device, model, total)
    if found.expert_memory is None:
        return {"device_map": placement.place(args, total)}
    print(f"moefp8: {found.words}", file=sys.stderr)
    return {"device_map": device, "expert_memory": found.expert_memory}


def fit(args: argparse.Namespace, device: torch.device) -> Fit:
    """From the config alone. Raises if the experts fit no division of the two memories."""
    return _fit(args, device, *_blank(args, device))


def _blank(args: argparse.Namespace, device: torch.device) -> tuple[Any, int]:
    source, dtype = Source(args.model, {"revision": args.revision}), getattr(args, "dtype", None)
    return placement.blank_model(source, dtype, device, args.format, args.precision, args.exclude)


def _fit(args: argparse.Namespace, device: torch.device, model: Any, total: int) -> Fit:
    size = f"the weights take about {spelt(total)}"
    if args.expert_memory is not None:
        return _offloaded(model, device, args.expert_memory, size, "--expert-memory")
    if device.type != "cuda":
        return Fit(f"{size}, and the host has room for {spelt(free_host_memory())}")
    room = placement.room(device)
    if total <= room:
        return Fit(f"{size}, and fit the GPU")
    gpus = (torch.device("cuda", index) for index in range(torch.cuda.device_count()))
    if args.device in (None, "auto") and total <= sum(map(placement.room, gpus)):
        return Fit(f"{size}, and are spread over the GPUs")
    size += f", and the GPU has room for {spelt(room)}"
    if (left := room - total + expert_bytes(model, device)) <= 0:
        return Fit(f"{size}. That is too little even without the experts")
    return _offloaded(model, device, left, size, "what the other weights leave of the GPU")


def _offloaded(model: Any, device: torch.device, gpu: int, size: str, name: str) -> Fit:
    plan = Offloader(model, device, gpu, argument=name).plan
    if not plan.host:
        return Fit(f"{size}, and the experts fit {name}")
    return Fit(
        f"{size}. The experts are offloaded: {spelt(plan.host)} in host memory, and "
        f"{spelt(plan.gpu)} on {device}, which holds {plan.slots} of each layer's",
        gpu,
    )
