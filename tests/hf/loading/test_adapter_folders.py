"""An adapter's folder stands for its base model with that adapter."""

import json
import re
import shutil

import pytest
import torch
from foreign_formats import files
from safetensors.torch import load_file, save_file
from tiny_families import saved_family, text_logits
from tiny_models import assert_same_model, logits, plain_load, saved_model, typical_error
from tiny_tokenizer import save_tokenizer

import moefp8
from moefp8.cli import main
from moefp8.hf.source import Source

peft = pytest.importorskip("peft")

CONFIG, WEIGHTS = "adapter_config.json", "adapter_model.safetensors"


def adapt(base, folder, **options):
    """Save a random adapter, and return the float model that has it."""
    options = {"target_modules": ["q_proj", "v_proj"], "init_lora_weights": False} | options
    model = peft.get_peft_model(plain_load(base), peft.LoraConfig(r=4, lora_alpha=16, **options))
    model.save_pretrained(folder)
    return model.eval()


def edit(folder, **changes):
    settings = json.loads((folder / CONFIG).read_text()) | changes
    (folder / CONFIG).write_text(json.dumps(settings), encoding="utf-8-sig")


@pytest.fixture(scope="module")
def base(tmp_path_factory):
    return save_tokenizer(saved_model(tmp_path_factory.mktemp("base"), "qwen3_moe"))


@pytest.fixture
def adapter(base, tmp_path):
    adapt(base, tmp_path / "adapter")
    return tmp_path / "adapter"


def in_two_steps(base, adapter):
    model = moefp8.from_pretrained(base)
    model.load_adapter(str(adapter))
    return model


@pytest.mark.parametrize(
    "options",
    [
        {},
        {"modules_to_save": ["lm_head"]},
        {"use_dora": True},
        {"target_modules": ["v_proj", "embed_tokens", "lm_head"]},
        {"trainable_token_indices": [5, 6]},
    ],
)
def test_it_is_what_transformers_loads(options, base, device, tmp_path):
    expected = logits(adapt(base, tmp_path, **options))
    got = logits(moefp8.from_pretrained(tmp_path, device_map=device)).cpu()
    assert typical_error(got, expected) < 0.08 < 0.2 < typical_error(logits(plain_load(base)), got)


@pytest.mark.parametrize("place", ["beside a config", "with its base", "subfolder", "kwargs"])
def test_it_is_found_wherever_transformers_finds_it(place, base, adapter, tmp_path):
    expected, name, options = in_two_steps(base, adapter), adapter, {}
    if place == "beside a config":
        shutil.copy(base / "config.json", adapter)
    elif place == "with its base":
        shutil.copytree(base, adapter, dirs_exist_ok=True)
        edit(adapter, base_model_name_or_path="/absent")
    elif place == "subfolder":
        name, options = tmp_path, {"subfolder": "adapter"}
        with pytest.raises(FileNotFoundError, match="adapter holds an adapter"):
            moefp8.from_pretrained(tmp_path)
    else:
        shutil.copytree(base, tmp_path, dirs_exist_ok=True)
        edit(adapter, base_model_name_or_path="/absent")
        name, options = tmp_path, {"adapter_kwargs": {"subfolder": "adapter"}}
    assert_same_model(moefp8.from_pretrained(name, **options), expected)


def test_on_the_hub_each_of_the_two_has_its_own_revision(base, adapter, tmp_path):
    expected = in_two_steps(base, adapter)
    edit(adapter, base_model_name_or_path="example/base", revision="v1")
    for name, folder, branch, commit in (("base", base, "v1", "a"), ("lora", adapter, "v2", "b")):
        repo = tmp_path / "cache" / f"models--example--{name}"
        (snapshot := repo / "snapshots" / (commit * 40)).mkdir(parents=True)
        (repo / "refs").mkdir()
        (repo / "refs" / branch).write_text(snapshot.name)
        for file in folder.iterdir():
            (snapshot / file.name).symlink_to(file)
    hub = {"cache_dir": tmp_path / "cache", "local_files_only": True, "revision": "v2"}
    assert_same_model(moefp8.from_pretrained("example/lora", **hub), expected)


