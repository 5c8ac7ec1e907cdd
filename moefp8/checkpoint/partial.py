"""DESTINATION.partial, where a conversion works until it is whole."""

import contextlib
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from filelock import FileLock, Timeout

from moefp8.checkpoint.reader import read_json
from moefp8.checkpoint.writer import write_json

JOURNAL = "moefp8-progress.json"
_LOCK = "moefp8-progress.lock"


def check_destination(destination: Path, source: Path) -> None:
    """Refuse a destination that could cost the user a file."""
    real, origin = destination.resolve(), source.resolve()
    if origin in (real, _partial(real)):
        raise ValueError(f"destination {destination} would overwrite the source: name a new folder")
    if real.exists() and (not real.is_dir() or any(real.iterdir())):
        raise ValueError(
            f"destination {destination} already holds other files: name a new or empty folder"
        )
    if real.is_mount() or real == Path.cwd():
        raise ValueError(
            f"destination {destination} is a mount point or the current folder, which the "
            "finished folder cannot replace: name a folder inside it"
        )


class Journal:
    """The finished shards of one job, each with what its writer noted."""

    def __init__(self, folder: Path, job: dict[str, Any]) -> None:
        self.folder, self._job = folder, job
        path = folder / JOURNAL
        earlier = read_json(path) if path.exists() else {}
        self.done: dict[str, dict[str, Any]] = {}
        if earlier.get("job") == job:
            self.done = {
                name: notes
                for name, notes in earlier["done"].items()
                if (folder / name).is_file() and (folder / name).stat().st_size == notes["bytes"]
            }
        self._write()
        for file in folder.iterdir():  # half-written, or from another source or other options
            if file.name not in (JOURNAL, _LOCK, *self.done):
                file.unlink()

    def record(self, name: str, **notes: Any) -> None:
        self.done[name] = {"bytes": (self.folder / name).stat().st_size, **notes}
        self._write()

    def _write(self) -> None:
        write_json(self.folder / JOURNAL, {"job": self._job, "done": self.done})


@contextlib.contextmanager
def working_folder(destination: Path, job: dict[str, Any]) -> Iterator[Journal]:
    """Resume `job` if an earlier run left it unfinished. On success, rename to `destination`."""
    destination = destination.resolve()
    folder = _partial(destination)
    if folder.exists():
        names = {file.name for file in folder.iterdir()} if folder.is_dir() else {folder.name}
        if names and not names & {JOURNAL, _LOCK}:
            raise ValueError(f"{folder} holds files that convert did not write: move them away")
    folder.mkdir(parents=True, exist_ok=True)
    try:
        with FileLock(folder / _LOCK, blocking=False):
            yield Journal(folder, job)
            folder.replace(destination)
    except Timeout:
        raise ValueError(f"another conversion is writing {folder}") from None
    for name in (JOURNAL, _LOCK):
        (destination / name).unlink(missing_ok=True)


def _partial(destination: Path) -> Path:
    return destination.parent / f"{destination.name}.partial"
