"""DeepGEMM's Hopper FP8 calls, with its signatures and layouts, on moefp8's kernels.

`compiled_dims`, `disable_ue8m0_cast` and `ensure_zero_padding` change no result on Hopper in
DeepGEMM either. An option that would, and that moefp8 lacks, raises NotImplementedError.
"""

import importlib.util
import sys
import warnings
from collections.abc import Sequence
from types import ModuleType
from typing import Any

import torch
from torch import Tensor

from moefp8 import ops
from moefp8.core import checks, constants
from moefp8.core.constants import SCALE_BLOCK, blocks
from moefp8.core.formats.fp8 import FP8Tensor, Pair, checked_fp8
from moefp8.kernels.runtime import launch
from moefp8.kernels.runtime.memory import ALIGNMENT
from moefp8.matmul import multiply
from moefp8.reference import LABEL_BLOCK

Recipe = Sequence[int] | None  # how many rows of a, rows of b and channels share a scale
_RECIPE, _RECIPE_A, _RECIPE_B = (1, SCALE_BLOCK, SCALE_BLOCK), (1, SCALE_BLOCK), (SCALE_BLOCK,) * 2

_SUBMODULES = ("deep_gemm.utils", "deep_gemm.utils.layout", "deep_gemm.utils.math")
_real: Any = None  # DeepGEMM itself, if `install` found it

ceil_div, align = constants.ceil_div, constants.round_up


def fp8_gemm_nt(
    a: Pair,
    b: Pair,
    d: Tensor,
    c: Tensor | None = None,
    recipe: Recipe = None,
    recipe_a: Recipe = None,
    recipe_b: Recipe = None,
    compiled_dims: str = "nk",
    disable_ue8m0_cast: bool = False,
) -> None:
    """d [M, N] = a [M, K] @ b [N, K].T"""
    _check_recipes(recipe, recipe_a, recipe_b)
    if c is not None:
        raise NotImplementedError("c must be None: moefp8 does not accumulate into a result")
    a = checked_fp8("a", a, ("M", "K"), weight=False)
    b = checked_fp8("b", b, ("N", a.data.shape[1]), weight=True, device=a.data.device)
    multiply(ops.gemm, a, b, _result(d, a, b))


def m_grouped_fp8_gemm_nt_contiguous(
    a: Pair,
    b: Pair,
    d: Tensor,
    grouped_layout: Tensor,
    recipe: Recipe = None,
    recipe_a: Recipe = None,
    recipe_b: Recipe = None,
    compiled_dims: str = "nk",
    disable_ue8m0_cast: bool = False,
    use_psum_layout: bool = False,
    ensure_zero_padding: bool = True,
    expected_m_for_psum_layout: int | None = None,
) -> None:
    """Row m of d [M, N] is row m of a [M, K] times b[grouped_layout[m]] in [E, N, K].

    Each group starts at a multiple of 128 rows. Its padding is labelled -1, and is not written.
    """
    _check_recipes(recipe, recipe_a, recipe_b)
    if use_psum_layout or expected_m_for_psum_layout is not None:
        raise NotImplementedError(
            "use_psum_layout is not supported: label each row, or give unpadded groups and their "
            "ends to moefp8.grouped_gemm"
        )
    a = checked_fp8("a", a, ("M", "K"), weight=False)
    b = checked_fp8("b", b, ("E", "N", a.data.shape[1]), weight=True, device=a.data.device)
    checks.tensor("grouped_layout", grouped_layout, (torch.int32,), a.data.shape[:1], a.data.device)
    multiply(ops.labelled_gemm, a, b, _result(d, a, b), (grouped_layout,))


def m_grouped_fp8_gemm_nt_masked(
    a: Pair,
    b: Pair,
    d: Tensor,
    masked_m: Tensor,
    expected_m: int,
    recipe: Recipe = None,
    recipe_a: Recipe = None,
    recipe_b: Recipe = None,
    compiled_dims: str = "nk",
    disable_ue8m0_cast: bool = False,
) -> None:
    """The first `masked_m[e]` rows of d[e] are those of a[e] in [E, M, K] times b[e]."""
    _check_recipes(recipe, recipe_a, recipe_b)
    a = checked_fp8("a", a, ("E", "M", "K"), weight=False)
    experts, _, k = a.data.shape
    b = checked_fp8("b", b, (experts, "N", k), weight=True, device=a.data.device)
    checks.tensor("masked_m", masked_m, (torch.int32,), (experts,), a.data.device)
    checks.integer("expected_m", expected_m, 0)
    multiply(ops.masked_gemm, a, b, _result(d, a, b), (masked_m,), (expected_m,))


fp8_m_grouped_gemm_nt_masked = m_grouped_fp8_gemm_nt_masked


def _result(d: Tensor, a: FP8Tensor, b: FP8Tensor) -> Tensor:
    return checks.output("d", d, (*a.data.shape[:-1], b.data.shape[-2]), a.data.device)


def _check_recipes(recipe: Recipe, recipe_a: Recipe, recipe_b: Recipe) -> None:
    _only("recipe", recipe, _RECIPE)
    _only("recipe_a", recipe_a, _RECIPE_A)
    _only("recipe_b", recipe_b, _RECIPE_B)


def _only(name: str, recipe: Recipe, *supported: tuple[int, ...]) -> None:
    if recipe is not None and tuple(recipe) not in supported:
        needed = " or ".join(map(str, supported))
        raise NotImplementedError(f"{name} must be {needed} in moefp8, got {recipe}")