def test_fp8_linears_take_it_and_offloaded_layers_refuse_it(base, adapter, tmp_path):
    fp8 = moefp8.convert(base, tmp_path / "fp8", linears=True, verbose=False).destination
    near = logits(in_two_steps(base, adapter))
    edit(adapter, base_model_name_or_path=str(fp8))
    expected = logits(moefp8.from_pretrained(adapter))
    assert typical_error(expected, near) < 0.1
    places = dict.fromkeys(("lm_head", "model.embed_tokens", "model.norm"), "cpu")
    places |= {"model.rotary_emb": "cpu", "model.layers.0": "cpu", "model.layers.1": "disk"}
    with pytest.raises(ValueError, match=r"layers\.1.*offloaded"):
        moefp8.from_pretrained(adapter, device_map=places, offload_folder=tmp_path / "offload")


def test_it_may_copy_a_tied_head(tmp_path):
    base = saved_model(tmp_path / "base", "mixtral", tie_word_embeddings=True)
    options = {"modules_to_save": ["lm_head", "embed_tokens"], "ensure_weight_tying": True}
    expected = logits(adapt(base, tmp_path / "adapter", **options))
    assert typical_error(logits(moefp8.from_pretrained(tmp_path / "adapter")), expected) < 0.08


def test_it_saves_as_an_adapter_under_any_name(adapter, tmp_path):
    model = moefp8.from_pretrained(adapter, adapter_name="mine")
    model.generation_config.eos_token_id = 7
    model.save_pretrained(tmp_path / "saved")
    assert files(tmp_path / "saved").keys() == {CONFIG, WEIGHTS, "generation_config.json"}
    loaded = moefp8.from_pretrained(tmp_path / "saved", adapter_name="mine")
    assert_same_model(loaded, model)
    assert (loaded.active_adapters(), loaded.generation_config.eos_token_id) == (["mine"], 7)


def test_a_whole_model_saved_beside_an_adapter_warns(base, adapter):
    with pytest.warns(RuntimeWarning, match=f"still holds {CONFIG}"):
        moefp8.from_pretrained(base).save_pretrained(adapter)


@pytest.mark.slow
def test_one_for_the_text_model_of_a_multimodal_checkpoint_is_applied(tmp_path):
    plain = text_logits(saved_family("qwen3_5_moe", tmp_path / "base"))
    expected = text_logits(adapt(tmp_path / "base", tmp_path / "adapter", lora_dropout=0.5))
    got = text_logits(moefp8.from_pretrained(tmp_path / "adapter"))
    assert 3 * typical_error(got, expected) < typical_error(plain, expected)


@pytest.mark.parametrize("way", ["folder", "load_adapter"])
def test_gpt_oss_biases_in_an_adapter_keep_their_order(way, tmp_path):
    base, folder = saved_model(tmp_path / "base", "gpt_oss"), tmp_path / "adapter"
    state = adapt(base, folder).state_dict()
    expected = in_two_steps(base, folder)
    biases = {key: tensor for key, tensor in state.items() if key.endswith("proj_bias")}
    save_file(load_file(folder / WEIGHTS) | biases, folder / WEIGHTS)
    got = moefp8.from_pretrained(folder) if way == "folder" else in_two_steps(base, folder)
    assert len(biases) == 4
    assert_same_model(got, expected)


