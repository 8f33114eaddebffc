"""Everything that is learnt from the files, each thing when it is first needed."""

import os
import uuid
import warnings
from collections.abc import Iterable, Iterator, Mapping
from contextlib import nullcontext, suppress
from functools import partial
from typing import Any

from jaggraph._dataset.chunks import ChunkReader
from jaggraph._dataset.dataset import Dataset
from jaggraph._dataset.reader import files_behind
from jaggraph._dataset.schema import Leaf, saved_leaf
from jaggraph._dataset.transform import Transform
from jaggraph._errors import DataError, did_you_mean
from jaggraph._expressions.terms import Path, columns_of
from jaggraph._files import store
from jaggraph._formats.opening import open_dataset
from jaggraph._hashing import digest
from jaggraph._offsets import Array
from jaggraph._order.lanes import Index
from jaggraph._prepare.program import Fitted, WeightTable, declare
from jaggraph._settings.fingerprint import fingerprint
from jaggraph._settings.options import SPLITS, Options, Sources, saved
from jaggraph._settings.recipe import Recipe
from jaggraph._splits import statistics
from jaggraph._splits.counting import count_events, total_weights
from jaggraph._splits.held_out import HeldOut
from jaggraph._splits.overlap import has_files_of, refuse_overlap, refuse_shared_rows
from jaggraph._splits.row_hashes import columns_to_mark
from jaggraph._splits.split import Split
from jaggraph._splits.unlabelled import without_absent_targets
from jaggraph._workers import Team


