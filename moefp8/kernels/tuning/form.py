"""What decides a layer's kernels, apart from its sizes."""

import functools
from typing import Any, NamedTuple

from moefp8.core.activation import Activation
from moefp8.core.experts import Experts
from moefp8.core.formats import FORMATS
from moefp8.kernels.config.spec import GATED, SWIGLU, UNGATED, Epilogue, Finishes, Operand


class Form(NamedTuple):
    epilogue: Epilogue = SWIGLU  # of the gate/up GEMM
    finish: Finishes = "nothing"
    weights: str = "fp8"  # as in a GemmSpec
    operand: Operand = "fp8"

    @property
    def expands(self) -> bool:
        return self.weights != self.operand

    @property
    def has_extras(self) -> bool:
        """Whether its kernels read an activation's curve, a bias or a norm."""
        return self.epilogue is not SWIGLU or self.finish != "nothing"


PLAIN = Form()
_SWIGLU = Activation()


def form_of(layer: Experts) -> Form:
    """For a fusable activation."""
    finish: Finishes = "norm" if layer.norm else "nothing" if layer.down_bias is None else "bias"
    return _form(
        layer.activation, layer.gate_up_bias is not None, finish, layer.format.name, layer.precision
    )


@functools.lru_cache(maxsize=256)
def _form(
    activation: Activation | None, biased: bool, finish: Finishes, stored: str, operand: Any
) -> Form:
    activation = activation or _SWIGLU
    epilogue = (
        SWIGLU if activation == _SWIGLU and not biased else GATED if activation.gated else UNGATED
    )
    return Form(epilogue, finish, FORMATS[stored].family, operand)
