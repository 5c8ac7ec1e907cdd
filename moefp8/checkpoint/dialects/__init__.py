"""The ways in which files spell a quantised weight. Each module reads one, and writes it back."""

from moefp8.checkpoint.dialects import fp8, mxfp4
from moefp8.checkpoint.dialects.base import Listing, Quantized, Spelling

__all__ = ["DIALECTS", "Listing", "Quantized", "Spelling", "find"]

DIALECTS: tuple[type[Quantized], ...] = (mxfp4.Blocks, mxfp4.Rows, fp8.ScaledFP8)


def find(listing: Listing) -> dict[str, Quantized]:
    """By their float names, the quantised weights that the model has a place for."""
    found: dict[str, Quantized] = {}
    taken: set[str] = set()
    for weight in (weight for dialect in DIALECTS for weight in dialect.find(listing)):
        codes = weight.parts["data"].name
        if codes in taken:  # by an earlier dialect, as its codes or as its scales
            continue
        if weight.name in found or (weight.name != codes and weight.name in listing.tensors):
            other = found[weight.name].parts["data"].name if weight.name in found else weight.name
            raise ValueError(f"the checkpoint is ambiguous: it holds both {other} and {codes}")
        found[weight.name] = weight
        taken |= weight.names
    return found
