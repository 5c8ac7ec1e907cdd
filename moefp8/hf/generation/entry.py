"""`optimize`, which overrides a model's `generate`."""

import functools
from typing import Any, TypeVar

from torch import nn
from transformers import GenerationMixin

from moefp8.hf import methods
from moefp8.hf.generation import answer, decoder

Model = TypeVar("Model", bound=nn.Module)


def optimize(model: Model) -> Model:
    """Make `model.generate`, and so pipelines, decode from CUDA graphs. Returns the model.

    The first answer compiles each kind of decoder layer. A call that no graph can hold runs as it
    did before, with a warning that says why. On a CPU, nothing changes.
    """
    modules = model.modules() if isinstance(model, nn.Module) else ()
    # PEFT and torch.compile wrap the model that generates.
    inner: Any = next((m for m in modules if isinstance(m, GenerationMixin)), None)
    if inner is None:
        raise TypeError(
            f"model must be a transformers model that can generate, got {type(model).__name__}"
        )
    _install(inner)
    if decoder.on_gpu(inner):
        decoder.of(inner)
    return model


def _install(model: Any) -> None:
    if "generate" not in vars(model):  # one that the user has put there stays
        methods.override(model, "generate", _generate)
    methods.override(model, "_apply", _apply)
    methods.override(model, "__getstate__", _getstate)


# Pickles name the four functions below.


@functools.wraps(GenerationMixin.generate, assigned=["__doc__"])
def _generate(model: Any, /, *args: Any, **kwargs: Any) -> Any:
    plain = methods.beneath(model, "generate", _generate)
    if not decoder.on_gpu(model):
        return plain(model, *args, **kwargs)
    return answer.generate(model, plain, args, kwargs)


def _apply(model: Any, *args: Any, **kwargs: Any) -> Any:
    """`model.cpu()` must free all that the model has on the GPU."""
    result = methods.beneath(model, "_apply", _apply)(model, *args, **kwargs)
    if decoder.ATTRIBUTE in vars(model) and not decoder.on_gpu(model):
        decoder.of(model).forget()
    return result


def _getstate(model: Any) -> dict[str, Any]:
    state = methods.beneath(model, "__getstate__", _getstate)(model)
    return {key: value for key, value in state.items() if key != decoder.ATTRIBUTE}


def _blank(plain: type) -> object:
    """What an optimized model of version 0.2 is unpickled into."""
    model: object = object.__new__(plain)
    _install(model)
    return model
