"""The graphs that a model keeps between calls. They are freed with it."""

import contextlib
import logging
import threading
import warnings
from typing import Any

import torch
from torch import Tensor, nn
from transformers import PreTrainedConfig

from moefp8.hf.experts.shell import PLAIN
from moefp8.hf.generation import replica, rewrites, turns
from moefp8.hf.generation.obstacles import Obstacle, tensors_of
from moefp8.hf.generation.prompts import trial
from moefp8.hf.generation.rewrites import fusing
from moefp8.hf.generation.step import Request, Step, StepKey
from moefp8.hf.routers import replace_routers

ATTRIBUTE = "_moefp8_decoder"  # of the model
IDLE_STEPS = 8
IDLE_SHARE = 1 / 16  # of the GPU's memory, for their caches
# Multimodal models set the last at each prompt, and a step gets its positions without it.
_NO_SETTINGS = frozenset((*vars(nn.Module()), "rope_deltas"))

_log = logging.getLogger("moefp8")


def on_gpu(model: nn.Module) -> bool:
    return any(parameter.is_cuda for parameter in model.parameters())


def of(model: nn.Module) -> "Decoder":
    if ATTRIBUTE not in vars(model):
        with turns.alone(), contextlib.suppress(ValueError):  # it has no FP8 experts
            replace_routers(model, strict=False)
        vars(model).setdefault(ATTRIBUTE, Decoder())  # another thread may have come first
    return vars(model)[ATTRIBUTE]


class Decoder:
    """It never holds the model that holds it, so both go when the last reference does."""

    def __init__(self) -> None:
        self.lock = threading.RLock()
        self.idle: dict[StepKey, Step] = {}  # the least recently used first
        self.warned: set[str] = set()
        self._fingerprint: list[Any] = []
        self._replicas: dict[str, Any] = {}
        self._failures: dict[tuple[Any, str], str] = {}
        self._for_parts: dict[str, Any] = {}
        self._announced: set[Any] = set()

    def warn(self, message: str) -> None:
        if message not in self.warned:
            self.warned.add(message)
            warnings.warn(f"moefp8: {message}", RuntimeWarning, stacklevel=2)

    def forget(self) -> None:
        for stale in (
            self.idle,
            self._replicas,
            self._for_parts,
            self._failures,
            self._fingerprint,
        ):
            stale.clear()

    def refresh(self, model: nn.Module) -> None:
        """Forget the graphs if the model has changed in a way that they would not follow."""
        if _fingerprint(model) != self._fingerprint:
            with turns.alone():
                self.forget()
                plain = rewrites.rewritten(model)
                del vars(plain)[ATTRIBUTE]
                fused = replica.compiled(fusing.fused(model, plain), model)
                self._replicas.update(few=fused, many=replica.compiled(plain, model), plain=plain)
                self._fingerprint = _fingerprint(model)

    def model_for_parts(self, model: nn.Module, cache_name: str) -> Any:
        """The model as it takes a prompt in parts, or None if it cannot."""
        if cache_name not in self._for_parts:
            copy = self._for_parts[cache_name] = trial.model_for_parts(model, cache_name)
            if copy is not None:
                del vars(copy)[ATTRIBUTE]
        return self._for_parts[cache_name]

    def borrow(self, request: Request) -> Step:
        """A step that has taken over the request's cache."""
        try:
            step = self.idle.pop(request.key, None) or self._build(request)
            step.take(request)
        except torch.OutOfMemoryError:
            self.idle.clear()
            raise Obstacle("the GPU has no room for a second copy of the cache") from None
        return step

    def put_back(self, step: Step) -> None:
        if step.replica not in self._replicas.values():
            return  # the model changed meanwhile
        self.idle[step.key] = step
        room = IDLE_SHARE * _memory(step.device)
        if step.cache.nbytes > room:
            del self.idle[step.key]
        while len(self.idle) > IDLE_STEPS or sum(s.cache.nbytes for s in self.idle.values()) > room:
            del self.idle[next(iter(self.idle))]

    @turns.alone()
    def _build(self, request: Request) -> Step:
        best = "few" if fusing.takes(request.key.batch) else "many"
        kind = request.key.form, request.key.batch == 1, best
        if kind not in self._announced:
            self._announced.add(kind)
            rows = "one sequence" if kind[1] else "small batches" if best == "few" else "batches"
            _log.warning(f"moefp8: compiling the decoder for {rows}. Later runs reuse the result.")
        for name in dict.fromkeys((best, "many", "plain")):
            if (kind, name) in self._failures:
                continue
            try:
                step = Step(self._replicas[name], request, compiled=name != "plain")
                step.capture()
            except torch.OutOfMemoryError:
                raise
            except Exception as error:  # the model's code or the compiler, which raise anything
                _log.debug("A decoding step could not be built", exc_info=True)
                self._failures[kind, name] = _summary(error)
                continue
            if name != best:
                lost, what = ("many", "uncompiled") if name == "plain" else ("few", "unfused")
                reason = self._failures[kind, lost]
                self.warn(f"the graphs hold {what} layers, which is slower, because {reason}")
            return step
        raise Obstacle(self._failures[kind, "plain"])


def _memory(device: torch.device) -> float:
    if device.type != "cuda":
        return float("inf")
    return torch.cuda.get_device_properties(device).total_memory


def _summary(error: Exception) -> str:
    if isinstance(error, Obstacle):
        return str(error)
    line = str(error).strip().partition("\n")[0]
    return f"a trial step failed with {type(error).__name__}: {line}"


def _fingerprint(model: nn.Module) -> list[Any]:
    """Where the weights are, and every setting. A graph follows neither."""
    configs: dict[int, Any] = {}

    def mark(value: Any) -> Any:
        if isinstance(value, PLAIN):
            return value
        if isinstance(value, Tensor):
            return value.data_ptr(), value.dtype, value.shape
        if isinstance(value, list | tuple):
            return [mark(item) for item in value]
        if isinstance(value, dict):
            return {key: mark(item) for key, item in value.items()}
        if isinstance(value, PreTrainedConfig):
            if id(value) not in configs:
                configs[id(value)] = None
                configs[id(value)] = mark(vars(value))
            return configs[id(value)]
        return id(getattr(value, "__func__", value))

    return [
        (
            type(module),
            [mark(tensor) for tensor in tensors_of(module)],
            {key: mark(vars(module)[key]) for key in vars(module).keys() - _NO_SETTINGS},
        )
        for module in model.modules()
    ]
