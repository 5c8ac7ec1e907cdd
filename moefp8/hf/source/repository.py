"""A folder on disk, or a repository on the hub whose files are fetched when they are asked for."""

import os
import posixpath
import warnings
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

from huggingface_hub import snapshot_download
from huggingface_hub.errors import LocalEntryNotFoundError
from tqdm.auto import tqdm

from moefp8.checkpoint import staging
from moefp8.checkpoint.reader import ADAPTER_CONFIG, CONFIG

HUB_OPTIONS = ("cache_dir", "force_download", "local_files_only", "proxies", "revision", "token")
OPTIONS = (*HUB_OPTIONS, "subfolder")
UNCACHED = "not cached, and could not be had from the hub"
_CONFIGS = (CONFIG, ADAPTER_CONFIG)


class Repository:
    """Its config, of a model or of an adapter, is fetched at once."""

    def __init__(self, name: str | os.PathLike[str], options: Mapping[str, Any]) -> None:
        """`options` are among OPTIONS."""
        if not isinstance(name, str | os.PathLike):
            raise TypeError(f"the model must be a name or a folder, got {type(name).__name__}")
        self.name = os.path.expanduser(name)
        self.hub = {key: options[key] for key in HUB_OPTIONS if key in options}
        self.subfolder = options.get("subfolder") or ""
        self.local = os.path.isdir(self.name)
        if self.local:
            self.folder = Path(self.name, self.subfolder)
        elif os.path.isfile(self.name):
            raise NotADirectoryError(f"{self.name} is a file: name the model's folder")
        elif (
            not isinstance(name, str) or self.name.startswith((".", os.sep)) or name.count("/") > 1
        ):
            raise FileNotFoundError(f"there is no folder {self.name}")
        else:
            snapshot = self._snapshot()
            self.folder = snapshot / self.subfolder
            # Every other file comes from the same commit, even if the branch moves meanwhile.
            self.hub["revision"] = snapshot.name

    def holder(self, config: str) -> Path | None:
        """The folder that has this config and its weights, if there is one."""
        folder = staging.current(self.folder, config)
        return folder if (folder / config).is_file() else None

    def has(self, *patterns: str) -> bool:
        return any(any(self.folder.glob(pattern)) for pattern in patterns)

    def fetch(self, *patterns: str, skip: Sequence[str] = (), quiet: bool = False) -> None:
        """Offline, the cache is all there is. What it lacks is an error once it is needed."""
        try:
            if not self.local:  # the client complains if no file matches
                self._download([*filter(self.has, _CONFIGS), *patterns], skip, quiet)
        except LocalEntryNotFoundError as error:
            warnings.warn(str(error), stacklevel=1)

    def _snapshot(self) -> Path:
        try:
            try:
                return self._download(_CONFIGS)
            except LocalEntryNotFoundError as error:  # offline, where one of the two may do
                try:
                    snapshot = self._download((), local_files_only=True)
                except OSError:
                    raise error from None
                if not any((snapshot / self.subfolder / name).exists() for name in _CONFIGS):
                    raise
                warnings.warn(str(error), stacklevel=1)
                return snapshot
        except OSError as error:
            raise OSError(
                f"{self.name} is no folder here, and its {CONFIG} could not be had from the hub "
                f"or its cache: {error}"
            ) from error

    def _download(
        self, patterns: Sequence[str], skip: Sequence[str] = (), quiet: bool = True, **more: Any
    ) -> Path:
        """The folder in the hub's cache that holds these files."""
        options = {key: value for key, value in self.hub.items() if key != "proxies"} | more
        for option, names in (("allow_patterns", patterns), ("ignore_patterns", skip)):
            options[option] = [posixpath.join(self.subfolder, name) for name in names]
        return Path(snapshot_download(self.name, tqdm_class=_Quiet if quiet else None, **options))


class _Quiet(tqdm):
    def __init__(self, *args: Any, **options: Any) -> None:
        super().__init__(*args, disable=True, total=options.get("total"))
