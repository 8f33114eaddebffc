"""Finds the files that a source names."""

import os
import re
from collections.abc import Iterable, Iterator, Mapping
from dataclasses import replace
from fnmatch import fnmatchcase
from glob import has_magic
from typing import Any

import fsspec
from fsspec.implementations.local import LocalFileSystem

from jaggraph._errors import DataError
from jaggraph._read.file import File as File
from jaggraph._read.file import describe
from jaggraph._read.remote import patiently
from jaggraph._spec.secrets import without_secrets

PARQUET_SUFFIXES = (".parquet", ".parq", ".pq", ".pqt")
_TABLE_LOGS = {"_delta_log": "Delta Lake", ".hoodie": "Hudi"}


def find_files(
    sources: Iterable[str],
    argument: str,
    storage_options: Mapping[str, Any] | None = None,
    suffixes: tuple[str, ...] = PARQUET_SUFFIXES,
) -> list[File]:
    """The files of each file, folder, glob or URL in turn; a folder or glob is sorted by path.

    Folders and globs yield the files that end in one of `suffixes` or begin as Parquet does, and pass
    over names that start with `_` or `.`. `argument` names the source in errors.
    """
    files: dict[tuple[str, Any], File] = {}
    for source in sources:
        try:
            found = _expand(source, dict(storage_options or {}), suffixes)
        except (ImportError, OSError, ValueError) as error:
            message = without_secrets(f'{argument}: cannot list "{source}": {error}', storage_options)
            raise DataError(message) from None
        if not found:
            others = {suffix.split(".")[1].upper() for suffix in suffixes if suffix not in PARQUET_SUFFIXES}
            kinds = " or ".join(["Parquet", *sorted(others)])
            raise DataError(
                f'{argument}: no {kinds} file matches "{without_secrets(source)}". '
                f"Check the path; a relative one starts from {os.getcwd()}."
            )
        for file in found:
            if files.setdefault(file.place, file) is not file:
                raise DataError(
                    f"{argument}: {file.name} is named twice, which would repeat its events. Name it once."
                )
    return [replace(file, storage_options=storage_options) for file in files.values()]


def _expand(source: str, options: dict[str, Any], suffixes: tuple[str, ...]) -> list[File]:
    fs, path = fsspec.core.url_to_fs(source, **options)
    fs.invalidate_cache()
    try:
        matches = {path: patiently(fs.info, path)}
    except FileNotFoundError:
        matches = _glob(fs, path) if has_magic(path) else {}
    else:
        if matches[path]["type"] != "directory":
            return [describe(fs, path, matches[path])]
    listed: dict[str, File] = {}
    for name, info in matches.items():
        listed |= _walk(fs, name, info)
    files = [listed[name] for name in sorted(listed)]
    wanted = [file for file in files if file.path.lower().endswith(suffixes) or file.head() == b"PAR1"]
    # ROOT files are handed on, so that the reader can say how to convert them.
    return wanted or [file for file in files if file.path.lower().endswith(".root")]


def _glob(fs: Any, pattern: str) -> dict[str, dict[str, Any]]:
    root = re.split(r"[*?\[]", pattern, maxsplit=1)[0].rpartition("/")[0]
    if isinstance(fs, LocalFileSystem):
        return {name: fs.info(name) for name in _local_glob(root, pattern[len(root) + 1 :].split("/"))}
    matches = patiently(fs.glob, pattern, detail=True)
    # A pattern that spells out a leading `_` or `.` asks for such names.
    return {name: info for name, info in matches.items() if _hidden(pattern, root) or not _hidden(name, root)}


def _local_glob(path: str, parts: list[str]) -> Iterator[str]:
    """fsspec's glob would silently pass over linked folders and those that it may not list."""
    if not parts:
        yield path
        return
    try:
        names = os.listdir(f"{path}/")
    except (FileNotFoundError, NotADirectoryError):
        if os.path.islink(path):
            os.stat(path)  # raises if the link is broken
        return
    if parts[0] == "**":
        yield from _local_glob(path, parts[1:])
    for name in names:
        if fnmatchcase(name, parts[0]) and (_hidden(parts[0], "") or not _hidden(name, "")):
            yield from _local_glob(f"{path}/{name}", parts if parts[0] == "**" else parts[1:])


def _walk(fs: Any, path: str, info: dict[str, Any]) -> dict[str, File]:
    if info.get("islink"):
        info = fs.info(path)
        if f"{os.path.realpath(os.path.dirname(path))}/".startswith(f"{os.path.realpath(path)}/"):
            raise ValueError(f"{path} links to a folder that holds it. Remove the link, or use a glob.")
    if info["type"] != "directory":
        return {path: describe(fs, path, info)}
    files: dict[str, File] = {}
    for child in patiently(fs.ls, path, detail=True):
        if table := _TABLE_LOGS.get(child["name"].rstrip("/").rpartition("/")[2]):
            raise ValueError(
                f"{path} is a {table} table, whose files may hold rows that were since deleted or replaced. "
                "Export it as plain Parquet, or if it was only ever appended to, name its files with a glob."
            )
        if child["name"].rstrip("/") != path.rstrip("/") and not _hidden(child["name"], path):
            files |= _walk(fs, child["name"], child)
    return files


def _hidden(path: str, root: str) -> bool:
    return any(part.startswith(("_", ".")) and "=" not in part for part in path[len(root) :].split("/"))
