"""`optimize`, which changes a model's class for a subclass with another `generate`.

A method stored on the model would keep it, and its memory, alive until the next garbage collection.
"""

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
    if not hasattr(inner, methods.PLAIN_CLASS):
        plain, own = inner.__class__, getattr(inner.generate, "__func__", None)
        inner.__class__ = _optimized(plain)
        # The subclass would hide the `generate` that keeps expert-parallel ranks in step.
        if own and own is not plain.generate and "generate" not in vars(inner):
            methods.override(inner, "generate", own)
    if decoder.on_gpu(inner):
        decoder.of(inner)
    return model


@functools.cache
def _optimized(plain: Any) -> type:
    @functools.wraps(plain.generate)
    def generate(self: Any, *args: Any, **kwargs: Any) -> Any:
        if not decoder.on_gpu(self):
            return plain.generate(self, *args, **kwargs)
        return answer.generate(self, plain, args, kwargs)

    def apply(self: Any, *args: Any, **kwargs: Any) -> Any:
        """`model.cpu()` must free all that the model has on the GPU."""
        result = plain._apply(self, *args, **kwargs)
        if decoder.ATTRIBUTE in vars(self) and not decoder.on_gpu(self):
            decoder.of(self).forget()
        return result

    def reduce(self: Any, protocol: int) -> tuple[Any, ...]:
        state = self.__getstate__()
        return _blank, (plain,), {key: state[key] for key in state if key != decoder.ATTRIBUTE}

    # transformers looks models up by these names, and writes them into checkpoints.
    names = {key: getattr(plain, key) for key in ("__module__", "__qualname__", "__doc__")}
    members = {"generate": generate, "_apply": apply, "__reduce_ex__": reduce}
    members |= {methods.PLAIN_CLASS: plain}
    return type(plain)(plain.__name__, (plain,), names | members)


def _blank(plain: type) -> object:
    """What a pickle or a copy of an optimized model is filled into. Pickles name this function."""
    return object.__new__(_optimized(plain))
