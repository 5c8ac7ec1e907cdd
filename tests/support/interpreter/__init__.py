"""A pytest plugin that runs GPU tests with no GPU: `pytest -p interpreter --arch sm_89 -m gpu`.

Host memory stands for the card's, and each kernel's own host code launches its PTX on machine.cpp.
That finds wrong results, addresses outside a tensor, missing waits and deadlocks. It says nothing
of speed, the assembler or weakly ordered memory, and knows none of Hopper's instructions. Tests
of threads, processes, `torch.compile` or a move to the CPU cannot pass under it.
"""

import functools
import types

import pytest
import torch
from torch.overrides import TorchFunctionMode

from interpreter import addresses, kernel
from moefp8.kernels.runtime import cache, launch
from moefp8.reference import quick

GPU, MULTIPROCESSORS = torch.device("cuda", 0), 24


def pytest_addoption(parser):
    parser.addoption("--arch", default="sm_89", help="whose PTX to interpret")


def pytest_configure(config):
    capability = divmod(int(config.getoption("arch").removeprefix("sm_")), 10)
    card = types.SimpleNamespace(name="the interpreter", multi_processor_count=MULTIPROCESSORS)
    card.memory_clock_rate, card.memory_bus_width, card.L2_cache_size = 0, 0, 2**25
    torch.version.cuda = torch.version.cuda or "13.0"
    torch.cuda.is_available = lambda: True
    torch.cuda.get_device_capability = lambda device=None: capability
    torch.cuda.get_device_properties = lambda device=None: card
    torch.cuda.is_current_stream_capturing = lambda: False
    torch.cuda.synchronize = torch.cuda.empty_cache = lambda device=None: None
    torch.cuda._lazy_init = lambda: pytest.skip("the interpreter has no streams or graphs")
    cache.load, launch.run = _load, _run
    quick.suits = lambda x, layer: False  # its C function would get the card's addresses


@functools.cache
def _load(spec, arch):
    return kernel.interpreted(*kernel.compiled(spec, arch))


def _run(device, launches):
    for run, records in launches:
        run(records, 0)


class _OnTheHost(TorchFunctionMode):
    """Every tensor is in host memory, and says that it is on the GPU."""

    def __torch_function__(self, function, types, args=(), kwargs=None):
        def moved(value):
            return "cpu" if type(value) in (str, torch.device) and "cuda" in str(value) else value

        if function is torch.device:
            return function(*args, **kwargs or {})
        if function is torch.Tensor.cuda:
            return args[0]
        if function is torch.Tensor.data_ptr:
            return addresses.on_the_card(args[0].untyped_storage(), function(args[0]))
        result = function(*map(moved, args), **{k: moved(v) for k, v in (kwargs or {}).items()})
        return GPU if isinstance(result, torch.device) and args and _is_host(args[0]) else result


def _is_host(value):
    return isinstance(value, torch.Tensor) and value.is_cpu


@pytest.fixture(autouse=True)
def on_the_host():
    with _OnTheHost():
        yield
