"""The kernel cache: from a Spec to a loaded kernel. Only a miss needs the compiler.

An entry is a shared library with its SHA-256 appended. It appears under its name atomically, so
any number of processes may fill one cache, and a damaged entry is simply built again.
"""

import ctypes
import functools
import hashlib
import importlib.metadata
import os
import platform
import shutil
import stat
import subprocess
import tempfile
import threading
import warnings
from collections.abc import Callable, Iterable
from pathlib import Path

import torch

from moefp8.kernels.config.spec import GemmSpec, Spec
from moefp8.kernels.runtime.support import ARCH, LOOPS, check_arch

DSL_VERSION = "4.9.0"  # as pinned in pyproject.toml; a machine that only loads has no DSL to ask
SYMBOL = "moefp8_launch"
_DIGEST_BYTES = 32
# All that a kernel is built from. The import contracts keep device code from reading anything else.
_KERNEL_SOURCES = ("core/constants.py", "kernels/config/**/*.py", "kernels/device/**/*.py")
_compiling = threading.Lock()

Kernel = Callable[..., None]


def cache_dir() -> Path:
    """`MOEFP8_CACHE_DIR`, or else `moefp8` in the user's cache folder."""
    if chosen := os.environ.get("MOEFP8_CACHE_DIR"):
        return Path(chosen).expanduser()
    return Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache", "moefp8")


def _cuda_major() -> str:
    return (torch.version.cuda or "13").split(".")[0]


@functools.cache
def _source_digest() -> str:
    package = Path(__file__).parents[2]
    files = [file for pattern in _KERNEL_SOURCES for file in sorted(package.glob(pattern))]
    return hashlib.sha256(b"\0".join(file.read_bytes() for file in files)).hexdigest()[:16]


def entry_path(spec: Spec, arch: str = ARCH) -> Path:
    toolchain = f"{arch}-{platform.machine()}-cuda{_cuda_major()}-dsl{DSL_VERSION}"
    name = f"{type(spec).__name__}-{hashlib.sha256(repr(spec).encode()).hexdigest()[:16]}.so"
    return cache_dir() / f"{toolchain}-{_source_digest()}" / name


def _is_trusted(path: Path) -> bool:
    """Loading a library runs it, so no other user may be able to write it."""
    status = path.stat()
    return status.st_uid in (0, os.getuid()) and not status.st_mode & stat.S_IWOTH


def _flaw(path: Path) -> str | None:
    """Why an entry cannot be loaded, if there is a reason."""
    try:
        content = path.read_bytes()
    except OSError as error:
        return f"cannot be read ({error.strerror})"
    if not (_is_trusted(path) and _is_trusted(path.parent)):
        return "can be written by another user"
    if hashlib.sha256(content[:-_DIGEST_BYTES]).digest() != content[-_DIGEST_BYTES:]:
        return "is damaged"
    return None


def _compile(spec: Spec, arch: str, folder: Path) -> Path:
    """Returns an object file."""
    try:
        installed = importlib.metadata.version("nvidia-cutlass-dsl")
    except importlib.metadata.PackageNotFoundError:
        installed = "not installed"
    if installed != DSL_VERSION:
        raise RuntimeError(
            f"{spec} is not in {cache_dir()}, and compiling it needs nvidia-cutlass-dsl "
            f"{DSL_VERSION}, which is {installed}. Install it, or copy a cache that "
            "`moefp8 precompile` has filled."
        )
    from moefp8.kernels.device.build import build

    with _compiling:
        build(spec, arch, folder / "kernel.o", SYMBOL)
    return folder / "kernel.o"


def _link(object_file: Path) -> Path:
    import nvidia_cutlass_dsl

    libraries = Path(nvidia_cutlass_dsl.__path__[0], f"cu{_cuda_major()}", "lib")
    library = object_file.with_suffix(".so")
    runtime = libraries / "libcuda_dialect_runtime_static.a"
    command = ["cc", "-shared", "-s", "-o", str(library), str(object_file), str(runtime)]
    result = subprocess.run(command, capture_output=True, text=True)
    if result.returncode:
        raise RuntimeError(f"linking a kernel failed: {result.stderr.strip()}")
    return library


def _publish(library: Path, path: Path) -> None:
    content = library.read_bytes()
    cache_dir().mkdir(mode=0o700, parents=True, exist_ok=True)
    path.parent.mkdir(mode=0o700, exist_ok=True)
    if not _is_trusted(path.parent):
        raise PermissionError(f"{path.parent} can be written by another user")
    handle, partial = tempfile.mkstemp(dir=path.parent, suffix=".partial")
    try:
        with open(handle, "wb") as file:
            file.write(content + hashlib.sha256(content).digest())
        os.replace(partial, path)
    finally:
        Path(partial).unlink(missing_ok=True)


def _open(library: Path) -> Kernel:
    import tvm_ffi

    ctypes.CDLL(f"libcudart.so.{_cuda_major()}", mode=ctypes.RTLD_GLOBAL)  # torch's own copy
    return tvm_ffi.load_module(str(library))[SYMBOL]


@functools.cache
def load(spec: Spec, arch: str = ARCH) -> Kernel:
    """The kernel, which takes a tuple of its argument records and a stream's handle."""
    path = entry_path(spec, arch)
    flaw = _flaw(path)
    if flaw is None:
        return _open(path)
    if os.environ.get("MOEFP8_NO_COMPILE", "0") not in ("", "0"):
        raise RuntimeError(
            f"MOEFP8_NO_COMPILE is set, but the kernel for {spec} {flaw}: {path}. "
            f"Run `moefp8 precompile MODEL --arch {arch}` with the same MOEFP8_CACHE_DIR."
        )
    with tempfile.TemporaryDirectory() as folder:
        object_file = _compile(spec, arch, Path(folder))
        if shutil.which("cc") is None:
            from moefp8.kernels.device.build import load_unlinked

            warnings.warn("moefp8 cannot cache its kernels without a linker (cc)", stacklevel=1)
            return load_unlinked(object_file, SYMBOL)
        library = _link(object_file)
        try:
            _publish(library, path)
        except OSError as error:
            reason = error.strerror or error
            warnings.warn(f"moefp8 cannot cache kernels in {cache_dir()}: {reason}", stacklevel=1)
        return _open(library)


def precompile(
    specs: Iterable[Spec], arch: str = ARCH, progress: Callable[[int, int], None] | None = None
) -> None:
    """Put these kernels in the cache. This needs no GPU."""
    check_arch(arch)
    if shutil.which("cc") is None:
        raise RuntimeError("filling the kernel cache needs a linker, and `cc` is not on the PATH")
    distinct = list(dict.fromkeys(specs))
    for spec in distinct:
        if isinstance(spec, GemmSpec) and spec.loop not in LOOPS[arch]:
            loops = " or ".join(map(repr, LOOPS[arch]))
            raise ValueError(f"{arch} cannot run {spec}: list the specs with loop={loops}")
    for done, spec in enumerate(distinct, 1):
        path = entry_path(spec, arch)
        if _flaw(path):
            with tempfile.TemporaryDirectory() as folder:
                _publish(_link(_compile(spec, arch, Path(folder))), path)
        if progress:
            progress(done, len(distinct))
