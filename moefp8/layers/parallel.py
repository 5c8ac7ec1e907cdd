"""The expert layer across ranks: each holds a share of the experts and has its own tokens."""

import dataclasses
from typing import Any, NamedTuple, Self

import torch
import torch.distributed as dist
from torch import Tensor, nn

from moefp8 import ops, reference
from moefp8.core import checks
from moefp8.core.activation import Activation
from moefp8.core.autograd import inference_only
from moefp8.core.constants import blocks, ceil_div
from moefp8.layers import agreement
from moefp8.layers.quantized import QuantizedExperts
from moefp8.reference import FP8

WORD = 4  # bytes
_TYPES = {"fp8": FP8, "bf16": torch.bfloat16}


class _Framing(NamedTuple):
    """What decides the size and meaning of a call's messages, and can change after building."""

    top_k: int
    capacity: int  # 0 for None


def expert_share(num_experts: int, group: Any = None) -> range:
    """The ids of this rank's experts. Shares differ in size by at most one."""
    rank, ranks = _place(group)
    return range(rank * num_experts // ranks, (rank + 1) * num_experts // ranks)


def _place(group: Any) -> tuple[int, int]:
    """This process's rank in the group, and the group's size."""
    if not dist.is_initialized():
        raise RuntimeError(
            "expert parallelism needs a process group: call "
            "torch.distributed.init_process_group first, for example under torchrun"
        )
    rank, ranks = dist.get_rank(group), dist.get_world_size(group)
    if rank < 0:
        raise ValueError(f"group must include this process, which is rank {dist.get_rank()}")
    return rank, ranks


class ExpertParallel(nn.Module):
    """Built, and then called like QuantizedExperts, by every rank of `group` together.

    `local` holds the experts of `expert_share(num_experts, group)`, or is None if there are none.

    With `capacity` None, ranks exchange exact sizes, which the host waits for. With a number, each
    rank has at most that many tokens, the host never waits, and a CUDA graph can hold the call.
    It may be changed between calls, and must be the same on every rank, as must `top_k`.
    """

    _agreed: _Framing | None = None  # that all ranks were last seen to have
    precision = "fp8"  # in which tokens travel

    def __init__(
        self,
        local: QuantizedExperts | None,
        num_experts: int,
        hidden_size: int,
        group: Any = None,
        *,
        capacity: int | None = None,
    ) -> None:
        super().__init__()
        _, self.ranks = _place(group)
        with agreement.on_every_rank(group) as settings:
            checks.integer("num_experts", num_experts, 1)
            checks.integer("hidden_size", hidden_size, 1)
            if capacity is not None:
                checks.integer("capacity", capacity, 1)
            self.share = expert_share(num_experts, group)
            _check_local(local, len(self.share), hidden_size)
            settings.update(num_experts=num_experts, hidden_size=hidden_size, capacity=capacity)
            settings.update({} if local is None else _settings(local))
        self.local, self.group, self.capacity = local, group, capacity
        self.num_experts, self.hidden_size = num_experts, hidden_size
        self.precision = settings["precision"]

    @classmethod
    def from_experts(
        cls, experts: QuantizedExperts, group: Any = None, *, capacity: int | None = None
    ) -> Self:
        """Copy this rank's share, so that the rest is freed with `experts`."""
        if not isinstance(experts, QuantizedExperts):
            raise TypeError(
                f"experts must be FP8Experts or QuantizedExperts, got {type(experts).__name__}"
            )
        share = expert_share(experts.num_experts, group)
        local = _copy_of(experts, share) if share else None
        return cls(local, experts.num_experts, experts.hidden_size, group, capacity=capacity)

    def forward(self, x: Tensor, ids: Tensor, gates: Tensor) -> Tensor:
        """As `QuantizedExperts.forward`, with the ids of all ranks' experts."""
        owned = x if self.local is None else self.local.down_proj
        checks.routed_tokens(x, ids, gates, self.hidden_size, owned.device)
        rows = x.reshape(-1, self.hidden_size)
        ids = ids.reshape(rows.shape[0], ids.shape[-1])
        if self.capacity is not None:
            checks.integer("capacity", self.capacity, 1)
            if rows.shape[0] > self.capacity:
                raise ValueError(
                    f"x must have at most capacity = {self.capacity} tokens, got {rows.shape[0]}"
                )
        gates = gates.reshape(ids.shape)
        return inference_only(self._exchange, rows, ids, gates, *self.parameters()).view(x.shape)

    def _exchange(self, x: Tensor, ids: Tensor, gates: Tensor, *tracked: Tensor) -> Tensor:
        ids = torch.where((ids >= 0) & (ids < self.num_experts), ids, -1)
        packets = _pack(x, ids, gates, self.precision)
        if self.capacity is None:
            return self._exact(packets, ids).to(x.dtype)
        return self._fixed(packets, ids.shape[1], self.capacity).to(x.dtype)

    def _exact(self, packets: Tensor, ids: Tensor) -> Tensor:
        """Send each token to the ranks that hold one of its experts, and to each only once."""
        tokens, top_k = ids.shape
        ranks = torch.arange(self.ranks + 1, device=ids.device)[:, None, None]
        bounds = ranks * self.num_experts // self.ranks
        wanted = ((ids >= bounds[:-1]) & (ids < bounds[1:])).any(-1)  # [ranks, tokens]
        sent, due = self._exchange_counts(wanted.sum(1), top_k)
        token = wanted.nonzero()[:, 1]

        y = self._run_experts(self._all_to_all(packets[token], sent, due), top_k)
        answers = self._all_to_all(y, due, sent)

        total = y.new_zeros((tokens, self.hidden_size), dtype=torch.float32)
        # Rank by rank, so that no two additions race and the bits repeat.
        for rows, answer in zip(token.split(sent), answers.split(sent), strict=True):
            total.index_add_(0, rows, answer.float())
        return total

    def _exchange_counts(self, counts: Tensor, top_k: int) -> tuple[list[int], list[int]]:
        """The tokens to and from each rank. Ranks that would misread each other all raise."""
        mine = _Framing(top_k, self.capacity or 0)
        headers = torch.cat((counts[:, None], counts.new_tensor([mine] * self.ranks)), 1)
        theirs = self._all_to_all(headers).tolist()
        agreement.check_same([{"top_k": k, "capacity": c or None} for _, k, c in theirs])
        self._agreed = mine
        return counts.tolist(), [count for count, *_ in theirs]

    def _must_compare(self, packets: Tensor, framing: _Framing) -> bool:
        """Comparing makes the host wait, so on a GPU only a new framing is compared."""
        if torch.compiler.is_compiling():
            return False
        if not packets.is_cuda:
            return True
        return framing != self._agreed and not torch.cuda.is_current_stream_capturing()

    def _fixed(self, packets: Tensor, top_k: int, capacity: int) -> Tensor:
        """Any rank may need every token, so each gets `capacity` rows and picks out its own."""
        tokens, words = packets.shape
        if self._must_compare(packets, _Framing(top_k, capacity)):
            self._exchange_counts(packets.new_zeros(self.ranks, dtype=torch.int64), top_k)
        padded = packets.new_full((self.ranks, capacity, words), -1)  # -1 is an id of no expert
        padded[:, :tokens] = packets
        y = self._run_experts(self._all_to_all(padded).flatten(0, 1), top_k)
        answers = self._all_to_all(y.unflatten(0, (self.ranks, capacity)))
        return answers.sum(0, dtype=torch.float32)[:tokens]

    def _all_to_all(
        self, rows: Tensor, sent: list[int] | None = None, due: list[int] | None = None
    ) -> Tensor:
        received = rows.new_empty(rows.shape if due is None else (sum(due), *rows.shape[1:]))
        dist.all_to_all_single(received, rows.contiguous(), due, sent, group=self.group)
        return received

    def _run_experts(self, packets: Tensor, top_k: int) -> Tensor:
        """What this rank's experts add to each token, in BF16."""
        data, scale, ids, gates = _fields(packets, self.hidden_size, top_k, self.precision)
        if self.local is None:
            return data.new_zeros(data.shape, dtype=torch.bfloat16)
        # The fused layer takes floats, and quantises these back to the bytes that they were.
        x = reference.dequantize(data, scale) if self.precision == "fp8" else data
        return self.local(x, ids - self.share.start, gates).bfloat16()

    def extra_repr(self) -> str:
        return f"experts {self.share} of {self.num_experts}, capacity={self.capacity}"


def _copy_of(experts: QuantizedExperts, share: range) -> QuantizedExperts:
    def own(t: Any) -> Any:
        if not isinstance(t, Tensor):
            return t
        t = t[share.start : share.stop] if t.dim() > 1 else t  # all may have one norm
        return t.to(experts.down_proj.device, copy=True)

    weights = (experts.format.record(*map(own, weight)) for weight in experts.weights())
    return experts.of(*weights, **{name: own(value) for name, value in experts.options().items()})


def _check_local(local: QuantizedExperts | None, experts: int, hidden_size: int) -> None:
    if local is not None and not isinstance(local, QuantizedExperts):
        raise TypeError(
            f"local must be FP8Experts or None, or QuantizedExperts, got {type(local).__name__}"
        )
    held = (0, hidden_size) if local is None else (local.num_experts, local.hidden_size)
    if held != (experts, hidden_size):
        raise ValueError(
            f"local must hold this rank's {experts} experts of hidden size {hidden_size}, "
            f"got {held[0]} of {held[1]}"
        )


def _settings(local: QuantizedExperts) -> dict[str, Any]:
    """All that decides what an expert computes, apart from the values of its weights."""
    activation: Any = local.activation or Activation()
    if type(activation) is Activation:
        activation = dataclasses.asdict(activation)
    else:  # a function's repr holds its address, which differs between processes
        activation = getattr(activation, "__name__", type(activation).__name__)
    return {
        "weight format": local.format.title,
        "precision": local.precision_on(local.down_proj.device),
        "intermediate_size": local.intermediate_size,
        "activation": activation,
        "norm_eps": local.norm_eps,
        "norm_first": local.norm_first,
        "parameters": sorted(name for name, _ in local.named_parameters()),
        "batch_invariant": local.batch_invariant,
    }


def _pack(x: Tensor, ids: Tensor, gates: Tensor, precision: str) -> Tensor:
    """An int32 row for each token, so that all that travels with it takes one collective."""
    (tokens, hidden), top_k = x.shape, ids.shape[1]
    packets = ids.new_zeros((tokens, sum(_widths(hidden, top_k, precision))), dtype=torch.int32)
    values = *(ops.quantize(x) if precision == "fp8" else (x, x[:, :0])), ids, gates
    for field, value in zip(_fields(packets, hidden, top_k, precision), values, strict=True):
        field.copy_(value)
    return packets


def _widths(hidden: int, top_k: int, precision: str) -> list[int]:
    scales = blocks(hidden) * (precision == "fp8")
    return [ceil_div(hidden * _TYPES[precision].itemsize, WORD), scales, top_k, top_k]


def _fields(packets: Tensor, hidden: int, top_k: int, precision: str) -> tuple[Tensor, ...]:
    """Views of the token, its scales if it is in FP8, the ids and the gates."""
    _, scale, ids, gates = packets.split(_widths(hidden, top_k, precision), 1)
    data = packets.view(_TYPES[precision])[:, :hidden]
    return data, scale.view(torch.float32), ids, gates.view(torch.float32)
