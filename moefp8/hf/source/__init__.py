"""A model on the hub or on disk: its files, its config, and its float model without weights."""

from moefp8.hf.source.architecture import skeleton
from moefp8.hf.source.files import Source
from moefp8.hf.source.opening import Opened, open_floats, open_model

__all__ = ["Opened", "Source", "open_floats", "open_model", "skeleton"]
