"""Other projects' kernels as whole expert layers. Each is imported only if it races."""

import importlib.util
from pathlib import Path


def package_folder(name: str) -> Path:
    """Where a package is installed. It is not imported, so its dependencies need not be there."""
    spec = importlib.util.find_spec(name)
    if spec is None:
        raise ModuleNotFoundError(f"{name} is not installed: see Method in docs/performance.md")
    return Path(spec.origin).parent
