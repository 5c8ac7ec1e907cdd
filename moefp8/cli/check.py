"""`moefp8 check`: which path runs here, and whether it is right."""

import argparse

import torch

from moefp8 import kernels
from moefp8.cli.devices import choose_device, describe_path
from moefp8.cli.selftest import self_test


def run(args: argparse.Namespace) -> int:
    for option, needed in (
        ("accuracy", "model"),
        ("tokens", "model"),
        ("text", "accuracy"),
        ("against", "accuracy"),
    ):
        if getattr(args, option) and not getattr(args, needed):
            raise ValueError(f"--{option} needs {'MODEL' if needed == 'model' else '--accuracy'}")
    device = choose_device(args.device)
    print(f"Device: {device}, with torch {torch.__version__}")
    print(f"Path:   {describe_path(device)}")
    print(f"Cache:  {kernels.cache_dir()}", flush=True)
    torch.manual_seed(0)

    # The checks of a model import transformers, which takes seconds.
    if args.accuracy:
        from moefp8.cli.check_accuracy import check_accuracy

        passed = check_accuracy(args)
    elif args.model:
        from moefp8.cli.check_layer import check_layer

        passed = check_layer(args, device)
    else:
        print("Self-test:")
        passed = self_test(device)
    if not passed:
        raise RuntimeError("the check FAILED: do not trust moefp8's results on this machine")
    return 0
