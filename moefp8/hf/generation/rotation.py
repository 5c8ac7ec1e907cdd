"""RoPE in real numbers, for the compiler.

DeepSeek-V2 and Llama 4 rotate by a complex product. Inductor generates no code for one, so it and
the casts around it would each be a launch.
"""

import operator

import torch
from torch import Tensor, fx
from torch._inductor.custom_graph_pass import CustomGraphPass, get_hash_for_files


class RealRotation(CustomGraphPass):
    def __call__(self, graph: fx.Graph) -> None:
        for node in graph.find_nodes(op="call_function", target=torch.view_as_real):
            product = node.args[0]
            if product.target is not operator.mul:
                continue
            pairs, turns = product.args
            example = getattr(turns, "meta", {}).get("example_value")
            complex_turns = isinstance(example, Tensor) and example.is_complex()
            if getattr(pairs, "target", None) is torch.view_as_complex and complex_turns:
                node.target, node.args = rotated, (pairs.args[0], turns)

    def uuid(self) -> bytes:
        return get_hash_for_files((__file__,))


def rotated(pairs: Tensor, turns: Tensor) -> Tensor:
    """`view_as_real(view_as_complex(pairs) * turns)`."""
    cos, sin = torch.view_as_real(turns).split(1, -1)
    signs = torch.arange(-1, 2, 2, device=pairs.device)
    return pairs * cos + pairs.flip(-1) * (sin * signs)
