import io
import sys

import pytest
import torch
from chats import with_template

import moefp8
from moefp8.cli import answering, main


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    torch.manual_seed(0)
    return with_template(tmp_path_factory.mktemp("model"))


@pytest.fixture
def run(folder, capsys, monkeypatch):
    """Runs `generate` or `chat`, and returns its status, its output and its errors."""
    monkeypatch.setattr(torch, "set_num_threads", lambda count: None)

    def run(command, *arguments, stdin=b"", model=folder):
        monkeypatch.setattr(sys, "stdin", io.TextIOWrapper(io.BytesIO(stdin)))
        options = ["--max-new-tokens", 4, "--device", "cpu", "--dtype", "float32"]
        capsys.readouterr()
        code = main([str(word) for word in (command, model, *options, *arguments)])
        return code, *capsys.readouterr()

    return run


@pytest.fixture
def read(monkeypatch):
    """The tokens of each pass that the model of a command makes over more than one."""
    passes = []

    def note(module, args):
        if args[0].shape[1] > 1:
            passes.append(" ".join(f"w{token}" for token in args[0][0].tolist()))

    def load(*args, **kwargs):
        model = moefp8.from_pretrained(*args, **kwargs)
        model.get_input_embeddings().register_forward_pre_hook(note)
        return model

    monkeypatch.setattr(answering, "from_pretrained", load)
    return passes


@pytest.fixture
def says(monkeypatch):
    """Gives the tokens that the model of a command will write, in each of its answers."""

    def says(tokens):
        def recite(args):
            left = iter(tokens)
            return {"prefix_allowed_tokens_fn": lambda batch, so_far: [next(left)]}

        monkeypatch.setattr(answering, "sampling", recite)

    return says
