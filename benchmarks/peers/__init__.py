"""Other projects' kernels as whole expert layers. Each is imported only if it races."""

import importlib.util
from collections.abc import Sequence
from pathlib import Path
from types import ModuleType

from cases import Layer, Shape, Weights


class Peer:
    """The `build` of a module here, with these options."""

    def __init__(self, module: str, **options: object) -> None:
        self.module, self.options = module, options
        # These hold copies of the weights, and can compile without any.
        self.repacks = module in ("colonels", "humming")

    def options_for(self, shape: Shape) -> dict:
        return self.options

    def _imported(self) -> ModuleType:
        return importlib.import_module(f"peers.{self.module}")

    def __call__(self, w: Weights, tokens: int) -> Layer | None:
        return self._imported().build(w, tokens, **self.options_for(w.shape))

    def precompile(self, shape: Shape, token_counts: Sequence[int]) -> None:
        self._imported().precompile(shape, token_counts, **self.options_for(shape))


def package_folder(name: str) -> Path:
    """Where a package is installed. It is not imported, so its dependencies need not be there."""
    spec = importlib.util.find_spec(name)
    if spec is None:
        raise ModuleNotFoundError(f"{name} is not installed: see Method in docs/performance.md")
    return Path(spec.origin).parent
