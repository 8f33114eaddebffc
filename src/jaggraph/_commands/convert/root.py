"""Reads a ROOT TTree or RNTuple a piece at a time."""

import re
from collections import Counter
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import awkward as ak
import pyarrow as pa
import pyarrow.parquet as pq
import uproot

from jaggraph._commands.convert.sources import CHUNK_BYTES, Source, blaming
from jaggraph._errors import DataError, did_you_mean
from jaggraph._read.files import File

_TREES = ("TTree", "TNtuple", "TNtupleD", "ROOT::RNTuple")
_NUMBERS = re.compile(r"(std::vector<|ROOT::VecOps::RVec<)*(bool|float|double|std::u?int\d+_t)>*")
_UNSUPPORTED = (
    NotImplementedError,
    uproot.DeserializationError,
    uproot.interpretation.identify.UnknownInterpretation,
    uproot.interpretation.objects.CannotBeAwkward,
)


class RootSource(Source):
    """Each branch that holds data, or each top-level field of an RNTuple, is a column."""

    def __init__(self, file: File, partitions: dict[str, pa.Scalar], tree: str | None) -> None:
        with blaming(file), _opened(file) as directory:
            trees = [name for name, kind in directory.classnames(cycle=False).items() if kind in _TREES]
            self._tree = _pick(trees, tree, file)
            reader = _reader(directory[self._tree])
            super().__init__(file, partitions, list(reader.parts), reader.tree.num_entries)
        if tree is None and len(trees) > 1:
            others = ", ".join(name for name in trees if name != self._tree)
            self.notes.append(f'reading the tree "{self._tree}", not {others}. --tree chooses another.')

    def choose(self, patterns: Sequence[str] | None, keys: Sequence[str]) -> None:
        super().choose(patterns, keys)
        with blaming(self.file), _opened(self.file) as directory:
            stored = [name for name in self.columns if name not in self.partitions]
            unreadable = _reader(directory[self._tree]).unreadable(stored)
        self.columns = [name for name in self.columns if name not in unreadable]
        named = {*keys, *(name for text in patterns or [] for name in text.split(","))}
        for name, reason in unreadable.items():
            if name in named or not self.columns:
                raise DataError(
                    f'cannot convert the branch "{name}" of {self.file.name}: {reason}. '
                    "Choose other columns, or write it from ROOT as plain numbers."
                )
            self.notes.append(f'left out the branch "{name}": {reason}.')
        if not self.columns:
            raise DataError(
                f'the tree "{self._tree}" of {self.file.name} has no branches. Leave the file out.'
            )

    def _read(self, columns: list[str]) -> Iterator[pa.Table]:
        with _opened(self.file) as directory:
            reader = _reader(directory[self._tree])
            edges = reader.edges(columns) if self.rows else [0]
            for start, stop in zip(edges, [*edges[1:], self.rows], strict=True):
                yield _to_arrow({name: reader.parts[name] for name in columns}, start, stop)


class _Branches:
    def __init__(self, tree: Any) -> None:
        self.tree = tree
        # The parent of a split object holds nothing that its sub-branches do not.
        found = [(p, b) for p, b in tree.iteritems() if not isinstance(b.interpretation, uproot.AsGrouped)]
        uses = Counter(branch.name for _, branch in found)
        self.parts = {b.name if uses[b.name] == 1 else path.replace("/", "."): b for path, b in found}
        if len(self.parts) < len(found):
            raise OSError(f'it has several branches named "{uses.most_common(1)[0][0]}"')

    def unreadable(self, names: list[str]) -> dict[str, str]:
        """The reason for each branch that cannot become a column."""
        reasons: dict[str, str | None] = {}
        for name in names:
            branch = self.parts[name]
            how = branch.interpretation
            if branch.num_entries != self.tree.num_entries:
                reasons[name] = f"it has {branch.num_entries:,} entries of {self.tree.num_entries:,}"
            elif not isinstance(how.content if isinstance(how, uproot.AsJagged) else how, uproot.AsDtype):
                # Whether objects can be decoded shows only in their bytes.
                reasons[name] = _probe(name, branch, min(self.tree.num_entries, 1))
        return {name: reason for name, reason in reasons.items() if reason}

    def edges(self, names: list[str]) -> list[int]:
        size = sum(self.parts[name].uncompressed_bytes for name in names)
        # Each read decodes whole baskets, so reads that are smaller than a basket only repeat work.
        baskets = max((self.parts[name].num_baskets for name in names), default=1)
        pieces = max(min(-(-size // CHUNK_BYTES), baskets), 1)
        return list(range(0, self.tree.num_entries, -(-self.tree.num_entries // pieces)))


class _Fields:
    def __init__(self, tree: Any) -> None:
        self.tree = tree
        self.parts = {field.name: field for field in tree.fields}

    def unreadable(self, names: list[str]) -> dict[str, str]:
        # A probe takes milliseconds a field, and numbers and their vectors never fail it.
        doubtful = (name for name in names if not _NUMBERS.fullmatch(self.parts[name].typename))
        return {name: reason for name in doubtful if (reason := _probe(name, self.parts[name], 0))}

    def edges(self, names: list[str]) -> list[int]:
        # uproot decodes whole clusters, whatever the range.
        return sorted({0, *(cluster.num_first_entry for cluster in self.tree.cluster_summaries)})


def _reader(tree: Any) -> _Branches | _Fields:
    return _Branches(tree) if isinstance(tree, uproot.TTree) else _Fields(tree)


def _probe(name: str, part: Any, rows: int) -> str | None:
    """Why the first `rows` entries of a branch or field cannot be converted, if they cannot."""
    try:
        pq.write_table(_to_arrow({name: part}, 0, rows), pa.MockOutputStream())
    except Exception as error:
        # uproot wraps some of these in a ValueError. Any other error means damage, which must stop the run.
        if not isinstance(error, _UNSUPPORTED) and not isinstance(error.__context__, _UNSUPPORTED):
            raise
        who = "Parquet cannot hold" if isinstance(error, pa.ArrowException) else "uproot cannot read"
        return f"{who} its type ({part.typename})"
    return None


def _to_arrow(parts: dict[str, Any], start: int, stop: int) -> pa.Table:
    # One at a time: uproot's `arrays` drops what it cannot read, and takes names for expressions.
    arrays = {}
    for name, part in parts.items():
        try:
            arrays[name] = part.array(entry_start=start, entry_stop=stop)
        except Exception as error:
            error.add_note(f'(in the branch "{name}", which --columns can pass over)')
            raise
    return ak.to_arrow_table(ak.zip(arrays, depth_limit=1), extensionarray=False).replace_schema_metadata()


@contextmanager
def _opened(file: File) -> Iterator[Any]:
    with file.open() as stream:
        # uproot would take a colon in a `str` for the start of a tree's name.
        where = Path(file.path) if file.local else stream
        with uproot.open(where, array_cache=None, object_cache=None) as directory:
            yield directory


def _pick(trees: list[str], asked: str | None, file: File) -> str:
    if asked is not None and asked not in trees:
        raise DataError(f'--tree: no tree "{asked}" in {file.name}. {did_you_mean(asked, trees)}')
    if not trees:
        raise DataError(f"{file.name} has no TTree or RNTuple. Leave it out.")
    if asked is None and len(trees) > 1 and "Events" not in trees:
        raise DataError(f"{file.name} has several trees: {', '.join(trees)}. Choose one with --tree.")
    return asked or ("Events" if len(trees) > 1 else trees[0])
