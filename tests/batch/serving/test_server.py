import pickle
import warnings

import awkward as ak
import numpy as np
import pytest
import torch

from jaggraph import DataError, EventDataModule
from jaggraph._batch.view import each_tensor
from jaggraph._prepare import binding
from jaggraph._prepare.program import Program
from tests.batch.serving.events import SETTINGS, as_array, random_rows, reloaded, write
from tests.reference import assert_same

ROWS = random_rows()


def served(**settings):
    return EventDataModule(predict="nowhere.parquet", **settings)


@pytest.mark.parametrize("name", SETTINGS)
def test_a_checkpoint_without_its_files_gives_the_batch_of_predict(tmp_path, name):
    train, new = write(tmp_path / "a.parquet", random_rows(seed=1)), write(tmp_path / "b.parquet", ROWS, 9)
    data = EventDataModule(train=train, predict=new, **SETTINGS[name])
    (expected,) = data.predict_dataloader()
    assert_same(data.to_batch(as_array(ROWS)), expected)
    train.unlink(), new.unlink()
    loaded = reloaded(data, tmp_path / "a.ckpt")
    assert len(loaded.to_batch(as_array(ROWS)[:0])["entry"]) == 0
    assert_same(loaded.to_batch(as_array(ROWS)), expected)
    assert_same(pickle.loads(pickle.dumps(loaded)).to_batch(as_array(ROWS)), expected)


def test_absent_labels_are_left_out_with_one_warning():
    data = served(
        nodes={"x": ["e"], "pos": ["e"], "extra": {"role": "role"}},
        event={"y": "label", "g": "group()", "n": "count(e)"},
        edges={"k": 1, "extra": {"same": "source(role) == target(role)"}},
    )
    with pytest.warns(UserWarning, match="lack the columns of role, y, g, same"):
        batch = data.to_batch(ak.Array({"e": [[1.0, 2.0]]}))
    assert set(batch.keys()) == {"x", "pos", "n", "edge_index", "entry", "batch", "ptr"}
    with warnings.catch_warnings(action="error"):
        data.to_batch(ak.Array({"e": [[1.0, 2.0]]}))
        data.to_batch(ak.Array({"e": [[1, 2]], "other": [1]}))


@pytest.mark.filterwarnings("ignore:.*lack the columns")
def test_an_absent_label_may_be_named_in_explode():
    new = ak.Array({"pt": [[1.0, 2.0]]})
    data = EventDataModule(
        train="nowhere.parquet", predict=new, explode=["pt", "flavour"], event={"pt": "pt", "y": "flavour"}
    )
    assert data.to_batch(new)["pt"].tolist() == data.preview("predict")["pt"].tolist() == [1, 2]


def test_an_event_with_no_nodes_has_the_widths_and_types_of_training(tmp_path):
    nodes = {"x": ["e", "xyz", "hash(kind) % 2"], "extra": {"flavour": "kind"}, "standardize": True}
    data = EventDataModule(train=as_array(ROWS), nodes={"hit": nodes, "jet": {"x": "jets.flavour"}})
    data.preview()
    batch = reloaded(data, tmp_path / "a.ckpt").to_batch(
        ak.Array([{"e": [], "xyz": [], "kind": [], "jets": []}])
    )
    assert batch["hit"].x.shape == (0, 5)
    assert batch["hit"].flavour.dtype == batch["jet"].x.dtype == torch.int64


@pytest.mark.parametrize("xyz", [[[[1.0, 2.0]]], np.ones((1, 1, 2)), np.ones((1, 1, 1))])
def test_a_vector_of_another_size_than_in_training_is_refused(xyz):
    data = EventDataModule(train=as_array(ROWS), nodes={"x": ["xyz"], "standardize": True})
    with pytest.raises(DataError, match=r'"xyz" in .*events: .*(others have 3|was \[3\])'):
        data.to_batch(ak.Array({"xyz": xyz}))


def test_one_call_does_not_fix_the_sizes_of_the_next():
    data, events = served(nodes={"x": ["v"]}), ak.Array({"v": [[], [[1.0, 2.0]], [[1.0, 2.0, 3.0]]]})
    assert [data.to_batch(events[n : n + 1]).x.shape for n in range(3)] == [(0, 0), (1, 2), (1, 3)]


def test_a_form_is_bound_once(monkeypatch):
    programs = []
    monkeypatch.setattr(binding, "Program", lambda *args: programs.append(Program(*args)) or programs[-1])
    data, events = served(nodes={"x": "e"}), ak.Array({"e": [[1.0], [2.0, 3.0]]})
    assert [data.to_batch(events[n : n + 1]).x.tolist() for n in (0, 1, 0)] == [[1], [2, 3], [1]]
    assert len(programs) == 1
    assert data.to_batch(ak.Array({"e": [[1]]})).x.dtype == torch.int64


@pytest.mark.parametrize("transform", [None, lambda events: ak.with_field(events, events.e, "same")])
@pytest.mark.parametrize("nulls", [False, True])
def test_a_batch_shares_no_memory_with_the_array_or_within_itself(transform, nulls):
    e = ak.values_astype(ak.Array([[1.0, 2.0], [3.0]]), np.float32)
    events = ak.Array({"e": e, "y": [1, 2], "n": ak.mask(np.array([4, 5]), [True, not nulls])})
    before = events.tolist()
    data = served(
        nodes={"x": "same" if transform else "e", "pos": "e"},
        event={"y": "y", "z": "y", "n": "fill(n, 0)"},
        transform=transform,
        columns=["e"],
    )
    first, expected = data.to_batch(events), data.to_batch(events).clone()
    first.x += 1
    first.y += 1
    assert (first.pos.tolist(), first.z.tolist()) == ([1, 2, 3], [1, 2])
    each_tensor(first, torch.Tensor.zero_)
    assert events.tolist() == before
    assert_same(data.to_batch(events), expected)


def test_a_transform_runs_on_arrays_of_several_chunks():
    events = ak.Array({"e": ak.unflatten(np.arange(3000.0), np.tile([0, 1, 2], 1000))})
    data = EventDataModule(
        predict=events,
        transform=lambda chunk: ak.with_field(chunk, ak.argsort(-chunk.e), "rank"),
        columns=["e"],
        nodes={"x": ["e", "rank"]},
        batch_size=3000,
    )
    assert_same(data.to_batch(events), data.preview("predict"))


def test_errors_speak_of_the_events():
    data = served(nodes={"x": ["log(e)"]})
    with pytest.raises(DataError, match=r'no column "e" in events\. Did you mean "ee"'):
        data.to_batch(ak.Array({"ee": [[1.0]]}))
    with pytest.raises(DataError, match="in row 1 of events: it is infinite"):
        data.to_batch(ak.Array({"e": [[1.0], [0.0]]}))
    with pytest.raises(ValueError, match=r"not this Record. .* events\[i : i \+ 1\]"):
        data.to_batch(ak.Array({"e": [[1.0]]})[0])
