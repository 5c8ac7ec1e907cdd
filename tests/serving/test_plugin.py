"""The entry point beside a vLLM that it does not know. Only these tests need no real one."""

import pkgutil
import sys
import tomllib
import types
from pathlib import Path

import pytest

from moefp8.serving import plugin


@pytest.fixture
def register(monkeypatch):
    """The function that pyproject.toml names, in a process with no part of vLLM."""
    project = tomllib.loads((Path(__file__).parents[2] / "pyproject.toml").read_text())["project"]
    for name in [name for name in sys.modules if name.startswith(("vllm.", "moefp8.serving.e"))]:
        monkeypatch.delitem(sys.modules, name)
    monkeypatch.setitem(sys.modules, "vllm", None)
    monkeypatch.setattr(plugin, "_experts_class", plugin._experts_class.__wrapped__)
    return pkgutil.resolve_name(
        project["entry-points"]["vllm.general_plugins"]["moefp8"]
    ).__wrapped__


def claim_platform(monkeypatch, **members):
    platform = type("Platform", (), members)
    interface = types.SimpleNamespace(Platform=platform)
    monkeypatch.setitem(sys.modules, "vllm.platforms.interface", interface)
    return platform


def test_a_vllm_with_no_hook_is_left_alone(register, monkeypatch):
    register()
    platform = claim_platform(monkeypatch)
    register()
    assert not hasattr(platform, "get_moe_backends")


def test_a_vllm_whose_classes_have_moved_keeps_its_other_back_ends(register, monkeypatch):
    warnings = []
    monkeypatch.setattr(plugin.logger, "warning", lambda text, *args: warnings.append(text % args))
    platform = claim_platform(monkeypatch, get_moe_backends=classmethod(lambda cls: {"other": cls}))
    register()
    assert not warnings
    assert platform.get_moe_backends() == {"other": platform}
    assert "does not fit this vLLM" in warnings[0]
