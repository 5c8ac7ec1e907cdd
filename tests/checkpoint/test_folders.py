"""What converting and saving do to the user's folders, and the options that they take."""

import json
import os
import shutil
import signal
import stat
import subprocess
import sys
import types

import huggingface_hub
import pytest
import torch
from foreign_formats import BLOCK_CONFIG, edit_config, files, read_tensors, write_tensors
from huggingface_hub._tree_cache import TreeCacheEntry, write_tree_cache
from tiny_models import assert_same_model, plain_load, saved_model
from tiny_tokenizer import save_tokenizer
from transformers import AutoTokenizer

import moefp8
from moefp8.cli import main

SAVED = {"config.json", "generation_config.json", "model.safetensors"}
posix = pytest.mark.skipif(sys.platform == "win32", reason="needs file modes and signals")


@pytest.fixture(scope="module")
def made(tmp_path_factory):
    return saved_model(tmp_path_factory.mktemp("made"), "mixtral", num_hidden_layers=1)


@pytest.fixture(scope="module")
def model(made):
    return moefp8.from_pretrained(made)


@pytest.fixture
def source(made, tmp_path):
    return shutil.copytree(made, tmp_path / "bf16")


def cached(source, root):
    """Put the model into a hub cache, and return the options that read it from there offline."""
    repo, commit = root / "models--example--tiny", "a" * 40
    shutil.copytree(source, repo / "snapshots" / commit)
    (repo / "refs").mkdir()
    (repo / "refs" / "main").write_text(commit)
    return {"cache_dir": root, "local_files_only": True}


def test_convert_keeps_every_chat_template(source, tmp_path):
    tokenizer = AutoTokenizer.from_pretrained(save_tokenizer(source))
    tokenizer.chat_template = templates = {"default": "{{ messages }}", "tool_use": "{{ tools }}"}
    tokenizer.save_pretrained(source)
    moefp8.convert(source, tmp_path / "out", verbose=False)
    assert AutoTokenizer.from_pretrained(tmp_path / "out").chat_template == templates


def test_offline_errors_and_warnings_name_what_is_not_cached(source, tmp_path):
    hub = cached(source, tmp_path / "cache")
    with pytest.warns(UserWarning, match="tokenizer of example/tiny is not cached"):
        moefp8.convert("example/tiny", tmp_path / "out", verbose=False, **hub)
    with pytest.raises(OSError, match=r"example/other is no folder here.*config\.json"):
        moefp8.from_pretrained("example/other", **hub)
    next(hub["cache_dir"].rglob("model.safetensors")).unlink()
    with pytest.raises(FileNotFoundError, match="offline, in its cache"):
        moefp8.from_pretrained("example/tiny", **hub)


def test_offline_the_cache_may_lack_files_that_are_not_needed(source, model, tmp_path):
    """The hub's client keeps a list of the repository's files, and raises for one not cached."""
    write_tensors(source, read_tensors(source), shards=2)
    index = json.loads((source / "model.safetensors.index.json").read_text())
    index["weight_map"]["mtp.fc.weight"] = "mtp.safetensors"
    (source / "model.safetensors.index.json").write_text(json.dumps(index))
    listed = {name: TreeCacheEntry(1, "b" * 40) for name in (*files(source), "mtp.safetensors")}
    (source / "generation_config.json").unlink()
    hub = cached(source, tmp_path / "cache")
    write_tree_cache(str(hub["cache_dir"] / "models--example--tiny"), "a" * 40, listed)
    with pytest.warns(UserWarning, match=r"generation_config\.json|mtp\.safetensors"):
        assert_same_model(moefp8.from_pretrained("example/tiny", **hub), model)
        next(hub["cache_dir"].rglob("model-00002*")).unlink()
        with pytest.raises(FileNotFoundError, match=r"model-00002.*is not cached"):
            moefp8.from_pretrained("example/tiny", **hub)


def test_convert_leaves_out_the_config_of_an_adapter_that_it_does_not_carry(source, tmp_path):
    (source / "adapter_config.json").write_text("{}")
    with pytest.warns(UserWarning, match="adapter.*not applied"):
        moefp8.convert(source, tmp_path / "out", verbose=False)
    assert files(tmp_path / "out").keys() == SAVED


def test_convert_refuses_fp8_from_the_index_without_the_shards(source, tmp_path):
    (source / "model.safetensors").unlink()
    index = {"weight_map": {"model.layers.0.mlp.experts.0.w1.weight_scale_inv": "1.safetensors"}}
    (source / "model.safetensors.index.json").write_text(json.dumps(index))
    edit_config(source, quantization_config=BLOCK_CONFIG)
    with pytest.raises(ValueError, match="FP8 already"):
        moefp8.convert(source, tmp_path / "out")


@posix
def test_an_empty_destination_is_filled_and_stays_the_same_folder(source, model, tmp_path):
    out = tmp_path / "out"
    out.mkdir(mode=0o700)
    before = out.stat().st_ino, tmp_path.stat().st_mtime_ns
    moefp8.convert(source, out, shard_bytes="1GB", verbose=False)
    assert (out.stat().st_ino, tmp_path.stat().st_mtime_ns) == before
    assert stat.S_IMODE(out.stat().st_mode) == 0o700
    assert files(out).keys() == SAVED
    assert_same_model(moefp8.from_pretrained(out), model)


@pytest.mark.parametrize("size", ["big", 0, None])
def test_a_bad_shard_size_is_named(size, source, tmp_path):
    with pytest.raises(ValueError, match="shard_bytes"):
        moefp8.convert(source, tmp_path / "out", shard_bytes=size)


