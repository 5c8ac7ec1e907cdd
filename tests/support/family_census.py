"""Takes a tiny model of each family through every way in. Run it to rewrite docs/families.md.

Each step raises AssertionError if its result is wrong.
"""

import contextlib
import copy
import re
import tempfile
import warnings
from pathlib import Path
from typing import NamedTuple

import torch
import transformers
from helpers import same_bits
from tiny_families import all_families, saved_family, text_logits
from tiny_models import expert_layers, typical_error

import moefp8
from moefp8.hf.experts import find_experts
from moefp8.hf.experts.callers import Call

PAGE = Path(__file__).parents[2] / "docs" / "families.md"
TABLE = re.compile(r"(?<=<!-- census -->\n).*(?=<!-- end of census -->)", re.DOTALL)
REFUSED, REPLACED, KEPT = "refused", "replaced", "the model's own"
# What these families computed, or how they held it, was another thing in transformers 5.17.
OLDEST = {"aria": REFUSED, "longcat_flash": REFUSED, "jamba": KEPT}
FP8_COST = 0.11  # of the relative error of 9 rows in 10. Four roundings give about 6.5%
GAINS = (1, 8)  # of a layer's input: the first shows the activation's shape, the second a clamp


class Row(NamedTuple):
    """What the docs say of a family."""

    experts: str
    routers: str


def calls_of(model, names):
    """The arguments of each of these modules' last call, if the text reaches it."""
    calls = {}

    def record(name):
        return lambda module, args, options: calls.update({name: (args, options)})

    with contextlib.ExitStack() as hooks:
        for name in names:
            module = model.get_submodule(name)
            hooks.enter_context(module.register_forward_pre_hook(record(name), with_kwargs=True))
        text_logits(model)
    assert calls, "none of them ran"
    return calls


def worst_tenth(got, expected):
    got, expected = (t[0] if isinstance(t, tuple) else t for t in (got, expected))
    assert (got.shape, got.dtype) == (expected.shape, expected.dtype)
    assert got.isfinite().all()
    sizes = expected.float().norm(dim=-1).clamp_min(1e-9)
    return ((got.float() - expected.float()).norm(dim=-1) / sizes).quantile(0.9).item()


@torch.no_grad()
def check_swap(original, swapped):
    """Each layer gives what the original's does for the same tokens, and nothing else changed.

    Logits would say less: rounding sends some tokens to other experts, and that adds up fast.
    """
    forms = find_experts(original)
    assert expert_layers(swapped).keys() == forms.keys()
    inside, state = tuple(f"{name}." for name in forms), swapped.state_dict()
    others = {key: t for key, t in original.state_dict().items() if not key.startswith(inside)}
    assert [key for key in others if not same_bits(state[key], others[key])] == []

    # Llama 4's experts get other arguments after the swap, so its blocks are compared.
    sites = [n.rpartition(".")[0] if f.call is Call.DENSE else n for n, f in forms.items()]
    for name, ((x, *rest), _) in calls_of(original, sites).items():
        for gain in GAINS:
            got, expected = (m.get_submodule(name)(x * gain, *rest) for m in (swapped, original))
            assert worst_tenth(got, expected) < FP8_COST, f"{name}, with its input times {gain}"


def spread(result):
    """A router's gates as [tokens, experts], and its other result."""
    if len(result) == 2:  # Llama 4's
        if not isinstance(result[0], tuple):
            return result[0].float(), result[1]
        result = (result[1], *result[0])
    logits, gates, ids = result if result[0].is_floating_point() else result[::-1]
    return torch.zeros_like(logits).float().scatter_add(1, ids.long(), gates.float()), logits


