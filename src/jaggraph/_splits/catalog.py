"""Opens the splits of a data module, and keeps what is learnt from their files."""

import os
import warnings
from collections.abc import Iterable, Iterator, Mapping
from contextlib import suppress
from functools import partial
from typing import Any

from jaggraph._dataset.chunks import ChunkReader
from jaggraph._dataset.dataset import Dataset
from jaggraph._dataset.reader import Wanted, files_behind
from jaggraph._dataset.schema import Leaf, saved_leaf
from jaggraph._dataset.transform import Transform
from jaggraph._errors import DataError, did_you_mean, with_csv_options
from jaggraph._expressions.terms import Path, columns_of
from jaggraph._formats import SharedTables, open_dataset
from jaggraph._order.lanes import EventIndex
from jaggraph._prepare.binding import bind
from jaggraph._settings.options import SPLITS, Options, Sources, saved
from jaggraph._settings.recipe import Recipe
from jaggraph._splits.counting import count_events
from jaggraph._splits.held_out import HeldOut
from jaggraph._splits.overlap import has_files_of, refuse_overlap, refuse_shared_rows
from jaggraph._splits.row_hashes import columns_to_mark
from jaggraph._splits.split import Split
from jaggraph._splits.statistics import Statistics, check_width, given
from jaggraph._workers import Team


