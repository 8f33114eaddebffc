"""Chooses the label, and reads enough of it to know its classes and whether rows are sorted by it."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from jaggraph._cli.inspect import names
from jaggraph._cli.inspect.collection import Collection
from jaggraph._cli.inspect.names import has, is_id, last_word, literal, reference
from jaggraph._cli.inspect.profile import Profile
from jaggraph._cli.inspect.sample import Sample, read_row_group
from jaggraph._errors import DataError
from jaggraph._offsets import Array
from jaggraph._sources.sample import MOST_ROW_GROUPS, choose_row_groups

MOST_CLASSES = 1000
FEW_CLASSES = 20
SURVEY_BYTES = 64 << 20
LONG_RUN = 1000


@dataclass(frozen=True)
class Label:
    """What to learn.

    Attributes:
        form: `classes` (a column's values), `one-hot` (columns, or one list of fixed length) or `numbers`.
        nodes: The collection that it has a value for each node of, if any.
        guessed: Whether neither the user nor a plain name chose it.
        classes: The values found, rising.
        gaps: Whether some label was null, NaN, or had no column set.
        complete: Whether the classes come from all the rows.
        sorted_groups: The row groups in which the classes come in long runs.
    """

    columns: Sequence[Profile]
    form: str
    nodes: Collection | None = None
    guessed: bool = False
    classes: tuple[Any, ...] = ()
    gaps: bool = False
    complete: bool = False
    sorted_groups: tuple[int, ...] = ()

    def values(self, columns: Sequence[Profile] | None = None) -> tuple[Array, Array]:
        """Each event's or node's label in `columns`, by default the sample, and whether it has one."""
        columns = columns or self.columns
        if self.form != "one-hot":
            return columns[0].values, columns[0].good
        matrix = _matrix(columns, max(len(self.columns), _length(self.columns[0]) or 0))
        return matrix.argmax(axis=1), np.asarray(matrix.any(axis=1))

    @property
    def inputs(self) -> list[str]:
        """An expression for each column, or for each place in a list of fixed length."""
        first = self.columns[0]
        if self.nodes is None and first.sizes is not None:
            return [f"{reference(first.name)}[{place}]" for place in range(_length(first) or 0)]
        return [reference(column.name) for column in self.columns]

    @property
    def renumbered(self) -> bool:
        """Whether the stored values are other than 0 to n - 1."""
        if self.form != "classes" or self.columns[0].kind == "bool":
            return False
        if self.columns[0].kind != "int":
            return True
        # Where rows went unread, a few absent classes are more likely rare than unused.
        top = len(self.classes) if self.complete else len(self.classes) * 5 // 4
        return bool(self.classes[0] < 0 or self.classes[-1] >= top)

    @property
    def expression(self) -> str | list[str]:
        if self.form == "one-hot":
            return f"argmax([{', '.join(self.inputs)}])"
        if self.renumbered:
            return f"code({self.inputs[0]}, [{', '.join(map(literal, self.classes))}])"
        if self.form == "numbers" and self.columns[0].kind != "float":
            return f"{self.inputs[0]} * 1.0" if len(self.inputs) == 1 else self.inputs
        return self.inputs[0] if len(self.inputs) == 1 else self.inputs

    @property
    def test(self) -> str:
        """An expression that is true where there is a label."""
        if self.form == "one-hot":
            return f"not isnull({self.expression})"
        form = "isfinite({})" if self.columns[0].kind == "float" else "not isnull({})"
        return " and ".join(map(form.format, self.inputs))


def may_be_label(name: str) -> bool:
    return has(name, names.LABEL | names.LABEL_LIKE) or name in ("y", "Y")


def asked_label(asked: str, columns: Sequence[Profile], collections: Sequence[Collection]) -> Label:
    """The label that `--label` names: one column, or several that are one-hot."""
    for column in columns:
        if column.problem:
            raise DataError(f'--label: "{column.name}" cannot be read: {column.problem}')
    label = _single(columns[0], collections) if len(columns) == 1 else _one_hot(columns, collections)
    if label is None:
        raise DataError(
            f'--label: "{asked}" is no label. Name a column of numbers or of up to {MOST_CLASSES} strings, '
            "with a value per event or per node, or give a pattern that matches one-hot columns."
        )
    return label


def named_label(columns: Sequence[Profile], collections: Sequence[Collection]) -> Label | None:
    """The column that is most plainly called a label, with those of events before those of nodes."""
    usable = [column for column in columns if not column.problem and len(column.valid)]
    # "y" is a coordinate where an "x" has the same shape.
    x_shapes = [column.shape for column in columns if column.name in ("x", "X")]

    def candidates() -> Iterator[Label | None]:
        for known in (names.LABEL, names.LABEL_LIKE):
            for per_event in (True, False):
                level = [c for c in usable if (c.sizes is None) == per_event]
                doubtful = known is names.LABEL_LIKE and not per_event
                level = [c for c in level if not (doubtful and has(names.family(c.leaf), names.TRUTH))]
                hot = [c for c in level if has(c.name, known) and last_word(c.name) not in names.LABEL]
                plain = [c for c in level if last_word(c.name) in known]
                plain += [c for c in level if c.name in ("y", "Y") and c.shape not in x_shapes]
                yield from (_single(c, collections) for c in plain if known is names.LABEL)
                yield _one_hot(hot, collections)
                for label in (_single(column, collections) for column in plain + hot):
                    if label and label.form != "numbers" and 1 < len(label.classes) <= FEW_CLASSES:
                        # `target_name` has the word, but may well name something else.
                        yield replace(label, guessed=doubtful or label.columns[0] not in plain)

    return next(filter(None, candidates()), None)


def guessed_label(columns: Sequence[Profile], collections: Sequence[Collection]) -> Label | None:
    """One-hot columns, or else an event column with a few classes, or else a simulated truth."""
    usable = [
        column
        for column in columns
        if column.sizes is None and not column.problem and len(column.distinct) > 1
        if not is_id(column.name) and not names.is_bookkeeping(column.name)
        if not any(np.array_equal(column.values, collection.sizes) for collection in collections)
    ]
    families: dict[str, list[Profile]] = {}
    for column in usable:
        families.setdefault(names.family(column.leaf), []).append(column)
    found = [_one_hot(members, collections, 0.99) for members in families.values()]
    few = [c for c in usable if c.kind in ("bool", "int", "text") and _repeats(c)]
    truth = [c for c in usable if c.kind == "float" and has(c.name, names.TRUTH)]
    truth.sort(key=lambda column: "energy" not in names.words(column.name))
    few.sort(key=lambda column: not has(column.name, names.TRUTH))
    last = [] if collections else [column for column in usable if column.kind == "float"][::-1]
    found += [_single(column, collections) for column in few + truth + last]
    return next((replace(label, guessed=True) for label in found if label), None)


def surveyed(label: Label, sample: Sample) -> Label:
    """Adds what whole row groups of the label show: the largest, and others up to `SURVEY_BYTES`."""
    dataset, leaves = sample.dataset, [column.leaf for column in label.columns]
    paths = [leaf.path for leaf in leaves]
    affordable = SURVEY_BYTES // dataset.sizes(paths).mean()
    numbers = {*choose_row_groups(dataset, int(min(affordable, MOST_ROW_GROUPS))), int(dataset.rows.argmax())}
    classes, gaps, ordered, rows = set(label.classes), label.gaps, [], dataset.chunk_rows(paths)
    for number in sorted(numbers):
        here: set[Any] = set()
        changes = 0
        for columns in read_row_group(dataset, number, leaves, rows[number]):
            values, good = label.values(columns)
            gaps |= not good.all()
            if label.form != "numbers" and len(here) <= MOST_CLASSES:
                here.update(np.unique(values := values[good]).tolist())
                changes += int((values[1:] != values[:-1]).sum())
        classes |= here
        if len(here) > 1 and changes <= max(dataset.rows[number] // LONG_RUN, len(here) - 1):
            ordered.append(number)
    if len(classes) > MOST_CLASSES and label.columns[0].kind != "text":
        return replace(label, form="numbers", classes=(), gaps=gaps)
    return replace(
        label,
        classes=tuple(sorted(classes)),
        gaps=gaps,
        complete=len(numbers) == len(dataset),
        sorted_groups=tuple(ordered),
    )


def _repeats(column: Profile) -> bool:
    return len(column.distinct) <= min(FEW_CLASSES, len(column.valid) // 4)


def _length(column: Profile) -> int | None:
    return column.shape[0] if column.shape else None


def _single(column: Profile, collections: Sequence[Collection]) -> Label | None:
    if column.kind not in ("bool", "int", "float", "text") or column.inner or not len(column.valid):
        return None
    nodes = _collection(column, collections)
    if nodes and _length(column) and (len(nodes.columns) == 1 or any(other.varies for other in collections)):
        return _one_hot([column], []) or (None if column.kind == "text" else Label([column], "numbers"))
    distinct = column.distinct
    whole = column.kind != "float" or (_repeats(column) and bool((distinct == np.round(distinct)).all()))
    if whole and len(distinct) <= MOST_CLASSES:
        return Label([column], "classes", nodes, classes=tuple(distinct.tolist()), gaps=not column.good.all())
    return None if column.kind == "text" else Label([column], "numbers", nodes, gaps=not column.good.all())


def _one_hot(
    columns: Sequence[Profile], collections: Sequence[Collection], share: float = 0.5
) -> Label | None:
    """The columns as a label, if no row has two of them set and over `share` of the rows have one."""
    columns = [c for c in columns if c.kind in ("bool", "int", "float") and not c.inner]
    columns = [column for column in columns if column.bounds in ((0, 0), (0, 1), (1, 1))]
    width = (_length(columns[0]) or 1) if len(columns) == 1 and not collections else len(columns)
    homes = [_collection(column, collections) for column in columns]
    if width < 2 or any(home is not homes[0] for home in homes):
        return None
    matrix = _matrix(columns, width)
    counts = matrix.sum(axis=1)
    if not np.isin(matrix, (0, 1)).all() or counts.max() > 1 or counts.mean() <= share:
        return None
    return Label(columns, "one-hot", homes[0], classes=tuple(range(width)), gaps=not counts.all())


def _matrix(columns: Sequence[Profile], width: int) -> Array:
    first = columns[0]
    if len(columns) > 1:
        if len({len(column.values) for column in columns}) > 1:
            raise DataError(f'the one-hot lists beside "{first.name}" differ in length. Choose a --label.')
        return np.stack([np.where(column.good, column.values, 0) for column in columns], axis=1)
    assert first.sizes is not None
    whole = first.sizes == width
    matrix = np.zeros((len(whole), width))
    matrix[whole] = np.where(first.good, first.values, 0)[np.repeat(whole, first.sizes)].reshape(-1, width)
    return matrix


def _collection(column: Profile, collections: Sequence[Collection]) -> Collection | None:
    return next((collection for collection in collections if column in collection.columns), None)
