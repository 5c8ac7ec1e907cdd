"""The stored results: `results/CARD/SECTION.json`, each a list with a row for each cell."""

import json
from collections.abc import Iterable
from pathlib import Path
from typing import Any

FOLDER = Path(__file__).resolve().parent / "results"
CELL = ("model", "tokens", "layout", "groups", "rows", "n", "k", "backend", "format")

Row = dict[str, Any]
Cards = dict[str, list[Row]]


def short_name(card: str) -> str:
    return card.removeprefix("NVIDIA ").removesuffix(" 80GB HBM3").replace(" ", "-")


def cell_of(row: Row) -> tuple:
    return tuple(row[name] for name in CELL if name in row)


def read(path: Path) -> list[Row]:
    """A section with one cell may have its row alone."""
    rows = json.loads(path.read_bytes())
    return rows if isinstance(rows, list) else [rows]


def merge(folder: Path, card: str, section: str, rows: Iterable[Row]) -> None:
    """The rows replace those of the same cells. The file is whole at every moment."""
    path = folder / card / f"{section}.json"
    rounded = json.loads(json.dumps(list(rows)), parse_float=lambda x: float(f"{float(x):.5g}"))
    merged = {cell_of(row): row for row in [*(read(path) if path.exists() else ()), *rounded]}
    path.parent.mkdir(parents=True, exist_ok=True)
    draft = path.with_suffix(".new")
    draft.write_text("[\n" + ",\n".join(map(json.dumps, merged.values())) + "\n]\n")
    draft.replace(path)


def stored(folder: Path) -> dict[str, Cards]:
    sections: dict[str, Cards] = {}
    for path in sorted(folder.glob("*/*.json")):
        if rows := read(path):
            sections.setdefault(path.stem, {})[path.parent.name] = rows
    return sections
