"""Holding a form against the module's own forward, on narrow random experts."""

import copy
import dataclasses
import functools
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from moefp8.core.activation import Activation
from moefp8.core.constants import ceil_div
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
_GATES = (1.0, 1e-3, 20.0, 0.1, 1.0)  # the most in a token's gates
# Of each token's error, and of the mean factor. Both allow for a module that rounds to BF16.
_TOLERANCE, _DRIFT = 0.02, 0.004
# The plainest name comes last, since in an old config it is a setting for sampling.
_TOP_K = ("num_experts_per_tok", "top_k_experts", "moe_top_k", "moe_topk", "moe_k", "top_k")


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

    # The model's own, since code may depend on it, or treat later choices in another way.
    top_k = top_k_of(module, block) or 2
    tokens = max(len(_SIZES), ceil_div(form.experts, top_k))  # enough to reach every expert
    x = _in_bf16(draw(tokens, form.hidden) * _cycled(_SIZES, tokens) / form.hidden**0.5)
    ours = functools.partial(_experts, form, leaves)
    if form.call is Call.DENSE:
        actual, expected = _through_block(block, shell, ours, x)
    else:
        ids = torch.arange(tokens * top_k).view(tokens, top_k) % form.experts
        gates = draw(tokens, top_k).uniform_(0.1, 1) * _cycled(_GATES, tokens)
        expected = ours(x, ids, gates)
        actual = shell.forward(x, ids, gates)
    error, expected = actual.reshape(x.shape).double() - expected, expected.double()
    sizes = expected.norm(dim=1)
    drift = ((error * expected).sum(1) / sizes.square()).nan_to_num().mean()
    return bool((error.norm(dim=1) <= _TOLERANCE * sizes).all() and drift.abs() <= _DRIFT)


def top_k_of(module: nn.Module, block: nn.Module) -> int | None:
    """How many experts a token takes, if the experts' block or their config says."""
    holders = *block.modules(), getattr(module, "config", None)
    said = (getattr(holder, name, None) for holder in holders for name in _TOP_K)
    return next((k for k in said if isinstance(k, int) and k > 0), None)


def _cycled(values: tuple[float, ...], rows: int) -> Tensor:
    return torch.tensor(values, dtype=torch.float32)[torch.arange(rows) % len(values), None]


def _in_bf16(values: Tensor) -> Tensor:
    """Or a module that casts them would move a large token's sums across a clamp."""
    return values.bfloat16().float()


def _random_leaves(module: nn.Module, form: ExpertsForm) -> dict[str, Tensor]:
    """The layer's parameters. Experts overlap in memory, which keeps hundreds of them cheap."""
    leaves = {}
    for leaf in WEIGHTS:
        n, k = form.matrix_shape(leaf)
        n *= form.parts(leaf)
        values = _in_bf16(draw(form.experts + n * k))
        leaves[leaf] = values.as_strided((form.experts, n, k), (1, k, 1))
    for leaf in form.biases:
        shape = module.get_parameter(*form.names(leaf)).shape
        narrow = (form.experts, form.parts(GATE_UP) * _WIDTH)
        leaves[leaf] = draw(*(narrow if leaf == GATE_UP_BIAS else shape))
    return leaves


def _experts(
    form: ExpertsForm, leaves: dict[str, Tensor], x: Tensor, ids: Tensor, gates: Tensor
) -> Tensor:
    """FP8Experts with nothing rounded."""

    owners = ids.flatten().tolist()

    def linear(rows: Tensor, weight: str, bias: str) -> Tensor:
        y = torch.stack([leaves[weight][e] @ row for e, row in zip(owners, rows, strict=True)])
        return y + leaves[bias][owners] if bias in leaves else y

    slots = x[..., None, :].expand(*ids.shape, -1)
    parts = linear(slots.flatten(0, -2), GATE_UP, GATE_UP_BIAS).chunk(form.parts(GATE_UP), -1)
    inner = (form.activation or Activation())(parts[0], parts[-1])
    y = linear(inner, DOWN, DOWN_BIAS).view(slots.shape)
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
