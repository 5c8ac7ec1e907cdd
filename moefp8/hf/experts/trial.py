"""Holding a form against the module's own forward, on narrow random experts."""

import copy
import dataclasses
import functools
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from moefp8.core.activation import Activation
from moefp8.hf import compat
from moefp8.hf.experts.callers import Call, ScaledInputs
from moefp8.hf.experts.form import (
    DOWN,
    DOWN_BIAS,
    GATE_UP,
    GATE_UP_BIAS,
    NORM,
    WEIGHTS,
    ExpertsForm,
)
from moefp8.hf.experts.shell import draw, fill, shell_of

_WIDTH = 8  # the intermediate size of the trial's experts
_SIZES = (1e-3, 0.3, 1.0, 5.0, 100.0, 3e3)  # of tokens: from a norm's epsilon to a distant clamp
_TOLERANCE = 0.02  # wide enough for a module that rounds to BF16 on the way


def same_result(module: nn.Module, block: nn.Module, form: ExpertsForm) -> bool:
    """Whether the module, or for Llama 4 its block, computes what the form's layer would."""
    form = dataclasses.replace(form, inter=_WIDTH)
    leaves = _random_leaves(module, form)
    shell = shell_of(module)
    fill(shell, {name: form.restore(name, leaves[h.leaf]) for name, h in form.tensors.items()})
    if form.flat:
        shell.ffn_hidden_size = _WIDTH
    if hasattr(shell, "config"):
        shell.config = copy.copy(shell.config)
        compat.set_experts_implementation(shell.config, "eager")

    x = draw(len(_SIZES), form.hidden) * torch.tensor(_SIZES).float()[:, None] / form.hidden**0.5
    ours = functools.partial(_experts, form, leaves)
    if form.call is Call.DENSE:
        actual, expected = _through_block(block, shell, ours, x)
    else:
        ids, gates = torch.tensor([[0, form.experts - 1]] * len(x)), draw(len(x), 2).abs()
        actual, expected = shell.forward(x.clone(), ids, gates), ours(x, ids, gates)
    error = (actual.reshape(x.shape) - expected).double().norm(dim=1)
    return bool((error <= _TOLERANCE * expected.double().norm(dim=1)).all())


def _random_leaves(module: nn.Module, form: ExpertsForm) -> dict[str, Tensor]:
    """The layer's parameters. All experts have one weight, which keeps hundreds of them cheap."""
    leaves = {}
    for leaf in WEIGHTS:
        n, k = form.matrix_shape(leaf)
        leaves[leaf] = draw(form.parts(leaf) * n, k).expand(form.experts, -1, -1)
    for leaf in form.biases:
        shape = module.get_parameter(*form.names(leaf)).shape
        narrow = (form.experts, form.parts(GATE_UP) * _WIDTH)
        leaves[leaf] = draw(*(narrow if leaf == GATE_UP_BIAS else shape))
    return leaves


def _experts(
    form: ExpertsForm, leaves: dict[str, Tensor], x: Tensor, ids: Tensor, gates: Tensor
) -> Tensor:
    """FP8Experts with nothing rounded."""

    def add(y: Tensor, leaf: str) -> Tensor:
        return y + leaves[leaf][ids] if leaf in leaves else y

    slots = x[..., None, :].expand(*ids.shape, -1)
    parts = add(slots @ leaves[GATE_UP][0].T, GATE_UP_BIAS).chunk(form.parts(GATE_UP), -1)
    inner = (form.activation or Activation())(parts[0].flatten(0, -2), parts[-1].flatten(0, -2))
    y = add((inner @ leaves[DOWN][0].T).view(slots.shape), DOWN_BIAS)
    if form.norm:
        weight = leaves[NORM].expand(form.experts, -1)[ids]
        before, after = (1 + weight, 1) if form.norm.norm_first else (1, weight)
        y = F.rms_norm(y * before, (form.hidden,), eps=form.norm.norm_eps) * after
    return (y * gates[..., None]).sum(-2)


def _through_block(block: nn.Module, own: Any, ours: Any, x: Tensor) -> tuple[Tensor, Tensor]:
    """The results of the block's own forward and of ours."""
    shell = shell_of(block)
    router = block.get_submodule("router")
    fill(shell.router, {name: draw(*t.shape) for name, t in router.state_dict().items()})
    shell._modules.update(experts=own, shared_expert=lambda rows: rows.flip(1))
    actual, _ = shell.forward(x[None].clone())
    shell._modules.update(experts=ours)
    return actual, ScaledInputs(shell).forward(x[None])[0]
