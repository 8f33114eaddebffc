"""Writes a data config to start from. What `inspect` is not sure of stands in it as commented lines."""

import math
import textwrap
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from typing import Any

import numpy as np
import yaml  # type: ignore[import-untyped, unused-ignore]

from jaggraph import DataError
from jaggraph._apps.arguments import counted
from jaggraph._apps.inspect.choices import (
    ATOM_POSITIONS,
    MOST_FEATURES,
    ModelInputs,
    choose_inputs,
    find_coordinates,
    usable_columns,
)
from jaggraph._apps.inspect.collection import CollectionProfile
from jaggraph._apps.inspect.findings import Findings
from jaggraph._apps.inspect.hazards import Hazard, percent
from jaggraph._apps.inspect.labels import LabelForm, LabelProfile, label_candidates
from jaggraph._apps.inspect.names import last_word, printable, reference
from jaggraph._apps.inspect.profile import ColumnProfile
from jaggraph._apps.inspect.reading import OpenSource
from jaggraph._apps.inspect.splits import find_splits, source_setting

MOST_EVENTS_PER_BATCH = 128
MOST_NODES_PER_BATCH = 16_384
FEWEST_BATCHES_PER_EPOCH = 4
VALIDATION_SHARE = 0.1

ATOM_RADIUS = 5.0  # the usual cutoff of interatomic potentials, in angstroms
# A node gets more neighbors if the median event has more than `LARGE_EVENT` nodes.
LARGE_EVENT = 32
NEIGHBORS = 8
NEIGHBORS_IN_LARGE_EVENTS = 16

COMMENT_WIDTH = 108
MOST_NAMES_SHOWN = 6
MOST_MASKS_OFFERED = 4
MOST_EDGE_LISTS_OFFERED = 2

# The config lists the settings that it leaves at their defaults too, so that Hydra can override them.
_EDGE_DEFAULTS: dict[str, Any] = {
    "k": None,
    "radius": None,
    "loop": False,
    "undirected": False,
    "period": None,
    "attr": [],
    "on_device": False,
}
_LOADER_DEFAULTS = {
    "drop_last": False,
    "node_budget": None,
    "fixed_shapes": None,
    "shuffle_buffer": None,
    "mix": None,
    "epoch_size": None,
    "num_workers": None,
    "storage_options": None,
    "cache": None,
    "seed": None,
    "separate_groups": False,
    "if_changed": "raise",
}


class _ConfigWriter:
    """Collects the lines of a YAML file. PyYAML quotes the values, but it cannot write comments."""

    def __init__(self) -> None:
        self.lines: list[str] = []
        self._indent = ""

    def line(self, text: str) -> None:
        self.lines.append(self._indent + text)

    @contextmanager
    def section(self, key: str) -> Iterator[None]:
        """Writes `key:`, and indents what the `with` block writes."""
        self.line(f"{key}:")
        outer_indent = self._indent
        self._indent += "  "
        yield
        self._indent = outer_indent

    def setting(self, key: str, value: Any) -> None:
        for text in _dump({key: value}):
            self.line(text)

    def offer(self, key: str, value: Any) -> None:
        """Writes a setting as one commented line, which the user may put in place of the one above it."""
        # PyYAML would end a bare value with a line of dots, so the value is dumped inside a list.
        in_brackets = _dump([value], on_one_line=True)[0]
        self.line(f"# {key}: {in_brackets[1:-1]}")

    def list_item(self, value: str, commented: bool = False) -> None:
        for text in _dump([value]):
            self.line(f"# {text}" if commented else text)

    def comment(self, text: str) -> None:
        # YAML refuses some characters even in a comment, so a comment is kept to ASCII.
        text = printable(text).encode("ascii", "backslashreplace").decode()
        self.lines += textwrap.wrap(
            text, COMMENT_WIDTH, initial_indent=f"{self._indent}# ", subsequent_indent=f"{self._indent}#   "
        )


def _dump(value: Any, on_one_line: bool = False) -> list[str]:
    text: str = yaml.safe_dump(value, sort_keys=False, width=math.inf, default_flow_style=on_one_line)
    return text.splitlines()


def starter_config(findings: Findings, hazards: Sequence[Hazard], node_limit: int | None) -> str:
    """Returns the YAML that `--config` prints. `node_limit` is the value of `--limit`."""
    _refuse_unfit_files(findings, hazards)
    inputs = choose_inputs(findings, node_limit)
    source = findings.source
    splits = find_splits([file.name for file in source.files])
    training_files = set(splits["train"])
    training_events = sum(file.events for file in source.files if file.name in training_files)

    config = _ConfigWriter()
    config.line("# A starting point from `jaggraph inspect`. Train with: jaggraph-train data=THIS_FILE.yaml")
    config.setting("_target_", "jaggraph.EventDataModule")
    _write_splits(config, source, splits, training_events)
    config.setting("explode", None)
    config.setting("define", {})
    config.setting("cut", _event_cut(findings.label))
    if inputs.nodes:
        _write_nodes_and_edges(config, findings, inputs, inputs.nodes)
    _write_event(config, findings, features=[] if inputs.nodes else inputs.features)
    config.setting("pad", None)
    _write_missing(config, inputs.features)
    config.setting("standardize", None)
    config.setting("reweight", None)
    config.setting("batch_size", _batch_size(inputs, training_events))
    for key, value in _LOADER_DEFAULTS.items():
        config.setting(key, value)
    return "\n".join(config.lines)


