"""Replacing the checkpoint in a folder, so that one folder holds a whole one at every instant.

The new files are written into a hidden folder, which is renamed once they are all on disk. Only
then do the old files go. The new ones are linked into their place, so the hidden folder stays whole
until the visible one is. The config leaves first and arrives last: no loader starts without it.
"""

import contextlib
import os
import shutil
from collections.abc import Iterator
from pathlib import Path

from filelock import FileLock

from moefp8.checkpoint import configs, reader
from moefp8.checkpoint.reader import ADAPTER_CONFIG, CONFIG

_PREFIX, _LOCK = ".saving-", ".saving.lock"
_UNFINISHED, _WHOLE = f"{_PREFIX}unfinished", f"{_PREFIX}whole"


def current(folder: Path, config: str = CONFIG) -> Path:
    """The folder itself, or where a save that was cut short left the files of this config."""
    if not os.path.exists(folder / _WHOLE / config):
        return folder
    with contextlib.suppress(OSError, ValueError):
        needed = reader.shard_names(folder) if config == CONFIG else ()
        if all((folder / name).exists() for name in (config, *needed)):
            return folder
    return folder / _WHOLE


def stranded(folder: Path) -> list[Path]:
    """What version 0.2 left when it was killed as it moved its files up. It is never cleared."""
    found = [config.parent for config in folder.glob(f"{_PREFIX}*/{CONFIG}")]
    return [left for left in found if left.name not in (_UNFINISHED, _WHOLE)]


@contextlib.contextmanager
def replacing(folder: Path) -> Iterator[Path]:
    """An empty folder. What is written there then takes the place of `folder`'s checkpoint.

    If that is an adapter, it takes the place of the adapter. Saves into one folder take turns.
    """
    folder.mkdir(parents=True, exist_ok=True)
    new = folder / _UNFINISHED
    with FileLock(folder / _LOCK):
        try:
            _settle(folder)
            new.mkdir()
            yield new
            _sync(*new.iterdir(), new)
            new.replace(folder / _WHOLE)
            _install(folder)
            _settle(folder)
        except KeyboardInterrupt:
            _settle(folder)
            raise
        except OSError as error:
            if os.path.exists(folder / _WHOLE):
                error.add_note(f"The weights that were saved are whole in {folder / _WHOLE}")
            raise
        finally:
            shutil.rmtree(new, ignore_errors=True)
            with contextlib.suppress(OSError):
                (folder / _LOCK).unlink()


def replaced_shards(folder: Path) -> list[Path]:
    """The weights files that a save into this folder deletes."""
    files = {file for file in folder.iterdir() if reader.is_shard(file.name)}
    for index in (reader.INDEX, reader.OWN_INDEX):
        with contextlib.suppress(OSError, ValueError):
            files |= {folder / name for name in reader.read_index(folder / index).values()}
    # A link to a folder would lead to files that another checkpoint may share.
    return sorted(file for file in files if file.parent.resolve().is_relative_to(folder.resolve()))


def _settle(folder: Path) -> None:
    """Finish a save whose files are the only whole ones, and clear what is left of any."""
    whole = folder / _WHOLE
    if whole in (current(folder), current(folder, ADAPTER_CONFIG)):
        _install(folder)
    for left in {*folder.glob(f"{_PREFIX}*")} - {whole, *stranded(folder)}:
        shutil.rmtree(left, ignore_errors=True)
    if whole.exists():
        shutil.rmtree(whole.replace(folder / _UNFINISHED), ignore_errors=True)


def _install(folder: Path) -> None:
    """It can be repeated from any point."""
    whole, links = folder / _WHOLE, folder / _UNFINISHED
    config = CONFIG if (whole / CONFIG).exists() else ADAPTER_CONFIG
    old = [folder / config]
    if config == CONFIG:  # shards go before the index, which names those that are left
        old += replaced_shards(folder)
        old += [folder / name for name in (*reader.ENTRY_POINTS, *configs.FILES)]
    _sync(folder)
    for file in old:
        file.unlink(missing_ok=True)
    shutil.rmtree(links, ignore_errors=True)
    links.mkdir()
    for file in sorted(whole.iterdir(), key=lambda file: (file.name == config, file.name)):
        try:
            os.link(file, links / file.name)
        except OSError:  # FAT and mounted buckets have no hard links
            _sync(shutil.copy(file, links / file.name))
        (links / file.name).replace(folder / file.name)
    _sync(folder)


def _sync(*paths: Path | str) -> None:
    """So that the order of the steps outlasts a loss of power."""
    for path in paths:
        # Some file systems cannot do it for a folder.
        with contextlib.suppress(OSError) if os.path.isdir(path) else contextlib.nullcontext():
            descriptor = os.open(path, os.O_RDONLY)
            try:
                os.fsync(descriptor)
            finally:
                os.close(descriptor)
