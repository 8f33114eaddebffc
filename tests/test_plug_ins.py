"""A file format and a function that the package has never heard of, each added as one row of a table.

docs/architecture.md describes both. `tests/neighbors/test_backends.py` adds a search in the same way.
"""

import json
from itertools import islice

import numpy as np
import pyarrow as pa
import pytest

from jaggraph import DataError, EventDataModule, Source
from jaggraph._dataset.reader import FileReader
from jaggraph._dataset.schema import Schema
from jaggraph._expressions.arithmetic import reals, strict
from jaggraph._expressions.functions import FUNCTIONS, elementwise
from jaggraph._files.formats import FORMATS, Format
from tests.reference import as_rank

MAGIC = b"TOY1\n"


class ToyReader(FileReader):
    """After the magic, each line is a row group: a JSON object with a list of values for each column."""

    def _row_groups(self):
        with self.file.open() as stream:
            lines = stream.read().removeprefix(MAGIC).splitlines()
        return [pa.record_batch(json.loads(line)) for line in lines]

    def _describe(self, wanted):
        row_groups = self._row_groups()
        self.schema = Schema(row_groups[0].schema)
        self.rows = np.array([len(batch) for batch in row_groups])

    def _read(self, group, leaves, rows):
        yield self._row_groups()[group].select([leaf.name for leaf in leaves])


@pytest.fixture(autouse=True)
def _plug_in(monkeypatch):
    monkeypatch.setitem(FORMATS, "Toy", Format("Toy", (".toy",), (MAGIC,), ToyReader))
    softplus = elementwise(strict(lambda a: np.logaddexp(0, a), reals), 1, "`log(1 + exp(a))`")
    monkeypatch.setitem(FUNCTIONS, "softplus", softplus)


def hits_of(event):
    return [event / 100 - hit for hit in range(1 + event % 4)]


@pytest.fixture
def folder(tmp_path):
    """Events 0 to 179, in a file for each class and row groups of 20."""
    for label, name in enumerate(["a", "b", "c"]):
        lines = []
        for first in range(60 * label, 60 * (label + 1), 20):
            ids = list(range(first, first + 20))
            lines.append(json.dumps({"id": ids, "label": [label] * 20, "e": list(map(hits_of, ids))}))
        (tmp_path / f"{name}.toy").write_bytes(MAGIC + "\n".join(lines).encode())
    return tmp_path


def loader_of(folder, rank=0, world=1, **more):
    settings = {
        "nodes": {"x": ["softplus(e)"], "pos": ["e"]},
        "edges": {"k": 2},
        "event": {"id": "id", "y": "label"},
        "cut": "softplus(id - 10) > 1",
        "batch_size": 13,
        "shuffle_buffer": 52,
        "seed": 3,
    }
    return as_rank(EventDataModule(train=str(folder), **settings | more), rank, world).train_dataloader()


def ids_of(batches):
    return [batch.id.tolist() for batch in batches]


@pytest.mark.parametrize("workers", [0, 2])
def test_they_go_through_a_shuffled_epoch_that_is_resumed(folder, workers):
    whole = list(loader_of(folder, num_workers=workers))
    ids = [event for batch in ids_of(whole) for event in batch]
    assert sorted(ids) == list(range(11, 180)) != ids
    assert len(set(whole[0].y.tolist())) > 1
    for graph in (graph for batch in whole for graph in batch.to_data_list()):
        expected = np.log1p(np.exp(hits_of(int(graph.id))))
        np.testing.assert_allclose(graph.x[:, 0], expected, rtol=1e-6)

    stopped = loader_of(folder, num_workers=workers)
    begun = list(islice(stopped, 5))
    resumed = loader_of(folder, num_workers=workers)
    resumed.load_state_dict(stopped.state_dict())
    assert ids_of([*begun, *resumed]) == ids_of(whole)


def test_the_format_gets_all_that_the_others_have(folder):
    """It is found by its magic under any name, `file()` drops its suffix, and errors name it."""
    (folder / "c.toy").rename(folder / "c.data")
    source = Source([str(folder / "a.toy"), str(folder / "c.data")], define={"is_a": 'file() == "a"'})
    (batch,) = EventDataModule(test=source, event={"is_a": "is_a"}, batch_size=120).test_dataloader()
    assert batch["is_a"].tolist() == [True] * 60 + [False] * 60

    (folder / "b.toy").write_bytes(b"something else")
    with pytest.raises(DataError, match=r"b\.toy is not a Toy file"):
        EventDataModule(test=str(folder / "b.toy"), event={"id": "id"}).preview("test")
