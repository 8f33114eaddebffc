"""Writes a data config to start from. What it is not sure of stands in it as commented lines."""

import math
import textwrap
from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np
import yaml  # type: ignore[import-untyped, unused-ignore]

from jaggraph._apps.arguments import counted
from jaggraph._apps.inspect.collection import Collection
from jaggraph._apps.inspect.findings import Findings
from jaggraph._apps.inspect.hazards import Hazard, percent
from jaggraph._apps.inspect.labels import Label, candidates
from jaggraph._apps.inspect.names import is_suspect, printable, reference, words
from jaggraph._apps.inspect.profile import Profile
from jaggraph._apps.inspect.splits import find_splits, written_source
from jaggraph._errors import DataError
from jaggraph._settings.source import Source

BATCH_NODES = 16_384
BATCH_EVENTS = 128
HIGHEST_SIZE = 1024
MOST_FEATURES = 64
ATOM_RADIUS = 5.0  # the usual cutoff of interatomic potentials, in angstroms
_COORDINATES = (("deta", "dphi"), ("eta", "phi"), ("x", "y", "z"), ("x", "y"))
_EDGES: dict[str, Any] = {
    "k": 8,
    "radius": None,
    "loop": False,
    "undirected": False,
    "period": None,
    "attr": [],
    "on_device": False,
}
_UNSET = (
    "node_budget",
    "fixed_shapes",
    "shuffle_buffer",
    "mix",
    "epoch_size",
    "num_workers",
    "storage_options",
    "cache",
    "seed",
)

Lines = Iterator[str]


def starter_config(findings: Findings, hazards: Sequence[Hazard], limit: int | None) -> str:
    dataset, label = findings.sample.dataset, findings.label
    if not findings.sample.events:
        raise DataError(f"--config: there are no events in {dataset.readers[0].name}.")
    for hazard in hazards:
        if label is None and hazard.kind == "hit_table":
            raise DataError(f"--config needs --label if each row is an event. {hazard.message}")
    splits = find_splits([reader.name for reader in dataset.readers])
    training = set(splits["train"])
    events = sum(int(reader.rows.sum()) for reader in dataset.readers if reader.name in training)
    atoms = _atoms(findings)
    nodes = (label and label.nodes) or atoms or _largest(findings.collections, label)
    if nodes and nodes is not atoms and limit is None and nodes.percentile(100) > HIGHEST_SIZE:
        limit = HIGHEST_SIZE
    usable = [
        column for column in (nodes.columns if nodes else findings.event_columns) if _is_usable(column, label)
    ]
    if atoms and nodes is atoms:
        # The other columns of atoms are most often results, such as forces, which would give the label away.
        chosen = [column for column in usable if column.name in ("numbers", *findings.spelt_out)]
        chosen = [column for column in chosen if column.name != "positions"]
    else:
        chosen = _chosen(usable, findings.spelt_out)
    if not chosen:
        raise DataError("--config: no column is left to use as a feature. Run without --config to see them.")
    size = float(np.minimum(nodes.sizes, limit or np.inf).mean()) if nodes else 1
    gaps = [column.name for column in chosen if column.nulls or column.not_finite]
    lines = [
        "# A starting point from `jaggraph inspect`. Train with: jaggraph-train data=THIS_FILE.yaml",
        *_set("_target_", "jaggraph.EventDataModule"),
        *_splits(splits, findings.source, events),
        *_set("explode", None),
        *_set("define", {}),
        *_set("cut", label.test if label and label.gaps and not label.nodes else None),
        *(_nodes(findings, nodes, chosen, usable, limit) if nodes else ()),
        *_event(findings, [] if nodes else chosen),
        *_set("pad", None),
        *(_note(f"This stands in for the nulls, NaN and infinities in {_some(gaps)}.") if gaps else ()),
        *_set("missing", 0.0 if gaps else "raise"),
        *_set("standardize", None),
        *_set("reweight", None),
        *_set(
            "batch_size",
            1 << int(math.log2(max(min(BATCH_EVENTS, BATCH_NODES / max(size, 1), events / 4), 1))),
        ),
        *(line for key in _UNSET for line in _set(key, None)),
        *_set("separate_groups", False),
        *_set("if_changed", "raise"),
    ]
    return "\n".join(lines)


