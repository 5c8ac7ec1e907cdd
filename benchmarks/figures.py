"""The stored results as Markdown. A section with no results is left out."""

import math
import statistics
from collections.abc import Iterable, Sequence

import score
from results import Cards, Row
from score import FASTEST

RACES = {
    "layer": ("The FP8 layer", ""),
    "mxfp4": ("The MXFP4 layer", "Activations are in FP8 for both."),
    "formats": (
        "BF16 operands",
        "In order, the weights are INT4 in groups of 32, of 128, and of 128 with zero points, "
        "NVFP4, MXFP4 and FP8.",
    ),
    "gemm": ("The bare GEMMs", "Decode is the masked cases, and dense ones of up to 64 rows."),
}
SERVED = ("batch 1", "batch 8", "batch 64", "prefill")
HEADLINE_MODEL = "qwen3-30b-a3b"


def number(value: float | None) -> str:
    if not value or math.isnan(value):
        return "none"
    return f"{value:,.0f}" if value >= 99.95 or isinstance(value, int) else f"{value:.1f}"


def table(head: Sequence[str], rows: Iterable[Sequence[object]], labels: int) -> str:
    """The first columns are `labels`, and the rest figures."""
    lines = ["| " + " | ".join(map(str, row)) + " |" for row in (head, *rows)]
    lines.insert(1, "|" + "---|" * labels + "--:|" * (len(head) - labels))
    return "\n".join(lines)


def ratios(
    rows: list[Row], peer: str, part: str | None = None, ours: str = "moefp8"
) -> list[float]:
    found = [score.speed_up(row, peer, ours) for row in rows if part in (None, score.regime(row))]
    return [ratio for ratio in found if not math.isnan(ratio)]


def mean(found: list[float]) -> str:
    if not found or not min(found):
        return "failed" if found else "none"
    return f"{statistics.geometric_mean(found):.2f} ({min(found):.2f})"


def standing(rows: list[Row], peer: str, ours: str = "moefp8") -> list[str]:
    every = ratios(rows, peer, None, ours)
    means = [mean(ratios(rows, peer, part, ours)) for part in ("decode", "prefill")]
    return [*means, f"{sum(ratio > 1 for ratio in every)} of {len(every)}"]


def rivals(rows: list[Row]) -> list[str]:
    peers = score.peers_in(rows)
    alone = len(peers) == 1 and not any("fastest" in row.get("us", ()) for row in rows)
    return peers if alone else [FASTEST, *peers]


def cell(row: Row | None) -> str:
    if row is None:
        return "not run"
    if not (ratio := score.speed_up(row)):
        return "**failed**"
    time = number(row["us"]["moefp8"])
    if math.isnan(ratio):
        return time
    return f"{time} ({ratio:.2f})" if ratio > 1 else f"**{time} ({ratio:.2f})**"


def by_tokens(cards: Cards) -> str:
    counts = sorted({row["tokens"] for rows in cards.values() for row in rows})
    lines = []
    for card, rows in cards.items():
        found = {(row["model"], row["tokens"]): row for row in rows}
        for model in dict.fromkeys(row["model"] for row in rows):
            lines.append([card, model, *(cell(found.get((model, n))) for n in counts)])
    return table(["Card", "Tokens", *map(number, counts)], lines, 2)


def by_shape(cards: Cards) -> str:
    found: dict[tuple, dict[str, Row]] = {}
    for card, rows in cards.items():
        for row in rows:
            shape = row["layout"], f"{row['groups']}x{row['rows']}", f"{row['n']}x{row['k']}"
            found.setdefault(shape, {})[card] = row
    lines = [[*shape, *(cell(each.get(card)) for card in cards)] for shape, each in found.items()]
    return table(["Layout", "Groups x rows", "N x K", *cards], lines, 3)


def race(name: str, cards: Cards) -> list[str]:
    title, note = RACES[name]
    lines = [[c, peer, *standing(rows, peer)] for c, rows in cards.items() for peer in rivals(rows)]
    if name == "formats":
        against = 'Humming, with `precision="fp8"`'
        raced = {c: rows for c, rows in cards.items() if "moefp8_fp8" in rows[0].get("error", ())}
        lines += [[c, against, *standing(rows, FASTEST, "moefp8_fp8")] for c, rows in raced.items()]
    summary = table(["Card", "Against", "Decode", "Prefill", "Leads in"], lines, 2)
    return [f"## {title}", note, summary, (by_shape if name == "gemm" else by_tokens)(cards)]


