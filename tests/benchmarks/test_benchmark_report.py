"""The docs say what the stored results do."""

import json
import math
import shutil

import figures
import picture
import pytest
import report
import results


def test_the_docs_and_the_picture_are_those_of_the_stored_results():
    advice = "run `python benchmarks/report.py`"
    for path, text in report.pages(report.ROOT, results.FOLDER).items():
        assert path.read_text(encoding="utf-8") == text, advice
    assert report.is_drawn(report.ROOT, results.FOLDER), advice


def row(tokens, wrong=(), **times):
    errors = {name: math.inf if name in wrong else 0.04 for name in times}
    return {"model": "qwen3-30b-a3b", "tokens": tokens, "us": times, "error": errors}


ROWS = [
    row(
        1, moefp8=10.0, dg_contig=80.0, dg_masked=40.0, vllm=50.0, colonels=1.0, wrong=["colonels"]
    ),
    row(8, moefp8=20.0, dg_contig=60.0, vllm=18.0),
    row(4096, moefp8=1000.0, dg_contig=1000.0, vllm=3000.0),
]


def test_the_fastest_right_peer_counts_and_a_loss_or_a_tie_shows():
    stored = {"layer": {"X": ROWS}}
    text = figures.performance(stored)
    assert "| X | the fastest peer | 1.90 (0.90) | 1.00 (1.00) | 1 of 3 |" in text
    assert "| X | DeepGEMM | 3.46 (3.00) | 1.00 (1.00) | 2 of 3 |" in text
    assert "| 10.0 (4.00) | **20.0 (0.90)** | **1,000 (1.00)** |" in text
    assert "colonels is out in 1 of 3 cells" in text and "FlashInfer" not in text
    assert text.count("## ") == 1
    assert "1.90 (0.90) | 1.00 (1.00) | 1 of 3 |" in figures.headline(stored)
    lines = picture.panels(stored)["X", "qwen3-30b-a3b, FP8"]
    assert lines["vLLM"] == pytest.approx({1: 20, 8: 100 / 0.9, 4096: 100 / 3})


def test_a_wrong_result_or_a_failed_cell_of_ours_is_no_lead():
    failed = {"model": "qwen3-30b-a3b", "tokens": 4096, "failed": "no room"}
    rows = [row(1, moefp8=1.0, vllm=9.0, wrong=["moefp8"]), row(8, moefp8=1.0, vllm=9.0), failed]
    text = figures.performance({"layer": {"X": rows}, "models": {"X": [failed]}})
    assert "| failed | failed | 1 of 3 |" in text and text.count("**failed**") == 2


def test_new_rows_replace_their_cells_and_reach_the_docs_and_the_picture(tmp_path):
    pytest.importorskip("matplotlib")
    (tmp_path / "docs").mkdir()
    for name in (*report.PAGES, report.PICTURE):
        shutil.copy(report.ROOT / name, tmp_path / name)
    folder = shutil.copytree(results.FOLDER, tmp_path / "results")
    file = tmp_path / "rows.json"
    file.write_text(json.dumps([ROWS[1] | {"card": "NVIDIA H100 80GB HBM3", "skew": 0.0}]))
    report.add("H100", "layer", file, folder)
    assert len(results.stored(folder)["layer"]["H100"]) == 28
    assert not report.is_drawn(tmp_path, folder)
    report.write(tmp_path, folder)
    assert report.is_drawn(tmp_path, folder)
    assert "**20.0 (0.90)**" in (tmp_path / "docs/performance.md").read_text(encoding="utf-8")


@pytest.mark.parametrize(
    ("section", "changes", "message"),
    [
        ("layer", {"card": "NVIDIA H200"}, "from an H200, not an H100"),
        ("layer", {"skew": 0.5}, "uneven routing"),
        ("gemm", {}, "gemm has no cell"),
        ("lair", {}, "no section"),
    ],
)
def test_rows_of_something_else_are_refused(section, changes, message, tmp_path):
    file = tmp_path / "rows.json"
    file.write_text(json.dumps([ROWS[0] | changes]))
    with pytest.raises(ValueError, match=message):
        report.add("H100", section, file, tmp_path)
    assert results.stored(tmp_path) == {}
