"""Faster code for parts of a model, in its replica alone.

A rewrite is one module here, and one entry of `REWRITES`. Its function is shown each of the
replica's modules, and returns None, or a new module that is called as that one is. It leaves what
it is shown as it is, and keeps to the model's own weights, so that writes to them are followed. It
need only check that it can be built: a module that fails the trial keeps the code that it had.

`fusing` comes after them all, and makes a second replica for small batches.
"""

from collections.abc import Callable
from typing import Any

from torch import nn

from moefp8.hf.generation import replica
from moefp8.hf.generation.rewrites import deepseek_v4, latent, projections, trial

Rewrite = Callable[[nn.Module], nn.Module | None]
REWRITES: list[Rewrite] = [  # each is shown the work of those before it
    deepseek_v4.rewrite_attention,  # first, since no other trial can run without it
    deepseek_v4.rewrite_layer,
    latent.rewrite,
    projections.rewrite,
]


def rewritten(model: nn.Module) -> Any:
    """The model's replica, with each rewrite wherever it passes its trial."""
    copy = replica.replicate(model)
    for rewrite in REWRITES:
        for name in trial.passing(model, copy, _proposals(model, copy, rewrite)):
            # A fresh one, since the trial may have left something in the other.
            replica.put(copy, name, rewrite(copy.get_submodule(name)))
    return copy


def _proposals(
    own: nn.Module, copy: nn.Module, rewrite: Rewrite, prefix: str = ""
) -> dict[str, nn.Module]:
    """By name, for the outermost modules that the rewrite takes and the model has too."""
    found = {}
    for name, child in copy._modules.items():
        if child is None or (original := own._modules.get(name)) is None:
            continue
        if (proposal := rewrite(child)) is not None:
            found[prefix + name] = proposal
        else:
            found |= _proposals(original, child, rewrite, f"{prefix}{name}.")
    return found
