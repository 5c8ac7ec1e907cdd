"""The kernel cache. Without a GPU, loading stops short of opening the library."""

import errno
import importlib.metadata
import json
import os
import re
import shutil
import subprocess
import sys
import tempfile
import tomllib
from pathlib import Path

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from packaging.requirements import Requirement
from packaging.version import Version

from moefp8 import kernels
from moefp8.kernels.config.spec import ACTIVATIONS, CombineSpec, CountSpec, GemmSpec
from moefp8.kernels.config.staging import STAGINGS
from moefp8.kernels.runtime import cache, toolchain
from moefp8.kernels.runtime.card import Card
from moefp8.kernels.runtime.toolchain import Compiler
from moefp8.kernels.tuning import catalogue, heuristics, layer_choice, strip_choice
from moefp8.kernels.tuning.form import Form
from moefp8.kernels.tuning.heuristics import Shape

pytest.importorskip("cutlass", reason="the CuTe DSL is not installed")
SPEC = CountSpec()
load = cache.load.__wrapped__
IMPORTS = (
    "from moefp8.kernels.runtime import cache; from moefp8.kernels.config.spec import CountSpec; "
)


@pytest.fixture(autouse=True)
def folder(tmp_path, monkeypatch):
    monkeypatch.setenv("MOEFP8_CACHE_DIR", str(tmp_path / "cache"))
    monkeypatch.delenv("MOEFP8_NO_COMPILE", raising=False)
    monkeypatch.setattr(cache, "_open", Path.read_bytes)
    return tmp_path / "cache"


def entries(folder):
    return [path for path in folder.rglob("*") if path.is_file()]


def test_first_use_fills_a_private_cache(folder):
    assert load(SPEC).startswith(b"\x7fELF")
    (entry,) = entries(folder)
    assert not any(path.stat().st_mode & 0o077 for path in (entry, entry.parent, folder))


@pytest.mark.parametrize("spec", [SPEC, GemmSpec(8, 128)], ids=["plain", "with tensor maps"])
def test_an_entry_needs_nothing_of_the_compiler(spec):
    kernels.precompile([spec])
    listed = subprocess.check_output(["nm", "-D", "-u", cache.entry_path(spec)], text=True)
    needed = [line.split()[1] for line in listed.splitlines() if line.split()[0] == "U"]
    assert needed and not [
        name for name in needed if "@GLIBC" not in name and not name.startswith(("cuda", "TVMFFI"))
    ]


def test_a_hit_does_not_import_the_compiler():
    kernels.precompile([SPEC])
    script = (
        "import sys; cache._open = str; cache.load(CountSpec()); print('cutlass' in sys.modules)"
    )
    assert subprocess.check_output([sys.executable, "-c", IMPORTS + script], text=True) == "False\n"


def test_a_miss_is_an_error_on_request(monkeypatch):
    monkeypatch.setenv("MOEFP8_NO_COMPILE", "1")
    with pytest.raises(RuntimeError, match=r"MOEFP8_NO_COMPILE.*CountSpec.*moefp8 precompile"):
        load(SPEC)


@pytest.mark.parametrize(
    ("spoil", "reason"),
    [
        (lambda path: os.truncate(path, 1000), "damaged"),
        (lambda path: os.truncate(path, 0), "damaged"),
        (lambda path: path.write_bytes(path.read_bytes().replace(b"ELF", b"ELG", 1)), "damaged"),
        (lambda path: path.chmod(0o666), "another user"),
    ],
)
def test_a_bad_entry_is_never_loaded_and_is_repaired(spoil, reason, monkeypatch):
    kernels.precompile([SPEC])
    spoil(cache.entry_path(SPEC))
    monkeypatch.setenv("MOEFP8_NO_COMPILE", "1")
    with pytest.raises(RuntimeError, match=reason):
        load(SPEC)
    monkeypatch.setenv("MOEFP8_NO_COMPILE", "0")
    load(SPEC)
    monkeypatch.setenv("MOEFP8_NO_COMPILE", "1")
    assert load(SPEC).startswith(b"\x7fELF")


def test_a_read_only_cache_serves_hits_and_warns_of_misses(folder, monkeypatch):
    def refuse(**options):
        raise OSError(errno.EROFS, "Read-only file system")

    kernels.precompile([SPEC])
    monkeypatch.setattr(tempfile, "mkstemp", refuse)  # permissions would not stop root
    assert load(SPEC)
    with pytest.warns(UserWarning, match="Read-only file system"):
        assert load(CombineSpec("float16")).startswith(b"\x7fELF")
    assert len(entries(folder)) == 1


