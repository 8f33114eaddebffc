"""Finds the files that a source names, and opens them."""

import os
import re
from collections.abc import Iterable, Iterator, Mapping
from dataclasses import dataclass, field
from fnmatch import fnmatchcase
from glob import has_magic
from typing import Any
from urllib.parse import unquote

import fsspec
import pyarrow as pa
from fsspec.implementations.local import LocalFileSystem

from jaggraph._errors import DataError
from jaggraph._read.remote import RangeFile, patiently
from jaggraph._spec.secrets import without_secrets

PARQUET_SUFFIXES = (".parquet", ".parq", ".pq", ".pqt")
_TABLE_LOGS = {"_delta_log": "Delta Lake", ".hoodie": "Hudi"}
_VERSION_KEYS = ("ETag", "etag", "generation", "mtime", "LastModified", "last_modified", "created")


@dataclass(frozen=True)
class File:
    """One file. `name` is safe to print; `version` changes when the file is rewritten."""

    name: str
    size: int
    version: str
    path: str = field(repr=False)
    fs: Any = field(repr=False)

    @property
    def local(self) -> bool:
        return isinstance(self.fs, LocalFileSystem)

    def open(self) -> Any:
        """A seekable binary file that pyarrow can read. The caller closes it."""
        return pa.OSFile(self.path) if self.local else RangeFile(self.fs, self.path, self.size)

    def head(self) -> bytes:
        """The first four bytes, which tell Parquet (`PAR1`) from ROOT (`root`)."""
        with self.open() as stream:
            return bytes(stream.read(4))

    def partitions(self) -> dict[str, str | None]:
        """The values of the `key=value` folders that the file lies in."""
        pairs = (folder.split("=", 1) for folder in self.path.split("/")[:-1] if "=" in folder[1:])
        return {unquote(k): None if v == "__HIVE_DEFAULT_PARTITION__" else unquote(v) for k, v in pairs}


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
            key = (os.path.realpath(file.path) if file.local else file.name, file.fs.protocol)
            if files.setdefault(key, file) is not file:
                raise DataError(
                    f"{argument}: {file.name} is named twice, which would repeat its events. Name it once."
                )
    return list(files.values())


def local_version(path: str) -> str:
    status = os.stat(path)
    # The change time moves even when a copy keeps the old modification time.
    return f"{status.st_mtime_ns}/{status.st_ctime_ns}"


def _expand(source: str, options: dict[str, Any], suffixes: tuple[str, ...]) -> list[File]:
    fs, path = fsspec.core.url_to_fs(source, **options)
    fs.invalidate_cache()
    try:
        matches = {path: patiently(fs.info, path)}
    except FileNotFoundError:
        matches = _glob(fs, path) if has_magic(path) else {}
    else:
        if matches[path]["type"] != "directory":
            return [_describe(fs, path, matches[path])]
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
        return {path: _describe(fs, path, info)}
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


def _describe(fs: Any, path: str, info: dict[str, Any]) -> File:
    if info.get("size") is None:
        info = patiently(fs.info, path)
    version = next((str(info[key]) for key in _VERSION_KEYS if info.get(key)), "")
    if isinstance(fs, LocalFileSystem):
        return File(path, os.path.getsize(path), local_version(path), path, fs)
    return File(without_secrets(fs.unstrip_protocol(path)), info["size"], version, path, fs)
