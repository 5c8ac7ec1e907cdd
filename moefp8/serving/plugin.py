"""The entry point that vLLM calls in each of its processes, whether or not moefp8 is wanted.

So it only adds a name. The rest is imported, and changes vLLM, once somebody asks for that name.
"""

import functools
import logging
from typing import Any

from moefp8.serving import KNOWN_VLLM, NAME

logger = logging.getLogger(f"vllm.{NAME}")  # vLLM's handlers show only its own loggers


class _Backends(dict):
    """Ours is there only when it is asked for. Without `--moe-backend`, vLLM tries `items()`."""

    def __contains__(self, name: object) -> bool:
        return self.get(name) is not None

    def get(self, name: object, default: Any = None) -> Any:
        return load() if name == NAME else super().get(name, default)


@functools.cache
def register() -> None:
    try:
        from vllm.platforms.interface import Platform
        from vllm.v1.worker.worker_base import WorkerBase

        others, start = Platform.get_moe_backends.__func__, WorkerBase.__init__
    except (ImportError, AttributeError):
        logger.debug("This vLLM takes no MoE back ends from plugins. %s needs 0.35", NAME)
        return

    @functools.wraps(others)
    def get_moe_backends(*args: Any, **options: Any) -> Any:
        return _Backends(others(*args, **options))

    @functools.wraps(start)
    def start_worker(worker: Any, *args: Any, **options: Any) -> None:
        """A worker is handed a config that another process has checked, and never asks."""
        start(worker, *args, **options)
        config = getattr(worker, "vllm_config", None)
        parts = (getattr(config, part, None) for part in ("kernel_config", "speculative_config"))
        if any(getattr(part, "moe_backend", None) == NAME for part in parts):
            load()

    Platform.get_moe_backends = classmethod(get_moe_backends)
    WorkerBase.__init__ = start_worker


@functools.cache
def load() -> type:
    """Put the back end in place, and return the class of its experts."""
    import vllm

    tested = " and ".join(KNOWN_VLLM)
    try:
        from moefp8.serving import choice, experts

        choice.install()
    except Exception as error:  # another vLLM may have moved or changed anything
        raise ValueError(
            f"The {NAME} MoE back end is made for vLLM {tested}, and does not fit vLLM "
            f"{vllm.__version__}: {error!r}"
        ) from error
    if ".".join(vllm.__version__.split(".")[:2]) not in KNOWN_VLLM:
        logger.warning("%s has been tested only with vLLM %s", NAME, tested)
    return experts.Moefp8Experts
