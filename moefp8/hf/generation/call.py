"""One call of `generate`. transformers runs the loop and the prompt, and graphs run the steps.

Its loop waits for each token before it asks for the next step, and the GPU would idle while Python
runs. But it shows the token to its stopping criteria first, so one of them starts the step early.
"""

import contextlib
import functools
import inspect
from collections.abc import Iterator
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor
from transformers import Cache, GenerationMixin, StoppingCriteria, StoppingCriteriaList
from transformers.modeling_outputs import CausalLMOutputWithPast

from moefp8.hf.generation import decoder, obstacles
from moefp8.hf.generation.obstacles import Obstacle
from moefp8.hf.generation.replica import shallow_copy
from moefp8.hf.generation.step import Request, Step

_POSITIONAL = list(inspect.signature(GenerationMixin.generate).parameters)[1:]
_SLOW = "generate runs without CUDA graphs, and so more slowly, because "


def generate(model: Any, plain: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
    """`plain.generate(model, *args, **kwargs)`, with graphs if they can hold it."""
    graphs = decoder.of(model)
    try:
        obstacles.check_class(plain)
        options = dict(**dict(zip(_POSITIONAL, args, strict=False)), **kwargs)
        settings = obstacles.settings_of(model, options)
        obstacles.check_call(model, settings, options)
        obstacles.check_model(model)
    except Obstacle as obstacle:
        graphs.warn(f"{_SLOW}{obstacle}")
    else:
        given = any(isinstance(option, Cache) for option in options.values())
        call = _Call(model, graphs, keeps_cache=given or bool(settings.return_dict_in_generate))
        criteria = StoppingCriteriaList([call, *(options.get("stopping_criteria") or ())])
        with graphs.lock, contextlib.closing(call), _stand_in(call, plain) as stand_in:
            return plain.generate(stand_in, **options | {"stopping_criteria": criteria})
    return plain.generate(model, *args, **kwargs)


class _Call(StoppingCriteria):
    def __init__(self, model: Any, graphs: decoder.Decoder, keeps_cache: bool) -> None:
        self.model, self.graphs, self.keeps_cache = model, graphs, keeps_cache
        self.step: Step | None = None
        self.request: Request  # with which the step took over
        self.taken = 0  # steps since then, of those that generate has asked for
        self.due = False  # the next pass is a step, and not a part of the prompt
        self.early = False  # and it has been launched
        self.refused = self.checked = False

    def __call__(self, input_ids: Tensor, scores: Any, **kwargs: Any) -> Any:
        self.due = not self.refused
        step = self.step
        # One step too many writes a slot that nothing reads, but it spoils a recurrent state.
        if step and self._has_room(step) and not (self.keeps_cache and step.cache.states):
            step.launch(input_ids[:, -1:])
            self.early = True
        return False

    def forward(self, *args: Any, **kwargs: Any) -> Any:
        if self.due:
            self.due = False
            try:
                return CausalLMOutputWithPast(logits=self._logits(kwargs))  # type: ignore[arg-type]
            except Obstacle as obstacle:
                self.refused = True
                self.graphs.warn(f"{_SLOW}{obstacle}")
        return self.model.forward(*args, **kwargs)

    def close(self) -> None:
        self._release(self.keeps_cache)

    def _logits(self, arguments: dict[str, Any]) -> Tensor:
        if self.step:
            same = arguments.get(self.request.cache_name) is self.request.cache
            if not (same and self._has_room(self.step)):
                self._release(give_back=True)
        if self.step is None:
            with _ordinary_tensors():
                self.request = Request.of(arguments)
                if not self.checked:
                    self.graphs.refresh(self.model)
                self.step, self.taken, self.checked = self.graphs.borrow(self.request), 0, True
        if not self.early:
            self.step.launch(arguments["input_ids"])
        self.taken, self.early = self.taken + 1, False
        return self.step.result()

    def _has_room(self, step: Step) -> bool:
        return self.request.real.shape[1] + self.taken < step.shape.capacity

    def _release(self, give_back: bool) -> None:
        step, self.step, self.early = self.step, None, False
        if step:
            step.result()  # whatever follows must come after a step that is still running
            if give_back:
                real = F.pad(self.request.real, (0, self.taken), value=True)
                step.cache.give_back(self.request.cache, real)
            self.graphs.put_back(step)


@contextlib.contextmanager
def _stand_in(call: _Call, plain: type) -> Iterator[Any]:
    """The model with the call's forward. Other threads, and criteria, see the model as it is."""
    stand_in = shallow_copy(call.model, plain)
    stand_in.forward = functools.wraps(call.model.forward)(functools.partial(call.forward))
    stand_in._compiled_call_impl = None  # that of `model.compile()` would call the model itself
    before = dict(vars(stand_in))
    try:
        yield stand_in
    finally:  # a multimodal model notes where its images left the positions, for the next call
        noted = {name: v for name, v in vars(stand_in).items() if v is not before.get(name)}
        vars(call.model).update(noted)


@contextlib.contextmanager
def _ordinary_tensors() -> Iterator[None]:
    """Tensors made in inference mode could not be written by a later call outside it."""
    with torch.inference_mode(False), torch.no_grad():
        yield
