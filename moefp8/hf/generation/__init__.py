"""Decoding from CUDA graphs, inside transformers' own `generate`.

entry        `optimize`, which gives a model the `generate` that comes here
answer       one call of it: which passes are decoding steps, and how the next starts early
turns        how threads keep out of each other's compiles and captures
obstacles    what a graph cannot hold
prompts/     long prompts, a part at a time
decoder      the graphs that a model keeps, and when they are out of date
step         one graph, with the tensors that it reads
replica      the model as a graph runs it, with each kind of layer compiled once
rewrites/    faster code for parts of it, each tried against the model's own
cache/       each kind of cache layer at fixed addresses
rotation     RoPE in real numbers, for the compiler
attention/   torch's attention over them, and for long prompts
"""

from moefp8.hf.generation.entry import optimize
from moefp8.hf.generation.step import CACHE_NAMES

__all__ = ["CACHE_NAMES", "optimize"]
