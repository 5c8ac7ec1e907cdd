"""Loading only this rank's experts, for `from_pretrained(..., expert_parallel=True)`."""

from collections.abc import Mapping
from typing import Any, NoReturn

import torch.distributed as dist
from transformers import PreTrainedModel

from moefp8.hf import methods
from moefp8.hf.experts import ExpertsForm
from moefp8.layers.parallel import ExpertParallel, expert_share


class Ranks:
    """`shares` has this rank's experts of each module."""

    def __init__(self, forms: Mapping[str, ExpertsForm], expert_parallel: Any) -> None:
        if expert_parallel is not True and not isinstance(expert_parallel, dist.ProcessGroup):
            raise TypeError(
                "expert_parallel must be True, False or a process group that includes this "
                f"process, got {expert_parallel!r}"
            )
        self.forms, self.group = forms, None if expert_parallel is True else expert_parallel
        self.shares = {name: expert_share(form.experts, self.group) for name, form in forms.items()}
        ranks = dist.get_world_size(self.group)
        for name, form in forms.items():
            if form.experts < ranks:
                raise ValueError(
                    f"expert_parallel must have at most as many ranks as {name} has experts, "
                    f"{form.experts}, got {ranks}: pass a smaller process group"
                )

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
