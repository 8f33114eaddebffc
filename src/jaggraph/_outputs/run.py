"""One rank's part in one `Trainer.predict`: it drafts each batch's outputs, and writes the files."""

import io
from collections.abc import Callable, Iterable, Iterator, Mapping
from concurrent.futures import Future, ThreadPoolExecutor, wait
from itertools import chain, islice, pairwise
from typing import Any, NamedTuple

import numpy as np
from lightning.pytorch import Trainer

from jaggraph._dataset.reader import file_readers
from jaggraph._errors import DataError
from jaggraph._files.location import File
from jaggraph._loader.lightning_host import team_of
from jaggraph._offsets import offsets_of
from jaggraph._outputs.alignment import Copied, aligned
from jaggraph._outputs.destination import Destination
from jaggraph._outputs.drafts import Draft, Drafts
from jaggraph._outputs.extra_step import rows_of_no_events
from jaggraph._outputs.finished import Finished, context_stamp, foreign, model_stamp, stamp_of
from jaggraph._outputs.formats import PASSED, Stamp, check_copies, write_tables
from jaggraph._outputs.node_axes import NodeAxisCheck
from jaggraph._outputs.outputs import Names, listed, to_rows
from jaggraph._outputs.probe import Probe, predicts_alike
from jaggraph._outputs.targets import Target, targets_of
from jaggraph._settings.options import Sources
from jaggraph._settings.source import paths_of
from jaggraph._splits.catalog import Catalog
from jaggraph._splits.split import Split
from jaggraph._workers import Team

_MEETING_SECONDS = 0.2


class Contents(NamedTuple):
    """The writer's arguments of the same names."""

    per_node: Names | None
    per_edge: Names
    per_pair: Names
    columns: list[str]


