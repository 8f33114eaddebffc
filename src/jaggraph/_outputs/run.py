"""One rank's part in one `Trainer.predict`: it drafts each batch's outputs, and writes the files.

With `{stem}`, a rank writes an output as soon as it has seen all of its events itself. At the end, rank 0
writes all other outputs from the drafts of every rank.
"""

import io
import warnings
from collections import defaultdict
from collections.abc import Callable, Iterable, Mapping
from concurrent.futures import Future, ThreadPoolExecutor, wait
from itertools import chain, islice, pairwise
from typing import Any, NamedTuple

import numpy as np
import pyarrow as pa
from lightning.pytorch import Trainer

from jaggraph import DataError
from jaggraph._outputs.alignment import Aligner
from jaggraph._outputs.destination import Destination, OutputFile, output_files
from jaggraph._outputs.drafts import Draft, Drafts, HiddenFolder
from jaggraph._outputs.finished import FinishedOutput, Stamper
from jaggraph._outputs.formats import PASSED, Stamp, check_copies, has_nulls, write_tables
from jaggraph._outputs.node_axes import NodeAxisCheck
from jaggraph._outputs.outputs import OutputNames, PairNames, RowMaker, listed_outputs
from jaggraph.core import Array, InputRows, PredictedSplit, Team

_MEETING_SECONDS = 0.2


class FileContents(NamedTuple):
    """The writer's arguments of the same names. They go into a stored digest, in this order."""

    per_node: OutputNames | None
    per_edge: OutputNames
    per_pair: PairNames
    columns: list[str]


