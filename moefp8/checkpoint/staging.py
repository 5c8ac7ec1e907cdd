"""Replacing the checkpoint in a folder, which stays until everything new is on disk."""

import contextlib
import shutil
import tempfile
from collections.abc import Iterator
from pathlib import Path

from filelock import FileLock, Timeout

from moefp8.checkpoint import formats, reader

_PREFIX, _LOCK = ".saving-", ".lock"
_SHARDS = [f"{stem}-*-of-*.safetensors" for stem in ("model", reader.SINGLE_FILE, reader.OWN_STEM)]


@contextlib.contextmanager
def replacing(folder: Path) -> Iterator[Path]:
    """An empty folder. What is written there then takes the place of `folder`'s checkpoint."""
    folder.mkdir(parents=True, exist_ok=True)
    for left in folder.glob(f"{_PREFIX}*"):  # by a save that was killed, unless it holds its lock
        with contextlib.suppress(Timeout, OSError), FileLock(left / _LOCK, blocking=False):
            shutil.rmtree(left)
    with (
        tempfile.TemporaryDirectory(dir=folder, prefix=_PREFIX) as staging,
        FileLock(Path(staging, _LOCK)),
    ):
        yield Path(staging)
        written = [file for file in Path(staging).iterdir() if file.name != _LOCK]
        stale = _old_files(folder)
        # With no config, a folder that is half old and half new cannot be loaded.
        for file in (folder / reader.CONFIG, *stale):
            file.unlink(missing_ok=True)
        for file in sorted(written, key=lambda file: file.name == reader.CONFIG):
            file.replace(folder / file.name)


def _old_files(folder: Path) -> list[Path]:
    """Shards come first, so that a save that is killed leaves the index that names the rest."""
    files = [file for pattern in _SHARDS for file in folder.glob(pattern)]
    for index in (reader.INDEX, reader.OWN_INDEX):
        with contextlib.suppress(OSError, ValueError):
            files += {folder / name for name in reader.read_index(folder / index).values()}
    return files + [folder / name for name in (*reader.ENTRY_POINTS, formats.MODELOPT_CONFIG)]
