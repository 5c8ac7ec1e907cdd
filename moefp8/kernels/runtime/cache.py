"""The kernel cache: from a Spec to a loaded kernel. Only a miss needs the compiler.

An entry is a shared library with its SHA-256 appended. It appears under its name atomically, so
any number of processes may fill one cache, and a damaged entry is simply built again.
"""

import functools
import hashlib
import os
import platform
import re
import shutil
import stat
import subprocess
import tempfile
import threading
import warnings
from collections.abc import Callable, Iterable
from pathlib import Path

from packaging.version import Version

from moefp8.kernels.config.spec import GemmSpec, Spec
from moefp8.kernels.runtime import toolchain
from moefp8.kernels.runtime.support import ARCH, LOOPS, check_arch, has_kernel
from moefp8.kernels.runtime.toolchain import Compiler

SYMBOL = "moefp8_launch"
_DIGEST_BYTES = 32
# All that a kernel is built from. The import contracts keep device code from reading anything else.
_KERNEL_SOURCES = (
    "core/constants.py",
    "kernels/config/**/*.py",
    "kernels/device/**/*.py",
    "kernels/runtime/*.c",
)
_compiling = threading.Lock()

Kernel = Callable[..., None]


def cache_dir() -> Path:
    """`MOEFP8_CACHE_DIR`, or else `moefp8` in the user's cache folder."""
    if chosen := os.environ.get("MOEFP8_CACHE_DIR"):
        return Path(chosen).expanduser()
    return Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache", "moefp8")


@functools.cache
def _source_digest() -> str:
    package = Path(__file__).parents[2]
    files = [file for pattern in _KERNEL_SOURCES for file in sorted(package.glob(pattern))]
    return hashlib.sha256(b"\0".join(file.read_bytes() for file in files)).hexdigest()[:16]


def _key(spec: Spec, arch: str, dsl: object, toolkit: object) -> str:
    machine = f"{arch}-{platform.machine()}-cudart{toolchain.runtime()}"
    name = f"{type(spec).__name__}-{hashlib.sha256(repr(spec).encode()).hexdigest()[:16]}.so"
    return f"{machine}-dsl{dsl}-cuda{toolkit}-{_source_digest()}/{name}"


def entry_path(spec: Spec, arch: str = ARCH) -> Path:
    """Where this process's compiler puts the kernel."""
    return cache_dir() / _key(spec, arch, *toolchain.compiler())


def _entries(spec: Spec, arch: str) -> list[tuple[Compiler, Path]]:
    """The kernel as each compiler built it, newest first."""
    found = []
    for path in cache_dir().glob(_key(spec, arch, "*", "*")):
        if named := re.search(r"-dsl(\d+(?:\.\w+)*)-cuda(\d+)-", path.parent.name):
            found.append((Compiler(Version(named[1]), int(named[2])), path))
    return sorted(found, reverse=True)


def _misfit(built_by: Compiler) -> str | None:
    """A machine with a DSL keeps to that one. Any other takes what its driver can run."""
    driver, dsl = toolchain.driver(), toolchain.usable_dsl()
    if driver is not None and built_by.toolkit > driver:
        return f"was built with CUDA {built_by.toolkit}, and the driver runs only CUDA {driver}"
    if dsl is not None and built_by.dsl != dsl:
        return f"was built by {toolchain.DSL} {built_by.dsl}, and {dsl} is installed"
    return None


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


def _find(spec: Spec, arch: str) -> Path | str:
    """An entry that can be loaded, or else why there is none."""
    flaws = []
    for built_by, path in _entries(spec, arch):
        flaw = _misfit(built_by) or _flaw(path)
        if flaw is None:
            return path
        flaws.append(f"{path} {flaw}")
    return f"the kernel for {spec} is not in {cache_dir()}" + "".join(f" ({f})" for f in flaws)


def _compile(spec: Spec, arch: str, folder: Path, miss: str) -> Path:
    """Returns an object file."""
    if toolchain.usable_dsl() is None:
        raise RuntimeError(
            f"{miss}, and compiling it needs {toolchain.DSL}{toolchain.DSL_VERSIONS}, which is "
            f"{toolchain.installed_dsl() or 'not installed'}. Install it, or copy a cache that "
            "`moefp8 precompile` has filled."
        )
    from moefp8.kernels.device.build import build

    with _compiling, warnings.catch_warnings():
        # A pass over a tile's registers must be unrolled, and a user can do nothing about it.
        warnings.filterwarnings("ignore", message=".*This static loop has")
        build(spec, arch, folder / "kernel.o", SYMBOL)
    return folder / "kernel.o"


def _link(object_file: Path, *options: str) -> Path:
    import nvidia_cutlass_dsl

    libraries = Path(nvidia_cutlass_dsl.__path__[0], f"cu{toolchain.runtime()}", "lib")
    library = object_file.with_suffix(".so")
    runtime = libraries / "libcuda_dialect_runtime_static.a"
    parts = [object_file, runtime]
    if toolchain.compiler().dsl.release < (4, 9):
        parts.append(Path(__file__).with_name("launch_error.c"))
    command = ["cc", "-shared", "-fPIC", "-s", *options, "-o", str(library), *map(str, parts)]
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

    toolchain.cudart()
    return tvm_ffi.load_module(str(library))[SYMBOL]


@functools.cache
def load(spec: Spec, arch: str = ARCH) -> Kernel:
    """The kernel, which takes a tuple of its argument records and a stream's handle."""
    if not has_kernel(spec, arch):
        raise NotImplementedError(f"{arch} lacks the instructions of {spec}")
    found = _find(spec, arch)
    if isinstance(found, Path):
        return _open(found)
    if os.environ.get("MOEFP8_NO_COMPILE", "0") not in ("", "0"):
        raise RuntimeError(
            f"MOEFP8_NO_COMPILE is set, but {found}. "
            f"Run `moefp8 precompile MODEL --arch {arch}` with the same MOEFP8_CACHE_DIR."
        )
    with tempfile.TemporaryDirectory() as folder:
        object_file = _compile(spec, arch, Path(folder), found)
        if shutil.which("cc") is None:
            from moefp8.kernels.device.build import load_unlinked

            warnings.warn("moefp8 cannot cache its kernels without a linker (cc)", stacklevel=1)
            return load_unlinked(object_file, SYMBOL)
        library = _link(object_file)
        try:
            _publish(library, entry_path(spec, arch))
        except OSError as error:
            reason = error.strerror or error
            warnings.warn(f"moefp8 cannot cache kernels in {cache_dir()}: {reason}", stacklevel=1)
        return _open(library)


def precompile(
    specs: Iterable[Spec], arch: str = ARCH, progress: Callable[[int, int], None] | None = None
) -> None:
    """Put these kernels in the cache, but for any that `arch` lacks. This needs no GPU."""
    check_arch(arch)
    if shutil.which("cc") is None:
        raise RuntimeError("filling the kernel cache needs a linker, and `cc` is not on the PATH")
    distinct = [spec for spec in dict.fromkeys(specs) if has_kernel(spec, arch)]
    for spec in distinct:
        if isinstance(spec, GemmSpec) and spec.loop not in LOOPS[arch]:
            loops = " or ".join(map(repr, LOOPS[arch]))
            raise ValueError(f"{arch} cannot run {spec}: list the specs with loop={loops}")
    for done, spec in enumerate(distinct, 1):
        if isinstance(miss := _find(spec, arch), str):
            with tempfile.TemporaryDirectory() as folder:
                _publish(_link(_compile(spec, arch, Path(folder), miss)), entry_path(spec, arch))
        if progress:
            progress(done, len(distinct))
