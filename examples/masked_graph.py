"""Capture a masked GEMM in a CUDA graph once, and replay it with new tokens and counts.

python examples/masked_graph.py
"""

import torch

import moefp8
from moefp8.kernels import why_not

EXPERTS, CAPACITY, N, K = 8, 64, 1024, 2048


def main() -> None:
    if not torch.cuda.is_available():
        raise SystemExit("This example needs a GPU with FP8, and there is no CUDA device.")
    if reason := why_not(torch.device("cuda", 0)):
        raise SystemExit(f"This example cannot run here: {reason}.")

    # A graph reads and writes fixed addresses, so these tensors are updated in place.
    weights = moefp8.quantize_weight(torch.randn(EXPERTS, N, K, device="cuda"))
    tokens = torch.zeros(EXPERTS, CAPACITY, K, dtype=torch.bfloat16, device="cuda")
    counts = torch.zeros(EXPERTS, dtype=torch.int32, device="cuda")
    out = torch.empty(EXPERTS, CAPACITY, N, dtype=torch.bfloat16, device="cuda")

    def step() -> None:
        a = moefp8.quantize(tokens)
        moefp8.masked_gemm(a, weights, counts, expected_rows=CAPACITY // 2, out=out)

    step()  # the first call compiles the kernels, or loads them from the cache
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        step()

    for _ in range(3):
        tokens.normal_()
        counts.random_(0, CAPACITY + 1)
        graph.replay()

        real = torch.arange(CAPACITY, device="cuda") < counts[:, None]  # the rest is not written
        expected = (moefp8.quantize(tokens).dequantize() @ weights.dequantize().mT)[real]
        error = ((out[real] - expected).norm(dim=-1) / expected.norm(dim=-1)).max()
        print(f"counts {counts.tolist()}: worst row error {error:.4f}")


if __name__ == "__main__":
    main()
