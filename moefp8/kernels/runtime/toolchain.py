"""The compiler and the CUDA versions of this machine, found without importing the compiler.

Three versions of CUDA matter, and they can all differ. Torch brings the *runtime* that a kernel is
linked against. The DSL compiles with the newest *toolkit* that it has and that the *driver* can
run, or with its newest where there is no driver.
"""

import ctypes
import functools
import importlib.metadata
from typing import NamedTuple

import torch
from packaging.specifiers import SpecifierSet
from packaging.version import Version

DSL = "nvidia-cutlass-dsl"
DSL_VERSIONS = SpecifierSet(">=4.8,<5")  # as in pyproject.toml
OLDEST_RUNTIME = Version("12.8")  # the first with cudaLibraryLoadData, which loads the DSL's code


class Compiler(NamedTuple):
    dsl: Version
    toolkit: int  # CUDA's major version


@functools.cache
def installed_dsl() -> Version | None:
    try:
        return Version(importlib.metadata.version(DSL))
    except importlib.metadata.PackageNotFoundError:
        return None


def usable_dsl() -> Version | None:
    """The installed DSL's version, if it is one that builds our kernels."""
    version = installed_dsl()
    return version if version and DSL_VERSIONS.contains(version, prereleases=True) else None


def compiler() -> Compiler:
    """What builds kernels in this process. Only the DSL itself knows, so this imports it."""
    from moefp8.kernels.device import build

    dsl, toolkit = build.versions()
    return Compiler(Version(dsl), toolkit)


def runtime() -> int:
    """The major version of torch's CUDA runtime. A CPU build fills caches for the newest."""
    return Version(torch.version.cuda or "13").major


def cudart() -> ctypes.CDLL:
    """Torch's own copy of the runtime, which this also makes visible to the kernels."""
    return ctypes.CDLL(f"libcudart.so.{runtime()}", mode=ctypes.RTLD_GLOBAL)


@functools.cache
def driver() -> int | None:
    """The newest major version of CUDA that the driver runs. Asking does not start CUDA."""
    try:
        library = ctypes.CDLL("libcuda.so.1")
    except OSError:
        return None
    version = ctypes.c_int()
    return None if library.cuDriverGetVersion(ctypes.byref(version)) else version.value // 1000
