"""Loading only this rank's experts, for `from_pretrained(..., expert_parallel=True)`."""

import dataclasses
from collections.abc import Iterator
from typing import Any, NoReturn

import torch.distributed as dist
from torch import Tensor
from transformers import PreTrainedModel

from moefp8.checkpoint.weights import Weights
from moefp8.hf import methods
from moefp8.hf.experts import BIASES, ExpertsForm
from moefp8.hf.layout import Layout
from moefp8.layers.parallel import ExpertParallel, expert_share
from moefp8.reference import Pair


class _ShareForm(ExpertsForm):
    """`experts` counts this rank's, while the placeholder that it builds from has every bias."""

    def bias(self, leaf: str, bias: Tensor) -> Tensor:
        return super().bias(leaf, bias[: self.experts])


class RankWeights(Weights):
    """A checkpoint's weights without the other ranks' experts."""

    def __init__(self, whole: Weights, layout: Layout, expert_parallel: Any) -> None:
        """`layout` has checked the whole checkpoint, and describes this rank's model from here."""
        if expert_parallel is not True and not isinstance(expert_parallel, dist.ProcessGroup):
            raise TypeError(
                "expert_parallel must be True, False or a process group that includes this "
                f"process, got {expert_parallel!r}"
            )
        super().__init__(whole.checkpoint, whole.granularities)
        self.group = None if expert_parallel is True else expert_parallel
        self.layout, self.forms = layout, dict(layout.forms)
        self.shares = {name: expert_share(f.experts, self.group) for name, f in self.forms.items()}
        ranks = dist.get_world_size(self.group)
        for name, form in self.forms.items():
            if form.experts < ranks:
                raise ValueError(
                    f"expert_parallel must have at most as many ranks as {name} has experts, "
                    f"{form.experts}, got {ranks}: pass a smaller process group"
                )
            narrowed = dataclasses.replace(form, experts=len(self.shares[name]))
            layout.forms[name] = _ShareForm(**vars(narrowed))

    def matrices(self, name: str, *args: Any, **options: Any) -> Iterator[Pair]:
        place = self.layout.locate(name)
        if self.layout.is_expert_weight(place):
            if place.expert is None:  # one tensor for all experts
                options["only"] = self.shares[place.module]
            elif place.expert not in self.shares[place.module]:
                return iter(())
        return super().matrices(name, *args, **options)

    def floats(self, name: str) -> Tensor:
        place, tensor = self.layout.locate(name), super().floats(name)
        if place.module in self.shares and place.leaf in BIASES:
            return tensor[list(self.shares[place.module])]
        return tensor

    def connect(self, model: Any) -> None:
        """Join the loaded model's experts to those of the other ranks."""
        for name, form in self.forms.items():
            layer = ExpertParallel(model.get_submodule(name), form.experts, form.hidden, self.group)
            form.install(model, name, layer.train(model.training))
        if model.can_generate():
            methods.override(model, "generate", _generate)
        for part in model.modules():
            if isinstance(part, PreTrainedModel):
                methods.override(part, "save_pretrained", _refuse_saving)


def _generate(model: Any, *args: Any, **options: Any) -> Any:
    """A rank whose text has ended must go on serving its experts until the others' have too."""
    return type(model).generate(model, *args, **{"synced_gpus": True} | options)


def _refuse_saving(*args: Any, **options: Any) -> NoReturn:
    raise ValueError(
        "a model loaded with expert_parallel holds only this rank's experts and cannot be saved: "
        "use moefp8.convert"
    )
