"""Opens the tree in a ROOT file with uproot, and turns what uproot gives into Arrow.

Here a tree is either of ROOT's two kinds of table: a TTree, whose columns are called branches, or an RNTuple,
whose columns are called fields.
"""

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

UNKNOWN_TYPE = "uproot cannot read its type ({})"
_TREE_CLASSES = ("TTree", "TNtuple", "TNtupleD", "ROOT::RNTuple")
_DEFAULT_TREE = "Events"
_GENERATED_CLASSES_MODULE = "uproot.dynamic"


class SharedTree(NamedTuple):
    """An open tree that threads share.

    Attributes:
        tree: uproot's TTree or RNTuple.
        all_names: The names of all the trees in the file.
        columns: The branches, or the top-level fields, by name; `None` where several have the name.
        lock: uproot parses much lazily, so threads hold this while they make it do so.
    """

    tree: Any
    name: str
    all_names: list[str]
    columns: dict[str, Any]
    lock: threading.Lock


@lru_cache(maxsize=40)
def open_tree(file: File) -> SharedTree:
    """The tree that `file` names; otherwise its only one, or the one called `Events`."""
    directory = _open_directory(file)
    class_names = directory.classnames(cycle=False)
    all_names = [name for name, class_name in class_names.items() if class_name in _TREE_CLASSES]
    name = _choose_tree(file, all_names)
    tree = directory[name]
    columns = _branches_by_name(tree) if is_ttree(tree) else _fields_by_name(tree)
    return SharedTree(tree, name, all_names, columns, threading.Lock())


if hasattr(os, "register_at_fork"):
    # Another thread may hold a tree's lock at the moment of a fork.
    os.register_at_fork(after_in_child=open_tree.cache_clear)


def is_ttree(tree: Any) -> bool:
    return isinstance(tree, uproot.TTree)


def _open_directory(file: File) -> Any:
    """The file's top directory."""
    # By default uproot keeps the classes that it generates from one file, and decodes later files with them.
    built_in_classes = {
        name: model
        for name, model in uproot.classes.copy().items()
        if model.__module__ != _GENERATED_CLASSES_MODULE
    }
    root = uproot.ReadOnlyFile(
        file.name,
        object_cache=None,
        array_cache=None,
        custom_classes=built_in_classes,
        handler=_UprootSource,
        file=file,
    )
    if file.size < root.fEND:
        raise DataError(
            f"{file.name} is cut short: it has {file.size:,} bytes of {root.fEND:,}. Copy or write it again."
        )
    return root.root_directory


def _choose_tree(file: File, names: list[str]) -> str:
    if not names:
        raise DataError(f"{file.name} has no TTree or RNTuple. Leave it out.")
    if file.tree is not None:
        without_cycle, _, _ = file.tree.partition(";")  # `Events;2` is the second version of `Events`.
        if without_cycle not in names:
            raise DataError(f'no tree "{file.tree}" in {file.name}. {did_you_mean(file.tree, names)}')
        return file.tree
    if len(names) == 1:
        return names[0]
    if _DEFAULT_TREE in names:
        return _DEFAULT_TREE
    raise DataError(
        f'{file.name} has several trees: {", ".join(names)}. Name one, as in "{file.name}:{names[0]}".'
    )


class _UprootSource(uproot.source.chunk.Source):  # type: ignore[misc]
    """Gives uproot the bytes of a `File`. It holds no handle and starts no thread."""

    def __init__(self, name: str, file: File, **options: Any) -> None:
        super().__init__()
        self._file = file
        # uproot's base class reads these two.
        self._file_path = name
        self._num_bytes = file.size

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


# The columns of a tree


def _branches_by_name(ttree: Any) -> dict[str, Any]:
    """The branches by column name: their own name, or their path if several have the same."""
    # The parent of a split object holds nothing that its sub-branches do not.
    with_data = [(path, branch) for path, branch in ttree.iteritems() if not _is_parent(branch)]
    name_counts = Counter(branch.name for _, branch in with_data)
    branches: dict[str, Any] = {}
    for path, branch in with_data:
        name = branch.name if name_counts[branch.name] == 1 else path.replace("/", ".")
        is_ambiguous = name in branches
        branches[name] = None if is_ambiguous else branch
    return branches


def _is_parent(branch: Any) -> bool:
    try:
        return isinstance(branch.interpretation, uproot.AsGrouped)
    except OSError:
        raise
    except Exception:  # The reader lists such a branch as unreadable.
        return False


def _fields_by_name(ntuple: Any) -> dict[str, Any]:
    """The top-level fields."""
    _cache_subfields(ntuple)
    return {field.name: field for field in ntuple.fields}


def _cache_subfields(ntuple: Any) -> None:
    """Fills uproot's private cache of each field's children, in one pass.

    uproot finds a field's children by scanning all fields, which for NanoAOD adds up to ten seconds. If
    uproot renames the cache, only the speed is lost.
    """
    children_of: dict[int, list[Any]] = {}  # by the parent's id
    fields_and_records = list(zip(ntuple.all_fields, ntuple.field_records, strict=True))
    # Children are listed after their parent, so going backwards finds all of them before it.
    for field, record in reversed(fields_and_records):
        field._fields = children_of.pop(field.field_id, [])
        parent_id = record.parent_field_id
        is_top_level = parent_id == field.field_id
        if not is_top_level:
            # The children of an anonymous field count as its parent's.
            children = field.fields if field.is_anonymous else [field]
            children_of[parent_id] = [*children, *children_of.get(parent_id, [])]


# From awkward to Arrow

# Thousands of branches share a few types, and each conversion takes a millisecond.
_ARROW_TYPE_CACHE: dict[str, Any] = {}


def to_arrow(array: Any) -> Any:
    return ak.to_arrow(array, extensionarray=False)


def arrow_field(name: str, form: Any) -> Any:
    """The Arrow field for an awkward form, or `None` if it has a union or a record without fields."""
    arrow_type = _arrow_type(form.type)
    if arrow_type is None:
        return None
    return pa.field(name, arrow_type, nullable=form.is_option or pa.types.is_null(arrow_type))


def _arrow_type(awkward_type: Any) -> Any:
    key = str(awkward_type)
    if key not in _ARROW_TYPE_CACHE:
        empty_array = ak.forms.from_type(awkward_type).length_zero_array()
        arrow_type = to_arrow(empty_array).type
        _ARROW_TYPE_CACHE[key] = arrow_type if _fits_in_column(arrow_type) else None
    return _ARROW_TYPE_CACHE[key]


def _fits_in_column(arrow_type: Any) -> bool:
    is_empty_struct = pa.types.is_struct(arrow_type) and arrow_type.num_fields == 0
    if pa.types.is_union(arrow_type) or is_empty_struct:
        return False
    return all(_fits_in_column(arrow_type.field(index).type) for index in range(arrow_type.num_fields))
