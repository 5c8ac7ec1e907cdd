"""The test set that `moefp8 check` runs on Blackwell, with the twin in the kernels' place."""

import os
import time
from types import SimpleNamespace

import pytest
import torch

from moefp8 import kernels, reference
from moefp8.cli import check, devices, main
from moefp8.diagnostics import gemm_cases, gemm_report
from moefp8.diagnostics.gemm_cases import Outcome
from moefp8.diagnostics.isolation import Failure, isolated
from moefp8.kernels import first_use
from moefp8.kernels.config.blackwell_spec import BlackwellSpec
from moefp8.kernels.config.spec import Epilogue
from moefp8.kernels.runtime import launch, support
from moefp8.kernels.tuning.blackwell_choice import variants

CPU = torch.device("cpu")


@pytest.fixture
def twin(monkeypatch):
    """The GEMMs are their twins, after which `spoil` may change the result."""
    twin = SimpleNamespace(spoil=lambda out: None, used=set())

    def replace(name, function, count):
        def run(*arguments):
            function(*arguments[:count])
            twin.used.add(name)
            twin.spoil(arguments[count - 1])

        monkeypatch.setattr(kernels, name, run)

    replace("gemm", lambda a, b, out: out.copy_(reference.gemm(a, b)), 3)
    for name in ("grouped_gemm", "masked_gemm", "labelled_gemm"):
        replace(name, getattr(reference, name), 4)
    monkeypatch.setattr(launch, "multiprocessors", lambda device: 148)
    monkeypatch.setattr(first_use, "flaw_of", lambda spec, device: None)
    monkeypatch.setattr(gemm_cases, "WIDTHS", ((136, 200),))
    return twin


@pytest.mark.parametrize("out", launch.FLOAT_NAMES.values())
def test_a_right_kernel_passes_in_every_layout(twin, out):
    outcome = gemm_cases.examine(BlackwellSpec(128, 128, epilogue=Epilogue(out)), CPU)
    assert (outcome.cases, outcome.flaws, len(twin.used)) == (10, [], 4)


def test_the_digest_follows_the_bits_and_not_the_tile(twin):
    small, large = (BlackwellSpec(m, 128, epilogue=Epilogue("float32")) for m in (16, 128))
    bits = gemm_cases.examine(small, CPU).bits
    assert gemm_cases.examine(large, CPU).bits == bits
    twin.spoil = lambda out: out[..., 0, 0].mul_(1 + 2**-22)
    assert gemm_cases.examine(small, CPU).bits != bits


@pytest.mark.parametrize(
    ("spoil", "flaws"),
    [
        (lambda out: out[..., 0, 5].add_(64), ["values are wrong, first at [0, 5]", "worst row"]),
        (lambda out: out[..., 0, 5].fill_(torch.nan), ["values are wrong", "worst row is inf"]),
        (lambda out: out[..., -1, :].fill_(torch.nan), ["136 values were written outside"]),
        (lambda out: out.as_strided((1,), (1,), 0).zero_(), ["1 values were written outside"]),
    ],
)
def test_a_wrong_value_or_a_stray_store_is_found(twin, spoil, flaws):
    twin.spoil = spoil
    found = "\n".join(gemm_cases.examine(BlackwellSpec(16, 128), CPU).flaws)
    assert all(flaw in found for flaw in flaws)


def test_a_failed_first_use_and_the_case_that_traps_are_named(twin, monkeypatch):
    monkeypatch.setattr(first_use, "flaw_of", lambda spec, device: "it differs")
    outcome = gemm_cases.examine(BlackwellSpec(16, 128), CPU)
    assert outcome.flaws == ["it differs, in the first-use check"]
    twin.spoil = lambda out: 1 / (out.dim() - 3)
    with pytest.raises(ZeroDivisionError, match="layout='masked'"):
        gemm_cases.examine(BlackwellSpec(16, 128), CPU)


@pytest.mark.slow
def test_jobs_go_on_in_a_fresh_process_after_an_error_or_a_crash():
    pid = "__import__('os').getpid()"
    jobs = [pid, pid, "1 / 0", pid, "__import__('os')._exit(7)", pid]
    first, same, error, second, crash, third = isolated(eval, jobs, 120)
    assert first == same and len({os.getpid(), first, second, third}) == 4
    assert error == Failure("ZeroDivisionError: division by zero")
    assert crash == Failure("the process ended with status 7")


def test_a_job_that_hangs_is_given_up():
    assert list(isolated(time.sleep, [600], 0.5)) == [Failure("no answer in 0.5 s")]


@pytest.fixture
def b200(monkeypatch):
    gpu = SimpleNamespace(name="B200", major=10, minor=0, multi_processor_count=148)
    monkeypatch.setattr(torch.cuda, "get_device_properties", lambda device: gpu)
    monkeypatch.setattr(torch.cuda, "get_device_name", lambda device: gpu.name)
    monkeypatch.setattr(kernels, "why_not", lambda *args: None)
    monkeypatch.setattr(support, "path", lambda device: support.Path("sm_100a", "portable"))
    monkeypatch.setattr(check, "self_test", lambda device, **options: True)


def checked(outcomes, monkeypatch, capsys):
    def answer(function, specs, seconds):
        return [outcomes.get(spec, Outcome(40, [], spec.out)) for spec in specs]

    monkeypatch.setattr(gemm_report, "isolated", answer)
    return main(["check", "--device", "cpu"]), *capsys.readouterr()


def test_check_reports_on_every_blackwell_kernel(b200, monkeypatch, capsys):
    code, out, _ = checked({}, monkeypatch, capsys)
    count = sum(isinstance(spec, BlackwellSpec) for spec in kernels.all_specs("blackwell"))
    assert code == 0 and out.count("ok in 40 cases") == count
    assert "B200, compute capability 10.0" in out and "Driver:" in out and "torch 2." in out

    trapping, wrong, other_bits = variants(Epilogue("float16"))[1:4]
    outcomes = {
        trapping: Failure("it trapped"),
        wrong: Outcome(40, ["a wrong value"], "float16"),
        other_bits: Outcome(40, [], "other"),
    }
    code, out, err = checked(outcomes, monkeypatch, capsys)
    assert code == 1 and "leave MOEFP8_MAIN_LOOP unset" in err
    assert "it trapped" in out and "a wrong value" in out and "its bits are not those of" in out
    assert f"{count - 3} of {count} kernels passed" in out


def test_other_cards_get_no_report(b200, monkeypatch, capsys):
    monkeypatch.setattr(support, "path", lambda device: support.Path("sm_120a", "portable"))
    code, out, _ = checked({}, monkeypatch, capsys)
    assert code == 0 and "kernels passed" not in out


@pytest.mark.parametrize("name", ["Hopper", "portable", "Blackwell"])
def test_the_path_names_the_loop(b200, name, monkeypatch):
    monkeypatch.setattr(support, "path", lambda device: support.Path("sm_100a", name.lower()))
    assert devices.describe_path(CPU) == f"{name} kernels on B200"
