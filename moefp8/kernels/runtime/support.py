"""Which devices run the kernels, compiled for what, and with which main loop."""

import functools
import os
import warnings
from typing import NamedTuple

import torch
from packaging.version import Version

from moefp8.core.formats import Format
from moefp8.kernels.config.spec import ActivateSpec, Loop, ProjectSpec, Spec
from moefp8.kernels.runtime.toolchain import OLDEST_RUNTIME

ARCH = "sm_90a"  # what is compiled for when no GPU and no argument says otherwise
SWITCH = "MOEFP8_MAIN_LOOP"
GUEST_SWITCH = "MOEFP8_PTX"
# The main loops that each architecture can run, with its default first.
LOOPS: dict[str, tuple[Loop, ...]] = {
    "sm_80": ("portable",),
    "sm_86": ("portable",),
    "sm_89": ("portable",),
    "sm_90a": ("hopper", "portable"),
    "sm_100a": ("portable", "blackwell"),
    "sm_100f": ("portable", "blackwell"),
    "sm_120a": ("portable",),
    "sm_120f": ("portable",),
    # An older card's PTX, assembled for Hopper, so that the tests can run there what it gets.
    "sm_80@sm_90": ("portable",),
    "sm_89@sm_90": ("portable",),
}
_EXACT = {
    (8, 6): "sm_86",
    (8, 9): "sm_89",
    (9, 0): "sm_90a",
    (10, 0): "sm_100a",
    (12, 0): "sm_120a",
}
_FAMILIES = {8: "sm_80", 10: "sm_100f", 12: "sm_120f"}  # code that runs on every minor version
_AMPERE = ("sm_80", "sm_86")


class Path(NamedTuple):
    arch: str
    loop: Loop

    @property
    def emulates_fp8(self) -> bool:
        return self.loop == "portable" and "blackwell" in LOOPS[self.arch]

    def why_bf16(self, family: str, fused: bool = True) -> str | None:
        """Why weights that prefer FP8 operands get BF16 ones here unless asked, if they do."""
        if not fused:  # only FP8's operations can be traced with any function between them
            return None
        if not has_fp8(self.arch):
            return "this GPU has no FP8 tensor cores"
        if self.emulates_fp8:
            return "this GPU emulates the portable loop's FP8 instruction"
        if family != "fp8" and self.loop != "hopper":
            return "for FP8 operands, this loop would hold the weights in twice the memory"
        return None

    def usual_precision(self, own: Format, fused: bool = True) -> str:
        return "bf16" if self.why_bf16(own.family, fused) else own.precision


def has_fp8(arch: str) -> bool:
    return not arch.startswith(_AMPERE)


def has_kernel(spec: Spec, arch: str) -> bool:
    """Whether the GPU has the instructions. Where it has not, the operation runs its twin."""
    if isinstance(spec, ProjectSpec):
        return "hopper" in LOOPS[arch]
    return has_fp8(arch) or not (
        isinstance(spec, ActivateSpec) or getattr(spec, "operand", None) == "fp8"
    )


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
    arch = _EXACT.get((major, minor), _FAMILIES.get(major))
    if not (guest := os.environ.get(GUEST_SWITCH)):
        return arch
    if arch != ARCH or f"{guest}@sm_90" not in LOOPS:
        raise ValueError(
            f"{GUEST_SWITCH} must be sm_80 or sm_89, on a Hopper GPU, got {guest!r} on {arch}"
        )
    return f"{guest}@sm_90"


@functools.cache
def why_not(device: torch.device, precision: str = "fp8") -> str | None:
    """The reason that this device takes the PyTorch path, or None if it runs the kernels.

    Routing, and all else that needs no FP8, asks with "bf16".
    """
    if device.type != "cuda" or torch.version.cuda is None:
        return f"the kernels need an NVIDIA GPU, and the device is {device}"
    arch = _arch(device)
    if arch is None or (precision == "fp8" and not has_fp8(arch)):
        name = torch.cuda.get_device_name(device)
        major, minor = torch.cuda.get_device_capability(device)
        if arch is not None:
            return (
                f'{name} has no FP8 tensor cores: only experts with precision="bf16" have kernels'
            )
        return (
            "the kernels need compute capability 8.x, 9.0, 10.x or 12.x, "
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
    if arch is None or why_not(device, "bf16"):
        raise RuntimeError(why_not(device, "bf16"))
    return Path(arch, loop_for(arch))


def expands(device: torch.device) -> bool:
    """Whether a device that runs the kernels has those that expand weights to FP8."""
    return path(device).loop == "hopper"


@functools.cache
def run_on(device: torch.device, precision: str = "fp8") -> bool:
    """Whether this device runs the kernels. An accelerator's slow path is warned of, once."""
    if reason := why_not(device, precision):
        if device.type not in ("cpu", "meta"):
            warnings.warn(f"moefp8 takes its slow PyTorch path: {reason}", stacklevel=2)
        return False
    if path(device).emulates_fp8 and precision == "fp8":
        warnings.warn(
            f"{torch.cuda.get_device_name(device)} emulates the FP8 instruction of moefp8's "
            "portable main loop: FP8 operands may be slower than BF16 here. "
            f"{SWITCH}=blackwell selects a native loop that has not been run on hardware.",
            stacklevel=2,
        )
    return True
