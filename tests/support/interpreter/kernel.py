"""A Spec, compiled for an older card and launched on machine.cpp."""

import ctypes
import functools
import re
import subprocess
import tempfile
import warnings
from pathlib import Path

import numpy as np
import tvm_ffi

from interpreter import addresses, program
from moefp8.kernels.device.build import build
from moefp8.kernels.runtime import cache

SOURCE = Path(__file__).with_name("machine.cpp")
WRAPS = [f"-Wl,--wrap={name}" for name in re.findall(r"int __wrap_(\w+)", SOURCE.read_text())]
FLAGS = "-std=c++20 -O3 -march=native -fopenmp-simd -ffp-contract=off -fwrapv -fno-strict-aliasing"


@functools.cache
def machine():
    with tempfile.TemporaryDirectory() as folder:
        built = Path(folder, "machine.so")
        subprocess.run(["c++", *FLAGS.split(), "-shared", "-fPIC", SOURCE, "-o", built], check=True)
        library = ctypes.CDLL(str(built), ctypes.RTLD_GLOBAL)
    library.last_fault.restype = ctypes.c_char_p
    return library


@functools.cache
def opcode_of(name):
    return machine().opcode_of(name.encode())


def compiled(spec, arch):
    """Its PTX, and the library that launches it."""
    kept = cache.entry_path(spec, f"interpreted-{arch}").with_suffix("")
    if not (kept / "kernel.so").exists():
        kept.parent.mkdir(parents=True, exist_ok=True)
        with tempfile.TemporaryDirectory(dir=kept.parent) as folder, warnings.catch_warnings():
            warnings.simplefilter("ignore")
            build(spec, arch, Path(folder, "kernel.o"), cache.SYMBOL, keep_assembly=True)
            kept.mkdir(exist_ok=True)
            next(Path(folder).glob("*.ptx")).replace(kept / "kernel.ptx")
            cache._link(Path(folder, "kernel.o"), *WRAPS).replace(kept / "kernel.so")
    return (kept / "kernel.ptx").read_text(), kept / "kernel.so"


def interpreted(text, library):
    """As `cache.load` gives it."""
    own = program.parse(text, opcode_of)
    launch = tvm_ffi.load_module(str(library))[cache.SYMBOL]

    def run(records, stream):
        tensors = np.array(addresses.table(), np.uint64)
        tables = own.code.ctypes, own.constants.ctypes, own.registers
        machine().prepare(*tables, tensors.ctypes, len(tensors))
        launch(records, stream)
        if fault := machine().last_fault().decode():
            raise RuntimeError(f"{fault}: `{own.lines[machine().last_instruction()]}` in {library}")

    return run
