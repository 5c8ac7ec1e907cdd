"""A save and a conversion, stopped at each of their file operations in turn."""

import errno
import itertools
import json
import os
import shutil
import signal
import sys
import threading
import traceback
import warnings

import pytest
import torch
from foreign_formats import assert_same_checkpoint, files, read_tensors, write_tensors
from helpers import same_bits
from tiny_models import assert_same_model, logits, saved_model
from tiny_tokenizer import save_tokenizer

import moefp8
from moefp8.checkpoint import reader, staging

pytestmark = [
    pytest.mark.skipif(sys.platform != "linux", reason="needs fork"),
    pytest.mark.filterwarnings("ignore:.*fork", "ignore:a save into"),
]

CHANGES = ("os.remove", "os.rename", "os.link", "os.mkdir", "os.rmdir", "os.chmod", "os.utime")
FATES = ["killed", "interrupted", "out of disk"]
UNDISTURBED, STOPPED, BROKEN = 10, 11, 12
PREDICTION = "mtp.fc.weight"


def stopped(action, root, step, fate):
    """Run `action` in a child, which meets its fate at that change of a file. False if too late."""
    if pid := os.fork():
        status = os.waitstatus_to_exitcode(os.waitpid(pid, 0)[1])
        assert status in (UNDISTURBED, STOPPED, -signal.SIGKILL)
        return status != UNDISTURBED
    left, status = step, BROKEN

    def hook(event, args):
        nonlocal left
        if event not in CHANGES and not (event == "open" and args[2] & (os.O_WRONLY | os.O_RDWR)):
            return
        if os.path.isabs(str(args[0])) and not str(args[0]).startswith(str(root)):
            return
        if fate == "out of disk" and event in ("os.remove", "os.rmdir"):
            return
        left -= 1
        if left == -1 and fate == "killed":
            os.kill(os.getpid(), signal.SIGKILL)
        if left == -1 and fate == "interrupted":
            raise KeyboardInterrupt
        if left < 0 and fate == "out of disk":
            raise OSError(errno.ENOSPC, "No space left on device")

    try:
        torch.set_num_threads(1)  # the parent's threads are not here
        sys.addaudithook(hook)
        action()
        status = STOPPED if left < 0 else UNDISTURBED
    except BaseException as error:
        if left < 0 and isinstance(error, KeyboardInterrupt | OSError):
            status = STOPPED
        else:
            traceback.print_exc()
    finally:
        os._exit(status)


def each_stop(action, folder, fate):
    """Yields once for each change that `action` makes, each time from the folder as it is now."""
    start = folder.with_name(f"{folder.name}-{len(list(folder.parent.iterdir()))}")
    shutil.copytree(folder, start, symlinks=True)
    for step in itertools.count():
        shutil.rmtree(folder)
        shutil.copytree(start, folder, symlinks=True)
        if not stopped(action, folder, step, fate):
            assert step > 10
            return
        yield step


def write_stand_in(folder, text, shards):
    """Files with a checkpoint's names, each of which says which checkpoint it is of."""
    names = [f"model-{i:05d}-of-{shards:05d}.safetensors" for i in range(shards)]
    for name in (*(names or [reader.SINGLE_FILE]), reader.CONFIG):
        (folder / name).write_text(text)
    if names:
        (folder / reader.INDEX).write_text(json.dumps({"weight_map": {n: n for n in names}}))


def saving_stand_in(folder, text, shards):
    def save():
        with staging.replacing(folder) as new:
            write_stand_in(new, text, shards)

    return save


def stand_in_read(folder):
    """What any loader would read there, which must be whole and of one checkpoint."""
    (text,) = {(folder / n).read_text() for n in (reader.CONFIG, *reader.shard_names(folder))}
    return text


def stand_in_found(folder):
    found = stand_in_read(staging.current(folder))
    assert not (folder / reader.CONFIG).exists() or stand_in_read(folder) == found
    return found


def no_links(*args):
    raise PermissionError(errno.EPERM, "Operation not permitted")


