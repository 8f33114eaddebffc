"""Picks the data among the files of a folder or glob. What is left is plainly not data, or an error."""

import re
from collections.abc import Callable
from pathlib import PurePosixPath

from jaggraph._sources.file import File
from jaggraph._sources.formats import SUFFIXES, format_by_name, format_by_start

# These are never opened. Some begin as Parquet does: its summaries, and what NFS keeps of a deleted file.
# The last is a draft of our own cache, which may be gone at any moment.
NEVER_DATA = re.compile(
    r"(^|/)(_metadata|_common_metadata|\.nfs[0-9a-f]+|\.#[^/]*|[^/]*\.crc|\.[0-9a-f]{8}-\d+-[0-9a-f]{32})$"
)
# These are not data unless they begin as data does.
_NOTE_SUFFIXES = (
    "md rst txt pdf html tex bib cff png jpg jpeg gif svg eps json yaml yml toml xml ini cfg conf "
    "log out err lock done md5 sha1 sha256 sha512 dvc py pyc ipynb sh c cc cpp cxx h ckpt onnx"
)
_NOTES = (
    rf"[^/]*\.({'|'.join(_NOTE_SUFFIXES.split())})~?",
    r"readme|licen[cs]e|copying|notice|authors|citation|changelog|version|manifest|makefile|thumbs\.db",
    r"(md5|sha\d+)sums?|checksums?|success|done|_[^./]*|\.[^/]*|[^/]*\$folder\$|events\.out\.tfevents\.[^/]*",
    r"[0-9a-f]{16,}/\d+-\d+--?\d+|(index|join)-\d+-[0-9a-f]+(\.npz)?",  # our own cache and index
)
_NOTE = re.compile(rf"(^|/)({'|'.join(_NOTES)})$", re.IGNORECASE)
_UNKNOWN = "unknown"


def data_files(files: list[File], globs_for: Callable[[list[File]], str], dots: bool) -> list[File]:
    """The files that hold data, which must be of one format.

    `globs_for` says how to name some of them. `dots` says that the source asks for hidden files.
    """
    formats: dict[str, list[File]] = {}
    for file in files:
        if kind := _format(file):
            formats.setdefault(kind, []).append(file)
    unknown = formats.pop(_UNKNOWN, [])
    globs = " or ".join(map(globs_for, formats.values()))
    if len(formats) > 1:
        examples = " and ".join(f"{kind} files ({found[0].name})" for kind, found in formats.items())
        raise ValueError(
            f"it has {examples}, and one may be a copy of the other. Name one format: {globs}. "
            "To read several, list them."
        )
    if unknown:
        *kinds, last = SUFFIXES
        raise ValueError(
            f"{unknown[0].name} may hold events, but is not a {', '.join(kinds)} or {last} file. "
            + (f"To leave it out, move it or name {globs}." if globs else "Name other files.")
        )
    data = next(iter(formats.values()), [])
    _refuse_leftovers(data, dots)
    return data


def _format(file: File) -> str | None:
    """The name of the file's format, or `None` if it is plainly not data."""
    name = _base_name(file).lower()
    if name.startswith("._"):  # macOS keeps the attributes of `a.parquet` in `._a.parquet`
        return format_by_start(file)
    if (named := format_by_name(file)) in ("Parquet", "CSV"):
        return named
    # What a file holds counts before its name, which matters only if it is damaged.
    kind = format_by_start(file) or named
    return kind or (None if _NOTE.search(file.name) else _UNKNOWN)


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
