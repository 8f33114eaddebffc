"""The Lightning callback that writes predictions. It checks its arguments, and follows Lightning's hooks."""

import os
from collections.abc import Mapping, Sequence
from typing import Any

from lightning.pytorch import Callback, LightningModule, Trainer
from lightning.pytorch.utilities import CombinedLoader

from jaggraph._outputs.destination import Destination
from jaggraph._outputs.drafts import HiddenFolder
from jaggraph._outputs.finished import FinishedOutput, find_finished
from jaggraph._outputs.outputs import OutputNames, PairNames
from jaggraph._outputs.run import FileContents, PredictionRun
from jaggraph.core import PredictedSplit, PredictSource, checked, plain, team_of


class PredictionWriter(Callback):
    """A Lightning callback that writes what `predict_step` returns, with a row for each input row.

    The rows are in the order of the input, on any number of GPUs. The file has the column `entry`, and one
    for each key of the dict that `predict_step` returns. A single tensor is called `prediction`. Events that
    failed the cut have null outputs. With `explode`, each output is a list, with an item for each event of
    the row. A file appears only when it is complete.

    Pass `return_predictions=False` to `Trainer.predict`, or Lightning keeps every output in memory too.

    Args:
        path: The file to write, or a URL, in a folder that all ranks can see. It may not lie where the data
            module would read it as input. With `{stem}` in the path, each input file gets its own output, and
            `{stem}` becomes the input's name. The suffix `.root` gives a ROOT file, and `.h5` gives HDF5. The
            suffix of another known format, such as `.csv`, is an error, and any other gives Parquet.
        per_node: The names of the outputs that have a value for each node: `[N, ...]` for a graph batch, or
            `[B, L, ...]` for a padded one. They are written as lists, in the file's own order of nodes, with
            null for the nodes that were dropped. With several collections, give `{output: collection}`. If
            you leave this unset, an output of a padded batch that has an axis as long as `L` is an error.
            Pass `[]` if that is a coincidence.
        columns: Input columns to copy beside the outputs, as names of columns or structs, or glob patterns.
        overwrite: Replace a file that exists. By default, that is an error.
        per_edge: The names of the outputs that have a value for each edge: `[E, ...]` for a graph batch, or
            laid out like `neighbors` or `adjacency` for a padded one. They are written as lists, beside
            `edge_source` and `edge_target`, which number the nodes as the input file does. With several
            relations, give `{output: relation}`, and those two are called `RELATION_source` and
            `RELATION_target`.
        per_pair: The names of the outputs of a padded batch that have a value for each pair of nodes,
            `[B, L, L, ...]`. They are written as lists of lists, both in the file's own order of nodes. With
            several collections, give `{output: collection}`, or `{output: (first, second)}` for an output of
            the shape `[B, L_first, L_second, ...]`.
        skip_existing: With `{stem}`, skip each input whose output exists, unless the input is newer. This
            resumes a job that was killed. It is an error if an output was made by another model, with other
            settings or from another input. To notice changes of code, one finished batch is computed again.
        storage_options: Options for opening `path` if it is a URL, such as credentials, which go to fsspec.
            They are never saved or shown.
    """

    def __init__(
        self,
        path: str | os.PathLike[str],
        per_node: Sequence[str] | Mapping[str, str] | None = None,
        columns: Sequence[str] = (),
        overwrite: bool = False,
        *,
        per_edge: Sequence[str] | Mapping[str, str] = (),
        per_pair: Sequence[str] | Mapping[str, str | Sequence[str]] = (),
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
        self._contents: FileContents = FileContents(
            per_node=None if per_node is None else _checked_names(OutputNames, per_node, "per_node"),
            per_edge=_checked_names(OutputNames, per_edge, "per_edge"),
            per_pair=_checked_names(PairNames, per_pair, "per_pair"),
            columns=_checked_names(list[str], columns, "columns"),
        )

        # The state of one `Trainer.predict`.
        self._folder: HiddenFolder = HiddenFolder(self._destination)
        self._is_under_way: bool = False
        self._replica: int | None = None  # `None` if another rank writes this rank's predictions
        self._split: PredictedSplit | None = None
        self._run: PredictionRun | None = None
        self._finished: dict[int, FinishedOutput] | None = None  # what `skip_existing` found
        self._narrowed_source: PredictSource | None = None  # which leaves out the inputs of those

    def setup(self, trainer: Trainer, pl_module: LightningModule, stage: str) -> None:
        """Lightning skips the `on_predict_*` hooks on a rank with no batch, so the ranks meet here."""
        if stage != "predict" or trainer.limit_predict_batches == 0:
            return
        team = team_of(trainer)

        # With tensor parallelism, several ranks hold one replica and predict the same events. One writes.
        sampler_arguments = trainer.distributed_sampler_kwargs or {}
        replica = sampler_arguments.get("rank", team.rank)
        first_rank_of_replica = team.gather(replica).index(replica)
        self._replica = replica if team.rank == first_rank_of_replica else None

        paths = team.each(lambda: self._folder.create() if team.rank == 0 else "")
        team.each(lambda: self._folder.join(paths[0]))
        self._is_under_way = True

    def on_predict_start(self, trainer: Trainer, pl_module: LightningModule) -> None:
        split = _predicted_split(trainer)
        if self._skip_existing and (self._finished is None or split.name != "predict"):
            raise ValueError("PredictionWriter: skip_existing needs Trainer.predict(model, datamodule=...).")
        finished = self._finished or {}
        self._split = split
        self._run = PredictionRun(
            trainer, split, self._destination, self._folder, self._contents, finished, self._overwrite
        )

    def on_predict_batch_end(
        self,
        trainer: Trainer,
        pl_module: LightningModule,
        outputs: Any,
        batch: Any,
        batch_idx: int,
        dataloader_idx: int = 0,
    ) -> None:
        if self._run is not None and self._replica is not None:
            self._run.add(outputs, batch, dataloader_idx, self._replica)

    def on_predict_end(self, trainer: Trainer, pl_module: LightningModule) -> None:
        try:
            if self._run is not None:
                self._run.finish(team_of(trainer))
        finally:
            self._clean_up()

    def teardown(self, trainer: Trainer, pl_module: LightningModule, stage: str) -> None:
        if self._is_under_way:  # This rank had no batch.
            self.on_predict_start(trainer, pl_module)
            self.on_predict_end(trainer, pl_module)
        self._restore_inputs()

    def on_exception(self, trainer: Trainer, pl_module: LightningModule, exception: BaseException) -> None:
        self._clean_up()
        self._restore_inputs()

    def choose_inputs(self, trainer: Trainer, source: PredictSource) -> None:
        """Has predict do without the files that are to be skipped. The data module calls it in its setup."""
        if not self._skip_existing:
            return
        callbacks = trainer.callbacks  # type: ignore[attr-defined]
        if sum(isinstance(callback, PredictionWriter) for callback in callbacks) > 1:
            raise ValueError("PredictionWriter: with skip_existing, there can be only one writer.")
        team = team_of(trainer)
        team.each(lambda: len(source.open().files))  # If one rank cannot open the files, all raise.
        self._finished = find_finished(source.open(), self._destination, team)
        self._narrowed_source = source
        source.leave_out([number for number, output in self._finished.items() if not output.is_stale])

    def _restore_inputs(self) -> None:
        """Has the data module read all of its inputs again.

        This comes last, as Lightning asks for the loader's length once more after the last batch.
        """
        if self._narrowed_source is not None:
            self._narrowed_source.leave_out([])
        self._narrowed_source = None

    def _clean_up(self) -> None:
        run = self._run
        self._run = None
        self._finished = None
        self._is_under_way = False
        if self._split is not None:
            self._split.drop_outlines()
            self._split = None
        try:
            if run is not None:
                run.close()
        finally:
            self._folder.remove()


def _checked_names(kind: Any, names: Any, argument: str) -> Any:
    """An argument that holds names, validated as `kind`. One name may come without a list."""
    if isinstance(names, str):
        names = [names]
    return checked(kind, names or [], argument)


def _predicted_split(trainer: Trainer) -> PredictedSplit:
    """The split that the Trainer is about to predict on. It is an error unless it will see all of it."""
    loaders = CombinedLoader(trainer.predict_dataloaders).flattened
    split = PredictedSplit.of(loaders)
    if split is None:
        raise ValueError("PredictionWriter needs the predict, test or val loader of one EventDataModule.")
    for loader, num_batches in zip(loaders, trainer.num_predict_batches, strict=True):
        if num_batches < len(loader):
            raise ValueError(
                "PredictionWriter writes every row, so unset limit_predict_batches and fast_dev_run: events "
                "that were left out would look as if they were cut."
            )
    return split
