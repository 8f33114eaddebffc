"""Refuses the files of a Delta Lake, Iceberg or Hudi table whose log may have deleted some of their rows."""

import gzip
import posixpath
import re
from collections.abc import Collection, Iterable
from contextlib import suppress
from typing import Any

from jaggraph._files.remote import ask

_ICEBERG_LOG = re.compile(r"\.metadata\.json(\.gz)?$")
_HUDI_FILE = re.compile(r"(.*)_[-\d]+_\d+\.parquet")  # a file's id, a write token and a time


def refuse_tables(fs: Any, files: Collection[str], named_folders: Collection[str]) -> None:
    """Raises if some of `files` belong to such a table, unless a glob names them and it was only appended to.

    `named_folders` are those that the source names as a whole.
    """
    for folder in sorted(_possible_roots(files)):
        is_named_whole = any(f"{folder}/".startswith(f"{named}/") for named in named_folders)
        with suppress(FileNotFoundError, PermissionError, NotADirectoryError):
            _refuse_table(fs, folder, files, is_named_whole)


def _possible_roots(files: Iterable[str]) -> set[str]:
    """The folders in which the files' log would lie: theirs, or above their partitions and `data`."""
    roots = set()
    for folder in set(map(posixpath.dirname, files)):
        while "=" in posixpath.basename(folder):
            folder = posixpath.dirname(folder)
        roots.add(folder)
        if posixpath.basename(folder) == "data":
            roots.add(posixpath.dirname(folder))
    return roots


def _refuse_table(fs: Any, folder: str, files: Collection[str], is_named_whole: bool) -> None:
    if delta := _names(fs, f"{folder}/_delta_log"):
        kind = "a Delta Lake"
        only_appended = _delta_only_appended(fs, delta)
    elif hudi := _names(fs, f"{folder}/.hoodie"):
        kind = "a Hudi"
        only_appended = _hudi_only_appended(hudi, files)
    elif iceberg := list(filter(_ICEBERG_LOG.search, _names(fs, f"{folder}/metadata"))):
        kind = "an Iceberg"
        only_appended = _iceberg_only_appended(fs, iceberg)
    else:
        return
    if is_named_whole or not only_appended:
        other_way = "name its files with a glob" if only_appended else "list the files that it now has"
        raise ValueError(
            f"{folder} is {kind} table, whose files may hold rows that were since deleted or replaced. "
            f"Export it as plain Parquet, or {other_way}."
        )


def _names(fs: Any, folder: str) -> list[str]:
    """A folder and the paths in it; none if there is no such folder."""
    if not ask(fs, "isdir", folder):
        return []
    return [folder, *ask(fs, "ls", folder, detail=False)]


def _delta_only_appended(fs: Any, paths: list[str]) -> bool:
    """Whether the log goes back to its first commit, and no commit removes a file."""
    commits = [path for path in paths if re.fullmatch(r"\d+\.json", posixpath.basename(path))]
    numbers = [int(posixpath.basename(path).removesuffix(".json")) for path in commits]
    if min(numbers, default=0) > 0:
        return False
    return not any(re.search(rb'"remove"\s*:\s*\{', ask(fs, "cat_file", path)) for path in commits)


def _hudi_only_appended(paths: list[str], files: Collection[str]) -> bool:
    ids = [match[1] for file in files if (match := _HUDI_FILE.fullmatch(file))]
    replaces = any(path.endswith((".replacecommit", ".deltacommit")) for path in paths)
    return len(set(ids)) == len(ids) and not replaces


def _iceberg_only_appended(fs: Any, logs: list[str]) -> bool:
    for path in logs:
        content = ask(fs, "cat_file", path)
        if content.startswith(b"\x1f\x8b"):
            content = gzip.decompress(content)
        if set(re.findall(rb'"operation"\s*:\s*"(\w+)"', content)) - {b"append"}:
            return False
    return True