@pytest.mark.slow
@pytest.mark.parametrize("fate", FATES)
@pytest.mark.parametrize(("old", "new", "links"), [(2, 2, True), (0, 2, True), (2, 0, False)])
def test_one_folder_is_whole_at_every_step(old, new, links, fate, tmp_path, monkeypatch):
    if not links:
        monkeypatch.setattr(os, "link", no_links)
    (folder := tmp_path / "model").mkdir()
    write_stand_in(folder, "old", old)
    seen = []
    for _ in each_stop(saving_stand_in(folder, "new", new), folder, fate):
        seen.append(stand_in_found(folder))
        if fate == "interrupted":  # then other loaders find it too
            assert stand_in_read(folder) == seen[-1]
        saving_stand_in(folder, "last", 0)()
        assert files(folder) == dict.fromkeys((reader.CONFIG, reader.SINGLE_FILE), b"last")
    assert seen == sorted(seen, reverse=True) and {*seen} == {"old", "new"}


@pytest.mark.slow
def test_a_second_save_may_be_killed_too(tmp_path):
    (folder := tmp_path / "model").mkdir()
    write_stand_in(folder, "old", 2)
    for _ in each_stop(saving_stand_in(folder, "first", 0), folder, "killed"):
        if folder != staging.current(folder):
            for _ in each_stop(saving_stand_in(folder, "second", 1), folder, "killed"):
                assert stand_in_found(folder) in ("first", "second")


def test_a_newer_checkpoint_from_another_program_outranks_a_save_that_was_cut_short(tmp_path):
    (whole := tmp_path / ".saving-whole").mkdir()
    write_stand_in(whole, "cut short", 2)
    (tmp_path / reader.CONFIG).write_text("a config alone")
    assert staging.current(tmp_path) == whole
    write_stand_in(tmp_path, "newer", 0)
    with pytest.raises(ZeroDivisionError), staging.replacing(tmp_path):
        raise ZeroDivisionError
    assert stand_in_found(tmp_path) == "newer"


def test_saves_into_one_folder_take_turns(tmp_path):
    saves = [threading.Thread(target=saving_stand_in(tmp_path, f"{i}", i)) for i in range(2, 6)]
    for method in ("start", "join"):
        for save in saves:
            getattr(save, method)()
    assert len(files(tmp_path)) == int(stand_in_read(tmp_path)) + 2


def test_what_a_killed_save_of_version_0_2_left_is_named_and_kept(tmp_path):
    (left := tmp_path / ".saving-a1b2c3").mkdir()
    write_stand_in(left, "only copy", 2)
    with pytest.raises(FileNotFoundError, match=r"cut short.*\.saving-a1b2c3"):
        moefp8.from_pretrained(tmp_path)
    saving_stand_in(tmp_path, "new", 0)()
    assert stand_in_read(left) == "only copy"


def test_only_the_folders_own_checkpoint_is_deleted(tmp_path):
    """The hub's cache is made of links, and other checkpoints may share what they lead to."""
    (blobs := tmp_path / "blobs").mkdir()
    (folder := tmp_path / "snapshot").mkdir()
    write_stand_in(blobs, "old", 2)
    (blobs / "shared.safetensors").write_text("old")
    index = json.loads((blobs / reader.INDEX).read_text())
    index["weight_map"]["shared"] = "linked/shared.safetensors"
    (blobs / reader.INDEX).write_text(json.dumps(index))
    before, variant = files(blobs), folder / "model-00001-of-00002.fp16.safetensors"
    for file in blobs.iterdir():
        (folder / file.name).symlink_to(file)
    (folder / "linked").symlink_to(blobs)
    variant.write_text("mine")
    saving_stand_in(folder, "new", 2)()
    assert (stand_in_read(folder), files(blobs), variant.read_text()) == ("new", before, "mine")


@pytest.fixture
def source(tmp_path):
    """Its experts are fused, so that its files change their names and its README gets a notice."""
    folder = saved_model(tmp_path / "model", "granitemoe", num_hidden_layers=1)
    write_tensors(folder, read_tensors(folder) | {PREDICTION: torch.randn(8, 8)}, shards=2)
    (folder / "README.md").write_text("My notes")
    return save_tokenizer(folder)


