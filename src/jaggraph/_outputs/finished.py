"""Judges the outputs that `skip_existing` finds: each is kept, is written again, or is an error."""

import json
from collections.abc import Mapping, Sequence
from dataclasses import replace
from functools import cache
from typing import Any, NamedTuple

import torch
import xxhash

from jaggraph._dataset.dataset import Dataset
from jaggraph._dataset.reader import FileReader, files_behind, naming
from jaggraph._errors import DataError
from jaggraph._hashing import digest
from jaggraph._outputs.destination import Destination, modified
from jaggraph._outputs.formats import Stamp
from jaggraph._outputs.targets import targets_of
from jaggraph._settings.fingerprint import plain_digest
from jaggraph._splits.split import Split
from jaggraph._workers import Team


class Finished(NamedTuple):
    """What an output that exists says of itself. Those of release 0.3 have no `context` and no `probe`.

    Attributes:
        model: Its `model_stamp`.
        context: Its `context_stamp`.
        probe: Its `Probe`, if it has any event.
        is_stale: Its input, or a table of that, is newer than it is.
    """

    model: str
    context: str | None
    probe: list[Any] | None
    is_stale: bool


def stamp_of(model: str, made_from: str, context: str, probe: Sequence[Any] | None) -> Stamp:
    return Stamp(f"{model} {made_from}", json.dumps({"context": context, "probe": probe}))


def finished_outputs(dataset: Dataset, destination: Destination, team: Team) -> dict[int, Finished]:
    """The outputs that are there, by the number of their input. The ranks share the work, and so agree."""
    targets = team.each(lambda: targets_of(dataset, per_input=True))[0]

    @cache  # Many inputs may share a table.
    def written_at(reader: FileReader) -> float | None:
        with naming(reader.file):
            return modified(reader.file.fs, reader.file.path)

    def finished(number: int) -> Finished | None:
        target = targets[number]
        if not destination.exists(target.stem, {}):
            return None
        stamp = destination.stamp(target.stem)
        model, _, made_from = (stamp.made_from or "").partition(" ")
        if made_from != target.made_from:
            raise foreign(destination.name_of(target.stem), "from the input that has its name now")
        output_time = destination.modified(target.stem)
        input_times = filter(None, map(written_at, files_behind([dataset.readers[number]])))
        is_stale = output_time is not None and any(time > output_time for time in input_times)
        checks = json.loads(stamp.checks or "{}")
        return Finished(model, checks.get("context"), checks.get("probe"), is_stale)

    found = team.map(finished, range(len(targets)), "Checking the outputs")
    return {number: each for number, each in enumerate(found) if each is not None}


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


def context_stamp(model: Any, dataset: Dataset, file: int, columns: Sequence[str]) -> str:
    """Changes with the model's class and hyperparameters, and with how one input is read.

    `columns` are those that are read. A `key=value` folder counts if it is one of them.
    """
    reader = dataset.readers[file]
    folders = sorted((key, value) for key, value in reader.partitions.items() if key in columns)
    texts = [(each.checksum, each.parsing) for each in files_behind([reader])]
    return digest([type(model).__qualname__, _plain_values(model.hparams), folders, texts])


def _plain_values(value: Any) -> Any:
    """`value` without the objects in it, whose text may differ from run to run."""
    if isinstance(value, Mapping):
        return sorted((str(key), _plain_values(item)) for key, item in value.items())
    if isinstance(value, Sequence) and not isinstance(value, str):
        return list(map(_plain_values, value))
    return value if isinstance(value, str | int | float) else None