@torch.no_grad()
def check_routers(swapped, routed):
    """Each router gives the original's logits, and its gates but for ties and their rounding."""
    names = [name for name, module in routed.named_modules() if "forward" in vars(module)]
    names = [name for name in names if name.endswith((".gate", ".router"))]
    assert len(names) == len(expert_layers(routed))
    for name, (args, options) in calls_of(swapped, names).items():
        got, expected = (spread(m.get_submodule(name)(*args, **options)) for m in (routed, swapped))
        assert same_bits(got[1], expected[1]), name
        close = torch.isclose(got[0], expected[0], rtol=0.02, atol=0).all(1)
        assert close.float().mean() > 0.8, name
    for name, (args, _) in calls_of(routed, expert_layers(routed)).items():
        assert args[1].dtype == torch.int32, name


def check_files(swapped, source, folder):
    """Loading, converting and saving each give the swapped model's weights, bit for bit."""
    moefp8.convert(source, folder / "converted", verbose=False)
    swapped.save_pretrained(folder / "saved")
    expected = swapped.state_dict()
    for way in (source, folder / "converted", folder / "saved"):
        model = moefp8.from_pretrained(way)
        state = model.state_dict()
        assert state.keys() == expected.keys(), way.name
        assert [key for key in state if not same_bits(state[key], expected[key])] == [], way.name
        assert settings_of(model) == settings_of(swapped), way.name
    # Not the same bits: Jamba orders a product in another way if a quantiser loaded it.
    assert typical_error(text_logits(model), text_logits(swapped)) < 0.05


def settings_of(model):
    layers = expert_layers(model).items()
    return {name: (layer.activation, layer.norm_eps, layer.norm_first) for name, layer in layers}


def describe(layer):
    """The layer's options, as one would pass them."""
    assert layer.fused
    text = "SwiGLU" if layer.activation is None else f"`{layer.activation}`"
    text += ", biases" if layer.down_proj_bias is not None else ""
    return text + (", norm" if layer.norm_weight is not None else "")


def examine(family, folder):
    original = saved_family(family, folder / "bf16")
    try:
        swapped = moefp8.replace_experts(copy.deepcopy(original))
    except ValueError:
        return Row(REFUSED, "")
    check_swap(original, swapped)
    check_files(swapped, folder / "bf16", folder)
    experts = describe([*expert_layers(swapped).values()][-1])
    try:
        routed = moefp8.replace_routers(copy.deepcopy(swapped))
    except ValueError:
        return Row(experts, KEPT)
    check_routers(swapped, routed)
    return Row(experts, REPLACED)


def table(rows, version):
    """Families that are alike share a line."""
    alike = {}
    for family, row in sorted(rows.items()):
        alike.setdefault(row, []).append(family)
    order = sorted(alike, key=lambda row: (row.experts == REFUSED, -len(alike[row]), alike[row]))
    swapped = [row for row in rows.values() if row.experts != REFUSED]
    replaced = [row for row in swapped if row.routers == REPLACED]
    lines = [
        f"Of the {len(rows)} families in transformers {version}, {len(swapped)} run fused, and "
        f"`replace_routers` covers {len(replaced)}.",
        "",
        "| Experts | Routers | Families |",
        "|---|---|---|",
        *(f"| {row.experts} | {row.routers} | {', '.join(alike[row])} |" for row in order),
    ]
    return "\n".join(lines) + "\n"


def documented():
    """The rows in the docs, and the release of transformers that they are for."""
    text = TABLE.search(PAGE.read_text())[0]
    lines = re.findall(r"^\| (.*) \| (.*) \| (.*) \|$", text, re.MULTILINE)[1:]
    rows = {name: Row(*cells) for *cells, names in lines for name in names.split(", ")}
    return rows, re.search(r"transformers ([\d.]+),", text)[1]


def installed_version():
    return ".".join(transformers.__version__.split(".")[:2])


def main():
    transformers.logging.set_verbosity_error()
    transformers.logging.disable_progress_bar()
    rows = {}
    for family in all_families():
        with tempfile.TemporaryDirectory() as folder, warnings.catch_warnings(action="ignore"):
            rows[family] = examine(family, Path(folder))
        print(family, *rows[family], sep=" | ", flush=True)
    PAGE.write_text(TABLE.sub(lambda _: table(rows, installed_version()), PAGE.read_text()))


if __name__ == "__main__":
    main()
