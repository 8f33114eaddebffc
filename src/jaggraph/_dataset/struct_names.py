"""The names that awkward's writers record for structs, such as `Momentum4D`, which give them behaviours."""

import json
from collections.abc import Iterator, Mapping
from typing import Any

import pyarrow as pa

from jaggraph._expressions.terms import Path


def struct_names(stored: Any) -> dict[Path, str]:
    """The names in the Arrow schema that a writer stored, by the path of the struct."""
    metadata = stored.metadata or {}
    parameters: list[tuple[Path, Any]] = [
        ((), level.get("RecordArray")) for level in json.loads(metadata.get(b"ak:parameters", "[]"))
    ]
    for name, node in json.loads(metadata.get(b"awkward_array_metadata", "{}")).items():
        parameters += _in_metadata((name,), node)
    for field in stored:
        parameters += _in_extension_type((field.name,), field)
    return {path: level["__record__"] for path, level in parameters if level and "__record__" in level}


def _in_metadata(path: Path, node: Mapping[str, Any]) -> Iterator[tuple[Path, Any]]:
    """The parameters of a column's levels, as `ak.to_parquet` stores them beside the schema."""
    yield path, node.get("node_parameters")
    is_struct = node.get("node_type") == "RecordArray"
    for child in node.get("subfield_metadata", ()):
        yield from _in_metadata((*path, child["field_name"]) if is_struct else path, child)


def _in_extension_type(path: Path, field: Any) -> Iterator[tuple[Path, Any]]:
    """The same, as `ak.to_feather` and earlier releases of awkward store them in the types."""
    kind = field.type
    metadata = field.metadata or {}
    if isinstance(kind, pa.BaseExtensionType):
        yield path, getattr(kind, "node_parameters", None)
        kind = kind.storage_type
    elif metadata.get(b"ARROW:extension:name") == b"awkward":  # which was not registered yet
        yield path, json.loads(metadata[b"ARROW:extension:metadata"]).get("node_parameters")
    for child in map(kind.field, range(kind.num_fields)):
        yield from _in_extension_type((*path, child.name) if pa.types.is_struct(kind) else path, child)
