"""Reads the splits out of the files' names."""

import glob
import os
from collections.abc import Sequence
from contextlib import suppress
from string import digits
from typing import Any

from jaggraph._apps.inspect.names import shared_start, words
from jaggraph._errors import DataError
from jaggraph._files.finding import FileFilter, find_files
from jaggraph._files.secrets import without_secrets
from jaggraph._formats.opening import filter_of
from jaggraph._settings.source import Source, saved_items

_SPLITS = {"train": "train", "training": "train", "test": "test", "testing": "test"}
_SPLITS |= dict.fromkeys(("val", "valid", "validation", "dev"), "val")


def find_splits(files: Sequence[str]) -> dict[str, list[str]]:
    """The files of `train`, and of `val` and `test` where their names say so."""
    splits: dict[str, list[str]] = {}
    for file, name in _relative(files).items():
        said = [_SPLITS[word] for word in words(name) if word in _SPLITS]
        splits.setdefault(said[-1] if said else "train", []).append(file)
    return splits if "train" in splits else {"train": list(files)}


def written_source(source: Source, files: Sequence[str], is_whole: bool) -> Any:
    """`source` for a config, with absolute paths and just those `files`. `is_whole` says they are all."""
    settings = _anchored(saved_items([source]))
    # Files are paired by what the wildcards stand for, so those stay as they are.
    if not (is_whole and source._keeps_files_apart()):
        settings["files"] = _shortest_source(files, source.files, filter_of(source))
    return settings if len(settings) > 1 else settings["files"]


def _anchored(saved: Any) -> Any:
    """Saved files or settings, with absolute paths."""
    if isinstance(saved, str):
        return (saved if "://" in saved else os.path.abspath(saved)).replace("${", "$[{]")
    if isinstance(saved, list):
        return list(map(_anchored, saved))
    joins = (
        {"join": {name: _anchored(each) for name, each in saved["join"].items()}} if "join" in saved else {}
    )
    return saved | {"files": _anchored(saved["files"])} | joins


def _shortest_source(files: Sequence[str], given: Sequence[str], search: FileFilter) -> str | list[str]:
    """A folder or glob that names exactly those files, or else their list."""
    if len(files) == 1:
        return _quoted(files[0])
    start = shared_start(files)
    end = shared_start([file[len(start) :][::-1] for file in files])[::-1]
    pattern = _quoted(start.rstrip(digits), True) + "*" + _quoted(end.lstrip(digits), True)
    whole = [without_secrets(text) if "://" in text else os.path.abspath(text) for text in given]
    folder = start.rpartition("/")[0]
    # A folder above those given may be vast, so it is never listed.
    inside = [[_quoted(folder)]] if any(f"{folder}/".startswith(f"{text}/") for text in whole) else []
    beside = [[pattern]] if all("/" not in file[len(start) :] for file in files) else []
    for sources in (*inside, *beside, [text.replace("${", "$[{]") for text in whole]):
        with suppress(DataError):
            if [file.name for file in find_files(sources, "FILES", None, search)] == list(files):
                return sources[0] if len(sources) == 1 else sources
    return list(map(_quoted, files))


def _quoted(path: str, in_glob: bool = False) -> str:
    """`path`, as a glob if it has `${`. OmegaConf resolves that, and Hydra undoes the escape against it."""
    return glob.escape(path).replace("${", "$[{]") if in_glob or "${" in path else path


def _relative(files: Sequence[str]) -> dict[str, str]:
    folder = shared_start(files).rpartition("/")[0]
    return {file: file[len(folder) :] for file in files}
