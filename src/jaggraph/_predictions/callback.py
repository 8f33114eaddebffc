"""The Lightning callback that writes predictions."""

import os
from collections.abc import Callable, Iterator, Mapping, Sequence
from concurrent.futures import Future, ThreadPoolExecutor, wait
from contextlib import ExitStack
from typing import Any

import pyarrow as pa
from lightning.pytorch import Callback, LightningModule, Trainer
from lightning.pytorch.utilities import CombinedLoader

from jaggraph._lightning.host import team_of
from jaggraph._loader.loader import Loader
from jaggraph._predictions.alignment import Copied, write_aligned
from jaggraph._predictions.destination import Destination
from jaggraph._predictions.extra_step import rows_of_no_events
from jaggraph._predictions.outputs import Names, listed, to_rows
from jaggraph._predictions.padding import padding_check
from jaggraph._recipe.options import Sources
from jaggraph._recipe.settings import checked, plain
from jaggraph._recipe.source import paths_of
from jaggraph._scan.split import Split
from jaggraph._scan.team import Team
from jaggraph._sources.file import File
from jaggraph._sources.reader import file_readers

_MEETING_SECONDS = 0.2


class PredictionWriter(Callback):
    """Writes what `predict_step` returns to one Parquet file, with a row for each input row, in order.

    The file has `entry` and a column for each output; a lone tensor is named `prediction`. Events that
    were cut are null. With `explode`, each output is a list with an item for each event of the row. The file
    appears only when it is whole. Pass `return_predictions=False` to
    `Trainer.predict`, or Lightning keeps every output in memory too.

    Args:
        path: A file or an fsspec URL, in a folder that all ranks see. No source of the data module may
            match it.
        per_node: The outputs that are `[N, ...]` for graphs or `[B, L, ...]` for dense batches; with several
            collections, `{output: collection}`. They become lists in the file's own node order, null for
            nodes that were dropped. `[]` says that there are none. If it is unset, a dense output with an
            axis of `L` is an error.
        columns: Input columns to copy along: names, structs or glob patterns.
        overwrite: Replace a file that exists.
        per_edge: The outputs that are `[E, ...]` for graphs or `[B, L, k, ...]` for dense batches; with
            several relations, `{output: relation}`. They become lists beside `edge_source` and `edge_target`
            (or `RELATION_source` and `RELATION_target`), which hold the file's own node numbers.
        storage_options: Passed to fsspec for `path`, and never saved or shown.
    """

    def __init__(
        self,
        path: str | os.PathLike[str],
        per_node: Sequence[str] | Mapping[str, str] | None = None,
        columns: Sequence[str] = (),
        overwrite: bool = False,
        *,
        per_edge: Sequence[str] | Mapping[str, str] = (),
        storage_options: Mapping[str, Any] | None = None,
    ) -> None:
        self._destination = Destination(str(path), plain(storage_options))
        self._overwrite: bool = checked(bool, overwrite, "overwrite")
        nodes, edges, copies = (
            [each] if isinstance(each, str) else each or [] for each in (per_node, per_edge, columns)
        )
        self._per_node: Names | None = None if per_node is None else checked(Names, nodes, "per_node")
        self._per_edge: Names = checked(Names, edges, "per_edge")
        self._columns: list[str] = checked(list[str], copies, "columns")
        self._under_way = False
        self._files, self._writers = ExitStack(), dict[int, tuple[Any, Any]]()

    def setup(self, trainer: Trainer, pl_module: LightningModule, stage: str) -> None:
        """Lightning skips the `on_predict_*` hooks on a rank with no batch, so the ranks meet here."""
        if stage != "predict" or trainer.limit_predict_batches == 0:
            return
        team = team_of(trainer)
        # With tensor parallelism, several ranks hold one replica and predict the same events. One writes.
        replicas = team.gather((trainer.distributed_sampler_kwargs or {}).get("rank", team.rank))
        self._replica = replicas[team.rank] if replicas.index(replicas[team.rank]) == team.rank else None
        folder = team.each(lambda: "" if team.rank else self._destination.make_folder())[0]
        team.each(lambda: self._destination.join_folder(folder))
        self._under_way = True

    def on_predict_start(self, trainer: Trainer, pl_module: LightningModule) -> None:
        self._prepare(trainer)

    def _prepare(self, trainer: Trainer) -> None:
        loaders = CombinedLoader(trainer.predict_dataloaders).flattened
        self._split = _split_of(loaders, trainer.num_predict_batches)
        self._lists = listed(self._per_node or [], self._per_edge, self._split.recipe)
        self._copied = Copied(self._split, self._columns)
        self._catalog = loaders[0]._catalog
        self._padding = padding_check(trainer.lightning_module, self._split, self._lists, self._per_node)
        self._destination.check_not_read(_paths(self._catalog.sources), self._inputs())
        self._destination.check_free(self._overwrite, self._inputs())

    def _inputs(self) -> list[File]:
        return [reader.file for reader in file_readers(self._split.dataset.readers)]

    def on_predict_batch_end(
        self,
        trainer: Trainer,
        pl_module: LightningModule,
        outputs: Any,
        batch: Any,
        batch_idx: int,
        dataloader_idx: int = 0,
    ) -> None:
        if self._replica is not None:
            rows = to_rows(outputs, batch, self._split.recipe, self._lists)
            if self._padding:
                self._padding.note(outputs, batch)
            self._write(rows, dataloader_idx, self._replica)

    def _write(self, rows: Any, dataloader_idx: int, replica: int) -> None:
        if dataloader_idx not in self._writers:
            if both := set(rows.schema.names).intersection(self._copied.schema.names):
                raise ValueError(
                    f'PredictionWriter: "{min(both)}" is both an output and a column. Rename the output.'
                )
            file = self._files.enter_context(self._destination.open(_draft(dataloader_idx, replica), "wb"))
            self._writers[dataloader_idx] = pa.ipc.new_stream(file, rows.schema), rows.schema
        writer, schema = self._writers[dataloader_idx]
        if rows.schema != schema:
            raise ValueError("predict_step must give the same outputs, of the same types, for every batch.")
        writer.write_batch(rows)

    def on_predict_end(self, trainer: Trainer, pl_module: LightningModule) -> None:
        self._finish(trainer)

    def teardown(self, trainer: Trainer, pl_module: LightningModule, stage: str) -> None:
        if self._under_way:  # this rank had no batch
            self._prepare(trainer)
            self._finish(trainer)

    def _finish(self, trainer: Trainer) -> None:
        team = team_of(trainer)
        try:
            if not any(team.gather(bool(self._writers))):
                rows = rows_of_no_events(trainer, self._split, self._lists)
                if rows is not None and self._replica is not None:
                    self._write(rows, 0, self._replica)
            elif padding := self._padding:
                padding.merge(team.gather(padding.seen))
                team.each(lambda: padding.finish(trainer, self._catalog.fitted(0, predicting=True)))
            team.each(self._files.close)
            written = team.gather([(loader, self._replica) for loader in self._writers])
            drafts = [_draft(*each) for each in sorted(each for own in written for each in own)]
            _on_rank_zero(team, lambda: self._publish(drafts))
        finally:
            self._clean()

    def _publish(self, drafts: list[str]) -> None:
        with self._destination.open("whole", "wb") as file:
            write_aligned(self._split, self._batches(drafts), self._lists, self._copied, file)
        self._destination.check_free(self._overwrite, self._inputs())
        self._destination.publish("whole")

    def _batches(self, drafts: list[str]) -> Iterator[Any]:
        for draft in drafts:
            with self._destination.open(draft, "rb") as file:
                yield from pa.ipc.open_stream(file)

    def on_exception(self, trainer: Trainer, pl_module: LightningModule, exception: BaseException) -> None:
        self._clean()

    def _clean(self) -> None:
        self._under_way, self._writers = False, {}
        try:
            self._files.close()
        finally:
            self._destination.remove_folder()


