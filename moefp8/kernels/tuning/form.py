"""What decides a layer's kernels, apart from its sizes."""

import functools
from typing import NamedTuple

from moefp8.core.activation import Activation
from moefp8.core.experts import Experts
from moefp8.kernels.config.spec import GATED, SWIGLU, UNGATED, Epilogue, Finishes


class Form(NamedTuple):
    epilogue: Epilogue = SWIGLU  # of the gate/up GEMM
    finish: Finishes = "nothing"
    packed: bool = False


PLAIN, _PACKED = Form(), Form(packed=True)
_SWIGLU = Activation()


def form_of(layer: Experts) -> Form:
    """For a fusable activation."""
    if layer.activation is layer.gate_up_bias is layer.down_bias is layer.norm is None:
        return _PACKED if layer.packed else PLAIN
    finish: Finishes = "norm" if layer.norm else "nothing" if layer.down_bias is None else "bias"
    return _form(layer.activation, layer.gate_up_bias is not None, finish, layer.packed)


@functools.lru_cache(maxsize=256)
def _form(activation: Activation | None, biased: bool, finish: Finishes, packed: bool) -> Form:
    activation = activation or _SWIGLU
    epilogue = (
        SWIGLU if activation == _SWIGLU and not biased else GATED if activation.gated else UNGATED
    )
    form = Form(epilogue, finish, packed)
    return PLAIN if form == PLAIN else form
