"""Turn the rows of a race into speed-ups. Usage: python score.py RESULTS.json"""

import json
import statistics
import sys

MAX_LAYER_ERROR = 0.08  # of the worst token, against float32 with unquantised activations
MAX_GEMM_ERROR = 5e-3  # of the worst row, against float32 on the same FP8 inputs
DECODE_TOKENS = 256
SMALL_ROWS = 64


def is_right(row: dict, name: str) -> bool:
    limit = MAX_GEMM_ERROR if "layout" in row else MAX_LAYER_ERROR
    return name in row["us"] and row["error"][name] < limit


def peers_in(row: dict) -> list[str]:
    return [name for name in row["error"] if not name.startswith(("moefp8", "shim"))]


def speed_up(row: dict, peers: list[str] | None = None, ours: str = "moefp8") -> float:
    """The fastest peer's time over ours. 0 if either side failed or was wrong, or no peer ran."""
    peers = peers or peers_in(row)
    if not peers or not all(is_right(row, name) for name in (ours, *peers)):
        return 0.0
    return min(row["us"][name] for name in peers) / row["us"][ours]


def regime(row: dict) -> str:
    if "layout" in row:
        return "decode" if row["layout"] == "masked" or row["rows"] <= SMALL_ROWS else "prefill"
    return "decode" if row["tokens"] <= DECODE_TOKENS else "prefill"


def summary(
    rows: list[dict], peers: list[str] | None = None, ours: str = "moefp8"
) -> tuple[float, float]:
    """(geometric mean, worst) of the speed-ups."""
    ratios = [speed_up(row, peers, ours) for row in rows]
    worst = min(ratios, default=0.0)
    return statistics.geometric_mean(ratios) if worst else 0.0, worst


def report(rows: list[dict]) -> None:
    def line(title: str, cells: list[dict], *sides: object) -> None:
        if cells:
            mean, worst = summary(cells, *sides)
            print(f"{title}: {mean:.2f}x over {len(cells)} cells, worst {worst:.2f}x")

    def having(*names: str) -> list[dict]:
        return [row for row in rows if peers_in(row) and set(names) <= set(row["error"])]

    peers = ", ".join(sorted({name for row in rows for name in peers_in(row)}))
    for part in ("decode", "prefill", "all"):
        cells = [row for row in having("moefp8") if part in ("all", regime(row))]
        line(f"{part}, against the fastest of {peers}", cells)
    line("against hf_bf16", having("moefp8", "hf_bf16"), ["hf_bf16"])
    line("against moefp8_fp8", having("moefp8", "moefp8_fp8"), ["moefp8_fp8"])
    for layout in ("contig", "masked"):
        shim, peer = f"shim_{layout}", f"dg_{layout}"
        line(f"{shim} against {peer}", having(shim, peer), [peer], shim)


if __name__ == "__main__":
    with open(sys.argv[1]) as file:
        report(json.load(file))
