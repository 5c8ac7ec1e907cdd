"""Capturing work in a CUDA graph."""

import contextlib
import functools
import warnings
from collections.abc import Callable, Iterator
from typing import Any, TypeVar

import torch

T = TypeVar("T")


def capture(
    work: Callable[[], T],
    device: torch.device | None = None,
    *,
    pool: Any = None,
    warm_up: Callable[[], object] | None = None,
) -> tuple[torch.cuda.CUDAGraph, T]:
    """The graph, and the result that each replay writes again.

    `warm_up`, by default `work` itself, really runs first, so that kernels are loaded and
    workspaces exist. Graphs with one `pool` share their memory. No cached memory is freed.
    """
    with torch.cuda.device(device):
        stream, graph = _side_stream(torch.cuda.current_device()), torch.cuda.CUDAGraph()
        stream.wait_stream(torch.cuda.current_stream())
        try:
            with torch.cuda.stream(stream):
                (warm_up or work)()
                graph.capture_begin(pool, capture_error_mode="thread_local")
                try:
                    with no_synchronisation():  # an error from Python leaves the capture intact
                        result = work()
                finally:
                    graph.capture_end()
        finally:
            torch.cuda.current_stream().wait_stream(stream)
    return graph, result


@contextlib.contextmanager
def no_synchronisation() -> Iterator[None]:
    """Within this, an operation that makes the host wait for the GPU raises."""
    before = torch.cuda.get_sync_debug_mode()
    with warnings.catch_warnings(action="ignore"):  # that the mode is a prototype
        torch.cuda.set_sync_debug_mode("error")
    try:
        yield
    finally:
        torch.cuda.set_sync_debug_mode(before)


@functools.cache
def _side_stream(index: int) -> torch.cuda.Stream:
    """One for each device, since cuBLAS keeps a workspace for every stream that it has seen."""
    return torch.cuda.Stream(index)