def _draft(loader: int, replica: int) -> str:
    return f"{loader}-{replica}.arrows"


def _paths(sources: Sources) -> Iterator[tuple[str, str]]:
    """Each file, folder, glob and URL of a data module, with the name of its split."""
    for split, groups in sources.items():
        for items in groups.values() if isinstance(groups, dict) else ():
            yield from ((split, path) for path in paths_of(items, with_tables=True))


def _on_rank_zero(team: Team, work: Callable[[], None]) -> None:
    """Rank 0 does `work` while the others wait. They meet often, because one long wait would time out."""
    if team.world == 1:
        return work()

    def finished(job: Future[None] | None) -> bool:
        if job is None or not wait([job], _MEETING_SECONDS).done:
            return False
        job.result()
        return True

    with ThreadPoolExecutor(1, "jaggraph-merge") as pool:
        job = None if team.rank else pool.submit(work)
        while not team.each(lambda: finished(job))[0]:
            pass
    return None


def _split_of(loaders: list[Any], batches: Sequence[float]) -> Split:
    splits = {each._schedule().split if isinstance(each, Loader) else None for each in loaders}
    split = splits.pop()
    if splits or split is None or split.name == "train":
        raise ValueError("PredictionWriter needs the predict, test or val loader of one EventDataModule.")
    if any(count < len(loader) for loader, count in zip(loaders, batches, strict=True)):
        raise ValueError(
            "PredictionWriter writes every row, so unset limit_predict_batches and fast_dev_run: events that "
            "were left out would look as if they were cut."
        )
    return split
