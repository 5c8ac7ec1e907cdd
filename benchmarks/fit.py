"""Fit the heuristic's costs to the files of `sweep.py --json`, and print them. This needs scipy.

The costs in use are from `--seed 0`, `--seed 2` and `--seed 0 --shapes 16 --flop 8e11 4e12`.
"""

import argparse
import json
import statistics
from pathlib import Path

import numpy as np
from scipy.optimize import least_squares

from moefp8.kernels.config.spec import BF16, WIDE, GemmSpec
from moefp8.kernels.runtime.card import Card
from moefp8.kernels.tuning import heuristics
from moefp8.kernels.tuning.costs import COSTS, Costs, Shape, estimate

NEAR = 0.15  # a choice that is this much slower than the best counts half
SHARED_ERROR = 0.75  # of an error that all of a shape's choices have, the part that is forgiven


def choices(row: dict) -> list[tuple[GemmSpec, bool, float]]:
    """(spec, counted, microseconds), with the first race's times brought to the final's level."""
    level = statistics.median(row["final"][name] / row["us"][name] for name in row["final"])
    times = {name: us * level for name, us in row["us"].items()} | row["final"]
    found = []
    for name, us in times.items():
        tile, share, *counted = name.split()
        m, n = map(int, tile.split("x"))
        spec = heuristics.wide(n, share, BF16) if m == WIDE else heuristics.narrow(m, n, BF16)
        if share != "activations" and us < (1 + 4 * NEAR) * min(times.values()):
            found.append((spec, bool(counted), us))
    return found


def errors(costs: Costs, card: Card, shape: Shape, timed: list) -> np.ndarray:
    measured = np.array([us for *_, us in timed])
    error = np.log([estimate(spec, shape, card, costs, c) for spec, c, _ in timed] / measured)
    weights = 1 / (1 + ((measured / measured.min() - 1) / NEAR) ** 2)
    return np.sqrt(weights) * (error - SHARED_ERROR * np.average(error, weights=weights))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("files", nargs="+", type=Path)
    rows = [row for file in parser.parse_args().files for row in json.loads(file.read_text())]
    shapes = [(Card(*row["card"]), Shape(*row["shape"]), choices(row)) for row in rows]

    def residuals(logarithms: np.ndarray) -> np.ndarray:
        costs = Costs(*np.exp(logarithms).tolist())
        return np.concatenate([errors(costs, *shape) for shape in shapes])

    fitted = least_squares(residuals, np.log(COSTS), loss="soft_l1", f_scale=0.03, max_nfev=12)
    for name, value in zip(Costs._fields, np.exp(fitted.x), strict=True):
        print(f"{name}: float = {value:.3g}")


if __name__ == "__main__":
    main()
