"""One local or remote file: its name, its version and its bytes."""

import hashlib
import os
from collections.abc import Mapping
from dataclasses import dataclass, field, replace
from threading import Event
from typing import Any
from urllib.parse import unquote

import pyarrow as pa
from fsspec.implementations.local import LocalFileSystem

from jaggraph._read.remote import RangeFile, patiently
from jaggraph._spec.secrets import without_secrets

_VERSION_KEYS = ("ETag", "etag", "generation", "mtime", "LastModified", "last_modified", "created")
_DIGESTED = 1 << 13


@dataclass(frozen=True)
class File:
    """One file, as it was when it was listed.

    Attributes:
        name: Safe to print.
        modified: The modification time, or a server's tag for the contents.
        changed: The change time of a local file. It moves even when a copy keeps the modification time.
        tree: The tree that the source names in a ROOT file.
        relative: The path below the folder or glob that named the file; or else its base name.
    """

    name: str
    size: int
    modified: str
    changed: str
    path: str = field(repr=False)
    fs: Any = field(repr=False)
    tree: str | None = None
    relative: str = field(default="", compare=False)
    storage_options: Mapping[str, Any] | None = field(default=None, repr=False, compare=False)

    @property
    def local(self) -> bool:
        return isinstance(self.fs, LocalFileSystem)

    @property
    def version(self) -> str:
        return f"{self.modified}/{self.changed}" if self.local else self.modified

    @property
    def stamp(self) -> tuple[int, str, str]:
        return self.size, self.modified, self.changed

    @property
    def place(self) -> tuple[str, Any]:
        """Equal for two names of the same file."""
        return os.path.realpath(self.path) if self.local else self.path, self.fs.protocol

    def open(self) -> Any:
        """A seekable binary file that pyarrow can read. The caller closes it."""
        return pa.OSFile(self.path) if self.local else self.ranges()

    def ranges(self, stop: Event | None = None) -> RangeFile:
        """A seekable binary file that holds nothing open between reads."""
        return RangeFile(self.fs, self.path, self.size, stop)

    def head(self, size: int = 4) -> bytes:
        """The first bytes, which tell the formats apart."""
        return self.ranges().between(0, size)

    def digest(self) -> str:
        """A checksum of the size and of both ends, where formats keep their identifiers and indexes."""
        ends = self.head(_DIGESTED) + self.ranges().between(max(self.size - _DIGESTED, 0), self.size)
        return hashlib.blake2b(b"%d:%b" % (self.size, ends), digest_size=8).hexdigest()

    def refreshed(self, stop: Event | None = None) -> "File":
        """The same file as it is now."""
        if self.local:
            return replace(self, **_local_stamp(self.path))
        self.fs.invalidate_cache(self.path)
        return replace(self, **_remote_stamp(patiently(self.fs.info, self.path, stop=stop)))

    def partitions(self) -> dict[str, str | None]:
        """The values of the `key=value` folders that the file lies in. A URL's query is not a folder."""
        folders = without_secrets(self.path).split("/")[:-1]
        pairs = (folder.split("=", 1) for folder in folders if "=" in folder[1:])
        return {unquote(k): None if v == "__HIVE_DEFAULT_PARTITION__" else unquote(v) for k, v in pairs}

    def scrub(self, text: str) -> str:
        """`text` without the credentials that this file is read with."""
        return without_secrets(text, self.storage_options)


def describe(fs: Any, path: str, info: dict[str, Any]) -> File:
    """The file at `path`, of which a listing said `info`."""
    if isinstance(fs, LocalFileSystem):
        return File(path, path=path, fs=fs, **_local_stamp(path))
    if info.get("size") is None:
        info = patiently(fs.info, path)
    name = without_secrets(fs.unstrip_protocol(path))
    if info.get("size") is None:
        raise ValueError(f"the server does not tell the size of {name}. Download the file first.")
    return File(name, path=path, fs=fs, **_remote_stamp(info))


def _local_stamp(path: str) -> dict[str, Any]:
    status = os.stat(path)
    return {"size": status.st_size, "modified": str(status.st_mtime_ns), "changed": str(status.st_ctime_ns)}


def _remote_stamp(info: dict[str, Any]) -> dict[str, Any]:
    modified = next((str(info[key]) for key in (*_VERSION_KEYS, "Last-Modified") if info.get(key)), "")
    return {"size": info["size"], "modified": modified, "changed": ""}