class PredictionRun:
    """Takes a rank's batches, and writes the outputs. Making one checks all that can be checked by then.

    An output goes by its number among `output_files`.

    Args:
        finished: The outputs that `skip_existing` found.
    """

    def __init__(
        self,
        trainer: Trainer,
        split: PredictedSplit,
        destination: Destination,
        folder: HiddenFolder,
        contents: FileContents,
        finished: Mapping[int, FinishedOutput],
        overwrite: bool,
    ) -> None:
        self._trainer = trainer
        self._split = split
        self._destination = destination
        self._folder = folder
        self._overwrite = overwrite

        # The steps from a batch to a file.
        model = trainer.lightning_module
        lacks_nulls = not has_nulls(destination.format)
        listed = listed_outputs(contents.per_node or [], contents.per_edge, contents.per_pair, split.recipe)
        self._input_rows = _open_rows(split, contents.columns)
        self._row_maker = RowMaker(split.recipe, listed, fixed_sizes=lacks_nulls)
        self._node_axes = NodeAxisCheck(model, split.recipe, listed, contents.per_node)
        self._assembly = split.keep_outlines(listed.collections, with_edges=bool(listed.per_edge))
        self._drafts = Drafts(folder)
        self._aligner = Aligner(
            self._input_rows, listed, self._row_maker.key_columns, marks_passed=lacks_nulls
        )

        # The outputs, and how far each has come.
        self._files = output_files(split.inputs, destination.per_input)
        self._first_entries = np.array([file.first_entry for file in self._files])
        self._events_to_come = split.count_events([file.row_groups for file in self._files])
        self._ready: list[int] = []  # those whose events this rank has all drafted
        self._stale = {number for number, output in finished.items() if output.is_stale}
        self._done = finished.keys() - self._stale

        # By size, so that an output is compared with few of them.
        self._inputs_by_size = defaultdict(list)
        for input_file in split.inputs.files:
            self._inputs_by_size[input_file.size].append(input_file)

        self._stamper: Stamper | None = None
        if destination.per_input:
            columns = self._input_rows.column_names()
            self._stamper = Stamper(model, split, destination, self._files, columns, contents)
        self._check_before_work(finished)

    def add(self, outputs: Any, batch: Any, loader: int, replica: int) -> None:
        """Drafts what `predict_step` gave for a batch, and writes the outputs that this makes whole."""
        outline = self._split.latest_outline(loader)
        view = outline.view(batch, self._split.recipe)
        rows = self._row_maker.rows(outputs, view, outline.origins)
        self._node_axes.add(outputs, view)
        if self._drafts.schema is None:
            self._check_columns(rows)

        # A batch may have events of several inputs, one after the other.
        output_of_row = self._first_entries.searchsorted(rows["entry"].to_numpy(), "right") - 1
        starts = np.flatnonzero(np.diff(output_of_row, prepend=-1)).tolist()
        for start, stop in pairwise([*starts, len(rows)]):
            number = int(output_of_row[start])
            self._drafts.write(Draft(number, loader, replica), rows[start:stop])
            self._events_to_come[number] -= stop - start
            # A file that this rank has seen whole does not wait for the end, which a job may never reach.
            if self._destination.per_input and self._events_to_come[number] == 0:
                self._ready.append(number)

        if self._ready and not self._node_axes.is_waiting():
            self._drafts.close_if_for(self._ready)
            self._publish_all(self._ready)
            self._ready = []

    def finish(self, team: Team) -> None:
        """Writes the files that several ranks have shared, and those with no events. All ranks call it."""
        done = set().union(*team.gather(self._done))
        unwritten = [number for number in range(len(self._files)) if number not in done]

        schemas = [schema for schema in team.gather(self._drafts.schema) if schema is not None]
        if schemas:
            if any(schema != schemas[0] for schema in schemas):
                raise ValueError("predict_step must give the same outputs, of the same types, on every rank.")
            self._drafts.schema = schemas[0]
            self._node_axes.finish(team.gather(self._node_axes.sizes_seen))
        elif unwritten:
            self._drafts.schema = self._schema_of_empty_batch()

        team.each(self._drafts.close)
        self._drafts.written = list(chain.from_iterable(team.gather(self._drafts.written)))
        _on_rank_zero(team, lambda: self._publish_all(unwritten))

    def close(self) -> None:
        self._drafts.close()

    # Batches that are not the loader's

    def _predict_entries(self, entries: Array) -> Any:
        return self._row_maker.predict_rows(self._trainer, self._input_rows.batch_of(entries, self._assembly))

    def _schema_of_empty_batch(self) -> Any | None:
        """The columns that the model gives for a batch of no events; `None` if it cannot take one."""
        try:
            rows = self._row_maker.predict_rows(self._trainer, self._input_rows.empty_batch(self._assembly))
        except Exception as error:  # Whatever a model raises must not stop a production job.
            warnings.warn(
                f"PredictionWriter: {self._split.name} has no events, and predict_step fails on an empty "
                f"batch ({error!r}), so the file has no columns for the outputs.",
                stacklevel=1,
            )
            return None
        self._check_columns(rows)
        return rows.schema

    # Checks

    def _check_before_work(self, finished: Mapping[int, FinishedOutput]) -> None:
        if self._stamper is not None:
            self._stamper.check_settings(finished)
            self._stamper.check_code(finished, self._predict_entries, str(self._trainer.precision))
        for sample in self._input_rows.copied_samples:
            check_copies(self._destination.format, sample)
        stems = [file.stem for file in self._files]
        self._destination.check_not_read(stems, self._split.source_paths(), self._split.inputs.files)
        for number in range(len(self._files)):
            if number in finished:
                continue
            # A quicker rank may have written the output already.
            if self._is_taken(number) and not self._folder.has(f"{number}.ours"):
                raise self._taken_error(number)

    def _is_taken(self, number: int) -> bool:
        """Whether a file that may not be replaced has the output's name."""
        # This comes first, as it refuses an input file even with `overwrite`.
        exists = self._destination.exists(self._files[number].stem, self._inputs_by_size)
        return exists and not self._overwrite and number not in self._stale

    def _taken_error(self, number: int) -> DataError:
        name = self._destination.name_of(self._files[number].stem)
        arguments = "skip_existing or overwrite" if self._destination.per_input else "overwrite"
        return DataError(f"PredictionWriter: {name} exists. Set {arguments}, or choose another.")

    def _check_columns(self, rows: Any) -> None:
        """Raises now, and not after all the work, if predictions such as `rows` cannot be written."""
        outputs = set(rows.schema.names)
        copies = set(self._input_rows.copied_schema.names)
        if both := outputs & copies:
            raise ValueError(
                f'PredictionWriter: "{min(both)}" is both an output and a column. Rename the output.'
            )
        if has_nulls(self._destination.format):
            return
        if PASSED in outputs | copies:
            raise ValueError(f'PredictionWriter: "{PASSED}" says which events passed the cut. Rename yours.')
        # A file of no rows, written to memory, shows whether the format can hold the types and names.
        no_rows = OutputFile(stem="", row_groups=range(0), first_entry=0)
        self._write(no_rows, [rows[:0]], stamp=None, file=io.BytesIO())

    # Writing

    def _publish_all(self, numbers: Iterable[int]) -> None:
        for number in numbers:
            self._publish(number)

    def _publish(self, number: int) -> None:
        """Writes an output from its drafts, in the hidden folder, and then gives it its name."""
        output_file = self._files[number]
        batches = self._drafts.take(number)
        head = list(islice(batches, 2))  # a batch of no rows, and the first one
        stamp = None
        if self._stamper is not None:
            first_predictions = head[1] if len(head) > 1 else None
            stamp = self._stamper.stamp(number, first_predictions)
        with self._folder.open(f"{number}.whole", "wb") as file:
            self._write(output_file, chain(head, batches), stamp, file)

        if self._is_taken(number):
            raise self._taken_error(number)
        self._folder.open(f"{number}.ours", "wb").close()
        self._folder.publish(f"{number}.whole", output_file.stem)
        self._done.add(number)

    def _write(self, output_file: OutputFile, batches: Iterable[Any], stamp: Stamp | None, file: Any) -> None:
        tables = self._aligner.tables(output_file, batches)
        write_tables(self._destination.format, tables, self._input_rows.copied_schema.names, stamp, file)


def _open_rows(split: PredictedSplit, columns: list[str]) -> InputRows:
    """The split's rows with the writer's `columns`. An error names that argument."""
    try:
        input_rows = split.rows(columns)
    except (DataError, pa.ArrowException) as error:
        raise DataError(f"PredictionWriter columns: {error}") from None
    if "entry" in input_rows.copied_schema.names:
        raise ValueError('PredictionWriter columns: "entry" is always written, as the number of the row.')
    return input_rows


def _on_rank_zero(team: Team, work: Callable[[], object]) -> None:
    """Rank 0 does `work` while the others wait. They meet often, because one long wait would time out."""
    if team.world == 1:
        work()
        return

    def has_ended(job: Future[object] | None) -> bool:
        """Waits a little for the job, and raises its error if it has one."""
        if job is None or not wait([job], _MEETING_SECONDS).done:
            return False
        job.result()
        return True

    with ThreadPoolExecutor(1, "jaggraph-merge") as pool:
        job = pool.submit(work) if team.rank == 0 else None
        is_done = False
        while not is_done:
            answers = team.each(lambda: has_ended(job))
            is_done = answers[0]
