"""Names files without showing their credentials, and tells one version of a file from another.

A `Location` is what the user wrote: a file, folder, glob or URL. Listing it gives `File`s. The `str` of
either is safe to show.

A file has two ids. Its `content_id` survives a copy, so checkpoints recognise a file by it. Its `version_id`
does not, but it changes with any rewrite, so results that are kept on disk are filed under it.
"""

import hashlib
import os
import re
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field, replace
from functools import cached_property
from pathlib import Path
from typing import Any, NamedTuple
from urllib.parse import unquote, urlsplit
from uuid import uuid4

import fsspec
import pyarrow as pa
import xxhash
from fsspec.core import OpenFile
from fsspec.implementations.cached import CachingFileSystem
from fsspec.implementations.dirfs import DirFileSystem
from fsspec.implementations.local import LocalFileSystem

from jaggraph._files import drafts
from jaggraph._files.formats import MAGIC_BYTES, Format, format_by_magic, format_by_suffix, without_suffix
from jaggraph._files.remote import RangeFile, ask, attempt, borrowed, may_hold_open, protocol_of
from jaggraph._files.secrets import without_secrets
from jaggraph._hashing import digest

_END_BYTES = 1 << 13  # of each end of a file, for its `content_id`
_BLOCK_BYTES = 1 << 22
_HIVE_NULL = "__HIVE_DEFAULT_PARTITION__"


@dataclass(frozen=True, repr=False)
class Location:
    """A file, folder, glob or URL as the user wrote it, and the options that reach it.

    Both may hold credentials. So show `str(location)`, and pass what a library says through `scrub`.
    """

    url: str
    storage_options: Mapping[str, Any] | None = field(default=None, compare=False)

    def __repr__(self) -> str:
        return without_secrets(self.url)

    def scrub(self, message: str) -> str:
        """A message without the credentials of this location."""
        return without_secrets(message, self.storage_options, self.url)

    def file_system(self) -> tuple[Any, str]:
        """The fsspec file system, and the path within it."""
        fs, path = attempt(lambda: fsspec.core.url_to_fs(self.url, **(self.storage_options or {})))
        return fs, path


class Status(NamedTuple):
    """What a file system says of a file.

    Attributes:
        modified: The modification time, or a server's tag for the contents; empty if there is neither.
            A file in an archive has the archive's, and its `changed` too.
        changed: The change time of a local file. It moves even when a copy keeps the modification time, but
            also for a new link, owner or mode.
    """

    size: int
    modified: str
    changed: str


@dataclass(frozen=True)
class File:
    """One file, as it was when it was listed.

    Attributes:
        name: Its whole path or URL, with its tree. It is safe to show.
        tree: The tree that the source names in a ROOT file.
        nonce: Random if the file has no `version_id`, so that it never equals a file that was listed before.
        source: The location that named it.
        relative: Its path below that folder or glob; or else its base name.
        copy_folder: Where to keep a local copy, if the source asks for one with `filecache::`.
        has_reader: Whether the user's `reader` reads it, so that any suffix is that of its format.
    """

    name: str
    status: Status
    path: str = field(repr=False)
    fs: Any = field(repr=False)
    tree: str | None = None
    nonce: str = field(default="", repr=False)
    source: Location = field(default=Location(""), compare=False)
    relative: str = field(default="", compare=False)
    copy_folder: str | None = field(default=None, repr=False, compare=False)
    has_reader: bool = field(default=False, repr=False, compare=False)

    @classmethod
    def listed(cls, fs: Any, path: str, info: Mapping[str, Any]) -> "File":
        """The file at `path`, of which a listing said `info`."""
        status = _status(fs, path, info)
        if isinstance(fs, LocalFileSystem):
            return cls(path, status, path, fs)
        name = str(Location(fs.unstrip_protocol(path)))
        if status.size is None:
            raise ValueError(f"the server does not tell the size of {name}. Download the file first.")
        return cls(name, status, path, fs, nonce="" if status.modified else uuid4().hex)

    # Its names

    def __str__(self) -> str:
        return self.name

    @property
    def base_name(self) -> str:
        """Its name without folders or tree."""
        return self._name_without_tree.rpartition("/")[2]

    @property
    def stem(self) -> str:
        """`base_name` without the suffix of its format."""
        return without_suffix(self.base_name, of_any_format=self.has_reader)

    @property
    def _name_without_tree(self) -> str:
        return self.name.removesuffix(f":{self.tree}")

    @cached_property
    def place(self) -> tuple[str, Any]:
        """Equal only for two names of one file. It holds no credentials."""
        return _place(self.fs, self.path)

    def partitions(self) -> dict[str, str | None]:
        """The values of the `key=value` folders that the file lies in. A URL's query is not a folder."""
        *folders, _ = self._name_without_tree.split("://", 1)[-1].split("/")
        partitions = {}
        for folder in folders:
            if "=" in folder[1:]:
                key, value = folder.split("=", 1)
                partitions[unquote(key)] = None if value == _HIVE_NULL else unquote(value)
        return partitions

    def format_by_suffix(self) -> Format | None:
        return format_by_suffix(self.base_name)

    def format_by_magic(self) -> Format | None:
        return format_by_magic(self.head(MAGIC_BYTES))

    # Its version

    @property
    def size(self) -> int:
        return self.status.size

    @property
    def version_id(self) -> str | None:
        """Changes when the file is moved or rewritten. It is `None` if its store would not show that."""
        return digest([self.place, *self.status]) if self.status.modified else None

    def content_id(self) -> str:
        """A checksum of the size and of both ends, where formats keep their identifiers and indexes."""
        tail = self.ranges().between(max(self.size - _END_BYTES, 0), self.size)
        ends = self.head(_END_BYTES) + tail
        return hashlib.blake2b(b"%d:%b" % (self.size, ends), digest_size=8).hexdigest()

    def checksum(self) -> str:
        """A checksum of all the bytes."""
        checksum = xxhash.xxh3_64()
        stream = self.ranges()
        for start in range(0, self.size, _BLOCK_BYTES):
            checksum.update(stream.between(start, start + _BLOCK_BYTES))
        return checksum.hexdigest()

    def refreshed(self) -> "File":
        """The same file as it is now."""
        return replace(self, status=_status(self.fs, self.path))

    def is_rewritten(self, now: "File", has_other_bytes: Callable[["File"], bool]) -> bool:
        """Whether the file as it is `now` has other contents. Its bytes are read only as a last resort."""
        if now.status == self.status and self.status.modified:
            return False
        if (now.size, now.status.modified) != (self.size, self.status.modified):
            return True
        return has_other_bytes(now)

    # Its bytes

    @property
    def local(self) -> bool:
        return isinstance(self.fs, LocalFileSystem)

    def open(self) -> Any:
        """A seekable binary file that pyarrow can read. The caller closes it."""
        return pa.OSFile(self.path) if self.local and may_hold_open() else self.ranges()

    def ranges(self) -> RangeFile:
        """A seekable binary file that holds nothing open between reads."""
        if self.copy_folder and not self.local:
            return RangeFile(LocalFileSystem(), self._local_copy(self.copy_folder), self.size)
        return RangeFile(self.fs, self.path, self.size)

    def head(self, size: int) -> bytes:
        return self.ranges().between(0, size)

    def _local_copy(self, folder: str) -> str:
        """Downloads each version once. fsspec's own copy may be of an old version, or be half written."""
        path = Path(folder, digest([self.place, *self.status, self.nonce]))
        if not path.exists():
            before = self.refreshed()
            with drafts.atomic(path) as draft:
                ask(self.fs, "get_file", self.path, str(draft))
                if draft.stat().st_size != self.size or self.refreshed() != before:
                    raise OSError("it changed while it was downloaded")
        return str(path)


