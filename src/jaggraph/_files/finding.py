"""Finds the files that a source names.

Picks the data among the files of a folder or glob. What is left is plainly not data, or an error.
"""

import os
import re
from collections.abc import Callable, Collection, Iterable, Mapping
from dataclasses import replace
from functools import partial
from glob import has_magic
from pathlib import PurePosixPath
from typing import Any, NamedTuple

import fsspec
from fsspec.implementations.cached import CachingFileSystem

from jaggraph._errors import DataError
from jaggraph._files.formats import SUFFIXES, format_by_name, format_by_start
from jaggraph._files.lake_tables import refuse_tables
from jaggraph._files.listing import Listing, fixed_part, glob, saved_files, walk
from jaggraph._files.location import File as File
from jaggraph._files.location import describe
from jaggraph._files.remote import ask, attempt
from jaggraph._files.secrets import raise_alone, without_secrets

# A single colon, and what follows it to the end of the source or of one link of a chain.
_TREE = re.compile(r"(?<!:):(?!//)([^:]+)(?=::|$)")
_ARCHIVES = re.compile(r"\b(zip|tar|libarchive)(://.*?)?::.*\*")


class Search(NamedTuple):
    """What a `Source` says about the files in its folders and globs.

    Attributes:
        tables: The `File.place` of the files that it joins, which hold no events.
        may_be_csv: Whether its `csv` is set.
    """

    tables: Collection[Any] = frozenset()
    may_be_csv: bool = False


PLAIN = Search()  # for files that are in no `Source`


def find_files(
    sources: Iterable[str],
    argument: str,
    storage_options: Mapping[str, Any] | None = None,
    search: Search = PLAIN,
) -> list[File]:
    """The files of each file, folder, glob or URL in turn; a folder or glob is sorted by path.

    A folder or glob gives all of its data, which must be of one format. `argument` names the source in
    errors.
    """
    files: list[File] = []
    for source in sources:
        try:
            found = _with_trees(source, dict(storage_options or {}), search)
        except Exception as error:  # Each file system has its own types.
            reason = without_secrets(str(error) or repr(error), storage_options, source)
            raise_alone(DataError(f'{argument}: cannot list "{without_secrets(source)}": {reason}'))
        if not found:
            _, *kinds, last = SUFFIXES
            raise DataError(
                f'{argument}: no Parquet file matches "{without_secrets(source)}", nor any '
                f"{', '.join(kinds)} or {last} file. "
                f"Check the path; a relative one starts from {os.getcwd()}."
            )
        files += [replace(file, source=source, storage_options=storage_options) for file in found]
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


def _with_trees(source: str, options: dict[str, Any], search: Search) -> list[File]:
    """Reads `a.root:Events` or `folder:Events` as a tree of those files, unless the colon is in a name."""
    readings: list[tuple[str, str | None]] = [(source, None)]
    for colon in _TREE.finditer(source):
        before, after = source[: colon.start()], source[colon.end() :]
        is_port = re.search("://[^/]*$", before) and not colon[1][0].isalpha()
        if is_port or colon[0] not in without_secrets(source):
            continue
        # A server may refuse a name that it does not have, so the likelier reading comes first.
        likely = re.search(r"(?i)\.root[.\d*]*(\?.*)?$", before) and not os.path.exists(source)
        readings.insert(0 if likely else len(readings), (before + after, colon[1]))
    for path, tree in readings:
        if found := _expand(path, options, search):
            return [replace(file, name=f"{file.name}:{tree}", tree=tree) for file in found] if tree else found
    return []


def _expand(source: str, options: dict[str, Any], search: Search) -> list[File]:
    if _ARCHIVES.search(without_secrets(source)):
        # Older versions of fsspec would open just the first.
        raise ValueError("a glob cannot match several archives. List each archive.")
    try:
        fs, path = attempt(lambda: fsspec.core.url_to_fs(source, **options))
    except FileNotFoundError:  # of an archive
        return []
    copies = None
    while isinstance(fs, CachingFileSystem):
        fs, copies = fs.fs, fs.storage[-1]
    fs.invalidate_cache()
    try:
        matches = {path: ask(fs, "info", path)}
    except FileNotFoundError:
        matches = glob(fs, path) if has_magic(path) else {}
    else:
        if matches[path]["type"] != "directory":
            file = describe(fs, path, matches[path])
            return [replace(file, relative=file.name.rpartition("/")[2], copies=copies)]
    dots = path not in matches and path.rpartition("/")[2].startswith(".")
    if not dots and path not in matches:  # As in a shell, a wildcard does not match a leading dot.
        matches = {
            name: info for name, info in matches.items() if not name.rpartition("/")[2].startswith(".")
        }
    listed: Listing = {}
    for name, info in matches.items():
        listed |= walk(fs, name, info)
    root = path if path in matches else fixed_part(path)
    files = [
        replace(describe(fs, name, info), relative=_below(root, name), copies=copies)
        for name, info in sorted(saved_files(fs, listed).items())
        if not NEVER_DATA.search(name)
    ]
    events = [file for file in files if file.place not in search.tables] if search.tables else files
    globs_for = partial(_globs_for, source, matches)
    data = data_files(events, globs_for, dots, search.may_be_csv)
    if not data and search.tables:  # One file may hold both the events and a table.
        data = data_files(files, globs_for, dots, search.may_be_csv)
    folders = [name.rstrip("/") for name, info in matches.items() if info["type"] == "directory"]
    refuse_tables(fs, [file.path for file in data], folders)
    return data


def _below(root: str, path: str) -> str:
    return without_secrets(path).removeprefix(without_secrets(root)).lstrip("/")


