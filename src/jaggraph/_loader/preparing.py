"""How one loader's events are prepared, and where they are kept for later epochs."""

import warnings
from pathlib import Path

from jaggraph._batch.cached_edges import cacheable_relations, with_edges
from jaggraph._hashing import NODES, derived
from jaggraph._loader.cache import Cache, CacheWriter, Entries, row_group_key, settings_key
from jaggraph._loader.queues import Prepared
from jaggraph._loader.schedule import Schedule
from jaggraph._prepare.flat import Flat
from jaggraph._prepare.nodes import EVALUATION, can_thin, random_collections, thinned
from jaggraph._prepare.pipeline import prepare
from jaggraph._prepare.program import Fitted, Program


class Preparation:
    """What all readers of a loader share. It lasts from epoch to epoch.

    Args:
        augmented: Whether positions change before edges are built, so that the cache cannot keep edges.
        program: By default the split's own.

    Attributes:
        in_memory: All the events of each row group that the schedule retains, once it has been read.
    """

    def __init__(
        self,
        schedule: Schedule,
        fitted: Fitted,
        cache: Cache | None = None,
        augmented: bool = False,
        program: Program | None = None,
    ) -> None:
        split = schedule.split
        self.schedule = schedule
        self.fitted = fitted
        self.program = program or split.program
        self.in_memory: dict[int, list[Prepared]] = {}

        nodes_vary = split.name == "train" and bool(random_collections(split.recipe))
        if cache and nodes_vary and not can_thin(split.recipe):
            warnings.warn(
                'cache: train is not cached, because keep="random" or "window" changes the nodes that stored '
                'edges or reindex name. Use keep="first".',
                stacklevel=1,
            )
            cache = None
        self.cache = cache
        self._caches_all_nodes = False
        self._caches_edges = False
        self._folder: Path | None = None
        if cache:
            self._caches_all_nodes = nodes_vary
            self._caches_edges = bool(cacheable_relations(split.recipe)) and not augmented and not nodes_vary
            (empty,) = prepare(split.program.no_rows(), split.program, fitted)
            self._empty = self.as_cached(empty)
            is_lasting = split.version_ids(split.program.paths) is not None
            budget = schedule.order.node_budget
            key = settings_key(split, fitted, budget, self._caches_edges, self._caches_all_nodes)
            self._folder = cache.folder(is_lasting) / key

    def salt(self, pass_number: int) -> int | None:
        """What `prepare` chooses random nodes by in that pass. With `None`, `as_in_pass` chooses them."""
        return None if self._caches_all_nodes else self._salt(pass_number)

    def _salt(self, pass_number: int) -> int:
        order = self.schedule.order
        return derived(order.seed, NODES, pass_number) if order.training else EVALUATION

    def as_cached(self, flat: Flat) -> Flat:
        """A prepared flat with all that the cache keeps of it."""
        return with_edges(flat, self.program) if self._caches_edges else flat

    def as_in_pass(self, cached: Flat, pass_number: int) -> Flat:
        """A flat of the cache with the nodes that it has in one pass."""
        return thinned(cached, self.program, self._salt(pass_number)) if self._caches_all_nodes else cached

    def claim_cache(self) -> None:
        """Keeps other jobs from deleting this loader's entries. It must be renewed now and then."""
        if self.cache and self._folder:
            self.cache.claim(self._folder)

    def entries(self, number: int, writer: CacheWriter) -> Entries | None:
        """What the cache has of a row group, if there is a cache."""
        if self._folder is None:
            return None
        key = row_group_key(self.schedule.split, number, int(self.schedule.index.carry[number]))
        return Entries(self._folder / key, self._empty, writer)
