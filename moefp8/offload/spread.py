"""Offloaded weights in a state dict. A copy of them all would fit into neither memory."""

from typing import Any, Self

import torch
from torch import Tensor
from torch.utils._pytree import tree_map_only

_SIZES = {"size", "dim", "numel", "element_size", "is_floating_point", "__len__", "__hash__"}
_FACTS = {"shape", "dtype", "device", "ndim", "nbytes", "itemsize", "layout", "requires_grad"}
_PLACES = {"is_meta", "is_cuda", "is_cpu", "is_sparse"}
_ADDRESSES = {"data_ptr", "untyped_storage", "storage", "data", "__setitem__"}


class Spread(Tensor):
    """A read-only tensor of all experts: `kept`, and then `rest`.

    An index gives a view of one expert. Any other use is given a copy in host memory.
    """

    kept: Tensor
    rest: Tensor

    def __new__(cls, kept: Tensor, rest: Tensor) -> Self:
        shape = len(kept) + len(rest), *rest.shape[1:]
        self = Tensor._make_wrapper_subclass(cls, shape, dtype=rest.dtype, device=rest.device)
        self.kept, self.rest = kept, rest
        return self

    def joined(self) -> Tensor:
        whole = torch.empty(self.shape, dtype=self.dtype, device="cpu")
        whole[: len(self.kept)], whole[len(self.kept) :] = self.kept, self.rest
        return whole

    def detach(self) -> Self:
        return self

    def __getitem__(self, index: Any) -> Tensor:
        if type(index) is not int or index < 0:
            return self.joined()[index]
        return self.kept[index] if index < len(self.kept) else self.rest[index - len(self.kept)]

    def __reduce_ex__(self, protocol: Any) -> Any:
        return self.joined().__reduce_ex__(protocol)

    @classmethod
    def __torch_function__(cls, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        name = func.__self__.__name__ if func.__name__ == "__get__" else func.__name__
        if name in _SIZES | _FACTS | _PLACES:
            with torch._C.DisableTorchFunctionSubclass():
                return func(*args, **kwargs or {})
        writes = name.endswith("_") and not name.endswith("__") and isinstance(args[0], cls)
        if name in _ADDRESSES or writes:
            raise RuntimeError(
                f"offloaded experts are spread over two memories, so their tensors have no {name}: "
                "clone() gives an ordinary copy, and load_state_dict writes one back"
            )
        args, kwargs = tree_map_only(cls, cls.joined, (args, kwargs or {}))
        return func(*args, **kwargs)

    __torch_dispatch__ = __torch_function__  # type: ignore[assignment]
