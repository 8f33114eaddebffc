"""Everything that is learnt from the files, each thing when it is first needed."""

import json
import os
import warnings
from collections.abc import Mapping
from typing import Any

import numpy as np

from jaggraph._errors import DataError, did_you_mean
from jaggraph._order.index import Index
from jaggraph._order.shares import Share
from jaggraph._prepare.fitted import Fitted
from jaggraph._program.program import declare
from jaggraph._read.chunks import ChunkReader, Transform
from jaggraph._read.column import Array
from jaggraph._read.dataset import Dataset
from jaggraph._scan import cache, statistics
from jaggraph._scan.counting import count_events
from jaggraph._scan.split import Split
from jaggraph._scan.team import Team
from jaggraph._scan.unlabelled import without_absent_targets
from jaggraph._scan.weights import total_weights
from jaggraph._spec.expression import columns_of
from jaggraph._spec.fingerprint import digest, fingerprint
from jaggraph._spec.options import SPLITS, Options, Sources
from jaggraph._spec.recipe import Recipe


class Catalog:
    """The splits of one data module. Making one touches no file.

    `array_name` is what errors call an `ak.Array`, in place of the name of its split. It is for an array
    that is read whole and at once, so its first rows are not checked beforehand.

    Attributes:
        statistics: What has been fitted or restored.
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
        self.statistics: statistics.Statistics = {}
        self._fitted: Fitted | None = None
        self._forget()

    def _forget(self) -> None:
        self._process = os.getpid()
        self._opened: dict[str, Dataset] = {}
        self._splits: dict[str, Split] = {}
        self._indexes: dict[tuple[str, int | None], Index] = {}
        self._totals: dict[str, Array] = {}

    def __getstate__(self) -> dict[str, Any]:
        return self.__dict__ | {"_opened": {}, "_splits": {}, "_indexes": {}}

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
        # A remote file system does not survive a fork.
        if self._process != os.getpid():
            self._forget()
        if name not in self._splits:
            self._splits[name] = self._open(name)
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
        """The named groups that `group()` numbers."""
        return next(filter(None, map(self.names, self.sources)), [])

    def wanted(self) -> list[str]:
        """Every column that an expression or `transform` names."""
        paths = columns_of([*self.recipe.formulas(), *self.recipe.defined.values()])
        return [*(".".join(path) for path in paths), *(self.transform.columns if self.transform else ())]

    def _open(self, name: str) -> Split:
        origin, recipe, wanted = self.origin(name), self.recipe, self.wanted()
        if origin not in self._opened:
            groups = self.sources[origin]
            assert isinstance(groups, dict)
            overlap = self.options.separate_groups and origin != "train"
            self._opened[origin] = Dataset(
                origin, groups, wanted, self._storage_options, overlap=overlap, array_name=self._array_name
            )
        reader, recipe = ChunkReader(self._opened[origin], self.transform, wanted), recipe.for_split(name)
        if name == "predict" and "train" in self.sources:
            recipe, absent = without_absent_targets(recipe, reader)
            if absent:
                warnings.warn(
                    f"predict: its files lack the columns of {', '.join(absent)}, so batches do too.",
                    stacklevel=1,
                )
        else:
            declare(reader, recipe.defined.values())
        fractions = {key: value for key, value in self.sources.items() if isinstance(value, float)}
        share = Share(name, **fractions) if fractions and origin == "train" else None
        return Split(
            name,
            reader,
            recipe,
            share,
            self.group_order(),
            check_first_rows=not (self.options.cache or self._array_name),
        )

    def index(self, name: str, workers: int, team: Team | None = None) -> Index:
        """With a `team`, all its ranks must call this together."""
        key, team = (name, self.options.node_budget), team or Team()
        seen = team.each(lambda: (self.split(name).describe(), key in self._indexes))
        for rank, (files, _) in enumerate(seen):
            if files != seen[0][0]:
                raise DataError(f"{name}: rank 0 finds {seen[0][0]}, but rank {rank} finds {files}.")
        if not all(known for _, known in seen):
            self._indexes[key] = count_events(self.split(name), self.options.node_budget, team, workers)
        return self._indexes[key]

    def fitted(self, workers: int) -> Fitted:
        """The statistics. Every rank fits the same sample in the same order, so they agree."""
        if self._fitted is None:
            for key in sorted(statistics.wanted(self.recipe).keys() - self.statistics.keys()):
                if "train" not in self.sources:
                    raise ValueError(
                        f"{key.partition('.')[0]} is fitted on train, which is not set. Pass train, or use "
                        "EventDataModule.load_from_checkpoint."
                    )
                self.statistics[key] = self._fit(key, workers)
            self._fitted = statistics.as_fitted(self.statistics)
        return self._fitted

    def _fit(self, key: str, workers: int) -> dict[str, Any]:
        """With `cache`, later runs are to read no source, so the result is kept beside the index."""
        train, options = self.split("train"), self.options
        files = train.identities(train.program.paths) if options.cache else None
        groups = train.dataset.names, train.dataset.group, train.numbers
        name = files and fingerprint(
            [key, files, groups, train.share, train.recipe, options.mix, options.seed]
        )
        stored = cache.load(name) if name else None
        if stored is not None:
            return dict(json.loads(stored.tobytes()))
        found = statistics.fit(key, train, options.mix, options.seed, workers)
        if name:
            cache.save(name, np.frombuffer(json.dumps(found).encode(), np.uint8))
        return found

    def drawn_by(self, name: str, workers: int) -> str | None:
        """If the split's events are drawn by weight, a digest of the fitted weights."""
        if name != "train" or not self.recipe.weighting or not self.recipe.weighting.settings.sample:
            return None
        self.fitted(workers)
        return digest(sorted(self.statistics["reweight"].items()))

    def total_weights(self, name: str, workers: int, team: Team | None = None) -> Array | None:
        """If the split's events are drawn by weight, each row group's total. A `team` must call together."""
        key, team = self.drawn_by(name, workers), team or Team()
        if key is None:
            return None
        split, table = self.split(name), self.fitted(workers).weights
        assert table is not None
        if not all(team.gather(key in self._totals)):
            self._totals[key] = total_weights(split, table, key, team, workers)
        return self._totals[key]

    def restore(self, saved: statistics.Statistics) -> None:
        """Takes over the saved statistics that are still of the recipe's expressions."""
        for key, of in statistics.wanted(self.recipe).items():
            if key in saved and saved[key]["of"] == of:
                self.statistics[key], self._fitted = saved[key], None
            elif key in saved:
                warnings.warn(
                    f"{key}: its settings differ from the checkpoint's, so it is fitted again.", stacklevel=1
                )
