"""The README's picture: each peer's speed beside moefp8's, in each cell of the layer's races."""

import hashlib
import math
from pathlib import Path

import score
from results import Cards

FORMATS = {"layer": "FP8", "mxfp4": "MXFP4"}
OURS = "#d1342f"
COLOURS = {
    score.FASTEST: "#222222",
    "DeepGEMM": "#2a6fbb",
    "vLLM": "#2e9b62",
    "FlashInfer": "#e08a1e",
    "Humming": "#8253b5",
    "BF16": "#8a8a8a",
}

Panels = dict[tuple[str, str], dict[str, dict[int, float]]]  # by card and title, peer and tokens


def panels(stored: dict[str, Cards]) -> Panels:
    """Speeds in per cent of moefp8's. A gap is a cell in which either side is out."""
    found: Panels = {}
    for name, weights in FORMATS.items():
        for card, rows in stored.get(name, {}).items():
            for row in sorted(rows, key=lambda row: (row["model"], row["tokens"])):
                lines = found.setdefault((card, f"{row['model']}, {weights}"), {})
                for peer in score.peers_in([row]) or [score.FASTEST]:
                    speed = 100 / (score.speed_up(row, peer) or math.nan)
                    lines.setdefault(peer, {})[row["tokens"]] = speed
    return found


def stamp(stored: dict[str, Cards]) -> str:
    """The picture holds this, so that it can be checked without drawing it."""
    return hashlib.sha256(repr(panels(stored)).encode()).hexdigest()


def draw(stored: dict[str, Cards], path: Path) -> None:
    from matplotlib.figure import Figure

    found = panels(stored)
    cards, titles = (list(dict.fromkeys(names)) for names in zip(*found, strict=True))
    figure = Figure((2.3 * len(titles), 2.4 * len(cards) + 0.6), layout="constrained")
    grid = figure.subplots(len(cards), len(titles), sharey=True, squeeze=False)
    legend = {}
    for (card, title), lines in found.items():
        panel = grid[cards.index(card), titles.index(title)]
        legend["moefp8"] = panel.axhline(100, color=OURS, linewidth=2)
        for peer, speeds in lines.items():
            (legend[peer],) = panel.plot(
                *zip(*speeds.items(), strict=True), ".-", color=COLOURS[peer]
            )
            if ahead := {tokens: speed for tokens, speed in speeds.items() if speed >= 100}:
                style = {"color": "black", "fillstyle": "none", "markersize": 9}
                (ring,) = panel.plot(*zip(*ahead.items(), strict=True), "o", **style)
                legend["moefp8 does not lead"] = ring
        panel.set_title(title, fontsize=10)
        panel.set_xscale("log")
        panel.set_xticks([1, 64, 4096], ["1", "64", "4,096"])
        panel.minorticks_off()
        panel.grid(alpha=0.25)
    for card, row in zip(cards, grid, strict=True):
        row[0].set_ylabel(f"{card}: speed, % of moefp8's")
    for panel in grid[-1]:
        panel.set_xlabel("tokens")
    grid[0, 0].set_ylim(0, 1.04 * grid[0, 0].get_ylim()[1])
    place = {"loc": "outside lower center", "ncols": len(legend), "frameon": False}
    figure.legend(legend.values(), legend.keys(), **place)
    figure.savefig(path, dpi=100, metadata={"Comment": stamp(stored)})
