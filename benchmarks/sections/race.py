"""The whole expert layer (BF16 tokens and a routing in, BF16 tokens out) beside its peers."""

import functools
import gc
import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field

import timing
import torch
from cases import Batch, Layer, Shape, Weights, least_work, random_batch, reference, row_error
from peers import Peer
from results import Row

from sections import Bench, Section

CHECKED_TOKENS = 64
CONTEXT_GB = 2  # of a process with no weights

Contender = Callable[[Weights, int], Layer | None]  # by token count. None stays out of the cell


@dataclass
class Race(Section):
    models: dict[str, Shape]
    tokens: tuple[int, ...]
    contenders: dict[str, Contender]
    weights: Callable[[Shape], Weights]
    _held: dict[str, Weights] = field(default_factory=dict)

    def cells(self) -> list[Row]:
        return [{"model": model, "tokens": n} for model in self.models for n in self.tokens]

    def _weights(self, model: str) -> Weights:
        if model not in self._held:
            self._held.clear()
            gc.collect()
            torch.cuda.empty_cache()
            self._held[model] = self.weights(self.models[model])
        return self._held[model]

    def _peers(self, repacks: bool) -> list[str]:
        found = self.contenders.items()
        return [name for name, c in found if isinstance(c, Peer) and c.repacks == repacks]

    def _heats(self, shape: Shape) -> list[list[str]]:
        """One heat, unless BF16's weights would not fit beside the peers' copies."""
        large = 30 * shape.experts * shape.hidden * shape.inter > torch.cuda.mem_get_info()[1]
        if large and "hf_bf16" in self.contenders and self._peers(repacks=True):
            return [[name for name in self.contenders if name != "hf_bf16"], ["hf_bf16"]]
        return [list(self.contenders)]

    def _calls(self, name: str, w: Weights, batches: list[Batch]) -> Sequence[timing.Call] | None:
        layer = self.contenders[name](w, len(batches[0].x))
        return None if layer is None else [functools.partial(layer, *batch) for batch in batches]

    @torch.no_grad()
    def measure(self, cell: Row, bench: Bench) -> Row:
        w, tokens = self._weights(cell["model"]), cell["tokens"]
        torch.manual_seed(tokens)
        # Small batches get many routings, so that no contender finds its weights in L2.
        batches = [random_batch(w.shape, tokens) for _ in range(16 if tokens <= 8 else 3)]
        picked = torch.linspace(0, tokens - 1, min(tokens, CHECKED_TOKENS), device="cuda").long()
        checked = (torch.cat([t[picked] for t in ts]) for ts in zip(*batches[-3:], strict=True))
        expected = reference(w, Batch(*checked))

        def error(outs: list[torch.Tensor]) -> float:
            if not all(out.isfinite().all() for out in outs):
                return math.inf
            return row_error(torch.cat([out[picked] for out in outs]), expected)

        times, errors, failures = {}, {}, {}
        for heat in self._heats(w.shape):
            builders = {name: functools.partial(self._calls, name, w, batches) for name in heat}
            calls, broken = bench.entrants(builders)
            us, outputs = timing.race(calls, announce=bench.announce)
            times |= us
            failures |= broken
            errors |= {name: error(outs) for name, outs in outputs.items()}
            del calls, outputs
            gc.collect()
            torch.cuda.empty_cache()
        work = [least_work(w.shape, batch, w.bits) for batch in batches]
        floors = [max(size / bench.rates[0], flop / bench.rates[1]) for size, flop in work]
        return {
            "floor": sum(floors) / len(floors),
            "us": times,
            "error": errors | dict.fromkeys(failures, math.inf),
            "max_error": w.max_error,
            "failure": failures,
        }

    def warm_ups(self, cells: list[Row]) -> list[tuple[tuple, float]]:
        """The peers that repack can compile without weights. The others hold them, and buffers."""
        models = list(dict.fromkeys(cell["model"] for cell in cells))
        light = self._peers(repacks=True)
        found = [((["colonels"], models), CONTEXT_GB)] * ("colonels" in light and bool(models))
        for model in models:
            experts, top_k, hidden, inter = self.models[model]
            for name in self._peers(repacks=False):
                padded = max(self.tokens) * top_k + 128 * experts
                rows = 1024 * experts if name == "dg_masked" else padded
                size = 3 * experts * hidden * inter + rows * (3 * hidden + 5 * inter)
                found.append((([name], [model]), size / 1e9 + CONTEXT_GB))
            found.append((([name for name in light if name != "colonels"], [model]), CONTEXT_GB))
        return found

    @torch.no_grad()
    def warm(self, names: list[str], models: list[str]) -> None:
        for name in names:
            for model in models:
                peer, shape = self.contenders[name], self.models[model]
                if peer.repacks:
                    peer.precompile(shape, self.tokens)
                    continue
                for tokens in self.tokens:
                    if (layer := peer(self._weights(model), tokens)) is not None:
                        layer(*random_batch(shape, tokens))
                    del layer
                    torch.cuda.synchronize()
                    torch.cuda.empty_cache()
