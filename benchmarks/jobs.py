"""Running work in processes of its own, side by side as far as the cores and the card allow.

They are forked from a server that has imported torch, which saves each of them seconds.
"""

import contextlib
import fcntl
import math
import multiprocessing
import multiprocessing.connection
import multiprocessing.forkserver
import os
import signal
import tempfile
import time
import traceback
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any

Send = Callable[[Any], None]
_FORKED = multiprocessing.get_context("forkserver")


@dataclass(eq=False)
class Job:
    """`work` runs in the new process, and `hear` gets what it sends. The others run in this one."""

    work: Callable[[Send], object]
    ended: Callable[[str | None], Iterable["Job"]]  # takes why it failed, and gives what follows
    hear: Send = print
    gigabytes: float = math.inf  # on the card
    patience: float = 240  # seconds for which it may send nothing


def start_server() -> None:
    _FORKED.set_forkserver_preload(["torch", "triton"])  # neither starts CUDA
    multiprocessing.forkserver.ensure_running()


def _work(work: Callable[[Send], object], pipe: multiprocessing.connection.Connection) -> None:
    os.setpgid(0, 0)  # so that its compilers end with it
    try:
        work(lambda message: pipe.send(("said", message)))
        pipe.send(("ended", None))
    except Exception as error:
        traceback.print_exc(limit=-4)
        pipe.send(("ended", described(error)))


def described(error: Exception) -> str:
    return f"{type(error).__name__}: {error}"[:300]


@contextlib.contextmanager
def sharing() -> Iterator[Callable[[], None]]:
    """Jobs prepare side by side in here. What it yields waits until this one is alone."""
    with Path(tempfile.gettempdir(), "moefp8-benchmark.lock").open("w") as lock:
        fcntl.flock(lock, fcntl.LOCK_SH)
        yield lambda: fcntl.flock(lock, fcntl.LOCK_EX)


class _Process:
    def __init__(self, job: Job) -> None:
        self.job, self.heard = job, time.monotonic()
        self.pipe, theirs = _FORKED.Pipe(duplex=False)
        self.process = _FORKED.Process(target=_work, args=(job.work, theirs))
        self.process.start()
        theirs.close()

    def listen(self) -> tuple[bool, str | None]:
        """Whether it has ended, and why it failed."""
        alive = self.process.is_alive()
        with contextlib.suppress(EOFError):
            while self.pipe.poll():
                kind, message = self.pipe.recv()
                if kind == "ended":
                    return True, message
                self.job.hear(message)
                self.heard = time.monotonic()
        if not alive:
            return True, f"its process ended with status {self.process.exitcode}"
        silent = time.monotonic() - self.heard > self.job.patience
        return silent, f"it was silent for {self.job.patience:g} s"

    def end(self) -> None:
        with contextlib.suppress(ProcessLookupError):
            os.killpg(self.process.pid, signal.SIGKILL)
        self.process.kill()
        self.process.join()
        self.pipe.close()


def run(jobs: Iterable[Job], gigabytes: float, deadline: float = math.inf) -> None:
    """Start each as soon as it fits. All that are unfinished at the monotonic `deadline` end."""
    waiting, running, cores = list(jobs), [], len(os.sched_getaffinity(0))
    try:
        while (waiting or running) and time.monotonic() < deadline:
            for job in list(waiting):
                needed = job.gigabytes + sum(other.job.gigabytes for other in running)
                if not running or (needed <= gigabytes and len(running) < cores):
                    running.append(_Process(job))
                    waiting.remove(job)
            multiprocessing.connection.wait([each.pipe for each in running], timeout=0.2)
            for each in list(running):
                over, failure = each.listen()
                if over:
                    running.remove(each)
                    each.end()
                    waiting[:0] = each.job.ended(failure)
    finally:
        for each in running:
            each.end()