@pytest.mark.slow
@pytest.mark.parametrize("fate", FATES)
def test_a_model_saved_in_place_loads_whole_after_any_step(fate, source):
    old, new = moefp8.from_pretrained(source), moefp8.from_pretrained(source)
    new.model.norm.weight.data *= 2
    prediction, others = read_tensors(source)[PREDICTION], {*files(source)}
    others = {name for name in others if "safetensors" not in name}
    for _ in each_stop(lambda: new.save_pretrained(source), source, fate):
        loaded = moefp8.from_pretrained(source)
        assert_same_model(loaded, old if torch.equal(logits(loaded), logits(old)) else new)
        with warnings.catch_warnings(action="error"):
            loaded.save_pretrained(source)
        assert same_bits(read_tensors(source)[PREDICTION], prediction)
        assert {*files(source)} - others == {reader.OWN_INDEX, "moefp8-00001-of-00001.safetensors"}
        card = (source / "README.md").read_text()
        assert card.count("## Load this") == 1 and card.endswith("\n\nMy notes")


@pytest.mark.slow
def test_an_adapter_saved_in_place_loads_whole_after_any_step(source, tmp_path):
    peft, folder = pytest.importorskip("peft"), tmp_path / "adapter"
    models = [moefp8.from_pretrained(source) for _ in range(2)]
    for alpha, model in enumerate(models, 1):
        model.add_adapter(
            peft.LoraConfig(target_modules=["v_proj"], lora_alpha=8**alpha, init_lora_weights=False)
        )
    models[0].save_pretrained(folder)
    for _ in each_stop(lambda: models[1].save_pretrained(folder), folder, "killed"):
        got = logits(moefp8.from_pretrained(folder))
        assert [torch.equal(got, logits(model)) for model in models].count(True) == 1


@pytest.mark.slow
@pytest.mark.parametrize("fate", FATES)
@pytest.mark.parametrize("exists", [False, True], ids=["new", "empty"])
def test_a_conversion_is_whole_or_has_no_config_and_can_be_run_again(
    exists, fate, source, tmp_path
):
    out, whole = tmp_path / "parent" / "out", tmp_path / "whole"
    (out if exists else out.parent).mkdir(parents=True)

    def convert(destination=out):
        return moefp8.convert(source, destination, shard_bytes="600KB", verbose=False)

    expected, before, resumed = convert(whole), files(source), set()
    model = moefp8.from_pretrained(whole)
    for _ in each_stop(convert, out.parent, fate):
        if (out / reader.CONFIG).exists():
            assert {file.name for file in out.iterdir()} >= files(whole).keys()
            assert_same_model(moefp8.from_pretrained(out), model)
        result = convert()
        resumed.add(result.resumed_shards)
        assert result.worst_error == expected.worst_error
        assert_same_checkpoint(out, whole)
        assert list(out.parent.iterdir()) == [out]
    assert resumed == {0, 1, 2} and files(source) == before


@pytest.mark.parametrize("exists", [False, True], ids=["new", "empty"])
@pytest.mark.parametrize("since", ["other options", "saved over"])
def test_a_conversion_that_was_stopped_as_it_cleared_up_is_never_undone(
    since, exists, source, tmp_path, monkeypatch
):
    out, unlink = tmp_path / "out", os.unlink
    if exists:
        out.mkdir()

    def stop_at_the_lock(path, **options):
        if str(path).endswith(".lock") and (out / reader.CONFIG).exists():
            raise KeyboardInterrupt
        unlink(path, **options)

    with monkeypatch.context() as patch, pytest.raises(KeyboardInterrupt):
        patch.setattr(os, "unlink", stop_at_the_lock)
        moefp8.convert(source, out, verbose=False)
    if since == "saved over":
        moefp8.from_pretrained(out).half().save_pretrained(out)
    before = shutil.copytree(out, tmp_path / "before")
    with pytest.raises(ValueError, match="already holds other files"):
        moefp8.convert(source, out, linears=since == "other options")
    for folder in (out, before):
        shutil.rmtree(folder / ".moefp8-partial", ignore_errors=True)
    assert_same_checkpoint(out, before)
