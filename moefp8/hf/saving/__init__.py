"""Writing a quantised checkpoint, from a model or from a float checkpoint."""

from moefp8.hf.saving.conversion import convert
from moefp8.hf.saving.model import install_save, save_pretrained, uninstall_save

__all__ = ["convert", "install_save", "save_pretrained", "uninstall_save"]
