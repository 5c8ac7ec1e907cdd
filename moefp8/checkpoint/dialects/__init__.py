"""The ways in which files spell a quantised weight. Each module reads one, and writes it back."""

from moefp8.checkpoint.dialects import fp8, gptq, mxfp4, nvfp4, own, packed, w4afp8
from moefp8.checkpoint.dialects.base import Listing, Misfit, Quantized, Spelling
from moefp8.core.formats import Format

__all__ = ["DIALECTS", "Listing", "Misfit", "Quantized", "Spelling", "compressed", "find"]

# Of two that could claim a tensor, the first has it.
DIALECTS: tuple[type[Quantized], ...] = (
    own.Own,
    gptq.QWeight,
    packed.PackQuantized,
    w4afp8.W4AFP8,
    nvfp4.GlobalScale,
    mxfp4.Blocks,
    mxfp4.Rows,
    fp8.ScaledFP8,
)


def find(listing: Listing) -> dict[str, Quantized]:
    """By their float names, the quantised weights that the model has a place for."""
    found: dict[str, Quantized] = {}
    for weight in (weight for dialect in DIALECTS for weight in dialect.find(listing)):
        codes = weight.parts["data"].name
        if weight.name in found or (weight.name != codes and weight.name in listing.tensors):
            other = found[weight.name].parts["data"].name if weight.name in found else weight.name
            raise ValueError(f"the checkpoint is ambiguous: it holds both {other} and {codes}")
        found[weight.name] = weight
        listing.taken |= weight.names
    return found


def compressed(name: str, shape: tuple[int, int], held: Format) -> Quantized:
    """A linear layer's weight as compressed-tensors spells it."""
    for dialect in DIALECTS:
        if weight := dialect.compressed(name, shape, held):
            return weight
    raise Misfit(f"compressed-tensors has no {held.title}")
