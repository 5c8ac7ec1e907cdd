"""Where a conversion works until it is whole.

For a new destination that is DESTINATION.partial, which is then renamed. A destination that exists
may have a mode or an owner to keep, be a mount point, or be all that the user can write to. There
the work goes on in a hidden folder inside it, and the files move up.
"""

import contextlib
import shutil
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from filelock import FileLock, Timeout

from moefp8.checkpoint.reader import CONFIG, read_json
from moefp8.checkpoint.writer import write_json

JOURNAL = "moefp8-progress.json"
_LOCK = "moefp8-progress.lock"
_INSIDE = ".moefp8-partial"
_CLUTTER = (_INSIDE, "lost+found", ".DS_Store")  # a folder that holds only these is empty


def check_destination(destination: Path, source: Path) -> None:
    """Refuse a destination that could cost the user a file."""
    real, origin = destination.resolve(), source.resolve()
    if origin in (real, _beside(real), real / _INSIDE):
        raise ValueError(f"destination {destination} would overwrite the source: name a new folder")
    if real.exists():
        ours = {*_CLUTTER, *_read_journal(_working_place(real)).get("moving", ())}
        if not real.is_dir() or any(file.name not in ours for file in real.iterdir()):
            raise ValueError(
                f"destination {destination} already holds other files: name a new or empty folder"
            )


class Journal:
    """The finished shards of one job, each with what its writer noted."""

    def __init__(self, folder: Path, job: dict[str, Any]) -> None:
        self.folder, self._job = folder, job
        earlier = _read_journal(folder)
        self.done: dict[str, dict[str, Any]] = {}
        if earlier.get("job") == job:
            self.done = {
                name: notes
                for name, notes in earlier["done"].items()
                if (folder / name).is_file() and (folder / name).stat().st_size == notes["bytes"]
            }
        self.write()
        for file in _contents(folder):  # half-written, or from another source or other options
            if file.is_dir():
                shutil.rmtree(file)
            elif file.name not in self.done:
                file.unlink()

    def record(self, name: str, **notes: Any) -> None:
        self.done[name] = {"bytes": (self.folder / name).stat().st_size, **notes}
        self.write()

    def write(self, **more: Any) -> None:
        write_json(self.folder / JOURNAL, {"job": self._job, "done": self.done, **more})


@contextlib.contextmanager
def working_folder(destination: Path, job: dict[str, Any]) -> Iterator[Journal]:
    """Resume `job` if an earlier run left it unfinished. On success, fill `destination`."""
    destination = destination.resolve()
    folder = _working_place(destination)
    if folder.exists():
        names = {file.name for file in folder.iterdir()} if folder.is_dir() else {folder.name}
        if names and not names & {JOURNAL, _LOCK}:
            raise ValueError(f"{folder} holds files that convert did not write: move them away")
    folder.mkdir(parents=True, exist_ok=True)
    try:
        with FileLock(folder / _LOCK, blocking=False):
            for name in reversed(_read_journal(folder).get("moving", ())):  # killed at the very end
                if (destination / name).exists() and not (folder / name).exists():
                    shutil.move(destination / name, folder / name)
            journal = Journal(folder, job)
            yield journal
            if destination.exists():
                files = sorted(_contents(folder), key=lambda file: file.name == CONFIG)
                journal.write(moving=[file.name for file in files])
                for file in files:  # the config last: no loader starts without it
                    shutil.move(file, destination / file.name)
            else:
                folder = folder.replace(destination)
    except Timeout:
        raise ValueError(f"another conversion is writing {folder}") from None
    for name in (JOURNAL, _LOCK):
        (folder / name).unlink(missing_ok=True)
    if folder != destination:
        folder.rmdir()


def _beside(destination: Path) -> Path:
    return destination.parent / f"{destination.name}.partial"


def _working_place(destination: Path) -> Path:
    inside = destination.exists() and not (_beside(destination) / JOURNAL).exists()
    return destination / _INSIDE if inside else _beside(destination)


def _contents(folder: Path) -> list[Path]:
    return [file for file in folder.iterdir() if file.name not in (JOURNAL, _LOCK)]


def _read_journal(folder: Path) -> dict[str, Any]:
    return read_json(folder / JOURNAL) if (folder / JOURNAL).exists() else {}
