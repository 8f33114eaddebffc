"""Finds the files that a source names.

Among the files of a folder or glob, it picks the data. What is left is plainly not data, or an error.
"""

import os
import re
from collections.abc import Callable, Collection, Iterable, Mapping
from dataclasses import replace
from functools import partial
from glob import has_magic
from pathlib import PurePosixPath
from posixpath import basename
from typing import Any, NamedTuple

from fsspec.implementations.cached import CachingFileSystem

from jaggraph._errors import DataError
from jaggraph._files.formats import Format, format_by_suffix, format_names
from jaggraph._files.lake_tables import refuse_tables
from jaggraph._files.listing import Listing, fixed_part, glob, walk, without_hugging_face_leftovers
from jaggraph._files.location import File as File
from jaggraph._files.location import Location
from jaggraph._files.remote import ask
from jaggraph._files.secrets import raise_alone

# A single colon, and what follows it to the end of the source or of one link of a chain.
_TREE = re.compile(r"(?<!:):(?!//)([^:]+)(?=::|$)")
_ARCHIVES = re.compile(r"\b(zip|tar|libarchive)(://.*?)?::.*\*")


class FileFilter(NamedTuple):
    """What a `Source` says about the files in its folders and globs.

    Attributes:
        tables: The `File.place` of the files that it joins, which hold no events.
        may_be_csv: Whether its `csv` is set.
        has_reader: Whether its `reader` is set, which may read files of any kind.
    """

    tables: Collection[Any] = frozenset()
    may_be_csv: bool = False
    has_reader: bool = False


NO_FILTER = FileFilter()  # for files that are in no `Source`


def find_files(
    sources: Iterable[str],
    argument: str,
    storage_options: Mapping[str, Any] | None = None,
    file_filter: FileFilter = NO_FILTER,
) -> list[File]:
    """The files of each file, folder, glob or URL in turn; a folder or glob is sorted by path.

    A folder or glob gives all of its data, which must be of one format. `argument` names the source in
    errors.
    """
    files: list[File] = []
    for source in sources:
        location = Location(source, storage_options)
        try:
            matches = _files_with_trees(location, file_filter)
        except Exception as error:  # Each file system has its own types.
            reason = location.scrub(str(error) or repr(error))
            raise_alone(DataError(f'{argument}: cannot list "{location}": {reason}'))
        if not matches:
            message = f"Check the path; a relative one starts from {os.getcwd()}."
            if not file_filter.has_reader:
                message += f" A folder or glob must hold {format_names()} files."
            raise DataError(f'{argument}: no data file matches "{location}". {message}')
        files += [replace(file, source=location, has_reader=file_filter.has_reader) for file in matches]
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


def _files_with_trees(location: Location, file_filter: FileFilter) -> list[File]:
    """Reads `a.root:Events` or `folder:Events` as a tree of those files, unless the colon is in a name."""
    url = location.url
    readings: list[tuple[str, str | None]] = [(url, None)]  # each a URL and a tree
    for colon in _TREE.finditer(url):
        before = url[: colon.start()]
        tree = colon[1]
        is_port = re.search("://[^/]*$", before) and not tree[0].isalpha()
        is_in_credentials = colon[0] not in str(location)
        if is_port or is_in_credentials:
            continue
        # A server may refuse a name that it does not have, so the likelier reading comes first.
        is_likely = re.search(r"(?i)\.root[.\d*]*(\?.*)?$", before) and not os.path.exists(url)
        readings.insert(0 if is_likely else len(readings), (before + url[colon.end() :], tree))

    for path, tree in readings:
        files = _expand(replace(location, url=path), file_filter)
        if files and tree:
            return [replace(file, name=f"{file.name}:{tree}", tree=tree) for file in files]
        if files:
            return files
    return []