def _atoms(findings: Findings) -> Collection | None:
    """The collection with the columns that XYZ files give their atoms."""
    for collection in findings.collections:
        shapes = {column.name: column.shape[1:] for column in collection.columns}
        if shapes.get("numbers") == () and shapes.get("positions") == (3,):
            return collection
    return None


def _largest(collections: Sequence[Collection], label: Label | None) -> Collection | None:
    """The collection with the most values that could be features."""
    values = [sum(len(c.values) for c in each.columns if _is_usable(c, label)) for each in collections]
    return collections[int(np.argmax(values))] if any(values) else None


def _is_usable(column: Profile, label: Label | None) -> bool:
    """Whether a column holds numbers, equally many for each node or event."""
    is_number = column.kind in ("bool", "int", "float") and len(column.valid) > 0
    is_label = label is not None and column in label.columns
    return is_number and not is_label and None not in column.shape[1:]


def _chosen(columns: Sequence[Profile], spelt_out: Sequence[str]) -> list[Profile]:
    """Those that `--columns` spelt out, and the floats whose names raise no doubt; or else integers."""
    plain = [column for column in columns if not is_suspect(column.name) and column.leaf.index >= 0]
    sure = [
        column
        for column in columns
        if column.name in spelt_out or (column in plain and column.kind == "float")
    ]
    return (sure or plain)[:MOST_FEATURES]


def _splits(splits: dict[str, list[str]], source: Source, events: int) -> Lines:
    sources = {name: written_source(source, files, len(splits) == 1) for name, files in splits.items()}
    yield from _set("train", sources["train"])
    if "val" not in sources:
        yield from _note("The share of train that is held out.")
    yield from _set("val", sources.get("val", max(0.1, math.ceil(10 / events) / 10) if events > 1 else None))
    yield from (*_set("test", sources.get("test")), *_set("predict", None))


def _nodes(
    findings: Findings, nodes: Collection, chosen: list[Profile], usable: list[Profile], limit: int | None
) -> Lines:
    label = findings.label
    pos = _coordinates(usable)
    are_atoms = nodes is _atoms(findings)
    if others := [each.name for each in findings.collections if each is not nodes]:
        yield from _note(f"The nodes are {nodes.name}. Choose others with --columns: {_some(others)}.")
    yield "nodes:"
    if are_atoms:
        usable = [column for column in usable if column.name != "positions"]
    yield from _features("x", chosen, usable)
    if are_atoms:
        yield from _set("pos", "positions", 2)
    elif pos:
        yield from _set("pos", [reference(column.name) for column in pos], 2)
    else:
        yield from _note(
            "No columns are named like coordinates. Name some to find neighbours in, and set edges.", 2
        )
        yield from (*_set("pos", None, 2), *_offer("pos", [reference(chosen[0].name)], 2))
    extra, cut = {}, None
    if label and label.nodes:
        yield from _note(_about(label), 2)
        # To cut the nodes that have no class would change the model's input by what only the label knows.
        marked = label.gaps and label.form != "numbers"
        extra = {"y": f"fill({label.expression}, -1)" if marked else label.expression}
        cut = label.test if label.gaps and not marked else None
    yield from (*_set("extra", extra, 2), *_set("cut", cut, 2))
    alike = (
        c for each in findings.collections if np.array_equal(each.sizes, nodes.sizes) for c in each.columns
    )
    if flags := [
        c
        for c in alike
        if not nodes.varies and c.bounds == (0, 1) and len(c.distinct) == 2 and not c.shape[1:]
    ]:
        yield from _note(
            "The lists have one length. If they are padded, cut by the flag of the real nodes.", 2
        )
        yield from (line for flag in flags[:4] for line in _offer("cut", f"{reference(flag.name)} == 1", 2))
    events, dropped = nodes.loss(limit) if limit else (0, 0)
    if events:
        yield from _note(
            f"limit truncates {percent(events)} of the events and drops {percent(dropped)} of the nodes.", 2
        )
    for key, value in {"sort_by": None, "limit": limit, "keep": "first", "standardize": True}.items():
        yield from _set(key, value, 2)
    if are_atoms:
        yield from _edges_of_atoms(findings)
        return
    periods = ["2*pi" if words(column.name)[-1] == "phi" else None for column in pos]
    found = {"k": 16 if nodes.percentile(50) > 32 else 8, "period": periods if any(periods) else None}
    yield from _set("edges", _EDGES | found if pos else None)
    for index in list(_pairs(findings.columns))[:2]:
        yield from _note("If these integers are pairs of node numbers, they are stored edges.")
        yield from _offer("edges", {"index": index})


