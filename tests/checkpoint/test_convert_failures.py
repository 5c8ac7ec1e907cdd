"""`convert` when it is interrupted, or its destination is taken."""

import os
import signal
import subprocess
import sys

import pytest
from foreign_formats import assert_same_checkpoint
from tiny_models import (
    assert_same_model,
    saved_model,
)

import moefp8
from moefp8.checkpoint import writer

SMALL_SHARDS = {"shard_bytes": 400_000, "verbose": False}


@pytest.fixture
def source(tmp_path):
    return saved_model(tmp_path / "bf16", "mixtral", shard_size="1MB")


def interrupt(monkeypatch, source, destination, **options):
    """Stop a conversion as it starts its third shard."""
    write, written = writer.write_shard, []

    def write_two(path, entries):
        if len(written) == 2:
            raise KeyboardInterrupt
        written.append(write(path, entries))

    with monkeypatch.context() as patch, pytest.raises(KeyboardInterrupt):
        patch.setattr(writer, "write_shard", write_two)
        moefp8.convert(source, destination, **SMALL_SHARDS, **options)


def assert_looks_unfinished(destination):
    assert not destination.exists()
    with pytest.raises(FileNotFoundError, match=r"config\.json"):
        moefp8.from_pretrained(f"{destination}.partial")


@pytest.mark.parametrize(
    ("change", "resumed"), [(None, 2), ("shard", 1), ("source", 0), ("options", 0)]
)
def test_resumes_only_what_still_holds(change, resumed, source, tmp_path, monkeypatch):
    interrupt(monkeypatch, source, tmp_path / "fp8", linears=change == "options")
    assert_looks_unfinished(tmp_path / "fp8")
    if change == "source":
        saved_model(source, "mixtral", shard_size="1MB")
    elif change == "shard":
        os.truncate(min((tmp_path / "fp8.partial").glob("model-*")), 100)
    result = moefp8.convert(source, tmp_path / "fp8", **SMALL_SHARDS)
    whole = moefp8.convert(source, tmp_path / "whole", **SMALL_SHARDS)
    assert (result.resumed_shards, result.worst_error) == (resumed, whole.worst_error)
    assert_same_checkpoint(tmp_path / "fp8", tmp_path / "whole")
    assert not (tmp_path / "fp8.partial").exists()


KILLED = """
import os, signal, sys
import moefp8
from moefp8.checkpoint import writer

save = writer.save_file

def save_half_and_die(tensors, path, metadata):
    save(tensors, path, metadata)
    if "00003-of" in path.name:
        os.truncate(path, 1000)
        os.kill(os.getpid(), signal.SIGKILL)

writer.save_file = save_half_and_die
moefp8.convert(*sys.argv[1:], shard_bytes=400_000)
"""


@pytest.mark.skipif(sys.platform == "win32", reason="needs signals and resource limits")
@pytest.mark.parametrize("fate", ["killed", "out of disk"])
@pytest.mark.slow
def test_a_rerun_succeeds(fate, source, tmp_path):
    if fate == "killed":
        run = subprocess.run([sys.executable, "-c", KILLED, source, tmp_path / "fp8"])
        assert run.returncode == -signal.SIGKILL
    else:
        import resource

        limits = resource.getrlimit(resource.RLIMIT_FSIZE)
        resource.setrlimit(resource.RLIMIT_FSIZE, (100_000, limits[1]))
        try:
            with pytest.raises(OSError, match=r"cannot write .*model-00001"):
                moefp8.convert(source, tmp_path / "fp8", **SMALL_SHARDS)
        finally:
            resource.setrlimit(resource.RLIMIT_FSIZE, limits)
    assert_looks_unfinished(tmp_path / "fp8")
    result = moefp8.convert(source, tmp_path / "fp8", **SMALL_SHARDS)
    assert result.resumed_shards == (2 if fate == "killed" else 0)
    moefp8.convert(source, tmp_path / "whole", **SMALL_SHARDS)
    assert_same_checkpoint(tmp_path / "fp8", tmp_path / "whole")


def test_a_destination_that_could_cost_a_file_is_refused(source, tmp_path):
    for folder in ("full", "out.partial"):
        (tmp_path / folder).mkdir()
        (tmp_path / folder / "notes.txt").write_text("mine")
    (tmp_path / "link").symlink_to(source)

    def everything():
        return {f: f.is_file() and f.read_bytes() for f in tmp_path.rglob("*")}

    before = everything()
    for destination, message in {
        source: "overwrite the source",
        tmp_path / "link": "overwrite the source",
        tmp_path / "full": "holds other files",
        tmp_path / "full/notes.txt": "holds other files",
        tmp_path / "out": "did not write",
    }.items():
        with pytest.raises(ValueError, match=message):
            moefp8.convert(source, destination)
    assert everything() == before

    (tmp_path / "empty").mkdir()
    moefp8.convert(source, tmp_path / "empty")
    with pytest.raises(ValueError, match="FP8 already"):
        moefp8.convert(tmp_path / "empty", tmp_path / "again")


def test_a_second_conversion_to_the_same_place_is_refused(source, tmp_path, monkeypatch):
    write = writer.write_shard

    def write_beside_another(path, entries):
        with pytest.raises(ValueError, match="another conversion"):
            moefp8.convert(source, tmp_path / "fp8")
        write(path, entries)

    monkeypatch.setattr(writer, "write_shard", write_beside_another)
    moefp8.convert(source, tmp_path / "fp8")
    assert_same_model(moefp8.from_pretrained(tmp_path / "fp8"), moefp8.from_pretrained(source))
