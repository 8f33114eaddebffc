"""The output files: one for the whole split, or with `{stem}` one for each input."""

import posixpath
from typing import NamedTuple

from jaggraph._dataset.dataset import Dataset
from jaggraph._dataset.reader import file_readers
from jaggraph._errors import DataError
from jaggraph._hashing import digest
from jaggraph._outputs.destination import STEM


class Target(NamedTuple):
    """One output file.

    Attributes:
        stem: What stands for `{stem}`, after any folders that go before that part of the path.
        numbers: Its row groups.
        first: The `entry` of its first row.
        made_from: Tells its input from others.
    """

    stem: str
    numbers: range
    first: int
    made_from: str


def targets_of(dataset: Dataset, per_input: bool) -> list[Target]:
    if not per_input:
        return [Target("", range(len(dataset)), 0, "")]
    if len(files := [reader.file for reader in file_readers(dataset.readers)]) < len(dataset.readers):
        raise DataError(f"PredictionWriter: {STEM} is the name of an input file, and an ak.Array has none.")
    stems, alike = [file.stem for file in files], dict[str, list[int]]()
    for number, name in enumerate(stems):
        if name in ("", ".", ".."):
            raise DataError(
                f'PredictionWriter: the stem of {files[number].name} is "{name}", which would put its output '
                "in another folder. Rename the file."
            )
        alike.setdefault(name.casefold(), []).append(number)  # Some file systems ignore case.
    for numbers in (each for each in alike.values() if len(each) > 1):
        names = (files[n].name.removesuffix(f":{files[n].tree}").split("://")[-1] for n in numbers)
        folders = [posixpath.dirname("/" + name.lstrip("/")) for name in names]
        owners: dict[str, int] = {}
        for number, folder in zip(numbers, folders, strict=True):
            stems[number] = posixpath.relpath(f"{folder}/{stems[number]}", posixpath.commonpath(folders))
            if (other := owners.setdefault(stems[number].casefold(), number)) != number:
                raise DataError(
                    f"PredictionWriter: {files[other].name} and {files[number].name} would have one output, "
                    "as no folder tells them apart. Predict on each with another path."
                )
    return [
        Target(
            name,
            dataset.row_groups(file),
            int(dataset.file_start[file]),
            digest([reader.content_id, dataset.names[dataset.file_group[file]]]),
        )
        for file, (name, reader) in enumerate(zip(stems, dataset.readers, strict=True))
    ]
