"""Chooses what the starter config trains on: the nodes, their features and their coordinates."""

from collections.abc import Sequence
from dataclasses import dataclass

from jaggraph import DataError
from jaggraph._apps.inspect.collection import CollectionProfile
from jaggraph._apps.inspect.findings import Findings
from jaggraph._apps.inspect.labels import LabelProfile
from jaggraph._apps.inspect.names import is_suspect, words
from jaggraph._apps.inspect.profile import ColumnProfile

MOST_FEATURES = 64
# Events with more nodes than this are truncated, unless `--limit` says otherwise.
MOST_NODES_WITHOUT_LIMIT = 1024

# These are the columns that XYZ files give their atoms.
ATOMIC_NUMBERS = "numbers"
ATOM_POSITIONS = "positions"

# The last words of the names of coordinates, in order of preference.
_COORDINATE_SYSTEMS = (("deta", "dphi"), ("eta", "phi"), ("x", "y", "z"), ("x", "y"))


@dataclass(frozen=True)
class ModelInputs:
    """What the starter config gives to a model.

    Attributes:
        nodes: The collection whose items are the nodes, or `None` for a flat table of events.
        are_atoms: Whether the nodes are atoms, as XYZ files have them.
        node_limit: The most nodes that an event keeps.
        features: The columns that the config uses: of the nodes if there are any, and else of the events.
        usable: All the columns that could be among `features`.
    """

    nodes: CollectionProfile | None
    are_atoms: bool
    node_limit: int | None
    features: list[ColumnProfile]
    usable: list[ColumnProfile]


def choose_inputs(findings: Findings, node_limit: int | None) -> ModelInputs:
    """Chooses the nodes and the features. `node_limit` is the value of `--limit`."""
    nodes = _choose_nodes(findings)
    are_atoms = nodes is not None and _holds_atoms(nodes)
    columns = nodes.columns if nodes else findings.event_columns
    usable = usable_columns(columns, findings.label)

    if are_atoms:
        usable = [column for column in usable if column.name != ATOM_POSITIONS]
        # The other columns of atoms are most often results, such as forces, which would give the label away.
        wanted = {ATOMIC_NUMBERS, *findings.column_patterns}
        features = [column for column in usable if column.name in wanted]
    else:
        features = _choose_features(usable, findings.column_patterns)
    if not features:
        raise DataError("--config: no column is left to use as a feature. Run without --config to see them.")

    has_huge_events = nodes is not None and nodes.sizes.max() > MOST_NODES_WITHOUT_LIMIT
    if node_limit is None and has_huge_events and not are_atoms:
        node_limit = MOST_NODES_WITHOUT_LIMIT
    return ModelInputs(nodes, are_atoms, node_limit, features, usable)


def usable_columns(columns: Sequence[ColumnProfile], label: LabelProfile | None) -> list[ColumnProfile]:
    """Returns the columns, other than the label's, that hold equally many numbers for each node or event."""
    usable = []
    for column in columns:
        has_numbers = column.kind in ("bool", "int", "float") and len(column.valid_values) > 0
        has_fixed_width = None not in column.shape[1:]
        is_label = label is not None and column in label.columns
        if has_numbers and has_fixed_width and not is_label:
            usable.append(column)
    return usable


def find_coordinates(columns: Sequence[ColumnProfile]) -> list[ColumnProfile]:
    """Returns columns whose names differ only in a last word such as `eta` and `phi`, or none."""
    # `part_eta` is `by_stem[("part",)]["eta"]`.
    by_stem: dict[tuple[str, ...], dict[str, ColumnProfile]] = {}
    for column in columns:
        name_words = words(column.name)
        if (
            name_words
            and column.kind == "float"
            and not column.is_nested_list
            and not is_suspect(column.name)
        ):
            by_last_word = by_stem.setdefault(tuple(name_words[:-1]), {})
            by_last_word.setdefault(name_words[-1], column)

    for axes in _COORDINATE_SYSTEMS:
        for by_last_word in by_stem.values():
            if all(axis in by_last_word for axis in axes):
                return [by_last_word[axis] for axis in axes]
    return []


def _choose_nodes(findings: Findings) -> CollectionProfile | None:
    """Returns the label's collection, or else the atoms, or else the one with the most usable values."""
    label = findings.label
    if label and label.nodes:
        return label.nodes
    for collection in findings.collections:
        if _holds_atoms(collection):
            return collection

    largest = None
    most_values = 0
    for collection in findings.collections:
        value_count = sum(len(column.values) for column in usable_columns(collection.columns, label))
        if value_count > most_values:
            largest = collection
            most_values = value_count
    return largest


def _holds_atoms(collection: CollectionProfile) -> bool:
    shape_per_node = {column.name: column.shape[1:] for column in collection.columns}
    return shape_per_node.get(ATOMIC_NUMBERS) == () and shape_per_node.get(ATOM_POSITIONS) == (3,)


def _choose_features(usable: Sequence[ColumnProfile], column_patterns: Sequence[str]) -> list[ColumnProfile]:
    """Returns the columns that `--columns` named in full, and the floats whose names raise no doubt.

    If there are none of those, integers and booleans with such names will do.
    """
    harmless = [column for column in usable if column.is_stored and not is_suspect(column.name)]
    features = []
    for column in usable:
        is_harmless_float = column.kind == "float" and column in harmless
        if is_harmless_float or column.name in column_patterns:
            features.append(column)
    if not features:
        features = harmless
    return features[:MOST_FEATURES]
