"""What a writer of predictions needs of a data module: the split that is predicted on, and its files."""

from collections.abc import Collection, Iterator, Sequence
from dataclasses import replace
from typing import Any, NamedTuple, Protocol, runtime_checkable

from lightning.pytorch import Trainer

from jaggraph._batch.assembly import Assembly
from jaggraph._batch.input_rows import InputRows
from jaggraph._batch.outline import Outline, Outlining
from jaggraph._dataset.dataset import Dataset
from jaggraph._dataset.reader import FileReader, file_readers, files_behind, naming
from jaggraph._files.remote import modified_time
from jaggraph._loader.loader import Loader
from jaggraph._offsets import offsets_of
from jaggraph._settings.source import paths_of
from jaggraph._splits.catalog import Catalog
from jaggraph._splits.split import Split
from jaggraph._workers import Team


class InputFiles:
    """The inputs of a split, numbered in order. An input is a file, or an array in memory.

    Attributes:
        files: The file of each input. An array has none, so the numbers hold only without `has_arrays`.
        row_groups: The numbers of all row groups, which run on from one input to the next.
    """

    def __init__(self, dataset: Dataset) -> None:
        self._dataset = dataset
        self._times: dict[FileReader, float | None] = {}  # Many inputs may share a side table.
        self.files = [reader.file for reader in file_readers(dataset.readers)]
        self.has_arrays = len(self.files) < len(dataset.readers)
        self.row_groups = range(len(dataset))

    def stem(self, number: int) -> str:
        """A file's name without its folders and the suffixes of its format."""
        return self.files[number].stem

    def row_groups_of(self, number: int) -> range:
        return self._dataset.row_groups(number)

    def first_entry(self, number: int) -> int:
        return int(self._dataset.file_start[number])

    def identity(self, number: int) -> list[Any]:
        """Plain values that tell an input from others wherever it lies: its `content_id` and named group."""
        dataset = self._dataset
        return [dataset.readers[number].content_id, dataset.names[dataset.file_group[number]]]

    def how_read(self, number: int, columns: Collection[str]) -> list[Any]:
        """Plain values that change what is read from an input, though its `identity` stays.

        They are its `key=value` folders that are among `columns`, and the checksum and the parsing options of
        the text files behind it.
        """
        reader = self._dataset.readers[number]
        folders = sorted((key, value) for key, value in reader.partitions.items() if key in columns)
        texts = [(behind.checksum, behind.parsing) for behind in files_behind([reader])]
        return [folders, texts]

    def is_newer_than(self, number: int, time: float) -> bool:
        """Whether an input, or one of its side tables, is known to have been written after `time`."""
        for reader in files_behind([self._dataset.readers[number]]):
            if reader not in self._times:
                with naming(reader.file):
                    self._times[reader] = modified_time(reader.file.fs, reader.file.path)
            written = self._times[reader]
            if written is not None and written > time:
                return True
        return False


class SourcePath(NamedTuple):
    """A file, folder, glob or URL that a data module reads, and the split that reads it."""

    split: str
    path: str


class PredictedSplit:
    """The split that `Trainer.predict` runs on.

    Attributes:
        name: "predict", "test" or "val".
        recipe: What its batches hold.
    """

    def __init__(self, loaders: Sequence[Loader], split: Split) -> None:
        self._loaders = loaders
        self._catalog = catalog = loaders[0]._catalog
        self._split = split
        self._fitted = catalog.statistics.fitted(workers=0, predicting=True)
        self.name = split.name
        self.recipe = split.recipe
        self.inputs = InputFiles(split.dataset)

    @staticmethod
    def of(loaders: Sequence[Any]) -> "PredictedSplit | None":
        """The split of the loaders; `None` unless they are all of one split, and that is for evaluation."""
        if not all(isinstance(loader, Loader) for loader in loaders):
            return None
        splits = {loader._schedule().split for loader in loaders}
        split = splits.pop()
        if splits or split.name == "train":
            return None
        return PredictedSplit(loaders, split)

    def keep_outlines(self, collections: Collection[str], with_edges: bool) -> Assembly:
        """Has the loaders keep an outline of their latest batch, and gives how to build one like theirs.

        Args:
            collections: Those whose nodes must be followed through the user's functions.
        """
        for loader in self._loaders:
            asked = loader._outlining or Outlining(frozenset(), with_edges=False)  # by another writer
            loader._outlining = Outlining(
                asked.collections.union(collections), asked.with_edges or with_edges
            )
        return Assembly(self._loaders[0]._functions, outlining=self._loaders[0]._outlining)

    def latest_outline(self, loader: int) -> Outline:
        """That of the batch that a loader gave last. Lightning does not fetch ahead if it knows a length."""
        outline = self._loaders[loader]._outline
        assert outline is not None
        return outline

    def drop_outlines(self) -> None:
        for loader in self._loaders:
            loader._outlining = None
            loader._outline = None

    def rows(self, columns: Sequence[str]) -> InputRows:
        """The split's rows, with those input columns copied."""
        return InputRows(self._split, self._fitted, columns)

    def count_events(self, runs: Sequence[range]) -> list[int]:
        """How many events the loaders give from each run of row groups, on all ranks together."""
        offsets = offsets_of(self._catalog.index(self.name, Team()).events)
        return [int(offsets[run.stop] - offsets[run.start]) for run in runs]

    def settings(self) -> list[Any]:
        """What decides the batches, besides the files: the recipe, the scaling and the held-out fraction."""
        recipe = replace(self.recipe, defined={})
        scales = sorted(self._fitted.scales.items(), key=str)
        return [recipe, scales, self._split.share]

    def source_paths(self) -> Iterator[SourcePath]:
        """Everything that the data module reads, for this split or any other, side tables too."""
        for split, groups in self._catalog.sources.items():
            if not isinstance(groups, dict):  # a fraction of another split
                continue
            for items in groups.values():
                for path in paths_of(items, with_tables=True):
                    yield SourcePath(split, path)


class PredictSource:
    """A data module's `predict`, before its events are counted, when inputs can still be left out."""

    def __init__(self, catalog: Catalog) -> None:
        self._catalog = catalog

    def open(self) -> InputFiles:
        """Opens the files. This reads no events."""
        return InputFiles(self._catalog.dataset("predict"))

    def leave_out(self, numbers: list[int]) -> None:
        """From here on, the loaders do without those inputs, and without no others."""
        self._catalog.leave_out(numbers)


@runtime_checkable
class ChoosesInputs(Protocol):
    """A Lightning callback that has `Trainer.predict` do without some of the files."""

    def choose_inputs(self, trainer: Trainer, source: PredictSource) -> None: ...


def let_callbacks_choose(trainer: Trainer, source: PredictSource) -> None:
    """Lightning sets up the data module before the callbacks, so it is the data module that asks them."""
    for callback in trainer.callbacks:  # type: ignore[attr-defined]
        if isinstance(callback, ChoosesInputs):
            callback.choose_inputs(trainer, source)
