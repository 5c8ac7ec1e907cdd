"""`moefp8 check MODEL --accuracy`."""

import argparse
import gc
import math
from pathlib import Path

import charset_normalizer
from transformers import AutoModelForCausalLM

from moefp8.cli.devices import choose_device_map
from moefp8.diagnostics import accuracy
from moefp8.hf import from_pretrained
from moefp8.hf.experts import find_experts
from moefp8.hf.source import Source, skeleton


def check_accuracy(args: argparse.Namespace) -> bool:
    """Print the comparison. It fails only if the FP8 model's predictions are not finite."""
    text = _read_text(args.text) if args.text else None
    source = Source(args.model, {"revision": args.revision})
    original = Source(args.against) if args.against else source
    source.granularities()
    if original.quantization():
        raise ValueError(
            f"{original.name} is quantised, so it cannot be the baseline: name the BF16 original "
            "with --against"
        )
    config = original.config()[0]
    find_experts(skeleton(config))
    texts = accuracy.windows(source.tokenizer(args.trust_remote_code), text)
    original.checkpoint()  # which refuses pickles, and names a damaged file

    # One model at a time, since the two may not fit together.
    device_map = choose_device_map(args.device)
    model = AutoModelForCausalLM.from_pretrained(
        original.name,
        config=config,
        revision=None if args.against else args.revision,
        device_map=device_map,
    )
    dtype, exact = model.dtype, accuracy.predict(model, texts)
    del model
    gc.collect()
    model = from_pretrained(args.model, revision=args.revision, device_map=device_map, dtype=dtype)
    rounded = accuracy.predict(model, texts)
    if exact[0].shape != rounded[0].shape:
        raise ValueError(f"{source.name} and {original.name} have different vocabularies")

    result = accuracy.compare(texts, exact, rounded)
    read = args.text or "moefp8's sample text"
    print(f"FP8 against {str(dtype).removeprefix('torch.')}, on {read}:\n{result}")
    return math.isfinite(result.kl)


def _read_text(path: Path) -> str:
    # Only Unicode: a guess between code pages could change the text without a word.
    text = charset_normalizer.from_path(path, cp_isolation=["utf_8", "utf_16", "utf_32"]).best()
    if text is None:
        raise ValueError(f"--text {path} must be saved as UTF-8")
    return str(text).replace("\r\n", "\n")
