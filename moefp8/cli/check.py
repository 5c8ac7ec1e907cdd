"""`moefp8 check`: which path runs here, and whether it is right."""

import argparse
import sys

import torch

from moefp8 import kernels
from moefp8.cli.devices import choose_device, describe_path, describe_precisions
from moefp8.core.formats import format_named
from moefp8.diagnostics.gemm_report import report
from moefp8.diagnostics.selftest import self_test
from moefp8.kernels.config.spec import Epilogue
from moefp8.kernels.runtime import launch, support
from moefp8.kernels.tuning import blackwell_choice


def run(args: argparse.Namespace) -> int:
    for option, needed in (
        ("accuracy", "model"),
        ("tokens", "model"),
        ("expert_memory", "model"),
        ("exclude", "model"),
        ("revision", "model"),
        ("text", "accuracy"),
        ("against", "accuracy"),
    ):
        if getattr(args, option) and not getattr(args, needed):
            flag = option.replace("_", "-")
            raise ValueError(f"--{flag} needs {'MODEL' if needed == 'model' else '--accuracy'}")
    if args.tokens and args.accuracy:
        print("moefp8: --tokens has no effect with --accuracy: it times nothing", file=sys.stderr)
    if args.expert_memory and args.accuracy:
        print("moefp8: --expert-memory has no effect with --accuracy", file=sys.stderr)
    device = choose_device(args.device)
    print(f"Device: {device}, with torch {torch.__version__}")
    print(f"Path:   {describe_path(device)}")
    print(f"Cache:  {kernels.cache_dir()}", flush=True)
    if not (args.precision or kernels.why_not(device, "bf16")):
        print("Precision, unless asked:", *describe_precisions(device), sep="\n  ", flush=True)
    torch.manual_seed(0)

    # The checks of a model import transformers, which takes seconds.
    if args.accuracy:
        from moefp8.cli.check_accuracy import check_accuracy

        passed = check_accuracy(args)
    elif args.model:
        from moefp8.cli.check_layer import check_layer

        passed = check_layer(args, device)
    else:
        # First, since a trap in the self-test would end this process's GPU work.
        blackwell_passed = _check_blackwell(device)
        print("Self-test:")
        passed = self_test(
            device, target=format_named(args.format or "fp8"), precision=args.precision
        )
        if passed and not blackwell_passed:
            raise RuntimeError(f"the Blackwell loop FAILED: leave {support.SWITCH} unset")
    if not passed:
        raise RuntimeError("the check FAILED: do not trust moefp8's results on this machine")
    return 0


def _check_blackwell(device: torch.device) -> bool:
    """On a card that can run the Blackwell loop, test all of it, whether or not it is selected."""
    if kernels.why_not(device) or "blackwell" not in support.LOOPS[support.path(device).arch]:
        return True
    print("The Blackwell loop's authors have no such card. Please send them all of this report.")
    outs = launch.FLOAT_NAMES.values()
    return report(
        [spec for out in outs for spec in blackwell_choice.variants(Epilogue(out))], device
    )
