"""`Reweight.sample`, with every rank run in turn."""

import tracemalloc
from collections import Counter
from itertools import chain, islice

import awkward as ak
import numpy as np
import pytest

from jaggraph import DataError, EventDataModule
from jaggraph._dataset import dataset
from tests.reference import as_rank, entries

COUNT = 4000
EDGES = [0, 1, 2, 3]
FLAT = {"by": "label", "flatten": {"pt": EDGES}, "sample": True}


@pytest.fixture(scope="module")
def events():
    """Sorted by class, of which the last is rare, with a falling spectrum."""
    rng = np.random.default_rng(0)
    label, sizes = np.repeat([0, 1, 2], [3400, 500, 100]), rng.integers(1, 30, COUNT)
    own = rng.choice([-1.0, 0, 1, 3], COUNT, p=[0.1, 0.1, 0.5, 0.3])
    e = ak.unflatten(np.arange(COUNT, dtype=np.float32).repeat(sizes), sizes)
    return ak.Array({"label": label, "pt": rng.exponential(1, COUNT), "own": own, "e": e})


def write(path, events, row_group_size=None):
    ak.to_parquet(events, path, row_group_size=row_group_size, extensionarray=False)
    return str(path)


def module(train, **more):
    given = {"nodes": {"x": "e"}, "event": {"y": "label", "pt": "pt"}, "reweight": FLAT, "batch_size": 20}
    return EventDataModule(train=train, **given | {"num_workers": 0} | more)


def loaders(train, world, **more):
    return [as_rank(module(train, **more), rank, world).train_dataloader() for rank in range(world)]


def cells(batches):
    """The share of each class and bin."""
    y, pt = (np.concatenate([batch[name] for batch in batches]) for name in ("y", "pt"))
    return np.bincount(3 * y + np.digitize(pt, EDGES[1:-1]), minlength=9) / len(y)


@pytest.mark.parametrize(
    ("row_group_size", "world", "more"),
    [
        (COUNT, 1, {}),
        (COUNT, 3, {"shuffle_buffer": 20}),
        (50, 1, {"shuffle_buffer": 0}),
        (50, 2, {"shuffle_buffer": 40, "cut": "pt < 4 and not 100 <= entry() < 300"}),
        (1500, 2, {"pad": {"bucket": True}, "num_workers": 2}),
        (300, 3, {"epoch_size": 4000, "shuffle_buffer": 500}),
        (300, 2, {"mix": {"a": 1, "b": 4}, "epoch_size": 8000, "pad": {"bucket": True}}),
    ],
)
def test_classes_and_bins_are_drawn_equally_in_an_epoch_of_the_usual_length(
    events, tmp_path, row_group_size, world, more
):
    train = write(tmp_path / "a.parquet", events, row_group_size)
    if "mix" in more:
        train = {
            k: write(tmp_path / f"{k}.parquet", v, 300)
            for k, v in (("a", events[:3000]), ("b", events[3000:]))
        }
    ranks = [list(loader) for loader in loaders(train, world, **more)]
    plain = loaders(train, world, **more | {"reweight": None})[0]
    assert {len(own) for own in ranks} == {len(plain)}
    assert cells(list(chain(*ranks))) == pytest.approx(1 / 9, abs=3 * (1 / 9 / COUNT) ** 0.5)
    for batch in chain(*ranks):
        nodes = batch["x"][batch["mask"]] if "mask" in batch else batch["x"]
        assert nodes.tolist() == ak.flatten(events.e[batch["entry"].numpy()]).tolist()
        assert batch["weight"].tolist() == [1] * len(batch["entry"])


@pytest.mark.parametrize("row_group_size", [2, 200])
def test_an_event_is_drawn_as_often_as_its_weight_says_and_keeps_the_sign(events, tmp_path, row_group_size):
    path = write(tmp_path / "a.parquet", events[::20], row_group_size)
    data = module(path, val=path, reweight={"by": "label", "base": "own", "sample": True}, batch_size=100)
    assert list(chain(*entries(data.val_dataloader()))) == list(range(200))
    weights = np.concatenate([batch.weight for batch in data.val_dataloader()])
    batches = [batch for _ in range(40) for batch in data.train_dataloader()]
    drawn, signs = (np.concatenate([batch[name] for batch in batches]) for name in ("entry", "weight"))
    assert signs.tolist() == np.sign(weights[drawn]).tolist()
    assert set(signs) == {-1, 1}
    expected, found = np.abs(weights) / np.abs(weights).mean(), np.bincount(drawn, minlength=200) / 40
    assert np.abs(found - expected).max() < 1
    assert abs(found[expected < 1].sum() / expected[expected < 1].sum() - 1) < 0.1


