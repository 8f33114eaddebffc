"""Writes a data config to start from, as YAML with comments."""

import math
import textwrap
from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np
import yaml  # type: ignore[import-untyped, unused-ignore]

from jaggraph._commands.inspect.collection import Collection
from jaggraph._commands.inspect.features import Features, choose_features, coordinates, main_collection
from jaggraph._commands.inspect.findings import Findings
from jaggraph._commands.inspect.hazards import Hazard, percent
from jaggraph._commands.inspect.labels import Label
from jaggraph._commands.inspect.names import TRUTH, counted, has, printable, reference
from jaggraph._commands.inspect.profile import Profile
from jaggraph._commands.inspect.splits import find_groups, find_splits, shortest_source
from jaggraph._errors import DataError

BATCH_NODES = 16_384
BATCH_EVENTS = 128
HIGHEST_SIZE = 1024
_DEFAULTS = {
    **dict.fromkeys(("node_budget", "shuffle_buffer", "mix", "epoch_size", "num_workers", "storage_options")),
    "separate_groups": False,
    "seed": 0,
}

Entry = tuple[str, Any, Sequence[str]]  # a key, its value, and the comments above it


def starter_config(findings: Findings, hazards: Sequence[Hazard], limit: int | None) -> tuple[str, list[str]]:
    """The YAML, and what its user must be told."""
    if not findings.sample.events:
        raise DataError(f"--config: there are no events in {findings.sample.dataset.readers[0].name}.")
    label, given = findings.label, findings.given
    for hazard in hazards:
        if hazard.kind == "hit_table" and (label is None or label.guessed):
            raise DataError(f"--config needs --label if each row is an event. {hazard.message}")
    notes = [hazard.message for hazard in hazards if hazard.kind not in ("missing", "truncation")]
    splits = find_splits([reader.name for reader in findings.sample.dataset.readers])
    groups = find_groups(splits) if label is None or label.guessed else None
    sources: dict[str, Any] = {
        name: shortest_source(files, given) for name, files in splits.items() if not groups
    }
    for split, classes in (groups or {}).items():
        sources[split] = {name: shortest_source(files, given) for name, files in classes.items()}
    label = None if groups else label

    nodes = main_collection(findings.collections, label)
    node_features = choose_features(nodes.columns, label, nodes) if nodes else Features()
    static = choose_features(findings.event_columns, label, nodes)
    wary = label and (label.nodes or label.guessed or has(label.columns[0].name, TRUTH))
    if nodes and wary and static.columns:
        # Beside such a label, event columns are too often the same truth in another form.
        static = Features([], {"may be truth": [column.name for column in static.columns], **static.left_out})
    y, about, doubtful = _target(label, groups is not None, nodes)
    if not (node_features.columns if nodes else static.columns):
        raise DataError("--config: no column is left to use as a feature. Run without --config to see them.")
    notes += [about] if doubtful else []

    event = {"y": y, "features": static.expressions or None}
    entries: list[Entry] = [("_target_", "jaggraph.EventDataModule", ()), *_splits(sources, splits, findings)]
    entries += [
        ("define", {}, ()),
        ("cut", label.test if label and label.gaps and not label.nodes else None, ()),
    ]
    if nodes:
        if limit is None and nodes.percentile(100) > HIGHEST_SIZE:
            limit = HIGHEST_SIZE
        settings, edges, comments = _nodes(nodes, node_features, limit)
        if label and label.nodes:
            settings["extra"] = {"y": event.pop("y")}
            if label.gaps and label.form == "numbers":
                settings["cut"] = label.test
            elif label.gaps:
                # To cut these nodes would change the model's input by what only the label knows.
                settings["extra"], about = {"y": f"fill({y}, -1)"}, f"{about} -1 marks a node with none."
            comments.insert(0, about)
        entries += [("nodes", settings, [*comments, *_left_out(node_features)]), ("edges", edges, ())]
    entries.append(("event", event, [*([about] if "y" in event else []), *_left_out(static)]))
    entries += [("pad", None, ()), _missing(node_features.columns + static.columns), ("reweight", None, ())]
    entries.append(("batch_size", _batch_size(findings, splits["train"], nodes, limit), ()))
    entries += [(key, value, ()) for key, value in _DEFAULTS.items()]
    return "\n".join(_lines(entries)), notes


