"""Capturing, on a model of torch 2.13's rules for streams and workspaces, and on a GPU."""

import contextlib
import itertools
import weakref
from concurrent.futures import ThreadPoolExecutor
from types import SimpleNamespace

import pytest
import torch

from moefp8.core import graphs


class Stream:
    def __init__(self, handle):
        self.cuda_stream, self.status, self.workspace = handle, 0, None
        self.record_event = self.wait_event = self.wait_stream = lambda *other: None


class Cuda:
    """The driver, `torch.cuda`, and work for them. A workspace is the memory that it came from."""

    def __init__(self):
        self.streams, self.handles = {0: Stream(0)}, itertools.count(1)
        self.current, self.capturing, self.mode = self.streams[0], None, 1

    def multiply(self):
        if self.current.workspace is None:
            self.current.workspace = self.capturing.memory if self.capturing else "torch's cache"
        return self.current.workspace

    def wait(self):
        if self.current.status:
            self.current.status = 2
            raise RuntimeError("operation not permitted when stream is capturing")

    def cuStreamCreate(self, handle, flags):
        handle._obj.value = next(self.handles)

    def cuStreamIsCapturing(self, stream, status):
        status._obj.value = self.streams[stream.value].status

    def cuStreamEndCapture(self, stream, graph):
        self.streams[stream.value].status = 0

    def cuStreamBeginCapture_v2(self, stream, mode):
        self.streams[stream.value].status = self.streams[stream.value].status or 1

    def cuThreadExchangeStreamCaptureMode(self, mode):
        self.mode, mode._obj.value = mode._obj.value, self.mode

    def ExternalStream(self, handle):
        return self.streams.setdefault(handle, Stream(handle))

    def CUDAGraph(self):
        return CUDAGraph(self)

    def current_stream(self):
        return self.current

    def current_device(self):
        return 0

    def device(self, device):
        return contextlib.nullcontext()

    @contextlib.contextmanager
    def stream(self, stream):
        before, self.current = self.current, stream
        try:
            yield
        finally:
            self.current = before


class CUDAGraph:
    def __init__(self, cuda):
        self.cuda = cuda

    def capture_begin(self, pool, capture_error_mode):
        self.memory, self.stream = pool or self, self.cuda.current
        self.cuda.capturing, self.stream.status = self, 1

    def capture_end(self):
        status, self.stream.status = self.stream.status, 0
        if status != 1:
            raise RuntimeError("operation failed due to a previous error during capture")
        self.cuda.capturing = None

    def reset(self):
        self.stream.workspace = None
        if self.cuda.mode != 2:
            self.cuda.wait()


@pytest.fixture
def cuda(monkeypatch):
    """It has no switch for the whole process, such as `set_sync_debug_mode`."""
    cuda = Cuda()
    monkeypatch.setattr(graphs, "torch", SimpleNamespace(cuda=cuda, zeros=lambda *a, **k: None))
    monkeypatch.setattr(graphs, "_driver", lambda: cuda)
    monkeypatch.setattr(graphs, "_idle_streams", {0: []})
    monkeypatch.setattr(graphs, "_pools", weakref.WeakValueDictionary())
    return cuda


def test_each_graph_has_a_workspace_in_its_own_memory_as_others_come_and_go(cuda):
    living = []
    for turn in range(40):
        graph, workspace = graphs.capture(cuda.multiply)
        assert workspace is graph.captured
        living.append(graph)
        if len(living) > 3:
            del living[turn % 3]
    assert len(cuda.streams) == 1 + 4


def test_the_graphs_of_a_pool_keep_its_stream_until_the_last_has_gone(cuda):
    first, second = (graphs.capture(cuda.multiply, pool="shared")[0] for _ in range(2))
    stream = first.stream
    assert second.stream is stream and stream.workspace == "shared"
    del first
    other = graphs.capture(cuda.multiply)[0]
    second.reset()
    assert other.stream is not stream and graphs.capture(cuda.multiply)[0].stream is stream


@pytest.mark.parametrize("noticed", [True, False])
def test_a_broken_capture_raises_and_leaves_torch_out_of_it(noticed, cuda):
    def work():
        with contextlib.nullcontext() if noticed else contextlib.suppress(RuntimeError):
            cuda.wait()

    with pytest.raises(RuntimeError, match="it waits for the GPU"):
        graphs.capture(work)
    assert cuda.capturing is None and cuda.current is cuda.streams[0]
    assert graphs.capture(cuda.multiply)[0].stream is cuda.streams[1]


def test_an_error_of_the_work_comes_through(cuda):
    with pytest.raises(ZeroDivisionError):
        graphs.capture(lambda: 1 / 0, warm_up=cuda.multiply)
    assert cuda.capturing is None


def test_a_graph_may_be_destroyed_during_a_capture(cuda):
    garbage = [graphs.capture(cuda.multiply)]
    graphs.capture(garbage.clear, warm_up=cuda.multiply)
    assert cuda.mode == 1 and cuda.streams[1].workspace is None


def product():
    """Few long rows, which cuBLAS splits through its workspace. Their sums are exact."""
    a, b = torch.randint(-1, 2, (2, 16, 2**16), device="cuda").float()
    return (lambda: a @ b.T), (a.double() @ b.double().T).float()


def assert_replays(graph, out, expected):
    out.fill_(torch.nan)
    graph.replay()
    assert torch.equal(out, expected)


@pytest.mark.gpu
def test_graphs_run_at_once_and_outlive_each_other():
    cases = [product() for _ in range(3)]
    made = [graphs.capture(work) for work, _ in cases]
    made[0][0].reset()
    torch.cuda.empty_cache()
    right = torch.ones(3, dtype=torch.bool, device="cuda")
    torch.cuda.synchronize()
    for index in [1, 2] * 200:
        graph, out = made[index]
        with torch.cuda.stream(graph.stream):
            graph.replay()
            right[index] &= (out == cases[index][1]).all()
    torch.cuda.synchronize()
    assert right.all()
    assert not {g.stream.cuda_stream for g, _ in made} & {
        torch.cuda.Stream().cuda_stream for _ in range(64)
    }


@pytest.mark.gpu
def test_another_thread_copies_during_a_capture():
    work, expected = product()

    def disturbed():
        out = work()
        assert torch.equal(thread.submit(expected.cpu).result(), on_host)
        return out + work()

    with ThreadPoolExecutor(1) as thread:
        on_host = thread.submit(expected.cpu).result()
        graph, out = graphs.capture(disturbed, warm_up=lambda: work() + work())
    assert_replays(graph, out, 2 * expected)


@pytest.mark.gpu
def test_a_graph_that_is_collected_during_a_capture_does_not_break_it():
    work, expected = product()
    garbage = [graphs.capture(work)]
    assert_replays(*graphs.capture(lambda: garbage.clear() or work(), warm_up=work), expected)


@pytest.mark.gpu
def test_work_that_waits_is_refused_and_the_process_goes_on():
    work, _ = product()
    for waiting in (lambda: work().sum().item(), lambda: work().nonzero()):
        with pytest.raises(RuntimeError, match="it waits for the GPU"):
            graphs.capture(waiting)
        torch.cuda.empty_cache()
        again, expected = product()  # which draws random numbers
        assert_replays(*graphs.capture(again), expected)
