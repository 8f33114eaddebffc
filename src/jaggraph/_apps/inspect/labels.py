"""The label: the column that `--label` names, or the one column that is plainly called a label.

`as_label` decides from the sample what form the label has. `survey` then reads whole row groups of it, to
find rare classes and to see whether the events are sorted by class.
"""

from collections import Counter
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from enum import Enum, auto
from typing import Any

import numpy as np
from numpy.typing import NDArray

from jaggraph import DataError
from jaggraph._apps.inspect.collection import CollectionProfile, collection_of
from jaggraph._apps.inspect.names import LABEL_WORDS, has_word, last_word, literal, reference
from jaggraph._apps.inspect.profile import ColumnProfile, ListShape, count_changes
from jaggraph._apps.inspect.reading import OpenSource
from jaggraph.core import ClassCounts

MOST_CLASSES = 1000
# Only this few distinct values are a sign of classes where the type or the name is not.
FEW_CLASSES = 20
FEWEST_VALUES_PER_FLOAT_CLASS = 4
SURVEY_BYTES = 64 << 20
MOST_SURVEYED_ROW_GROUPS = 2048
# A row group counts as sorted if the class changes at most once in this many events.
LONG_RUN = 1000

_LABEL_KINDS = ("bool", "int", "float", "text")


class LabelForm(Enum):
    CLASSES = auto()  # one column, whose values are the classes
    ONE_HOT = auto()  # a column for each class, or one list with an item for each class
    NUMBERS = auto()  # one column or one list of fixed length, to regress


@dataclass(frozen=True)
class LabelProfile:
    """What a model is to learn, and the expressions that give it.

    Attributes:
        nodes: The collection whose nodes each have a label, or `None` if each event has one.
        classes: The classes that were found, sorted. One-hot classes are numbered from 0.
        has_gaps: Whether some label was null, NaN, or had no one-hot column set.
        saw_all_rows: Whether the classes come from all the rows.
        sorted_row_groups: The numbers of the row groups in which the classes come in long runs.
    """

    columns: Sequence[ColumnProfile]
    form: LabelForm
    nodes: CollectionProfile | None = None
    classes: tuple[Any, ...] = ()
    has_gaps: bool = False
    saw_all_rows: bool = False
    sorted_row_groups: tuple[int, ...] = ()

    @property
    def expression(self) -> str | list[str]:
        """The expression for `y`, or a list of them for several numbers. Classes are numbered from 0."""
        inputs = self._inputs()
        if self.form is LabelForm.ONE_HOT:
            return f"argmax([{', '.join(inputs)}])"
        if self._needs_renumbering():
            classes = ", ".join(literal(value) for value in self.classes)
            return f"code({inputs[0]}, [{classes}])"
        if len(inputs) != 1:
            return inputs
        if self.form is LabelForm.NUMBERS and self.columns[0].kind != "float":
            # Integers would be taken for classes.
            return f"{inputs[0]} * 1.0"
        return inputs[0]

    @property
    def is_present_expression(self) -> str:
        """An expression that is true where there is a label."""
        if self.form is LabelForm.ONE_HOT:
            return f"not isnull({self.expression})"
        if self.columns[0].kind == "float":
            return " and ".join(f"isfinite({value})" for value in self._inputs())
        return " and ".join(f"not isnull({value})" for value in self._inputs())

    def _inputs(self) -> list[str]:
        """Returns an expression for each column, or for each item of an event's list of fixed length."""
        first = self.columns[0]
        if self.nodes is None and first.is_list:
            return [f"{reference(first.name)}[{index}]" for index in range(_fixed_length(first))]
        return [reference(column.name) for column in self.columns]

    def _needs_renumbering(self) -> bool:
        """Whether the label has classes, and stores them as something other than 0 to n - 1."""
        kind = self.columns[0].kind
        if self.form is not LabelForm.CLASSES or kind == "bool":
            return False
        if kind != "int":
            return True

        class_count = len(self.classes)
        if not self.saw_all_rows:
            # Where rows went unread, a few absent classes are more likely rare than unused.
            class_count += class_count // 4
        return bool(self.classes[0] < 0 or self.classes[-1] >= class_count)


# ---- Which columns might be the label


