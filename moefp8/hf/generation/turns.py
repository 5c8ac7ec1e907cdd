"""Keeping the answers of other threads away from a compile and a capture.

Both change what the whole process shares. A compile patches `nn.Module`, makes transformers take
the paths that it keeps for tracing, puts the generators back as it found them, and synchronises the
device, which breaks a capture. In torch 2.11 no thread may sample during a capture.

Neither context is held while the user's code runs, which may itself wait for another answer.
"""

import contextlib
import threading
from collections.abc import Iterator

import torch

_LOCKS = [threading.RLock() for _ in range(16)]  # so that GPUs do not wait for each other


def on(device: torch.device) -> contextlib.AbstractContextManager[object]:
    """For running a model, or sampling. Never ask for `alone` within it."""
    return _LOCKS[(device.index or 0) % len(_LOCKS)]


@contextlib.contextmanager
def alone() -> Iterator[None]:
    with contextlib.ExitStack() as held:
        for lock in _LOCKS:
            held.enter_context(lock)
        yield
