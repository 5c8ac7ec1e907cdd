"""What worked in 0.1.0 keeps working: its names, arguments and flags, and what it pickled.

`fixtures/released/record.py` wrote the expected values, with that release.
"""

import copy
import importlib
import inspect
import json
import pkgutil
from pathlib import Path

import pytest
import torch
import transformers
from packaging.version import Version

import moefp8
from moefp8 import cli

RELEASED = Path(__file__).parent / "fixtures" / "released"
INTERFACE = json.loads((RELEASED / "interface.json").read_text())
PICKLED_WITH = Version("5.27")


@pytest.mark.parametrize("name", INTERFACE)
def test_a_released_call_still_binds(name):
    signature = inspect.signature(pkgutil.resolve_name(name))
    released = [p for p in INTERFACE[name] if not p[1].startswith("VAR_")]
    in_order = [p for p, kind, _ in released if kind == "POSITIONAL_OR_KEYWORD"]
    assert list(signature.parameters)[: len(in_order)] == in_order
    signature.bind(*in_order)
    signature.bind(**{p: None for p, _, _ in released})
    signature.bind(**{p: None for p, _, default in released if default is None})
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
    exported = {key[7:] for key in INTERFACE if key.startswith("moefp8:") and "." not in key}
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


@pytest.mark.parametrize(("line", "expected"), COMMANDS, ids=[line for line, _ in COMMANDS])
def test_a_released_command_line_still_parses(line, expected, monkeypatch):
    seen = {}
    command = importlib.import_module(f"moefp8.cli.{line.split()[0]}")
    monkeypatch.setattr(command, "run", lambda args: seen.update(vars(args)) or 0)
    assert cli.main([*line.split(), "--revision", "R", "--traceback"]) == 0
    expected = COMMON | expected
    assert {name: seen[name] for name in expected} == expected


def unpickle(name):
    return torch.load(RELEASED / f"{name}.pt", weights_only=False)


def assert_rows_close(got, expected):
    """Loose enough for another order of sums, and far too tight for a lost clamp or bias."""
    assert got.shape == expected.shape and got.dtype == expected.dtype
    assert ((got - expected).norm(dim=-1) <= 0.02 * expected.norm(dim=-1)).all()


@pytest.mark.parametrize(
    "name", ["experts", "experts_with_biases", "experts_with_a_function", "linear", "moe"]
)
def test_a_pickled_module_gives_its_result(name, device):
    module, inputs, expected = unpickle(name)
    for each in (module, copy.deepcopy(module)):
        assert_rows_close(each.to(device)(*(t.to(device) for t in inputs)).cpu(), expected)


def test_a_pickled_router_picks_the_same_experts(device):
    router, (x,), (ids, gates) = unpickle("router")
    torch.testing.assert_close(router.to(device)(x.to(device)), (ids.to(device), gates.to(device)))


def test_a_pickled_tensor_keeps_its_values():
    tensor, _, expected = unpickle("tensor")
    assert isinstance(tensor, moefp8.FP8Tensor) and torch.equal(tensor.dequantize(), expected)


@pytest.mark.skipif(
    Version(transformers.__version__) < PICKLED_WITH, reason="pickled with a later transformers"
)
@pytest.mark.parametrize("name", ["mixtral_gelu", "deepseek_v3", "gpt_oss"])
@torch.no_grad()
def test_a_pickled_model_runs_and_saves(name, tmp_path):
    model, inputs, expected = unpickle(name)
    assert_rows_close(model(*inputs).logits, expected)
    assert_rows_close(copy.deepcopy(model)(*inputs).logits, expected)
    model.save_pretrained(tmp_path)
    assert_rows_close(moefp8.from_pretrained(tmp_path)(*inputs).logits, expected)
