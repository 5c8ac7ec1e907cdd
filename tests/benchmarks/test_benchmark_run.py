"""The runner loses nothing but the contender or the cell that fails."""

import math
import threading
import time

import faulty_section
import jobs
import pytest
import results
import run

pytestmark = pytest.mark.slow
SECTION = "faulty_section"


@pytest.fixture
def measured(tmp_path):
    def measure(*models, seconds=math.inf):
        jobs.start_server()
        whole = run.Run("card", 10, tmp_path, seconds)
        whole.measure(SECTION, [{"model": model} for model in models])
        rows = results.stored(tmp_path)[SECTION]["card"]
        return {row["model"]: row for row in rows}, whole.problems

    return measure


def test_a_crash_costs_one_contender_its_cell_and_an_error_costs_the_cell(measured):
    rows, problems = measured("a", "b", "crash", "raise", "c")
    assert [list(rows[model]["us"]) for model in "abc"] == [["moefp8", "vllm"]] * 3
    assert rows["a"]["process"] == rows["b"]["process"] != rows["c"]["process"]
    assert list(rows["crash"]["us"]) == ["moefp8"]
    assert rows["crash"]["failure"] == {"vllm": "its process ended with status 7"}
    assert rows["raise"] == {"model": "raise", "failed": "MemoryError: no room"}
    assert len(problems) == 2


def test_a_contender_that_keeps_crashing_is_left_out(measured):
    rows, _ = measured("crash 1", "crash 2", "a")
    assert list(rows["a"]["us"]) == ["moefp8"] and "2 faults" in rows["a"]["failure"]["vllm"]


def test_a_hang_ends_and_so_does_the_run_at_its_deadline(measured, monkeypatch):
    measured("old")  # the server is ready from here on
    began = time.monotonic()
    rows, problems = measured("a", "hang", "old", seconds=6)
    assert time.monotonic() - began < 18
    assert list(rows) == ["old", "a"] and "no time for 2 cells" in problems[0]

    monkeypatch.setattr(faulty_section.SECTION, "patience", 6)
    rows, _ = measured("hang", "b")
    assert rows["hang"]["failure"] == {"vllm": "it was silent for 6 s"} and "b" in rows


def test_one_failed_compile_stops_no_other(tmp_path, capsys):
    paths = [tmp_path / "first", tmp_path / "no" / "folder", tmp_path / "last"]
    jobs.start_server()
    whole = run.Run("card", 10, tmp_path, math.inf)
    whole.compile_peers({SECTION: [{"model": str(path)} for path in paths]})
    assert [path.exists() for path in paths] == [True, False, True]
    assert "failed: FileNotFoundError" in capsys.readouterr().out


def test_a_job_is_timed_only_once_the_other_has_prepared(tmp_path, monkeypatch):
    monkeypatch.setattr("tempfile.tempdir", str(tmp_path))
    prepared, alone = threading.Event(), threading.Event()

    def job():
        with jobs.sharing() as be_alone:
            prepared.set()
            be_alone()
            alone.set()

    with jobs.sharing():
        threading.Thread(target=job, daemon=True).start()
        assert prepared.wait(30) and not alone.wait(0.5)
    assert alone.wait(30)


@pytest.mark.parametrize(
    ("line", "message"),
    [("lair", "no section is called lair"), ("layer --models qwen", "no model called qwen")],
)
def test_a_wrong_name_is_refused(line, message, capsys):
    with pytest.raises(SystemExit):
        run.main(line.split())
    assert message in capsys.readouterr().err
