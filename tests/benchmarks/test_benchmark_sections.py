"""Each section's own code, on tiny shapes, with the CPU standing in for the card."""

import dataclasses
import math
import sys
import types

import figures
import pytest
import results
import score
import sections
import timing
import torch
from cases import Shape
from sections import formats, gemm, generation, models
from tiny_models import COMMON, FAMILIES

import moefp8
import moefp8.deep_gemm

TINY = Shape(4, 2, 256, 128)


class OnCpu(torch.overrides.TorchFunctionMode):
    def __torch_function__(self, function, types, args=(), kwargs=None):
        kwargs = dict(kwargs or {})
        if str(kwargs.get("device")) == "cuda":
            kwargs["device"] = "cpu"
        args = ["cpu" if isinstance(arg, str) and arg == "cuda" else arg for arg in args]
        return function(*args, **kwargs)


def capture(calls, gap):
    outputs = [call() for call in calls]

    def replay():
        for output, call in zip(outputs[-3:], calls[-3:], strict=True):
            output.copy_(call())

    return types.SimpleNamespace(replay=replay), outputs


@pytest.fixture
def bench(monkeypatch):
    for name in ("synchronize", "reset_peak_memory_stats"):
        monkeypatch.setattr(torch.cuda, name, lambda: None)
    for name in ("memory_allocated", "max_memory_allocated"):
        monkeypatch.setattr(torch.cuda, name, lambda: 0)
    monkeypatch.setattr(torch.cuda, "mem_get_info", lambda: (0, 1))  # so BF16 has its own heat
    monkeypatch.setattr(timing, "capture", capture)
    monkeypatch.setattr(timing, "replay_time", lambda graph: 48.0)
    monkeypatch.setattr("gc.collect", lambda: None)
    with OnCpu():
        yield sections.Bench((1e3, 1e6), {"vllm": "it hung"}, lambda name: None)


def with_stand_ins(name, bench, **contenders):
    race = sections.load(name)
    absent = {n: lambda w, tokens: None for n in race.contenders if n not in ("moefp8", "hf_bf16")}
    absent.pop("moefp8_fp8", None)
    tiny = dataclasses.replace(
        race, models={"tiny": TINY}, contenders=race.contenders | absent | contenders, _held={}
    )
    return [{"model": "tiny", "tokens": 9} | tiny.measure({"model": "tiny", "tokens": 9}, bench)]


def test_a_wrong_a_broken_and_a_barred_peer_are_named_and_the_rest_count(bench):
    ours = sections.load("layer").contenders["moefp8"]
    rows = with_stand_ins(
        "layer",
        bench,
        dg_contig=lambda w, tokens: lambda *batch: 1.03 * ours(w, tokens)(*batch),
        hum_idx=lambda w, tokens: 1 / 0,
    )
    (row,) = rows
    assert [name for name in row["error"] if score.is_right(row, name)] == ["moefp8", "hf_bf16"]
    assert row["us"]["moefp8"] == 48 / 3 - 48 / 256 and row["floor"] > 3 * 4 * 256 * 128 / 1e3
    text = figures.performance({"layer": {"CPU": rows}})
    for part in ("dg_contig is out", "wrong result", "ZeroDivisionError", "it hung", "| BF16 |"):
        assert part in text


def test_mxfp4_weights_are_the_same_in_both_formats(bench):
    (row,) = with_stand_ins("mxfp4", bench)
    assert score.is_right(row, "moefp8") and score.is_right(row, "moefp8_fp8")


@pytest.mark.parametrize("form", formats.BITS)
def test_a_formats_weights_are_what_its_record_says(form, bench, monkeypatch):
    record = getattr(moefp8, formats.RECORD.get(form, "INT4Tensor"), None)
    monkeypatch.setitem(formats.FORMAT, TINY, form)
    w = formats.random_weights(TINY)
    for got, stored in zip(w.matrices(1), w.stored, strict=True):
        assert 0.3 < got.std() * got.shape[1] ** 0.5 < 3
        if record:
            torch.testing.assert_close(got, record(*stored).dequantize()[1])


@pytest.mark.parametrize("layout", ["contiguous", "masked", "dense"])
def test_a_gemm_is_right_in_both_libraries_layouts(layout, bench, monkeypatch):
    monkeypatch.setitem(sys.modules, "deep_gemm", moefp8.deep_gemm)
    monkeypatch.setattr(gemm, "L2_BUSTING_BYTES", 1)
    cell = gemm.Case(layout, 1 if layout == "dense" else 3, 10, 128, 256)._asdict()
    row = cell | gemm.SECTION.measure(cell, bench)
    assert score.is_right(row, "moefp8") and score.is_right(row, "deepgemm")
    assert list(row["failure"]) == ["dg_psum"] * (layout == "contiguous")  # the stand-in lacks it
    assert f"| {layout} |" in figures.performance({"gemm": {"CPU": [row]}})


@pytest.mark.slow
def test_whole_models_give_the_figures_that_their_tables_show(bench, monkeypatch):
    small = COMMON | FAMILIES["qwen3_moe"] | {"vocab_size": 30000, "num_hidden_layers": 1}
    small |= {"hidden_size": 32, "moe_intermediate_size": 32}
    monkeypatch.setitem(models.MODELS, "tiny", ("qwen3_moe", small, False, 1))
    monkeypatch.setattr(models, "LONG", 200)
    monkeypatch.setattr(generation, "QWEN3_30B_A3B", small | {"vocab_size": 96})
    monkeypatch.setattr(generation, "NEW", 24)
    cell = {"model": "tiny"}
    stored = {
        "models": {"CPU": [cell | models.SECTION.measure(cell, bench)]},
        "generation": {"CPU": [generation.SECTION.measure({}, bench)]},
    }
    text = figures.performance(stored)
    assert text.count("| CPU |") == 2 and "none" not in text


@pytest.mark.parametrize("name", sections.MODULES)
def test_stored_rows_are_cells_of_their_section_and_compiling_fits_a_card(name):
    section = sections.load(name)
    cells = [results.cell_of(cell) for cell in section.cells()]
    assert len(set(cells)) == len(cells)
    for rows in results.stored(results.FOLDER).get(name, {}).values():
        assert {results.cell_of(row) for row in rows} <= set(cells)
    assert all(0 < size < 30 for _, size in section.warm_ups(section.cells()))
    assert section.apart or section.gigabytes({}) == math.inf
