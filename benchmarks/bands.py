"""Race the choice of bands against no bands and other shares of the card, on narrow experts.

The limits in `band_choice.py` were not fitted to these shapes.
"""

import argparse
import functools
import statistics
from unittest import mock

import torch
from cases import Shape, Weights, random_batch, random_weights
from contenders import moefp8 as fp8_layer
from timing import quick_race

from moefp8 import kernels
from moefp8.kernels.runtime import launch
from moefp8.kernels.tuning import band_choice, heuristics

SHAPES = (
    Shape(128, 8, 4096, 256),
    Shape(160, 6, 5120, 384),
    Shape(192, 8, 6144, 128),
    Shape(256, 6, 4096, 512),
    Shape(320, 8, 3072, 256),
    Shape(384, 8, 7168, 128),
    Shape(512, 10, 2048, 256),
    Shape(96, 6, 2560, 896),
)
MEAN_ROWS = (24, 40, 56, 72, 88, 104, 120)
SHARES = (0.55, 0.62, 0.7, 0.78, 0.86)


def measure(w: Weights, tokens: int, skew: float) -> dict[str, float]:
    experts, top_k, hidden, inter = w.shape
    sms, layer = launch.multiprocessors(w.down.device), fp8_layer(w, tokens).as_record()
    choose = functools.partial(heuristics.choose_layer, tokens, top_k, experts, hidden, inter, sms)
    ways = {"pick": choose()}
    with mock.patch.object(band_choice, "pick", return_value=None):
        ways["no bands"] = first, _ = choose()
    down = ways["pick"][1]
    if not down.band:
        tile = band_choice.TALL
        down = heuristics.Choice(tile, sms, True, True, band=tile.tile_n, drops=True)
    ways |= {f"{share:.0%}": (first, down._replace(blocks=round(share * sms))) for share in SHARES}
    batches = [random_batch(w.shape, tokens, skew) for _ in range(2)]
    calls = {
        name: [functools.partial(kernels.experts, *batch, layer, way) for batch in batches]
        for name, way in ways.items()
    }
    if not torch.equal(calls["pick"][0](), calls["no bands"][0]()):
        raise AssertionError(f"bands change the result of {w.shape} at {tokens} tokens")
    return quick_race(calls)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--skew", type=float, default=0.0)
    args = parser.parse_args()
    torch.set_grad_enabled(False)
    print(f"{torch.cuda.get_device_name()}: microseconds")
    rows = []
    for shape in SHAPES:
        w = random_weights(shape)
        for tokens in (mean * shape.experts // shape.top_k for mean in MEAN_ROWS):
            rows.append(measure(w, tokens, args.skew))
            times = "  ".join(f"{name} {us:.0f}" for name, us in rows[-1].items())
            print(f"{tuple(shape)!s:<22}{tokens:>6}  {times}", flush=True)
            torch.cuda.empty_cache()
    rivals = {"no bands": lambda row: row["no bands"], "the best": lambda row: min(row.values())}
    for name, time in rivals.items():
        gains = [time(row) / row["pick"] for row in rows]
        mean, spread = statistics.geometric_mean(gains), f"{min(gains):.2f} to {max(gains):.2f}"
        print(f"speed over {name}: {mean:.3f} ({spread}) in {len(rows)} cells")


if __name__ == "__main__":
    main()
