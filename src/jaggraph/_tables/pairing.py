"""Pairs each file with its own file of a joined table."""

import re
from collections.abc import Sequence

import fsspec

from jaggraph._errors import DataError
from jaggraph._sources.file import File
from jaggraph._sources.formats import stem
from jaggraph._sources.reader import Reader, file_readers

_WILDCARDS = re.compile(r"(?:\*\*/|[*?]|\[[^\]]+\])+")


def partners(readers: Sequence[Reader], tables: Sequence[Reader], required: bool) -> dict[int, int]:
    """For each of the `readers`, by number, the table whose wildcards stand for the same text."""
    ours, theirs = _files(readers), _files(tables)
    if len(ours) == len(theirs) == 1 and not _WILDCARDS.search(theirs[0].source):
        return {0: 0}
    named: dict[str, int] = {}
    for number, table in enumerate(theirs):
        if (other := named.setdefault(name := _name(table), number)) != number:
            raise DataError(
                f'{theirs[other].name} and {table.name} would both be paired as "{name}". Use one glob.'
            )
    found: dict[int, int] = {}
    owners: dict[str, File] = {}
    given_names = set(map(_name, ours))
    for number, file in enumerate(ours):
        # A glob that the shell has expanded gives whole stems, such as `event7-hits` for `event7`.
        own, given = stem(file), _name(file)
        starts = [own[: gap.start()] for gap in re.finditer(r"[\W_]", own)]
        starts = [each for each in starts if each not in given_names]
        name = next((each for each in (given, *reversed(starts)) if each in named), given)
        if name in named:
            if (owner := owners.setdefault(name, file)) is not file:
                raise DataError(
                    f"{owner.name} and {file.name} would both be joined to {theirs[named[name]].name}. Give "
                    "each of them a source of its own."
                )
            found[number] = named[name]
        elif required or (number == len(ours) - 1 and not found):
            example, table = next(iter(named.items()))[0], theirs[0]
            raise DataError(
                f'no file of the table belongs to {file.name}, which is "{name}" ({table.name} is '
                f'"{example}"). Add the file, or give both as globs whose wildcards match the same text, '
                "such as '*-hits.csv' and '*-truth.csv'."
            )
    return found


def _files(readers: Sequence[Reader]) -> list[File]:
    if len(files := [reader.file for reader in file_readers(readers)]) < len(readers):
        raise DataError("file() pairs files, and an ak.Array is none.")
    return files


def _name(file: File) -> str:
    """What the wildcards of the file's source stand for; without wildcards, its path in the folder named.

    `event7-hits.csv` from `*-hits.csv` and `event7-truth.csv` from `*-truth.csv` are both `event7`.
    """
    pattern = file.source.removesuffix(f":{file.tree}").rpartition("::")[2]
    literals = _WILDCARDS.split(fsspec.core.strip_protocol(pattern))
    match = re.fullmatch("(.*?)".join(map(re.escape, literals)), file.path, re.DOTALL)
    return "/".join(
        match.groups() if match and match.groups() else [*file.relative.split("/")[:-1], stem(file)]
    )
