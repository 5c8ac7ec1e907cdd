"""`moefp8 convert`."""

import argparse

from moefp8.hf import convert


def run(args: argparse.Namespace) -> int:
    convert(
        args.model,
        args.destination,
        args.format or "fp8",
        args.exclude,
        linears=args.linears,
        revision=args.revision,
    )
    return 0
