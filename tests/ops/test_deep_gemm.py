import importlib
import json
import math
import os
import subprocess
import sys
import types

import pytest
import torch
from formulas import product
from helpers import Guarded, random_activations, random_batch, random_experts, random_weights

from moefp8 import deep_gemm
from moefp8.core import graphs
from moefp8.kernels.runtime import launch

A, B = random_activations(4, 256), random_weights(256, 256)
A3, B3 = random_activations(2, 4, 256), random_weights(2, 256, 256)
D, D3 = torch.empty(4, 256), torch.empty(2, 4, 256)
LABELS, COUNTS = torch.zeros(4, dtype=torch.int32), torch.ones(2, dtype=torch.int32)


def operands(a_shape, b_shape, device):
    """With scales prepared as a serving stack prepares them."""
    pairs = []
    for shape, draw, is_sfa in (
        (a_shape, random_activations, True),
        (b_shape, random_weights, False),
    ):
        data, scale = draw(*shape, device=device, integers=True)
        groups = shape[0] if len(shape) == 3 else None
        scale = deep_gemm.transform_sf_into_required_layout(
            sf=scale,
            mn=shape[-2],
            k=shape[-1],
            recipe=(1, 128, 128),
            num_groups=groups,
            is_sfa=is_sfa,
            disable_ue8m0_cast=True,
        )
        pairs.append((data, scale))
    return pairs


def labels_of(groups, device):
    """(expert, rows) pairs in the aligned layout."""
    alignment = deep_gemm.get_mk_alignment_for_contiguous_layout()
    labels = [label for e, rows in groups for label in [e] * rows + [-1] * (-rows % alignment)]
    return torch.tensor(labels, dtype=torch.int32, device=device)


def assert_labelled(d, a, b, labels):
    real = (labels >= 0).nonzero()[:, 0]
    assert torch.equal(d[real], product(a, b)[labels[real], real].to(d.dtype))
    assert d[labels < 0].isnan().all()


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float32])
def test_dense(device, dtype):
    a, b = operands((67, 384), (576, 384), device)
    d = torch.full((67, 576), math.nan, dtype=dtype, device=device)
    assert deep_gemm.fp8_gemm_nt(a, b, d, recipe=(1, 128, 128), disable_ue8m0_cast=False) is None
    assert torch.equal(d, product(a, b).to(dtype))


@pytest.mark.parametrize("n, k", [(384, 256), (131, 200)])
@pytest.mark.parametrize(
    "groups",
    [
        [(0, 1), (1, 127), (2, 129), (4, 255)],
        [(3, 128), (3, 5), (-1, 128), (0, 300), (-1, 256)],
        [(-1, 128)],
        [],
    ],
)
def test_contiguous(device, groups, n, k):
    labels = labels_of(groups, device)
    a, b = operands((len(labels), k), (5, n, k), device)
    a[0].view(torch.uint8)[labels < 0], a[1][labels < 0] = 0x7F, math.nan
    guarded = Guarded(len(labels), n, device=device)
    deep_gemm.m_grouped_fp8_gemm_nt_contiguous(a, b, guarded.out, labels, disable_ue8m0_cast=True)
    assert_labelled(guarded.out, a, b, labels)
    assert guarded.intact()


def test_contiguous_with_a_short_last_block(device):
    labels = labels_of([(1, 3), (0, 40)], device)[:170]
    a, b = operands((170, 128), (2, 128, 128), device)
    guarded = Guarded(170, 128, device=device, rows=128)
    deep_gemm.m_grouped_fp8_gemm_nt_contiguous(a, b, guarded.out, labels)
    assert_labelled(guarded.out, a, b, labels)
    assert guarded.intact()


@pytest.mark.gpu
def test_contiguous_replays_with_new_labels():
    labels = labels_of([(0, 384)], "cuda")
    a, b = operands((384, 256), (3, 256, 256), "cuda")
    d = torch.empty(384, 256, dtype=torch.bfloat16, device="cuda")
    graph, _ = graphs.capture(lambda: deep_gemm.m_grouped_fp8_gemm_nt_contiguous(a, b, d, labels))
    labels.copy_(labels_of([(1, 7), (2, 130)], "cuda"))
    d.fill_(math.nan)
    graph.replay()
    assert_labelled(d, a, b, labels)


@pytest.mark.parametrize("labels", [[0, 0, 1, 1], [-1, 0, 0, 0], [0, -1, 0, -1], [2] * 4, [-2] * 4])
def test_the_pytorch_path_refuses_labels_that_break_the_layout(labels):
    with pytest.raises(ValueError, match="each block of 128 row labels must"):
        deep_gemm.m_grouped_fp8_gemm_nt_contiguous(A, B3, D, torch.tensor(labels).int())


