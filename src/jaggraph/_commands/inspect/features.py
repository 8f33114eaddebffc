"""Chooses the inputs of a starter config: features that do not give the label away, and coordinates."""

import math
from collections.abc import Sequence
from dataclasses import dataclass, field

import numpy as np

from jaggraph._commands.inspect import names
from jaggraph._commands.inspect.collection import Collection
from jaggraph._commands.inspect.labels import FEW_CLASSES, Label
from jaggraph._commands.inspect.names import has, is_id, last_word, literal, reference
from jaggraph._commands.inspect.profile import Profile

MOST_FEATURES = 64
MOST_CATEGORIES = 8
_COORDINATES = (
    ("deta", "dphi"),
    ("etarel", "phirel"),
    ("eta", "phi"),
    ("rapidity", "phi"),
    ("x", "y", "z"),
    ("x", "y"),
    ("px", "py", "pz"),
    ("lat", "lon"),
    ("latitude", "longitude"),
    *((name,) for name in ("pos", "position", "positions", "xyz", "coords", "coordinates", "points")),
    *((name,) for name in ("t", "time", "mjd", "jd", "tai")),
)


@dataclass
class Features:
    """The columns to use, and by reason those that are left out."""

    columns: list[Profile] = field(default_factory=list)
    left_out: dict[str, list[str]] = field(default_factory=dict)

    @property
    def expressions(self) -> list[str]:
        return [text for column in self.columns for text in _expressions(column)]


def choose_features(columns: Sequence[Profile], label: Label | None, nodes: Collection | None) -> Features:
    """The columns, all of `nodes` or all of events, that a model may see."""
    features, constant = Features(), []
    for column in columns:
        if label and column in label.columns:
            continue
        reason = _unfit(column) or _suspect(column, nodes)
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


def main_collection(collections: Sequence[Collection], label: Label | None) -> Collection | None:
    """The label's collection, or else the one with the most usable values, varying sizes first."""
    if label and label.nodes:
        return label.nodes
    ranked = []
    for collection in collections:
        columns = choose_features(collection.columns, label, collection).columns
        if columns:
            ranked.append(((collection.varies, sum(len(column.valid) for column in columns)), collection))
    return max(ranked, key=lambda pair: pair[0])[1] if ranked else None


def coordinates(columns: Sequence[Profile]) -> tuple[list[str], list[str | None] | None] | None:
    """Expressions for `pos` and their periods, if some columns are named like coordinates."""
    by_stem: dict[tuple[str, ...], dict[str, Profile]] = {}
    for column in sorted(columns, key=lambda column: len(column.name)):
        if column.kind in ("int", "float") and column.shape[1:] in ((), (2,), (3,)):
            *stem, last = names.words(column.name) or [""]
            by_stem.setdefault(tuple(stem), {}).setdefault(last, column)
    for wanted in _COORDINATES:
        for found in by_stem.values():
            if found.keys() >= set(wanted):
                chosen = [found[name] for name in wanted]
                periods = ["2*pi" if _is_angle(column) else None for column in chosen]
                return [reference(column.name) for column in chosen], periods if any(periods) else None
    return None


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


def _suspect(column: Profile, nodes: Collection | None) -> str | None:
    """Why the column might tell a model the answer, or which event it is looking at."""
    if has(column.name, names.LABEL | names.LABEL_LIKE | names.TRUTH):
        return "labels or truth"
    if column.sizes is None and has(column.name, names.BOOKKEEPING):
        return "weights or splits"
    if column.leaf.index < 0:
        return "folder names"
    if column.kind == "float":
        whole = (column.valid == np.round(column.valid)).all()
        return "ids or indices" if is_id(column.name) and whole else None
    if column.kind != "int" or column.bounds is None:
        return None
    low, high = column.bounds
    if is_id(column.name) or has(column.name, frozenset(["idx", "index"])) or max(-low, high) > 2**24:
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


def _is_angle(column: Profile) -> bool:
    """Whether the column is an azimuth in radians that goes all the way round."""
    low, high = column.bounds or (0, 0)
    last = last_word(column.name)
    spans = high - low > 6 or last == "phi"
    return last in ("phi", "dphi", "phirel") and spans and low > -math.pi - 0.01 and high < math.tau + 0.01


def _expressions(column: Profile) -> list[str]:
    name = reference(column.name)
    if column.kind == "text":
        return [f"{name} == {literal(value)}" for value in column.distinct.tolist()]
    if column.kind != "float":
        return [name]
    if _is_angle(column):
        return [f"sin({name})", f"cos({name})"]
    # Like a logarithm for a long tail, and safe for the zeros and negatives that the sample may have missed.
    middle, tail = np.percentile(np.abs(column.valid), [50, 99.9])
    return [f"arcsinh({name})" if tail > max(10, 7 * middle) else name]
