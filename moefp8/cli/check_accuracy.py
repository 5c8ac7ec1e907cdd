"""`moefp8 check MODEL --accuracy`."""

import argparse
import functools
import gc
import math
from collections.abc import Callable
from typing import Any

from tqdm.auto import tqdm

from moefp8.cli.devices import choose_device, choose_device_map
from moefp8.cli.placement import blank_model
from moefp8.cli.text import decoded
from moefp8.diagnostics import accuracy
from moefp8.hf import from_pretrained
from moefp8.hf.loading import load_unquantized
from moefp8.hf.source import Source, open_floats
from moefp8.layers import QuantizedExperts


def check_accuracy(args: argparse.Namespace) -> bool:
    """Print the comparison. It fails only if the quantised model's predictions are not finite."""
    text = decoded(args.text.read_bytes(), f"--text {args.text}") if args.text else None
    source = Source(args.model, {"revision": args.revision})
    original = Source(args.against) if args.against else source
    source.declared()
    original.declared()
    texts = accuracy.windows(source.tokenizer(args.trust_remote_code), text)
    if (opened := open_floats(original)) is None:
        raise ValueError(
            f"{original.name} is quantised, so it cannot be the baseline: name the BF16 original "
            "with --against"
        )

    # It refuses a bad option now, and not after the minutes that the first model takes.
    blank_model(source, None, choose_device(args.device), args.format, args.precision, args.exclude)

    # One model at a time, since the two may not fit together.
    device_map = choose_device_map(args.device)
    model = load_unquantized(opened, device_map=device_map)
    dtype, floats = model.dtype, str(model.dtype).removeprefix("torch.")
    exact = accuracy.predict(model, texts, _progress(floats))
    del model
    gc.collect()
    model = from_pretrained(
        args.model,
        args.precision,
        args.format,
        args.exclude,
        revision=args.revision,
        device_map=device_map,
        dtype=dtype,
    )
    layers = [module for module in model.modules() if isinstance(module, QuantizedExperts)]
    formats = " and ".join(sorted({layer.format.title for layer in layers}))
    precisions = " and ".join(sorted({layer.as_record().precision for layer in layers}))
    rounded = accuracy.predict(model, texts, _progress(formats))
    if exact[0].shape != rounded[0].shape:
        raise ValueError(f"{source.name} and {original.name} have different vocabularies")

    result = accuracy.compare(texts, exact, rounded)
    read = args.text or "moefp8's sample text"
    print(f"{formats} at precision {precisions} against {floats}, on {read}:\n{result}")
    return math.isfinite(result.kl)


def _progress(kind: str) -> Callable[..., Any]:
    return functools.partial(tqdm, desc=f"Reading in {kind}", unit="window")
