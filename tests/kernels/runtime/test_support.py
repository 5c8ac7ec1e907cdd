"""Which path each GPU takes, on devices that only claim a compute capability."""

import warnings

import pytest
import torch

from moefp8.kernels.runtime import support

GPU = torch.device("cuda", 0)


@pytest.fixture
def card(monkeypatch):
    def forget():
        for function in (support.why_not, support.path, support.run_on, support.run_layer_on):
            function.cache_clear()

    def claim(capability, loop="", cuda="13.0"):
        monkeypatch.setattr(torch.version, "cuda", cuda)
        monkeypatch.setattr(torch.cuda, "get_device_capability", lambda device: capability)
        monkeypatch.setattr(torch.cuda, "get_device_name", lambda device: "the card")
        monkeypatch.setenv(support.SWITCH, loop)
        forget()

    yield claim
    forget()


def use_twice():
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        runs = support.run_on(GPU), support.run_on(GPU)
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
    assert support.path(GPU) == (arch, "portable")


@pytest.mark.parametrize("capability", [(7, 5), (8, 0), (8, 6), (13, 0)])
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


def test_bf16_operands_take_the_twin_where_no_kernel_expands_weights(card):
    card((9, 0))
    assert support.run_layer_on(GPU, "bf16")
    card((8, 9))
    assert support.run_layer_on(GPU, "fp8")
    with pytest.warns(UserWarning, match='portable main loop has no kernel for precision="bf16"'):
        assert not support.run_layer_on(GPU, "bf16")
