"""Experts in host memory, with those in use in slots on the GPU.

The expert kernels run on the slots as they are, with each id replaced by its expert's place.

budget    how many slots each layer gets, and what is refused
rows      an expert of any format as one row of bytes, and pinned memory for such rows
twins     choosing the places and copying, in plain PyTorch
kernels   the same in Triton
staging   the rows through which a large batch's experts stream, and whose turn it is
spread    a tensor that stands for all experts, in a state dict
cache     one layer's slots
running   a call of the layer
"""

from moefp8.offload.cache import Cache
from moefp8.offload.running import experts
from moefp8.offload.staging import turn

__all__ = ["Cache", "experts", "turn"]
