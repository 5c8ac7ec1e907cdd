"""Recognising transformers' expert modules: a guess from their tensors, and then a trial of it."""

import dataclasses
import re
from collections.abc import Hashable

from torch import Tensor, nn

from moefp8.checkpoint.weights import Packing
from moefp8.core.checks import FLOATS, MERGE_FIRST
from moefp8.hf.experts import trial
from moefp8.hf.experts.activations import Gate, recognize
from moefp8.hf.experts.callers import Call, ScaledInputs
from moefp8.hf.experts.form import (
    DOWN,
    DOWN_BIAS,
    GATE_UP,
    GATE_UP_BIAS,
    NORM,
    ExpertsForm,
    Held,
    Norm,
)
from moefp8.hf.experts.shell import (
    Unsupported,
    arguments_of,
    likeness,
    runs_its_class,
    tensors_of,
    trial_run,
)
from moefp8.layers import QuantizedExperts

_UP = "up_proj"
_NORM = "post_expert_norm"
_DBRX = {
    "mlp.w1": Held(GATE_UP, Packing()),
    "mlp.v1": Held(GATE_UP, Packing(), part=1),
    "mlp.w2": Held(DOWN, Packing(transposed=True)),
}


def find_experts(model: nn.Module, required: bool = True) -> dict[str, ExpertsForm]:
    """The form of each experts module, by name. Raises if there is none or any is beyond us."""
    forms = {}
    tried: dict[Hashable, ExpertsForm] = {}
    for name, module in model.named_modules():
        if name and holds_experts(name, module):
            block, _, child = name.rpartition(".")
            try:
                if child == "base_layer":
                    raise Unsupported(f"it has a PEFT adapter. {MERGE_FIRST}")
                forms[name] = _form(module, model.get_submodule(block), tried)
            except Unsupported as reason:
                raise reason.at(name, module) from None
    if required and not forms:
        raise ValueError(
            f"{type(model).__name__} has no experts that moefp8 knows: no module has the 3-D "
            f"parameters {GATE_UP} (or {_UP}) and {DOWN}"
        )
    return forms


def holds_experts(name: str, module: nn.Module) -> bool:
    if isinstance(module, QuantizedExperts):
        return False
    stacked = [leaf for leaf, p in module.named_parameters(recurse=False) if p.dim() == 3]
    if GATE_UP in stacked or (_UP in stacked and not getattr(module, "has_gate", True)):
        return True
    if not re.search(r"(^|\.)experts$", name):
        return False
    listed = isinstance(module, nn.ModuleList | nn.ModuleDict) and len(module) > 0
    return listed or bool(stacked) or _DBRX.keys() <= dict(module.named_parameters()).keys()


def _form(module: nn.Module, block: nn.Module, tried: dict[Hashable, ExpertsForm]) -> ExpertsForm:
    tensors = tensors_of(module)
    call = _call(module, block, tensors)
    flat = call is Call.FLAT_ROUTING
    held = _DBRX if flat else _held(module, tensors, call)
    if others := sorted(tensors.keys() - held.keys()):
        raise Unsupported(f"it has other weights too, such as {others[0]}")
    weights = {name: tensors[name] for name in held if held[name].packing}
    for dtype in {weight.dtype for weight in weights.values()} - set(FLOATS):
        raise Unsupported(f"its weights are {dtype}. FP8 files load with moefp8.from_pretrained")
    if any(part._forward_hooks or part._forward_pre_hooks for part in module.modules()):
        raise Unsupported("it has forward hooks, which would be lost")
    if not all(map(runs_its_class, module.modules())):
        raise Unsupported("its forward was replaced")
    # Layers are mostly alike, and a trial sees no more of them than this.
    key = likeness(block if call is Call.DENSE else module), trial.top_k_of(module, block)
    if key in tried:
        return tried[key]

    own = Gate(module, "mlp.activation_fn") if flat else Gate(module)
    with trial_run():
        sizes = _sizes(module, held, weights)
        form = ExpertsForm(*sizes, held, recognize(own), flat, call=call)
        if any(w.shape != form.stored_shape(held[name].leaf) for name, w in weights.items()):
            shapes = " and ".join(str(list(weight.shape)) for weight in weights.values())
            raise Unsupported(f"the shapes {shapes} do not pair")
        for norm in _norms(module) if NORM in form.biases else [None]:
            form = dataclasses.replace(form, norm=norm)
            if trial.same_result(module, block, form):
                return tried.setdefault(key, form)
    normed = ", each with an RMS norm" if NORM in form.biases else ""
    raise Unsupported(f"its forward is not a weighted sum of feed-forward experts{normed}")


def _call(module: nn.Module, block: nn.Module, tensors: dict[str, Tensor]) -> Call:
    count = len(arguments_of(module))
    if count == len(("x", "ids", "gates")):
        return Call.FLAT_ROUTING if _DBRX.keys() <= tensors.keys() else Call.ROUTED
    if count == 1 and dict(block.named_children()).keys() == ScaledInputs.PARTS:
        if not runs_its_class(block):
            raise Unsupported("its block's forward was replaced")
        return Call.DENSE
    if DOWN not in tensors:
        raise Unsupported(f"its experts are not stacked in {GATE_UP} and {DOWN}")
    raise Unsupported("its forward does not take (hidden states, expert ids, their weights)")


def _held(module: nn.Module, tensors: dict[str, Tensor], call: Call) -> dict[str, Held]:
    """What the tensors hold, by the flags that transformers' own implementations go by."""
    gated = getattr(module, "has_gate", True)
    first = GATE_UP if gated else _UP
    if first not in tensors or DOWN not in tensors:
        kind = "its experts" if gated else "its experts have no gate, and"
        raise Unsupported(f"{kind} are not stacked in {first} and {DOWN}")
    if getattr(module, "has_post_expert_norm", False) and f"{_NORM}.weight" not in tensors:
        raise Unsupported(f"it has a norm after each expert, but no {_NORM}.weight")
    transposed = getattr(module, "is_transposed", call is Call.DENSE)
    interleaved = gated and not getattr(module, "is_concatenated", True)
    known = {
        first: Held(GATE_UP, Packing(2 if gated else 1, transposed, interleaved)),
        DOWN: Held(DOWN, Packing(1, transposed)),
        f"{first}_bias": Held(GATE_UP_BIAS),
        DOWN_BIAS: Held(DOWN_BIAS),
        f"{_NORM}.weight": Held(NORM),
    }
    return {name: held for name, held in known.items() if name in tensors}


def _sizes(
    module: nn.Module, held: dict[str, Held], weights: dict[str, Tensor]
) -> tuple[int, int, int]:
    """(E, H, I), by the down projection."""
    name, packing = next((name, h.packing) for name, h in held.items() if h.leaf == DOWN)
    down = weights[name]
    if held is _DBRX:
        down = down.unflatten(0, (module.num_experts, -1))
    experts, hidden, inter = (down.mT if packing and packing.transposed else down).shape
    return experts, hidden, inter


def _norms(module: nn.Module) -> list[Norm]:
    settings = vars(module.get_submodule(_NORM))
    values = [settings[key] for key in ("eps", "variance_epsilon") if settings.get(key)]
    return [Norm(eps, first) for eps in values for first in (False, True)]
