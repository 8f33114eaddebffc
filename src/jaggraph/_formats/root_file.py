"""Opens ROOT files with uproot, and turns what it gives into Arrow types."""

import os
import threading
from collections import Counter
from functools import lru_cache
from typing import Any, NamedTuple

import awkward as ak
import pyarrow as pa
import uproot

from jaggraph._errors import DataError, did_you_mean
from jaggraph._files.location import File

UNKNOWN = "uproot cannot read its type ({})"
_TREES = ("TTree", "TNtuple", "TNtupleD", "ROOT::RNTuple")
_BUILT = "uproot.dynamic"
_KNOWN: dict[str, Any] = {}


class Opened(NamedTuple):
    """A TTree or RNTuple that threads share. uproot parses much lazily, so they do that under `lock`."""

    tree: Any
    name: str
    names: list[str]
    columns: dict[str, Any]  # the branches, or the top-level fields; `None` where several have the name
    lock: threading.Lock


@lru_cache(maxsize=40)
def open_tree(file: File) -> Opened:
    """The tree that `file` names; otherwise its only one, or the one called `Events`."""
    # By default uproot keeps the classes that it builds from one file, and decodes later files with them.
    classes = {name: each for name, each in uproot.classes.copy().items() if each.__module__ != _BUILT}
    root = uproot.ReadOnlyFile(
        file.name, object_cache=None, array_cache=None, custom_classes=classes, handler=_Bytes, file=file
    )
    if file.size < root.fEND:
        raise DataError(
            f"{file.name} is cut short: it has {file.size:,} bytes of {root.fEND:,}. Copy or write it again."
        )
    directory = root.root_directory
    names = [name for name, kind in directory.classnames(cycle=False).items() if kind in _TREES]
    if not names:
        raise DataError(f"{file.name} has no TTree or RNTuple. Leave it out.")
    if file.tree is not None and file.tree.partition(";")[0] not in names:
        raise DataError(f'no tree "{file.tree}" in {file.name}. {did_you_mean(file.tree, names)}')
    if file.tree is None and len(names) > 1 and "Events" not in names:
        raise DataError(
            f'{file.name} has several trees: {", ".join(names)}. Name one, as in "{file.name}:{names[0]}".'
        )
    name = file.tree or ("Events" if len(names) > 1 else names[0])
    tree = directory[name]
    columns = _branches(tree) if is_ttree(tree) else _fields(tree)
    return Opened(tree, name, names, columns, threading.Lock())


def is_ttree(tree: Any) -> bool:
    return isinstance(tree, uproot.TTree)


def _fields(ntuple: Any) -> dict[str, Any]:
    """The top-level fields by name."""
    # uproot finds a field's children by scanning all fields, which for NanoAOD adds up to ten seconds.
    # Filling its cache saves that; if uproot renames the cache, only the speed is lost.
    children: dict[int, list[Any]] = {}
    for field, record in reversed(list(zip(ntuple.all_fields, ntuple.field_records, strict=True))):
        field._fields = children.pop(field.field_id, [])
        if record.parent_field_id != field.field_id:
            children.setdefault(record.parent_field_id, [])[:0] = (
                field.fields if field.is_anonymous else [field]
            )
    return {field.name: field for field in ntuple.fields}


def _branches(tree: Any) -> dict[str, Any]:
    """The branches by column name: their own, or their path if several have the same."""
    # The parent of a split object holds nothing that its sub-branches do not.
    found = [(path, branch) for path, branch in tree.iteritems() if not _is_parent(branch)]
    uses = Counter(branch.name for _, branch in found)
    branches: dict[str, Any] = {}
    for path, branch in found:
        name = branch.name if uses[branch.name] == 1 else path.replace("/", ".")
        branches[name] = None if name in branches else branch
    return branches


def _is_parent(branch: Any) -> bool:
    try:
        return isinstance(branch.interpretation, uproot.AsGrouped)
    except OSError:
        raise
    except Exception:  # The reader lists such a branch as unreadable.
        return False


if hasattr(os, "register_at_fork"):
    # Another thread may hold a tree's lock at the moment of a fork.
    os.register_at_fork(after_in_child=open_tree.cache_clear)


def to_arrow(array: Any) -> Any:
    return ak.to_arrow(array, extensionarray=False)


def arrow_field(name: str, form: Any) -> Any:
    """The Arrow field for an awkward form, or `None` if it has a union or a record without fields."""
    kind = _arrow_type(form.type)
    return None if kind is None else pa.field(name, kind, nullable=form.is_option or pa.types.is_null(kind))


def _arrow_type(kind: Any) -> Any:
    # Thousands of branches share a few types, and each conversion takes a millisecond.
    key = str(kind)
    if key not in _KNOWN:
        arrow = to_arrow(ak.forms.from_type(kind).length_zero_array()).type
        _KNOWN[key] = arrow if _is_plain(arrow) else None
    return _KNOWN[key]


def _is_plain(kind: Any) -> bool:
    if pa.types.is_union(kind) or (pa.types.is_struct(kind) and not kind.num_fields):
        return False
    return all(_is_plain(kind.field(i).type) for i in range(kind.num_fields))


class _Bytes(uproot.source.chunk.Source):  # type: ignore[misc]
    """Gives uproot the bytes of a `File`. It holds no handle and starts no thread."""

    def __init__(self, name: str, file: File, **options: Any) -> None:
        super().__init__()
        self._file, self._file_path, self._num_bytes = file, name, file.size

    def chunk(self, start: int, stop: int) -> Any:
        data = self._file.ranges().between(int(start), int(stop))
        return uproot.source.chunk.Chunk(self, start, stop, uproot.source.futures.TrivialFuture(data))

    def chunks(self, ranges: list[tuple[int, int]], notifications: Any) -> list[Any]:
        chunks = [self.chunk(start, stop) for start, stop in ranges]
        for chunk in chunks:
            notifications.put(chunk)
        return chunks

    def close(self) -> None:
        pass

    @property
    def closed(self) -> bool:
        return False
