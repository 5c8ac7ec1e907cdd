"""From the rows of a race to speed-ups."""

import collections
import math

from results import Row, cell_of

MAX_LAYER_ERROR = 0.08  # of the worst token, against float32 with unquantised activations
MAX_ROUNDED_ERROR = 0.09  # the same, where weights may be rounded to FP8 too
MAX_GEMM_ERROR = 5e-3  # of the worst row, against float32 on the same FP8 inputs
DECODE_TOKENS = 256
SMALL_ROWS = 64

FASTEST = "the fastest peer"
# Each peer's contenders, of which the fastest counts. A row may name the fastest peer's time alone.
PEERS = {
    "DeepGEMM": ("dg_contig", "dg_psum", "dg_masked", "deepgemm"),
    "vLLM": ("vllm",),
    "FlashInfer": ("colonels",),
    "Humming": ("hum_idx", "hum_grp", "humming"),
    "BF16": ("hf_bf16",),
}
ANY = ("fastest", *(name for names in PEERS.values() for name in names))


def is_right(row: Row, name: str) -> bool:
    limit = MAX_GEMM_ERROR if "layout" in row else row.get("max_error", MAX_LAYER_ERROR)
    limit = MAX_ROUNDED_ERROR if name == "moefp8_fp8" else limit
    return name in row.get("us", ()) and row.get("error", {}).get(name, 0) < limit


def time_of(row: Row, *names: str) -> float:
    """Of the fastest of these that was right, or NaN."""
    return min((row["us"][name] for name in names if is_right(row, name)), default=math.nan)


def speed_up(row: Row, peer: str = FASTEST, ours: str = "moefp8") -> float:
    """The peer's time over ours: 0 if we failed or were wrong, and NaN if only it did."""
    if not is_right(row, ours):
        return 0.0
    return time_of(row, *PEERS.get(peer, ANY)) / row["us"][ours]


def peers_in(rows: list[Row]) -> list[str]:
    return [peer for peer in PEERS if any(time_of(row, *PEERS[peer]) > 0 for row in rows)]


def regime(row: Row) -> str:
    if "layout" in row:
        return "decode" if row["layout"] == "masked" or row["rows"] <= SMALL_ROWS else "prefill"
    return "decode" if row["tokens"] <= DECODE_TOKENS else "prefill"


def faults(rows: list[Row]) -> list[str]:
    """Who failed or was wrong, where and why."""
    found = collections.defaultdict(list)
    for row in rows:
        if failure := row.get("failed"):
            found["the run", "failed" if failure is True else failure].append(row)
        for name in [name for name in row.get("error", ()) if not is_right(row, name)]:
            why = "wrong result" if name in row["us"] else row.get("failure", {}).get(name)
            found[name, why or "failed"].append(row)
    return [
        f"{name} is out in {len(cells)} of {len(rows)} cells, first at {cell_of(cells[0])}: "
        + why.splitlines()[0]
        for (name, why), cells in found.items()
    ]
