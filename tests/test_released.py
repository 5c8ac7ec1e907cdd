"""What worked in a release keeps working: its names, arguments and flags, and what it wrote.

`fixtures/released/VERSION/record.py` wrote the expected values, with that release.
"""

import copy
import importlib
import inspect
import json
import lzma
import pkgutil
import subprocess
import sys
from pathlib import Path

import pytest
import torch
import transformers
from foreign_formats import read_tensors
from helpers import same_bits
from packaging.version import Version
from safetensors.torch import load_file
from tiny_models import saved_model
from variants import LOOP

import moefp8
from moefp8 import cli

RELEASED = Path(__file__).parent / "fixtures" / "released"
FIRST, SECOND = RELEASED / "0.1", RELEASED / "0.2"
INTERFACE = {
    (release.name, name): parameters
    for release in (FIRST, SECOND)
    for name, parameters in json.loads((release / "interface.json").read_text()).items()
}
needs_their_transformers = pytest.mark.skipif(
    Version(transformers.__version__) < Version("5.27"), reason="written with a later transformers"
)


@pytest.mark.parametrize(("version", "name"), INTERFACE)
def test_a_released_call_still_binds(version, name):
    signature = inspect.signature(pkgutil.resolve_name(name))
    released = [p for p in INTERFACE[version, name] if not p[1].startswith("VAR_")]
    in_order = [p for p, kind, _ in released if kind == "POSITIONAL_OR_KEYWORD"]
    assert list(signature.parameters)[: len(in_order)] == in_order
    weights = "abcd" * name.endswith(":FP4Experts")  # its signature had *weights for these four
    signature.bind(*weights, *in_order)
    signature.bind(*weights, **{p: None for p, _, _ in released})
    signature.bind(*weights, **{p: None for p, _, default in released if default is None})
    for parameter, _, default in released:
        if default is not None and parameter in signature.parameters:
            assert repr(signature.parameters[parameter].default) == default, parameter


def test_the_released_attributes_remain():
    experts, _, _ = unpickle("experts_with_biases")
    assert (experts.num_experts, experts.hidden_size, experts.intermediate_size) == (4, 48, 16)
    assert experts.state_dict().keys() == {
        f"{weight}_proj{part}"
        for weight in ("gate_up", "down")
        for part in ("", "_scale_inv", "_bias")
    }
    assert unpickle("experts")[0].batch_invariant
    exported = {key[7:] for _, key in INTERFACE if key.startswith("moefp8:") and "." not in key}
    assert exported <= set(moefp8.__all__)


COMMON = {"model": "M", "revision": "R", "traceback": True}
RUNNING = {"device": "cpu", "trust_remote_code": True}
COMMANDS = [
    ("generate M P", {"prompt": "P", "raw": False, "dtype": None, "device": None}),
    (
        "generate M P --max-new-tokens 5 --raw --dtype float16 --device cpu --trust-remote-code",
        {"max_new_tokens": 5, "raw": True, "dtype": "float16", **RUNNING},
    ),
    ("convert M D --linears", {"destination": "D", "linears": True}),
    ("precompile M", {"arch": "sm_90a"}),
    *(
        (f"precompile M --arch sm_{arch} --dtype float32", {"arch": f"sm_{arch}"})
        for arch in ("89", "90a", "100a", "100f", "120a", "120f")
    ),
    ("check M --tokens 1 64 --device cpu --trust-remote-code", {"tokens": [1, 64], **RUNNING}),
    ("check M --accuracy --text F --against B", {"text": Path("F"), "against": "B"}),
    ("check", {"model": None, "accuracy": False}),
]


FLAGS = json.loads((SECOND / "commands.json").read_text())


def parsed(line, names, monkeypatch):
    seen = {}
    command = importlib.import_module(f"moefp8.cli.{line.split()[0]}")
    monkeypatch.setattr(command, "run", lambda args: seen.update(vars(args)) or 0)
    assert cli.main(line.split()) == 0
    return {name: seen[name] for name in names}