def _edges_of_atoms(findings: Findings) -> Lines:
    has_cell = any(column.name == "cell" and column.valid.any() for column in findings.columns)
    yield from _note("The radius is in the units of the positions.")
    found = {"k": None, "radius": ATOM_RADIUS, "cell": "cell" if has_cell else None, "attr": ["distance"]}
    yield from _set("edges", _EDGES | found)


def _event(findings: Findings, chosen: list[Profile]) -> Lines:
    label = findings.label
    yield "event:"
    if label is None:
        yield from _note(_about_no_label(findings), 2)
    elif not label.nodes:
        yield from (*_note(_about(label), 2), *_set("y", label.expression, 2))
    yield from _features("features", chosen, [c for c in findings.event_columns if _is_usable(c, label)])


def _features(key: str, chosen: Sequence[Profile], usable: Sequence[Profile]) -> Lines:
    """A list of the `chosen` columns, and the other usable ones as commented lines."""
    others = [reference(column.name) for column in usable if column not in chosen]
    if others:
        yield from _note(
            "The commented columns may be ids, truth or weights. Take in those that are features.", 2
        )
    yield f"  {key}:"
    for prefix, texts in (("  ", [reference(c.name) for c in chosen]), ("  # ", others[:MOST_FEATURES])):
        yield from (prefix + line for text in texts for line in _yaml([text]))
    if others[MOST_FEATURES:]:
        yield from _note(f"and {len(others) - MOST_FEATURES} more", 2)


def _coordinates(columns: Sequence[Profile]) -> list[Profile]:
    """Columns whose names differ only in a last word such as `eta` and `phi`."""
    by_stem: dict[tuple[str, ...], dict[str, Profile]] = {}
    for column in (c for c in columns if c.kind == "float" and not c.shape[1:] and not is_suspect(c.name)):
        *stem, last = words(column.name) or [""]
        by_stem.setdefault(tuple(stem), {}).setdefault(last, column)
    found = (
        [own[name] for name in names]
        for names in _COORDINATES
        for own in by_stem.values()
        if own.keys() >= {*names}
    )
    return next(found, [])


def _pairs(columns: Sequence[Profile]) -> Iterator[list[str]]:
    """The two ends of whatever has the shape of a list of edges: integers as `[2][E]` or `[E][2]`."""
    for column in (column for column in columns if column.kind == "int" and len(column.shape) == 2):
        if 2 in column.shape:
            form = "{}[{}]" if column.shape[0] == 2 else "{}[:, {}]"
            yield [form.format(reference(column.name), end) for end in (0, 1)]


def _about(label: Label) -> str:
    task = "a number to regress" if label.form == "numbers" else counted(len(label.classes), "class")
    marked = " -1 marks a node with none." * bool(label.nodes and label.gaps and label.form != "numbers")
    return f"y is the label, per {'node' if label.nodes else 'event'}: {task}.{marked}"


def _about_no_label(findings: Findings) -> str:
    found = candidates(findings.sample.columns)
    return (
        "There is no y, as no single column is plainly named as the label. To have one, give --label a "
        "column, or a pattern for one-hot columns. "
        + (f"It might be: {_some(found)}. " if found else "")
        + "If each file holds one class, write train as named groups, with group() as y."
    )


def _some(names: Sequence[str]) -> str:
    return ", ".join(names[:6]) + (f" and {len(names) - 6} more" if names[6:] else "")


def _yaml(value: Any, flow: bool | None = False) -> list[str]:
    return str(yaml.safe_dump(value, sort_keys=False, width=math.inf, default_flow_style=flow)).splitlines()


def _set(key: str, value: Any, indent: int = 0) -> Lines:
    return (" " * indent + line for line in _yaml({key: value}))


def _offer(key: str, value: Any, indent: int = 0) -> Lines:
    """A setting as one commented line, to stand in place of the one above it."""
    yield f"{' ' * indent}# {key}: {_yaml([value], flow=True)[0][1:-1]}"


def _note(text: str, indent: int = 0) -> Lines:
    # In ASCII, because YAML refuses some characters even in a comment.
    text, start = printable(text).encode("ascii", "backslashreplace").decode(), " " * indent + "# "
    yield from textwrap.wrap(text, 108, initial_indent=start, subsequent_indent=start + "  ")