@pytest.mark.slow
def test_eight_processes_fill_one_cache(folder, monkeypatch):
    command = [sys.executable, "-c", IMPORTS + "cache.precompile([CountSpec()])"]
    assert [job.wait() for job in [subprocess.Popen(command) for _ in range(8)]] == [0] * 8
    assert entries(folder) == [cache.entry_path(SPEC)]
    monkeypatch.setenv("MOEFP8_NO_COMPILE", "1")
    assert load(SPEC)


def test_the_key_covers_the_spec_the_architecture_and_the_compiler(monkeypatch):
    paths = [cache.entry_path(SPEC), cache.entry_path(SPEC, "sm_100a")]
    paths += [cache.entry_path(CombineSpec(dtype)) for dtype in ("float16", "float32")]
    monkeypatch.setattr(torch.version, "cuda", "99.0")
    paths.append(cache.entry_path(SPEC))
    for compiler in (Compiler(Version("4.0"), 12), Compiler(Version("4.0"), 13)):
        monkeypatch.setattr(toolchain, "compiler", lambda compiler=compiler: compiler)
        paths.append(cache.entry_path(SPEC))
    assert len(set(paths)) == len(paths)


def test_editing_any_file_that_a_kernel_is_built_from_changes_the_key(tmp_path):
    """In a copy of the package, and for every file that the builder imports, however deep."""
    package = Path(kernels.__file__).parents[1]
    shutil.copytree(package, tmp_path / "moefp8", ignore=shutil.ignore_patterns("__pycache__"))
    script = """
import json, pathlib, grimp

def key_changes(module):
    path, before = pathlib.Path(module.replace(".", "/")), cache.entry_path(CountSpec())
    file = path / "__init__.py" if path.is_dir() else path.with_suffix(".py")
    file.write_text(file.read_text() + "EDITED = True\\n")
    cache._source_digest.cache_clear()
    return cache.entry_path(CountSpec()) != before

graph = grimp.build_graph("moefp8", cache_dir=None)
builder = "moefp8.kernels.device.build"
modules = {builder, "moefp8.layers.experts", *graph.find_upstream_modules(builder)}
print(json.dumps({module: key_changes(module) for module in modules}))
"""
    command = [sys.executable, "-c", IMPORTS + script]
    changes = json.loads(subprocess.check_output(command, cwd=tmp_path))
    assert not changes.pop("moefp8.layers.experts")
    assert "moefp8.kernels.device.isa.ptx" in changes and all(changes.values()), changes


def test_the_key_names_the_toolkit_that_compiled_and_not_torchs(tmp_path, monkeypatch):
    from moefp8.kernels.device.build import build

    build(SPEC, "sm_90a", tmp_path / "kernel.o", "launch", keep_assembly=True)
    (assembly,) = tmp_path.glob("*.ptx")
    (toolkit,) = re.findall(r"Cuda compilation tools, release (\d+)", assembly.read_text())
    monkeypatch.setattr(torch.version, "cuda", "99.0")
    dsl = importlib.metadata.version("nvidia-cutlass-dsl")
    assert f"-cudart99-dsl{dsl}-cuda{toolkit}-" in cache.entry_path(SPEC).parent.name


