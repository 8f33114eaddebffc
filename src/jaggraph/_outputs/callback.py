"""The Lightning callback that writes predictions."""

import os
from collections.abc import Mapping, Sequence
from typing import Any

from lightning.pytorch import Callback, LightningModule, Trainer
from lightning.pytorch.utilities import CombinedLoader

from jaggraph._loader.lightning_host import team_of
from jaggraph._loader.loader import Loader
from jaggraph._outputs.destination import Destination
from jaggraph._outputs.finished import Finished, finished_outputs
from jaggraph._outputs.outputs import Names
from jaggraph._outputs.run import Contents, Run
from jaggraph._settings.public import checked, plain
from jaggraph._splits.catalog import Catalog
from jaggraph._splits.split import Split


class PredictionWriter(Callback):
    """Writes what `predict_step` returns, with a row for each input row, in order.

    A file has `entry` and a column for each output; a lone tensor is named `prediction`. Events that were cut
    are null. With `explode`, each output is a list with an item for each event of the row. A file appears
    only when it is whole. Pass `return_predictions=False` to `Trainer.predict`, or Lightning keeps every
    output in memory too.

    Args:
        path: A file or an fsspec URL, in a folder that all ranks see. No source of the data module may
            match it. With `{stem}` in it, each input file gets its own. The suffix `.root` gives a friend
            tree and `.h5` datasets; any other gives Parquet.
        per_node: The outputs that are `[N, ...]` for graphs or `[B, L, ...]` for dense batches; with several
            collections, `{output: collection}`. They become lists in the file's own node order, null for
            nodes that were dropped. `[]` says that there are none. If it is unset, a dense output with an
            axis of `L` is an error.
        columns: Input columns to copy along: names, structs or glob patterns.
        overwrite: Replace a file that exists.
        per_edge: The outputs that are `[E, ...]` for graphs or `[B, L, k, ...]` for dense batches; with
            several relations, `{output: relation}`. They become lists beside `edge_source` and `edge_target`
            (or `RELATION_source` and `RELATION_target`), which hold the file's own node numbers.
        per_pair: The outputs of dense batches that are `[B, L, L, ...]`, given as for `per_node`. They become
            lists of lists, both in the file's own node order.
        skip_existing: With `{stem}`, pass over the inputs whose output is there, unless they are newer than
            it. It is an error if an output was made by another model, with other settings or from another
            input. To see changes of code, one finished batch is computed again.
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
        per_pair: Sequence[str] | Mapping[str, str] = (),
        skip_existing: bool = False,
        storage_options: Mapping[str, Any] | None = None,
    ) -> None:
        self._destination = Destination(str(path), plain(storage_options))
        self._overwrite: bool = checked(bool, overwrite, "overwrite")
        self._skip_existing: bool = checked(bool, skip_existing, "skip_existing")
        if self._skip_existing and (self._overwrite or not self._destination.per_input):
            raise ValueError(
                "PredictionWriter: skip_existing needs {stem} in the path, and cannot go with overwrite."
            )
        nodes, edges, pairs, copies = (
            [each] if isinstance(each, str) else each or []
            for each in (per_node, per_edge, per_pair, columns)
        )
        self._contents: Contents = Contents(
            None if per_node is None else checked(Names, nodes, "per_node"),
            checked(Names, edges, "per_edge"),
            checked(Names, pairs, "per_pair"),
            checked(list[str], copies, "columns"),
        )
        self._under_way: bool = False
        self._run: Run | None = None
        self._existing: dict[int, Finished] | None = None
        self._narrowed: Catalog | None = None  # the catalog that leaves out their inputs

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
        loaders = CombinedLoader(trainer.predict_dataloaders).flattened
        split, catalog = _split_of(loaders, trainer.num_predict_batches), loaders[0]._catalog
        if self._skip_existing and (self._existing is None or split.name != "predict"):
            raise ValueError("PredictionWriter: skip_existing needs Trainer.predict(model, datamodule=...).")
        existing = self._existing or {}
        self._run = Run(trainer, catalog, split, self._destination, self._contents, existing, self._overwrite)

    def on_predict_batch_end(
        self,
        trainer: Trainer,
        pl_module: LightningModule,
        outputs: Any,
        batch: Any,
        batch_idx: int,
        dataloader_idx: int = 0,
    ) -> None:
        if self._run and self._replica is not None:
            self._run.add(outputs, batch, dataloader_idx, self._replica)

    def on_predict_end(self, trainer: Trainer, pl_module: LightningModule) -> None:
        try:
            if self._run:
                self._run.finish()
        finally:
            self._clean()

    def teardown(self, trainer: Trainer, pl_module: LightningModule, stage: str) -> None:
        if self._under_way:  # this rank had no batch
            self.on_predict_start(trainer, pl_module)
            self.on_predict_end(trainer, pl_module)
        self._read_all_again()

    def on_exception(self, trainer: Trainer, pl_module: LightningModule, exception: BaseException) -> None:
        self._clean()
        self._read_all_again()

    def _read_all_again(self) -> None:
        """This comes last, as Lightning asks for the loader's length once more after the last batch."""
        if self._narrowed is not None:
            self._narrowed.leave_out([])
        self._narrowed = None

    def _clean(self) -> None:
        run, self._run, self._existing, self._under_way = self._run, None, None, False
        try:
            if run:
                run.drafts.close()
        finally:
            self._destination.remove_folder()


def leave_out_finished(trainer: Trainer, catalog: Catalog) -> None:
    """Has predict do without the files that a writer is to skip. This comes before they are indexed."""
    writers = [each for each in trainer.callbacks if isinstance(each, PredictionWriter)]  # type: ignore[attr-defined]
    for writer in (each for each in writers if each._skip_existing):
        if len(writers) > 1:
            raise ValueError("PredictionWriter: with skip_existing, there can be only one writer.")
        team = team_of(trainer)
        team.each(lambda: len(catalog.dataset("predict")))  # If one rank cannot open the files, all raise.
        writer._existing = finished_outputs(catalog.dataset("predict"), writer._destination, team)
        writer._narrowed = catalog
        catalog.leave_out([number for number, output in writer._existing.items() if not output.is_stale])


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