def _refuse_unfit_files(findings: Findings, hazards: Sequence[Hazard]) -> None:
    if findings.sample.events == 0:
        raise DataError(f"--config: there are no events in {findings.source.files[0].name}.")
    for hazard in hazards:
        if hazard.kind == "hit_table" and findings.label is None:
            raise DataError(f"--config needs --label if each row is an event. {hazard.message}")


# ---- Splits and batches


def _write_splits(
    config: _ConfigWriter, source: OpenSource, splits: dict[str, list[str]], training_events: int
) -> None:
    settings = {
        split: source_setting(source, files, are_all_files=len(splits) == 1)
        for split, files in splits.items()
    }
    config.setting("train", settings["train"])
    if "val" in settings:
        config.setting("val", settings["val"])
    else:
        config.comment("The share of train that is held out.")
        config.setting("val", _validation_share(training_events))
    config.setting("test", settings.get("test"))
    config.setting("predict", None)


def _validation_share(training_events: int) -> float | None:
    """Returns the usual share, or as many tenths as it takes to hold out one event."""
    if training_events <= 1:
        return None
    tenths_for_one_event = math.ceil(10 / training_events)
    return max(VALIDATION_SHARE, tenths_for_one_event / 10)


def _batch_size(inputs: ModelInputs, training_events: int) -> int:
    """Returns the largest power of two that keeps a batch small enough, and leaves an epoch a few batches."""
    mean_nodes = 1.0
    if inputs.nodes:
        kept_nodes = np.minimum(inputs.nodes.sizes, inputs.node_limit or np.inf)
        mean_nodes = max(float(kept_nodes.mean()), 1.0)
    most_events = min(
        MOST_EVENTS_PER_BATCH,
        MOST_NODES_PER_BATCH / mean_nodes,
        training_events / FEWEST_BATCHES_PER_EPOCH,
    )
    exponent = int(math.log2(max(most_events, 1)))
    return int(2**exponent)


# ---- Nodes


def _write_nodes_and_edges(
    config: _ConfigWriter, findings: Findings, inputs: ModelInputs, nodes: CollectionProfile
) -> None:
    other_names = [collection.name for collection in findings.collections if collection is not nodes]
    if other_names:
        config.comment(
            f"The nodes are {nodes.name}. Choose others with --columns: {_first_few(other_names)}."
        )

    coordinates = find_coordinates(inputs.usable)
    with config.section("nodes"):
        _write_features(config, "x", inputs.features, inputs.usable)
        _write_positions(config, inputs, coordinates)
        _write_node_label(config, findings.label)
        _offer_padding_masks(config, nodes, findings.collections)
        _write_node_limit(config, nodes, inputs.node_limit)
        config.setting("standardize", True)

    if inputs.are_atoms:
        _write_edges_of_atoms(config, findings.columns)
    else:
        _write_nearest_neighbors(config, nodes, coordinates)
        _offer_stored_edges(config, findings.columns)


def _write_features(
    config: _ConfigWriter, key: str, features: Sequence[ColumnProfile], usable: Sequence[ColumnProfile]
) -> None:
    """Writes the list of `features`, and the other usable columns as commented items of it."""
    others = [column for column in usable if column not in features]
    if others:
        config.comment(
            "The commented columns may be ids, truth or weights. Uncomment those that are features."
        )
    config.line(f"{key}:")
    for column in features:
        config.list_item(reference(column.name))
    for column in others[:MOST_FEATURES]:
        config.list_item(reference(column.name), commented=True)
    if len(others) > MOST_FEATURES:
        config.comment(f"and {len(others) - MOST_FEATURES} more")


def _write_positions(
    config: _ConfigWriter, inputs: ModelInputs, coordinates: Sequence[ColumnProfile]
) -> None:
    if inputs.are_atoms:
        config.setting("pos", ATOM_POSITIONS)
    elif coordinates:
        config.setting("pos", [reference(column.name) for column in coordinates])
    else:
        config.comment(
            "No columns are named like coordinates. Name some to find neighbours in, and set edges."
        )
        config.setting("pos", None)
        config.offer("pos", [reference(inputs.features[0].name)])


def _write_node_label(config: _ConfigWriter, label: LabelProfile | None) -> None:
    """Writes the nodes' `extra` and `cut`, which are set only if each node has a label."""
    extra: dict[str, Any] = {}
    cut = None
    if label and label.nodes:
        description = _describe_label(label)
        extra["y"] = label.expression
        if label.has_gaps and label.form is LabelForm.NUMBERS:
            cut = label.is_present_expression
        elif label.has_gaps:
            # To cut the nodes that have no class would change the model's input by what only the label knows.
            extra["y"] = f"fill({label.expression}, -1)"
            description += " -1 marks a node with none."
        config.comment(description)
    config.setting("extra", extra)
    config.setting("cut", cut)


