"""DeepSeek-V4's attention and hyper-connections, for one token of each row.

recognition   the two rewrites, and the small model on which they are tried first
modules       what they put in a layer's place
ops           the four operations that those call
twins         the operations in plain PyTorch
kernels       the same in Triton, for a GPU
"""

from moefp8.hf.generation.rewrites.deepseek_v4.recognition import rewrite_attention, rewrite_layer

__all__ = ["rewrite_attention", "rewrite_layer"]
