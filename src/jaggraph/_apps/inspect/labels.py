"""The label: the column that `--label` names, or the one column that is plainly called a label."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from jaggraph._apps.inspect.collection import Collection
from jaggraph._apps.inspect.names import LABEL, family, has, last_word, literal, reference
from jaggraph._apps.inspect.profile import Profile
from jaggraph._apps.inspect.sample import Sample, read_row_group
from jaggraph._dataset.sample import MOST_ROW_GROUPS, choose_row_groups
from jaggraph._dataset.schema import Leaf
from jaggraph._errors import DataError
from jaggraph._expressions.buffers import Values
from jaggraph._expressions.reducers import one_hot
from jaggraph._offsets import Array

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
        classes: The values found, rising.
        gaps: Whether some label was null, NaN, or had no column set.
        complete: Whether the classes come from all the rows.
        sorted_groups: The row groups in which the classes come in long runs.
    """

    columns: Sequence[Profile]
    form: str
    nodes: Collection | None = None
    classes: tuple[Any, ...] = ()
    gaps: bool = False
    complete: bool = False
    sorted_groups: tuple[int, ...] = ()

    @property
    def inputs(self) -> list[str]:
        """An expression for each column, or for each place in a list of fixed length."""
        first = self.columns[0]
        if self.nodes is None and first.shape:
            return [f"{reference(first.name)}[{place}]" for place in range(first.shape[0] or 0)]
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


def plainly_named(leaves: Sequence[Leaf]) -> list[str]:
    """The columns called `label`, `jet_class` or the like. `y` is one, unless there is an `x` like it."""
    coordinates = [leaf.shape for leaf in leaves if leaf.name in ("x", "X")]
    is_y = [leaf.name in ("y", "Y") and leaf.shape not in coordinates for leaf in leaves]
    return [leaf.name for leaf, y in zip(leaves, is_y, strict=True) if y or last_word(leaf.name) in LABEL]


def candidates(columns: Sequence[Profile]) -> list[str]:
    """What `--label` might be: columns named like one, families of flags, and columns with a few values."""
    flags: dict[str, int] = {}
    for column in (column for column in columns if column.bounds == (0, 1) and len(column.distinct) == 2):
        prefix = column.name[: len(family(column.leaf)) + 1]
        flags[prefix] = flags.get(prefix, 0) + 1
    few = [c for c in columns if c.kind != "float" and 1 < len(c.distinct) <= FEW_CLASSES and not c.shape[1:]]
    named = plainly_named([column.leaf for column in columns])
    patterns = [f"{prefix}*" for prefix, count in flags.items() if count > 1]
    few.sort(key=lambda column: (not has(column.name, LABEL), bool(column.shape)))
    return list(dict.fromkeys([*named, *patterns, *(column.name for column in few)]))


def label_of(columns: Sequence[Profile], collections: Sequence[Collection]) -> Label | None:
    """One column, or several that are one-hot, as a label; `None` if they cannot be one."""
    if any(c.problem or c.kind not in ("bool", "int", "float", "text") or c.shape[1:] for c in columns):
        return None
    first, *others = columns
    nodes = next((collection for collection in collections if first in collection.columns), None)
    if not len(first.valid) or any((c not in nodes.columns) if nodes else c.shape for c in others):
        return None
    if others:
        return _one_hot(columns, nodes)
    if nodes and first.shape[0] and (len(nodes.columns) == 1 or any(each.varies for each in collections)):
        return _one_hot(columns, None) or (None if first.kind == "text" else Label(columns, "numbers"))
    distinct = first.distinct
    few = len(distinct) <= min(FEW_CLASSES, len(first.valid) // 4)
    if len(distinct) <= MOST_CLASSES and (first.kind != "float" or (few and not (distinct % 1).any())):
        return Label(columns, "classes", nodes, tuple(distinct.tolist()), not first.good.all())
    return None if first.kind == "text" else Label(columns, "numbers", nodes, gaps=not first.good.all())


def _one_hot(columns: Sequence[Profile], nodes: Collection | None) -> Label | None:
    """The columns as a label, if they hold only 0 and 1, no row has two set, and most rows have one."""
    if any(column.bounds not in ((0, 0), (0, 1), (1, 1)) or len(column.distinct) > 2 for column in columns):
        return None
    table = _table(columns, len(columns) if columns[1:] else columns[0].shape[0] or 0)
    if table.shape[1] < 2 or (counts := table.sum(axis=1)).max() > 1 or counts.mean() <= 0.5:
        return None
    return Label(columns, "one-hot", nodes, tuple(range(table.shape[1])), not counts.all())


def _table(columns: Sequence[Profile], width: int) -> Array:
    """One-hot columns, or one list of that width, as `[n, width]`. What is null or of another width is 0."""
    values, sizes = [np.where(column.good, column.values, 0) for column in columns], columns[0].sizes
    if len({len(each) for each in values}) > 1:
        raise DataError(f'the one-hot lists beside "{columns[0].name}" differ in length. Choose a --label.')
    if sizes is None or columns[1:]:
        return np.stack(values, axis=1)
    table = np.zeros((len(sizes), width))
    table[sizes == width] = values[0][np.repeat(sizes == width, sizes)].reshape(-1, width)
    return table


def surveyed(label: Label, sample: Sample) -> Label:
    """Adds what whole row groups of the label show: the largest, and others up to `SURVEY_BYTES`."""
    dataset, leaves = sample.dataset, [column.leaf for column in label.columns]
    paths = [leaf.path for leaf in leaves]
    affordable = SURVEY_BYTES // dataset.sizes(paths).mean()
    numbers = {*choose_row_groups(dataset, int(min(affordable, MOST_ROW_GROUPS))), int(dataset.rows.argmax())}
    classes, gaps, ordered, rows = set(label.classes), label.gaps, [], dataset.chunk_rows(paths)
    for number in sorted(numbers):
        here, changes = set[Any](), 0
        for columns in read_row_group(dataset, number, leaves, rows[number]):
            values, good = columns[0].values, columns[0].good
            if label.form == "one-hot":
                values, null = one_hot([Values(_table(columns, len(label.classes)))])
                good = np.logical_not(null)  # type: ignore[arg-type]
            gaps |= not good.all()
            if label.form != "numbers" and len(here) <= MOST_CLASSES:
                here.update(np.unique(values := values[good]).tolist())
                changes += int((values[1:] != values[:-1]).sum())
        classes |= here
        if len(here) > 1 and changes <= max(dataset.rows[number] // LONG_RUN, len(here) - 1):
            ordered.append(number)
    if len(classes) > MOST_CLASSES and label.columns[0].kind != "text":
        return replace(label, form="numbers", classes=(), gaps=gaps)
    complete = len(numbers) == len(dataset)
    return replace(
        label, classes=tuple(sorted(classes)), gaps=gaps, complete=complete, sorted_groups=tuple(ordered)
    )
