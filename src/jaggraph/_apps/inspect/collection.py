"""Finds the collections: the list columns that have the same length as each other in every event."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from jaggraph._apps.inspect.names import common_prefix
from jaggraph._apps.inspect.profile import ColumnProfile

# Unrelated lists agree by chance about once in 2**bits, where bits is the information in their lengths.
CONVINCING_BITS = 16
MOST_FAMILIES_IN_NAME = 3


class TruncationLoss(NamedTuple):
    """The shares of the events that a node limit cuts short, and of the nodes that it drops."""

    events: float
    nodes: float


@dataclass(frozen=True, eq=False)
class CollectionProfile:
    """List columns that describe the same nodes, such as the hits of each event.

    Attributes:
        sizes: The number of nodes in each sampled event.
        confirmed: False where the sizes are too few or too alike to show that the columns belong together.
    """

    name: str
    columns: list[ColumnProfile]
    sizes: NDArray[Any]
    confirmed: bool

    @property
    def size_varies(self) -> bool:
        return bool(self.sizes.min() < self.sizes.max())

    def size_percentile(self, percent: float) -> int:
        """Returns the least size that `percent` of the events do not exceed."""
        return int(np.percentile(self.sizes, percent, method="inverted_cdf"))

    def truncation_loss(self, limit: int) -> TruncationLoss:
        """Returns what is lost if each event keeps at most `limit` nodes."""
        dropped = np.maximum(self.sizes - limit, 0)
        share_of_events = float(np.mean(dropped > 0))
        share_of_nodes = float(dropped.sum() / max(self.sizes.sum(), 1))
        return TruncationLoss(share_of_events, share_of_nodes)


def find_collections(columns: Sequence[ColumnProfile]) -> list[CollectionProfile]:
    """Returns the collections in the order of their first columns. Names decide only where lengths cannot."""
    columns_by_sizes: dict[bytes, list[ColumnProfile]] = {}
    for column in columns:
        if column.sizes is not None:
            columns_by_sizes.setdefault(column.sizes.tobytes(), []).append(column)

    collections = []
    for equally_long in columns_by_sizes.values():
        sizes = equally_long[0].sizes
        assert sizes is not None
        if _information_bits(sizes) >= CONVINCING_BITS:
            collections.append(CollectionProfile(_name(equally_long), equally_long, sizes, confirmed=True))
            continue
        for members in _split_by_family(equally_long, has_nodes=bool(sizes.any())):
            collections.append(CollectionProfile(_name(members), members, sizes, confirmed=len(members) == 1))

    position = {column: index for index, column in enumerate(columns)}
    return sorted(collections, key=lambda collection: position[collection.columns[0]])


def collection_of(
    column: ColumnProfile, collections: Sequence[CollectionProfile]
) -> CollectionProfile | None:
    """Returns the collection that `column` is in, or `None` for a column with one value per event."""
    for collection in collections:
        if column in collection.columns:
            return collection
    return None


def _information_bits(sizes: NDArray[Any]) -> float:
    """Returns the entropy of an event's size, times the number of events."""
    _, counts = np.unique(sizes, return_counts=True)
    probabilities = counts / len(sizes)
    return float(-(counts * np.log2(probabilities)).sum())


def _split_by_family(columns: list[ColumnProfile], has_nodes: bool) -> list[list[ColumnProfile]]:
    """Splits columns whose lengths may agree by chance, such as `Tau_pt`, `Tau_eta`, `SV_x` and `SV_y`."""
    families: dict[str, list[ColumnProfile]] = {}
    for column in columns:
        families.setdefault(column.family, []).append(column)
    if not has_nodes:
        return list(families.values())

    # Names such as "pt" and "eta" have no family to set them apart, so they stay together.
    groups = [members for members in families.values() if len(members) > 1]
    if len(groups) < 2:
        return [columns]
    without_family = [members[0] for members in families.values() if len(members) == 1]
    if without_family:
        groups.append(without_family)
    return groups


def _name(columns: Sequence[ColumnProfile]) -> str:
    """Names a collection by the words that its columns start with, or else by families, as in `pt+eta`."""
    # The dot lets a whole name count as a word, so that a single column gives its own name.
    prefix = common_prefix(f"{column.name}." for column in columns)
    last_separator = max(prefix.rfind(separator) for separator in "_./")
    if last_separator > 0:
        return prefix[:last_separator]

    families = list(dict.fromkeys(column.family for column in columns))
    if len(families) > MOST_FAMILIES_IN_NAME:
        families = [*families[:MOST_FAMILIES_IN_NAME], "..."]
    return "+".join(families)
