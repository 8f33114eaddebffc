"""One local or remote file: its name, its version and its bytes.

Where a file really lies, and which version of it lies there, on any fsspec file system.
"""

import hashlib
import os
import re
from collections.abc import Mapping
from dataclasses import dataclass, field, replace
from functools import cached_property
from tempfile import TemporaryDirectory
from threading import Event
from typing import Any
from urllib.parse import unquote, urlsplit
from uuid import uuid4

import pyarrow as pa
import xxhash
from fsspec.core import OpenFile
from fsspec.implementations.cached import CachingFileSystem
from fsspec.implementations.dirfs import DirFileSystem
from fsspec.implementations.local import LocalFileSystem

from jaggraph._files.remote import RangeFile, ask, borrowed, protocol_of
from jaggraph._files.secrets import without_secrets

_DIGESTED = 1 << 13
_BLOCK = 1 << 22


@dataclass(frozen=True)
class File:
    """One file, as it was when it was listed.

    Attributes:
        name: Safe to print.
        modified: The modification time, or a server's tag for the contents; empty if there is neither.
            A file in an archive has the archive's, and its `changed` too.
        changed: The change time of a local file. It moves even when a copy keeps the modification time.
        tree: The tree that the source names in a ROOT file.
        relative: The path below the folder or glob that named the file; or else its base name.
        listing: Without `modified`, a random text, so that nothing cached about an earlier file is used.
        source: What the user wrote, with any credentials.
        copies: The folder for a local copy, if the source asks for one with `filecache::`.
    """

    name: str
    size: int
    modified: str
    changed: str
    path: str = field(repr=False)
    fs: Any = field(repr=False)
    tree: str | None = None
    relative: str = field(default="", compare=False)
    listing: str = field(default="", repr=False)
    source: str = field(default="", repr=False, compare=False)
    copies: str | None = field(default=None, repr=False, compare=False)
    storage_options: Mapping[str, Any] | None = field(default=None, repr=False, compare=False)

    @property
    def local(self) -> bool:
        return isinstance(self.fs, LocalFileSystem)

    @property
    def version(self) -> str:
        """Changes with the contents. It is empty where nothing does."""
        return self.modified and f"{self.modified}/{self.changed}"

    @property
    def stamp(self) -> tuple[int, str, str]:
        return self.size, self.modified, self.changed

    @cached_property
    def place(self) -> tuple[str, Any]:
        """Equal only for two names of one file. It holds no credentials."""
        return place(self.fs, self.path)

    def open(self) -> Any:
        """A seekable binary file that pyarrow can read. The caller closes it."""
        return pa.OSFile(self.path) if self.local else self.ranges()

    def ranges(self, stop: Event | None = None) -> RangeFile:
        """A seekable binary file that holds nothing open between reads."""
        if self.copies and not self.local:
            return RangeFile(LocalFileSystem(), self._local_copy(self.copies, stop), self.size)
        return RangeFile(self.fs, self.path, self.size, stop)

    def head(self, size: int = 4) -> bytes:
        """The first bytes, which tell the formats apart."""
        return self.ranges().between(0, size)

    def digest(self) -> str:
        """A checksum of the size and of both ends, where formats keep their identifiers and indexes."""
        ends = self.head(_DIGESTED) + self.ranges().between(max(self.size - _DIGESTED, 0), self.size)
        return hashlib.blake2b(b"%d:%b" % (self.size, ends), digest_size=8).hexdigest()

    def checksum(self) -> str:
        """A checksum of all the bytes."""
        checksum = xxhash.xxh3_64()
        stream = self.ranges()
        for start in range(0, self.size, _BLOCK):
            checksum.update(stream.between(start, start + _BLOCK))
        return checksum.hexdigest()

    def refreshed(self, stop: Event | None = None) -> "File":
        """The same file as it is now."""
        return replace(self, **stamp(self.fs, self.path, stop=stop))

    def partitions(self) -> dict[str, str | None]:
        """The values of the `key=value` folders that the file lies in. A URL's query is not a folder."""
        folders = self.name.removesuffix(f":{self.tree}").split("://", 1)[-1].split("/")[:-1]
        pairs = (folder.split("=", 1) for folder in folders if "=" in folder[1:])
        return {unquote(k): None if v == "__HIVE_DEFAULT_PARTITION__" else unquote(v) for k, v in pairs}

    def scrub(self, text: str) -> str:
        """`text` without the credentials that this file is read with."""
        return without_secrets(text, self.storage_options, self.source)

    def _local_copy(self, folder: str, stop: Event | None) -> str:
        """Downloads each version once. fsspec's own copy may be of an old version, or be half written."""
        path = os.path.join(folder, checksum(self.place, self.stamp, self.listing))
        if not os.path.exists(path):
            os.makedirs(folder, exist_ok=True)
            with TemporaryDirectory(prefix=".", dir=folder) as drafts:
                draft, before = os.path.join(drafts, "draft"), self.refreshed(stop)
                ask(self.fs, "get_file", self.path, draft, stop=stop)
                if os.path.getsize(draft) != self.size or self.refreshed(stop) != before:
                    raise OSError("it changed while it was downloaded")
                os.replace(draft, path)
        return path


def describe(fs: Any, path: str, info: dict[str, Any]) -> File:
    """The file at `path`, of which a listing said `info`."""
    now = stamp(fs, path, info)
    if isinstance(fs, LocalFileSystem):
        return File(path, path=path, fs=fs, **now)
    name = without_secrets(fs.unstrip_protocol(path))
    if now["size"] is None:
        raise ValueError(f"the server does not tell the size of {name}. Download the file first.")
    return File(name, path=path, fs=fs, listing="" if now["modified"] else uuid4().hex, **now)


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