class Catalog:
    """The splits of one data module. Making one touches no file.

    `array_name` is what errors call an `ak.Array`, in place of the name of its split. It is for an array
    that is read whole and at once, so its first rows are not checked beforehand.

    Attributes:
        statistics: What has been fitted or restored.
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
        self.sources, self.recipe, self.options, self.transform = sources, recipe, options, transform
        self._storage_options, self._array_name = storage_options, array_name
        self.statistics: statistics.Statistics = statistics.given(recipe)
        self._fitted: Fitted | None = None
        self._restored = self._weights_unchecked = False
        self._saved_groups: list[str] = []
        self._saved_inputs: Mapping[str, Any] = {}  # the columns' types in a checkpoint's training
        self._left_out: list[int] = []  # the files of predict that are not read
        # The source of train, as the hyperparameters have it.
        self._train = saved(sources["train"]) if "train" in sources else None
        val, test = (each if isinstance(each := sources.get(name), float) else 0 for name in ("val", "test"))
        self.held_out = HeldOut(val, test, self._train)
        self._forget()

    def _forget(self) -> None:
        self._process = os.getpid()
        self._opened: dict[str, Dataset] = {}
        self._parted_by_cuts: set[frozenset[str]] = set()  # pairs of splits that share files
        self._forget_splits()

    def _forget_splits(self) -> None:
        self._splits: dict[str, Split] = {}
        self._indexes: dict[tuple[str, int | None], Index] = {}
        self._totals: dict[str, Array] = {}
        self._found_apart: set[frozenset[str]] = set()

    def __getstate__(self) -> dict[str, Any]:
        return self.__dict__ | {"_opened": {}, "_splits": {}, "_indexes": {}}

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
            statistics.check_width(statistics.given(self.recipe), split := self._open(name, dataset))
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

    def first_open(self) -> Split | None:
        """The first of train, val, test and predict whose files have been opened."""
        return next((self._splits[name] for name in SPLITS if name in self._splits), None)

    def group_order(self) -> list[str]:
        """The named groups that `group()` numbers. A checkpoint's keep their numbers, and new ones follow."""
        trained = self.names("train") if "train" in self.sources else []
        if self._saved_groups and (not trained or set(trained) & set(self._saved_groups)):
            return list(dict.fromkeys([*self._saved_groups, *trained]))
        return next(filter(None, map(self.names, self.sources)), [])

    def wanted(self) -> list[str]:
        """Every column that an expression or `transform` names."""
        recipe = self.recipe.for_columns(["pbc"])
        paths = columns_of([*recipe.expressions(), *recipe.defined.values()])
        return [*(".".join(path) for path in paths), *(self.transform.columns if self.transform else ())]

    def dataset(self, name: str) -> Dataset:
        """A split's files. This reads no events."""
        # A remote file system does not survive a fork.
        if self._process != os.getpid():
            self._forget()
        if (origin := self.origin(name)) not in self._opened:
            groups = self.sources[origin]
            assert isinstance(groups, dict)
            overlap = self.options.separate_groups and origin != "train"
            dataset = open_dataset(
                origin,
                groups,
                self.wanted(),
                self._storage_options,
                overlap=overlap,
                array_name=self._array_name,
                texts=self._saved_texts(),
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
        recipe = self.recipe.for_split(name).for_columns([leaf.name for leaf in reader.leaves()])
        self._check_hashed(dataset)
        if name != "predict" or not ("train" in self.sources or self._restored):
            declare(reader, [*recipe.defined.values(), *recipe.expressions()])
        if name == "predict":
            has_group = set(reader.dataset.names) <= set(self.group_order())
            recipe, absent = without_absent_targets(recipe, reader, has_group)
            if absent:
                warnings.warn(
                    f"predict: its files lack the columns of {', '.join(absent)}, so batches do too.",
                    stacklevel=1,
                )
        return Split(
            name,
            reader,
            recipe,
            self.held_out.share(name, reader.dataset) if self.origin(name) == "train" else None,
            self.group_order(),
            check_first_rows=not (self.options.cache or self._array_name),
            left_out=self._left_out if name == "predict" else (),
        )

    def _stand_ins(self, dataset: Dataset) -> dict[Path, Leaf]:
        """The types of the optional columns that all files of a split lack. Nowhere to be found is a typo."""
        stand_ins = {}
        for path in self.recipe.optional_columns():
            if not dataset.has(path):
                for _, leaf in self._types_elsewhere(dataset, path, self.sources):
                    stand_ins[path] = leaf
                    break
        return stand_ins

    def _check_hashed(self, dataset: Dataset) -> None:
        """Raises if `hash` gets a column as text here and as numbers elsewhere, or the reverse."""
        # The type of a CSV column depends on its cells, so for those it is worth opening the other splits.
        is_from_cells = any(reader.guesses_types for reader in files_behind(dataset.readers))
        splits = self.sources if is_from_cells else list(self._opened)
        for expression in self.recipe.expressions():
            for path in filter(dataset.has, expression.term.hashed_columns):
                kind = dataset.common(path).kind
                for place, other in self._types_elsewhere(dataset, path, splits):
                    if {kind, other.kind} == {"text", "int"}:
                        here, name = dataset.readers[0].name, ".".join(path)
                        text, numbers = (here, place) if kind == "text" else (place, here)
                        raise DataError(
                            f'{expression}: "{name}" is text in {text} and numbers in {numbers}, so one '
                            f"value would have two hashes. Use hash(int({name})), or for CSV files set the "
                            f'csv option column_types, as in {{"{name}": "string"}}.'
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
                if (other := self.dataset(split)) is not dataset:
                    yield other.readers[0].name, other.common(path)

    def index(self, name: str, workers: int, team: Team | None = None) -> Index:
        """With a `team`, all its ranks must call this together."""
        key, team = (name, self.options.node_budget), team or Team()
        seen = team.each(lambda: (self.split(name).describe(), key in self._indexes))
        for rank, (files, _) in enumerate(seen):
            if files != seen[0][0]:
                raise DataError(f"{name}: rank 0 finds {seen[0][0]}, but rank {rank} finds {files}.")
        if not all(known for _, known in seen):
            self.check_apart(name, workers, team)
            self._indexes[key] = count_events(self.split(name), self.options, team, workers)
        return self._indexes[key]

    def check_apart(self, name: str, workers: int, team: Team) -> None:
        """Raises if the split has an event of another whose files it shares. A `team` must call together."""
        self.dataset(name)
        for other in SPLITS:
            pair = frozenset([name, other])
            if any(team.gather(pair in self._parted_by_cuts - self._found_apart)):
                team.each(partial(self._open_only, other))
                refuse_shared_rows(self.split(name), self.split(other), team, workers)
                self._found_apart.add(pair)

    def _open_only(self, name: str) -> None:
        self.split(name)

    def mark_rows(self, workers: int, team: Team) -> None:
        """Reads what a checkpoint will keep of the training files' rows. A `team` must call together."""
        self.held_out.mark_rows(self.split("train").dataset, self._marked_columns(), team, workers)

    def fitted(self, workers: int, predicting: bool = False) -> Fitted:
        """The statistics. Every rank fits the same sample in the same order, so they agree.

        For `predicting`, a checkpoint's weights serve as they are, so that the training files are not read.
        """
        if self._weights_unchecked and not predicting:
            self._drop_stale_weights()
        for split in self._splits.values() if self._restored else ():
            statistics.check_width(self.statistics, split)
        if self._fitted is None:
            for key in sorted(statistics.wanted(self.recipe).keys() - self.statistics.keys()):
                if "train" not in self.sources:
                    raise ValueError(
                        f"{key if key == 'reweight' else 'standardize'} is fitted on train, which is not "
                        "set. Pass train, or use EventDataModule.load_from_checkpoint."
                    )
                self.statistics[key] = self._fit(key, workers)
                if key == "reweight":
                    self.statistics[key] |= {"on": self._weighed_data(), "train": self._train}
            self._fitted = statistics.as_fitted(self.statistics)
        return self._fitted

    def _fit(self, key: str, workers: int) -> dict[str, Any]:
        """With `cache`, later runs are to read no source, so the result is kept beside the index."""
        train, options = self.split("train"), self.options
        files = train.identities(train.program.paths) if options.cache else None
        groups = train.dataset.names, train.dataset.group, train.numbers
        drawing = key != "reweight" and train.recipe.weighting and train.recipe.weighting.settings.sample
        drawn_by, seed = statistics.weight_table(self.statistics) if drawing else None, options.seed or 0
        name = files and fingerprint(
            [key, files, groups, train.share, train.recipe, options.mix, drawn_by, seed]
        )
        return store.remembered(
            name or None, partial(statistics.fit, key, train, options.mix, drawn_by, seed, workers)
        )

    def drawn_by(self, name: str, workers: int) -> str | None:
        """If the split's events are drawn by weight, a digest of the fitted weights."""
        if name != "train" or not self.recipe.weighting or not self.recipe.weighting.settings.sample:
            return None
        self.fitted(workers)
        return digest(self.statistics["reweight"].get(key) for key in ("of", "classes", "weights", "other"))

    def total_weights(self, name: str, workers: int, team: Team | None = None) -> Array | None:
        """If the split's events are drawn by weight, each row group's total. A `team` must call together."""
        key, team = self.drawn_by(name, workers), team or Team()
        if key is None:
            return None
        split, table = self.split(name), self.fitted(workers).weights
        assert isinstance(table, WeightTable)
        if not all(team.gather(key in self._totals)):
            self._totals[key] = total_weights(split, table, key, team, workers)
        return self._totals[key]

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
        before, self._saved_groups, self._restored = self.group_order(), state["groups"], True
        if self.group_order() != before:
            self._forget_splits()
        self._saved_inputs = (state.get("types") or {}).get("inputs", {})
        leaves = (leaf for dataset in self._opened.values() for leaf in dataset.leaves())
        if {leaf.name for leaf in leaves if leaf.kind != "text"}.intersection(self._saved_texts()):
            self._forget()  # They are opened again, with those columns as text.
        self.restore_held_out(state["held_out"])
        self.statistics = statistics.still_usable(state["statistics"], self.recipe)
        self._fitted, self._weights_unchecked = None, "reweight" in self.statistics

    def _weighed_data(self) -> dict[str, Any]:
        """What the weights depend on, besides their own settings."""
        train = self.split("train")
        cut, share = train.recipe.cut, train.share
        return {
            "files": train.describe(),
            # Nothing shows whether an array, or what `transform` gives, is as it was.
            "source": self._train if train.identities(train.program.paths) else uuid.uuid4().hex,
            "groups": train.numbers,
            "mix": self.options.mix,
            "cut": cut and cut.text,
            "events": [cut and cut.term.digest, *train.recipe.explode],
            "fractions": share and [share.val, share.test],
        }

    def _drop_stale_weights(self) -> None:
        """Has a checkpoint's weights fitted again if they are of other data. Without `train`, they stay."""
        weights, cut = self.statistics["reweight"], self.recipe.for_split("train").cut
        same_source = weights["train"] in (self._train, None)

        def holds(now: dict[str, Any]) -> bool:
            fitted_on = weights["on"] | {"of": weights["of"]}
            now = now | {"of": statistics.wanted(self.recipe)["reweight"]}
            return all(fitted_on.get(key, value) == value for key, value in now.items())

        if "train" not in self.sources:
            return
        # Evaluating on other files need not open those of train, if no setting shows a change.
        settings = {"source": self._train, "mix": self.options.mix, "cut": cut and cut.text}
        if "train" not in self._opened and same_source and holds(settings):
            return
        self._weights_unchecked = False
        # The files that the checkpoint names may be on another machine. Others must be there.
        with suppress(DataError) if same_source else nullcontext():
            if not holds(self._weighed_data()):
                del self.statistics["reweight"]
                self._fitted = None