class Catalog:
    """The splits of one data module. Making one touches no file.

    `array_name` is what errors call an `ak.Array`, in place of the name of its split. It is for an array
    that is read whole and at once, so its first rows are not checked beforehand.

    Attributes:
        train_source: The source of train, as the hyperparameters have it.
        held_out: Shares out the rows of `train`, if `val` or `test` is a fraction.
    """

    def __init__(
        self,
        sources: Sources,
        recipe: Recipe,
        options: Options,
        transform: Transform | None = None,
        storage_options: Mapping[str, Any] | None = None,
        array_name: str | None = None,
    ) -> None:
        self.sources = sources
        self.recipe = recipe
        self.options = options
        self.transform = transform
        self.train_source = saved(sources["train"]) if "train" in sources else None
        self.statistics = Statistics(self)
        self.held_out = HeldOut(self._fraction("val"), self._fraction("test"), self.train_source)
        self._storage_options = storage_options
        self._array_name = array_name
        self._saved_groups: list[str] = []
        self._saved_inputs: Mapping[str, Any] = {}  # the columns' types in a checkpoint's training
        self._left_out: list[int] = []  # the files of predict that are not read
        self._forget()

    def _fraction(self, name: str) -> float:
        source = self.sources.get(name)
        return source if isinstance(source, float) else 0

    def _forget(self) -> None:
        self._process = os.getpid()
        self._opened: dict[str, Dataset] = {}
        self._shared_tables: SharedTables = {}
        self._parted_by_cuts: set[frozenset[str]] = set()  # pairs of splits that share files
        self._forget_splits()

    def _forget_splits(self) -> None:
        self._splits: dict[str, Split] = {}
        self._indexes: dict[tuple[str, int | None], EventIndex] = {}
        self.statistics.forget_splits()
        self._found_apart: set[frozenset[str]] = set()

    def __getstate__(self) -> dict[str, Any]:
        return self.__dict__ | {"_opened": {}, "_shared_tables": {}, "_splits": {}, "_indexes": {}}

    def use_recipe(self, recipe: Recipe) -> None:
        self.recipe = recipe
        self._forget_splits()

    def origin(self, name: str) -> str:
        """The argument that names a split's files."""
        if name not in SPLITS:
            raise ValueError(f'there is no split "{name}". {did_you_mean(name, SPLITS)}')
        if name not in self.sources:
            raise ValueError(f"{name} is not set. Pass {name}=... to EventDataModule.")
        return name if isinstance(self.sources[name], dict) else "train"

    def names(self, name: str) -> list[str]:
        """A split's named groups."""
        groups = self.sources[self.origin(name)]
        assert isinstance(groups, dict)
        return [group for group in groups if group is not None]

    def split(self, name: str) -> Split:
        dataset = self.dataset(name)
        if name not in self._splits:
            split = self._open(name, dataset)
            check_width(given(self.recipe), split)
            self._splits[name] = split
        return self._splits[name]

    def any_split(self) -> Split:
        """A split whose files are here, for what all splits have in common."""
        errors = []
        for name in [*self._splits, *self.sources]:
            try:
                return self.split(name)
            except DataError as error:
                errors.append(error)
        raise errors[0]

    def open_splits(self) -> list[Split]:
        """Those of train, val, test and predict that have been opened, in that order."""
        return [self._splits[name] for name in SPLITS if name in self._splits]

    def has_opened(self, name: str) -> bool:
        """Whether the files of a source have been opened."""
        return name in self._opened

    def group_order(self) -> list[str]:
        """The named groups that `group()` numbers. A checkpoint's keep their numbers, and new ones follow."""
        of_train = self.names("train") if "train" in self.sources else []
        if self._saved_groups and (not of_train or set(of_train) & set(self._saved_groups)):
            return list(dict.fromkeys([*self._saved_groups, *of_train]))
        for split in self.sources:
            if names := self.names(split):
                return names
        return []

    def wanted(self) -> list[str]:
        """Every column that an expression or `transform` names."""
        recipe = self.recipe.for_columns(["pbc", "distance"])
        paths = columns_of([*recipe.expressions(), *recipe.defined.values()])
        names = [".".join(path) for path in paths]
        return [*names, *(self.transform.columns or ())] if self.transform else names

    def _wanted_of_files(self) -> Wanted:
        """The columns that will be read; or `None` if only the files can tell."""
        if self.transform and not self.transform.names_its_columns:
            return None
        return self.wanted() or None

    def dataset(self, name: str) -> Dataset:
        """A split's files. This reads no events."""
        # A remote file system does not survive a fork.
        if self._process != os.getpid():
            self._forget()
        origin = self.origin(name)
        if origin not in self._opened:
            groups = self.sources[origin]
            assert isinstance(groups, dict)
            overlap = self.options.separate_groups and origin != "train"
            dataset = open_dataset(
                origin,
                groups,
                self._wanted_of_files(),
                self._storage_options,
                overlap=overlap,
                array_name=self._array_name,
                texts=self._saved_texts(),
                define={name: expression.text for name, expression in self.recipe.defined.items()},
                shared_tables=self._shared_tables,
            )
            dataset.allow_absence(self.recipe.for_columns(["pbc"]).optional_columns())
            pairs = refuse_overlap(dataset, self.sources, self._opened, self.recipe, self._storage_options)
            self._parted_by_cuts.update(map(frozenset, pairs))
            self._opened[origin] = dataset
        return self._opened[origin]

    def _saved_texts(self) -> list[str]:
        """The columns that a checkpoint's model got as text. CSV and XYZ files give them as text again."""
        return [name for name, column in self._saved_inputs.items() if column["dtype"] == "text"]

    def leave_out(self, files: list[int]) -> None:
        """From here on, predict does without the files that have those numbers."""
        if files != self._left_out:
            self._left_out = files
            self._splits.pop("predict", None)
            self._indexes = {key: index for key, index in self._indexes.items() if key[0] != "predict"}

    def _open(self, name: str, dataset: Dataset) -> Split:
        reader = ChunkReader(dataset, self.transform, self.wanted(), stand_ins=self._stand_ins(dataset))
        self._check_hashed(dataset)
        order = self.group_order()
        group_numbers = [order.index(group) if group in order else None for group in dataset.names]

        # Only a model that has been or will be trained here has labels that predict may lack.
        is_predict = name == "predict"
        has_training = "train" in self.sources or self.statistics.are_restored
        program = bind(
            self.recipe.for_split(name),
            reader,
            has_group=None not in group_numbers,
            may_lack_targets=is_predict,
            may_lack_definitions=is_predict and has_training,
        )
        if program.absent:
            warnings.warn(
                f"predict: its files lack the columns of {', '.join(program.absent)}, so its batches have no "
                "such tensor. That is fine if the model does not need it to predict.",
                stacklevel=1,
            )

        return Split(
            name,
            reader,
            program,
            self.held_out.share(name, dataset) if self.origin(name) == "train" else None,
            group_numbers,
            check_first_rows=not (self.options.cache or self._array_name),
            left_out=self._left_out if is_predict else (),
        )

    def _stand_ins(self, dataset: Dataset) -> dict[Path, Leaf]:
        """The types of the optional columns that all files of a split lack. Nowhere to be found is a typo."""
        stand_ins = {}
        for path in self.recipe.optional_columns():
            if not dataset.has(path):
                elsewhere = next(self._types_elsewhere(dataset, path, self.sources), None)
                if elsewhere is not None:
                    _, stand_ins[path] = elsewhere
        return stand_ins

    def _check_hashed(self, dataset: Dataset) -> None:
        """Raises if `hash` gets a column as text here and as numbers elsewhere, or the reverse."""
        # The type of a CSV column depends on its cells, so for those it is worth opening the other splits.
        guesses_types = any(reader.guesses_types for reader in files_behind(dataset.readers))
        splits = self.sources if guesses_types else list(self._opened)
        for expression in self.recipe.expressions():
            for path in filter(dataset.has, expression.term.hashed_columns):
                for place, other in self._types_elsewhere(dataset, path, splits):
                    places = {dataset.common(path).kind: dataset.readers[0].name, other.kind: place}
                    if places.keys() == {"text", "int"}:
                        name = ".".join(path)
                        raise DataError(
                            f'{expression}: "{name}" is text in {places["text"]} and numbers in '
                            f"{places['int']}, so one value would have two hashes. Write hash(int({name})), "
                            f"or for CSV files {with_csv_options(column_types={name: 'string'})}."
                        )

    def _types_elsewhere(
        self, dataset: Dataset, path: Path, splits: Iterable[str]
    ) -> Iterator[tuple[str, Leaf]]:
        """Each other place that has the column, with its type there: a checkpoint, and those splits."""
        name = ".".join(path)
        if name in self._saved_inputs:
            yield "the files of the checkpoint", saved_leaf(name, self._saved_inputs[name])
        for split in splits:
            with suppress(DataError):  # It lacks the column, or its files are on another machine.
                other = self.dataset(split)
                if other is not dataset:
                    yield other.readers[0].name, other.common(path)

    def index(self, name: str, team: Team) -> EventIndex:
        """The events in each row group of a split. All of a `team` must call together."""
        key = (name, self.options.node_budget)
        by_rank = team.each(lambda: (self.split(name).description, key in self._indexes))
        first_files, _ = by_rank[0]
        for rank, (files, _) in enumerate(by_rank):
            if files != first_files:
                raise DataError(f"{name}: rank 0 finds {first_files}, but rank {rank} finds {files}.")
        if not all(has_index for _, has_index in by_rank):
            self.check_apart(name, team)
            self._indexes[key] = count_events(self.split(name), self.options, team)
        return self._indexes[key]

    def check_apart(self, name: str, team: Team) -> None:
        """Raises if the split has an event of another whose files it shares. A `team` must call together."""
        self.dataset(name)

        def open_split(name: str) -> None:
            self.split(name)

        for other in SPLITS:
            pair = frozenset([name, other])
            if any(team.gather(pair in self._parted_by_cuts - self._found_apart)):
                team.each(partial(open_split, other))  # If one rank cannot, all raise.
                refuse_shared_rows(self.split(name), self.split(other), team)
                self._found_apart.add(pair)

    def mark_rows(self, team: Team) -> None:
        """Reads what a checkpoint will keep of the training files' rows. A `team` must call together."""
        self.held_out.mark_rows(self.split("train").dataset, self._marked_columns(), team)

    def check_held_out(self, name: str) -> None:
        """Raises if a split is a fraction that has rows which a checkpoint's model was trained on."""
        if self.origin(name) != name:
            dataset = self.split(name).dataset
            self.held_out.check(name, dataset, partial(has_files_of, dataset, self._storage_options))

    def held_out_state(self, trained: bool) -> dict[str, Any]:
        """What a checkpoint keeps of the held-out rows. `trained` says that `train` has been trained on."""
        if not trained:
            return self.held_out.saved
        return self.held_out.after_training(self.split("train").dataset, self._marked_columns())

    def _marked_columns(self) -> list[str]:
        train = self.split("train")
        return columns_to_mark(train.dataset, train.reader.stored(train.program.paths))

    def restore_held_out(self, state: Mapping[str, Any]) -> None:
        self.held_out = self.held_out.with_saved(state)
        shared = [split for split in self._splits.values() if split.share]
        if any(split.share != self.held_out.share(split.name, split.dataset) for split in shared):
            self._forget_splits()

    def restore(self, state: Mapping[str, Any]) -> None:
        """Takes over what belongs to a checkpoint's model, and its weights while they describe the data."""
        groups_before = self.group_order()
        self._saved_groups = state["groups"]
        if self.group_order() != groups_before:
            self._forget_splits()

        self._saved_inputs = (state.get("types") or {}).get("inputs", {})
        not_text = {
            leaf.name for dataset in self._opened.values() for leaf in dataset.leaves() if leaf.kind != "text"
        }
        if not_text.intersection(self._saved_texts()):
            self._forget()  # They are opened again, with those columns as text.

        self.restore_held_out(state["held_out"])
        self.statistics.restore(state["statistics"])