@pytest.mark.parametrize(("line", "expected"), COMMANDS, ids=[line for line, _ in COMMANDS])
def test_a_released_command_line_still_parses(line, expected, monkeypatch):
    expected = COMMON | expected
    assert parsed(f"{line} --revision R --traceback", expected, monkeypatch) == expected


@pytest.mark.parametrize("line", FLAGS)
def test_a_released_flag_keeps_its_meaning_and_its_default(line, monkeypatch):
    seen = parsed(line, FLAGS[line], monkeypatch)
    assert json.loads(json.dumps(seen, default=str)) == FLAGS[line]


def unpickle(name):
    return torch.load(FIRST / f"{name}.pt", weights_only=False)


def unpack(name):
    with lzma.open(SECOND / f"{name}.pt.xz") as file:
        return torch.load(file, weights_only=False)


def assert_same_tensors(got, expected):
    assert got.keys() == expected.keys()
    assert [name for name in expected if not same_bits(got[name], expected[name])] == []


def assert_saved_as_then(folder, name):
    """But fused FP8 experts now get linear layers of their own, which other loaders read."""
    folders = folder, SECOND / name
    if name == "swapped_llama4":
        assert_same_tensors(*(moefp8.from_pretrained(each).state_dict() for each in folders))
    else:
        assert_same_tensors(*map(read_tensors, folders))


def assert_rows_close(got, expected):
    """Loose enough for another order of sums, and far too tight for a lost clamp or bias."""
    assert got.shape == expected.shape and got.dtype == expected.dtype
    got, expected = got.float(), expected.float()
    assert ((got - expected).norm(dim=-1) <= 0.02 * expected.norm(dim=-1)).all()


def result_on(device, module, inputs):
    """The stored results are with FP8 operands, which not every GPU has by default."""
    for part in module.modules():
        if isinstance(part, moefp8.FP8Experts) and device == "cuda" and LOOP != "hopper":
            part.precision = "fp8"
    return module.to(device)(*(t.to(device) for t in inputs)).cpu()


@pytest.mark.parametrize(
    "name", ["experts", "experts_with_biases", "experts_with_a_function", "linear", "moe"]
)
def test_a_pickled_module_gives_its_result(name, device):
    module, inputs, expected = unpickle(name)
    for each in (module, copy.deepcopy(module)):
        assert_rows_close(result_on(device, each, inputs), expected)


def test_a_pickled_router_picks_the_same_experts(device):
    router, (x,), (ids, gates) = unpickle("router")
    torch.testing.assert_close(router.to(device)(x.to(device)), (ids.to(device), gates.to(device)))


def test_a_pickled_tensor_keeps_its_values():
    tensor, _, expected = unpickle("tensor")
    assert isinstance(tensor, moefp8.FP8Tensor) and torch.equal(tensor.dequantize(), expected)


@needs_their_transformers
@pytest.mark.parametrize("name", ["mixtral_gelu", "deepseek_v3", "gpt_oss"])
@torch.no_grad()
def test_a_pickled_model_runs_and_saves(name, tmp_path):
    model, inputs, expected = unpickle(name)
    assert_rows_close(model(*inputs).logits, expected)
    assert_rows_close(copy.deepcopy(model)(*inputs).logits, expected)
    model.save_pretrained(tmp_path)
    assert_rows_close(moefp8.from_pretrained(tmp_path)(*inputs).logits, expected)


@pytest.mark.filterwarnings("ignore:FP4Experts holds its weights in FP8")
@pytest.mark.parametrize("name", ["fp4", "fp4_widened", "norm", "norm_first", "moe"])
def test_a_module_of_the_second_release_is_whole(name, device):
    module, inputs, expected, state, attributes = unpack(name)
    assert {key: getattr(module, key) for key in attributes} == attributes
    reloaded = copy.deepcopy(module)
    reloaded.load_state_dict(state)
    for each in (copy.deepcopy(module), reloaded, module):
        assert_rows_close(result_on(device, each, inputs), expected)
        assert_same_tensors(each.state_dict(), state)


