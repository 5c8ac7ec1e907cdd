"""The device that a command runs on, and the path that moefp8 takes there."""

import torch

from moefp8 import kernels
from moefp8.core.formats import BLOCK_FP8, MXFP4
from moefp8.kernels.runtime import support

LOOP_NAMES = {"hopper": "Hopper", "portable": "portable", "blackwell": "Blackwell"}


def choose_device(name: str | None) -> torch.device:
    """The device of `--device`, or else the GPU if there is one."""
    usual = "cuda" if torch.cuda.is_available() else "cpu"
    try:
        device = torch.device(name if name and name != "auto" else usual)
        # A copy back, because the meta device holds no values and would fail only after loading.
        (probe := torch.empty(1, device=device)).cpu()
        return probe.device
    except (RuntimeError, AssertionError, ImportError) as error:
        reason = str(error).splitlines()[0]
        raise ValueError(f"--device {name} cannot be used here: {reason}") from None


def choose_device_map(name: str | None) -> str | torch.device:
    """Unless `--device` names one, a model may spread over all the GPUs."""
    device = choose_device(name)
    return "auto" if name in (None, "auto") and device.type == "cuda" else device


def describe_path(device: torch.device) -> str:
    if reason := kernels.why_not(device, "bf16"):
        # On a CPU it decodes faster than BF16 does.
        return f"PyTorch{'' if device.type == 'cpu' else ', which is slow'}, because {reason}"
    loop = LOOP_NAMES[support.path(device).loop]
    return f"{loop} kernels on {torch.cuda.get_device_name(device)}"


def describe_precisions(device: torch.device) -> list[str]:
    """On a device that runs the kernels: what each format gets unless asked, and why."""
    lines = []
    for own in (BLOCK_FP8, MXFP4):
        reason = support.path(device).why_bf16(own.family)
        lines.append(f"{own.title} experts: " + (f"bf16, because {reason}" if reason else "fp8"))
    return [*lines, "INT4 and NVFP4 experts: bf16, which keeps their weights' values"]
