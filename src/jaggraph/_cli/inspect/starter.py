"""Writes a data config to start from, as YAML with comments."""

import math
import textwrap
from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np
import yaml  # type: ignore[import-untyped, unused-ignore]

from jaggraph._cli.arguments import counted
from jaggraph._cli.inspect.collection import Collection
from jaggraph._cli.inspect.expressions import coordinates, first_number
from jaggraph._cli.inspect.features import Features
from jaggraph._cli.inspect.findings import Findings
from jaggraph._cli.inspect.hazards import Hazard, percent
from jaggraph._cli.inspect.inputs import Inputs, choose_inputs
from jaggraph._cli.inspect.labels import Label
from jaggraph._cli.inspect.names import printable
from jaggraph._cli.inspect.profile import Profile
from jaggraph._cli.inspect.splits import find_groups, find_splits, shortest_source
from jaggraph._errors import DataError

BATCH_NODES = 16_384
BATCH_EVENTS = 128
HIGHEST_SIZE = 1024
_DEFAULTS = {
    **dict.fromkeys(("node_budget", "shuffle_buffer", "mix", "epoch_size", "num_workers", "storage_options")),
    "cache": None,
    "separate_groups": False,
    "seed": None,
    "if_changed": "raise",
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
    notes = [
        hazard.message for hazard in hazards if hazard.kind not in ("missing", "truncation", "unreadable")
    ]
    splits = find_splits([reader.name for reader in findings.sample.dataset.readers])
    groups = find_groups(splits) if label is None or label.guessed else None
    sources: dict[str, Any] = {
        name: shortest_source(files, given) for name, files in splits.items() if not groups
    }
    for split, classes in (groups or {}).items():
        sources[split] = {name: shortest_source(files, given) for name, files in classes.items()}
    label = None if groups else label

    inputs = choose_inputs(findings, label, by_name=True)
    if not inputs.usable:
        inputs = choose_inputs(findings, label, by_name=False)
        notes.append("Every feature is named like truth, an id or a weight. Check that none gives y away.")
    nodes, static = inputs.nodes, inputs.event
    y, about, doubtful = _target(label, groups is not None, inputs)
    if not inputs.usable:
        raise DataError("--config: no column is left to use as a feature. Run without --config to see them.")
    notes += [about] if doubtful else []

    event = {"y": y, "features": static.expressions or None}
    entries: list[Entry] = [("_target_", "jaggraph.EventDataModule", ()), *_splits(sources, splits, findings)]
    entries += [
        ("explode", None, ()),
        ("define", {}, ()),
        ("cut", label.test if label and label.gaps and not label.nodes else None, ()),
    ]
    if nodes:
        if limit is None and nodes.percentile(100) > HIGHEST_SIZE:
            limit = HIGHEST_SIZE
        (settings, comments), (edges, edge_comments) = _nodes(inputs, nodes, limit), _edges(inputs, nodes)
        if label and inputs.label_is_per_edge:
            edges["extra"], edges["cut"] = {"edge_label": event.pop("y")}, label.test if label.gaps else None
            edge_comments.insert(0, about)
        elif label and label.nodes:
            settings["extra"] = {"y": event.pop("y")}
            if label.gaps and label.form == "numbers":
                settings["cut"] = " and ".join(filter(None, [inputs.mask, label.test]))
            elif label.gaps:
                # To cut these nodes would change the model's input by what only the label knows.
                settings["extra"], about = {"y": f"fill({y}, -1)"}, f"{about} -1 marks a node with none."
            comments.insert(0, about)
        entries += [("nodes", settings, comments), ("edges", edges, edge_comments)]
    entries.append(("event", event, [*([about] if "y" in event else []), *_left_out(static)]))
    entries += [
        ("pad", None, ()),
        _missing(inputs.node.columns + inputs.edge.columns + static.columns),
        ("reweight", None, ()),
    ]
    entries.append(("batch_size", _batch_size(findings, splits["train"], nodes, limit), ()))
    entries += [(key, value, ()) for key, value in _DEFAULTS.items()]
    return "\n".join(_lines(entries)), notes


def _target(label: Label | None, grouped: bool, inputs: Inputs) -> tuple[str | list[str], str, bool]:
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
        if inputs.label_is_per_edge:
            return label.expression, f"edge_label is the label: {task}.", False
        return label.expression, f"y is the label, per {'node' if label.nodes else 'event'}: {task}.", False
    if inputs.nodes is None:
        raise DataError("--config: found no label and no list to take nodes from. Name a label with --label.")
    size = (
        f"log1p(sum({inputs.mask}))" if inputs.mask else f"log1p(count({first_number(inputs.nodes.columns)}))"
    )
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


def _nodes(inputs: Inputs, nodes: Collection, limit: int | None) -> tuple[dict[str, Any], list[str]]:
    """The settings of the nodes, and comments on them."""
    columns, x = inputs.node.columns, inputs.node.expressions
    comments = [f"The lists are padded, and {inputs.mask} marks the real nodes."] if inputs.mask else []
    pos, _ = coordinates(columns) or (None, None)
    if not pos and not inputs.edges:
        comments.append(
            "No columns are named like coordinates, so neighbours are found in the first features."
        )
        pos = Features([column for column in columns if not column.inner]).expressions[:3] or [
            first_number(columns)
        ]
    if ragged := [column.name for column in columns if column.ragged]:
        comments.append(
            f"Each node has a list in {_some(ragged)}, which is summed. explode makes them the nodes."
        )
    events, dropped = nodes.loss(limit) if limit else (0, 0)
    if events:
        comments.append(
            f"limit truncates {percent(events)} of the events and drops {percent(dropped)} of the nodes."
        )
    settings: dict[str, Any] = {
        "x": x[0] if len(x) == 1 and columns[0].inner and not ragged and columns[0].kind == "float" else x,
        "pos": pos,
        "extra": {},
        "cut": inputs.mask,
        "sort_by": None,
        "limit": limit,
        "keep": "first",
        "standardize": True,
    }
    return settings, [*comments, *_left_out(inputs.node)]


def _edges(inputs: Inputs, nodes: Collection) -> tuple[dict[str, Any], list[str]]:
    """The settings of the edges, and comments on them."""
    _, period = coordinates(inputs.node.columns) or (None, None)
    k = 16 if nodes.percentile(50) > 32 else 8
    settings: dict[str, Any] = {
        "k": k,
        "radius": None,
        "loop": False,
        "undirected": False,
        "period": period,
        "attr": [],
    }
    settings["on_device"] = False
    if inputs.edges is None:
        return settings, []
    comment = (
        f"The edges are stored, as pairs of node numbers in {_some([c.name for c in inputs.edges.columns])}."
    )
    if inputs.edges.one_way:
        comment += " They go one way; undirected: true adds their reverses."
    # Alone, these two names would mean the distance and the difference in `pos`.
    attr = [f'col("{text}")' if text in ("distance", "delta") else text for text in inputs.edge.expressions]
    stored = {"k": None, "attr": attr, "index": inputs.edges.index}
    return settings | stored, [comment, *_left_out(inputs.edge)]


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
