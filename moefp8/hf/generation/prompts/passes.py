"""How long a part of a prompt may be, and running the parts."""

import dataclasses
import itertools
from typing import Any

from torch import Tensor
from torch.utils._pytree import tree_leaves
from transformers import DynamicCache

from moefp8.hf import compat
from moefp8.hf.generation.attention import prompt as attention
from moefp8.hf.generation.step import CACHE_NAMES

TOKENS = 16384  # in a pass, over all its rows
PAIR_BYTES = 2**32  # for what a pass keeps of each query and key together: masks and scores
MASKED = 2048  # of a row, for a kernel that also computes all that the mask hides
_LEAST = 16  # of a row, whatever that takes. It must be more than one
# The dimension of each argument that runs over the new tokens.
_SLICED = {"input_ids": 1, "inputs_embeds": 1, "position_ids": -1, "mm_token_type_ids": 1}


@dataclasses.dataclass(frozen=True)
class Prompt:
    """The arguments with which `generate` asks the model for a prompt of text."""

    arguments: dict[str, Any]
    cache_name: str
    rows: int
    past: int  # tokens of a row that are in the cache
    new: int

    @classmethod
    def of(cls, arguments: dict[str, Any]) -> "Prompt | None":
        """None if they hold anything that cannot be cut into parts, such as an image."""
        given = {name: value for name, value in arguments.items() if value is not None}
        name = next((name for name in CACHE_NAMES if type(given.get(name)) is DynamicCache), None)
        if name is None or "position_ids" not in given:
            return None
        rest = given.keys() - {name, "attention_mask", "tokenizer", *_SLICED}
        others = tree_leaves([given[other] for other in rest])
        if not all(isinstance(other, bool | int | float | str | None) for other in others):
            return None
        tokens: Any = given.get("input_ids", given.get("inputs_embeds"))
        (rows, new), past = tokens.shape[:2], int(given[name].get_seq_length())
        mask, types = given.get("attention_mask"), given.get("mm_token_type_ids")
        fits = (
            given.get("logits_to_keep") == 1
            and all(given[key].shape[dim] == new for key, dim in _SLICED.items() if key in given)
            and (mask is None or (isinstance(mask, Tensor) and mask.shape == (rows, past + new)))
            and (types is None or not types.any())
        )
        return cls(given, name, rows, past, new) if fits else None

    def part_for(self, model: Any) -> int:
        """The tokens of a row that this model takes in one pass."""
        config = model.config.get_text_config(decoder=True)
        kind = compat.attention_implementation(config)
        scores = max(
            8 * (getattr(config, "index_n_heads", None) or 1),
            16 * getattr(config, "num_attention_heads", 0) * (kind == "eager"),
        )
        most = min(TOKENS, PAIR_BYTES // (scores * (self.past + self.new))) // self.rows
        if kind == attention.NAMES["eager"]:
            most = min(most, MASKED)
        most = max(most, _LEAST)
        # A power of two, since cuDNN plans each shape anew.
        return self.new if self.new <= most else 1 << most.bit_length() - 1

    def run(self, model: Any, length: int) -> Any:
        """No part is one token: recurrent layers take that for a step, and do not mask it."""
        for start, stop in itertools.pairwise([*range(0, self.new - 1, length), self.new]):
            part = dict(self.arguments)
            for name in _SLICED.keys() & part.keys():
                part[name] = part[name].narrow(_SLICED[name], start, stop - start).contiguous()
            if "attention_mask" in part:
                part["attention_mask"] = part["attention_mask"][:, : self.past + stop]
            result = model.forward(**part)
        return result