@pytest.mark.parametrize(
    ("fault", "error", "message"),
    [
        ("no base", ValueError, "must name its base model"),
        ("absent base", OSError, f"{CONFIG} names a base model.*/absent"),
        ("own base", ValueError, "holds an adapter too"),
        ("no weights", FileNotFoundError, f"{WEIGHTS} is missing"),
        ("truncated", ValueError, f"{WEIGHTS} is truncated"),
        ("pickle", ValueError, "is a pickle"),
        ("unknown method", ValueError, f"{CONFIG} is not valid.*PeftType"),
        ("rank as text", ValueError, f"{CONFIG} cannot be applied"),
        ("tensor too many", ValueError, r"holds score\.weight"),
        ("tensor too few", ValueError, r"lacks .*lora_A"),
        ("other rank", ValueError, "does not fit its base model"),
        ("experts", ValueError, "cannot target FP8 experts"),
    ],
)
def test_one_that_cannot_be_applied_is_refused(fault, error, message, base, adapter):
    tensors = {key: tensor.clone() for key, tensor in load_file(adapter / WEIGHTS).items()}
    match fault:
        case "no base" | "absent base" | "own base":
            name = {"no base": None, "absent base": "/absent", "own base": str(adapter)}[fault]
            edit(adapter, base_model_name_or_path=name)
        case "no weights":
            (adapter / WEIGHTS).unlink()
        case "truncated":
            (adapter / WEIGHTS).write_bytes((adapter / WEIGHTS).read_bytes()[:-1])
        case "pickle":
            (adapter / WEIGHTS).rename(adapter / "adapter_model.bin")
        case "unknown method":
            edit(adapter, peft_type="UNKNOWN")
        case "tensor too many":
            save_file(tensors | {"base_model.model.score.weight": torch.ones(2)}, adapter / WEIGHTS)
        case "tensor too few":
            save_file(dict(sorted(tensors.items())[1:]), adapter / WEIGHTS)
        case "other rank":
            edit(adapter, r=8)
        case "rank as text":
            edit(adapter, r="4")
        case "experts":
            adapt(base, adapter, target_modules=[], target_parameters=["experts.down_proj"])
    with pytest.raises(error, match=message):
        moefp8.from_pretrained(adapter)


@pytest.mark.slow
def test_it_may_target_experts_that_are_excluded(base, tmp_path):
    targets = {"target_modules": [], "target_parameters": ["layers.0.mlp.experts.down_proj"]}
    adapted = adapt(base, tmp_path, **targets)
    expected = logits(moefp8.replace_experts(adapted.merge_and_unload(), exclude="*.0.*"))
    assert typical_error(logits(moefp8.from_pretrained(tmp_path, exclude="*.0.*")), expected) < 0.03
    assert typical_error(logits(moefp8.from_pretrained(base, exclude="*.0.*")), expected) > 0.1
    with pytest.raises(ValueError, match="cannot target FP8 experts"):
        moefp8.from_pretrained(tmp_path, exclude="*.1.*")


def test_its_own_tokenizer_comes_before_the_bases(adapter):
    tokenizer = Source(adapter).tokenizer()
    tokenizer.chat_template = "{{ messages }} tuned"
    tokenizer.save_pretrained(adapter)
    assert Source(adapter).tokenizer().chat_template == tokenizer.chat_template


def test_the_commands_take_its_folder(base, adapter, tmp_path, capsys, monkeypatch):
    monkeypatch.setattr(torch, "set_num_threads", lambda count: None)
    answers = []
    for folder in (base, adapter):
        words = ["generate", str(folder), "w5 w6", "--raw", "--max-new-tokens", "6"]
        assert main([*words, "--device", "cpu"]) == 0
        answers.append(capsys.readouterr().out.split())
    tokens = moefp8.from_pretrained(adapter).generate(torch.tensor([[5, 6]]), max_new_tokens=6)
    assert answers[0] != answers[1] == Source(base).tokenizer().decode(tokens[0, 2:]).split()

    assert main(["check", str(adapter), "--device", "cpu", "--tokens", "1"]) == 0
    (text := tmp_path / "text").write_text(" ".join(f"w{i}" for i in range(5, 90)))
    assert main(["check", str(adapter), "--device", "cpu", "--accuracy", "--text", str(text)]) == 0
    report = capsys.readouterr().out
    assert float(re.search(r"KL\D*(\d+\.\d+)", report)[1]) < 0.002, report

    assert main(["convert", str(adapter), str(tmp_path / "fp8")]) == 1
    assert f"is an adapter. Convert its base model, {base}" in capsys.readouterr().err
