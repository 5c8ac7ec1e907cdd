"""What the layers of one model share, and what keeps two callers from using it at once."""

import contextlib
import threading
import weakref
from collections.abc import Iterator
from typing import Any

import torch

BUFFERS = 2  # one is filled while the other is multiplied


class Buffer:
    """Rows for some experts that have no slot."""

    def __init__(self, count: int, size: int, device: torch.device) -> None:
        self.rows = torch.empty((count, size), dtype=torch.uint8, device=device)
        self.tags = torch.zeros(count, dtype=torch.int32, device=device)  # what each row holds
        # External, so that a graph too waits for a copy that an earlier call left running.
        self.filled = torch.cuda.Event(external=True) if device.type == "cuda" else None

    def wait(self) -> None:
        """Put the current stream behind any copy into it."""
        if self.filled is not None:
            self.filled.wait()


class Stage:
    """The buffers on one device, and the stream that fills them ahead."""

    def __init__(self, count: int, size: int, device: torch.device) -> None:
        buffers = min(BUFFERS, count)
        self.buffers = [Buffer(count // buffers, size, device) for _ in range(buffers)]
        self.ahead: int | None = None  # the layer whose first experts are on their way
        self.stream = torch.cuda.Stream(device, priority=-1) if device.type == "cuda" else None
        for buffer in self.buffers:
            if self.stream is not None and buffer.filled is not None:
                buffer.filled.record(self.stream)
                buffer.rows.record_stream(self.stream)
                buffer.tags.record_stream(self.stream)


class Group:
    """Layers that run one after the other, and stream through `count` rows of `size` bytes."""

    def __init__(self, count: int, size: int) -> None:
        self.count, self.size = count, size
        self.caches = weakref.WeakValueDictionary[int, Any]()
        self._stages = weakref.WeakValueDictionary[torch.device, Stage]()

    def stage_on(self, device: torch.device) -> Stage:
        found = self._stages.get(device)
        return found or self._stages.setdefault(device, Stage(self.count, self.size, device))

    def __reduce__(self) -> tuple:
        return Group, (self.count, self.size)


class Turns:
    """Calls change the slots, so those of all threads and streams are put in one order."""

    def __init__(self, device: torch.device) -> None:
        self.device, self.lock = device, threading.RLock()
        self.stream: torch.cuda.Stream | None = None  # of the last call
        self.done = torch.cuda.Event() if device.type == "cuda" else None

    @contextlib.contextmanager
    def take(self) -> Iterator[None]:
        if self.done is None:
            with self.lock:
                yield
            return
        with self.lock, torch.cuda.device(self.device):
            if torch.cuda.is_current_stream_capturing():
                yield
                return
            stream = torch.cuda.current_stream()
            if self.stream is None or stream != self.stream:
                stream.wait_event(self.done)
            try:
                yield
            finally:
                self.stream = stream
                self.done.record(stream)


_turns = weakref.WeakValueDictionary[torch.device, Turns]()


def turns_on(device: torch.device) -> Turns:
    return _turns.setdefault(device, Turns(device))


def turn(device: torch.device) -> contextlib.AbstractContextManager[None]:
    """For replaying, on the current stream, a graph that may hold offloaded experts."""
    turns = _turns.get(device)
    return contextlib.nullcontext() if turns is None else turns.take()
