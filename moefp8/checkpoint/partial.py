"""Where a conversion works until it is whole.

For a new destination that is DESTINATION.partial, which is then renamed. A destination that exists
may have a mode or an owner to keep, be a mount point, or be all that the user can write to. There
the work goes on in a hidden folder inside it, and the files move up. The journal is the last to go.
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
_CLUTTER = (_INSIDE, JOURNAL, _LOCK, "lost+found", ".DS_Store")  # a folder of these is empty


def is_unfinished(folder: Path) -> bool:
    return any((place / JOURNAL).exists() for place in (folder, folder / _INSIDE))


def check_destination(destination: Path, source: Path) -> None:
    """Refuse a destination that could cost the user a file."""
    real, origin = destination.resolve(), source.resolve()
    if origin == real or any(map(origin.is_relative_to, (_beside(real), real / _INSIDE))):
        raise ValueError(f"destination {destination} would overwrite the source: name a new folder")
    _delivered(real)


class Journal:
    """The finished shards of one job, each with what its writer noted."""

    def __init__(self, folder: Path, job: dict[str, Any]) -> None:
        self.folder, self._job = folder, job
        self.done: dict[str, dict[str, Any]] = {}
        self.finished = False  # by an earlier run, which was stopped as it cleared up

    def resume(self) -> None:
        folder, earlier = self.folder, _read_journal(self.folder)
        if earlier.get("job") == self._job:
            self.done = {
                name: notes
                for name, notes in earlier["done"].items()
                if (folder / name).is_file() and (folder / name).stat().st_size == notes["bytes"]
            }
        self.write()
        # The rest is half-written, or from another source or other options.
        for file in reversed(_contents(folder)):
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
    journal = Journal(folder, job)
    if destination / CONFIG in _delivered(destination):  # whole, so another job may not undo it
        if (earlier := _read_journal(folder))["job"] != job:
            raise _taken(destination)
        journal.done, journal.finished = earlier["done"], True
        yield journal
    else:
        if folder.exists():
            names = {file.name for file in folder.iterdir()} if folder.is_dir() else {folder.name}
            if names and not names & {JOURNAL, _LOCK}:
                raise ValueError(f"{folder} holds files that convert did not write: move them away")
        folder.mkdir(parents=True, exist_ok=True)
        try:
            with FileLock(folder / _LOCK, blocking=False):
                for file in _delivered(destination):
                    file.replace(folder / file.name)
                journal.resume()
                yield journal
                folder = _deliver(journal, destination)
        except Timeout:
            raise ValueError(f"another conversion is writing {folder}") from None
    (folder / _LOCK).unlink(missing_ok=True)
    if folder != destination:
        (folder / JOURNAL).replace(destination / JOURNAL)
    for place in (_beside(destination), destination / _INSIDE):
        with contextlib.suppress(OSError):  # unless it is absent, or holds the user's files
            place.rmdir()
    (destination / JOURNAL).unlink()


def _deliver(journal: Journal, destination: Path) -> Path:
    """Returns the folder that holds the journal afterwards."""
    files = _contents(journal.folder)
    journal.write(files={file.name: _stamp(file) for file in files})
    if not destination.exists():
        return journal.folder.replace(destination)
    _delivered(destination)  # it may have been filled meanwhile
    for file in files:
        file.replace(destination / file.name)
    return journal.folder


def _delivered(destination: Path) -> list[Path]:
    """The files that an earlier run put there, as it left them. Raises if there are others."""
    if not destination.exists():
        return []
    if not destination.is_dir():
        raise _taken(destination)
    stamps = _read_journal(_working_place(destination)).get("files", {})
    files = [file for file in destination.iterdir() if file.name not in _CLUTTER]
    if any(file.name not in stamps or stamps[file.name] != _stamp(file) for file in files):
        raise _taken(destination)
    return files


def _taken(destination: Path) -> ValueError:
    return ValueError(
        f"destination {destination} already holds other files: name a new or empty folder"
    )


def _stamp(file: Path) -> list[int]:
    if file.is_dir():
        return [number for inner in sorted(file.iterdir()) for number in _stamp(inner)]
    return [file.stat().st_size, file.stat().st_mtime_ns]


def _beside(destination: Path) -> Path:
    return destination.parent / f"{destination.name}.partial"


def _working_place(destination: Path) -> Path:
    beside = _beside(destination)
    if not destination.exists() or ((beside / JOURNAL).exists() and not destination.is_mount()):
        return beside
    renamed = (destination / JOURNAL).exists() and (destination / CONFIG).exists()
    return destination if renamed else destination / _INSIDE


def _contents(folder: Path) -> list[Path]:
    """The config last: no loader starts without it."""
    files = [file for file in folder.iterdir() if file.name not in (JOURNAL, _LOCK)]
    return sorted(files, key=lambda file: file.name == CONFIG)


def _read_journal(folder: Path) -> dict[str, Any]:
    return read_json(folder / JOURNAL) if (folder / JOURNAL).exists() else {}
