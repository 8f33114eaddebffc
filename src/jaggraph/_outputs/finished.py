"""`skip_existing`: judges the outputs that are there. Each is kept, is written again, or is an error.

With `{stem}`, every output gets a stamp of four parts:

    the input digest    tells its input from others
    the model digest    the model's weights, the data's settings and the writer's
    the context digest  the model's class and hyperparameters, and how its input was read
    a probe             sums of its first predictions

The probe shows changes that no setting does. Those are changes of code: of `transform`, say, or of the
model's `forward`. Files store all four, so what goes into them must not change.
"""

import json
from collections.abc import Callable, Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np
import torch
import xxhash
from lightning.pytorch import LightningModule

from jaggraph import DataError
from jaggraph._outputs.destination import Destination, OutputFile, output_files
from jaggraph._outputs.formats import Stamp
from jaggraph.core import Array, InputFiles, PredictedSplit, Team, digest, is_list, plain_digest

_PROBE_EVENTS = 64
# Another kind of device rounds in another way, and so may turn a close call in a few events.
_TOLERANCE = 2e-3
_TOLERANCE_IN_16_BITS = 5e-2
_SHARE_THAT_MAY_DIFFER = 0.05


class Probe(NamedTuple):
    """What an output keeps of its first predictions. It is stored as a JSON list of these fields.

    Attributes:
        first_entry: The `entry` that the input's first row had.
        rows: The row of each event in its input.
        sums: For each output and each event, a weighted sum of its values, and one of their magnitudes.
    """

    first_entry: int
    rows: list[int]
    sums: dict[str, list[list[float]]]

    @classmethod
    def of(cls, predictions: Any, first_entry: int) -> "Probe":
        """The probe of one batch's Arrow rows."""
        predictions = predictions[:_PROBE_EVENTS]
        rows = predictions["entry"].to_numpy() - first_entry
        sums = {}
        for name in predictions.schema.names:
            if name != "entry":
                sums[name] = [_weighted_sums(predictions[name][row : row + 1]) for row in range(len(rows))]
        return cls(first_entry, rows.tolist(), sums)

    def has_first_events_of(self, other: "Probe") -> bool:
        return self.rows == other.rows[: len(self.rows)]

    def agrees_with(self, other: "Probe", tolerance: float) -> bool:
        """Whether `other` begins with the same events and predictions."""
        if not self.has_first_events_of(other) or self.sums.keys() != other.sums.keys():
            return False
        num_events = len(self.rows)
        event_differs = np.zeros(num_events, bool)
        for name in self.sums:
            sums = np.array(self.sums[name])
            other_sums = np.array(other.sums[name][:num_events])
            mean_magnitude = sums[:, 1].mean()
            event_differs |= (np.abs(sums - other_sums) > tolerance * mean_magnitude).any(axis=1)
        return bool(event_differs.mean() <= _SHARE_THAT_MAY_DIFFER)


def _weighted_sums(row: Any) -> list[float]:
    """The sum of an Arrow array's values, and that of their magnitudes. NaN and infinities count as 0."""
    while is_list(row.type):
        row = row.flatten()
    values = np.nan_to_num(row.to_numpy(zero_copy_only=False).astype(np.float64), posinf=0, neginf=0)
    weights = 1 + np.cos(np.arange(len(values))) / 2  # so that the order of the values counts
    return [float(values @ weights), float(np.abs(values) @ weights)]


class FinishedOutput(NamedTuple):
    """What an output that exists says of itself.

    Attributes:
        context_digest: `None` for an output of release 0.3.
        probe: `None` for an output of release 0.3, and for one without events.
        is_stale: Its input, or a side table of that, is newer than it is. It will be written again.
    """

    model_digest: str
    context_digest: str | None
    probe: Probe | None
    is_stale: bool


def find_finished(inputs: InputFiles, destination: Destination, team: Team) -> dict[int, FinishedOutput]:
    """The outputs that are there, by the number of their input. The ranks share the work, and so agree."""
    files = team.each(lambda: output_files(inputs, per_input=True))[0]

    def look_at(number: int) -> FinishedOutput | None:
        stem = files[number].stem
        if not destination.exists(stem, inputs_by_size={}):
            return None
        stamp = destination.read_stamp(stem)
        model_digest, _, input_digest = (stamp.made_from or "").partition(" ")
        if input_digest != _input_digest(inputs, number):
            raise _cannot_keep(destination.name_of(stem), "from the input that has its name now")
        output_time = destination.modified_time(stem)
        is_stale = output_time is not None and inputs.is_newer_than(number, output_time)
        checks = json.loads(stamp.checks or "{}")
        probe = Probe(*checks["probe"]) if checks.get("probe") else None
        return FinishedOutput(model_digest, checks.get("context"), probe, is_stale)

    outputs = team.map(look_at, range(len(files)), label="Checking the outputs")
    return {number: output for number, output in enumerate(outputs) if output is not None}