def transform_sf_into_required_layout(
    sf: Tensor,
    mn: int,
    k: int,
    recipe: Sequence[int],
    num_groups: int | None = None,
    is_sfa: bool | None = None,
    disable_ue8m0_cast: bool = False,
    psum_layout: Tensor | None = None,
) -> Tensor:
    """The layout that DeepGEMM returns on Hopper. moefp8's GEMMs take scales with any strides."""
    _only("recipe", recipe, _RECIPE, _RECIPE_A, _RECIPE_B)
    if psum_layout is not None:
        raise NotImplementedError("psum_layout is not supported")
    if (is_sfa is None) == (len(recipe) == len(_RECIPE)):
        raise ValueError(
            f"is_sfa must be given for a recipe of three sizes and only then, got {is_sfa} for "
            f"{recipe}"
        )
    per_row = is_sfa or tuple(recipe) == _RECIPE_A
    groups = () if num_groups is None else (num_groups,)
    checks.tensor("sf", sf, (torch.float32,), (*groups, mn if per_row else blocks(mn), blocks(k)))
    return get_mn_major_tma_aligned_tensor(sf) if per_row else sf


def get_tma_aligned_size(x: int, element_size: int) -> int:
    checks.integer("element_size", element_size, 1)
    if ALIGNMENT % element_size:
        raise ValueError(f"element_size must divide {ALIGNMENT}, got {element_size}")
    return align(x, ALIGNMENT // element_size)


def get_mn_major_tma_aligned_tensor(sf: Tensor) -> Tensor:
    """Scales [..., MN, blocks], column-major with aligned columns: `sf` itself if it is so."""
    *lead, mn, width = checks.tensor("sf", sf, (torch.float32,), ("...", "MN", "blocks")).shape
    padded = get_tma_aligned_size(mn, sf.element_size())
    target = sf.new_empty((*lead, width, padded)).mT[..., :mn, :]
    return sf if sf.stride() == target.stride() else target.copy_(sf)


def get_mk_alignment_for_contiguous_layout() -> int:
    return LABEL_BLOCK


get_m_alignment_for_contiguous_layout = get_mk_alignment_for_contiguous_layout
get_k_alignment_for_contiguous_layout = get_mk_alignment_for_contiguous_layout


def get_theoretical_mk_alignment_for_contiguous_layout(expected_m: int | None = None) -> int:
    return LABEL_BLOCK


def set_mk_alignment_for_contiguous_layout(new_value: int) -> None:
    if new_value != LABEL_BLOCK:
        raise NotImplementedError(f"the alignment must be {LABEL_BLOCK} in moefp8, got {new_value}")


def get_num_sms() -> int:
    return launch.multiprocessors(torch.device("cuda", torch.cuda.current_device()))


def set_num_sms(new_num_sms: int) -> None:
    """Keep all of moefp8's GEMMs to this many multiprocessors. 0 means all of them."""
    if new_num_sms != 0:
        checks.integer("new_num_sms", new_num_sms, 2)  # some kernels run as pairs of blocks
    if _real is not None:
        _real.set_num_sms(new_num_sms)
    launch.limit_multiprocessors(new_num_sms or None)


def set_pdl(new_enable_pdl: bool) -> None:
    """A hint for speed. moefp8 decides for itself which of its launches overlap."""
    if hasattr(_real, "set_pdl"):
        _real.set_pdl(new_enable_pdl)


def install() -> None:
    """Make `import deep_gemm` give this module, in this process.

    If DeepGEMM is installed, the names that this module lacks are still DeepGEMM's.
    """
    global _real
    this, loaded = sys.modules[__name__], sys.modules.get("deep_gemm")
    if loaded is this:
        return
    if hasattr(loaded, "fp8_gemm_nt"):
        raise RuntimeError("deep_gemm is already imported: call install() before anything uses it")
    _real = _import_real(besides=getattr(loaded, "__file__", None))
    sys.modules["deep_gemm"] = this
    for name in _SUBMODULES:
        module = sys.modules.setdefault(name, this)
        for helper in vars(module).keys() & globals().keys():
            if getattr(globals()[helper], "__module__", None) == __name__:
                setattr(module, helper, globals()[helper])


def _import_real(besides: str | None) -> ModuleType | None:
    """DeepGEMM, even if the file `besides`, which calls `install`, hides it on the path."""
    specs = (f.find_spec("deep_gemm", [entry]) for f in sys.meta_path for entry in sys.path)
    packages = (spec for spec in specs if spec and spec.submodule_search_locations)
    spec: Any = next((spec for spec in packages if spec.origin not in (None, besides)), None)
    if spec is None:
        return None
    module = sys.modules["deep_gemm"] = importlib.util.module_from_spec(spec)
    try:
        spec.loader.exec_module(module)
    except Exception as error:  # such as a build for another CUDA, which our GEMMs do not need
        warnings.warn(
            f"{spec.origin} failed, so only moefp8's calls exist: {error!r}", stacklevel=3
        )
        return None
    return module


def __getattr__(name: str) -> Any:
    if _real is not None and hasattr(_real, name):
        return getattr(_real, name)
    if name in ("utils", "layout", "math"):  # DeepGEMM's submodules repeat its helpers
        return sys.modules[__name__]
    raise AttributeError(f"moefp8.deep_gemm has only DeepGEMM's FP8 'nt' GEMMs, and no {name!r}")
