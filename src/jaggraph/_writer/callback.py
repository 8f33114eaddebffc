"""The Lightning callback that writes predictions."""

import os
import shutil
import tempfile
from collections.abc import Mapping, Sequence
from contextlib import ExitStack
from pathlib import Path
from typing import Any

import pyarrow as pa
from lightning.pytorch import Callback, LightningModule, Trainer
from lightning.pytorch.utilities import CombinedLoader

from jaggraph._errors import DataError, did_you_mean
from jaggraph._lightning.host import team_of
from jaggraph._loader.loader import Loader
from jaggraph._scan.split import Split
from jaggraph._spec.recipe import Recipe, checked
from jaggraph._writer.alignment import Copied, write_aligned
from jaggraph._writer.outputs import to_rows


class PredictionWriter(Callback):
    """Writes what `predict_step` returns to one Parquet file, with a row for each input row, in order.

    The file has `entry` and a column for each output; a lone tensor is named `prediction`. Events that
    were cut are null. It appears only when it is whole. Pass `return_predictions=False` to
    `Trainer.predict`, or Lightning keeps every output in memory too.

    Args:
        path: A local file, in a folder that all ranks see.
        per_node: The outputs that are `[N, ...]` for graphs or `[B, L, ...]` for dense batches; with several
            collections, `{output: collection}`. They become lists in the file's own node order, null for
            nodes that were dropped.
        columns: Input columns to copy along.
        overwrite: Replace a file that exists.
    """

    def __init__(
        self,
        path: str | os.PathLike[str],
        per_node: Sequence[str] | Mapping[str, str] = (),
        columns: Sequence[str] = (),
        overwrite: bool = False,
    ) -> None:
        if "://" in str(path):
            raise ValueError("PredictionWriter takes a local path, not a URL. Write locally and upload that.")
        self._path = Path(path).expanduser()
        self._overwrite: bool = checked(bool, overwrite, "overwrite")
        names, copies = ([each] if isinstance(each, str) else each or [] for each in (per_node, columns))
        self._per_node: list[str] | dict[str, str] = checked(list[str] | dict[str, str], names, "per_node")
        self._columns: list[str] = checked(list[str], copies, "columns")
        self._folder: Path | None = None
        self._files, self._writers = ExitStack(), dict[int, tuple[Any, Any]]()

    def on_predict_start(self, trainer: Trainer, pl_module: LightningModule) -> None:
        loaders = CombinedLoader(trainer.predict_dataloaders).flattened
        self._split = _split_of(loaders, trainer.num_predict_batches)
        self._collections = _collections(self._per_node, self._split.recipe)
        self._copied = Copied(self._split, self._columns)
        team = team_of(trainer)
        self._folder = team.each(lambda: None if team.rank else self._make_folder())[0]
        team.each(self._check_shared)

    def _check_free(self) -> None:
        inputs = (getattr(reader, "file", None) for reader in self._split.dataset.readers)
        if self._path.is_dir():
            raise DataError(f"PredictionWriter: {self._path} is a folder. Give the name of a file.")
        if self._path.exists() and any(f and f.local and self._path.samefile(f.path) for f in inputs):
            raise DataError(f"PredictionWriter: {self._path} is one of the input files. Choose another path.")
        if os.path.lexists(self._path) and not self._overwrite:
            raise DataError(f"PredictionWriter: {self._path} exists. Set overwrite, or choose another path.")

    def _make_folder(self) -> Path:
        self._check_free()
        self._path.parent.mkdir(parents=True, exist_ok=True)
        return Path(tempfile.mkdtemp(prefix=".jaggraph-", dir=self._path.parent.absolute()))

    def _check_shared(self) -> None:
        if self._folder is None or not self._folder.is_dir():
            raise DataError(
                f"PredictionWriter: {self._path.parent} must be a folder that all machines share."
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
        rows = to_rows(outputs, batch, self._split.recipe, self._collections)
        if dataloader_idx not in self._writers:
            for name in set(rows.schema.names).intersection(self._copied.schema.names):
                raise ValueError(
                    f'PredictionWriter: "{name}" is both an output and a column. Rename the output.'
                )
            file = self._files.enter_context(
                pa.OSFile(str(self._part(dataloader_idx, trainer.global_rank)), "wb")
            )
            self._writers[dataloader_idx] = pa.ipc.new_stream(file, rows.schema), rows.schema
        writer, schema = self._writers[dataloader_idx]
        if rows.schema != schema:
            raise ValueError("predict_step must give the same outputs, of the same types, for every batch.")
        writer.write_batch(rows)

    def _part(self, loader: int, rank: int) -> Path:
        assert self._folder is not None
        return self._folder / f"{loader}-{rank}.arrows"

    def on_predict_end(self, trainer: Trainer, pl_module: LightningModule) -> None:
        team = team_of(trainer)
        try:
            team.each(self._files.close)
            team.each(lambda: None if team.rank else self._publish(len(self._writers), team.world))
        finally:
            self._clean()

    def _publish(self, loaders: int, world: int) -> None:
        assert self._folder is not None
        parts = [self._part(loader, rank) for loader in range(loaders) for rank in range(world)]
        write_aligned(self._split, parts, self._collections, self._copied, self._folder / "whole")
        self._check_free()
        (self._folder / "whole").replace(self._path)

    def on_exception(self, trainer: Trainer, pl_module: LightningModule, exception: BaseException) -> None:
        self._clean()

    def _clean(self) -> None:
        self._files.close()
        if self._folder is not None:
            shutil.rmtree(self._folder, ignore_errors=True)
        self._folder, self._writers = None, {}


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


def _collections(per_node: list[str] | dict[str, str], recipe: Recipe) -> dict[str, str]:
    if not isinstance(per_node, dict):
        if per_node and len(recipe.nodes) != 1:
            raise ValueError("per_node needs nodes; with several collections, give {output: collection}.")
        return dict.fromkeys(per_node, next(iter(recipe.nodes), ""))
    for name in set(per_node.values()) - recipe.nodes.keys():
        raise ValueError(f'per_node: there is no collection "{name}". {did_you_mean(name, recipe.nodes)}')
    return per_node
