"""Tells whether a source would take in a file that has yet to be written."""

import os
from collections.abc import Iterable, Sequence
from fnmatch import fnmatchcase
from itertools import accumulate
from pathlib import Path

import fsspec
from fsspec.implementations.local import LocalFileSystem

from jaggraph._files.listing import is_hidden


def would_read(source: str, url: str, input_folders: Iterable[str]) -> bool:
    """Whether the file, folder or glob `source` takes in `url`. Neither need exist, and no store is asked.

    `input_folders` are the local folders in which files were found, which may be links to anywhere.
    """
    # In a chain such as `simplecache::s3://bucket/a`, the last part is where the file lies.
    source, url = source.rpartition("::")[2], url.rpartition("::")[2]
    store = fsspec.get_filesystem_class(_protocol(url))
    if _protocol(source) not in ([store.protocol] if isinstance(store.protocol, str) else store.protocol):
        return False
    path, pattern = store._strip_protocol(url), store._strip_protocol(source)
    names = {path}
    if issubclass(store, LocalFileSystem):
        names |= _other_names(path, [*accumulate(pattern.split("/"), "{}/{}".format), *input_folders])
    patterns = {pattern, pattern.rpartition(":")[0] or pattern}  # with and without the name of a ROOT tree
    return any(_matches(each.split("/"), name.split("/")) for each in patterns for name in names)


def _protocol(url: str) -> str:
    return str(fsspec.core.split_protocol(url)[0] or "file")


def _other_names(path: str, folders: Iterable[str]) -> set[str]:
    """The names that a local file has below any of `folders`, when links and `..` are followed."""
    # Writing replaces a link that has the file's own name, so that one is not followed.
    real = Path(os.path.realpath(os.path.dirname(path)), os.path.basename(path))
    places = {folder: os.path.realpath(folder or "/") for folder in folders}
    return {
        "/".join([folder, *real.relative_to(place).parts])
        for folder, place in places.items()
        if real.is_relative_to(place)
    }


def _matches(pattern: Sequence[str], name: Sequence[str]) -> bool:
    """Whether the parts of `pattern` match the file `name`, or a folder above it."""
    if not pattern:
        return not any(map(is_hidden, name[:-1]))
    if not name:
        return False
    passed_over = len(name) > 1 and is_hidden(name[0]) and not is_hidden(pattern[0])
    if pattern[0] == "**":
        return _matches(pattern[1:], name) or (not passed_over and _matches(pattern, name[1:]))
    alike = name[0] == pattern[0] or (fnmatchcase(name[0], pattern[0]) and not passed_over)
    return alike and _matches(pattern[1:], name[1:])