def named_like_a_label(column_shapes: Mapping[str, ListShape]) -> list[str]:
    """Returns the columns called `label`, `jet_class` or the like, given each column's declared shape.

    `y` is one too, unless there is an `x` of the same shape. Then the two are coordinates.
    """
    x_shapes = [shape for name, shape in column_shapes.items() if name in ("x", "X")]
    names = []
    for name, shape in column_shapes.items():
        is_target_y = name in ("y", "Y") and shape not in x_shapes
        if is_target_y or last_word(name) in LABEL_WORDS:
            names.append(name)
    return names


def label_candidates(columns: Sequence[ColumnProfile]) -> list[str]:
    """Returns what `--label` might be, likeliest first.

    Those are the columns named like a label, then patterns such as `is_*` for families of flags, and then the
    columns that have only a few values.
    """
    named = named_like_a_label({column.name: column.declared_shape for column in columns})

    flags_by_prefix: Counter[str] = Counter()
    for column in columns:
        if column.is_flag:
            family_and_separator = column.name[: len(column.family) + 1]
            flags_by_prefix[family_and_separator] += 1
    patterns = [f"{prefix}*" for prefix, count in flags_by_prefix.items() if count > 1]

    categorical = [column for column in columns if _is_categorical(column)]
    # Names with a word such as "label" come first, and among equals, the columns with one value per event.
    categorical.sort(key=lambda column: (not has_word(column.name, LABEL_WORDS), column.is_list))

    candidates = named + patterns + [column.name for column in categorical]
    return list(dict.fromkeys(candidates))


def _is_categorical(column: ColumnProfile) -> bool:
    if column.kind == "float" or column.is_nested_list:
        return False
    return 1 < len(column.distinct_values) <= FEW_CLASSES


# ---- What form the label has


def as_label(
    columns: Sequence[ColumnProfile], collections: Sequence[CollectionProfile]
) -> LabelProfile | None:
    """Returns one column, or several that are one-hot, as a label. Returns `None` if they cannot be one."""
    for column in columns:
        if column.problem or column.kind not in _LABEL_KINDS or column.is_nested_list:
            return None
    first = columns[0]
    if len(first.valid_values) == 0:
        return None
    nodes = collection_of(first, collections)

    if len(columns) > 1:
        if nodes:
            line_up = all(column in nodes.columns for column in columns[1:])
        else:
            line_up = not any(column.is_list for column in columns[1:])
        return _as_one_hot(columns, nodes) if line_up else None

    if nodes and _is_vector_of_event(first, nodes, collections):
        return _as_vector(first)
    return _as_single_value(first, nodes)


def _is_vector_of_event(
    column: ColumnProfile, nodes: CollectionProfile, collections: Sequence[CollectionProfile]
) -> bool:
    """Whether a list holds one vector for its event, and not a value for each of some padded nodes."""
    if _fixed_length(column) == 0:
        return False
    stands_alone = len(nodes.columns) == 1
    nodes_are_elsewhere = any(collection.size_varies for collection in collections)
    return stands_alone or nodes_are_elsewhere


def _as_vector(column: ColumnProfile) -> LabelProfile | None:
    """Returns an event's list of fixed length as a one-hot label, or else as numbers to regress."""
    if one_hot := _as_one_hot([column], nodes=None):
        return one_hot
    if column.kind == "text":
        return None
    return LabelProfile([column], LabelForm.NUMBERS)


def _as_single_value(column: ColumnProfile, nodes: CollectionProfile | None) -> LabelProfile | None:
    """Returns one value per event or per node as classes, or else as a number to regress."""
    has_gaps = not column.is_valid.all()
    if _holds_classes(column):
        classes = tuple(column.distinct_values.tolist())
        return LabelProfile([column], LabelForm.CLASSES, nodes, classes, has_gaps)
    if column.kind == "text":
        return None
    return LabelProfile([column], LabelForm.NUMBERS, nodes, has_gaps=has_gaps)


