"""Recognising transformers' expert modules by their interface, and what each one computes."""

import copy
import dataclasses
import inspect
import re
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from torch.distributed.tensor import DTensor

from moefp8.checkpoint.weights import Packing, quantize_matrix, stack_experts
from moefp8.core.checks import FLOATS
from moefp8.core.constants import blocks
from moefp8.hf import compat
from moefp8.layers import FP8Experts
from moefp8.reference import FP8, Pair

GATE_UP, DOWN = WEIGHTS = "gate_up_proj", "down_proj"
GATE_UP_BIAS, DOWN_BIAS = BIASES = "gate_up_proj_bias", "down_proj_bias"
_PROBE_WIDTH = 8  # the intermediate size at which a module's own forward is tried


class Gate:
    """A model's own activation, called on a copy of its experts module that has no weights."""

    def __init__(self, module: nn.Module) -> None:
        self.shell = shell_of(module)
        self.interleaved = not getattr(module, "is_concatenated", True)

    def __call__(self, gate: Tensor, up: Tensor) -> Tensor:
        if not hasattr(self.shell, "_apply_gate"):
            return self.shell.act_fn(gate) * up
        if self.interleaved:
            return self.shell._apply_gate(torch.stack((gate, up), -1).flatten(-2))
        return self.shell._apply_gate(torch.cat((gate, up), -1))

    def is_swiglu(self) -> bool:
        """Judged by its values, out to where any clamp would show."""
        sizes = torch.logspace(-4, 18, 89, dtype=torch.float32, device="cpu")
        gate, up = torch.cartesian_prod(*[torch.cat((sizes, -sizes))] * 2).T.view(2, -1, 2)
        return torch.allclose(self(gate, up), F.silu(gate) * up, rtol=1e-5, atol=1e-20)


@dataclasses.dataclass(frozen=True)
class ExpertsForm:
    """What it takes to build the FP8Experts that stands for one transformers module."""

    experts: int
    hidden: int
    inter: int
    transposed: bool
    interleaved: bool
    biases: tuple[str, ...]
    activation: Gate | None  # None is plain SwiGLU

    @property
    def fused(self) -> bool:
        return self.activation is None and not self.biases

    def packing(self, leaf: str) -> Packing:
        if leaf == GATE_UP:
            return Packing(2, self.transposed, self.interleaved)
        return Packing(1, self.transposed)

    def matrix_shape(self, leaf: str) -> tuple[int, int]:
        """[N, K] of one expert's gate, up or down."""
        return (self.inter, self.hidden) if leaf == GATE_UP else (self.hidden, self.inter)

    def quantize(self, leaf: str, weight: Tensor) -> Pair:
        packing = self.packing(leaf)
        pieces = (quantize_matrix(w) for expert in weight.detach() for w in packing.split(expert))
        return stack_experts(pieces, self.experts, packing.parts, weight.device)

    def bias(self, leaf: str, bias: Tensor) -> Tensor:
        """A bias in FP8Experts' order."""
        if leaf == GATE_UP_BIAS and self.interleaved:
            return torch.cat((bias[:, ::2], bias[:, 1::2]), 1)
        return bias

    def build(self, module: nn.Module, **options: Any) -> FP8Experts:
        """Quantise `module`. One on the meta device gives a placeholder to load into."""
        tensors: list[Tensor] = []
        for leaf in WEIGHTS:
            weight = module.get_parameter(leaf)
            tensors += self._placeholder(leaf) if weight.is_meta else self.quantize(leaf, weight)
        for leaf in self.biases:
            options[leaf.replace("_proj", "")] = self.bias(leaf, module.get_parameter(leaf))
        layer = FP8Experts(*tensors, activation=self.activation, **options)
        return layer.train(module.training)

    def _placeholder(self, leaf: str) -> Pair:
        (n, k), parts = self.matrix_shape(leaf), self.packing(leaf).parts
        scales = (self.experts, parts * blocks(n), blocks(k))
        return (
            torch.empty((self.experts, parts * n, k), dtype=FP8, device="meta"),
            torch.empty(scales, dtype=torch.float32, device="meta"),
        )


def find_experts(model: nn.Module, required: bool = True) -> dict[str, ExpertsForm]:
    """The form of each experts module, by name. Raises if there is none or any is beyond us."""
    forms = {}
    for name, module in model.named_modules():
        if name and holds_experts(name, module):
            try:
                forms[name] = _form(module)
            except Unsupported as reason:
                kind = type(module).__name__
                raise ValueError(f"moefp8 cannot reproduce {name} ({kind}): {reason}") from None
    if required and not forms:
        raise ValueError(
            f"{type(model).__name__} has no experts that moefp8 knows: no module has the 3-D "
            f"parameters {GATE_UP} and {DOWN}"
        )
    return forms


class Unsupported(Exception):
    """Why a module cannot be reproduced. Whoever catches it adds the module's name."""


def holds_experts(name: str, module: nn.Module) -> bool:
    if isinstance(module, FP8Experts):
        return False
    stacked = [leaf for leaf, p in module.named_parameters(recurse=False) if p.dim() == 3]
    listed = isinstance(module, nn.ModuleList | nn.ModuleDict) and len(module) > 0
    named = re.search(r"(^|\.)experts$", name) is not None
    return GATE_UP in stacked or (named and (listed or bool(stacked)))


