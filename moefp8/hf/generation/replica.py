"""The model as a graph runs it: new modules around the same weights, so that it stays intact."""

import copy
import functools
from collections.abc import Callable, Iterator
from typing import Any

import torch
from torch import Tensor, nn
from torch._inductor.codecache import PyCodeCache
from torch.utils._pytree import tree_leaves
from transformers import Cache, PreTrainedConfig
from transformers.modeling_layers import GradientCheckpointingLayer

from moefp8.hf import compat
from moefp8.hf.generation.attention import decoding
from moefp8.hf.generation.cache.form import Form
from moefp8.hf.generation.cache.index import LayerCache, LayerIndex
from moefp8.hf.generation.rotation import RealRotation

OPTIONS: dict[str, Any] = {
    "emulate_precision_casts": True,  # round where the model's own code does
    "force_pointwise_cat": True,  # so that RoPE fuses with the norm before it
    "combo_kernels": True,  # one launch for small kernels that do not depend on each other
    "online_softmax": False,  # which gives up on a long cache, with a warning
    "score_fusion_memory_threshold": 1,  # so that writes that share only their slot fuse too
    "assert_indirect_indexing": False,  # a slot is in range by construction
    "pre_grad_custom_pass": RealRotation(),
    # Tuning decides the order of a sum, and so the last bits. With these, a kernel is tuned once,
    # and later graphs and processes read the result from the cache. Each of them would tune again.
    "compile_threads": 1,
    "dynamic_scale_rblock": False,
    "bundle_triton_into_fx_graph_cache": False,
}
# With this, the products of one token become reductions that fuse with their neighbours.
ONE_TOKEN_OPTIONS: dict[str, Any] = {"coordinate_descent_tuning": True}
# Not compiled by the user, and without the hooks with which transformers records hidden states.
_AS_WRITTEN: dict[str, Any] = {"_compiled_call_impl": None, "_forward_hooks": {}}
_SMALL_PARTS = ("RotaryEmbedding", "RMSNorm")  # each some eight launches, uncompiled
_VARIANTS = 1024  # of the one compiled function, over all the models of a process


def shallow_copy(module: nn.Module, /, **children: nn.Module) -> Any:
    """Another module with the same attributes and weights, and but for these, the same children."""
    clone: Any = object.__new__(type(module))
    vars(clone).update(vars(module))
    if children:
        vars(clone)["_modules"] = module._modules | children
    return clone


def copy_tree(module: nn.Module) -> Any:
    """The same for all its descendants too, so that running or changing it leaves no trace."""
    clone = shallow_copy(module)
    children = {name: c if c is None else copy_tree(c) for name, c in module._modules.items()}
    buffers = dict(module._buffers)  # dynamic RoPE replaces its own
    vars(clone).update(_AS_WRITTEN, _modules=children, _buffers=buffers)
    return clone


def put(tree: nn.Module, name: str, module: nn.Module | None) -> None:
    parent, _, leaf = name.rpartition(".")
    tree.get_submodule(parent)._modules[leaf] = module


def replicate(model: nn.Module, attention: Any = decoding.NAME) -> Any:
    """A model with this attention. By default, one that takes a `FixedCache`."""
    replica, configs = copy_tree(model), dict[int, PreTrainedConfig]()
    for module in replica.modules():
        _use_attention(attention, module, configs)
    return replica


def _use_attention(attention: str, holder: Any, configs: dict[int, PreTrainedConfig]) -> None:
    """Give a module or a config copies of the configs that it holds."""
    for name, config in vars(holder).items():
        if isinstance(config, PreTrainedConfig):
            if id(config) not in configs:
                own = configs[id(config)] = copy.copy(config)
                compat.set_attention_implementation(own, attention)
                _use_attention(attention, own, configs)
            vars(holder)[name] = configs[id(config)]


def compiled(replica: nn.Module, model: nn.Module) -> Any:
    """A copy of the model's replica, with its decoder layers, RoPE and last norm compiled."""
    tree = copy_tree(replica)
    for name, own in _parts(model):
        layer, indices = tree.get_submodule(name), []
        for module in layer.modules():
            if isinstance(index := vars(module).get("layer_idx"), int):
                if index not in indices:
                    indices.append(index)
                vars(module)["layer_idx"] = LayerIndex(indices.index(index))
        outer = shallow_copy(own)  # the model's loop may read a layer's attributes
        vars(outer).update(_AS_WRITTEN)
        outer.forward = functools.partial(run_compiled, layer, indices)
        put(tree, name, outer)
    return tree


def _parts(model: nn.Module, prefix: str = "") -> Iterator[tuple[str, nn.Module]]:
    beside_layers = any(
        isinstance(child, nn.ModuleList) and any(map(_is_layer, child))
        for child in model.children()
    )
    for name, child in model._modules.items():
        if child is None:
            continue
        if _is_layer(child) or (beside_layers and type(child).__name__.endswith(_SMALL_PARTS)):
            yield prefix + name, child
        else:
            yield from _parts(child, f"{prefix}{name}.")


def _is_layer(module: nn.Module) -> bool:
    return isinstance(module, GradientCheckpointingLayer)


def run_compiled(layer: Any, indices: list[int], /, *args: Any, **kwargs: Any) -> Any:
    batch = len(
        next(
            t
            for t in (*args, kwargs.get("hidden_states"), *kwargs.values())
            if isinstance(t, Tensor)
        )
    )

    def prepared(argument: Any) -> Any:
        if isinstance(argument, Cache):
            argument = LayerCache([argument.layers[index] for index in indices])
        _free_sizes(argument, batch)
        return argument

    args, kwargs = tuple(map(prepared, args)), {key: prepared(v) for key, v in kwargs.items()}
    PyCodeCache.cache_clear()  # a kernel that another kind of layer loaded would be tuned again
    return compiled_forward(batch == 1)(layer, args, kwargs)


def _free_sizes(argument: Any, batch: int) -> None:
    """Tell the compiler that a cache may have any length, and a batch any size above one."""

    def free(tensor: Any, *dims: int) -> None:
        torch._dynamo.maybe_mark_dynamic(tensor, [d for d in dims if d or batch > 1])

    for leaf in tree_leaves(argument):
        if (
            isinstance(leaf, Tensor) and batch > 1 and leaf.shape[1:] == (batch, 1)
        ):  # multimodal positions
            free(leaf, 1)
        elif isinstance(leaf, Tensor) and leaf.shape[:1] == (batch,):
            free(leaf, 0)
        elif isinstance(leaf, LayerCache):
            _free_sizes([x if isinstance(x, Form) else vars(x) for x in leaf.inner.layers], batch)
        elif hasattr(leaf, "varying"):  # a form, or a mask
            for tensor, dims in leaf.varying():
                free(tensor, *dims)


@functools.cache
def compiled_forward(one_token: bool) -> Callable[..., Any]:
    options = OPTIONS | (ONE_TOKEN_OPTIONS if one_token else {})
    return torch.compile(forward, fullgraph=True, dynamic=False, options=options)


def forward(layer: nn.Module, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
    return layer.forward(*args, **kwargs)


def room_to_compile() -> Any:
    """A context in which the compiler keeps more versions of a function than its usual eight."""
    return torch._dynamo.config.patch(
        recompile_limit=_VARIANTS, accumulated_recompile_limit=_VARIANTS
    )