@pytest.mark.parametrize("name", ["m_grouped_fp8_gemm_nt_masked", "fp8_m_grouped_gemm_nt_masked"])
def test_masked(device, name):
    sizes = [0, 130, 1, 64]
    a, b = operands((4, 130, 256), (4, 384, 256), device)
    d = torch.full((4, 130, 384), math.nan, dtype=torch.bfloat16, device=device)
    masked_m = torch.tensor(sizes, dtype=torch.int32, device=device)
    getattr(deep_gemm, name)(a, b, d, masked_m, 49, recipe_a=(1, 128), recipe_b=[128, 128])
    for got, expected, size in zip(d, product(a, b), sizes, strict=True):
        assert torch.equal(got[:size], expected[:size].bfloat16())
        assert got[size:].isnan().all()


@pytest.mark.parametrize("shape, strides", [((5, 3), (1, 8)), ((2, 9, 3), (36, 1, 12))])
def test_activation_scales_become_column_major_and_aligned(shape, strides):
    scale = torch.rand(shape)
    aligned = deep_gemm.get_mn_major_tma_aligned_tensor(scale)
    assert torch.equal(aligned, scale)
    assert aligned.stride() == strides
    assert deep_gemm.get_mn_major_tma_aligned_tensor(aligned) is aligned


def test_helpers():
    assert [deep_gemm.get_tma_aligned_size(17, size) for size in (1, 2, 4)] == [32, 24, 20]
    assert deep_gemm.get_theoretical_mk_alignment_for_contiguous_layout(3) == 128
    assert deep_gemm.transform_sf_into_required_layout(B.scale, 256, 256, (128, 128)) is B.scale
    assert deep_gemm.transform_sf_into_required_layout(A.scale, 4, 256, (1, 128)).stride() == (1, 4)


@pytest.fixture
def no_limit_afterwards():
    yield
    deep_gemm.set_num_sms(0)


def test_a_server_can_keep_multiprocessors_back(monkeypatch, no_limit_afterwards):
    monkeypatch.setattr(torch.cuda, "current_device", lambda: 0)
    monkeypatch.setattr(launch, "_multiprocessors_of", lambda device: 132)
    for asked, expected in ((112, 112), (132, 132), (20, 20), (0, 132), (500, 132)):
        deep_gemm.set_num_sms(asked)
        assert deep_gemm.get_num_sms() == launch.multiprocessors(torch.device("cuda")) == expected


def gemm_grids(call, trace):
    """The blocks of each launched kernel that takes most of a multiprocessor's shared memory."""
    with torch.profiler.profile(activities=[torch.profiler.ProfilerActivity.CUDA]) as profile:
        result = call()
        torch.cuda.synchronize()
    profile.export_chrome_trace(str(trace))
    events = json.loads(trace.read_text())["traceEvents"]
    launches = [event["args"] for event in events if event.get("cat") == "kernel"]
    return result, [math.prod(a["grid"]) for a in launches if a["shared memory"] > 2**16]


@pytest.mark.gpu
@pytest.mark.parametrize("limit", [2, 21])
def test_the_limit_reaches_the_launches_and_changes_no_bit(limit, no_limit_afterwards, tmp_path):
    a, b = operands((700, 384), (576, 384), "cuda")
    layer = random_experts(8, 384, 256, "cuda")
    batch = random_batch(layer, 300, 3)

    def call():
        d = torch.empty(700, 576, device="cuda")
        deep_gemm.fp8_gemm_nt(a, b, d)
        return d, layer(*batch)

    expected = call()
    deep_gemm.set_num_sms(limit)
    got, grids = gemm_grids(call, tmp_path / "trace.json")
    assert grids and max(grids) <= limit
    assert all(map(torch.equal, got, expected))


contiguous, masked = (
    deep_gemm.m_grouped_fp8_gemm_nt_contiguous,
    deep_gemm.fp8_m_grouped_gemm_nt_masked,
)
transform = deep_gemm.transform_sf_into_required_layout


