"""Which devices run the kernels."""

import functools
import warnings

import torch

ARCH = "sm_90a"


@functools.cache
def why_not(device: torch.device) -> str | None:
    """The reason that this device takes the PyTorch path, or None if it runs the kernels."""
    if device.type != "cuda" or torch.version.cuda is None:
        return f"the kernels need an NVIDIA GPU, and the device is {device}"
    major, minor = torch.cuda.get_device_capability(device)
    if (major, minor) != (9, 0):
        name = torch.cuda.get_device_name(device)
        return f"the kernels need compute capability 9.0 (Hopper), and {name} has {major}.{minor}"
    return None


@functools.cache
def run_on(device: torch.device) -> bool:
    """Whether this device runs the kernels. An accelerator that does not is warned of, once."""
    reason = why_not(device)
    if reason and device.type not in ("cpu", "meta"):
        warnings.warn(f"moefp8 takes its slow PyTorch path: {reason}", stacklevel=2)
    return reason is None
