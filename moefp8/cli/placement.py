"""Where the commands put a model. Only one that is on a single GPU gets graphs."""

import argparse
from collections.abc import Sequence

import torch

from moefp8.cli.devices import choose_device, choose_device_map
from moefp8.cli.expecting import formats_of, forms_of
from moefp8.hf.experts import WEIGHTS
from moefp8.hf.layout import ModelLayout
from moefp8.hf.source import Source, skeleton

WEIGHTS_SHARE = 0.8  # of a GPU's free memory. The rest is for the context and the graphs


def place(args: argparse.Namespace, needed: int) -> str | torch.device:
    """The `device_map`. Without `--device`, a model spreads only if it is too large for one GPU."""
    device_map = choose_device_map(args.device)
    if args.device or device_map != "auto" or torch.cuda.device_count() < 2:
        return device_map
    gpu = choose_device(None)
    return gpu if needed <= room(gpu) else device_map


def room(gpu: torch.device) -> int:
    return int(WEIGHTS_SHARE * torch.cuda.mem_get_info(gpu)[0])


def blank_model(
    source: Source,
    dtype: str | None,
    device: torch.device,
    format: str | None = None,
    precision: str | None = None,
    exclude: Sequence[str] = (),
) -> tuple[torch.nn.Module, int]:
    """The model on the meta device, and its size once it is loaded.

    It errs high: FP8 linear layers count as floats, and what may stay in float32 counts as that.
    """
    config, expected = source.config()[0], source.expected()
    floats = getattr(torch, dtype) if dtype else config.dtype or torch.float32
    layout = ModelLayout(skeleton(config))
    model, added = layout.skeleton, 0
    for name, form in forms_of(source, layout, exclude).items():
        largest = max(formats_of(expected, format, name, form), key=lambda own: own.bits)
        layer = form.build(model.get_submodule(name), largest, precision=precision)
        if layer.why_widened(device):
            added += sum(getattr(layer, leaf).nbytes for leaf in WEIGHTS)
        model.set_submodule(name, layer)
    return model, added + sum(
        weight.numel() * torch.float32.itemsize if layout.stays_float32(key) else weight.nbytes
        for key, weight in model.to(floats).named_parameters()
    )