def models(cards: Cards) -> list[str]:
    fields = "tokens/s", "% of floor", "long tokens/s", "long first token, ms", "first answer, s"
    head = (
        "Card",
        "Model",
        "Tokens/s",
        "% of floor",
        "After 8,192 tokens",
        "Their prefill, ms",
        "First answer, s",
    )
    lines = [
        [card, row["model"], *(number(row.get(field)) for field in fields)]
        for card, rows in cards.items()
        for row in rows
    ]
    note = (
        "`generate` after `optimize`, at batch 1 after 128 tokens. The floor is reading a token's "
        "weights once. The first answer includes `torch.compile`, beside other models'."
    )
    if any(line[1] == "deepseek-v4-flash-8" for line in lines):
        note += " deepseek-v4-flash-8 has 8 of its 43 layers."
    return ["## Whole models", note, table(head, lines, 2)]


def generation(cards: Cards) -> list[str]:
    fields = [f"tokens/s at batch {batch}" for batch in (1, 8, 64)]
    lines = [
        [card, *(number(row.get(field)) for field in fields)] for card, (row,) in cards.items()
    ]
    head = "Card", "Tokens/s at batch 1", "8", "64"
    return ["## Batches", f"{HEADLINE_MODEL} through `generate`.", table(head, lines, 1)]


def served(cards: Cards) -> dict[tuple[str, str], tuple[Row, Row]]:
    """vLLM's own row and ours, for each card and format that has both."""
    pairs: dict[tuple[str, str], dict[str, Row]] = {}
    for card, rows in cards.items():
        for row in rows:
            if "failed" not in row:
                pairs.setdefault((card, row["format"].upper()), {})[row["backend"]] = row
    return {key: (rows["stock"], rows["moefp8"]) for key, rows in pairs.items() if len(rows) == 2}


def absent(pairs: dict[tuple[str, str], tuple[Row, Row]]) -> str:
    """The back ends that vLLM could not pick, in any of its runs."""
    names = sorted({name for stock, _ in pairs.values() for name in stock["absent"]})
    return f", with no {' or '.join(names)} installed" * bool(names)


def vllm(cards: Cards) -> list[str]:
    lines = []
    for kind, (stock, ours) in served(cards).items():
        lines.append([*kind, stock["experts"], *(number(stock[field]) for field in SERVED)])
        both = (f"{number(ours[field])} ({ours[field] / stock[field]:.2f})" for field in SERVED)
        lines.append([*kind, "moefp8", *both])
    head = "Card", "Weights", "Experts", "Batch 1", "8", "64", "Prefill, 4 x 2,048"
    note = (
        f"Tokens a second of {HEADLINE_MODEL}, with all but the experts in BF16"
        f"{absent(served(cards))}. vLLM's own batch 1 has been up to 9% faster in other runs."
    )
    return ["## In vLLM 0.35", note, table(head, lines, 3)]


def performance(stored: dict[str, Cards]) -> str:
    parts = []
    for name in (*RACES, "models", "generation", "vllm"):
        if cards := stored.get(name):
            own = {"models": models, "generation": generation, "vllm": vllm}.get(name)
            parts += own(cards) if own else race(name, cards)
            faults = [f"- {c}: `{f}`" for c, rows in cards.items() for f in score.faults(rows)]
            parts.append("\n".join(faults))
    return "\n\n".join(filter(None, parts))


def headline(stored: dict[str, Cards]) -> str:
    """The table has the cells of the picture."""
    lines = [
        [title, card, peer, *standing(rows, peer)]
        for name, title in (("layer", "FP8"), ("mxfp4", "MXFP4"))
        for card, rows in stored.get(name, {}).items()
        for peer in rivals(rows)
        if peer in (rivals(rows)[0], "BF16")
    ]
    parts = [table(["Weights", "Card", "Speed over", "Decode", "Prefill", "Leads in"], lines, 3)]
    speeds = [
        f"{number(row['tokens/s'])} tokens a second on an {card}"
        for card, rows in stored.get("models", {}).items()
        for row in rows
        if row["model"] == HEADLINE_MODEL and "failed" not in row
    ]
    if speeds:
        parts.append(f"Through `generate`, Qwen3-30B-A3B decodes {' and '.join(speeds)}.")
    if pairs := served(stored.get("vllm", {})):
        lines = [
            [*kind, stock["experts"], *(f"{ours[field] / stock[field]:.2f}" for field in SERVED)]
            for kind, (stock, ours) in pairs.items()
        ]
        head = "Card", "Weights", "Speed over", *map(str.capitalize, SERVED)
        parts.append(f"Qwen3-30B-A3B in vLLM 0.35, against its own experts{absent(pairs)}:")
        parts.append(table(head, lines, 3))
    return "\n\n".join(parts)
