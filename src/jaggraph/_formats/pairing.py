"""Pairs each file of the events with its own file of a joined table, by their names.

There are two rules, and the first that works is used:

1. **By differences.** The words in which a path differs from the others of its side are the same. So
   `part_1.root` and `part_10.root` pair with `part_1_friend.root` and `part_10_friend.root`.
2. **By labels.** A file's label is the text that the wildcards of its glob stand for. So `event7-hits.csv`
   from `*-hits.csv` pairs with `event7-truth.csv` from `*-truth.csv`, since both are `event7`.
"""

import posixpath
import re
from collections.abc import Collection, Sequence
from itertools import pairwise

import fsspec

from jaggraph._dataset.reader import Reader, file_readers
from jaggraph._errors import DataError
from jaggraph._files.location import File

_WILDCARDS = re.compile(r"(?:\*\*/|[*?]|\[[^\]]+\])+")  # one or more of `**/`, `*`, `?` and `[abc]`
_WORD = re.compile(r"\d+|[^\W\d_]+")  # digits, or letters
_SEPARATOR = re.compile(r"[\W_]")


def in_order_of(readers: Sequence[Reader], tables: Sequence[Reader]) -> list[Reader]:
    """The files of a table that is joined without a key, in the order of the `readers` that they belong to.

    If the table is cut into another number of files, there is nothing to pair. Its rows then just follow one
    another, which needs an order of the files that is beyond doubt.
    """
    event_readers = file_readers(readers)
    table_readers = file_readers(tables)
    if len(event_readers) > 1 and _are_cut_alike(event_readers, table_readers):
        partner_of = partners(readers, tables, required=True)
        return [tables[partner_of[number]] for number in range(len(readers))]
    _refuse_doubtful_order([reader.file for reader in event_readers])
    _refuse_doubtful_order([reader.file for reader in table_readers])
    return list(tables)


def _are_cut_alike(readers: Sequence[Reader], tables: Sequence[Reader]) -> bool:
    """Whether both have as many files; or, leaving out the empty ones, several files of the same sizes."""
    if len(readers) == len(tables):
        return True
    row_counts = _sorted_row_counts(readers)
    return len(row_counts) > 1 and row_counts == _sorted_row_counts(tables)


def _sorted_row_counts(readers: Sequence[Reader]) -> list[int]:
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
    pieces = re.split(r"(\d+)", path)  # Text and numbers take turns, and text comes first.
    return [int(piece) if index % 2 else piece for index, piece in enumerate(pieces)]


def partners(readers: Sequence[Reader], tables: Sequence[Reader], required: bool) -> dict[int, int]:
    """For each index into `readers`, the index of its partner in `tables`.

    A file without a partner is an error if one is `required`, or if no file has one. Else it is left out.
    """
    event_files = _files_of(readers)
    table_files = _files_of(tables)
    if len(event_files) == len(table_files) == 1 and not _WILDCARDS.search(table_files[0].source.url):
        return {0: 0}
    by_differences = _pair_by_differences(event_files, table_files)
    if by_differences is not None:
        return by_differences
    return _pair_by_labels(event_files, table_files, required)


def _files_of(readers: Sequence[Reader]) -> list[File]:
    files = [reader.file for reader in file_readers(readers)]
    if len(files) < len(readers):
        raise DataError("file() pairs files, and an ak.Array is none.")
    return files


# By differences


def _pair_by_differences(event_files: list[File], table_files: list[File]) -> dict[int, int] | None:
    """The pairs, if there are several files and every file of both sides has exactly one partner."""
    if len(event_files) < 2:
        return None
    event_words = _differing_words(event_files)
    table_words = _differing_words(table_files)
    are_distinct = len(set(event_words)) == len(event_files)
    if not are_distinct or sorted(event_words) != sorted(table_words):
        return None
    table_of_words = {words: number for number, words in enumerate(table_words)}
    return {number: table_of_words[words] for number, words in enumerate(event_words)}


