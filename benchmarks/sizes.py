"""Which model fits which card, from configs. Prints the table of docs/recipes.md."""

from sections.generation import QWEN3_30B_A3B
from sections.models import MODELS
from transformers import AutoConfig

from moefp8 import format_named
from moefp8.hf.experts import WEIGHTS, find_experts
from moefp8.hf.source import skeleton

CARDS = {24: "RTX 4090", 32: "RTX 5090", 48: "L40S", 80: "H100", 96: "RTX PRO 6000"}
CARDS |= {141: "H200", 180: "B200"}
WEIGHTS_SHARE = 0.9
COLUMNS = {"FP8": "fp8", "INT4, NVFP4": "nvfp4", "MXFP4": "mxfp4"}
SHAPES = {  # with no settings, transformers' defaults are that model's
    "gpt-oss-20b": MODELS["gpt-oss-20b"][:2],
    "Qwen3-30B-A3B": ("qwen3_moe", QWEN3_30B_A3B),
    "Qwen3.5-35B-A3B": ("qwen3_5_moe", {}),
    "Qwen3-Next-80B": ("qwen3_next", {}),
    "gpt-oss-120b": ("gpt_oss", {}),
    "MiniMax-M2": ("minimax_m2", {}),
    "DeepSeek-V4-Flash": ("deepseek_v4", {}),
}


def weights(kind: str, settings: dict) -> tuple[int, int]:
    """How many are quantised, and how many are not."""
    model = skeleton(AutoConfig.for_model(kind, **settings))
    experts = sum(
        weight.numel()
        for name, form in find_experts(model).items()
        for leaf in WEIGHTS
        for weight in form.weights_of(model.get_submodule(name), leaf)
    )
    return experts, model.num_parameters() - experts


def cell(experts: int, others: int, format: str) -> str:
    size = experts * format_named(format).bits / 8 + 2 * others
    fitting = (f": {card}" for gb, card in CARDS.items() if size <= WEIGHTS_SHARE * gb * 1e9)
    return f"{size / 1e9:.0f}{next(fitting, '')}"


def table() -> str:
    rows = [["Model", *COLUMNS]]
    for name, shape in SHAPES.items():
        counts = weights(*shape)
        rows.append([name, *(cell(*counts, format) for format in COLUMNS.values())])
    head, *lines = (f"| {' | '.join(row)} |" for row in rows)
    return "\n".join([head, "|---" * len(rows[0]) + "|", *lines])


if __name__ == "__main__":
    print(table())
