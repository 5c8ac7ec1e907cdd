"""The shape of the repository. Its layers are import-linter's contracts, in pyproject.toml."""

from collections import Counter
from pathlib import Path

ROOT = Path(__file__).parents[1]
MOST_FILES = 16


def test_no_folder_holds_too_many_python_files():
    files = [file for top in ("moefp8", "tests") for file in (ROOT / top).rglob("*.py")]
    counts = Counter(str(file.parent.relative_to(ROOT)) for file in files)
    assert "moefp8/kernels/device/gemm" in counts
    assert {folder: count for folder, count in counts.items() if count > MOST_FILES} == {}
