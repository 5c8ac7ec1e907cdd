"""Making sure that the ranks of a group mean the same, before they exchange rows."""

import contextlib
import json
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

import torch.distributed as dist

_REFUSED = "refused"


def check_same(settings: Sequence[Mapping[str, Any]]) -> None:
    """Raise if two ranks give one setting different values. A rank may leave a setting out."""
    first: dict[str, tuple[int, Any]] = {}
    for rank, own in enumerate(settings):
        for name, value in own.items():
            other, expected = first.setdefault(name, (rank, value))
            if value != expected:
                raise ValueError(
                    f"every rank must have the same {name}: rank {other} has {expected} and "
                    f"rank {rank} has {value}"
                )


@contextlib.contextmanager
def on_every_rank(group: Any) -> Iterator[dict[str, Any]]:
    """All ranks fill in their settings. If these differ, or one rank's block raises, all raise.

    Afterwards, each rank also has the settings that only others gave.

    This goes through the group's store and not a collective, so it needs no device, and works
    while a model is still on the CPU or the meta device.
    """
    store = (dist.group.WORLD if group is None else group).get_group_store()  # type: ignore[union-attr]
    rank, ranks = dist.get_rank(group), dist.get_world_size(group)
    turn = store.add(f"moefp8/turns/{rank}", 1)
    keys = [f"moefp8/settings/{turn}/{each}" for each in range(ranks)]
    own: dict[str, Any] = {}
    try:
        yield own
    except Exception as error:
        store.set(keys[rank], json.dumps({_REFUSED: str(error)}))
        raise
    store.set(keys[rank], json.dumps(own, default=repr))
    settings = [json.loads(store.get(key)) for key in keys]
    for each, theirs in enumerate(settings):
        if _REFUSED in theirs:
            raise ValueError(f"rank {each} could not build its layer: {theirs[_REFUSED]}")
    check_same(settings)
    own.update({name: value for theirs in settings for name, value in theirs.items()})
