"""The Triton kernels against their twins. TRITON_INTERPRET=1 also runs them on a CPU."""

import os

import pytest
import torch

from moefp8.offload import twins
from moefp8.offload.rows import HostRows

kernels = pytest.importorskip("moefp8.offload.kernels")


@pytest.fixture(autouse=True)
def can_run(device):
    if device == "cpu" and not os.environ.get("TRITON_INTERPRET"):
        pytest.skip("needs a GPU, or Triton's interpreter")


@pytest.mark.parametrize(
    ("experts", "slots", "kept", "dtype"),
    [(3, 1, 0, torch.int64), (128, 31, 0, torch.int32), (384, 100, 60, torch.int64)],
)
def test_choose(experts, slots, kept, dtype, device):
    own = [torch.arange(experts).int(), torch.zeros(experts).int(), torch.zeros(2).long()]
    ours = [t.to(device, copy=True) for t in own]
    for step in range(300 if device == "cuda" else 18):
        pairs, every = (8, 8, 1, 0, 50, 1100)[step % 6], step % 4 == 3
        ids = torch.randint(-1, experts + 1, (pairs,), dtype=dtype)
        ids[5:6] += 2**32 if dtype == torch.int64 else 2**20
        got = kernels.choose(ids.to(device), *ours, kept, slots, every)
        expected = twins.choose(ids, *own, kept, slots, every)
        for a, b in zip([*got, *ours], [*expected, *own], strict=True):
            assert torch.equal(a.cpu(), b)


@pytest.mark.parametrize("size", [128, 128 * 1001, 128 * 9001])
def test_copy(size, device):
    host = HostRows(5, size)
    host.rows.random_()
    if device == "cuda":
        host.pin(torch.device(device, 0))
    expected = torch.zeros(7, size + 256, dtype=torch.uint8)
    rows = expected.to(device, copy=True)
    for wanted in ([-1] * 7, [7, -1, 3, -1, -1, 5, 7], [-1, 4, -1, -1, -1, 6, -1]):
        wanted = torch.tensor(wanted).int()
        kernels.copy(host.rows, 3, wanted.to(device), rows)
        twins.copy(host.rows, 3, wanted, expected)
        assert torch.equal(rows.cpu(), expected)
