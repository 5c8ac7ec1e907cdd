"""transformers' expert modules: which they are, what each computes, and its FP8 layer."""

from moefp8.hf.experts.activations import Gate
from moefp8.hf.experts.form import (
    BIASES,
    DOWN,
    GATE_UP,
    NORM,
    WEIGHTS,
    ExpertsForm,
    Held,
    owner,
)
from moefp8.hf.experts.recognition import find_experts, holds_experts

__all__ = [
    "BIASES",
    "DOWN",
    "GATE_UP",
    "NORM",
    "WEIGHTS",
    "ExpertsForm",
    "Gate",
    "Held",
    "find_experts",
    "holds_experts",
    "owner",
]