def _expand(location: Location, file_filter: FileFilter) -> list[File]:
    """The file that a location names, or the data among the files of its folder or glob."""
    if _ARCHIVES.search(str(location)):
        # Older versions of fsspec would open just the first.
        raise ValueError("a glob cannot match several archives. List each archive.")
    try:
        fs, path = location.file_system()
    except FileNotFoundError:  # of an archive
        return []
    # We keep the copies of `filecache::` ourselves: see `File._local_copy`.
    copy_folder = None
    while isinstance(fs, CachingFileSystem):
        copy_folder = fs.storage[-1]
        fs = fs.fs
    fs.invalidate_cache()

    # 1. What the location matches. A name that exists is no glob, whatever characters it has.
    wants_hidden = False
    try:
        matches = {path: ask(fs, "info", path)}
    except FileNotFoundError:
        matches = glob(fs, path) if has_magic(path) else {}
        wants_hidden = basename(path).startswith(".")
        if not wants_hidden:  # As in a shell, a wildcard does not match a leading dot.
            matches = {name: info for name, info in matches.items() if not basename(name).startswith(".")}
    else:
        if matches[path]["type"] != "directory":
            file = File.listed(fs, path, matches[path])
            return [replace(file, relative=file.base_name, copy_folder=copy_folder)]

    # 2. All the files in that.
    listing: Listing = {}
    for name, info in matches.items():
        listing |= walk(fs, name, info)
    root = path if path in matches else fixed_part(path)
    files = [
        replace(File.listed(fs, name, info), relative=_relative(root, name), copy_folder=copy_folder)
        for name, info in sorted(without_hugging_face_leftovers(fs, listing).items())
        if not _NEVER_DATA.search(name)
    ]

    # 3. The data among them.
    globs_for = partial(_globs_for, location, matches)
    pick = partial(
        _data_files, globs_for=globs_for, wants_hidden=wants_hidden, may_be_csv=file_filter.may_be_csv
    )
    if file_filter.has_reader:
        pick = partial(_files_for_reader, globs_for=globs_for, wants_hidden=wants_hidden)
    data = []
    if file_filter.tables:
        data = pick([file for file in files if file.place not in file_filter.tables])
    if not data:  # One file may hold both the events and a table.
        data = pick(files)
    folders = [name.rstrip("/") for name, info in matches.items() if info["type"] == "directory"]
    refuse_tables(fs, [file.path for file in data], folders)
    return data


def _relative(root: str, path: str) -> str:
    # On the web, a path is a whole URL, with any credentials.
    return str(Location(path)).removeprefix(str(Location(root))).lstrip("/")


def _globs_for(location: Location, matches: Listing, files: list[File]) -> str:
    """Advice on how to name just `files`: a narrower source for each of their suffixes."""
    # In a chain such as `zip://*::s3://b/a.zip`, the first link with a path is the one that names the files.
    links = str(location).split("::")
    number = next((number for number, link in enumerate(links[:-1]) if "://" in link), len(links) - 1)
    link = links[number]
    subfolders = "**/" if any("/" in file.relative for file in files) else ""

    globs = set()
    for file in files:
        suffix = os.path.splitext(file.name)[1]
        is_from_folder = file.path not in matches or link.endswith("**")
        if suffix and is_from_folder:
            folder = link.removesuffix("**").removesuffix("/")
            pattern = f"{folder}/{subfolders}*{suffix}"
        elif suffix and link.endswith("*"):
            pattern = link.removesuffix(".*") + suffix
        else:
            return f"a list of files such as {file.name}"
        globs.add("::".join([*links[:number], pattern, *links[number + 1 :]]))
    return " with ".join(f'"{pattern}"' for pattern in sorted(globs))


# These are never opened. Some begin as Parquet does: its summaries, and what NFS keeps of a deleted file.
# The last is a draft of our own cache, which may be gone at any moment.
_NEVER_DATA = re.compile(
    r"(^|/)(_metadata|_common_metadata|\.nfs[0-9a-f]+|\.#[^/]*|[^/]*\.crc|\.[0-9a-f]{8}-\d+-[0-9a-f]{32})$"
)
# Under `Source.csv`, any file of no known format is CSV, unless its name shows it to be one of these.
_NEVER_EVENTS = (
    "md rst pdf html tex bib cff svg eps toml ini cfg conf log out err lock done md5 sha1 sha256 sha512 dvc "
    "py pyc ipynb sh c cc cpp cxx h"
)
_RARELY_EVENTS = (
    "png jpg jpeg gif json yaml yml xml ckpt onnx pt pth pkl npy npz"  # A `reader` may read these.
)


def _notes(suffixes: str) -> re.Pattern[str]:
    patterns = (
        rf"[^/]*\.({'|'.join(suffixes.split())})~?",
        r"(readme|licen[cs]e|copying|notice|authors|citation|changelog|version|manifest|makefile)(\.txt)?",
        r"((md5|sha\d+)sums?|checksums?)(\.txt)?|success|done|_[^./]*|\.[^/]*|[^/]*:zone\.identifier",
    )
    return re.compile(rf"(^|/)({'|'.join(patterns)})$", re.IGNORECASE)


_NOTE = _notes(f"{_NEVER_EVENTS} {_RARELY_EVENTS}")
_PLAIN_NOTE = _notes(_NEVER_EVENTS)
_COMPRESSED = re.compile(r"\.(gz|bz2|xz|zst|lz4|zip)$", re.IGNORECASE)
_NO_DATA = (
    'Name other files; or if it is CSV, say so: {"files": FILES, "csv": {}}. For any other format, pass '
    "Source(files, reader=...) a function that loads it."
)


