"""What decides how CSV and XYZ files are read, besides the files themselves."""

from collections.abc import Mapping
from dataclasses import dataclass, field, replace
from typing import Any, Self


@dataclass(frozen=True)
class TextOptions:
    """These formats store no types, so whatever else is known of a column counts.

    Attributes:
        csv: `Source.csv`. If it is set, even to `{}`, a file of no other format is CSV.
        keys: The columns by which rows are grouped or joined.
        key_types: For a joined table, the types that the events' files store for its keys.
        texts: The columns that were text when a checkpoint's model was trained.
    """

    csv: Mapping[str, Any] | None = None
    keys: frozenset[str] = frozenset()
    key_types: Mapping[str, str] = field(default_factory=dict)
    texts: frozenset[str] = frozenset()

    def within_source(self, csv: Mapping[str, Any] | None, keys: list[str]) -> Self:
        """The options for the files of a `Source` that has those."""
        merged = self.csv if csv is None else {**(self.csv or {}), **csv}
        return replace(self, csv=merged, keys=self.keys.union(keys))

    def within_join(self, name: str, keys: list[str], key_types: Mapping[str, str]) -> Self:
        """The options for the table that is joined under that name."""
        texts = (text.removeprefix(f"{name}.") for text in self.texts if text.startswith(f"{name}."))
        return replace(self, keys=frozenset(keys), key_types=key_types, texts=frozenset(texts))
