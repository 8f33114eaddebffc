"""Puts together what a starter config gives a model: its nodes, their edges and the event's features."""

from dataclasses import dataclass, field, replace

import numpy as np

from jaggraph._cli.inspect.collection import Collection
from jaggraph._cli.inspect.features import Features, choose_features, main_collection
from jaggraph._cli.inspect.findings import Findings
from jaggraph._cli.inspect.labels import Label
from jaggraph._cli.inspect.layouts import EdgeList, find_edges, without_padding
from jaggraph._cli.inspect.names import TRUTH, has


@dataclass
class Inputs:
    """The features of the nodes, of the stored `edges` and of the event. `mask` cuts padded nodes."""

    nodes: Collection | None = None
    mask: str | None = None
    edges: EdgeList | None = None
    node: Features = field(default_factory=Features)
    edge: Features = field(default_factory=Features)
    event: Features = field(default_factory=Features)
    label_is_per_edge: bool = False

    @property
    def usable(self) -> bool:
        return bool(self.node.columns if self.nodes else self.event.columns)


def choose_inputs(findings: Findings, label: Label | None, by_name: bool) -> Inputs:
    """Without `by_name`, no column is left out for its name."""
    inputs = _graph(findings, label, by_name) or Inputs(main_collection(findings.collections, label, by_name))
    nodes = inputs.nodes
    if nodes:
        real, inputs.mask = without_padding(nodes, findings.columns)
        own, inputs.nodes = label, real
        if label and inputs.mask and label.columns[0] in nodes.columns:
            # The label is compared with each feature node by node, so it loses its padding too.
            masked = {column.name: column for column in real.columns}
            own = replace(label, columns=[masked.get(column.name, column) for column in label.columns])
        columns = [c for c in real.columns if not (inputs.edges and c in inputs.edges.columns)]
        inputs.node = choose_features(columns, own, real, by_name)
    event = inputs.event = choose_features(findings.event_columns, label, inputs.nodes, by_name)
    # Beside such a label, event columns are too often the same truth in another form.
    wary = nodes and label and (label.nodes or label.guessed or has(label.columns[0].name, TRUTH))
    if wary and (doubtful := [column.name for column in event.columns if column.name not in column.asked]):
        event.left_out = {"may be truth": doubtful, **event.left_out}
        event.columns = [column for column in event.columns if column.name in column.asked]
    return inputs


def _graph(findings: Findings, label: Label | None, by_name: bool) -> Inputs | None:
    """The stored edges and their nodes, unless the label belongs to other nodes or these have no feature."""
    found = find_edges(findings.collections)
    if found is None:
        return None
    edges, nodes = found
    beside = [c for c in findings.collections if c is not nodes and np.array_equal(c.sizes, edges.sizes)]
    per_item = label.columns[0] if label and label.nodes else None
    per_edge = any(per_item in collection.columns for collection in beside)
    if (per_item and per_item not in nodes.columns and not per_edge) or not main_collection(
        [nodes], None, by_name
    ):
        return None
    columns = [column for each in beside for column in each.columns if column not in edges.columns]
    return Inputs(
        nodes, edges=edges, edge=choose_features(columns, label, None, by_name), label_is_per_edge=per_edge
    )