def _differing_words(files: list[File]) -> list[tuple[str, ...]]:
    """The words and numbers of each path, less those that all of the paths begin or end with."""
    paths = [_WORD.findall(f"{posixpath.dirname(file.path)}/{file.stem}") for file in files]
    shared_at_start = _count_shared_first_words(paths)
    rests = [words[shared_at_start:] for words in paths]
    shared_at_end = _count_shared_first_words([words[::-1] for words in rests])
    return [tuple(words[: len(words) - shared_at_end]) for words in rests]


def _count_shared_first_words(paths: list[list[str]]) -> int:
    count = 0
    for words in zip(*paths, strict=False):
        if len(set(words)) > 1:
            break
        count += 1
    return count


# By labels


def _pair_by_labels(event_files: list[File], table_files: list[File], required: bool) -> dict[int, int]:
    table_of_label = _numbers_by_label(table_files)
    event_labels = {_label(file) for file in event_files}
    partner_of: dict[int, int] = {}
    claimed_by: dict[int, File] = {}  # for each file of the table that has a partner, that partner
    for number, file in enumerate(event_files):
        labels = [label for label in _possible_labels(file, event_labels) if label in table_of_label]
        if not labels:
            if required:
                raise _no_partner_error(file, table_files[0])
            continue
        table = table_of_label[labels[0]]
        first_claimant = claimed_by.setdefault(table, file)
        if first_claimant is not file:
            raise DataError(
                f"{first_claimant.name} and {file.name} would both be joined to {table_files[table].name}. "
                "Give each of them a source of its own."
            )
        partner_of[number] = table
    if not partner_of:
        raise _no_partner_error(event_files[-1], table_files[0])
    return partner_of


def _numbers_by_label(table_files: list[File]) -> dict[str, int]:
    numbers: dict[str, int] = {}
    for number, file in enumerate(table_files):
        label = _label(file)
        if label in numbers:
            earlier = table_files[numbers[label]]
            raise DataError(
                f'{earlier.name} and {file.name} would both be paired as "{label}". Use one glob.'
            )
        numbers[label] = number
    return numbers


def _possible_labels(file: File, event_labels: Collection[str]) -> list[str]:
    """The labels that the partner of a file of the events may have, the best first.

    A glob that the shell has expanded leaves no wildcards, so the label is the whole stem: `event7-hits`, and
    not `event7`. So the starts of the stem that end before a separator are tried too, the longest first,
    except for those that are the label of another file of the events.
    """
    starts = [file.stem[: separator.start()] for separator in _SEPARATOR.finditer(file.stem)]
    free_starts = [start for start in reversed(starts) if start not in event_labels]
    return [_label(file), *free_starts]


def _label(file: File) -> str:
    """What the wildcards of the file's source stand for; without wildcards, its path in the folder named.

    Several wildcards are joined by `/`, so `run2/7-hits.csv` from `run*/*-hits.csv` is `2/7`.
    """
    # Only the last URL of a chain such as `simplecache::s3://...` has the path.
    url = file.source.url.removesuffix(f":{file.tree}").rpartition("::")[2]
    literals = _WILDCARDS.split(fsspec.core.strip_protocol(url))
    pattern = "(.*?)".join(re.escape(literal) for literal in literals)
    match = re.fullmatch(pattern, file.path, re.DOTALL)
    if match and match.groups():
        return "/".join(match.groups())
    folders = file.relative.split("/")[:-1]
    return "/".join([*folders, file.stem])


def _no_partner_error(file: File, example: File) -> DataError:
    return DataError(
        f'no file of the table belongs to {file.name}, which is "{_label(file)}" ({example.name} is '
        f'"{_label(example)}"). Add the file, or give both as globs whose wildcards match the same text, '
        "such as '*-hits.csv' and '*-truth.csv'."
    )
