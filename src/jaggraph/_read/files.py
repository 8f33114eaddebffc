"""Finds the files that a source names."""

import json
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
from jaggraph._read.formats import SUFFIXES, format_by_name, format_by_start
from jaggraph._read.remote import patiently
from jaggraph._spec.secrets import without_secrets

PARQUET_SUFFIXES = SUFFIXES["Parquet"]
_TABLE_LOGS = {"_delta_log": "a Delta Lake", ".hoodie": "a Hudi"}
_ICEBERG_LOG = re.compile(r"/metadata/[^/]*\.metadata\.json(\.gz)?$")
_TREE = re.compile(r"(.+\.root(?:\.\d+)?(?:\?[^:]*)?):([^:]+)", re.IGNORECASE)


def find_files(
    sources: Iterable[str],
    argument: str,
    storage_options: Mapping[str, Any] | None = None,
    suffixes: tuple[str, ...] = PARQUET_SUFFIXES,
) -> list[File]:
    """The files of each file, folder, glob or URL in turn; a folder or glob is sorted by path.

    A folder or glob gives the files that end in one of `suffixes` or begin as Parquet does. If it has none,
    it gives those of the one other format that it has. Names that start with `_` or `.` are passed over.
    `argument` names the source in errors.
    """
    files: list[File] = []
    for source in sources:
        try:
            found = _with_trees(source, dict(storage_options or {}), suffixes)
        except (ImportError, OSError, ValueError) as error:
            message = without_secrets(f'{argument}: cannot list "{source}": {error}', storage_options)
            raise DataError(message) from None
        if not found:
            known = {suffix for each in SUFFIXES.values() for suffix in each}
            others = {suffix.split(".")[1].upper() for suffix in suffixes if suffix not in known}
            _, *kinds, last = *SUFFIXES, *sorted(others)
            raise DataError(
                f'{argument}: no Parquet file matches "{without_secrets(source)}", nor any '
                f"{', '.join(kinds)} or {last} file. "
                f"Check the path; a relative one starts from {os.getcwd()}."
            )
        files += [replace(file, storage_options=storage_options) for file in found]
    refuse_repeats(argument, ((file, file.tree) for file in files))
    return files


def refuse_repeats(argument: str, files: Iterable[tuple[File, str | None]]) -> None:
    """Raises if a file comes twice with the same tree, under any name."""
    seen = set()
    for file, tree in files:
        if (key := (file.place, tree)) in seen:
            raise DataError(
                f"{argument}: {file.name} is named twice, which would repeat its events. Name it once."
            )
        seen.add(key)


def _with_trees(source: str, options: dict[str, Any], suffixes: tuple[str, ...]) -> list[File]:
    """Reads `a.root:Events` as a tree of `a.root`, unless there is no such file."""
    if match := _TREE.fullmatch(source):
        path, tree = match.groups()
        if not os.path.exists(source) and (found := _expand(path, options, suffixes)):
            return [replace(file, name=f"{file.name}:{tree}", tree=tree) for file in found]
    return _expand(source, options, suffixes)


def _expand(source: str, options: dict[str, Any], suffixes: tuple[str, ...]) -> list[File]:
    fs, path = fsspec.core.url_to_fs(source, **options)
    fs.invalidate_cache()
    try:
        matches = {path: patiently(fs.info, path)}
    except FileNotFoundError:
        matches = _glob(fs, path) if has_magic(path) else {}
    else:
        if matches[path]["type"] != "directory":
            return [_below(path.rpartition("/")[0], describe(fs, path, matches[path]))]
    listed: dict[str, File] = {}
    for name, info in matches.items():
        listed |= _walk(fs, name, info)
    root = path if path in matches else _fixed_part(path)
    return _one_format([_below(root, listed[name]) for name in sorted(listed)], suffixes)


def _below(root: str, file: File) -> File:
    return replace(file, relative=without_secrets(file.path).removeprefix(without_secrets(root)).lstrip("/"))


def _fixed_part(pattern: str) -> str:
    """The folder above a glob's first wildcard."""
    return re.split(r"[*?\[]", pattern, maxsplit=1)[0].rpartition("/")[0]


def _one_format(files: list[File], suffixes: tuple[str, ...]) -> list[File]:
    formats: dict[str | None, list[File]] = {}
    for file in files:
        preferred = file.name.lower().endswith(suffixes)
        # What a file holds counts before its name, which matters only if it is damaged.
        kind = "Parquet" if preferred else format_by_start(file)
        named = format_by_name(file)
        # Four bytes of 0xff, with which an Arrow stream begins, are too little to go by.
        formats.setdefault(named if kind in (None, "Arrow") else kind, []).append(file)
    formats.pop(None, None)
    if len(formats) > 1 and "Parquet" not in formats:
        examples = " and ".join(f"{kind} files ({found[0].name})" for kind, found in formats.items())
        raise ValueError(f"it has {examples}. Choose one format with a glob.")
    return formats.get("Parquet") or next(iter(formats.values()), [])


def _glob(fs: Any, pattern: str) -> dict[str, dict[str, Any]]:
    root = _fixed_part(pattern)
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
    children = {child["name"].rstrip("/"): child for child in patiently(fs.ls, path, detail=True)}
    names = {name.rpartition("/")[2] for name in children}
    files: dict[str, File] = {}
    for name, child in children.items():
        if name != path.rstrip("/") and not _hidden(name, path):
            files |= _walk(fs, child["name"], child)
    tables = [_TABLE_LOGS[name] for name in names if name in _TABLE_LOGS]
    if "metadata" in names and any(_ICEBERG_LOG.match(name, len(path.rstrip("/"))) for name in files):
        tables.append("an Iceberg")
    if tables:
        raise ValueError(
            f"{path} is {tables[0]} table, whose files may hold rows that were since deleted or replaced. "
            "Export it as plain Parquet, or if it was only ever appended to, name its files with a glob."
        )
    return _saved_by_datasets(path, files) if {"state.json", "dataset_info.json"} <= names else files


def _saved_by_datasets(folder: str, files: dict[str, File]) -> dict[str, File]:
    """The files that Hugging Face's `save_to_disk` lists. Later calls leave caches in the same folder."""
    folder = folder.rstrip("/")
    with files[f"{folder}/state.json"].ranges() as stream:
        listed = json.loads(stream.read()).get("_data_files")
    if listed is None:
        return files
    paths = [f"{folder}/{each['filename']}" for each in listed]
    if missing := [path for path in paths if path not in files]:
        raise ValueError(f"state.json lists {missing[0]}, which is missing. Copy or save the folder again.")
    return {path: files[path] for path in paths}


def _hidden(path: str, root: str) -> bool:
    return any(part.startswith(("_", ".")) and "=" not in part for part in path[len(root) :].split("/"))
