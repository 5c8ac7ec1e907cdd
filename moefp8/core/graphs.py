"""Capturing work in a CUDA graph, with no change to what other threads share.

torch keeps a cuBLAS workspace for each stream, and a graph holds the address of the one that it was
captured with. Graphs from one stream would race on it, and from torch 2.13 on, the first to be
destroyed frees it. So each living graph has a stream to itself, on which cuBLAS is first called
during the capture. That also puts the workspace into the graph's own memory, where it outlasts
torch's clearing of workspaces.
"""

import collections
import ctypes
import functools
import weakref
from collections.abc import Callable
from typing import Any, TypeVar

import torch

T = TypeVar("T")

_NON_BLOCKING = 1  # CUstream_flags
_RELAXED = 2  # CUstreamCaptureMode
_ACTIVE = 1  # CUstreamCaptureStatus


def capture(
    work: Callable[[], T],
    device: torch.device | None = None,
    *,
    pool: Any = None,
    warm_up: Callable[[], object] | None = None,
) -> tuple["Graph", T]:
    """The graph, and the result that each replay writes again.

    `warm_up`, by default `work` itself, really runs first, so that kernels are loaded. Graphs with
    one `pool` share their memory, and must not run at once. No cached memory is freed. Work that
    waits for the GPU raises RuntimeError.
    """
    with torch.cuda.device(device):
        (warm_up or work)()
        caller = torch.cuda.current_stream()
        ready = caller.record_event()  # which also gives this thread the device's context
        graph = Graph(pool)
        graph.stream.wait_event(ready)
        try:
            with torch.cuda.stream(graph.stream):
                return graph, _record(graph.captured, work, pool)
        except BaseException:
            graph.reset()
            raise
        finally:
            caller.wait_stream(graph.stream)


class Graph:
    """It replays on the current stream, which may be its own `stream`."""

    def __init__(self, pool: Any) -> None:
        lease = _Lease() if pool is None else _pools.setdefault(pool, _Lease())
        self.stream, self.captured = lease.stream, torch.cuda.CUDAGraph()
        self.reset = weakref.finalize(self, _destroy, self.captured, lease)
        self.reset.atexit = False

    def replay(self) -> None:
        self.captured.replay()


class _Lease:
    """The use of a stream. The graphs of a pool share one, since only so do they share memory."""

    def __init__(self) -> None:
        idle = _idle_streams[torch.cuda.current_device()]
        try:  # before torch 2.13, each new stream would keep a workspace for good
            self.stream = idle.pop()
        except IndexError:
            self.stream = _new_stream()
        weakref.finalize(self, idle.append, self.stream)


_pools: weakref.WeakValueDictionary[Any, _Lease] = weakref.WeakValueDictionary()
_idle_streams: dict[int, list[torch.cuda.Stream]] = collections.defaultdict(list)


def _record(graph: torch.cuda.CUDAGraph, work: Callable[[], T], pool: Any) -> T:
    stream = ctypes.c_void_p(torch.cuda.current_stream().cuda_stream)
    graph.capture_begin(pool, capture_error_mode="thread_local")
    try:
        return work()
    finally:
        status = ctypes.c_int()
        _driver().cuStreamIsCapturing(stream, ctypes.byref(status))
        if status.value != _ACTIVE:
            _abandon(graph, stream)
            raise RuntimeError(
                "the work cannot be captured: it waits for the GPU, or another thread "
                "synchronised the whole device"
            )
        graph.capture_end()


def _abandon(graph: torch.cuda.CUDAGraph, stream: ctypes.c_void_p) -> None:
    """End a broken capture. torch is given a sound one to end in its place.

    It would raise before it took its allocator and its generator out of the capture, and in torch
    2.11 the process could then never draw a random number again.
    """
    _driver().cuStreamEndCapture(stream, ctypes.byref(ctypes.c_void_p()))
    _driver().cuStreamBeginCapture_v2(stream, _RELAXED)
    try:
        torch.zeros(1, device="cuda")  # it warns of an empty graph
    finally:
        graph.capture_end()


def _destroy(graph: torch.cuda.CUDAGraph, lease: _Lease) -> None:
    """The lease lasts until this is done. The collector may call it in the midst of a capture."""
    mode = ctypes.c_int(_RELAXED)
    _driver().cuThreadExchangeStreamCaptureMode(ctypes.byref(mode))
    try:
        graph.reset()
    finally:
        _driver().cuThreadExchangeStreamCaptureMode(ctypes.byref(mode))


def _new_stream() -> torch.cuda.Stream:
    """`torch.cuda.Stream()` deals out the same 32 streams to all who ask."""
    handle = ctypes.c_void_p()
    if error := _driver().cuStreamCreate(ctypes.byref(handle), _NON_BLOCKING):
        raise RuntimeError(f"the CUDA driver could not create a stream (error {error})")
    return torch.cuda.ExternalStream(handle.value)


@functools.cache
def _driver() -> ctypes.CDLL:
    return ctypes.CDLL("libcuda.so.1")