@pytest.mark.parametrize("more", [{}, {"pad": {"bucket": True}}, {"shuffle_buffer": 200}])
def test_the_copies_of_an_event_are_in_different_batches(events, tmp_path, more):
    path = write(tmp_path / "a.parquet", events[np.random.default_rng(0).permutation(COUNT)], 1000)
    batches = entries(module(path, reweight={"by": "label", "sample": True}, **more).train_dataloader())
    assert max(Counter(chain(*batches)).values()) >= 13
    assert sum(len(set(batch)) for batch in batches) >= 0.999 * COUNT


@pytest.mark.parametrize(
    "more", [{}, {"pad": {"bucket": True}}, {"mix": {"a": 1, "b": 1}, "epoch_size": 900}]
)
def test_a_resume_from_every_step_gives_the_same_draws(events, tmp_path, more):
    train = {
        "a": write(tmp_path / "a.parquet", events[:3000:2]),
        "b": write(tmp_path / "b.parquet", events[3000::4], 40),
    }
    more = {"batch_size": 60, "shuffle_buffer": 200} | more
    unbroken, resumed = (loaders(train, 2, **more | {"num_workers": n})[1] for n in (0, 2))
    states, whole = [], []
    for batch in chain(unbroken, unbroken):
        whole.append(batch["entry"].tolist())
        states.append(unbroken.state_dict())
    for step, state in enumerate(states[:-2], 1):
        resumed.load_state_dict(state)
        assert entries(islice(chain(resumed, resumed), 2)) == whole[step : step + 2]


def test_the_draws_do_not_depend_on_the_size_of_chunks(events, tmp_path, monkeypatch):
    path = write(tmp_path / "a.parquet", events)
    expected = entries(module(path).train_dataloader())
    monkeypatch.setattr(dataset, "CHUNK_BYTES", 7777)
    assert entries(module(path).train_dataloader()) == expected


def test_other_ranks_finish_the_draws_of_an_epoch(events, tmp_path):
    path = write(tmp_path / "a.parquet", events, 700)
    whole, seen = Counter(chain(*entries(chain(*loaders(path, 4))))), Counter()
    for loader in loaders(path, 4):
        seen.update(chain(*entries(islice(loader, 11))))
    for resumed in loaders(path, 3):
        resumed.load_state_dict(loader.state_dict())
        seen.update(chain(*entries(resumed)))
    assert seen == whole


def test_exploded_events_are_drawn_one_by_one(events, tmp_path):
    path = write(
        tmp_path / "a.parquet", ak.Array({"jets": ak.unflatten(events, np.tile([0, 3, 5], 500))}), 200
    )
    define = {name: f"jets.{name}" for name in ("label", "pt", "e")}
    batches = list(chain(*loaders(path, 2, explode=["jets"], define=define, pad={"bucket": True})))
    assert len(batches) == COUNT // 20
    assert cells(batches) == pytest.approx(1 / 9, abs=3 * (1 / 9 / COUNT) ** 0.5)
    for batch in batches:
        first = 8 * (batch["entry"] // 3) + 3 * (batch["entry"] % 3 == 2)
        assert batch["x"][:, 0].tolist() == (first + batch["subentry"]).tolist()


def test_weights_that_change_after_they_were_added_up_are_an_error(events, tmp_path):
    def relabel(chunk):
        return ak.with_field(chunk, chunk.pt > threshold, "z")

    path, threshold = write(tmp_path / "a.parquet", events, 500), 1
    data = module(path, transform=relabel, columns=["pt"], reweight={"by": "z", "sample": True})
    data.setup("fit")
    threshold = 2
    with pytest.raises(DataError, match=r"a\.parquet gave other weights"):
        list(data.train_dataloader())


def test_a_node_budget_is_refused():
    with pytest.raises(ValueError, match=r"reweight\.sample cannot go with node_budget"):
        module("a.parquet", batch_size=None, node_budget=100)


def test_an_event_is_held_once_however_often_it_is_drawn(tmp_path):
    sizes = np.where(np.arange(4000) == 7, 20_000, 1)
    events = ak.Array({"e": ak.unflatten(np.zeros(sizes.sum(), np.float32), sizes), "label": sizes > 1})
    data = EventDataModule(
        train=write(tmp_path / "a.parquet", events),
        nodes={"x": "e"},
        reweight={"by": "label", "sample": True},
        batch_size=8,
        num_workers=0,
    )
    data.preview()  # so that nothing is compiled or imported below
    tracemalloc.start()
    nodes = sum(batch.num_nodes for batch in data.train_dataloader())
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert nodes == 2000 * 20_001
    assert peak < 4 * nodes / 20
