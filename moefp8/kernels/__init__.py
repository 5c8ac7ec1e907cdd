"""The host side of the GPU kernels: choose a Spec, load its kernel, launch it."""

from moefp8.kernels.first_use import preload
from moefp8.kernels.grouped_contiguous import grouped_gemm, labelled_gemm
from moefp8.kernels.layer import experts, routed_experts
from moefp8.kernels.masked import masked_gemm
from moefp8.kernels.masked_layer import masked_experts
from moefp8.kernels.product import gemm
from moefp8.kernels.projection import empty_projections, project
from moefp8.kernels.rowwise import quantize, route
from moefp8.kernels.runtime.cache import cache_dir, precompile
from moefp8.kernels.runtime.memory import addressable, addressable_weight, empty_quantized
from moefp8.kernels.runtime.support import expands, path, run_on, why_not
from moefp8.kernels.summing import weighted_sum
from moefp8.kernels.tuning.catalogue import (
    all_specs,
    expert_specs,
    layer_specs,
    linear_specs,
    masked_specs,
    parallel_specs,
    router_specs,
    served_specs,
)

reads_mxfp4 = expands  # its name in version 0.2

__all__ = [
    "addressable",
    "addressable_weight",
    "all_specs",
    "cache_dir",
    "empty_projections",
    "empty_quantized",
    "expands",
    "expert_specs",
    "experts",
    "gemm",
    "grouped_gemm",
    "labelled_gemm",
    "layer_specs",
    "linear_specs",
    "masked_experts",
    "masked_gemm",
    "masked_specs",
    "parallel_specs",
    "path",
    "precompile",
    "preload",
    "project",
    "quantize",
    "reads_mxfp4",
    "route",
    "routed_experts",
    "router_specs",
    "run_on",
    "served_specs",
    "weighted_sum",
    "why_not",
]
