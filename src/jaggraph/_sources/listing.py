"""Lists the files in a folder, or in what a glob matches."""

import os
import re
from collections.abc import Iterator
from fnmatch import fnmatchcase
from typing import Any

from fsspec.implementations.local import LocalFileSystem

from jaggraph._sources.remote import ask

Listing = dict[str, dict[str, Any]]  # what the file system says of each path


def fixed_part(pattern: str) -> str:
    """The folder above a glob's first wildcard."""
    return re.split(r"[*?\[]", pattern, maxsplit=1)[0].rpartition("/")[0]


def glob(fs: Any, pattern: str) -> Listing:
    """The files and folders that match. Hidden folders count only if the pattern spells their `_` or `.`."""
    root = fixed_part(pattern)
    parts = pattern[len(root) :].lstrip("/").split("/")
    if isinstance(fs, LocalFileSystem):
        return {name: _local_info(fs, name) for name in _local_glob(root, parts)}
    matches = {}
    for path, info in ask(fs, "glob", pattern, detail=True).items():
        names = path[len(root) :].split("/")
        folders = names if info["type"] == "directory" else names[:-1]
        if all(any(_enters(part, name) for part in parts) for name in folders if is_hidden(name)):
            matches[path] = info
    return matches


def walk(fs: Any, path: str, info: dict[str, Any]) -> Listing:
    """The file `path`, or the files at any depth below it, but not those in hidden folders."""
    if info.get("islink"):
        info = _local_info(fs, path)
        if f"{os.path.realpath(os.path.dirname(path))}/".startswith(f"{os.path.realpath(path)}/"):
            raise ValueError(f"{path} links to a folder that holds it. Remove the link, or use a glob.")
    if info["type"] != "directory":
        return {path: info}
    children = {child["name"].rstrip("/"): child for child in ask(fs, "ls", path, detail=True)}
    children.pop(path.rstrip("/"), None)
    files: Listing = {}
    for name, child in children.items():
        is_folder = os.path.isdir(name) if child.get("islink") else child["type"] == "directory"
        if not (is_folder and is_hidden(name.rpartition("/")[2])):
            files |= walk(fs, child["name"], child)
    return files


def _local_glob(path: str, parts: list[str]) -> Iterator[str]:
    """fsspec's glob would silently pass over linked folders and those that it may not list."""
    if not parts:
        yield path
        return
    try:
        names = os.listdir(f"{path}/")
    except (FileNotFoundError, NotADirectoryError):
        if os.path.islink(path) and not is_hidden(os.path.basename(path)):
            os.stat(path)  # raises if the link is broken
        return
    if parts[0] == "**":
        yield from _local_glob(path, parts[1:])
    for name in names:
        child = f"{path}/{name}"
        if _enters(parts[0], name) or (fnmatchcase(name, parts[0]) and not os.path.isdir(child)):
            yield from _local_glob(child, parts if parts[0] == "**" else parts[1:])


def _local_info(fs: Any, path: str) -> dict[str, Any]:
    """Follows a link. A broken one is left for whoever wants to read it: editors use them as locks."""
    try:
        return dict(fs.info(path))
    except FileNotFoundError:
        return {"type": "file"}


def _enters(part: str, folder: str) -> bool:
    return fnmatchcase(folder, part) and (is_hidden(part) or not is_hidden(folder))


def is_hidden(name: str) -> bool:
    """Sources pass over a folder with such a name, unless they spell it out."""
    return name.startswith(("_", ".")) and "=" not in name
