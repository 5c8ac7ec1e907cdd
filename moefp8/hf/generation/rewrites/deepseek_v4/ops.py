"""Each operation runs its kernels or its twin, and the compiler sees it as a whole.

The compiler would make launches of each Sinkhorn round, pool a group at every step, and read
entries that are not in use.
"""

from collections.abc import Callable
from typing import Any

import torch

from moefp8.hf.generation.rewrites.deepseek_v4 import twins


def _operation(twin: Callable[..., Any], fake: Callable[..., Any], *mutates: str) -> Any:
    def on_gpu(*args: Any) -> Any:
        from moefp8.hf.generation.rewrites.deepseek_v4 import kernels  # it needs Triton

        with torch.cuda.device(args[0].device):
            return getattr(kernels, twin.__name__)(*args)

    name = f"moefp8::deepseek_v4_{twin.__name__}"
    operation = torch.library.custom_op(name, twin, mutates_args=mutates)
    operation.register_kernel("cuda", on_gpu)
    operation.register_fake(fake)
    return operation


collapse = _operation(twins.collapse, twins.empty_collapsed)
compress = _operation(twins.compress, lambda *args: None, "ring", "biased", "entries")
choose = _operation(twins.choose, twins.empty_chosen)
attend = _operation(twins.attend, lambda query, *rest: query.new_empty(query.shape))
