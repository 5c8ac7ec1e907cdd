"""Which devices run the kernels, compiled for what, and with which main loop."""

import functools
import os
import warnings
from typing import NamedTuple

import torch
from packaging.version import Version

from moefp8.kernels.config.spec import Loop
from moefp8.kernels.runtime.toolchain import OLDEST_RUNTIME

ARCH = "sm_90a"  # what is compiled for when no GPU and no argument says otherwise
SWITCH = "MOEFP8_MAIN_LOOP"
# The main loops that each architecture can run, with its default first.
LOOPS: dict[str, tuple[Loop, ...]] = {
    "sm_89": ("portable",),
    "sm_90a": ("hopper", "portable"),
    "sm_100a": ("portable", "blackwell"),
    "sm_100f": ("portable", "blackwell"),
    "sm_120a": ("portable",),
    "sm_120f": ("portable",),
}
_EXACT = {(8, 9): "sm_89", (9, 0): "sm_90a", (10, 0): "sm_100a", (12, 0): "sm_120a"}
_FAMILIES = {10: "sm_100f", 12: "sm_120f"}  # code that runs on every minor version


class Path(NamedTuple):
    arch: str
    loop: Loop


def check_arch(arch: str) -> None:
    if arch not in LOOPS:
        raise ValueError(f"arch must be one of {', '.join(LOOPS)}, got {arch!r}")


def loop_for(arch: str) -> Loop:
    """The architecture's default main loop, or the one that `MOEFP8_MAIN_LOOP` names."""
    check_arch(arch)
    named = os.environ.get(SWITCH) or LOOPS[arch][0]
    for loop in LOOPS[arch]:
        if loop == named:
            return loop
    raise ValueError(f"{SWITCH} must be {' or '.join(LOOPS[arch])} on {arch}, got {named!r}")


def _arch(device: torch.device) -> str | None:
    major, minor = torch.cuda.get_device_capability(device)
    return _EXACT.get((major, minor), _FAMILIES.get(major))


@functools.cache
def why_not(device: torch.device) -> str | None:
    """The reason that this device takes the PyTorch path, or None if it runs the kernels."""
    if device.type != "cuda" or torch.version.cuda is None:
        return f"the kernels need an NVIDIA GPU, and the device is {device}"
    if _arch(device) is None:
        name = torch.cuda.get_device_name(device)
        major, minor = torch.cuda.get_device_capability(device)
        return (
            "the kernels need FP8 tensor cores of compute capability 8.9, 9.0, 10.x or 12.x, "
            f"and {name} has {major}.{minor}"
        )
    if Version(torch.version.cuda) < OLDEST_RUNTIME:  # the first launch would end the process
        return (
            f"the kernels need a build of torch for CUDA {OLDEST_RUNTIME} or later, and this one "
            f"is for CUDA {torch.version.cuda}"
        )
    return None


@functools.cache
def path(device: torch.device) -> Path:
    """For a device that runs the kernels. The switch is read once, so bits never change later."""
    arch = _arch(device)
    if arch is None or why_not(device):
        raise RuntimeError(why_not(device))
    return Path(arch, loop_for(arch))


def expands(device: torch.device) -> bool:
    """Whether a device that runs the kernels has those that expand weights in registers."""
    return path(device).loop == "hopper"


@functools.cache
def run_on(device: torch.device) -> bool:
    """Whether this device runs the kernels. An accelerator's slow path is warned of, once."""
    if reason := why_not(device):
        if device.type not in ("cpu", "meta"):
            warnings.warn(f"moefp8 takes its slow PyTorch path: {reason}", stacklevel=2)
        return False
    arch, loop = path(device)
    if loop == "portable" and "blackwell" in LOOPS[arch]:
        warnings.warn(
            f"{torch.cuda.get_device_name(device)} emulates the FP8 instruction of moefp8's "
            "portable main loop: FP8 experts save memory here, but may be slower than BF16. "
            f"{SWITCH}=blackwell selects a native loop that has not been run on hardware.",
            stacklevel=2,
        )
    return True


@functools.cache
def run_layer_on(device: torch.device, precision: str) -> bool:
    """`run_on`, for an expert layer."""
    if not run_on(device):
        return False
    if precision == "fp8" or expands(device):
        return True
    warnings.warn(
        f"moefp8 takes its slow PyTorch path: the {path(device).loop} main loop has no kernel for "
        'precision="bf16". With precision="fp8" it runs, on weights that it holds in FP8',
        stacklevel=2,
    )
    return False
