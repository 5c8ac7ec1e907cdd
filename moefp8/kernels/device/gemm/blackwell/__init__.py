"""The GEMM on Blackwell's own tensor cores."""
