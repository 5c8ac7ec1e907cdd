"""A report on a list of GEMM kernels, complete enough to send to someone who lacks the GPU."""

import functools
import importlib.metadata
import platform
import subprocess
from collections.abc import Sequence

import torch

from moefp8.diagnostics.gemm_cases import examine
from moefp8.diagnostics.isolation import Failure, isolated
from moefp8.kernels.config.spec import GemmSpec
from moefp8.kernels.runtime import support

SECONDS = 300  # for one kernel, which may have to be compiled
SHOWN = 3  # of one kernel's flaws
PACKAGES = ("moefp8", "torch", "nvidia-cutlass-dsl", "apache-tvm-ffi")


def report(specs: Sequence[GemmSpec], device: torch.device) -> bool:
    """Test these kernels, of which none may gather, print each result, and say if all passed."""
    print(*_describe_machine(device), sep="\n", flush=True)
    failed, bits = 0, dict[tuple[str, str], tuple[str, str]]()
    outcomes = isolated(functools.partial(examine, device=device), specs, SECONDS)
    for spec, outcome in zip(specs, outcomes, strict=True):
        name = _name(spec)
        flaws = [outcome.reason] if isinstance(outcome, Failure) else outcome.flaws
        if not flaws:
            first, digest = bits.setdefault((spec.loop, spec.out), (name, outcome.bits))
            if digest != outcome.bits:
                flaws = [f"it is within bounds, but its bits are not those of {first}"]
        verdict = f"FAILED in {len(flaws)}" if flaws else f"ok in {outcome.cases} cases"
        print(f"{name:<56} {verdict}", *flaws[:SHOWN], sep="\n    ", flush=True)
        failed += bool(flaws)
    print(f"{len(specs) - failed} of {len(specs)} kernels passed")
    return not failed


def _name(spec: GemmSpec) -> str:
    blocks = "one block" if spec.cluster == 1 else f"two sharing {spec.share}"
    return f"{spec.loop} {spec.tile_m}x{spec.tile_n} {spec.out}, {blocks}"


def _describe_machine(device: torch.device) -> list[str]:
    gpu = torch.cuda.get_device_properties(device)
    versions = ", ".join(f"{package} {_version(package)}" for package in PACKAGES)
    return [
        f"GPU:      {gpu.name}, compute capability {gpu.major}.{gpu.minor}, "
        f"{gpu.multi_processor_count} multiprocessors, as {support.path(device).arch}",
        f"Driver:   {_driver()}, with CUDA {torch.version.cuda} in torch",
        f"Versions: {versions}, Python {platform.python_version()} on {platform.machine()}",
    ]


def _version(package: str) -> str:
    try:
        return importlib.metadata.version(package)
    except importlib.metadata.PackageNotFoundError:
        return "not installed"


def _driver() -> str:
    command = ["nvidia-smi", "--query-gpu=driver_version", "--format=csv,noheader"]
    try:
        return subprocess.check_output(command, text=True, timeout=30).split()[0]
    except (OSError, subprocess.SubprocessError, IndexError):
        return "unknown"
