"""`experts_implementation="moefp8"`: our kernels on the FP8 experts that transformers loaded."""

import warnings
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor
from torch.distributed.tensor import DTensor

from moefp8 import ops
from moefp8.core import checks
from moefp8.core.autograd import inference_only
from moefp8.core.constants import SCALE_BLOCK
from moefp8.core.experts import Experts, is_fusable
from moefp8.core.formats import FP8Tensor
from moefp8.hf import compat
from moefp8.hf.experts.activations import Gate, recognize
from moefp8.hf.experts.shell import trial_run
from moefp8.layers import FP8Experts

NAME = "moefp8"
_ACTIVATION = "_moefp8_activation"  # where a module keeps what its first call recognised
_OUR_LOADER = "Load the checkpoint with moefp8.from_pretrained"


def fp8_experts_forward(module: Any, hidden_states: Tensor, ids: Tensor, gates: Tensor) -> Tensor:
    """Reads the module's weights on each call, since offloading and sharding replace them."""
    if _ACTIVATION not in vars(module):
        _prepare(module)
    activation = getattr(module, _ACTIVATION)
    gate_up, down = _weights(module)
    if not is_fusable(activation):
        return FP8Experts(*gate_up, *down, activation=activation)(hidden_states, ids, gates)
    hidden, device = down.data.shape[1], down.data.device
    checks.tensor("hidden_states", hidden_states, checks.FLOATS, ("T", hidden))
    checks.routed_tokens(hidden_states, ids, gates, hidden, device)
    layer = Experts(gate_up, down, activation)
    return inference_only(ops.experts, hidden_states, ids, gates, layer)


def float_experts_forward(module: Any, hidden_states: Tensor, ids: Tensor, gates: Tensor) -> Tensor:
    """A checkpoint may leave some layers unquantised, and with no GPU transformers expands all."""
    if not torch.compiler.is_compiling():
        warnings.warn(
            f"experts_implementation={NAME!r} needs FP8 weights, and transformers loaded experts "
            f"in {module.down_proj.dtype}, so they run on its own code. {_OUR_LOADER}, which "
            "quantises float weights and runs FP8 ones on any device",
            stacklevel=1,  # one place, so one warning
        )
    return compat.ALL_EXPERTS_FUNCTIONS["grouped_mm"](module, hidden_states, ids, gates)


def _outside_the_graph(function: Callable[[Any], None]) -> Callable[[Any], None]:
    """If a module's first call is a compiled one, run this while tracing, where torch can."""
    if torch.__version__ >= "2.13":
        return torch.compiler.assume_constant_result(function)
    return torch.compiler.disable(function, reason="moefp8 needs one call without torch.compile")


@_outside_the_graph
def _prepare(module: Any) -> None:
    """Check the module's format, and recognise its activation."""
    block, (*_, hidden, inter) = module.block_size, module.down_proj.shape
    problem = None
    if module.down_proj.dtype != checks.FP8:
        problem = f"weights of {module.down_proj.dtype}"
    elif block is not None and tuple(block) != (SCALE_BLOCK, SCALE_BLOCK):
        problem = f"blocks of {list(block)}"
    elif hidden % SCALE_BLOCK or inter % SCALE_BLOCK:
        # transformers' scales then say nothing of where the gate's last block ends.
        problem = f"sizes that are no multiples of {SCALE_BLOCK} ({hidden} and {inter})"
    if problem:
        raise ValueError(
            f"experts_implementation={NAME!r} cannot run experts with {problem}. {_OUR_LOADER}, "
            "or choose another implementation"
        )
    with trial_run():
        activation = recognize(Gate(module))
    gate_up, down = _weights(module)
    FP8Experts(*gate_up, *down, activation=activation)  # checks them
    vars(module)[_ACTIVATION] = activation


def _weights(module: Any) -> tuple[FP8Tensor, FP8Tensor]:
    first = "gate_up_proj" if module.has_gate else "up_proj"
    return _weight(module, first), _weight(module, "down_proj")


def _weight(module: Any, name: str) -> FP8Tensor:
    """The module's own memory, unless its scales are powers of two or one for each matrix."""
    stored = getattr(module, name), getattr(module, f"{name}_scale_inv")
    data, scale = ((t.to_local() if isinstance(t, DTensor) else t).detach() for t in stored)
    if scale.dtype == torch.uint8:
        scale = scale.view(torch.float8_e8m0fnu)
    scale = scale.float()
    if module.block_size is None:
        experts, rows, columns = data.shape
        scale = scale.reshape(experts, -1, 1, 1)
        blocks = (-1, -1, rows // SCALE_BLOCK // scale.shape[1], columns // SCALE_BLOCK)
        scale = scale.expand(blocks).flatten(1, 2).contiguous()
    return FP8Tensor(data, scale)


compat.ALL_FP8_EXPERTS_FUNCTIONS.register(NAME, fp8_experts_forward)
compat.ALL_EXPERTS_FUNCTIONS.register(NAME, float_experts_forward)
