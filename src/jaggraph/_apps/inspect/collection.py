"""Finds the collections: the list columns that have the same length as each other in every event."""

from dataclasses import dataclass

import numpy as np

from jaggraph._apps.inspect.names import family, shared_start
from jaggraph._apps.inspect.profile import Profile
from jaggraph._offsets import Array

# Unrelated lists agree by chance about once in 2**bits, where bits is the information in their lengths.
CONVINCING_BITS = 16


@dataclass(frozen=True)
class Collection:
    """`confirmed` is false where the lengths are too few or too alike to show that the columns belong."""

    name: str
    columns: list[Profile]
    sizes: Array
    confirmed: bool

    @property
    def varies(self) -> bool:
        return bool(self.sizes.min() < self.sizes.max())

    def percentile(self, percent: float) -> int:
        return int(np.percentile(self.sizes, percent, method="inverted_cdf"))

    def loss(self, limit: int) -> tuple[float, float]:
        """The shares of the events that `limit` cuts short, and of the nodes that it drops."""
        over = np.maximum(self.sizes - limit, 0)
        return float(np.mean(over > 0)), float(over.sum() / max(self.sizes.sum(), 1))


def find_collections(columns: list[Profile]) -> list[Collection]:
    """Collections in the order of their first columns. Names decide only where lengths cannot."""
    alike: dict[bytes, tuple[Array, list[Profile]]] = {}
    for column in columns:
        if column.sizes is not None:
            alike.setdefault(column.sizes.tobytes(), (column.sizes, []))[1].append(column)
    found = []
    for sizes, members in alike.values():
        convincing = _bits(sizes) >= CONVINCING_BITS
        for part in [members] if convincing else _by_family(members, bool(sizes.any())):
            found.append(Collection(_name(part), part, sizes, convincing or len(part) == 1))
    order = {column: number for number, column in enumerate(columns)}
    return sorted(found, key=lambda collection: order[collection.columns[0]])


def _bits(sizes: Array) -> float:
    counts = np.unique(sizes, return_counts=True)[1]
    return float(-(counts * np.log2(counts / len(sizes))).sum())


def _by_family(columns: list[Profile], any_nodes: bool) -> list[list[Profile]]:
    families: dict[str, list[Profile]] = {}
    for column in columns:
        families.setdefault(family(column.leaf), []).append(column)
    if not any_nodes:
        return list(families.values())
    # Names such as "pt" and "eta" have no family to set them apart.
    named = [members for members in families.values() if len(members) > 1]
    loose = [members[0] for members in families.values() if len(members) == 1]
    return [columns] if len(named) < 2 else [*named, *filter(None, [loose])]


def _name(columns: list[Profile]) -> str:
    prefix = shared_start([f"{column.name}." for column in columns])
    stem = prefix[: max(0, *map(prefix.rfind, "_./"))]
    families = list(dict.fromkeys(family(column.leaf) for column in columns))
    return stem or "+".join(families[:3]) + ("+..." if len(families) > 3 else "")
