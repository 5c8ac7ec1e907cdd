"""The entry point that vLLM calls in each of its processes, whether or not moefp8 is wanted.

So it only adds a name, and nothing that it finds or fails to find may stop vLLM.
"""

import functools
import logging
from typing import Any

from moefp8.serving import NAME

logger = logging.getLogger(f"vllm.{NAME}")  # vLLM's handlers show only its own loggers


class _Backends(dict):
    """Without `--moe-backend`, vLLM tries each of `items()`, and warns if all of them decline."""

    def items(self) -> Any:
        return [(name, experts) for name, experts in super().items() if name != NAME]


@functools.cache
def register() -> None:
    try:
        from vllm.platforms.interface import Platform

        others = Platform.get_moe_backends.__func__
    except (ImportError, AttributeError):
        logger.debug("This vLLM takes no MoE back ends from plugins. %s needs 0.35", NAME)
        return

    @functools.wraps(others)
    def get_moe_backends(*args: Any, **options: Any) -> Any:
        backends, experts = others(*args, **options), _experts_class()
        return backends if experts is None else _Backends(backends, **{NAME: experts})

    Platform.get_moe_backends = classmethod(get_moe_backends)


@functools.cache
def _experts_class() -> type | None:
    """Imported on first use, because it brings in all of vLLM's MoE code."""
    try:
        from moefp8.serving.experts import Moefp8Experts
    except Exception as error:  # another vLLM may have moved or changed anything
        logger.warning("The %s MoE back end does not fit this vLLM, and is off: %r", NAME, error)
        return None
    return Moefp8Experts
