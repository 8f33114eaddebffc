"""Where a file really lies, and which version of it lies there, on any fsspec file system."""

import hashlib
import os
import re
from collections.abc import Mapping
from threading import Event
from typing import Any
from urllib.parse import urlsplit

from fsspec.core import OpenFile
from fsspec.implementations.cached import CachingFileSystem
from fsspec.implementations.dirfs import DirFileSystem
from fsspec.implementations.local import LocalFileSystem

from jaggraph._sources.remote import ask
from jaggraph._sources.sharing import borrowed, protocol_of

# What servers call a value that changes with the contents.
_TAGS = ("ETag", "etag", "generation", "blob_id", "xet_hash", "sha", "Content-MD5", "Digest")
_TIMES = ("mtime", "LastModified", "last_modified", "Last-Modified", "modify", "modificationTime")
# The storage options that say how to reach a file. Any other may say which file it is.
_ACCESS = re.compile("key|secret|token|password|credential|anon|auth|headers|cache|block_size|version_aware")


def place(fs: Any, path: str) -> tuple[str, Any]:
    """Equal only for two names of one file. It holds no credentials."""
    if isinstance(fs, LocalFileSystem):
        return os.path.realpath(path), fs.protocol
    if isinstance(fs, CachingFileSystem):
        return place(fs.fs, path)
    if isinstance(fs, DirFileSystem):
        return place(fs.fs, f"{fs.path}/{path}")
    if archive := _archive(fs):
        return path, place(archive.fs, archive.path)
    if "http" in fs.protocol:
        url = urlsplit(path)
        return checksum(url.netloc.rpartition("@")[2].lower(), url.path, url.query), url.scheme
    return checksum(path, fs.storage_args, _address(fs.storage_options)), protocol_of(fs)


def stamp(
    fs: Any, path: str, info: Mapping[str, Any] | None = None, stop: Event | None = None
) -> dict[str, Any]:
    """A `File`'s `size`, `modified` and `changed`: from a listing's `info`, or else as they are now."""
    if isinstance(fs, LocalFileSystem):
        status = os.stat(path)
        return {
            "size": status.st_size,
            "modified": str(status.st_mtime_ns),
            "changed": str(status.st_ctime_ns),
        }
    if info is None or info.get("size") is None:
        with borrowed(fs) as own:
            own.invalidate_cache(path)
        info = ask(fs, "info", path, stop=stop)
    if archive := _archive(fs):
        # A member's own time says nothing: archives are often written with a fixed one. Nor does the
        # server's version of an archive of which fsspec may hold an old copy.
        if isinstance(archive.fs, CachingFileSystem):
            return {"size": info["size"], "modified": "", "changed": ""}
        whole = stamp(archive.fs, archive.path, stop=stop)
        modified = whole["modified"] and f"{whole['modified']}/{whole['size']}"
        return {"size": info["size"], "modified": modified, "changed": whole["changed"]}
    # In memory, writing a file creates it anew.
    keys = ("created",) if protocol_of(fs) == "memory" else _TAGS + _TIMES
    modified = next((str(info[key]) for key in keys if info.get(key)), "")
    return {"size": info.get("size"), "modified": modified, "changed": ""}


def checksum(*values: Any) -> str:
    return hashlib.blake2b(repr(values).encode(), digest_size=16).hexdigest()


def _archive(fs: Any) -> Any:
    """The `OpenFile` that a zip or tar file system reads from."""
    archive = getattr(fs, "of", None)
    return archive if isinstance(archive, OpenFile) else None


def _address(options: Mapping[str, Any]) -> list[tuple[str, Any]]:
    kept = sorted(key for key in options if not _ACCESS.search(key))
    return [
        (key, _address(options[key]) if isinstance(options[key], Mapping) else options[key]) for key in kept
    ]