class Stamper:
    """Makes the stamps of this run's outputs, and compares those of finished outputs with them.

    Args:
        files: The outputs, one for each input.
        columns: The input columns that are read.
        writer_settings: The writer's arguments that decide what a file holds.
    """

    def __init__(
        self,
        model: LightningModule,
        split: PredictedSplit,
        destination: Destination,
        files: Sequence[OutputFile],
        columns: Sequence[str],
        writer_settings: Sequence[Any],
    ) -> None:
        self._model = model
        self._inputs = split.inputs
        self._destination = destination
        self._files = files
        self._columns = columns
        self._model_digest = plain_digest([_weights_checksum(model), *split.settings(), *writer_settings])

    def stamp(self, number: int, first_predictions: Any | None) -> Stamp:
        """The stamp of an output. `first_predictions` are the Arrow rows of its first batch, if any."""
        probe = None
        if first_predictions is not None:
            probe = Probe.of(first_predictions, self._files[number].first_entry)
        return Stamp(
            made_from=f"{self._model_digest} {_input_digest(self._inputs, number)}",
            checks=json.dumps({"context": self._context_digest(number), "probe": probe}),
        )

    def check_settings(self, finished: Mapping[int, FinishedOutput]) -> None:
        """Raises if an output was made by another model, or with other settings."""
        for number, output in finished.items():
            is_alike = output.model_digest == self._model_digest
            if is_alike and not output.is_stale and output.context_digest is not None:
                is_alike = output.context_digest == self._context_digest(number)
            if not is_alike:
                raise _cannot_keep(self._name_of(number), "by this model with these settings")

    def check_code(
        self, finished: Mapping[int, FinishedOutput], predict: Callable[[Array], Any], precision: str
    ) -> None:
        """Computes the probe of one kept output again, and raises if the predictions have changed.

        Args:
            predict: Gives the Arrow rows of the predictions for some rising `entry` numbers.
            precision: The Trainer's, such as "bf16-mixed".
        """
        probes = {}
        for number, output in finished.items():
            if output.probe is not None and not output.is_stale:
                probes[number] = output.probe
        if not probes:
            return

        def merit(number: int) -> tuple[bool, int]:
            """Best is a probe whose events have kept their `entry`, and that has many."""
            probe = probes[number]
            return probe.first_entry == self._files[number].first_entry, len(probe.rows)

        best = max(probes, key=merit)
        tolerance = _TOLERANCE_IN_16_BITS if "16" in precision else _TOLERANCE
        if not _predicts_alike(probes[best], self._files[best].first_entry, predict, tolerance):
            raise _cannot_keep(
                self._name_of(best), "by this code, which predicts other values for its first events"
            )

    def _context_digest(self, number: int) -> str:
        model_class = type(self._model).__qualname__
        hyperparameters = _plain_values(self._model.hparams)
        return digest([model_class, hyperparameters, *self._inputs.how_read(number, self._columns)])

    def _name_of(self, number: int) -> str:
        return self._destination.name_of(self._files[number].stem)


def _predicts_alike(
    stored: Probe, first_entry: int, predict: Callable[[Array], Any], tolerance: float
) -> bool:
    """Whether the model gives the stored predictions again, as far as that can be told."""

    def probe_of(rows: list[int]) -> Probe:
        return Probe.of(predict(first_entry + np.unique(rows)), first_entry)

    fresh = probe_of(stored.rows)
    if stored.agrees_with(fresh, tolerance):
        return True
    if not stored.has_first_events_of(fresh):
        return False
    # A model that draws random numbers, or that looks at the rest of the batch, cannot be judged. Such a
    # model does not even agree with itself on half of the batch.
    first_half = stored.rows[: (len(stored.rows) + 1) // 2]
    is_repeatable = probe_of(first_half).agrees_with(fresh, tolerance)
    return not is_repeatable


def _input_digest(inputs: InputFiles, number: int) -> str:
    return digest(inputs.identity(number))


def _weights_checksum(model: LightningModule) -> str:
    checksum = xxhash.xxh3_128()
    for name, value in model.state_dict().items():
        if isinstance(value, torch.Tensor) and not torch.nn.parameter.is_lazy(value):
            checksum.update(name.encode())
            checksum.update(_bytes_of(value).data)
    return checksum.hexdigest()


def _bytes_of(tensor: torch.Tensor) -> Array:
    """All the values of a tensor, which may be sharded, quantized or sparse, as uint8."""
    if hasattr(tensor, "full_tensor"):
        tensor = tensor.full_tensor()
    tensor = tensor.dequantize() if tensor.is_quantized else tensor.to_dense()
    values = tensor.detach().cpu().contiguous().reshape(-1)
    return values.view(torch.uint8).numpy()


def _plain_values(value: Any) -> Any:
    """`value` without the objects in it, whose text may differ from run to run."""
    if isinstance(value, str | int | float):
        return value
    if isinstance(value, Mapping):
        return sorted((str(key), _plain_values(item)) for key, item in value.items())
    if isinstance(value, Sequence):
        return [_plain_values(item) for item in value]
    return None


def _cannot_keep(name: str, how: str) -> DataError:
    return DataError(
        f"PredictionWriter: {name} was not made {how}, so skip_existing cannot keep it. Delete it, or write "
        "to another folder."
    )