def _data_files(
    files: list[File], globs_for: Callable[[list[File]], str], wants_hidden: bool, may_be_csv: bool
) -> list[File]:
    """The files that hold data, which must be of one format. Files of no format that we read are passed over.

    Args:
        globs_for: Says how to name some of the files.
        wants_hidden: Whether the source asks for hidden files.
        may_be_csv: Whether `Source.csv` is set.
    """
    formats = [_format_of(file) for file in files]
    lowest_rank = 0 if may_be_csv else min((row.rank for row in formats if row), default=0)
    by_format: dict[str, list[File]] = {}
    others = []
    for file, row in zip(files, formats, strict=True):
        if row and row.rank == lowest_rank:
            by_format.setdefault(row.name, []).append(file)
        else:
            others.append(file)

    if may_be_csv and by_format.keys() <= {"CSV"}:
        texts = [file for file in others if not _NOTE.search(file.name)]
        others = [file for file in others if _NOTE.search(file.name)]
        if not texts and not by_format:  # as for the glob `*.log`
            texts, others = others, []
        by_format["CSV"] = sorted(by_format.get("CSV", []) + texts, key=lambda file: file.path)

    data = _only_format(by_format, globs_for)
    if unread := _may_hold_events(others, data):
        advice = f"To leave it out, move it or name {globs_for(data)}." if data else _NO_DATA
        if data and lowest_rank > 0:  # Those are less likely to be the data than this file is.
            advice = f"{advice} {_NO_DATA}"
        raise ValueError(f"{unread.name} may hold events, but is not a {format_names()} file. {advice}")
    _refuse_leftovers(data, wants_hidden)
    return data


def _files_for_reader(
    files: list[File], globs_for: Callable[[list[File]], str], wants_hidden: bool
) -> list[File]:
    """All files but the plain notes, which must have one suffix. The arguments are as for `_data_files`."""
    candidates = [file for file in files if not _PLAIN_NOTE.search(file.name)]
    by_suffix: dict[str, list[File]] = {}
    for file in candidates or files:  # There are none for a glob such as `*.log`.
        suffix = PurePosixPath(_without_numbers(file)).suffix.lower()
        by_suffix.setdefault(suffix or "other", []).append(file)
    data = _only_format(by_suffix, globs_for)
    _refuse_leftovers(data, wants_hidden)
    return data


def _only_format(by_format: dict[str, list[File]], globs_for: Callable[[list[File]], str]) -> list[File]:
    if len(by_format) > 1:
        examples = " and ".join(f"{name} files ({group[0].name})" for name, group in by_format.items())
        globs = " or ".join(map(globs_for, by_format.values()))
        raise ValueError(
            f"it has {examples}, and one may be a copy of the other. Name one format: {globs}. "
            "To read several, list them."
        )
    return next(iter(by_format.values()), [])


def _format_of(file: File) -> Format | None:
    """The file's format, if it is one that we read."""
    if file.base_name.startswith("._"):  # macOS keeps the attributes of `a.parquet` in `._a.parquet`
        return file.format_by_magic()
    by_suffix = file.format_by_suffix()
    if by_suffix and by_suffix.trusts_suffix:
        return by_suffix
    # What a file holds counts before its name, which matters only if it is damaged.
    return file.format_by_magic() or by_suffix


def _may_hold_events(others: list[File], data: list[File]) -> File | None:
    """A file that would be data if it were whole, or not compressed. Without data, any file but a note."""
    if not data:
        return next((file for file in others if not _NOTE.search(file.name)), None)
    patterns = {_without_numbers(file) for file in data}
    format_of_data = data[0].format_by_suffix()
    rank = format_of_data.rank if format_of_data else 0
    for file in others:
        if_unpacked = format_by_suffix(_COMPRESSED.sub("", file.name))
        is_like_data = (if_unpacked and if_unpacked.rank <= rank) or _without_numbers(file) in patterns
        # A JSON file or an array may well be a note on data that is in a format which we do not know.
        is_unknown = rank > 0 and not if_unpacked and not _NOTE.search(file.name)
        if (is_like_data or is_unknown) and not file.base_name.startswith("."):
            return file
    return None


def _without_numbers(file: File) -> str:
    return re.sub(r"\d+", "0", file.base_name)


def _refuse_leftovers(files: list[File], wants_hidden: bool) -> None:
    """Raises for the names that programs give to drafts and backups, whose events would come twice."""
    names = {file.name for file in files}
    for file in files:
        if file.base_name.startswith(".") and not wants_hidden:
            raise ValueError(
                f"{file.name} is hidden, so it may be an unfinished copy. Rename it or list it to read it. "
                'To leave it out, move it or use a glob that starts with "[!.]".'
            )
        original = re.sub(r"(~|\.[^./~]+)$", "", file.name)
        if original != file.name and original in names and PurePosixPath(original).suffix:
            raise ValueError(
                f"{file.name} may be a copy of {original}. Move it, or use a glob that leaves it out. "
                "To read both, list them."
            )