def _offer_padding_masks(
    config: _ConfigWriter, nodes: CollectionProfile, collections: Sequence[CollectionProfile]
) -> None:
    """Offers cuts by the flags that could mark the real nodes, if all events have equally many nodes."""
    if nodes.size_varies:
        return
    flags = []
    # Lists of one length are split into collections by their names, so the mask may be in another.
    for collection in collections:
        if np.array_equal(collection.sizes, nodes.sizes):
            flags += [column for column in collection.columns if column.is_flag and not column.is_nested_list]
    if flags:
        config.comment("The lists have one length. If they are padded, cut by the flag of the real nodes.")
    for flag in flags[:MOST_MASKS_OFFERED]:
        config.offer("cut", f"{reference(flag.name)} == 1")


def _write_node_limit(config: _ConfigWriter, nodes: CollectionProfile, limit: int | None) -> None:
    if limit is not None:
        loss = nodes.truncation_loss(limit)
        if loss.events > 0:
            config.comment(
                f"limit truncates {percent(loss.events)} of the events "
                f"and drops {percent(loss.nodes)} of the nodes."
            )
    config.setting("sort_by", None)
    config.setting("limit", limit)
    config.setting("keep", "first")


# ---- Edges


def _write_edges_of_atoms(config: _ConfigWriter, columns: Sequence[ColumnProfile]) -> None:
    # Open structures have a cell of zeros.
    has_cell = any(column.name == "cell" and column.valid_values.any() for column in columns)
    edges = {"radius": ATOM_RADIUS, "attr": ["distance"], "cell": "cell" if has_cell else None}
    config.comment("The radius is in the units of the positions.")
    config.setting("edges", _EDGE_DEFAULTS | edges)


def _write_nearest_neighbors(
    config: _ConfigWriter, nodes: CollectionProfile, coordinates: Sequence[ColumnProfile]
) -> None:
    if not coordinates:
        config.setting("edges", None)
        return
    edges = dict(_EDGE_DEFAULTS)
    edges["k"] = NEIGHBORS_IN_LARGE_EVENTS if nodes.size_percentile(50) > LARGE_EVENT else NEIGHBORS
    periods = ["2*pi" if last_word(column.name) == "phi" else None for column in coordinates]
    if any(periods):
        edges["period"] = periods
    config.setting("edges", edges)


def _offer_stored_edges(config: _ConfigWriter, columns: Sequence[ColumnProfile]) -> None:
    """Offers the columns that have the shape of a list of edges: integers as `[2, E]` or `[E, 2]`."""
    edge_lists = [column for column in columns if column.kind == "int" and len(column.shape) == 2]
    edge_lists = [column for column in edge_lists if 2 in column.shape]
    for column in edge_lists[:MOST_EDGE_LISTS_OFFERED]:
        name = reference(column.name)
        ends_come_first = column.shape[0] == 2
        index = [f"{name}[0]", f"{name}[1]"] if ends_come_first else [f"{name}[:, 0]", f"{name}[:, 1]"]
        config.comment("If these integers are pairs of node numbers, they are stored edges.")
        config.offer("edges", {"index": index})


# ---- Events


def _event_cut(label: LabelProfile | None) -> str | None:
    """Returns the cut that drops the events that have no label, if there are any."""
    if label and label.has_gaps and not label.nodes:
        return label.is_present_expression
    return None


def _write_event(config: _ConfigWriter, findings: Findings, features: Sequence[ColumnProfile]) -> None:
    label = findings.label
    with config.section("event"):
        if label is None:
            config.comment(_explain_missing_label(findings))
        elif not label.nodes:
            config.comment(_describe_label(label))
            config.setting("y", label.expression)
        _write_features(config, "features", features, usable_columns(findings.event_columns, label))


def _write_missing(config: _ConfigWriter, features: Sequence[ColumnProfile]) -> None:
    names = [column.name for column in features if column.has_missing_values]
    if names:
        config.comment(f"This stands in for the nulls, NaN and infinities in {_first_few(names)}.")
        config.setting("missing", 0.0)
    else:
        config.setting("missing", "raise")


# ---- Comments


def _describe_label(label: LabelProfile) -> str:
    unit = "node" if label.nodes else "event"
    task = "a number to regress" if label.form is LabelForm.NUMBERS else counted(len(label.classes), "class")
    return f"y is the label, per {unit}: {task}."


def _explain_missing_label(findings: Findings) -> str:
    sentences = [
        "There is no y, as no single column is plainly named as the label.",
        "To have one, give --label a column, or a pattern for one-hot columns.",
    ]
    if candidates := label_candidates(findings.sample.columns):
        sentences.append(f"It might be: {_first_few(candidates)}.")
    sentences.append("If each file holds one class, write train as named groups, with group() as y.")
    return " ".join(sentences)


def _first_few(names: Sequence[str]) -> str:
    text = ", ".join(names[:MOST_NAMES_SHOWN])
    if len(names) > MOST_NAMES_SHOWN:
        text += f" and {len(names) - MOST_NAMES_SHOWN} more"
    return text
