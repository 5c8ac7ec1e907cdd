"""The bare FP8 GEMMs (contiguous, masked, dense) beside DeepGEMM's. Only real rows count."""

import functools
import importlib
import math
from collections.abc import Callable
from typing import NamedTuple

import timing
import torch
from cases import BLOCK, cdiv, dequantize, random_fp8, row_error
from results import Row
from timing import Call

from sections import Bench, Section

CONTENDERS = ("moefp8", "deepgemm", "dg_psum")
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


def draw(case: Case) -> tuple[list[int], list[tuple]]:
    """Each group's rows, and enough sets of weights that none stays in L2."""
    torch.manual_seed(0)
    spread = 0.0 if case.layout == "dense" else 0.3
    sizes = (case.rows * (1 + spread * (2 * torch.rand(case.groups) - 1))).round().int().tolist()
    sets = max(2, cdiv(int(L2_BUSTING_BYTES), case.groups * case.n * case.k))
    return sizes, [random_fp8(case.groups, case.n, case.k) for _ in range(sets)]


def contenders(case: Case) -> list[str]:
    return [name for name in CONTENDERS if name != "dg_psum" or case.layout == "contiguous"]


class Gemms(Section):
    def cells(self) -> list[Row]:
        return [case._asdict() for case in CASES]

    def measure(self, cell: Row, bench: Bench) -> Row:
        case = Case(**cell)
        (sizes, weights), checks = draw(case), {}

        def calls_of(name: str) -> list[Call]:
            calls, checks[name] = prepare(name, case, sizes, weights)
            return calls

        builders = {name: functools.partial(calls_of, name) for name in contenders(case)}
        calls, failures = bench.entrants(builders)
        times, outputs = timing.race(calls, announce=bench.announce)
        errors = {name: checks[name](outs[-1]) for name, outs in outputs.items()}
        return {
            "flop": 2 * sum(sizes) * case.n * case.k,
            "us": times,
            "error": errors | dict.fromkeys(failures, math.inf),
            "failure": failures,
        }

    def warm_ups(self, cells: list[Row]) -> list[tuple[tuple, float]]:
        return [(tuple(cell.values()), 4) for cell in cells]

    def warm(self, *what: object) -> None:
        case = Case(*what)
        drawn = draw(case)
        for name in contenders(case)[1:]:
            prepare(name, case, *drawn)[0][0]()
        torch.cuda.synchronize()


SECTION = Gemms()
