"""The layer for a few tokens, in two launches: gate/up, and down with the weighted sum."""

from collections.abc import Iterator
from dataclasses import dataclass
from typing import ClassVar

from moefp8.core.constants import SCALE_BLOCK, round_up
from moefp8.kernels.config.arguments import Strips
from moefp8.kernels.config.spec import OVER_HALF, VECTOR, Float, Spec
from moefp8.kernels.plans.call import Addresses, Sizes
from moefp8.kernels.runtime import launch
from moefp8.kernels.tuning import strip_choice
from moefp8.kernels.tuning.form import Form
from moefp8.kernels.tuning.strip_choice import StripChoice


@dataclass(frozen=True, eq=False)
class StripPlan:
    adds: ClassVar[bool] = True

    sizes: Sizes
    form: Form
    dtype: Float
    choice: StripChoice

    @property
    def scratch_bytes(self) -> int:
        """The activations, in float32 at most."""
        return 4 * self.sizes.tokens * self.sizes.top_k * round_up(self.sizes.inter, SCALE_BLOCK)

    def steps(self, call: Addresses) -> Iterator[tuple[Spec, tuple]]:
        """The launches, in order: each is a Spec and its arguments."""
        (tokens, top_k, experts, hidden, inter), choice = self.sizes, self.choice
        extras, h_row = call.extras, self.scratch_bytes // tokens
        specs = strip_choice.specs(self.form, self.dtype)
        sizes = strip_choice.shared_bytes(choice, specs, top_k, hidden, inter)
        if call.routing.tokens:  # it starts early, and should still have a multiprocessor a block
            sizes[0] = max(sizes[0], OVER_HALF)
        first = Strips(
            tokens=tokens,
            top_k=top_k,
            experts=experts,
            n=inter,
            k=hidden,
            blocks=choice.blocks[0],
            stages=choice.stages[0],
            id_bytes=call.id_bytes,
            gate_type=launch.FLOAT_CODES[call.gate_type],
            ids=call.ids,
            gates=call.gates,
            source=call.x,
            source_stride=call.x_stride,
            target=call.scratch,
            target_stride=h_row,
            shared_bytes=sizes[0],
            slots=choice.slots[0],
            lead=choice.lead,
            next_weights=call.down.address,
            next_stride=call.down.group_stride,
            next_bytes=choice.prefetch,
        )
        yield specs[0], (first, call.gate_up, call.routing, extras.curve, extras.gate_up_bias)
        second = first._replace(
            n=hidden,
            k=inter,
            blocks=choice.blocks[1],
            stages=choice.stages[1],
            source=call.scratch,
            source_stride=h_row,
            target=call.out,
            target_stride=round_up(hidden, VECTOR) * (4 if self.dtype == "float32" else 2),
            shared_bytes=sizes[1],
            slots=choice.slots[1],
            added=call.added[0],
            added_stride=call.added[1],
        )
        yield specs[1], (second, call.down, call.routing, extras.curve, extras.down_bias)
