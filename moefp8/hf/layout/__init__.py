"""Where each tensor of a checkpoint belongs in a model. transformers' own conversions decide."""

from moefp8.hf.layout.model import ModelLayout
from moefp8.hf.layout.reading import Incomplete, Leaf, Reading

__all__ = ["Incomplete", "Leaf", "ModelLayout", "Reading"]
