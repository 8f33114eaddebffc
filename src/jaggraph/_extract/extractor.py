"""A recipe bound to the columns of one dataset: turns its chunks into flats."""

from collections.abc import Iterable
from dataclasses import replace

import numpy as np

from jaggraph._errors import DataError
from jaggraph._extract.evaluator import PER_NODE, Evaluator
from jaggraph._extract.fitted import Fitted, classes_and_bins
from jaggraph._extract.flat import Flat, Ragged
from jaggraph._extract.selection import Kept, after_cut, kept_nodes, passing, stored_edges
from jaggraph._extract.tensors import Missing, Scale, to_array
from jaggraph._read.chunks import ChunkReader
from jaggraph._read.column import Array, Chunk, EventFilter, Unusable
from jaggraph._spec.expression import Formula, Path, columns_of
from jaggraph._spec.recipe import NodeRecipe, Recipe


def declare(reader: ChunkReader, formulas: Iterable[Formula]) -> list[Path]:
    """The columns that the formulas read, each checked against every file."""
    columns = columns_of(formulas)
    for path, formula in columns.items():
        try:
            reader.declare(path)
        except DataError as error:
            raise type(error)(f"{formula}: {error}") from None
    return list(columns)


class Extractor:
    """Making one checks all that the schema can tell, by extracting no events.

    Attributes:
        paths: The columns that a batch needs.
        anchors: For each collection, the list column that gives its nodes.
        empty: The chunk of no events.
        blank: The flat of no events, which has every array's type and shape.
    """

    def __init__(self, recipe: Recipe, reader: ChunkReader, group: int | None) -> None:
        self.recipe, self._reader = recipe, reader
        self._sizes: dict[Path, int] = {}
        self.paths = declare(reader, recipe.formulas())
        for name in recipe.constants.intersection(leaf.name for leaf in reader.dataset.leaves()):
            raise DataError(f'"{name}" is both a column and a constant. Write col("{name}") or np.{name}.')
        self.empty = empty = replace(reader.empty(), group=group)
        self.anchors = {name: self._anchor(nodes, empty) for name, nodes in recipe.nodes.items()}
        self.blank = self.extract(self.select(empty), Fitted())
        if recipe.weighting:
            classes_and_bins(self.evaluator(empty), recipe.weighting)

    def _anchor(self, nodes: NodeRecipe, empty: Chunk) -> Path:
        lists = {id(column.offsets): path for path, column in empty.columns.items()}
        evaluator, anchors = self.evaluator(empty), []
        for formula in nodes.formulas():
            if (offsets := evaluator.natural(formula).offsets) is not None:
                if id(offsets) not in lists:
                    raise DataError(f"{formula}: a[mask] only stands inside sum, max and the like. Use cut.")
                anchors.append(lists[id(offsets)])
        if not anchors:
            raise DataError(
                f"{next(nodes.formulas())}: nothing in these nodes is a list in {empty.file}. Put the "
                "event's own values under event. If the file has one row per hit, group it first: "
                f"jaggraph convert {empty.file} --group-by EVENT_COLUMN -o FOLDER"
            )
        return anchors[0]

    def _size_of(self, path: Path) -> int:
        if path not in self._sizes:
            if path in self.anchors.values() and self._reader.types[path].shape[0] is None:
                raise Unusable(PER_NODE)
            self._sizes[path] = self._reader.declare(path, fixed=True).shape[0] or 0
        return self._sizes[path]

    def evaluator(self, chunk: Chunk) -> Evaluator:
        return Evaluator(chunk, self._size_of)

    def paths_of(self, formulas: Iterable[Formula | None], collections: Iterable[str] = ()) -> list[Path]:
        """The columns that the cut, those formulas and the nodes of those collections need."""
        formulas, names = [self.recipe.cut, *formulas], list(collections)
        return list(dict.fromkeys([*columns_of(filter(None, formulas)), *(self.anchors[n] for n in names)]))

    def passing(self, chunk: Chunk, chosen: Array | None = None) -> Array | None:
        """Which events are `chosen` and pass the cut; `None` for all."""
        if self.recipe.cut is None:
            return chosen
        evaluator = self.evaluator(chunk)
        with evaluator.blaming(self.recipe.cut):
            passed = passing(evaluator.per_event(self.recipe.cut))
        return passed if chosen is None else passed & chosen

    def select(self, chunk: Chunk, chosen: Array | None = None) -> Chunk:
        """The events that are `chosen` and pass the cut."""
        keep = self.passing(chunk, chosen)
        return chunk if keep is None or keep.all() else self.only(chunk, keep)

    @staticmethod
    def only(chunk: Chunk, keep: Array) -> Chunk:
        only = EventFilter(keep)
        columns = {path: only(column) for path, column in chunk.columns.items()}
        return replace(chunk, entry=chunk.entry[keep], columns=columns)

    def weights(self, chunk: Chunk) -> Array:
        """What each event counts for under a node budget: its nodes in all collections, and at least 1."""
        evaluator, total = self.evaluator(chunk), np.zeros(len(chunk.entry), np.int64)
        for name, nodes in self.recipe.nodes.items():
            counts = np.diff(after_cut(evaluator, nodes, self.stored(chunk, name)).offsets)
            total += counts if nodes.limit is None else np.minimum(counts, nodes.limit)
        return np.maximum(total, 1)

    def stored(self, chunk: Chunk, name: str) -> Array:
        """A collection's offsets in the file."""
        offsets = chunk.columns[self.anchors[name]].offsets
        assert offsets is not None
        return offsets

    def kept(self, evaluator: Evaluator, name: str, salt: int = 0) -> Kept:
        return kept_nodes(evaluator, self.recipe.nodes[name], self.stored(evaluator.chunk, name), salt)

    def node_array(
        self, evaluator: Evaluator, name: str, tensor: str, kept: Kept, missing: Missing, scale: Scale | None
    ) -> Array:
        output = self.recipe.nodes[name].outputs[tensor]
        columns = [evaluator.per_node(formula, kept.stored, tensor=True) for formula in output.formulas]
        return to_array(evaluator, output, columns, kept.rows, missing, scale)

    def probe(self, chunk: Chunk) -> None:
        """Raises if lists that should be as long are not, which no schema shows."""
        evaluator = self.evaluator(chunk)
        for name, nodes in self.recipe.nodes.items():
            for formula in nodes.formulas():
                evaluator.per_node(formula, self.stored(chunk, name), tensor=True)
        for formula in (formula for output in self.recipe.event.values() for formula in output.formulas):
            evaluator.per_event(formula, tensor=True)

    def extract(self, chunk: Chunk, fitted: Fitted, salt: int = 0) -> Flat:
        """The flat of a chunk that has been through `select`."""
        recipe, evaluator = self.recipe, self.evaluator(chunk)
        kept = {name: self.kept(evaluator, name, salt) for name in recipe.nodes}
        nodes = {}
        for name, each in kept.items():
            scales = {"x": fitted.scales.get(name)}
            arrays = {
                tensor: self.node_array(evaluator, name, tensor, each, recipe.missing, scales.get(tensor))
                for tensor in recipe.nodes[name].outputs
            }
            nodes[name] = Ragged(each.offsets, arrays)
        event = {}
        for name, output in recipe.event.items():
            columns = [evaluator.per_event(formula, tensor=True) for formula in output.formulas]
            event[name] = to_array(evaluator, output, columns, None, recipe.missing)
        if recipe.weighting and fitted.weights:
            event["weight"] = fitted.weights.lookup(*classes_and_bins(evaluator, recipe.weighting))
        links = {
            relation.key: stored_edges(evaluator, relation, (kept[relation.source], kept[relation.target]))
            for relation in recipe.relations
            if relation.index
        }
        return Flat(event | {"entry": chunk.entry}, nodes, links)
