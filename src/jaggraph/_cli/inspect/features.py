"""Chooses the inputs of a starter config: the columns that do not give the label away."""

from collections.abc import Sequence
from dataclasses import dataclass, field

import numpy as np

from jaggraph._cli.inspect import names
from jaggraph._cli.inspect.collection import Collection
from jaggraph._cli.inspect.expressions import feature_expressions
from jaggraph._cli.inspect.labels import FEW_CLASSES, Label
from jaggraph._cli.inspect.names import has, is_id, last_word
from jaggraph._cli.inspect.profile import Profile

MOST_FEATURES = 64
MOST_CATEGORIES = 8


@dataclass
class Features:
    """The columns to use, and by reason those that are left out."""

    columns: list[Profile] = field(default_factory=list)
    left_out: dict[str, list[str]] = field(default_factory=dict)

    @property
    def expressions(self) -> list[str]:
        return [text for column in self.columns for text in feature_expressions(column)]


def choose_features(
    columns: Sequence[Profile], label: Label | None, nodes: Collection | None, by_name: bool
) -> Features:
    """Those of the columns that a model may see. Without `by_name`, only their values are judged."""
    features, constant = Features(), []
    for column in columns:
        if label and any(column.name == own.name for own in label.columns):
            continue
        reason = _unfit(column)
        if reason is None and column.name not in column.asked:
            reason = (_suspect_name(column) if by_name else None) or _suspect_values(column, nodes)
        if reason := reason or ("gives the label away" if _gives_away(column, label) else None):
            features.left_out.setdefault(reason, []).append(column.name)
        elif len(column.distinct) == 1:
            constant.append(column)
        else:
            features.columns.append(column)
    if not features.columns and any(column.sizes is not None for column in constant):
        features.columns = constant
    elif constant:
        features.left_out["constant"] = [column.name for column in constant]
    if spare := sorted(features.columns, key=lambda column: column.kind != "float")[MOST_FEATURES:]:
        features.columns = [column for column in features.columns if column not in spare]
        features.left_out[f"beyond the first {MOST_FEATURES}"] = [column.name for column in spare]
    return features


def main_collection(
    collections: Sequence[Collection], label: Label | None, by_name: bool
) -> Collection | None:
    """The label's collection, or else the one with the most usable values, varying sizes first."""
    if label and label.nodes:
        return label.nodes
    ranked = []
    for collection in collections:
        columns = choose_features(collection.columns, label, collection, by_name).columns
        if columns:
            ranked.append(((collection.varies, sum(len(column.valid) for column in columns)), collection))
    return max(ranked, key=lambda pair: pair[0])[1] if ranked else None


def _unfit(column: Profile) -> str | None:
    if column.problem or column.kind in ("null", "map"):
        return "unreadable" if column.problem else "empty"
    if not len(column.valid):
        return "empty"
    if column.kind == "text" and (
        column.shape[1:] or not column.shape or len(column.distinct) > MOST_CATEGORIES
    ):
        return "text"
    return "times" if column.kind == "time" else None


def _suspect_name(column: Profile) -> str | None:
    """Why the name suggests that the column tells a model the answer, or which event it is looking at.

    What the user spelt out does not count: `--columns 'GenPart_*'` leaves only the `pt` of `GenPart_pt`.
    """
    name = column.name
    for part in filter(None, column.asked):
        name = name.replace(part, " ", 1)
    whole = column.kind != "float" or bool((column.valid == np.round(column.valid)).all())
    like_classes = whole and len(column.distinct) <= FEW_CLASSES
    if has(name, names.LABEL | names.TRUTH) or (like_classes and has(name, names.LABEL_LIKE)):
        return "labels or truth"
    if column.sizes is None and names.is_bookkeeping(name):
        return "weights or splits"
    if column.kind in ("int", "float") and whole and (is_id(name) or has(name, frozenset(["idx", "index"]))):
        return "ids or indices"
    return None


def _suspect_values(column: Profile, nodes: Collection | None) -> str | None:
    """Why the values suggest the same."""
    if column.leaf.index < 0:
        return "folder names"
    if column.kind != "int" or column.bounds is None:
        return None
    low, high = column.bounds
    if max(-low, high) > 2**24:
        return "ids or indices"
    if column.sizes is None:
        counts_rows = len(column.distinct) == len(column.values) > 2 and (np.diff(column.values) > 0).all()
        unique = len(column.distinct) == len(column.values) > 100
        points = nodes and nodes.varies and low == -1 and high > 1 and (column.values < nodes.sizes).all()
        if counts_rows or unique or points:
            return "ids or indices"
    return None


def _gives_away(column: Profile, label: Label | None) -> bool:
    """Whether the label follows from the column alone, as it does from a copy under another name."""
    if label is None or column.inner:
        return False
    if label.form == "numbers" and column.shape == label.columns[0].shape == ():
        quantity = last_word(column.name)
        if quantity.isalpha() and quantity == last_word(label.columns[0].name):
            return True
    answer, good = label.values()
    if label.nodes is None and column.sizes is not None and len(answer) == len(column.sizes):
        answer, good = np.repeat(answer, column.sizes), np.repeat(good, column.sizes)
    if len(answer) != len(column.values):
        return False
    good = good & column.good
    values, answer = column.values[good], answer[good]
    if len(values) < 20 or (answer == answer[0]).all() or (values == values[0]).all():
        return False
    if label.form == "numbers":
        return column.kind != "text" and abs(np.corrcoef([values, answer], dtype=float)[0, 1]) > 0.9999
    if len(column.distinct) > min(len(values) // 10, FEW_CLASSES * len(label.classes)):
        return False
    _, first, inverse = np.unique(values, return_index=True, return_inverse=True)
    if (answer[first][inverse] == answer).all():
        return True
    # One column of a one-hot code gives away one class.
    flag = values == values[0]
    return len(first) == 2 and any((side == (answer == answer[side][0])).all() for side in (flag, ~flag))
