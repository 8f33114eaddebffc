"""Reads the splits out of the files' names, and writes the source of each split for a config."""

import glob
import os
from collections.abc import Iterator, Sequence
from string import digits
from typing import Any

from jaggraph import DataError
from jaggraph._apps.inspect.names import common_prefix, words
from jaggraph._apps.inspect.reading import OpenSource

_SPLIT_BY_WORD = {
    "train": "train",
    "training": "train",
    "val": "val",
    "valid": "val",
    "validation": "val",
    "dev": "val",
    "test": "test",
    "testing": "test",
}


def find_splits(files: Sequence[str]) -> dict[str, list[str]]:
    """Returns the files of `train`, and those of `val` and `test` where their paths say so.

    Only the path below the files' common folder counts, and in it the last word that names a split. A file
    with no such word is for training, and so are all files if no other would be.
    """
    folder = _common_folder(files)
    splits: dict[str, list[str]] = {}
    for file in dict.fromkeys(files):
        split = "train"
        for word in words(file.removeprefix(folder)):
            split = _SPLIT_BY_WORD.get(word, split)
        splits.setdefault(split, []).append(file)
    return splits if "train" in splits else {"train": list(files)}


def source_setting(source: OpenSource, files: Sequence[str], are_all_files: bool) -> Any:
    """Returns the value of a config's `train`, `val` or `test`: the source, with just those `files`.

    The value is a path or a list of them, or a dict if the source has more settings. Paths are absolute.
    """
    settings = _with_absolute_paths(source.given.shown_settings)
    # Files are paired by what the wildcards stand for, so those stay as they are.
    keeps_wildcards = are_all_files and source.given.is_keyed_by_file
    if not keeps_wildcards:
        paths = _shortest_paths(source, files)
        settings["files"] = paths[0] if len(paths) == 1 else paths
    return settings if len(settings) > 1 else settings["files"]


def _with_absolute_paths(setting: Any) -> Any:
    """Makes the paths absolute in a path, a list of them, or the settings of a `Source` or a `Join`."""
    if isinstance(setting, str):
        return _hide_interpolation(_absolute(setting))
    if isinstance(setting, list):
        return [_with_absolute_paths(item) for item in setting]

    settings = dict(setting)
    settings["files"] = _with_absolute_paths(setting["files"])
    if "join" in setting:
        settings["join"] = {name: _with_absolute_paths(join) for name, join in setting["join"].items()}
    return settings


def _shortest_paths(source: OpenSource, files: Sequence[str]) -> list[str]:
    """Returns a folder, a glob or the paths as typed, if that names exactly `files`. Otherwise lists them."""
    if len(files) > 1:
        for paths in _short_forms(source, files):
            try:
                if [file.name for file in source.given.event_files(paths)] == list(files):
                    return paths
            except DataError:
                continue
    return [_exact_path(file) for file in files]


def _short_forms(source: OpenSource, files: Sequence[str]) -> Iterator[list[str]]:
    """Yields the ways in which `files` might be named, shortest first. Each may name other files too."""
    typed_paths = [_absolute(path) for path in source.given.shown_paths]

    # A folder above those given may be vast, so it is never listed.
    folder = _common_folder(files)
    if any(f"{folder}/".startswith(f"{path}/") for path in typed_paths):
        yield [_exact_path(folder)]

    prefix = common_prefix(files)
    remainders = [file.removeprefix(prefix) for file in files]
    if not any("/" in remainder for remainder in remainders):
        # The wildcard stands for whole numbers: `a_10.pq` and `a_11.pq` give `a_*.pq`, and not `a_1*.pq`.
        before = prefix.rstrip(digits)
        after = _common_suffix(remainders).lstrip(digits)
        yield [f"{_as_glob(before)}*{_as_glob(after)}"]

    yield [_hide_interpolation(path) for path in typed_paths]


def _common_folder(files: Sequence[str]) -> str:
    return common_prefix(files).rpartition("/")[0]


def _common_suffix(texts: Sequence[str]) -> str:
    reversed_suffix = common_prefix(text[::-1] for text in texts)
    return reversed_suffix[::-1]


def _absolute(path: str) -> str:
    is_url = "://" in path
    return path if is_url else os.path.abspath(path)


def _exact_path(path: str) -> str:
    """Returns `path` as it is, or as a glob that matches only it if it has a `${` to hide."""
    return _as_glob(path) if "${" in path else path


def _as_glob(text: str) -> str:
    """Returns the glob that matches exactly `text`."""
    return _hide_interpolation(glob.escape(text))


def _hide_interpolation(pattern: str) -> str:
    """Respells `${` in a glob. OmegaConf would resolve it, and Hydra undoes the escape against that."""
    return pattern.replace("${", "$[{]")