class Run:
    """Making one checks all that it can. `existing` has the outputs that `skip_existing` found."""

    def __init__(
        self,
        trainer: Trainer,
        catalog: Catalog,
        split: Split,
        destination: Destination,
        contents: Contents,
        existing: Mapping[int, Finished],
        overwrite: bool,
    ) -> None:
        self._trainer, self._split, self._destination = trainer, split, destination
        self._overwrite = overwrite
        self._stale = {number for number, output in existing.items() if output.is_stale}
        per_node, per_edge, per_pair, columns = contents
        self._lists = listed(
            per_node or [], per_edge, per_pair, split.recipe, destination.format != "Parquet"
        )
        self._copied, self.drafts = Copied(split, columns), Drafts(destination)
        self._node_axes = NodeAxisCheck(trainer.lightning_module, split.recipe, self._lists, per_node)
        self._fitted = catalog.statistics.fitted(0, predicting=True)
        self._targets = targets = targets_of(split.dataset, destination.per_input)
        self._firsts = np.array([target.first for target in targets])
        events = offsets_of(catalog.index(split.name, Team()).events)
        self._lacking = [int(events[each.numbers.stop] - events[each.numbers.start]) for each in targets]
        self._done = existing.keys() - self._stale
        self._whole = list[int]()
        self._stamp = ""
        if destination.per_input:
            self._stamp = model_stamp(trainer.lightning_module, split, self._fitted.scales, contents)
        self._check_finished(existing)
        for table in self._copied.first_rows:
            check_copies(destination.format, table)
        files = [reader.file for reader in file_readers(split.dataset.readers)]
        destination.check_not_read([target.stem for target in targets], _paths(catalog.sources), files)
        self._inputs: dict[int, list[File]] = {}  # by size, so that an output is compared with few of them
        for file in files:
            self._inputs.setdefault(file.size, []).append(file)
        for number in sorted(set(range(len(targets))) - existing.keys()):
            self._check_free(number)

    def _context(self, number: int) -> str:
        columns = [
            ".".join(path)
            for path in (*self._split.reader.stored(self._split.program.paths), *self._copied.paths)
        ]
        return context_stamp(self._trainer.lightning_module, self._split.dataset, number, columns)

    def _check_finished(self, existing: Mapping[int, Finished]) -> None:
        """Raises unless this run would write the outputs that it keeps just as they are."""
        probes = {}
        for number, output in existing.items():
            is_kept = number not in self._stale
            if output.model != self._stamp or (
                is_kept and output.context not in (None, self._context(number))
            ):
                raise self._foreign(number, "by this model with these settings")
            if is_kept and output.probe:
                probes[number] = Probe(*output.probe)
        if probes:
            # Best is one whose events have kept their `entry`, and that has many.
            number = max(
                probes, key=lambda n: (probes[n].first == self._targets[n].first, len(probes[n].rows))
            )
            target = self._targets[number]
            if not predicts_alike(
                probes[number], target, self._trainer, self._split, self._fitted, self._lists
            ):
                raise self._foreign(number, "by this code, which predicts other values for its first events")

    def _foreign(self, number: int, how: str) -> DataError:
        return foreign(self._destination.name_of(self._targets[number].stem), how)

    def add(self, outputs: Any, batch: Any, loader: int, replica: int) -> None:
        rows = to_rows(outputs, batch, self._split.recipe, self._lists)
        self._node_axes.add(outputs, batch)
        if self.drafts.schema is None:
            self._check_columns(rows)
        owners = self._firsts.searchsorted(rows["entry"].to_numpy(), "right") - 1
        for start, stop in pairwise([*np.flatnonzero(np.diff(owners, prepend=-1)).tolist(), len(rows)]):
            self.drafts.write(Draft(number := int(owners[start]), loader, replica), rows[start:stop])
            self._lacking[number] -= stop - start
            # A file that this rank has seen whole does not wait for the end, which a job may never reach.
            if self._destination.per_input and not self._lacking[number]:
                self._whole.append(number)
        if self._whole and not self._node_axes.is_waiting():
            self.drafts.close(self._whole)
            while self._whole:
                self._publish(self._whole.pop(0))

    def finish(self) -> None:
        """Writes the files that several ranks have shared, and those with no events. All ranks call it."""
        team, drafts = team_of(self._trainer), self.drafts
        left = sorted(set(range(len(self._targets))).difference(*team.gather(self._done)))
        if schemas := [each for each in team.gather(drafts.schema) if each is not None]:
            if any(schema != schemas[0] for schema in schemas):
                raise ValueError("predict_step must give the same outputs, of the same types, on every rank.")
            drafts.schema = schemas[0]
            self._node_axes.finish(team.gather(self._node_axes.sizes_seen))
        elif left and (rows := rows_of_no_events(self._trainer, self._split, self._lists)) is not None:
            self._check_columns(rows)
            drafts.schema = rows.schema
        team.each(drafts.close)
        drafts.written = [each for own in team.gather(drafts.written) for each in own]
        _on_rank_zero(team, lambda: list(map(self._publish, left)))

    def _check_free(self, number: int, in_this_run: bool = True) -> None:
        """With `in_this_run`, the output may be there because a quicker rank has written it."""
        destination, stem = self._destination, self._targets[number].stem
        taken = destination.exists(stem, self._inputs) and not (self._overwrite or number in self._stale)
        if taken and not (in_this_run and destination.has(f"{number}.ours")):
            skip = "skip_existing or " * destination.per_input
            name = destination.name_of(stem)
            raise DataError(f"PredictionWriter: {name} exists. Set {skip}overwrite, or choose another.")

    def _check_columns(self, rows: Any) -> None:
        """Raises now, and not after all the work, if the outputs cannot be written."""
        outputs, copies = rows.schema.names, self._copied.schema.names
        if both := set(outputs).intersection(copies):
            raise ValueError(
                f'PredictionWriter: "{min(both)}" is both an output and a column. Rename the output.'
            )
        if self._lists.fixed:
            if PASSED in (*outputs, *copies):
                raise ValueError(
                    f'PredictionWriter: "{PASSED}" says which events passed the cut. Rename yours.'
                )
            self._write(Target("", range(0), 0, ""), [rows[:0]], None, io.BytesIO())

    def _publish(self, number: int) -> None:
        target, destination = self._targets[number], self._destination
        batches = self.drafts.take(number)
        head, stamp = list(islice(batches, 2)), None  # a batch of no rows, and the first one
        if destination.per_input:
            probe = Probe.of(head[1], target.first) if len(head) > 1 else None
            stamp = stamp_of(self._stamp, target.made_from, self._context(number), probe)
        with destination.open(f"{number}.whole", "wb") as file:
            self._write(target, chain(head, batches), stamp, file)
        self._check_free(number, in_this_run=False)
        destination.open(f"{number}.ours", "wb").close()
        destination.publish(f"{number}.whole", target.stem)
        self._done.add(number)

    def _write(self, target: Target, batches: Iterable[Any], stamp: Stamp | None, file: Any) -> None:
        tables = aligned(self._split, target, batches, self._lists, self._copied)
        write_tables(self._destination.format, tables, self._copied.schema.names, stamp, file)


def _paths(sources: Sources) -> Iterator[tuple[str, str]]:
    """Each file, folder, glob and URL of a data module, with the name of its split."""
    for split, groups in sources.items():
        for items in groups.values() if isinstance(groups, dict) else ():
            yield from ((split, path) for path in paths_of(items, with_tables=True))


def _on_rank_zero(team: Team, work: Callable[[], object]) -> None:
    """Rank 0 does `work` while the others wait. They meet often, because one long wait would time out."""
    if team.world == 1:
        work()
        return

    def finished(job: Future[object] | None) -> bool:
        if job is None or not wait([job], _MEETING_SECONDS).done:
            return False
        job.result()
        return True

    with ThreadPoolExecutor(1, "jaggraph-merge") as pool:
        job = None if team.rank else pool.submit(work)
        while not team.each(lambda: finished(job))[0]:
            pass