@pytest.mark.parametrize(
    "error, words, call",
    [
        (NotImplementedError, "c must", lambda: deep_gemm.fp8_gemm_nt(A, B, D, D)),
        (NotImplementedError, "recipe must", lambda: contiguous(A, B3, D, LABELS, (1, 1, 128))),
        (NotImplementedError, "recipe_b", lambda: masked(A3, B3, D3, COUNTS, 1, recipe_b=(1, 32))),
        (NotImplementedError, "psum", lambda: contiguous(A, B3, D, COUNTS, use_psum_layout=True)),
        (NotImplementedError, "recipe must", lambda: transform(A.scale, 4, 256, (1, 32))),
        (NotImplementedError, "128", lambda: deep_gemm.set_mk_alignment_for_contiguous_layout(64)),
        (ValueError, "new_num_sms must be at least 2", lambda: deep_gemm.set_num_sms(-4)),
        (TypeError, "enable_overlap", lambda: masked(A3, B3, D3, COUNTS, 1, enable_overlap=True)),
        (TypeError, "a.scale must", lambda: deep_gemm.fp8_gemm_nt((A.data, A.scale.int()), B, D)),
        (TypeError, "d must", lambda: deep_gemm.fp8_gemm_nt(A, B, None)),
        (ValueError, "d must", lambda: masked(A3, B3, D, COUNTS, 1)),
        (ValueError, "masked_m must", lambda: masked(A3, B3, D3, LABELS, 1)),
        (ValueError, "grouped_layout must", lambda: contiguous(A, B3, D, COUNTS)),
        (ValueError, "is_sfa must", lambda: transform(A.scale, 4, 256, (1, 128, 128))),
        (ValueError, "sf must", lambda: transform(A.scale, 4, 256, (128, 128))),
        (AttributeError, "no 'fp8_mqa_logits'", lambda: deep_gemm.fp8_mqa_logits),
    ],
)
def test_what_is_lacking_or_wrong_raises(error, words, call):
    with pytest.raises(error, match=words):
        call()


@pytest.mark.slow
def test_a_two_line_module_stands_in_for_deep_gemm(tmp_path):
    (tmp_path / "deep_gemm.py").write_text("from moefp8.deep_gemm import install\ninstall()\n")
    program = (
        "from deep_gemm.utils.layout import get_tma_aligned_size\n"
        "import deep_gemm.utils.math, importlib.util\n"
        "assert importlib.util.find_spec('deep_gemm')\n"
        "print(deep_gemm.fp8_gemm_nt.__module__, deep_gemm.utils.math.align(5, 4))"
    )
    path = os.pathsep.join([str(tmp_path), *sys.path])
    output = subprocess.check_output(
        [sys.executable, "-c", program], env={**os.environ, "PYTHONPATH": path}, text=True
    )
    assert output.split() == ["moefp8.deep_gemm", "8"]


def test_install_refuses_to_come_second(monkeypatch):
    monkeypatch.setitem(sys.modules, "deep_gemm", types.SimpleNamespace(fp8_gemm_nt=print))
    with pytest.raises(RuntimeError, match="already imported"):
        deep_gemm.install()


REAL = {
    "__init__.py": "from . import utils\nfrom ._C import *\n",
    "_C.py": "told = []\nset_num_sms = told.append\nfp8_gemm_nt = fp8_mqa_logits = 'theirs'\n",
    "testing.py": "from deep_gemm import fp8_gemm_nt\n",
    "utils/__init__.py": "from .layout import *\n",
    "utils/layout.py": "get_tma_aligned_size = per_token_cast_to_fp8 = 'theirs'\n",
}


@pytest.fixture
def real_package(tmp_path, monkeypatch, no_limit_afterwards):
    """A package of DeepGEMM's name and shape on the path. Whatever imports it is undone."""
    for name, text in REAL.items():
        file = tmp_path / "site" / "deep_gemm" / name
        file.parent.mkdir(parents=True, exist_ok=True)
        file.write_text(text)
    monkeypatch.syspath_prepend(tmp_path / "site")
    monkeypatch.setattr(deep_gemm, "_real", None)
    yield tmp_path / "site" / "deep_gemm"
    for name in [name for name in sys.modules if name.split(".")[0] == "deep_gemm"]:
        del sys.modules[name]


@pytest.mark.parametrize("shim", [None, "deep_gemm.py", "deep_gemm/__init__.py"])
def test_install_passes_on_what_it_does_not_replace(real_package, shim, tmp_path, monkeypatch):
    if shim:
        (tmp_path / shim).parent.mkdir(exist_ok=True)
        (tmp_path / shim).write_text("from moefp8.deep_gemm import install\ninstall()\n")
        monkeypatch.syspath_prepend(tmp_path)
    else:
        deep_gemm.install()
    seen = importlib.import_module("deep_gemm")
    deep_gemm.install()
    assert seen.fp8_gemm_nt is deep_gemm.fp8_gemm_nt and seen.fp8_mqa_logits == "theirs"
    assert importlib.import_module("deep_gemm.testing").fp8_gemm_nt is deep_gemm.fp8_gemm_nt
    for helpers in (seen.utils, importlib.import_module("deep_gemm.utils.layout")):
        assert helpers.get_tma_aligned_size is deep_gemm.get_tma_aligned_size
        assert helpers.per_token_cast_to_fp8 == "theirs"
    seen.set_num_sms(112)
    assert seen.told == [112]


def test_install_outlives_a_deep_gemm_that_cannot_be_imported(real_package):
    (real_package / "_C.py").write_text("raise ImportError('libcudart.so.12 is missing')")
    with pytest.warns(UserWarning, match="libcudart.so.12 is missing"):
        deep_gemm.install()
    assert importlib.import_module("deep_gemm").fp8_gemm_nt is deep_gemm.fp8_gemm_nt
