"""A recipe bound to the schema of one dataset."""

import math
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
from fnmatch import fnmatchcase
from functools import partial

from jaggraph._errors import DataError, did_you_mean
from jaggraph._expressions import kinds
from jaggraph._expressions.binding import Binder, as_list
from jaggraph._expressions.edge_binding import EdgeBinder
from jaggraph._expressions.evaluator import PER_NODE, Evaluator, Shapes
from jaggraph._expressions.types import Step, Untypable
from jaggraph._recipe.expression import Expression, Path, Term, columns_of
from jaggraph._recipe.recipe import NodeRecipe, Recipe, Relation, expressions_of
from jaggraph._sources.chunks import ChunkReader
from jaggraph._sources.column import Chunk, Unusable
from jaggraph._sources.schema import Leaf


def declare(reader: ChunkReader, expressions: Iterable[Expression]) -> list[Path]:
    """The columns that the expressions read, each checked against every file."""
    columns = columns_of(expressions)
    for path, expression in columns.items():
        try:
            reader.declare(path)
        except DataError as error:
            raise type(error)(f"{expression}: {error}") from None
    return list(columns)


class Program:
    """Every expression of a recipe as typed steps. Making one reads no data, and checks all that it can.

    Attributes:
        paths: The columns that a batch needs.
        steps: The step that gives each expression's value.
        node_lists: For each collection, the step whose lists are its nodes.
        event_lists: With `explode`, the column whose items are counted as the events.
        edge_inputs: For each relation, the steps whose values travel to its edges.
        shapes: The sizes of the tensors' inner axes. Those that the schema lacks are found in the first rows.
    """

    def __init__(self, recipe: Recipe, reader: ChunkReader) -> None:
        self.recipe, self._reader, self._file = recipe, reader, reader.dataset.readers[0].name
        self.paths = declare(reader, recipe.expressions())
        for name in recipe.constants.intersection(leaf.name for leaf in reader.dataset.leaves()):
            raise DataError(f'"{name}" is both a column and a constant. Write col("{name}") or np.{name}.')
        self.event_lists = self._event_lists() if recipe.explode else None
        self.paths = list(dict.fromkeys([*self.paths, *filter(None, [self.event_lists])]))
        self.steps: dict[Expression, Step] = {}
        self.shapes: Shapes = {}
        self.flattened: set[Expression] = set()  # those that have warned that float32 is too coarse for them
        self._binder = Binder(reader.types.__getitem__, self.is_exploded if recipe.explode else None)
        self._inner_nodes: set[str] = set()
        self.node_lists = {name: self._bind_nodes(name, nodes) for name, nodes in recipe.nodes.items()}
        self._bind_event()
        self.edge_inputs = {relation.key: self._bind_edges(relation) for relation in recipe.relations}

    def evaluator(self, chunk: Chunk) -> Evaluator:
        return Evaluator(chunk, self.steps, self.shapes)

    def paths_of(
        self, expressions: Iterable[Expression | None], collections: Iterable[str] = ()
    ) -> list[Path]:
        """The columns that give the events that pass the cut, those expressions and those collections' nodes."""
        terms = [expression.term for expression in (self.recipe.cut, *expressions) if expression]
        terms += [self.node_lists[name].term for name in collections]
        paths = [*(path for term in terms for path in term.columns), *filter(None, [self.event_lists])]
        return list(dict.fromkeys(paths))

    def width(self, expression: Expression) -> int:
        """How many columns of a matrix a tensor's expression fills."""
        step = self.steps[expression]
        return math.prod(
            size or 0 for size in self.shapes.get((step, len(step.type.axes) - step.type.has_nodes), ())
        )

    def is_exploded(self, leaf: Leaf) -> bool:
        return bool(leaf.shape) and any(is_named_by(pattern, leaf) for pattern in self.recipe.explode)

    def explodes(self, path: Path) -> bool:
        return self.is_exploded(self._reader.types[path])

    def _event_lists(self) -> Path:
        leaves = self._reader.leaves()
        for pattern in self.recipe.explode:
            if not any(leaf.shape and is_named_by(pattern, leaf) for leaf in leaves):
                near = did_you_mean(pattern, (leaf.name for leaf in leaves if leaf.shape))
                raise DataError(f'explode: "{pattern}" names no list column in {self._file}. {near}')
        used = [path for path in self.paths if self.explodes(path)]
        path = (
            used[0] if used else min(filter(self.is_exploded, leaves), key=lambda leaf: len(leaf.shape)).path
        )
        try:
            self._reader.declare(path)
        except DataError as error:
            raise DataError(f"explode: {error}") from None
        return path

    def bind(self, expression: Expression, how: Callable[[Term], Step] | None = None) -> Step:
        """Adds an expression, whose columns have been declared, to `steps`."""
        with self._blaming(expression):
            self.steps[expression] = (how or self._binder.bind)(expression.term)
        return self.steps[expression]

    @contextmanager
    def _blaming(self, expression: Expression) -> Iterator[None]:
        try:
            yield
        except (Untypable, Unusable) as error:
            raise DataError(f"{expression} in {self._file}: {error}.") from None

    def _check(self, expression: Expression | None, *checks: Callable[[Step], None]) -> None:
        if expression is not None:
            with self._blaming(expression):
                for check in checks:
                    check(self.steps[expression])

    def _bind_nodes(self, name: str, nodes: NodeRecipe) -> Step:
        expressions = list(nodes.expressions())
        steps = [self.bind(expression) for expression in expressions]
        if not any(step.type.has_nodes for step in steps):
            self._inner_nodes.add(name)
            self.steps |= {expression: as_list(self.steps[expression]) for expression in expressions}
        for expression in expressions_of(nodes.outputs):
            self._check(expression, kinds.check_numbers)
        self._check(nodes.cut, _check_one_each, kinds.check_conditions)
        self._check(nodes.sort_by, _check_one_each)
        lists = [
            self.steps[expression] for expression in expressions if self.steps[expression].type.has_nodes
        ]
        if not lists:
            raise DataError(
                f"{expressions[0]}: nothing in these nodes is a list in {self._file}. Put the event's own "
                "values under event. If the file has one row per hit, group it first: "
                f"jaggraph convert {self._file} --group-by EVENT_COLUMN -o FOLDER"
            )
        found = min(lists, key=lambda step: step.type.sizes[0] == 1).lengths_from()
        if found.term.uses("reindex"):
            raise DataError(
                f"{expressions[0]}: reindex cannot decide what the nodes are. Name a list before it."
            )
        found.shared = True
        return found

    def _bind_event(self) -> None:
        recipe, lists = self.recipe, {step.term for step in self.node_lists.values()}

        def check_not_nodes(step: Step) -> None:
            if step.type.sizes[:1] == [None] and step.lengths_from().term in lists:
                raise Untypable(PER_NODE)

        for expression in expressions_of(recipe.event):
            self.bind(expression, partial(self._binder.bind, as_tensor=True))
            self._check(expression, kinds.check_numbers, check_not_nodes)
        if recipe.cut:
            self.bind(recipe.cut)
            self._check(recipe.cut, _check_single, kinds.check_conditions)
        for number, expression in enumerate(recipe.weighting.all_expressions() if recipe.weighting else ()):
            self.bind(expression)
            self._check(expression, _check_single, kinds.check_numbers, *[_check_class] * (number == 0))

    def _bind_edges(self, relation: Relation) -> list[Step]:
        for expression in relation.index:
            self.bind(expression, lambda term: as_list(self._binder.bind(term)))
            self._check(expression, _check_node_numbers)
        binder = EdgeBinder(self._binder, relation, self._inner_nodes)
        for expression in relation.edge_expressions():
            self.bind(expression, binder.bind)
            self._check(expression, kinds.check_numbers)
        self._check(relation.cut, partial(_check_one_each, what="edge"), kinds.check_conditions)
        return binder.inputs


def is_named_by(pattern: str, leaf: Leaf) -> bool:
    """Whether a pattern of `explode` names the leaf."""
    return leaf.within(pattern) or fnmatchcase(leaf.name, pattern)


def _check_single(step: Step) -> None:
    if step.type.axes:
        raise Untypable(PER_NODE)


def _check_one_each(step: Step, what: str = "node") -> None:
    if len(step.type.axes) > step.type.has_nodes:
        raise Untypable(
            f"it has several values for each {what}. Choose one, as in a[:, 0], or reduce them with axis=-1"
        )


def _check_class(step: Step) -> None:
    if step.type.kind in kinds.FLOATS:
        raise Untypable("a class must be an integer or a boolean. Use int(a) or code(a, [...])")


def _check_node_numbers(step: Step) -> None:
    if len(step.type.axes) != 1 or step.type.kind != "int":
        raise Untypable("it must be a list of integers, the nodes' numbers within the event")