def _target(
    label: Label | None, grouped: bool, nodes: Collection | None
) -> tuple[str | list[str], str, bool]:
    """The expression for `y`, a sentence about it, and whether it is in doubt."""
    choose = "Choose another with --label COLUMN."
    if grouped:
        return (
            "group()",
            f"No column is named like a label, so y is the class in the file's name. {choose}",
            True,
        )
    if label:
        task = "a number to regress" if label.form == "numbers" else counted(len(label.classes), "class")
        if label.guessed:
            guess = f'y is a guess: "{label.columns[0].name}", as {task}. {choose}'
            return label.expression, guess, True
        return label.expression, f"y is the label, per {'node' if label.nodes else 'event'}: {task}.", False
    if nodes is None:
        raise DataError("--config: found no label and no list to take nodes from. Name a label with --label.")
    size = f"log1p(count({_first_number(nodes.columns)}))"
    return size, "No column looks like a label, so y is only the event's size. Name one with --label.", True


def _splits(sources: dict[str, Any], files: dict[str, list[str]], findings: Findings) -> Iterator[Entry]:
    events = _events(findings, files["train"])
    share = max(0.1, math.ceil(10 / events) / 10) if events > 1 else None
    yield "train", sources["train"], ()
    yield (
        "val",
        sources.get("val", share),
        () if "val" in sources else ["The share of train that is held out."],
    )
    yield "test", sources.get("test"), ()
    yield "predict", None, ()


def _events(findings: Findings, files: Sequence[str]) -> int:
    chosen = set(files)
    return max(
        1, sum(int(reader.rows.sum()) for reader in findings.sample.dataset.readers if reader.name in chosen)
    )


def _nodes(
    nodes: Collection, features: Features, limit: int | None
) -> tuple[dict[str, Any], dict[str, Any], list[str]]:
    """The settings of the nodes and of their edges, and comments on them."""
    comments, x, first = [], features.expressions, features.columns[0]
    pos, period = coordinates(features.columns) or ([], None)
    if not pos:
        comments.append(
            "No columns are named like coordinates, so neighbours are found in the first features."
        )
        plain = Features([column for column in features.columns if not column.inner]).expressions
        pos = plain[:3] or [_first_number(features.columns)]
    events, dropped = nodes.loss(limit) if limit else (0, 0)
    if events:
        comments.append(
            f"limit truncates {percent(events)} of the events and drops {percent(dropped)} of the nodes."
        )
    settings: dict[str, Any] = {
        "x": x[0] if len(x) == 1 and first.inner and first.kind == "float" else x,
        "pos": pos,
        "extra": {},
        "cut": None,
        "sort_by": None,
        "limit": limit,
        "keep": "first",
        "standardize": True,
    }
    k = 16 if nodes.percentile(50) > 32 else 8
    edges = {"k": k, "radius": None, "loop": False, "undirected": False, "period": period, "attr": []}
    return settings, edges | {"on_device": False}, comments


def _first_number(columns: Sequence[Profile]) -> str:
    """An expression with one number for each node."""
    column = next(column for column in columns if not column.problem and len(column.valid))
    name = reference(column.name) + (f"[:{', 0' * len(column.inner)}]" if column.inner else "")
    return name if column.kind in ("int", "float") else f"where(isnull({name}), 0, 1)"


def _missing(columns: Sequence[Profile]) -> Entry:
    found = [column.name for column in columns if column.nulls or column.not_finite]
    if not found:
        return "missing", "raise", ()
    return "missing", 0.0, [f"This stands in for the nulls, NaN and infinities in {_some(found)}."]


def _batch_size(findings: Findings, files: Sequence[str], nodes: Collection | None, limit: int | None) -> int:
    size = float(np.minimum(nodes.sizes, limit or np.inf).mean()) if nodes else 1
    most = min(BATCH_EVENTS, BATCH_NODES / max(size, 1), _events(findings, files) / 4)
    return 1 << int(math.log2(max(most, 1)))


def _left_out(features: Features) -> list[str]:
    return [f"Left out ({reason}): {_some(names)}." for reason, names in features.left_out.items()]


def _some(names: Sequence[str]) -> str:
    return ", ".join(names[:6]) + (f" and {len(names) - 6} more" if names[6:] else "")


def _lines(entries: Sequence[Entry]) -> Iterator[str]:
    yield "# A starting point from `jaggraph inspect`. Train with: jaggraph-train data=THIS_FILE.yaml"
    for key, value, comments in entries:
        for comment in comments:
            # In ASCII, because YAML refuses some characters even in a comment.
            text = printable(comment).encode("ascii", "backslashreplace").decode()
            yield from textwrap.wrap(text, 108, initial_indent="# ", subsequent_indent="#   ")
        yield yaml.safe_dump({key: value}, sort_keys=False, width=math.inf).rstrip()
