"""Running jobs in another process, since a kernel that traps ends all GPU work in its own."""

import multiprocessing
from collections.abc import Callable, Iterator, Sequence
from multiprocessing.connection import Connection
from typing import Any, NamedTuple


class Failure(NamedTuple):
    reason: str


def isolated(function: Callable[[Any], Any], jobs: Sequence[Any], seconds: float) -> Iterator[Any]:
    """Each job's result, or a Failure if it raises, crashes or takes longer than this.

    The jobs after a failure get a fresh process.
    """
    context = multiprocessing.get_context("spawn")  # CUDA does not survive a fork
    remaining = list(jobs)
    while remaining:
        results, sender = context.Pipe(duplex=False)
        worker = context.Process(target=_work, args=(function, remaining, sender), daemon=True)
        worker.start()
        sender.close()  # so that the worker's death closes the pipe
        try:
            result = None
            while remaining and not isinstance(result, Failure):
                try:
                    answered = results.poll(seconds)
                    result = results.recv() if answered else Failure(f"no answer in {seconds:g} s")
                except EOFError:
                    worker.join()
                    result = Failure(f"the process ended with status {worker.exitcode}")
                del remaining[0]
                yield result
        finally:
            worker.kill()
            worker.join(seconds)
            results.close()


def _work(function: Callable[[Any], Any], jobs: Sequence[Any], results: Connection) -> None:
    for job in jobs:
        try:
            results.send(function(job))
        except Exception as error:
            summary = f"{type(error).__name__}: {error}".splitlines()[0]
            results.send(Failure(", ".join([summary, *getattr(error, "__notes__", ())])))
            return
