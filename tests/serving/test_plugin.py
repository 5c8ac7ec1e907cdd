"""The entry point beside a vLLM that it does not know. Only these tests need no real one."""

import logging
import pkgutil
import sys
import tomllib
import types
from pathlib import Path
from unittest import mock

import pytest

import moefp8.serving
from moefp8.serving import plugin


@pytest.fixture
def register(monkeypatch):
    """The function that pyproject.toml names, in a process with no part of vLLM."""
    project = tomllib.loads((Path(__file__).parents[2] / "pyproject.toml").read_text())["project"]
    for name in [name for name in sys.modules if name.startswith(("vllm.", "moefp8.serving."))]:
        if name != plugin.__name__:
            monkeypatch.delitem(sys.modules, name)
            monkeypatch.delattr(moefp8.serving, name.rpartition(".")[2], raising=False)
    monkeypatch.setitem(sys.modules, "vllm", types.SimpleNamespace(__version__="0.99.0"))
    monkeypatch.setattr(plugin, "load", plugin.load.__wrapped__)
    return pkgutil.resolve_name(
        project["entry-points"]["vllm.general_plugins"]["moefp8"]
    ).__wrapped__


def claim_vllm(monkeypatch, **members):
    """Its platform's and its workers' classes."""

    class WorkerBase:
        def __init__(self, backend, draft_backend=None):
            kernels, draft = (mock.Mock(moe_backend=name) for name in (backend, draft_backend))
            self.vllm_config = mock.Mock(kernel_config=kernels, speculative_config=draft)

    module = types.SimpleNamespace(Platform=type("Platform", (), members), WorkerBase=WorkerBase)
    for name in ("vllm.platforms.interface", "vllm.v1.worker.worker_base"):
        monkeypatch.setitem(sys.modules, name, module)
    return module.Platform, WorkerBase


def test_a_vllm_with_no_hook_is_left_alone(register, monkeypatch):
    register()
    platform, worker = claim_vllm(monkeypatch)
    start = worker.__init__
    register()
    assert not hasattr(platform, "get_moe_backends") and worker.__init__ is start


def test_a_vllm_that_no_longer_fits_troubles_only_those_who_name_us(register, monkeypatch):
    monkeypatch.setattr(plugin, "logger", mock.Mock(logging.Logger))
    others = classmethod(lambda cls: {"other": cls})
    platform, worker = claim_vllm(monkeypatch, get_moe_backends=others)
    register()
    backends = platform.get_moe_backends()
    assert [*backends.items()] == [("other", platform)] and backends.get("other") is platform
    assert "other" in backends and "third" not in backends and worker("auto")
    assert not plugin.logger.mock_calls and "moefp8.serving.compat" not in sys.modules
    for naming in (
        lambda: "moefp8" in backends,
        lambda: worker("moefp8"),
        lambda: worker("auto", draft_backend="moefp8"),
    ):
        with pytest.raises(
            ValueError, match=r"for vLLM 0\.35 and 0\.36, and does not fit vLLM 0\.99"
        ):
            naming()
