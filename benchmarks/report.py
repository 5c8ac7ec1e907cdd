"""Write the stored results into the README, docs/performance.md and the picture, with no GPU."""

import argparse
import re
from pathlib import Path

import figures
import picture
import results
import sections

ROOT = Path(__file__).resolve().parents[1]
PAGES = {"README.md": figures.headline, "docs/performance.md": figures.performance}
PICTURE = "docs/speed.png"
BLOCK = re.compile(r"(<!-- benchmarks/report\.py writes this -->\n).*(<!-- end -->)", re.DOTALL)


def pages(root: Path, folder: Path) -> dict[Path, str]:
    """Each page as it should be."""
    stored, found = results.stored(folder), {}
    for name, write_block in PAGES.items():
        text = (root / name).read_text(encoding="utf-8")
        if not (block := BLOCK.search(text)):
            raise ValueError(f"{root / name} has lost the comments that enclose its figures")
        before, after = text[: block.end(1)], text[block.start(2) :]
        found[root / name] = f"{before}\n{write_block(stored)}\n\n{after}"
    return found


def is_drawn(root: Path, folder: Path) -> bool:
    path = root / PICTURE
    return path.exists() and picture.stamp(results.stored(folder)).encode() in path.read_bytes()


def write(root: Path = ROOT, folder: Path = results.FOLDER) -> None:
    for path, text in pages(root, folder).items():
        path.write_text(text, encoding="utf-8")
    if not is_drawn(root, folder):
        picture.draw(results.stored(folder), root / PICTURE)


def add(card: str, section: str, path: Path, folder: Path = results.FOLDER) -> None:
    """Store rows that were measured elsewhere."""
    if section not in sections.MODULES:
        raise ValueError(f"no section is called {section}")
    cells, rows = set(map(results.cell_of, sections.load(section).cells())), results.read(path)
    for row in rows:
        if results.cell_of(row) not in cells or row.get("skew"):
            uneven = " with uneven routing" * bool(row.get("skew"))
            raise ValueError(
                f"{section} has no cell {results.cell_of(row)}{uneven}, as {path} does"
            )
        if results.short_name(row.get("card", card)) != card:
            raise ValueError(f"{path} is from an {results.short_name(row['card'])}, not an {card}")
    results.merge(folder, card, section, rows)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument(
        "--add",
        nargs=3,
        action="append",
        default=[],
        metavar=("CARD", "SECTION", "FILE"),
        help="first store these rows, which were measured elsewhere",
    )
    try:
        for card, section, file in parser.parse_args().add:
            add(card, section, Path(file))
        write()
    except (OSError, ValueError) as error:
        parser.error(str(error))


if __name__ == "__main__":
    main()
