"""Time the bare FP8 GEMMs (contiguous, masked, dense) beside DeepGEMM's. Only real rows count."""

import argparse
import functools
import importlib
import json
import subprocess
import sys
from collections.abc import Callable
from typing import NamedTuple

import torch
from cases import BLOCK, dequantize, random_fp8, row_error
from score import is_right, report
from timing import Call, race
from triton import cdiv

L2_BUSTING_BYTES = 200e6
Check = Callable[[torch.Tensor], float]


class Case(NamedTuple):
    layout: str
    groups: int
    rows: int  # mean per group; grouped cases draw each size within 30% of it
    n: int
    k: int


CASES = [
    Case("contiguous", 4, 8192, 4096, 7168),
    Case("contiguous", 4, 8192, 7168, 2048),
    Case("contiguous", 32, 256, 4096, 7168),
    Case("contiguous", 32, 256, 7168, 2048),
    Case("contiguous", 128, 256, 2048, 768),
    Case("contiguous", 7, 1100, 1408, 2048),
    Case("masked", 4, 256, 4096, 7168),
    Case("masked", 4, 256, 7168, 2048),
    Case("masked", 16, 32, 4096, 7168),
    Case("masked", 32, 4, 7168, 2048),
    Case("dense", 1, 1, 4096, 7168),
    Case("dense", 1, 64, 7168, 2048),
    Case("dense", 1, 4096, 7168, 2048),
    Case("dense", 1, 4096, 7168, 16384),
]


def activations(lead: tuple[int, ...], k: int) -> tuple[torch.Tensor, torch.Tensor]:
    """FP8 rows with column-major scales whose columns start 16-byte aligned."""
    values = torch.randn(*lead, k, device="cuda").mul_(100).clamp_(-448, 448)
    scales = torch.rand(*lead[:-1], k // BLOCK, cdiv(lead[-1], 4) * 4, device="cuda") + 0.5
    return values.to(torch.float8_e4m3fn), scales.div_(100).mT[..., : lead[-1], :]


def prepare(
    name: str, case: Case, sizes: list[int], weights: list[tuple]
) -> tuple[list[Call], Check]:
    """One call per weight set, and a function that gives the last call's worst row error."""
    ours = name == "moefp8"
    lib = importlib.import_module("moefp8" if ours else "deep_gemm")
    if not ours:
        lib.set_pdl(True)
    if case.layout == "masked":
        lead = (case.groups, cdiv(2 * case.rows, BLOCK) * BLOCK)
        groups = [(g, slice(size)) for g, size in enumerate(sizes)]
        layout = sizes
    else:
        padded = case.layout == "contiguous" and not ours
        spans = [cdiv(size, BLOCK) * BLOCK if padded else size for size in sizes]
        lead = (sum(spans),)
        groups = [slice(sum(spans[:g]), sum(spans[:g]) + size) for g, size in enumerate(sizes)]
        layout = [rows.stop for rows in groups]
        if name == "deepgemm":
            layout = [
                g if i < size else -1 for g, size in enumerate(sizes) for i in range(spans[g])
            ]
    layout = torch.tensor(layout, device="cuda", dtype=torch.int32)
    a = activations(lead, case.k)
    out = torch.empty((*lead, case.n), device="cuda", dtype=torch.bfloat16)
    psum = (
        {"use_psum_layout": True, "expected_m_for_psum_layout": case.rows}
        if name == "dg_psum"
        else {}
    )

    def call(b: tuple) -> torch.Tensor:
        match case.layout, ours:
            case "contiguous", True:
                lib.grouped_gemm(a, b, layout, out=out)
            case "contiguous", False:
                lib.m_grouped_fp8_gemm_nt_contiguous(a, b, out, layout, **psum)
            case "masked", True:
                lib.masked_gemm(a, b, layout, expected_rows=case.rows, out=out)
            case "masked", False:
                lib.fp8_m_grouped_gemm_nt_masked(a, b, out, layout, case.rows)
            case "dense", True:
                lib.gemm(a, (b[0][0], b[1][0]), out=out)
            case "dense", False:
                lib.fp8_gemm_nt(a, (b[0][0], b[1][0]), out)
        return out

    def check(got: torch.Tensor) -> float:
        values = (a[0].float().unflatten(-1, (-1, BLOCK)) * a[1][..., None]).flatten(-2)
        pairs = zip(groups, *weights[-1], strict=False)
        return max(row_error(got[rows], values[rows] @ dequantize(*b).T) for rows, *b in pairs)

    return [functools.partial(call, b) for b in weights], check


def measure(case: Case, names: list[str]) -> dict:
    torch.manual_seed(0)
    spread = 0.0 if case.layout == "dense" else 0.3
    sizes = (case.rows * (1 + spread * (2 * torch.rand(case.groups) - 1))).round().int().tolist()
    sets = max(2, cdiv(int(L2_BUSTING_BYTES), case.groups * case.n * case.k))
    weights = [random_fp8(case.groups, case.n, case.k) for _ in range(sets)]
    names = [name for name in names if name != "dg_psum" or case.layout == "contiguous"]
    prepared = {name: prepare(name, case, sizes, weights) for name in names}
    times, outputs = race({name: calls for name, (calls, _) in prepared.items()})
    errors = {name: check(outputs[name][-1]) for name, (_, check) in prepared.items()}
    return case._asdict() | {"flop": 2 * sum(sizes) * case.n * case.k, "us": times, "error": errors}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    names = ["moefp8", "deepgemm", "dg_psum"]
    parser.add_argument("--contenders", nargs="+", default=names, choices=names)
    parser.add_argument("--layouts", nargs="+", default=["contiguous", "masked", "dense"])
    parser.add_argument("--json", help="also write the rows to this file")
    parser.add_argument("--no-warm-up", action="store_true", help="the JIT cache is full already")
    parser.add_argument("--warm", type=int, help=argparse.SUPPRESS)
    args = parser.parse_args()
    if args.warm is not None:
        measure(CASES[args.warm], names[1:])
        return
    chosen = [i for i, case in enumerate(CASES) if case.layout in args.layouts]
    if "deepgemm" in args.contenders and not args.no_warm_up:
        for job in [subprocess.Popen([sys.executable, __file__, "--warm", str(i)]) for i in chosen]:
            job.wait()
    print(f"{torch.cuda.get_device_name()}: microseconds (TFLOP/s)")
    print(
        f"{'layout':<11}groups  rows      n      k" + "".join(f"{n:>17}" for n in args.contenders)
    )
    results = []
    for case in (CASES[i] for i in chosen):
        row = measure(case, args.contenders)
        results.append(row)
        cells = [
            f"{us:.1f} ({row['flop'] / us / 1e6:.0f})" if is_right(row, n) else "WRONG"
            for n, us in row["us"].items()
        ]
        print("{:<11}{:>6}{:>6}{:>7}{:>7}".format(*case) + "".join(f"{c:>17}" for c in cells))
    report(results)
    if args.json:
        with open(args.json, "w") as file:
            json.dump(results, file)


if __name__ == "__main__":
    main()
