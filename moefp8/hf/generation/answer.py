"""One call of `generate`. transformers runs the loop and the prompt, and graphs run the steps.

Its loop waits for each token before it asks for the next step, and the GPU would idle while Python
runs. But it shows the token to its stopping criteria first, so one of them starts the step early.
If the token has been rewritten by the time that the loop asks, the step is taken again.
"""

import contextlib
import dataclasses
import functools
import inspect
from collections.abc import Callable, Iterator
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor
from transformers import Cache, GenerationMixin, LogitsProcessorList, StoppingCriteriaList
from transformers.modeling_outputs import CausalLMOutputWithPast

from moefp8.core.autograd import ordinary_tensors
from moefp8.hf import methods
from moefp8.hf.generation import decoder, obstacles, turns
from moefp8.hf.generation.obstacles import Obstacle
from moefp8.hf.generation.prompts.passes import Prompt
from moefp8.hf.generation.replica import shallow_copy
from moefp8.hf.generation.step import Request, Step

_POSITIONAL = list(inspect.signature(GenerationMixin.generate).parameters)[1:]
_SLOW = "generate runs without CUDA graphs, and so more slowly, because "


def generate(
    model: Any, plain: methods.Function, args: tuple[Any, ...], kwargs: dict[str, Any]
) -> Any:
    """`plain(model, *args, **kwargs)`, with graphs if they can hold it."""
    graphs = decoder.of(model)
    try:
        obstacles.check_class(type(model))
        options = dict(**dict(zip(_POSITIONAL, args, strict=False)), **kwargs)
        settings = obstacles.settings_of(model, options)
        obstacles.check_call(model, settings, options)
        obstacles.check_model(model)
    except Obstacle as obstacle:
        graphs.warn(f"{_SLOW}{obstacle}")
    else:
        given = any(isinstance(option, Cache) for option in options.values())
        answer = _Answer(model, graphs, given or bool(settings.return_dict_in_generate))
        with graphs.lock, contextlib.closing(answer), _stand_in(answer) as stand_in:
            return plain(stand_in, **options | answer.callbacks(options))
    return plain(model, *args, **kwargs)


class _Answer:
    def __init__(self, model: Any, graphs: decoder.Decoder, keeps_cache: bool) -> None:
        self.model, self.graphs, self.keeps_cache = model, graphs, keeps_cache
        self.device = model.device
        self.step: Step | None = None
        self.request: Request  # with which the step took over
        self.taken = 0  # steps since then, of those that generate has asked for
        self.due = False  # the next pass is a step, and not a part of the prompt
        self.early: Tensor | None = None  # the tokens with which it has been launched
        self.refused = self.checked = False
        self.sampling = contextlib.ExitStack()

    def callbacks(self, options: dict[str, Any]) -> dict[str, Any]:
        """The user's logits processors and stopping criteria, with ours among them."""
        processors = [*(options.get("logits_processor") or ()), _Processor(self._before_sampling)]
        theirs = list(options.get("stopping_criteria") or ())
        criteria = [functools.partial(self._after_sampling, final=not theirs), *theirs]
        # A criterion may hand its tokens to a streamer, which runs after all of them.
        if theirs and options.get("streamer") is None:
            criteria.append(functools.partial(self._start_early, final=True))
        return {
            "logits_processor": LogitsProcessorList(processors),
            "stopping_criteria": StoppingCriteriaList(criteria),
        }

    def forward(self, *args: Any, **kwargs: Any) -> Any:
        if self.due:
            self.due = False
            try:
                return CausalLMOutputWithPast(logits=self._logits(kwargs))  # type: ignore[arg-type]
            except Obstacle as obstacle:
                self.refused = True
                self.graphs.warn(f"{_SLOW}{obstacle}")
        elif (
            not args and (prompt := Prompt.of(kwargs)) and prompt.part_for(self.model) < prompt.new
        ):
            self._refresh()
            with turns.on(self.device):
                if model := self.graphs.model_for_parts(self.model, prompt.cache_name):
                    return prompt.run(model, prompt.part_for(model))
        with turns.on(self.device):
            return self.model.forward(*args, **kwargs)

    def close(self) -> None:
        self.sampling.close()
        self._release(self.keeps_cache)

    def _before_sampling(self, input_ids: Tensor, scores: Tensor) -> Tensor:
        self.sampling.enter_context(turns.on(self.device))
        return scores

    def _after_sampling(self, input_ids: Tensor, scores: Any, final: bool, **unused: Any) -> bool:
        with self.sampling:
            self.due = not self.refused
            return self._start_early(input_ids, scores, final)

    def _start_early(self, input_ids: Tensor, scores: Any, final: bool, **unused: Any) -> bool:
        """`final` says that none of the user's code can still rewrite the tokens."""
        step = self.step
        if step is None or self.early is not None or not self._has_room(step):
            return False
        # A wrong step writes a slot that nothing has read, but it spoils a recurrent state.
        if step.cache.repeatable or (final and not self.keeps_cache):
            step.launch(input_ids[:, -1:])
            self.early = input_ids[:, -1:].clone()
        return False

    def _logits(self, arguments: dict[str, Any]) -> Tensor:
        if self.step:
            same = arguments.get(self.request.cache_name) is self.request.cache
            if not (same and self._has_room(self.step)):
                self._release(give_back=True)
        if self.step is None:
            with ordinary_tensors():
                self.request = Request.of(arguments)
                self._refresh()
                self.step, self.taken = self.graphs.borrow(self.request), 0
        tokens, early, self.early = arguments["input_ids"], self.early, None
        # The step has its own stream, so the host compares these while the GPU is busy with it.
        if early is None or not torch.equal(tokens, early):
            if early is not None:
                self.step.undo()
            self.step.launch(tokens)
        self.taken += 1
        return self.step.result()

    def _refresh(self) -> None:
        if not self.checked:
            with ordinary_tensors():
                self.graphs.refresh(self.model)
            self.checked = True

    def _has_room(self, step: Step) -> bool:
        return self.request.real.shape[1] + self.taken < step.key.capacity

    def _release(self, give_back: bool) -> None:
        step, self.step, self.early = self.step, None, None
        if step:
            step.result()  # whatever follows must come after a step that is still running
            if give_back:
                real = F.pad(self.request.real, (0, self.taken), value=True)
                step.cache.give_back(self.request.cache, real)
            step.follow_caller()  # the next answer may come on another stream
            with turns.on(self.device):  # torch 2.11 cannot destroy a graph as it begins another
                self.graphs.put_back(step)
                del step


@dataclasses.dataclass
class _Processor:
    """transformers reads the signature of `__call__` at each token. A method's takes 0.4 ms."""

    function: Callable[[Tensor, Tensor], Tensor]

    def __call__(self, input_ids: Tensor, scores: Tensor) -> Tensor:
        return self.function(input_ids, scores)


@contextlib.contextmanager
def _stand_in(answer: _Answer) -> Iterator[Any]:
    """The model with the answer's forward. Other threads, and criteria, see the model as it is."""
    stand_in = shallow_copy(answer.model)
    methods.restore(stand_in, "generate")  # token healing calls it again
    stand_in.forward = functools.wraps(answer.model.forward)(functools.partial(answer.forward))
    stand_in._compiled_call_impl = None  # that of `model.compile()` would call the model itself
    before = dict(vars(stand_in))
    try:
        yield stand_in
    finally:  # a multimodal model notes where its images left the positions, for the next call
        noted = {name: v for name, v in vars(stand_in).items() if v is not before.get(name)}
        vars(answer.model).update(noted)
