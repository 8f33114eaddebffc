"""Pairs each file with its own file of a joined table."""

import posixpath
import re
from collections.abc import Sequence
from itertools import pairwise, takewhile

import fsspec

from jaggraph._dataset.reader import Reader, file_readers
from jaggraph._errors import DataError
from jaggraph._files.location import File

_WILDCARDS = re.compile(r"(?:\*\*/|[*?]|\[[^\]]+\])+")


def in_order_of(readers: Sequence[Reader], tables: Sequence[Reader]) -> list[Reader]:
    """The files of a table that is joined without a key, each at the place of the file that it belongs to.

    If the table is cut into another number of files, there is nothing to pair. Its rows then just follow one
    another, which needs an order of the files that is beyond doubt.
    """
    ours = file_readers(readers)
    theirs = file_readers(tables)
    our_rows = _row_counts(ours)
    their_rows = _row_counts(theirs)
    is_cut_alike = len(ours) == len(theirs) or (our_rows == their_rows and len(our_rows) > 1)
    if is_cut_alike and len(ours) > 1:
        found = partners(readers, tables, required=True)
        return [tables[found[number]] for number in range(len(readers))]
    for side in (ours, theirs):
        _refuse_doubtful_order([reader.file for reader in side])
    return list(tables)


def _row_counts(readers: Sequence[Reader]) -> list[int]:
    return sorted(int(reader.rows.sum()) for reader in readers if reader.rows.any())


def _refuse_doubtful_order(files: list[File]) -> None:
    """Raises if a folder or glob gives its files in another order than their numbers would."""
    for first, second in pairwise(files):
        if first.source == second.source and _by_numbers(first.path) > _by_numbers(second.path):
            raise DataError(
                f"without a key, rows are matched in order. {first.name} comes before {second.name} by its "
                "letters, but after it by its numbers. List the files in the order that is meant, or give "
                "a key."
            )


def _by_numbers(path: str) -> list[str | int]:
    """A key that sorts `part2` before `part10`."""
    pieces = re.split(r"(\d+)", path)
    return [int(piece) if place % 2 else piece for place, piece in enumerate(pieces)]


def partners(readers: Sequence[Reader], tables: Sequence[Reader], required: bool) -> dict[int, int]:
    """For each of the `readers`, by number, the table whose name differs from the others in the same way.

    Failing that, it is the one whose wildcards stand for the same text.
    """
    ours, theirs = _files(readers), _files(tables)
    if len(ours) == len(theirs) == 1 and not _WILDCARDS.search(theirs[0].source.url):
        return {0: 0}
    if found := _by_differences(ours, theirs):
        return found
    named: dict[str, int] = {}
    for number, table in enumerate(theirs):
        if (other := named.setdefault(name := _name(table), number)) != number:
            raise DataError(
                f'{theirs[other].name} and {table.name} would both be paired as "{name}". Use one glob.'
            )
    found = {}
    owners: dict[str, File] = {}
    given_names = set(map(_name, ours))
    for number, file in enumerate(ours):
        # A glob that the shell has expanded gives whole stems, such as `event7-hits` for `event7`.
        own, given = file.stem, _name(file)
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


def _by_differences(ours: list[File], theirs: list[File]) -> dict[int, int]:
    """Pairs `part_1.root` and `part_10.root` with `part_10_friend.root` and `part_1_friend.root`, say.

    It gives no pairs unless every file of both sides has exactly one.
    """
    own_names = _differences(ours)
    other_names = _differences(theirs)
    if len(set(own_names)) != len(ours) or sorted(own_names) != sorted(other_names):
        return {}
    places = {name: number for number, name in enumerate(other_names)}
    return {number: places[name] for number, name in enumerate(own_names)} if len(ours) > 1 else {}


def _differences(files: list[File]) -> list[tuple[str, ...]]:
    """The words and numbers of each path, less those that all of the paths begin or end with."""
    paths = [f"{posixpath.dirname(file.path)}/{file.stem}" for file in files]
    words = [re.findall(r"\d+|[^\W\d_]+", path) for path in paths]
    start = _shared_words(words)
    end = _shared_words([each[start:][::-1] for each in words])
    return [tuple(each[start : len(each) - end]) for each in words]


def _shared_words(paths: list[list[str]]) -> int:
    """How many words all of the paths begin with."""
    shared = takewhile(lambda words: len(set(words)) == 1, zip(*paths, strict=False))
    return len(list(shared))


def _files(readers: Sequence[Reader]) -> list[File]:
    if len(files := [reader.file for reader in file_readers(readers)]) < len(readers):
        raise DataError("file() pairs files, and an ak.Array is none.")
    return files


def _name(file: File) -> str:
    """What the wildcards of the file's source stand for; without wildcards, its path in the folder named.

    `event7-hits.csv` from `*-hits.csv` and `event7-truth.csv` from `*-truth.csv` are both `event7`.
    """
    pattern = file.source.url.removesuffix(f":{file.tree}").rpartition("::")[2]
    literals = _WILDCARDS.split(fsspec.core.strip_protocol(pattern))
    match = re.fullmatch("(.*?)".join(map(re.escape, literals)), file.path, re.DOTALL)
    return "/".join(
        match.groups() if match and match.groups() else [*file.relative.split("/")[:-1], file.stem]
    )