@pytest.mark.parametrize(
    ("built", "dsl", "driver", "expected"),
    [
        (["4.8.0/13"], None, 13, "4.8.0/13"),
        (["4.9.0/13"], None, 13, "4.9.0/13"),
        (["4.9.0/13"], "4.2.0", 13, "4.9.0/13"),
        (["4.8.0/13", "4.10.0/13", "4.9.0/13"], None, 13, "4.10.0/13"),
        (["4.8.0/13", "4.9.0/13"], "4.8.0", 13, "4.8.0/13"),
        (["4.9.0/12", "4.9.0/13"], "4.9.0", 12, "4.9.0/12"),
        (["4.9.0/12"], "4.9.0", 13, "4.9.0/12"),
        (["4.9.0/13"], None, 12, "built with CUDA 13, and the driver runs only CUDA 12"),
        (["4.9.0/13"], "4.8.0", 13, "built by nvidia-cutlass-dsl 4.9.0, and 4.8.0 is installed"),
    ],
)
def test_which_compilers_entry_a_machine_loads(built, dsl, driver, expected, tmp_path, monkeypatch):
    for name in built:
        version, toolkit = name.split("/")
        compiler = Compiler(Version(version), int(toolkit))
        monkeypatch.setattr(toolchain, "compiler", lambda compiler=compiler: compiler)
        (tmp_path / "library").write_text(name)
        cache._publish(tmp_path / "library", cache.entry_path(SPEC))
    monkeypatch.setattr(toolchain, "compiler", None)  # which a hit must not need
    monkeypatch.setattr(toolchain, "installed_dsl", lambda: dsl and Version(dsl))
    monkeypatch.setattr(toolchain, "driver", lambda: driver)
    monkeypatch.setenv("MOEFP8_NO_COMPILE", "1")
    if expected in built:
        assert load(SPEC).startswith(expected.encode())
    else:
        with pytest.raises(RuntimeError, match=expected):
            load(SPEC)


@pytest.mark.parametrize(("dsl", "state"), [(None, "not installed"), (Version("4.7.1"), "4.7.1")])
def test_a_miss_names_the_compiler_that_it_needs(dsl, state, monkeypatch):
    monkeypatch.setattr(toolchain, "installed_dsl", lambda: dsl)
    with pytest.raises(RuntimeError, match=f"needs nvidia-cutlass-dsl.*4.8, which is {state}"):
        load(SPEC)


def test_the_dependencies_admit_what_vllm_and_sglang_pin():
    project = tomllib.loads((Path(__file__).parents[3] / "pyproject.toml").read_text())["project"]
    ranges = {needed.name: needed.specifier for needed in map(Requirement, project["dependencies"])}
    assert ranges["nvidia-cutlass-dsl"] == toolchain.DSL_VERSIONS
    assert "4.8.0" in ranges["nvidia-cutlass-dsl"] and "0.1.11" in ranges["apache-tvm-ffi"]


def test_precompile_names_an_unknown_architecture():
    with pytest.raises(ValueError, match=r"arch must be one of sm_80, .*sm_90a, .*got 'sm_75'"):
        kernels.precompile([SPEC], "sm_75")


def test_precompile_refuses_a_loop_that_the_architecture_lacks():
    with pytest.raises(ValueError, match=r"sm_89 cannot run GemmSpec.*loop='portable'"):
        kernels.precompile(kernels.all_specs(), "sm_89")


@settings(max_examples=600)
@given(
    tokens=st.integers(0, 17).flatmap(lambda bits: st.integers(1, 2**bits)),
    top_k=st.integers(1, 10),
    experts=st.integers(1, 512),
    hidden=st.integers(1, 8192),
    inter=st.integers(1, 16384) | st.integers(1, 64).map(lambda blocks: 128 * blocks),
    card=st.builds(
        Card,
        st.sampled_from([24, 78, 114, 132, 170]),
        st.floats(2e5, 8e6),
        st.integers(2**22, 2**27),
    ),
    loop=st.sampled_from(["hopper", "portable", "blackwell"]),
    form=st.builds(
        Form,
        st.sampled_from(ACTIVATIONS),
        st.just("nothing"),
        st.sampled_from([*STAGINGS]),
        st.sampled_from(["fp8", "bf16"]),
    ),
)
def test_no_token_count_needs_a_kernel_that_precompile_left_out(
    tokens, top_k, experts, hidden, inter, card, loop, form
):
    form = form if loop == "hopper" else Form(form.epilogue)
    listed = catalogue.form_specs(form, inter, torch.bfloat16, loop)
    for choice in layer_choice.choose(tokens, top_k, experts, hidden, inter, card, loop, form):
        assert choice.spec in listed and choice.blocks % choice.spec.cluster == 0
    if strip_choice.choose(tokens, top_k, experts, hidden, inter, card.sms, loop, form):
        assert {*strip_choice.specs(form, "bfloat16")} <= {*listed}
    shape = Shape(experts, tokens, tokens, inter, hidden)
    for choose in (heuristics.choose, heuristics.choose_labelled):
        assert choose(shape, "float16", card, loop=loop).spec in kernels.linear_specs(
            torch.float16, loop
        )
    assert heuristics.choose_labelled(shape, "float16", card, loop).spec.takes_labels
