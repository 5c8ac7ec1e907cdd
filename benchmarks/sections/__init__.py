"""What is measured. Each section is a list of cells, and a way to turn a cell into a row."""

import functools
import importlib
import math
import traceback
from collections.abc import Callable, Mapping, Sequence
from typing import Any, NamedTuple

from jobs import Send, described
from results import Row

USUAL = ("layer", "mxfp4", "gemm", "formats", "models", "generation")
MODULES = {name: f"sections.{name}" for name in USUAL} | {"vllm": "sections.serving"}


class Bench(NamedTuple):
    """What a cell is measured with."""

    rates: tuple[float, float]  # bytes read and FP8 FLOP in a microsecond
    barred: dict[str, str]  # contenders that ended an earlier process, and how
    announce: Send  # takes the contender that is about to run, or None

    def entrants(
        self, builders: Mapping[str, Callable[[], Sequence[Callable[[], Any]] | None]]
    ) -> tuple[dict, dict[str, str]]:
        """The calls of each contender that takes this cell, and why any other broke."""
        import torch

        calls, failures = {}, {name: why for name, why in self.barred.items() if name in builders}
        for name in [name for name in builders if name not in failures]:
            self.announce(name)
            try:
                if built := builders[name]():
                    built[0]()
                    calls[name] = built
            except Exception as error:
                failures[name] = described(error)
                _print_once(f"{name} failed:\n{traceback.format_exc(limit=-3)[-1500:]}")
            torch.cuda.synchronize()  # a fault ends the process here, under the right name
        self.announce(None)
        return calls, failures


@functools.cache
def _print_once(text: str) -> None:
    print(text, flush=True)


class Section:
    apart = False  # whether each cell has a process of its own
    patience = 90.0  # seconds in which a cell or a contender must get somewhere

    def cells(self) -> list[Row]:
        return [{}]

    def measure(self, cell: Row, bench: Bench) -> Row:
        raise NotImplementedError

    def gigabytes(self, cell: Row) -> float:
        """With less than all of the card, others run beside it."""
        return math.inf

    def warm_ups(self, cells: list[Row]) -> list[tuple[tuple, float]]:
        """The arguments of each `warm` that these cells need, and its gigabytes."""
        return []

    def warm(self, *what: Any) -> None:
        """Fill a peer's cache on disk."""
        raise NotImplementedError


def load(name: str) -> Section:
    """By its name, or by that of its module."""
    return importlib.import_module(MODULES.get(name, name)).SECTION
