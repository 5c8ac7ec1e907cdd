"""`moefp8 precompile`: every kernel that a model can ask for, from its config alone."""

import argparse

import torch
from tqdm.auto import tqdm

from moefp8 import kernels
from moefp8.cli.expecting import formats_of, forms_of
from moefp8.core import checks
from moefp8.core.formats import BLOCK_FP8
from moefp8.hf.layout import ModelLayout
from moefp8.hf.source import Source, skeleton
from moefp8.kernels.runtime import support


def run(args: argparse.Namespace) -> int:
    loop = support.loop_for(args.arch)
    path = support.Path(args.arch, loop)
    source = Source(args.model, {"revision": args.revision})
    config = source.config()[0]
    dtype = getattr(torch, args.dtype) if args.dtype else config.dtype
    if dtype not in checks.FLOATS:
        dtype = torch.bfloat16
    specs = kernels.router_specs()
    model, expected = skeleton(config), source.expected()
    for name, form in forms_of(source, ModelLayout(model), args.exclude).items():
        formats = formats_of(expected, args.format, name, form)
        if not args.format:  # a quantised checkpoint may leave some layers in floats
            formats.append(BLOCK_FP8)
        for own in formats:
            layer = form.build(model.get_submodule(name), own, precision=args.precision)
            layer.precision = args.precision or path.usual_precision(own, layer.fused)
            for needed in (kernels.layer_specs, kernels.parallel_specs, kernels.served_specs):
                specs += needed(layer.as_record(), dtype, loop)
    if expected.fp8:  # attention and dense layers may be FP8 too
        specs += kernels.linear_specs(dtype, loop)
    specs = [spec for spec in dict.fromkeys(specs) if support.has_kernel(spec, args.arch)]

    with tqdm(desc="Compiling", total=len(specs), unit="kernel") as bar:
        kernels.precompile(specs, args.arch, lambda done, total: bar.update(done - bar.n))
    name = str(dtype).removeprefix("torch.")
    print(f"{len(specs)} kernels for {args.model} in {name} are in {kernels.cache_dir()}")
    return 0
