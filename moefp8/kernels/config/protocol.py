"""The numbers of the GEMM's barrier protocol, which the kernel and the tests' model of it share."""

from typing import NamedTuple

from moefp8.kernels.config.spec import WARP, GemmSpec

TOKEN_WARPS = 2  # with the scheduler and the weight loader, they make up the producer warpgroup
LOOKAHEAD = 4  # stages before a tile's end at which the next is claimed: late, to balance the load


class Arrivals(NamedTuple):
    """What completes one phase of each barrier."""

    stage_full: int
    stage_empty: int
    mail_full: int
    mail_empty: int


def weight_scale_lanes(spec: GemmSpec) -> int:
    """Planes come with the codes."""
    return 0 if spec.staging.planes else 2 * spec.depth


def weight_copy_lanes(spec: GemmSpec) -> int:
    """The lanes of the weight loader that copy anything, and so arrive when that has landed."""
    return WARP if spec.loop == "portable" else weight_scale_lanes(spec)


def tokens_by_tma(spec: GemmSpec) -> bool:
    return not spec.gather and spec.loop != "portable"


def arrivals(spec: GemmSpec) -> Arrivals:
    leaders = 1 + tokens_by_tma(spec)  # the lanes that note the tile or start a TMA
    return Arrivals(
        stage_full=leaders + weight_copy_lanes(spec) + TOKEN_WARPS * WARP,
        stage_empty=spec.cluster * spec.math_warps,
        mail_full=1,
        mail_empty=spec.cluster * (1 + TOKEN_WARPS),
    )


class TensorArrivals(NamedTuple):
    """The same for the barriers that the Blackwell loop adds."""

    peer_full: int
    buffer_full: int
    buffer_empty: int


def tensor_arrivals(spec: GemmSpec) -> TensorArrivals:
    return TensorArrivals(peer_full=1, buffer_full=1, buffer_empty=spec.cluster * spec.math_warps)
