"""Overriding a model's methods changes that model, and nothing else in the process."""

import copy
import inspect
import pickle
import subprocess
import sys
import textwrap

import pytest
import torch
from tiny_models import assert_same_model, saved_model, tiny_model
from transformers import MixtralForCausalLM

import moefp8
from moefp8.hf import methods, saving
from moefp8.hf.generation import entry


def run(script, *arguments):
    command = [sys.executable, "-c", textwrap.dedent(script), *map(str, arguments)]
    result = subprocess.run(command, capture_output=True, text=True)
    assert result.returncode == 0, result.stderr


def small():
    return tiny_model("mixtral", num_hidden_layers=1)


@pytest.mark.slow
def test_importing_and_using_moefp8_leaves_torchs_hooks_and_all_classes_as_they_were(tmp_path):
    script = """
        import copy, pickle, sys
        import torch, transformers

        folder, tokens = sys.argv[1], torch.tensor([[5, 6, 7]])
        load = transformers.AutoModelForCausalLM.from_pretrained
        other = load(folder)
        expected = other.generate(tokens, max_new_tokens=3)
        other.save_pretrained(f"{folder}/plain")

        def descendants(kind):
            return {kind}.union(*map(descendants, kind.__subclasses__()))

        watched = {base for kind in descendants(torch.nn.Module) for base in kind.__mro__}
        watched |= descendants(transformers.PreTrainedConfig) | descendants(transformers.Cache)

        def state():
            found = {(kind, k): v for kind in watched for k, v in vars(kind).items()}
            for name, hooks in vars(torch.nn.modules.module).items():
                if name.startswith("_global_") and isinstance(hooks, dict):
                    found |= {(name, key): hook for key, hook in hooks.items()}
            return found

        before = state()
        import moefp8, moefp8.hf
        from moefp8.hf.generation import decoder, replica

        decoder.on_gpu = lambda model: True
        replica.compiled_forward = lambda one_token: replica.forward
        for model in (moefp8.from_pretrained(folder), moefp8.replace_experts(load(folder))):
            model = pickle.loads(pickle.dumps(copy.deepcopy(moefp8.optimize(model))))
            model.generate(tokens, max_new_tokens=3)
            assert decoder.of(model).idle
            model.save_pretrained(f"{folder}/fp8")
        after = state()
        changed = [key for key in before | after if before.get(key) is not after.get(key)]
        changed = [key for key in changed if key[1] != "__slotnames__"]  # Python's, for pickling
        assert not changed, changed
        assert type(other) is transformers.MixtralForCausalLM
        assert torch.equal(other.generate(tokens, max_new_tokens=3), expected)
    """
    run(script, saved_model(tmp_path, "mixtral", num_hidden_layers=1))


def loud(model, *args):
    return methods.beneath(model, "extra_repr", loud)(model, *args).upper()


def named(model, *args):
    return "name"


def test_overrides_stack_and_follow_copies_but_not_new_instances():
    model = torch.nn.Linear(1, 2)
    plain = model.extra_repr()
    for function in (named, loud, named):
        methods.override(model, "extra_repr", function)
    for each in (model, copy.copy(model), copy.deepcopy(model), pickle.loads(pickle.dumps(model))):
        assert type(each) is type(model) and each.extra_repr() == "NAME"
    assert type(model).extra_repr(model) == type(model)(1, 2).extra_repr() == plain
    methods.restore(model, "extra_repr")
    assert model.extra_repr() == plain


def test_a_class_that_another_library_puts_on_top_keeps_the_overrides():
    model = moefp8.optimize(small())

    class Wrapped(type(model)):
        def generate(self, *args, **kwargs):
            return -super().generate(*args, **kwargs)

    model.__class__ = Wrapped
    model = moefp8.replace_experts(copy.deepcopy(model))
    assert isinstance(model, Wrapped) and model.save_pretrained.__func__ is saving.save_pretrained
    assert model.generate(torch.tensor([[5]]), max_new_tokens=1)[0, 0] == -5


def test_the_model_passes_for_one_of_its_class():
    model, plain = moefp8.optimize(moefp8.replace_experts(small())), small()
    assert type(model).__bases__ == (MixtralForCausalLM,) and str(type(model)) == str(type(plain))
    assert inspect.signature(model.generate) == inspect.signature(plain.generate)
    assert inspect.getsource(type(model)) == inspect.getsource(MixtralForCausalLM)


class Pickled:
    def __init__(self, *reduced):
        self.reduced = reduced

    def __reduce__(self):
        return self.reduced


def as_version_0_2_wrote_it(model, optimized):
    record = Pickled(
        methods._Override, (MixtralForCausalLM, "save_pretrained", saving.save_pretrained)
    )
    state = model.__getstate__() | {"_moefp8_save_pretrained": record}
    return Pickled(entry._blank if optimized else object.__new__, (MixtralForCausalLM,), state)


@pytest.mark.slow
def test_pickles_of_now_and_of_version_0_2_save_in_another_process(tmp_path):
    script = """
        import copy, pickle, sys

        for path in sys.argv[1:]:
            with open(f"{path}.pickle", "rb") as file:
                model = pickle.loads(pickle.dumps(copy.deepcopy(pickle.load(file))))
            model.save_pretrained(path)
            assert ("moefp8" in model.generate.__module__) == path.endswith("optimized")
    """
    model = moefp8.replace_experts(small())
    pickles = {
        tmp_path / "optimized": moefp8.optimize(copy.deepcopy(model)),
        tmp_path / "old": as_version_0_2_wrote_it(model, False),
        tmp_path / "old-optimized": as_version_0_2_wrote_it(model, True),
    }
    for path, pickled in pickles.items():
        path.with_suffix(".pickle").write_bytes(pickle.dumps(pickled))
    run(script, *pickles)
    for path in pickles:
        assert_same_model(moefp8.from_pretrained(path), model)