def test_the_second_releases_classes_keep_their_relations():
    assert issubclass(moefp8.FP4Experts, moefp8.FP8Experts)
    kinds = [type(unpack(name)[0]) for name in ("fp4", "fp4_widened", "norm")]
    assert kinds == [moefp8.FP4Experts, moefp8.FP4Experts, moefp8.FP8Experts]


def test_pickled_records_keep_their_values():
    records, values, activation, x, activated = unpack("records")
    assert [type(r) for r in records] == [moefp8.FP8Tensor, moefp8.FP8Tensor, moefp8.MXFP4Tensor]
    for (data, scale), record, expected in zip(records, records, values, strict=True):
        assert data is record.data and scale is record.scale
        assert torch.equal(record.dequantize(), expected)
    assert activation == moefp8.Activation(limit=0.5, limit_after=True)
    torch.testing.assert_close(activation(*x), activated)


# The release both pickled these models and saved them.
SAVED = ["gpt_oss_mxfp4", "deepseek_v4_mxfp4", "own_mxfp4", "swapped", "swapped_llama4"]


@needs_their_transformers
@pytest.mark.parametrize(
    "name", [*SAVED, "swapped_unfused", "loaded", "by_config", "optimized", "lora"]
)
@torch.no_grad()
def test_a_model_of_the_second_release_is_whole(name, tmp_path):
    model, inputs, expected, state, _ = unpack(name)
    assert_same_tensors(model.state_dict(), state)
    assert_rows_close(model(*inputs).logits, expected)
    twin = copy.deepcopy(model)
    twin.load_state_dict(state)
    assert_rows_close(twin(*inputs).logits, expected)
    answer = model.generate(input_ids=inputs[0], max_new_tokens=2, do_sample=False)
    assert answer[0, inputs[0].shape[1]] == expected[0, -1].argmax()
    if name != "lora":  # PEFT saves the adapter alone
        model.save_pretrained(tmp_path)
        assert_same_tensors(moefp8.from_pretrained(tmp_path).state_dict(), state)
    if name in SAVED:
        assert_saved_as_then(tmp_path, name)


@pytest.mark.slow
@needs_their_transformers
def test_a_pickled_model_needs_no_import_before_it(tmp_path):
    program = (
        "import lzma, sys, torch\n"
        "model, (tokens,), *_ = torch.load(lzma.open(sys.argv[1]), weights_only=False)\n"
        "model.generate(tokens, max_new_tokens=2)\n"
        "model.save_pretrained(sys.argv[2])"
    )
    command = sys.executable, "-c", program, SECOND / "optimized.pt.xz", tmp_path
    subprocess.run(command, check=True, timeout=300)
    assert_same_tensors(read_tensors(tmp_path), read_tensors(SECOND / "gpt_oss_mxfp4"))


@pytest.mark.parametrize("name", [*SAVED, "converted"])
@torch.no_grad()
def test_a_checkpoint_of_the_second_release_loads_whole(name, tmp_path):
    model, report = moefp8.from_pretrained(SECOND / name, dtype="float32", output_loading_info=True)
    assert not any(report.values())
    expected = load_file(SECOND / "logits.safetensors")[name]
    assert_rows_close(model(torch.arange(8)[None]).logits, expected)
    moefp8.from_pretrained(SECOND / name).save_pretrained(tmp_path)
    assert_saved_as_then(tmp_path, name)


def test_a_conversion_gives_its_reason_for_being_private_as_text(tmp_path):
    source = saved_model(tmp_path / "bf16", "mixtral")
    result = moefp8.convert(source, tmp_path / "nvfp4", "nvfp4", verbose=False)
    assert result.private == "transformers does not read NVFP4's global_scale"
    assert f"vLLM are known to read this checkpoint, because {result.private}" in str(result)
