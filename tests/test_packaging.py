"""Installed outside the checkout, from a wheel and from a git URL, the command works."""

import os
import re
import shutil
import site
import subprocess
import sys
import sysconfig
import venv
from pathlib import Path

import pytest
from tiny_models import saved_model
from tiny_tokenizer import save_tokenizer

import moefp8

pytestmark = pytest.mark.slow
ROOT = Path(__file__).parents[1]


def run(*command, cwd):
    hidden = ("PYTHONPATH", "GIT_")  # either could lead back to the checkout
    env = {name: value for name, value in os.environ.items() if not name.startswith(hidden)}
    done = subprocess.run(command, cwd=cwd, env=env, capture_output=True, text=True, timeout=900)
    assert done.returncode == 0, f"{command}\n{done.stdout}\n{done.stderr}"
    return done.stdout


@pytest.fixture(scope="module")
def repository(tmp_path_factory):
    """A new repository with the files that git sees here, so that uncommitted work counts."""
    if not (ROOT / ".git").exists():
        pytest.skip("needs a git checkout")
    copy = tmp_path_factory.mktemp("repository")
    listed = run("git", "ls-files", "-z", "--cached", "--others", "--exclude-standard", cwd=ROOT)
    for name in listed.split("\0"):
        if (ROOT / name).is_file():
            (copy / name).parent.mkdir(parents=True, exist_ok=True)
            shutil.copy(ROOT / name, copy / name)
    git = "git", "-c", "user.name=test", "-c", "user.email=", "-c", "commit.gpgsign=false"
    for step in (["init"], ["add", "."], ["commit", "--message=Snapshot"]):
        run(*git, *step, cwd=copy)
    return copy


def new_environment(folder):
    """Return its python and its site-packages. It borrows the dependencies, but not moefp8."""
    venv.create(folder, symlinks=True)
    packages = Path(sysconfig.get_path("purelib", "venv", {"base": folder}))
    # A folder named in a .pth file is searched, but its own .pth files, such as the one of an
    # editable install, are not read.
    (packages / "borrowed.pth").write_text("\n".join(site.getsitepackages()))
    return folder / "bin" / "python", packages


@pytest.mark.parametrize("source", ["wheel", "git"])
def test_generate_works_once_installed(repository, tmp_path, source):
    requirement = f"git+{repository.as_uri()}"
    if source == "wheel":  # built from the sdist, which must therefore be complete too
        run(sys.executable, "-m", "build", "--no-isolation", "-o", tmp_path, cwd=repository)
        (requirement,) = tmp_path.glob("*.whl")
    python, packages = new_environment(tmp_path / "environment")
    offline = "--no-index", "--no-deps", "--no-build-isolation", "--ignore-installed"
    run(python, "-m", "pip", "install", *offline, requirement, cwd=tmp_path)

    # The kernels are compiled from their source on the user's machine, so all of it must arrive.
    for file in (repository / "moefp8").rglob("*.py"):
        assert (packages / file.relative_to(repository)).is_file()
    assert (packages / "moefp8" / "py.typed").is_file()
    assert (packages / f"moefp8-{moefp8.__version__}.dist-info").is_dir()
    version = run(python.with_name("moefp8"), "--version", cwd=tmp_path)
    assert version == f"moefp8 {moefp8.__version__}\n"
    where = run(python, "-c", "import moefp8; print(moefp8.__file__)", cwd=tmp_path)
    assert Path(where.strip()).is_relative_to(packages)

    model = save_tokenizer(saved_model(tmp_path / "model", "mixtral", eos_token_id=None))
    command = python.with_name("moefp8"), "generate", model, "w5 w6", "--max-new-tokens=4"
    assert re.fullmatch(r"(w\d+\s+){4}", run(*command, cwd=tmp_path))
