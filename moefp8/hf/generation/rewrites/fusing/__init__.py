"""Decoder layers on `ops.project` and `block.run`, for a few tokens.

No family's layer is written out here. One step of each layer is watched, which shows what reads
what. Its own forward then still runs, with stand-ins for the modules whose work has been fused.

flow      the record of a watched step
records   linears, norms and activations, recognised by their behaviour
jobs      what a launch or a few can do
pieces    which calls of a flow each job can take over, and the trial of that
stream    the additions to the residual stream
layer     the stand-ins
"""

import functools
from typing import Any

from torch import nn
from torch.utils._pytree import tree_leaves
from transformers.modeling_layers import GradientCheckpointingLayer

from moefp8.hf.generation import replica
from moefp8.hf.generation.rewrites import trial
from moefp8.hf.generation.rewrites.fusing import flow, jobs, layer


def takes(batch: int) -> bool:
    return batch <= jobs.TOKENS


def fused(model: nn.Module, so_far: nn.Module) -> Any:
    """A copy of the model's replica, for a batch that `takes` allows."""
    seen, proposed, passed = set[str](), dict[str, nn.Module](), dict[str, nn.Module]()

    def watched(name: str, own: nn.Module, /, *args: Any, **kwargs: Any) -> Any:
        """The first step is watched. In the second, no NaN of a stand-in may reach the result."""
        if name not in seen:
            seen.add(name)
            result, whole = flow.watch(own, args, kwargs)
            if (proposal := layer.rewrite(whole, kwargs)) is not None:
                proposed[name] = proposal
            return result
        result = proposed.get(name, own).forward(*args, **kwargs)
        if name in proposed and tree_leaves(result)[0].isfinite().all():
            passed[name] = proposed[name]
        return result

    watchers: dict[str, nn.Module] = {}
    for name, module in model.named_modules():
        inner = name.startswith(tuple(f"{outer}." for outer in watchers))
        if isinstance(module, GradientCheckpointingLayer) and not inner:
            watchers[name] = trial.through(
                functools.partial(watched, name), so_far.get_submodule(name)
            )
    trial.passing(model, so_far, watchers)  # its verdict would turn on near ties between experts
    tree = replica.copy_tree(so_far)
    for name, rewritten in passed.items():
        replica.put(tree, name, rewritten)
    return tree
