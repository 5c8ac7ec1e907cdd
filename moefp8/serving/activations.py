"""vLLM's activations as ours. The meanings are those of its `apply_moe_activation`."""

import functools
import math

from moefp8.core.activation import Activation
from moefp8.serving.compat import ApplyMoEActivationConfig, MoEActivation

_GATED = ("silu", "gelu", "gelu_tanh")
_UNGATED = {f"{function}_no_mul": function for function in (*_GATED, "relu2")}
_STEP_LIMIT = 7.0  # what vLLM takes if the model gives none
_GPT_OSS = Activation(limit=7.0, alpha=1.702, up_offset=1.0)


def alternates(kind: MoEActivation) -> bool:
    """Whether gate and up rows alternate in vLLM's weights. `translate` takes them to be apart."""
    return kind.value == "swigluoai"


@functools.cache
def translate(kind: MoEActivation, config: ApplyMoEActivationConfig) -> Activation:
    """Raises ValueError, with the reason, for one that we cannot compute."""
    name, limit = kind.value, _positive(config.clamp_limit)
    if name == "swigluoai_uninterleave":
        return Activation(limit=limit, alpha=config.alpha, up_offset=config.beta)
    numbers = limit, config.alpha, config.beta
    if alternates(kind) and numbers in ((None, 1, 0), (7, 1.702, 1)):
        return _GPT_OSS
    # vLLM's back ends disagree on whether these count, so there is no one right answer.
    if (config.alpha, config.beta) != (1, 0) or (limit and name not in ("silu", "swiglustep")):
        raise ValueError(f"{name} comes with numbers that have no agreed meaning for it: {config}")
    if name in _GATED:
        return Activation(name, limit=limit)
    if name in _UNGATED:
        return Activation(_UNGATED[name], gated=False)
    if name == "swiglustep":
        return Activation(limit=limit or _STEP_LIMIT, limit_after=True)
    if name == "situ" and config.activation_situ_beta is not None:
        up_cap = _positive(config.activation_situ_linear_beta)
        return Activation(gate_cap=config.activation_situ_beta, up_cap=up_cap)
    raise ValueError(f"moefp8 does not know the activation {name} with {config}")


def _positive(bound: float | None) -> float | None:
    """Configs also say "no bound" with zero, a negative number or infinity."""
    return bound if bound is not None and 0 < bound < math.inf else None
