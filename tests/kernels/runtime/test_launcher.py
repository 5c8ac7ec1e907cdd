"""The host code in a cache entry, run with no GPU on a fake of the CUDA runtime."""

import json
import subprocess
import sys
from pathlib import Path

import pytest

from moefp8 import kernels
from moefp8.kernels.config.arguments import DENSE, Matrix, Problem
from moefp8.kernels.config.spec import GemmSpec
from moefp8.kernels.runtime import cache

pytest.importorskip("cutlass", reason="the CuTe DSL is not installed")
pytestmark = pytest.mark.slow

SPEC = GemmSpec(128, 256, share="weights")
BLOCKS, STREAM = 130, 2**40 + 7
OUT_OF_RESOURCES = 701
# In a process of its own and without torch, so that no real runtime is loaded before the fake.
LAUNCH = """
import ctypes, json, sys
sys.modules["torch"] = None
import tvm_ffi

library, entry, symbol, records, stream, status = json.load(sys.stdin)
fake = ctypes.CDLL(library, ctypes.RTLD_GLOBAL)
ctypes.c_int64.in_dll(fake, "status").value = status
try:
    tvm_ffi.load_module(entry)[symbol](tvm_ffi.convert(records), stream)
except RuntimeError as error:
    print(json.dumps(str(error)))
else:
    names = "blocks threads shared stream cluster dependent".split()
    print(json.dumps({name: ctypes.c_int64.in_dll(fake, name).value for name in names}))
"""


@pytest.fixture(scope="module")
def launch(tmp_path_factory):
    folder = tmp_path_factory.mktemp("launcher")
    library, source = str(folder / "fake.so"), Path(__file__).with_name("fake_cuda.c")
    subprocess.run(["cc", "-shared", "-fPIC", "-o", library, source], check=True)
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("MOEFP8_CACHE_DIR", str(folder))
        kernels.precompile([SPEC])
        entry = str(cache.entry_path(SPEC))
    matrix = Matrix(2**33, 2**20, 512, 2**34, 4096, 4, 1024)
    records = Problem(DENSE, 1, 256, 256, 512, BLOCKS, 0, 0), matrix, matrix, matrix

    def launch(status):
        job = json.dumps([library, entry, cache.SYMBOL, records, STREAM, status])
        return json.loads(
            subprocess.check_output([sys.executable, "-c", LAUNCH], input=job.encode())
        )

    return launch


def test_a_launch_has_the_specs_shape_and_may_overlap_the_one_before(launch):
    seen = launch(status=0)
    assert seen.pop("shared") == SPEC.shared_bytes
    assert seen == {
        "blocks": BLOCKS,
        "threads": 384,
        "cluster": 2,
        "dependent": 1,
        "stream": STREAM,
    }


def test_a_launch_that_fails_raises_cudas_error(launch):
    # DSL 4.9's own code gives the number, and for 4.8 `launch_error.c` gives the name.
    assert launch(status=OUT_OF_RESOURCES) in (
        f"CUDA Error Code: {OUT_OF_RESOURCES}",
        "cudaErrorLaunchOutOfResources: too many resources",
    )
