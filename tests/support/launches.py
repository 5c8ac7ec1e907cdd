"""Running a forced kernel variant between guards, and holding it to the twin."""

import contextlib

import torch
from formulas import assert_layer_close
from helpers import (
    ACTIVATIONS,
    EXTRAS,
    FLOATS,
    GEMM_BOUND,
    ends_of,
    form_options,
    random_activations,
    random_experts,
    random_fp4_experts,
    random_weights,
    row_error,
    same_bits,
)
from variants import DOWN

from moefp8 import kernels, reference
from moefp8.core.constants import round_up
from moefp8.kernels.runtime import memory

GUARD = 4096


def labels_of(sizes):
    labels = [label for e, size in enumerate(sizes) for label in [e] * size + [-1] * (-size % 128)]
    return torch.tensor(labels + [-1] * 300, dtype=torch.int32, device="cuda")


def operands(layout, sizes, n, k, exact, spare=70):
    """(a, b, the mask of a's real rows). The other rows, and their scales, are NaN."""
    if layout == "masked":
        real = torch.arange(max(sizes) + spare) < torch.tensor(sizes)[:, None]
    elif layout == "labelled":
        real = labels_of(sizes) >= 0
    else:
        real = torch.arange(sum(sizes) + spare * (layout != "dense")) < sum(sizes)
    real = real.cuda()
    a = random_activations(*real.shape, k, device="cuda", integers=exact)
    a.data.view(torch.uint8).masked_fill_(~real[..., None], 0x7F)
    a.scale.masked_fill_(~real[..., None], torch.nan)
    return a, random_weights(len(sizes), n, k, device="cuda", integers=exact), real


def check_product(layout, a, b, sizes, real, guarded, choice, exact):
    out = guarded.out
    if layout == "dense":
        kernels.gemm(a, b.at(0), out, choice)
    elif layout == "contiguous":
        kernels.grouped_gemm(a, b, ends_of(sizes, "cuda"), out, choice)
    elif layout == "labelled":
        kernels.labelled_gemm(a, b, labels_of(sizes), out, choice)
    else:
        counts = torch.tensor(sizes, dtype=torch.int32, device="cuda")
        kernels.masked_gemm(a, b, counts, out, max(sizes), choice)
    got = out[real]
    expected = torch.empty(got.shape, device="cuda")
    reference.grouped_gemm(a.at(real), b, ends_of(sizes), expected)
    case = layout, sizes, b.data.shape, choice
    assert guarded.intact() and out[~real].isnan().all(), case
    if exact:
        assert torch.equal(got, expected.to(out.dtype)), case
    else:
        assert row_error(got, expected) < GEMM_BOUND[out.dtype], case


def random_module(first, rng, experts, hidden, inter):
    """A layer of about these sizes, of any form whose gate/up GEMM can be this kernel."""
    kind = first.epilogue.activation or rng.choice(["swiglu", "gated", "ungated"])
    if first.packed:
        hidden, inter = round_up(hidden, 32), round_up(inter, 32)
    elif not first.activates:
        inter = round_up(inter, 128)
    forms = [form for form in ACTIVATIONS.values() if form.gated == (kind == "gated")]
    activation = None if kind == "swiglu" else rng.choice(forms)
    extras = [e for e in EXTRAS if rng.random() < 0.4 and (activation or e != "gate_up_bias")]
    options = form_options(activation, extras, experts, hidden, inter, "cuda", rng.choice(FLOATS))
    make = random_fp4_experts if first.packed else random_experts
    return make(experts, hidden, inter, "cuda", **options)


def downs(first):
    """The kernels that can follow this one."""
    return [spec for spec in DOWN if spec.packed == first.packed]


def check_layer(module, batch, choices):
    """Whichever kernels run, the result is the twin's and has the same bits."""
    got = kernels.experts(*batch, module.as_record(), choices)
    assert_layer_close(got, reference.experts(*batch, module.as_record()))
    assert same_bits(got, module(*batch)), (module, batch[1].shape, choices)


@contextlib.contextmanager
def guard_scratch(monkeypatch):
    """The layer's scratch starts as NaN, and lies between guards. Yields the allocations."""
    made = []

    def scratch(size, device):
        made.append(torch.full((size + 2 * GUARD,), 255, dtype=torch.uint8, device=device))
        return made[-1][GUARD:-GUARD]

    with monkeypatch.context() as patch:
        patch.setattr(memory, "scratch", scratch)
        yield made
    assert made and all((t[:GUARD] == 255).all() and (t[-GUARD:] == 255).all() for t in made)