def _form(module: nn.Module) -> ExpertsForm:
    tensors = {**dict(module.named_parameters()), **dict(module.named_buffers())}
    if not getattr(module, "has_gate", True):
        raise Unsupported("its experts have no gate")
    if getattr(module, "has_post_expert_norm", False):
        raise Unsupported("it has a norm after each expert")
    if not all(leaf in tensors for leaf in WEIGHTS):
        raise Unsupported(f"its experts are not stacked in {GATE_UP} and {DOWN}")
    if (dtype := tensors[GATE_UP].dtype) not in FLOATS:
        raise Unsupported(f"its weights are {dtype}. FP8 files load with moefp8.from_pretrained")
    if others := sorted(tensors.keys() - {*WEIGHTS, *BIASES}):
        raise Unsupported(f"it has other weights too, such as {others[0]}")
    if any(isinstance(t, DTensor) for t in tensors.values()):
        raise Unsupported("it is sharded by a tp_plan or by FSDP")
    if module._forward_hooks or module._forward_pre_hooks:
        raise Unsupported("it has forward hooks, which would be lost")
    own = getattr(module, forward_slot(module))
    if getattr(own, "__func__", None) is not type(module).forward:
        raise Unsupported("its forward was replaced")
    if len(inspect.signature(type(module).forward).parameters) != len(
        ("self", "x", "ids", "gates")
    ):
        raise Unsupported("its forward does not take (hidden states, expert ids, their weights)")
    if not hasattr(module, "_apply_gate") and not hasattr(module, "act_fn"):
        raise Unsupported("it names its activation neither act_fn nor _apply_gate")

    transposed = getattr(module, "is_transposed", False)
    gate_up, down = (tensors[leaf].mT if transposed else tensors[leaf] for leaf in WEIGHTS)
    if down.dim() != 3 or gate_up.shape != (len(down), 2 * down.shape[2], down.shape[1]):
        raise Unsupported(f"the shapes {list(gate_up.shape)} and {list(down.shape)} do not pair")
    experts, hidden, inter = down.shape
    gate, biases = Gate(module), tuple(leaf for leaf in BIASES if leaf in tensors)
    form = ExpertsForm(experts, hidden, inter, transposed, gate.interleaved, biases, gate)
    try:
        same = _same_result(module, form, gate)
        plain = gate.is_swiglu()
    except Exception as error:  # the model's code, which may raise anything
        raise Unsupported(f"a trial run of it failed with {error!r}") from error
    if not same:
        raise Unsupported("its forward is not a weighted sum of gated feed-forward experts")
    return dataclasses.replace(form, activation=None) if plain else form


def forward_slot(module: nn.Module) -> str:
    """The name of the module's forward, beneath accelerate's wrapper if it has one."""
    return "_old_forward" if "_old_forward" in vars(module) else "forward"


def shell_of(module: nn.Module) -> Any:
    """A copy of the module with its settings, but no weights and no hooks."""
    shell = object.__new__(type(module))
    nn.Module.__init__(shell)
    hooks = ("forward", "_old_forward", "_hf_hook")  # accelerate's, which hold the original
    skipped = {*vars(shell), *hooks}
    vars(shell).update({key: value for key, value in vars(module).items() if key not in skipped})
    for name, child in module.named_children():
        shell.add_module(name, shell_of(child))
    return shell.eval()


@torch.no_grad()
@torch.autocast("cpu", enabled=False)
def _same_result(module: nn.Module, form: ExpertsForm, activation: Gate) -> bool:
    """Whether the module's own forward, on narrow random experts, computes what we would."""
    generator = torch.Generator().manual_seed(0)

    def draw(*shape: int) -> Tensor:
        return torch.randn(shape, generator=generator, dtype=torch.float32, device="cpu")

    h, i, last = form.hidden, _PROBE_WIDTH, form.experts - 1
    stored = {GATE_UP: draw(2 * i, h), DOWN: draw(h, i)}
    stored = {leaf: w.T if form.transposed else w for leaf, w in stored.items()}
    biases = {GATE_UP_BIAS: draw(1, 2 * i), DOWN_BIAS: draw(1, h)}
    shell = shell_of(module)
    for leaf, weight in stored.items():
        setattr(shell, leaf, weight.expand(form.experts, -1, -1))
    for leaf, bias in biases.items():
        if leaf in form.biases:
            setattr(shell, leaf, bias.expand(form.experts, -1))
        else:
            bias.zero_()
            if hasattr(module, leaf):
                setattr(shell, leaf, None)
    if hasattr(shell, "config"):
        shell.config = copy.copy(shell.config)
        compat.set_experts_implementation(shell.config, "eager")

    sizes = torch.tensor([[0.3], [1.0], [5.0], [100.0]], dtype=torch.float32, device="cpu")
    x, gates = draw(len(sizes), h) * sizes / h**0.5, draw(len(sizes), 2).abs()
    ids = torch.tensor([[0, last]] * len(sizes), device="cpu")
    gate, up = form.packing(GATE_UP).split(stored[GATE_UP])
    (down,) = form.packing(DOWN).split(stored[DOWN])
    gate_bias, up_bias = form.bias(GATE_UP_BIAS, biases[GATE_UP_BIAS]).chunk(2, 1)
    inner = activation(x @ gate.T + gate_bias, x @ up.T + up_bias)
    expected = (inner @ down.T + biases[DOWN_BIAS]) * gates.sum(1, keepdim=True)
    with torch.device("cpu"):
        actual = shell.forward(x, ids, gates)
    # Wide enough for a module that rounds to BF16 on the way.
    return bool(((actual - expected).norm(dim=1) <= 0.02 * expected.norm(dim=1)).all())
