"""Draw speed against tokens from the rows of `layer.py --json`. Needs matplotlib."""

import argparse
import json
import math
from pathlib import Path

import matplotlib.pyplot as plt

LINES = {
    "moefp8": (("moefp8",), {"color": "#d1342f", "linewidth": 2.4, "marker": "o"}),
    "DeepGEMM": (("dg_contig", "dg_psum", "dg_masked"), {"color": "#2a6fbb"}),
    "vLLM": (("vllm",), {"color": "#2e9b62"}),
    "FlashInfer": (("colonels",), {"color": "#e08a1e"}),
    "Humming": (("hum_idx", "hum_grp"), {"color": "#8253b5"}),
    "transformers BF16": (("hf_bf16",), {"color": "#8a8a8a"}),
}


def speed(row: dict, names: tuple[str, ...]) -> float:
    """Of the fastest of these, as a percentage of the floor's. NaN, a gap, if none of them ran."""
    return (
        100 * row["floor"] / min((row["us"][n] for n in names if n in row["us"]), default=math.nan)
    )


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("rows", type=Path)
    parser.add_argument("picture", type=Path)
    args = parser.parse_args()
    rows = json.loads(args.rows.read_text())
    models = list(dict.fromkeys(row["model"] for row in rows))
    figure, panels = plt.subplots(
        1, len(models), figsize=(3 * len(models), 3.5), sharey=True, squeeze=False
    )
    for panel, model in zip(panels[0], models, strict=True):
        cells = [row for row in rows if row["model"] == model]
        tokens = [row["tokens"] for row in cells]
        panel.axhline(100, color="black", linestyle="--", linewidth=1, label="the hardware's floor")
        for label, (names, style) in LINES.items():
            speeds = [speed(row, names) for row in cells]
            panel.plot(tokens, speeds, label=label, markersize=4, **style)
        panel.set(title=model, xscale="log", xlabel="tokens", ylim=(0, 105))
        panel.set_xticks(tokens[::2], map(str, tokens[::2]))
        panel.minorticks_off()
        panel.grid(alpha=0.25)
    panels[0][0].set_ylabel("speed, % of the floor's")
    handles, labels = panels[0][0].get_legend_handles_labels()
    figure.legend(handles, labels, loc="lower center", ncols=len(labels), frameon=False)
    figure.suptitle(f"One expert layer on an {rows[0]['card']}")
    figure.tight_layout(rect=(0, 0.07, 1, 1))
    figure.savefig(args.picture, dpi=110)


if __name__ == "__main__":
    main()
