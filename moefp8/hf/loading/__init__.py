"""From a checkpoint to a model with quantised experts, by our reader or by transformers' own."""

from moefp8.hf.loading.pretrained import from_pretrained, load_unquantized
from moefp8.hf.loading.quantizer import FP8ExpertsConfig

__all__ = ["FP8ExpertsConfig", "from_pretrained", "load_unquantized"]