def _holds_classes(column: ColumnProfile) -> bool:
    """Whether the values are classes. Floats are, only if they are a few whole numbers that often repeat."""
    distinct = column.distinct_values
    if column.kind != "float":
        return len(distinct) <= MOST_CLASSES
    most_classes = min(FEW_CLASSES, len(column.valid_values) // FEWEST_VALUES_PER_FLOAT_CLASS)
    return len(distinct) <= most_classes and bool((distinct % 1 == 0).all())


def _as_one_hot(columns: Sequence[ColumnProfile], nodes: CollectionProfile | None) -> LabelProfile | None:
    """Returns a label if the columns hold only 0 and 1, no row has two set, and most rows have one."""
    for column in columns:
        is_constant_flag = column.bounds in ((0, 0), (1, 1))
        if not (column.is_flag or is_constant_flag):
            return None
    class_count = len(columns) if len(columns) > 1 else _fixed_length(columns[0])
    if class_count < 2:
        return None

    ones_per_row = _one_hot_table(columns, class_count).sum(axis=1)
    if ones_per_row.max() > 1 or ones_per_row.mean() <= 0.5:
        return None
    classes = tuple(range(class_count))
    return LabelProfile(columns, LabelForm.ONE_HOT, nodes, classes, has_gaps=not ones_per_row.all())


def _one_hot_table(columns: Sequence[ColumnProfile], class_count: int) -> NDArray[Any]:
    """Returns one-hot columns, or one column of one-hot lists, as an array `[rows, class_count]`.

    A null becomes 0, and a list of any other length becomes a row of zeros.
    """
    values = [np.where(column.is_valid, column.values, 0) for column in columns]
    if any(len(other) != len(values[0]) for other in values):
        raise DataError(f'the one-hot lists beside "{columns[0].name}" differ in length. Choose a --label.')
    sizes = columns[0].sizes
    if sizes is None or len(columns) > 1:
        return np.stack(values, axis=1)

    has_right_length = sizes == class_count
    is_in_such_a_list = np.repeat(has_right_length, sizes)
    table = np.zeros((len(sizes), class_count))
    table[has_right_length] = values[0][is_in_such_a_list].reshape(-1, class_count)
    return table


def _fixed_length(column: ColumnProfile) -> int:
    """Returns the length that every event's list has, or 0 if the length varies."""
    return column.shape[0] or 0


# ---- What whole row groups show


@dataclass(frozen=True)
class _RowGroupLabels:
    """What one row group shows of the label. `is_sorted` says that its classes come in long runs."""

    classes: set[Any]
    has_gaps: bool
    is_sorted: bool


def survey(label: LabelProfile, source: OpenSource) -> LabelProfile:
    """Returns the label with what whole row groups show: the largest, and others up to `SURVEY_BYTES`."""
    row_groups = set(source.spread_row_groups(label.columns, SURVEY_BYTES, MOST_SURVEYED_ROW_GROUPS))
    row_groups.add(int(source.row_group_events.argmax()))

    classes = set(label.classes)
    has_gaps = label.has_gaps
    sorted_row_groups = []
    for row_group in sorted(row_groups):
        labels = _survey_row_group(label, source, row_group)
        classes |= labels.classes
        has_gaps |= labels.has_gaps
        if labels.is_sorted:
            sorted_row_groups.append(row_group)

    if len(classes) > MOST_CLASSES and label.columns[0].kind != "text":
        return replace(label, form=LabelForm.NUMBERS, classes=(), has_gaps=has_gaps)
    return replace(
        label,
        classes=tuple(sorted(classes)),
        has_gaps=has_gaps,
        saw_all_rows=len(row_groups) == len(source.row_group_events),
        sorted_row_groups=tuple(sorted_row_groups),
    )


def _survey_row_group(label: LabelProfile, source: OpenSource, row_group: int) -> _RowGroupLabels:
    counts = ClassCounts()
    has_gaps = False
    class_changes = 0
    for columns in source.read_row_group(row_group, label.columns):
        if label.form is LabelForm.ONE_HOT:
            values, is_valid = _decode_one_hot(_one_hot_table(columns, len(label.classes)))
        else:
            values, is_valid = columns[0].values, columns[0].is_valid
        if not is_valid.all():
            has_gaps = True
        if label.form is not LabelForm.NUMBERS and len(counts) <= MOST_CLASSES:
            valid_values = values[is_valid]
            counts.add(ClassCounts.of(valid_values))
            class_changes += count_changes(valid_values)

    # Even rows that are fully sorted change class once between each class and the next.
    most_changes = max(source.row_group_events[row_group] // LONG_RUN, len(counts) - 1)
    is_sorted = len(counts) > 1 and class_changes <= most_changes
    return _RowGroupLabels(set(counts.classes), has_gaps, is_sorted)


def _decode_one_hot(table: NDArray[Any]) -> tuple[NDArray[Any], NDArray[Any]]:
    """Returns the class of each row of `[rows, classes]`, and a mask of the rows that have one.

    As for the expression `argmax`, a row has no class if it is all zeros, or if two items tie for largest.
    """
    is_largest = table == table.max(axis=1, keepdims=True)
    has_class = (is_largest.sum(axis=1) == 1) & table.any(axis=1)
    return is_largest.argmax(axis=1), has_class
