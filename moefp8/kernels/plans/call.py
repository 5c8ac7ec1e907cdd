"""What every plan is given."""

from typing import NamedTuple

import torch

from moefp8.kernels.config.arguments import Matrix, Routing, Weights
from moefp8.kernels.extras import Extras


class Sizes(NamedTuple):
    tokens: int
    top_k: int
    experts: int
    hidden: int
    inter: int


class Addresses(NamedTuple):
    """Where one call's tensors are."""

    x: int
    x_stride: int
    ids: int
    id_bytes: int
    gates: int
    gate_type: torch.dtype
    gate_up: Matrix | Weights
    down: Matrix | Weights
    scratch: int
    out: int
    routing: Routing
    extras: Extras
    added: tuple[int, int] = (0, 0)  # and its stride. Only a plan that `adds` is given one
