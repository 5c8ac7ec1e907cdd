"""Which path each GPU takes, on devices that only claim a compute capability."""

import warnings

import pytest
import torch

from moefp8 import kernels
from moefp8.cli.devices import describe_precisions
from moefp8.core.formats import BLOCK_FP8, FORMATS, MXFP4
from moefp8.kernels.config.spec import QuantizeSpec
from moefp8.kernels.runtime import cache, support
from moefp8.layers import placing

GPU = torch.device("cuda", 0)


@pytest.fixture
def card(monkeypatch):
    def forget():
        for function in (support.why_not, support.path, support.run_on):
            function.cache_clear()

    def claim(capability, loop="", cuda="13.0", guest=""):
        monkeypatch.setattr(torch.version, "cuda", cuda)
        monkeypatch.setattr(torch.cuda, "get_device_capability", lambda device: capability)
        monkeypatch.setattr(torch.cuda, "get_device_name", lambda device: "the card")
        monkeypatch.setenv(support.SWITCH, loop)
        monkeypatch.setenv(support.GUEST_SWITCH, guest)
        forget()

    yield claim
    forget()


def use_twice(precision="fp8"):
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        runs = support.run_on(GPU, precision), support.run_on(GPU, precision)
    return all(runs), [str(warning.message) for warning in caught]


@pytest.mark.parametrize(
    ("capability", "switch", "arch", "loop"),
    [
        ((8, 9), "", "sm_89", "portable"),
        ((9, 0), "", "sm_90a", "hopper"),
        ((9, 0), "portable", "sm_90a", "portable"),
        ((10, 0), "blackwell", "sm_100a", "blackwell"),
        ((12, 0), "", "sm_120a", "portable"),
        ((12, 1), "", "sm_120f", "portable"),
    ],
)
def test_a_card_with_fp8_runs_kernels_without_a_warning(card, capability, switch, arch, loop):
    card(capability, switch)
    assert use_twice() == (True, []) and support.path(GPU) == (arch, loop)


@pytest.mark.parametrize(("capability", "arch"), [((10, 0), "sm_100a"), ((10, 3), "sm_100f")])
def test_datacentre_blackwell_is_warned_once_of_the_emulation(card, capability, arch):
    card(capability)
    runs, (warning,) = use_twice()
    assert runs and "may be slower than BF16" in warning
    assert support.path(GPU) == (arch, "portable") and use_twice("bf16") == (True, [])


@pytest.mark.parametrize("capability", [(7, 0), (7, 5), (13, 0)])
def test_any_other_card_takes_the_pytorch_path_with_one_warning(card, capability):
    card(capability)
    runs, (warning,) = use_twice()
    assert (
        not runs
        and "PyTorch path" in warning
        and "the card has {}.{}".format(*capability) in warning
    )


@pytest.mark.parametrize(
    ("capability", "switch"), [((8, 9), "hopper"), ((12, 0), "blackwell"), ((9, 0), "fast")]
)
def test_a_loop_that_the_card_lacks_is_an_error(card, capability, switch):
    card(capability, switch)
    with pytest.raises(ValueError, match=f"MOEFP8_MAIN_LOOP must be .*portable on sm_.*'{switch}'"):
        support.run_on(GPU)


@pytest.mark.parametrize("cuda", ["11.8", "12.6"])
def test_a_torch_whose_cuda_cannot_load_kernels_never_launches_one(card, cuda):
    card((9, 0), cuda=cuda)
    runs, (warning,) = use_twice()
    assert not runs and f"CUDA 12.8 or later, and this one is for CUDA {cuda}" in warning
    with pytest.raises(RuntimeError, match=r"CUDA 12\.8 or later"):
        support.path(GPU)


@pytest.mark.parametrize("cuda", ["12.8", "12.10"])
def test_later_builds_for_cuda_12_run_kernels(card, cuda):
    card((9, 0), cuda=cuda)
    assert use_twice() == (True, [])


@pytest.mark.parametrize(("minor", "arch"), [(0, "sm_80"), (6, "sm_86"), (7, "sm_80")])
def test_ampere_has_kernels_for_all_but_fp8_operands(card, minor, arch):
    card((8, minor))
    assert use_twice("bf16") == (True, []) and support.path(GPU) == (arch, "portable")
    runs, (warning,) = use_twice()
    assert not runs and "the card has no FP8 tensor cores" in warning
    with pytest.raises(NotImplementedError, match=f"{arch} lacks the instructions"):
        cache.load(QuantizeSpec("bfloat16"), arch)
    kept = [spec for spec in kernels.all_specs("portable") if support.has_kernel(spec, arch)]
    assert {spec.operand for spec in kept if hasattr(spec, "operand")} == {"bf16"}


@pytest.mark.parametrize(
    ("capability", "switch", "in_fp8", "reason"),
    [
        ((8, 0), "", [], "no FP8 tensor cores"),
        ((8, 6), "", [], "no FP8 tensor cores"),
        ((8, 9), "", [BLOCK_FP8], "twice the memory"),
        ((9, 0), "", [BLOCK_FP8, MXFP4], "MXFP4 experts: fp8"),
        ((9, 0), "portable", [BLOCK_FP8], "twice the memory"),
        ((10, 0), "", [], "emulates"),
        ((10, 0), "blackwell", [BLOCK_FP8], "twice the memory"),
        ((12, 0), "", [BLOCK_FP8], "twice the memory"),
    ],
)
def test_unasked_every_format_runs_natively_in_its_own_size(
    card, capability, switch, in_fp8, reason
):
    card(capability, switch)
    for own in FORMATS.values():
        precision = placing.usual_precision(own, True, GPU)
        assert precision == ("fp8" if own in in_fp8 else "bf16")
        assert use_twice(precision) == (True, [])
        assert placing.why_widened(own, precision, True, GPU) is None
    assert reason in describe_precisions(GPU)[1]


@pytest.mark.parametrize("capability", [(8, 0), (8, 9), (10, 0)])
def test_any_function_as_the_activation_keeps_the_operations_that_can_be_traced(card, capability):
    card(capability)
    assert placing.usual_precision(MXFP4, False, GPU) == "fp8"


@pytest.mark.parametrize(("guest", "fp8"), [("sm_80", False), ("sm_89", True)])
def test_hopper_can_stand_for_an_older_card(card, guest, fp8):
    card((9, 0), guest=guest)
    assert support.path(GPU) == (f"{guest}@sm_90", "portable")
    assert (support.why_not(GPU) is None) == fp8


@pytest.mark.parametrize(("capability", "guest"), [((8, 9), "sm_80"), ((9, 0), "sm_120a")])
def test_no_other_card_can_stand_for_another(card, capability, guest):
    card(capability, guest=guest)
    with pytest.raises(ValueError, match="MOEFP8_PTX must be sm_80 or sm_89, on a Hopper GPU"):
        support.run_on(GPU)