def test_top_p_without_do_sample_is_saved_as_it_is(source, tmp_path):
    (source / "generation_config.json").write_text('{"eos_token_id": 2, "top_p": 0.9}')
    moefp8.from_pretrained(source).save_pretrained(tmp_path / "saved")
    settings = moefp8.from_pretrained(tmp_path / "saved").generation_config
    assert settings.top_p == 0.9 and not settings.do_sample


def test_a_state_dict_is_saved_in_place_of_the_models_own(model, tmp_path):
    state = model.state_dict() | {"lm_head.weight": model.lm_head.weight * 2}
    model.save_pretrained(tmp_path, state_dict=state, save_function=torch.save)
    assert torch.equal(moefp8.from_pretrained(tmp_path).lm_head.weight, state["lm_head.weight"])


def test_half_casts_a_loaded_model_as_it_does_a_swapped_one(source):
    model = moefp8.from_pretrained(source).half()
    assert model.dtype == torch.float16
    assert_same_model(model, moefp8.replace_experts(plain_load(source)).half())


def test_saving_the_config_over_its_folder_keeps_that_loadable(model, tmp_path):
    model.save_pretrained(tmp_path)
    moefp8.from_pretrained(tmp_path).config.save_pretrained(tmp_path)
    assert_same_model(moefp8.from_pretrained(tmp_path), model)


@pytest.mark.parametrize(
    "name", ["model-{:05d}-of-000002", "model.safetensors-{:05d}-of-00002", "part{}"]
)
def test_saving_in_place_leaves_no_old_shard(name, source, model):
    write_tensors(source, read_tensors(source), shards=2)
    index = source / "model.safetensors.index.json"
    for number, file in enumerate(sorted(source.glob("*.safetensors")), 1):
        index.write_text(index.read_text().replace(file.stem, name.format(number)))
        file.rename(file.with_stem(name.format(number)))
    (source / "notes.safetensors").write_text("mine")
    model.save_pretrained(source)
    assert files(source).keys() == SAVED | {"notes.safetensors"}


def test_push_to_hub_uploads_what_was_saved(model, tmp_path, monkeypatch):
    sent = {}

    def create_repo(api, repo_id, **options):
        sent["private"] = options["private"]
        return types.SimpleNamespace(repo_id=f"me/{repo_id}")

    def commit(model, folder, repo_id, before, **options):
        sent.update(repo=repo_id, new={*os.listdir(folder)} - {*before}, **options)

    monkeypatch.setattr(huggingface_hub.HfApi, "create_repo", create_repo)
    monkeypatch.setattr(type(model), "_upload_modified_files", commit)
    model.save_pretrained(tmp_path / "tiny", push_to_hub=True, private=True, commit_message="Hi")
    assert sent == dict(private=True, repo="me/tiny", new=SAVED, token=None, commit_message="Hi")


@pytest.mark.parametrize(
    ("file", "text"),
    [
        ("tokenizer.json", "{"),
        ("generation_config.json", '{"eos_token_id": ["2"]}'),
        ("generation_config.json", '{"max_new_tokens": -1}'),
    ],
)
def test_the_command_names_a_bad_side_file(file, text, source, capsys):
    (save_tokenizer(source) / file).write_text(text)
    assert main(["check", str(source), "--accuracy", "--device", "cpu"]) == 1
    assert file in capsys.readouterr().err.rpartition("moefp8: error")[2]


def test_a_file_that_trips_the_models_own_code_gives_no_traceback(tmp_path, capsys):
    save_tokenizer(saved_model(tmp_path, "mixtral", num_hidden_layers=1, vocab_size=8))
    threads = torch.get_num_threads()
    assert main(["generate", str(tmp_path), "w90", "--device", "cpu", "--eager"]) == 1
    torch.set_num_threads(threads)
    assert "moefp8: error: " in capsys.readouterr().err


KILLED = """
import resource, signal, sys, moefp8
model = moefp8.from_pretrained(sys.argv[1])
signal.signal(signal.SIGXFSZ, signal.SIG_DFL)  # the first large write ends the process
resource.setrlimit(resource.RLIMIT_CORE, (0, 0))
resource.setrlimit(resource.RLIMIT_FSIZE, (100_000, 100_000))
model.save_pretrained(sys.argv[2])
"""


@posix
@pytest.mark.slow
def test_the_next_save_clears_what_a_killed_one_left(source, model, tmp_path):
    run = subprocess.run([sys.executable, "-c", KILLED, source, tmp_path / "out"])
    assert run.returncode == -signal.SIGXFSZ and any((tmp_path / "out").iterdir())
    model.save_pretrained(tmp_path / "out")
    assert files(tmp_path / "out").keys() == SAVED


UNPRIVILEGED = """
import os, sys
from moefp8.cli import main
source, out = sys.argv[1:]
assert main(["convert", source, out]) == 0
os.chmod(f"{source}/model.safetensors", 0)
assert main(["convert", source, f"{source}/again"]) == 1
"""


@posix
@pytest.mark.slow
def test_only_the_destination_need_be_writable_and_an_unreadable_shard_is_named(source, tmp_path):
    prefix = []
    if os.geteuid() == 0:
        if not shutil.which("setpriv"):
            pytest.skip("file modes do not bind root, and setpriv is missing")
        dropped = "-dac_override,-dac_read_search"
        prefix = ["setpriv", f"--inh-caps={dropped}", f"--bounding-set={dropped}"]
    out = tmp_path / "parent" / "out"
    out.mkdir(parents=True)
    out.parent.chmod(0o555)
    command = [*prefix, sys.executable, "-c", UNPRIVILEGED, source, out]
    run = subprocess.run(command, capture_output=True, text=True)
    out.parent.chmod(0o700)
    assert run.returncode == 0, run.stderr
    assert files(out).keys() == SAVED
    assert f"Permission denied: '{source}/model.safetensors'" in run.stderr