# What servers call a value that changes with the contents.
_TAGS = ("ETag", "etag", "generation", "blob_id", "xet_hash", "sha", "Content-MD5", "Digest")
_TIMES = ("mtime", "LastModified", "last_modified", "Last-Modified", "modify", "modificationTime")
# The storage options that say how to reach a file. Any other may say which file it is.
_ACCESS = re.compile("key|secret|token|password|credential|anon|auth|headers|cache|block_size|version_aware")


def _place(fs: Any, path: str) -> tuple[str, Any]:
    if isinstance(fs, LocalFileSystem):
        return os.path.realpath(path), fs.protocol
    if isinstance(fs, CachingFileSystem):
        return _place(fs.fs, path)
    if isinstance(fs, DirFileSystem):
        return _place(fs.fs, f"{fs.path}/{path}")
    if archive := _archive(fs):
        return path, _place(archive.fs, archive.path)
    if "http" in fs.protocol:
        url = urlsplit(path)
        return digest([url.netloc.rpartition("@")[2].lower(), url.path, url.query]), url.scheme
    return digest([path, fs.storage_args, _address(fs.storage_options)]), protocol_of(fs)


def _status(fs: Any, path: str, info: Mapping[str, Any] | None = None) -> Status:
    """From a listing's `info`, or else as it is now."""
    if isinstance(fs, LocalFileSystem):
        stat = os.stat(path)
        return Status(stat.st_size, str(stat.st_mtime_ns), str(stat.st_ctime_ns))

    if info is None or info.get("size") is None:
        with borrowed(fs) as usable:
            usable.invalidate_cache(path)
        info = ask(fs, "info", path)
    size: Any = info.get("size")

    if archive := _archive(fs):
        # A member's own time says nothing: archives are often written with a fixed one. Nor does the
        # server's version of an archive of which fsspec may hold an old copy.
        if isinstance(archive.fs, CachingFileSystem):
            return Status(size, "", "")
        whole = _status(archive.fs, archive.path)
        modified = f"{whole.modified}/{whole.size}" if whole.modified else ""
        return Status(size, modified, whole.changed)

    # In memory, writing a file creates it anew.
    keys = ("created",) if protocol_of(fs) == "memory" else _TAGS + _TIMES
    modified = next((str(info[key]) for key in keys if info.get(key)), "")
    return Status(size, modified, "")


def _archive(fs: Any) -> Any:
    """The `OpenFile` that a zip or tar file system reads from."""
    archive = getattr(fs, "of", None)
    return archive if isinstance(archive, OpenFile) else None


def _address(options: Mapping[str, Any]) -> list[tuple[str, Any]]:
    """The storage options that may say which file is meant, in a fixed order."""
    address = []
    for key in sorted(options):
        if not _ACCESS.search(key):
            value = options[key]
            address.append((key, _address(value) if isinstance(value, Mapping) else value))
    return address
