"""Picks the data among the files of a folder or glob. What is left is plainly not data, or an error."""

import re
from collections.abc import Callable
from dataclasses import replace
from pathlib import PurePosixPath

from jaggraph._sources.file import File
from jaggraph._sources.formats import SUFFIXES, format_by_name, format_by_start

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
