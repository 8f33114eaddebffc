"""The output files: one for the whole split, or with `{stem}` one for each input."""

import posixpath
from collections.abc import Sequence
from dataclasses import replace
from typing import Any, NamedTuple

import torch
import xxhash

from jaggraph._errors import DataError
from jaggraph._predictions.destination import STEM, Destination
from jaggraph._recipe.fingerprint import digest, plain_digest
from jaggraph._scan.split import Split
from jaggraph._scan.team import Team
from jaggraph._sources.dataset import Dataset
from jaggraph._sources.formats import stem
from jaggraph._sources.reader import file_readers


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
    stems, alike = list(map(stem, files)), dict[str, list[int]]()
    for number, name in enumerate(stems):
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
            digest([reader.digest, dataset.names[dataset.file_group[file]]]),
        )
        for file, (name, reader) in enumerate(zip(stems, dataset.readers, strict=True))
    ]


def existing_outputs(targets: Sequence[Target], destination: Destination, team: Team) -> dict[int, str]:
    """The model's stamp in each output that is there, by number. The ranks share the work, and so agree."""

    def stamp(target: Target) -> str | None:
        if not destination.exists(target.stem, {}):
            return None
        model, _, made_from = (destination.stamp(target.stem) or "").partition(" ")
        if made_from != target.made_from:
            raise foreign(destination.name_of(target.stem), "from the input that has its name now")
        return model

    stamps = team.map(stamp, targets, 0, "Checking the outputs")
    return {number: each for number, each in enumerate(stamps) if each is not None}


def foreign(name: str, how: str) -> DataError:
    return DataError(
        f"PredictionWriter: {name} was not made {how}, so skip_existing cannot keep it. Delete it, or write "
        "to another folder."
    )


def model_stamp(model: Any, split: Split, scales: Any, settings: Sequence[Any]) -> str:
    """Changes with the model's weights, with what it is given, and with the writer's `settings`."""
    checksum = xxhash.xxh3_128()
    for name, value in model.state_dict().items():
        if isinstance(value, torch.Tensor) and not torch.nn.parameter.is_lazy(value):
            whole = value.full_tensor() if hasattr(value, "full_tensor") else value  # if it is sharded
            whole = whole.dequantize() if whole.is_quantized else whole.to_dense()
            checksum.update(name.encode())
            checksum.update(whole.detach().cpu().contiguous().reshape(-1).view(torch.uint8).numpy().data)
    recipe = replace(split.recipe, defined={})
    return plain_digest(
        [checksum.hexdigest(), recipe, sorted(scales.items(), key=str), split.share, *settings]
    )
