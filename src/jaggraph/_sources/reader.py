"""What the rest of the package needs from a file, whatever its format."""

from collections.abc import Collection, Iterable, Iterator, Mapping, Sequence
from threading import Event
from typing import Any, Protocol

from jaggraph._offsets import Array
from jaggraph._recipe.fingerprint import digest
from jaggraph._sources.schema import Leaf, Schema


class Reader(Protocol):
    """One file, or one array in memory: a schema, row groups, and a row group as Arrow batches.

    A reader keeps no file open between reads, so several threads and forked processes can share it.

    Attributes:
        name: Names the file in messages. It holds no credentials.
        partitions: The values of the `key=value` folders that the file lies in.
        rows: The number of rows in each row group.
        values: For each wanted leaf, by its index, about how many values each row group holds.
        digest: Identifies the contents wherever the file is copied to; `None` for an array.
        identity: Changes when the file is moved or rewritten; `None` for an array.
    """

    name: str
    schema: Schema
    partitions: Mapping[str, str | None]
    rows: Array
    values: dict[int, Array]
    digest: str | None
    identity: str | None

    def read(
        self, group: int, leaves: Collection[Leaf], rows: int, stop: Event | None = None, hold: bool = True
    ) -> Iterator[Any]:
        """Those leaves of row group `group`, as Arrow batches of `rows` rows; the last may be shorter.

        The columns are plain lists and structs, without extension types. An array gives slices of itself.
        Setting `stop` ends any wait for
        a remote file. Without `hold`, no file stays open between batches.
        """


def decoded_bytes(reader: Reader, leaves: Iterable[Leaf]) -> Array:
    """About how many bytes those leaves take in each row group, once they are decoded."""
    each = (reader.values.get(leaf.index, reader.rows) * leaf.width for leaf in leaves)
    total: Array = sum(each, 8 * reader.rows)
    return total


def describe_files(readers: Sequence[Reader], groups: Sequence[int]) -> str:
    """Tells some files from others, wherever they lie. Checkpoints store it, so it must never change.

    `groups` has the number of each file's named group.
    """
    rows = [each.rows[each.rows > 0].tolist() for each in readers]
    sizes = [size for own in rows for size in own]
    numbers = [group for group, own in zip(groups, rows, strict=True) for _ in own]
    checksum = digest([[each.digest for each in readers], sizes, numbers])[:8]
    return f"{sum(sizes)} rows in {len(readers)} file(s), checksum {checksum}"