def _globs_for(source: str, matches: Listing, files: list[File]) -> str:
    """Advice on how to name just `files`: a narrower source for each of their suffixes."""
    links = without_secrets(source).split("::")
    at = next((at for at, link in enumerate(links[:-1]) if "://" in link), len(links) - 1)
    depth = "**/" if any("/" in file.relative for file in files) else ""
    globs = set()
    for file in files:
        suffix = os.path.splitext(file.name)[1]
        if suffix and (file.path not in matches or links[at].endswith("**")):
            pattern = f"{links[at].removesuffix('**').removesuffix('/')}/{depth}*{suffix}"
        elif suffix and links[at].endswith("*"):
            pattern = links[at].removesuffix(".*") + suffix
        else:
            return f"a list of files such as {file.name}"
        globs.add("::".join([*links[:at], pattern, *links[at + 1 :]]))
    return " with ".join(f'"{each}"' for each in sorted(globs))


# These are never opened. Some begin as Parquet does: its summaries, and what NFS keeps of a deleted file.
# The last is a draft of our own cache, which may be gone at any moment.
NEVER_DATA = re.compile(
    r"(^|/)(_metadata|_common_metadata|\.nfs[0-9a-f]+|\.#[^/]*|[^/]*\.crc|\.[0-9a-f]{8}-\d+-[0-9a-f]{32})$"
)
# Under `Source.csv`, any file of no known format is CSV, unless its name shows it to be one of these.
_NOTE_SUFFIXES = (
    "md rst pdf html tex bib cff png jpg jpeg gif svg eps json yaml yml toml xml ini cfg conf log out err "
    "lock done md5 sha1 sha256 sha512 dvc py pyc ipynb sh c cc cpp cxx h ckpt onnx pt pth pkl npy npz"
)
_NOTES = (
    rf"[^/]*\.({'|'.join(_NOTE_SUFFIXES.split())})~?",
    r"(readme|licen[cs]e|copying|notice|authors|citation|changelog|version|manifest|makefile)(\.txt)?",
    r"((md5|sha\d+)sums?|checksums?)(\.txt)?|success|done|_[^./]*|\.[^/]*|[^/]*:zone\.identifier",
)
_NOTE = re.compile(rf"(^|/)({'|'.join(_NOTES)})$", re.IGNORECASE)
_COMPRESSED = re.compile(r"\.(gz|bz2|xz|zst|lz4|zip)$", re.IGNORECASE)
_NO_DATA = 'Name other files; or if it is CSV, say so: {"files": FILES, "csv": {}}.'


def data_files(
    files: list[File], globs_for: Callable[[list[File]], str], dots: bool, may_be_csv: bool
) -> list[File]:
    """The files that hold data, which must be of one format. Files of no format that we read are passed over.

    Args:
        globs_for: Says how to name some of the files.
        dots: Whether the source asks for hidden files.
        may_be_csv: Whether `Source.csv` is set.
    """
    formats: dict[str, list[File]] = {}
    others = []
    for file in files:
        if kind := _format(file):
            formats.setdefault(kind, []).append(file)
        else:
            others.append(file)
    if may_be_csv and formats.keys() <= {"CSV"}:
        texts = [file for file in others if not _NOTE.search(file.name)]
        others = [file for file in others if _NOTE.search(file.name)]
        if not texts and not formats:  # as for the glob `*.log`
            texts, others = others, []
        formats["CSV"] = sorted(formats.get("CSV", []) + texts, key=lambda file: file.path)
    globs = " or ".join(map(globs_for, formats.values()))
    if len(formats) > 1:
        examples = " and ".join(f"{kind} files ({found[0].name})" for kind, found in formats.items())
        raise ValueError(
            f"it has {examples}, and one may be a copy of the other. Name one format: {globs}. "
            "To read several, list them."
        )
    data = next(iter(formats.values()), [])
    if unread := _may_hold_events(others, data):
        *kinds, last = SUFFIXES
        raise ValueError(
            f"{unread.name} may hold events, but is not a {', '.join(kinds)} or {last} file. "
            + (f"To leave it out, move it or name {globs}." if data else _NO_DATA)
        )
    _refuse_leftovers(data, dots)
    return data


def _format(file: File) -> str | None:
    """The name of the file's format, if it is one that we read."""
    name = _base_name(file).lower()
    if name.startswith("._"):  # macOS keeps the attributes of `a.parquet` in `._a.parquet`
        return format_by_start(file)
    if (named := format_by_name(file)) in ("Parquet", "CSV"):
        return named
    # What a file holds counts before its name, which matters only if it is damaged.
    return format_by_start(file) or named


def _may_hold_events(others: list[File], data: list[File]) -> File | None:
    """A file that would be data if it were whole, or not compressed. Without data, any file but a note."""
    if not data:
        return next((file for file in others if not _NOTE.search(file.name)), None)
    patterns = {_without_numbers(file) for file in data}
    for file in others:
        unpacked = replace(file, name=_COMPRESSED.sub("", file.name))
        is_hidden = _base_name(file).startswith(".")
        if not is_hidden and (format_by_name(unpacked) or _without_numbers(file) in patterns):
            return file
    return None


def _without_numbers(file: File) -> str:
    return re.sub(r"\d+", "0", _base_name(file))


def _refuse_leftovers(files: list[File], dots: bool) -> None:
    """Raises for the names that programs give to drafts and backups, whose events would come twice."""
    names = {file.name for file in files}
    for file in files:
        if _base_name(file).startswith(".") and not dots:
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


def _base_name(file: File) -> str:
    return file.name.rpartition("/")[2]
