"""One real Granite layer: its FP8 experts, with the activations and routing of a real text.

For a GPU machine with no network, write it to a file and name that in MOEFP8_GRANITE_LAYER:

    python tests/support/granite_layer.py granite-layer.safetensors.xz
"""

import lzma
import os
import sys
from pathlib import Path

import pytest
import safetensors.torch
import torch

import moefp8
from moefp8.diagnostics import accuracy
from moefp8.hf.source import Source

GRANITE = "ibm-granite/granite-3.1-1b-a400m-instruct"
LAYER = 11


def download():
    """Granite's Source, with its weights and tokenizer in the cache. Skips if there are none."""
    try:
        source = Source(GRANITE)
        source.checkpoint()
        source.tokenizer()
    except OSError as error:
        pytest.skip(f"{GRANITE} is not cached and cannot be downloaded: {error}")
    return source


def whole_model():
    """The folder that MOEFP8_GRANITE names, in BF16 or converted, or else the name on the hub."""
    return os.environ.get("MOEFP8_GRANITE") or download().name


@torch.no_grad()
def record(source):
    model = moefp8.from_pretrained(GRANITE, num_hidden_layers=LAYER + 1)
    layer = model.model.layers[LAYER].block_sparse_moe.experts
    tensors = dict(layer.state_dict())
    layer.register_forward_pre_hook(
        lambda _, inputs: tensors.update(zip(("x", "ids", "gates"), inputs, strict=True))
    )
    model.model(accuracy.windows(source.tokenizer())[0][None])
    return {name: tensor.contiguous() for name, tensor in tensors.items()}


def load():
    if path := os.environ.get("MOEFP8_GRANITE_LAYER"):
        return safetensors.torch.load(lzma.decompress(Path(path).read_bytes()))
    return record(download())


if __name__ == "__main__":
    (destination,) = map(Path, sys.argv[1:])
    # The bytes are all but independent, so context and long matches only cost time.
    filters = [{"id": lzma.FILTER_LZMA2, "preset": 6, "lc": 0, "pb": 0, "dict_size": 1 << 12}]
    packed = lzma.compress(safetensors.torch.save(record(Source(GRANITE))), filters=filters)
    destination.parent.mkdir(parents=True, exist_ok=True)
    destination.write_bytes(packed)
    print(f"Wrote {destination}: {len(packed) / 2**20:.1f} MiB")
