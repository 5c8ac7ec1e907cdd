"""Running a forced kernel variant between guards, and holding it to the twin."""

import contextlib
import functools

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
    random_batch,
    random_experts,
    random_fp4_experts,
    random_layer,
    random_weights,
    row_error,
    same_bits,
)
from variants import DOWN, H100

from moefp8 import kernels, reference
from moefp8.core.constants import round_up
from moefp8.core.formats import FORMATS
from moefp8.kernels.runtime import memory
from moefp8.kernels.tuning import layer_choice
from moefp8.kernels.tuning.form import PLAIN, form_of
from moefp8.kernels.tuning.strip_choice import StripChoice

GUARD = 4096
KINDS = ["swiglu", "gated", "ungated"]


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


def random_format(spec, rng):
    """Any that this kernel reads."""
    return rng.choice([own for own in FORMATS.values() if own.family == spec.weights])


def random_module(first, rng, experts, hidden, inter):
    """A layer of about these sizes, of any form whose gate/up GEMM can be this kernel."""
    kind = first.epilogue.activation or rng.choice(KINDS)
    if not (first.expands or first.activates):
        inter = round_up(inter, 128)
    return random_form(kind, rng, experts, hidden, inter, first, EXTRAS)


def random_form(kind, rng, experts, hidden, inter, spec=PLAIN, extras=EXTRAS[:2]):
    """A layer with this kind of activation, some of these extras, and the spec's operands."""
    own = random_format(spec, rng)
    sizes = experts, round_up(hidden, own.multiple), round_up(inter, own.multiple), "cuda"
    forms = [form for form in ACTIVATIONS.values() if form.gated == (kind == "gated")]
    activation = None if kind == "swiglu" else rng.choice(forms)
    extras = [e for e in extras if rng.random() < 0.4 and (activation or e != "gate_up_bias")]
    options = form_options(activation, extras, *sizes, rng.choice(FLOATS))
    make = {"fp8": random_experts, "mxfp4": random_fp4_experts}.get(own.name)
    return (make or functools.partial(random_layer, own))(*sizes, precision=spec.operand, **options)


def downs(first):
    """The kernels that can follow this one."""
    return [s for s in DOWN if (s.weights, s.operand) == (first.weights, first.operand)]


def twin(x, ids, gates, record):
    """With BF16 operands the kernels round the scales too, which shows where experts cancel."""

    def rounded(weight):
        if record.precision == "fp8" or weight.scale.dtype not in (torch.float16, torch.float32):
            return weight
        return weight._replace(scale=weight.scale.bfloat16().to(weight.scale.dtype))

    weights = {"gate_up": rounded(record.gate_up), "down": rounded(record.down)}
    return reference.experts(x, ids, gates, record._replace(**weights))


def check_layer(module, batch, choices):
    """Whichever kernels run, the result is the twin's and has the same bits."""
    record = module.as_record()
    got = kernels.experts(*batch, record, choices)
    assert_layer_close(got, twin(*batch, record), record.precision)
    assert same_bits(got, module(*batch)), (module, batch[1].shape, choices)


def random_strips(rng, spec):
    """A few tokens on the strip kernels, some with no expert, against the grouped GEMMs' bits."""
    experts, dtype = rng.choice([1, 3, 9, 20]), getattr(torch, spec.dtype)
    hidden, inter = (rng.choice([rng.randint(64, 1300), 128 * rng.randint(1, 9)]) for _ in range(2))
    module = random_form(spec.activation, rng, experts, hidden, inter, spec)
    x, ids, gates = random_batch(module, rng.randint(1, 4), rng.randint(1, min(experts, 16)), dtype)
    ids, gates = ids.to(rng.choice([torch.int32, torch.int64])), gates.to(rng.choice(FLOATS))
    if rng.random() < 0.5:
        unknown = rng.choice([-1, experts, 2**32 if ids.dtype == torch.int64 else -7])
        missing = torch.rand(ids.shape, device="cuda") < rng.choice([0.3, 0.9])
        ids, gates = ids.masked_fill(missing, unknown), gates.masked_fill(missing, torch.nan)
    record = module.as_record()
    grids = tuple(rng.choice([5 if spec.expands else 1, 7, 33, 132]) for _ in range(2))
    stages = tuple(rng.randint(1, 7) for _ in range(2))
    slots = tuple(rng.choice([2, 4, 8]) for _ in range(2))
    prefetch = rng.choice([0, record.down.data[0].numel() // grids[0] // 16 * 16])
    choice = StripChoice(grids, stages, rng.randint(0, 5), prefetch, slots)
    got = kernels.experts(x, ids, gates, record, choice)
    assert_layer_close(got, twin(x, ids, gates, record), record.precision)
    sizes = *ids.shape, *record.sizes
    grouped = layer_choice.choose(*sizes, H100, form=form_of(record))
    assert same_bits(got, kernels.experts(x, ids, gates, record, grouped)), (module, sizes, choice)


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
