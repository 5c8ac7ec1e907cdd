"""`moefp8 check MODEL`: the model's expert layer, with random weights, beside BF16."""

import argparse
from collections.abc import Sequence
from typing import Any

import psutil
import torch
from torch import Tensor

from moefp8.cli import fitting
from moefp8.cli.expecting import formats_of, forms_of
from moefp8.core import checks
from moefp8.core.constants import SCALE_BLOCK
from moefp8.core.formats import Weight
from moefp8.diagnostics import timing
from moefp8.diagnostics.selftest import (
    FLOAT_BOUNDS,
    WIDTH,
    is_given,
    random_routing,
    self_test,
    worst_row,
)
from moefp8.hf import compat
from moefp8.hf.experts import WEIGHTS, ExpertsForm
from moefp8.hf.experts.callers import Call
from moefp8.hf.experts.trial import top_k_of
from moefp8.hf.layout import ModelLayout
from moefp8.hf.random_weights import random_experts
from moefp8.hf.source import Source, skeleton

GPU_TOKENS, CPU_TOKENS = (1, 32, 256, 4096), (1, 16, 128)
GPU_ROUTINGS = 8  # one routing's experts would stay in the L2 cache from call to call
GATHER_LIMIT = 4 << 30  # bytes: batched_mm copies an expert's weights for each of its tokens
Batch = tuple[Tensor, Tensor, Tensor]


@torch.no_grad()
def check_layer(args: argparse.Namespace, device: torch.device) -> bool:
    source = Source(args.model, {"revision": args.revision})
    expected, config = source.expected(), source.config()[0]
    model = skeleton(config)
    forms = forms_of(source, ModelLayout(model), args.exclude)
    name, form = next(iter(forms.items()))
    exact, formats = model.get_submodule(name), formats_of(expected, args.format, name, form)
    target = formats[0]  # the one that is timed
    if not (top_k := top_k_of(exact, model.get_submodule(name.rpartition(".")[0]))):
        raise ValueError("the config does not say how many experts a token takes")
    # The dtype that `precompile` takes by default, so that its cache serves this command too.
    dtype = config.dtype if config.dtype in checks.FLOATS else torch.bfloat16
    kind = f"fused {form.activation or 'SwiGLU'}" if form.fused else "their own code, not fused"
    kind += f", in {' and '.join(own.title for own in formats)}"
    print(
        f"Model:  {len(forms)} layers of {form.experts} experts, top-{top_k}, "
        f"{form.hidden} -> {form.inter}, with {kind}"
    )
    try:
        print(f"Memory: {fitting.fit(args, device).words}")
    except ValueError as refusal:
        print(f"Memory: the model does not fit: {refusal}")
    print("Self-test:")
    hidden, inter = (WIDTH + size % SCALE_BLOCK for size in (form.hidden, form.inter))
    for own in formats:
        if not self_test(device, dtype, hidden, inter, form.activation, own, args.precision):
            return False

    if form.call is Call.DENSE:
        print("Not timed: the BF16 module runs every expert on every token")
        return True
    weights = 3 * form.experts * form.hidden * form.inter
    needed = 1.1 * weights * (torch.bfloat16.itemsize + 1)
    on_gpu = device.type == "cuda"
    free = torch.cuda.mem_get_info(device)[0] if on_gpu else psutil.virtual_memory().available
    if needed > free:
        print(f"Not timed: it takes {needed / 2**30:.1f} GiB, and {free / 2**30:.1f} GiB are free")
        return True
    random_experts(exact, form, device)
    layer = form.build(exact, target, precision=args.precision)
    precision = layer.precision_on(device)
    if is_given(target, precision):
        _assign(exact, form, layer.weights())

    graphs = ", in CUDA graphs" * on_gpu
    print(f"One layer with random weights, at precision {precision}{graphs}:")
    ours_ms = f"{target.title.partition('-')[0]} ms"
    print(f"tokens {ours_ms:>10}    BF16 ms   speed-up   worst row   BF16 implementation")
    passed = True
    for tokens in args.tokens or (GPU_TOKENS if on_gpu else CPU_TOKENS):
        batches = [
            _batch(form, tokens, top_k, device) for _ in range(GPU_ROUTINGS if on_gpu else 1)
        ]
        ours = _time(layer, [(x.to(dtype), ids, gates) for x, ids, gates in batches], device)
        theirs, implementation = _fastest_bf16(exact, form, batches, device)
        x, ids, gates = batches[0]
        error = worst_row(layer(x.to(dtype), ids, gates), _called(exact, form)(x, ids, gates))
        passed &= error <= FLOAT_BOUNDS[precision]
        print(
            f"{tokens:>6} {ours * 1e3:>10.3f} {theirs * 1e3:>10.3f} {theirs / ours:>9.2f}x "
            f"{error:>11.1%}   {implementation}",
            flush=True,
        )
    return passed


def _assign(module: Any, form: ExpertsForm, weights: Sequence[Weight]) -> None:
    """Give the module the layer's values, so that both compute the same."""
    for leaf, weight in zip(WEIGHTS, weights, strict=True):
        parts = form.parts(leaf)
        for slot, view in enumerate(form.matrices(leaf, *form.weights_of(module, leaf))):
            view.copy_(weight.at(slot // parts).split(parts, 0)[slot % parts].dequantize())


def _called(module: Any, form: ExpertsForm) -> Any:
    """The BF16 module as a function of rows, ids and gates."""
    if form.call is Call.FLAT_ROUTING:
        return lambda x, ids, gates: module(x[None], ids, gates)[0]
    return module


def _batch(form: ExpertsForm, tokens: int, top_k: int, device: torch.device) -> Batch:
    ids, gates = random_routing(tokens, form.experts, top_k)
    x = torch.randn(tokens, form.hidden, dtype=torch.bfloat16, device=device)
    return x, ids.to(device), gates.to(x)


def _time(layer: Any, batches: Sequence[Batch], device: torch.device, graph: bool = True) -> float:
    def work() -> None:
        for batch in batches:
            layer(*batch)

    run = timing.captured(work, device) if graph else work
    calls = 5 if graph and device.type == "cuda" else 1
    return timing.seconds(run, device, calls) / len(batches)


def _fastest_bf16(
    module: Any, form: ExpertsForm, batches: Sequence[Batch], device: torch.device
) -> tuple[float, str]:
    """The best time of transformers' built-in implementations. The module is left set to it."""
    gathered = batches[0][1].numel() * 3 * form.hidden * form.inter * torch.bfloat16.itemsize
    times = {}
    if hasattr(module, "config"):
        for name in ("grouped_mm", "batched_mm") if gathered < GATHER_LIMIT else ("grouped_mm",):
            compat.set_experts_implementation(module.config, name)
            try:
                times[name] = _time(_called(module, form), batches, device)
            except RuntimeError:  # it lacks this device or these sizes, or cannot be captured
                continue
        compat.set_experts_implementation(module.config, "eager")
    times["eager"] = _time(_called(module, form), batches[:1], device, graph=False)
    best = min(times, key=times.__getitem__)
    if best != "eager":
        compat.set_experts_implementation(module.config, best)
    return times[best], best
