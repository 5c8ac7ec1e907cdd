"""How each format's codes become an operand, in registers. `config/staging.py` says what is loaded.

A thread expands 32 channels of a row at a time. A format's module has:

- `scales(entry)`: what it needs of one row's planes. `entry(plane)` loads the thread's own entry.
- `write_tables(address)`, for one warp, if its staging has tables.
- `exponent(scales)`: a byte that grows by one as the scale doubles, and `UNIT`. In a row whose
  largest such byte is its *top*, an FP8 one stands for 2^(top - UNIT - 127).
- `fp8_factors(tables, below, scales)`: what expanding needs, for a group whose exponent is `below`
  the top by that much, and `as_fp8(word, factors)`: a word of codes as words of FP8.
"""

import importlib
from typing import Any


def module_of(weights: str) -> Any:
    return importlib.import_module(f"{__name__}.{weights}")
