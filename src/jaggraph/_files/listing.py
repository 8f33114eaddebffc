"""Lists the files in a folder, or in what a glob matches."""

import json
import os
import re
from collections import Counter
from collections.abc import Iterator
from fnmatch import fnmatchcase
from itertools import chain
from posixpath import basename, dirname, join
from typing import Any

from fsspec.implementations.local import LocalFileSystem

from jaggraph._files.remote import ask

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
        hidden = filter(is_hidden, folders)
        if all(any(_enters(part, folder) for part in parts) for folder in hidden):
            matches[path] = info
    return matches


def walk(fs: Any, path: str, info: dict[str, Any]) -> Listing:
    """The file `path`, or the files at any depth below it, but not those in hidden folders."""
    if info.get("islink"):
        info = _local_info(fs, path)
        parent = os.path.realpath(os.path.dirname(path))
        if f"{parent}/".startswith(f"{os.path.realpath(path)}/"):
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
    """Whether one part of a glob, between two slashes, leads into a folder of that name."""
    return fnmatchcase(folder, part) and (is_hidden(part) or not is_hidden(folder))


def is_hidden(name: str) -> bool:
    """Sources pass over a folder with such a name, unless they spell it out."""
    return name.startswith(("_", ".")) and "=" not in name


# The folders that Hugging Face's `save_to_disk` writes

# `map` leaves its results in the folder, and an earlier save may have left more shards.
_LEFTOVER = re.compile(r"cache-.*\.arrow|data-\d+-of-\d+\.arrow|tmp\w{8}")


def without_hugging_face_leftovers(fs: Any, files: Listing) -> Listing:
    """`files`, less what a saved `Dataset` does not count as its own. They may come from one split only."""
    folders = sorted(
        {dirname(path) for path in files if basename(path) == "state.json" or path.endswith(".arrow")}
    )
    for parent, count in Counter(map(dirname, folders)).items():
        if count > 1:
            _refuse_splits(fs, parent)

    shards: dict[str, list[str]] = {}  # of each folder that is a saved `Dataset`
    for folder in folders:
        if entries := _json(fs, join(folder, "state.json"), "_data_files"):
            shards[folder] = [join(folder, entry["filename"]) for entry in entries]
    for path in chain.from_iterable(shards.values()):
        if path not in files and not ask(fs, "exists", path):
            raise ValueError(f"state.json lists {path}, which is missing. Copy or save the folder again.")

    def is_leftover(path: str) -> bool:
        is_unlisted = dirname(path) in shards and path not in shards[dirname(path)]
        return is_unlisted and bool(_LEFTOVER.fullmatch(basename(path)))

    return {path: info for path, info in files.items() if not is_leftover(path)}


def _refuse_splits(fs: Any, folder: str) -> None:
    if splits := _json(fs, join(folder, "dataset_dict.json"), "splits"):
        raise ValueError(
            f"{folder} is a Hugging Face DatasetDict with the splits {', '.join(splits)}. "
            f'Name the folder of one, such as "{join(folder, splits[0])}", or list several.'
        )


def _json(fs: Any, path: str, key: str) -> Any:
    """The value of `key` in a JSON file; `None` if there is no such file or key."""
    try:
        content = json.loads(ask(fs, "cat_file", path))
    except FileNotFoundError:
        return None
    return content.get(key) if isinstance(content, dict) else None
