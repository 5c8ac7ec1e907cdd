"""Run the benchmarks on this machine's GPU, store the results, and write them into the docs.

The peers compile first, all at once. Each section then has the card to itself, in a process of its
own, and each cell is stored as soon as it is measured. `vllm` runs only if it is named, since vLLM
needs an environment of its own.
"""

import argparse
import collections
import functools
import math
import os
import sys
import time
from collections.abc import Callable
from pathlib import Path
from typing import Any

import jobs
import report
import results
import score
import sections
from results import Row

STRIKES = 2  # a contender that ends so many processes is out for the rest of its section


def _warm(name: str, what: tuple, send: jobs.Send) -> None:
    sections.load(name).warm(*what)


def _ceilings(send: jobs.Send) -> None:
    from ceilings import ceilings

    send(ceilings())


def _measure(name: str, todo: list[tuple[Row, dict]], rates: tuple, send: jobs.Send) -> None:
    section = sections.load(name)
    for cell, barred in todo:
        send(cell | section.measure(cell, sections.Bench(rates, barred, send)))


class Progress:
    """Takes cells through a process, and through another if a fault or a hang ends that one.

    The process sends each row, and before that the name of each contender that it runs.
    """

    def __init__(self, name: str, cells: list[Row], rates: tuple, keep: Callable) -> None:
        self.name, self.left, self.rates, self.keep = name, list(cells), rates, keep
        self.running: str | None = None
        self.faults: dict[str, dict[tuple, str]] = collections.defaultdict(dict)

    def next_jobs(self) -> list[jobs.Job]:
        if not self.left:
            return []
        section, todo = sections.load(self.name), [(c, self._barred(c)) for c in self.left]
        work = functools.partial(_measure, self.name, todo, self.rates)
        needed = section.gigabytes(self.left[0])
        return [jobs.Job(work, self._ended, self._hear, needed, section.patience)]

    def _barred(self, cell: Row) -> dict[str, str]:
        here = results.cell_of(cell)
        return {
            name: found.get(here, f"not run, after {STRIKES} faults in other cells")
            for name, found in self.faults.items()
            if here in found or len(found) >= STRIKES
        }

    def _hear(self, message: Row | str | None) -> None:
        if isinstance(message, dict):
            self.keep(message)
            del self.left[0]
        self.running = message if isinstance(message, str) else None

    def _ended(self, failure: str | None) -> list[jobs.Job]:
        if failure and self.running:
            self.faults[self.running][results.cell_of(self.left[0])] = failure
        elif failure and self.left:
            self.keep(self.left.pop(0) | {"failed": failure})
        self.running = None
        return self.next_jobs()


class Run:
    def __init__(self, card: str, gigabytes: float, folder: Path, seconds: float) -> None:
        self.card, self.gigabytes, self.folder, self.seconds = card, gigabytes, folder, seconds
        self.began, self.rates = time.monotonic(), (math.nan, math.nan)
        self.problems: list[str] = []

    def say(self, *words: Any) -> None:
        print(f"{time.monotonic() - self.began:4.0f} s", *words, flush=True)

    def _noted(self, what: str, failure: str | None) -> list[jobs.Job]:
        if failure:
            self.say(f"{what} failed: {failure}")
        return []

    def compile_peers(self, chosen: dict[str, list[Row]]) -> None:
        """What is unfinished after half the time compiles when a cell needs it."""
        queue = [
            jobs.Job(
                functools.partial(_warm, name, what),
                functools.partial(self._noted, f"compiling {name} {what}"),
                gigabytes=needed,
            )
            for name, cells in chosen.items()
            for what, needed in sections.load(name).warm_ups(cells)
        ]
        self.say(f"compiling the peers, in {len(queue)} processes")
        jobs.run(queue, self.gigabytes, self.began + self.seconds / 2)

    def measure_card(self) -> None:
        ended = functools.partial(self._noted, "measuring the floors")
        job = jobs.Job(_ceilings, ended, functools.partial(setattr, self, "rates"), patience=60)
        jobs.run([job], self.gigabytes, self.began + self.seconds)
        read, products = (rate / 1e6 for rate in self.rates)
        self.say(f"{self.card} reads {read:.2f} TB/s, and multiplies {products:.0f} TFLOP/s")

    def measure(self, name: str, cells: list[Row]) -> None:
        rows: list[Row] = []

        def keep(row: Row) -> None:
            rows.append(row)
            results.merge(self.folder, self.card, name, [row])
            figures = row.get("us") or {k: v for k, v in row.items() if k not in results.CELL}
            shown = (f"{k} {v:.1f}" if type(v) is float else f"{k} {v}" for k, v in figures.items())
            self.say(name, *results.cell_of(row), "|", ", ".join(shown))

        groups = [[cell] for cell in cells] if sections.load(name).apart else [cells]
        parts = [Progress(name, group, self.rates, keep) for group in groups]
        queue = [job for part in parts for job in part.next_jobs()]
        jobs.run(queue, self.gigabytes, self.began + self.seconds)
        self.problems += [f"{name}: {fault}" for fault in score.faults(rows)]
        if missing := len(cells) - len(rows):
            self.problems.append(f"{name}: no time for {missing} cells, which keep their old rows")


def main(argv: list[str] | None = None) -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    add = parser.add_argument
    add("sections", nargs="*", metavar="SECTION", help=f"of {', '.join(sections.MODULES)}")
    add("--models", nargs="+", metavar="MODEL", help="only these, in sections that have models")
    add("--seconds", type=float, default=math.inf, help="stop after so long, with what there is")
    add("--compiled", action="store_true", help="the peers' caches are full already")
    add("--results", type=Path, metavar="FOLDER", help="store them there, and leave the docs")
    args = parser.parse_args(argv)
    if unknown := set(args.sections) - set(sections.MODULES):
        parser.error(f"no section is called {min(unknown)}")
    began = time.monotonic()
    jobs.start_server()
    import torch

    names = args.sections or sections.USUAL
    chosen = {name: sections.load(name).cells() for name in names}
    if args.models:
        known = {cell.get("model") for cells in chosen.values() for cell in cells}
        if unknown := set(args.models) - known:
            parser.error(f"these sections have no model called {min(unknown)}")
        for cells in chosen.values():
            cells[:] = [cell for cell in cells if cell.get("model") in (None, *args.models)]
    if not torch.cuda.is_available():
        parser.error("the benchmarks need a GPU. report.py writes the docs from stored results")
    card = torch.cuda.get_device_properties(0)
    label = "-".join(filter(None, (results.short_name(card.name), os.getenv("MOEFP8_MAIN_LOOP"))))
    run = Run(label, card.total_memory / 1e9 - 6, args.results or results.FOLDER, args.seconds)
    run.began = began
    if not args.compiled:
        run.compile_peers(chosen)
    run.measure_card()
    for name, cells in chosen.items():
        run.measure(name, cells)
    for problem in run.problems:
        run.say(problem)
    if not args.results:
        report.write()
    return int(bool(run.problems))


if __name__ == "__main__":
    sys.exit(main())
