"""The judge of racecheck's logs lets only the explained reports through."""

import pytest
from racecheck import unexplained

CODE = {0x10: "LDGSTS.E [R2]", 0x20: "LDS.64 R4", 0x30: "STS.U16 [R3]", 0x40: "STS.128 [R1]"}
GEMM = "kernel_cutlass_gemm_GemmSpec_0"


def log(first, second, kernel=GEMM, errors=1):
    return (
        "========= COMPUTE-SANITIZER\n"
        f"========= Error: Race reported between {first[0]} access at {kernel}+{first[1]:#x}\n"
        f"=========     and {second[0]} access at {kernel}+{second[1]:#x} [124 hazards]\n"
        "=========\n"
        f"========= RACECHECK SUMMARY: 1 hazard displayed ({errors} errors, 0 warnings)\n"
    )


@pytest.mark.parametrize(
    ("text", "passes"),
    [
        (log(("Write", 0x10), ("Read", 0x20)), True),
        (log(("Read", 0x20), ("Write", 0x40)), True),
        (log(("Write", 0x30), ("Read", 0x20)), False),  # in an epilogue
        (log(("Write", 0x10), ("Write", 0x40)), False),
        (log(("Write", 0x40), ("Read", 0x20), kernel="kernel_cutlass_quantize_0"), False),
        (log(("Write", 0x10), ("Read", 0x20), errors=2), False),
        ("========= COMPUTE-SANITIZER\n", False),
    ],
)
def test_only_a_loaders_write_beside_a_read_passes(text, passes):
    assert (not unexplained(text, lambda kernel: CODE)) == passes
