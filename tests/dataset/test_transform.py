"""What `transform` gets, and what becomes of what it returns."""

import datetime
from decimal import Decimal

import awkward as ak
import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest

from jaggraph import DataError, EventDataModule, PredictionWriter, Source
from tests.loader.lightning.recorder import Recorder, quiet_trainer

PARTICLES = ak.Array(
    {
        "p": [
            [{"e": 3.0, "z": 30.0, "q": 1}, {"e": 1.0, "z": 10.0, "q": -1}],
            [],
            [{"e": 2.0, "z": 20.0, "q": 1}],
        ]
    }
    | {"label": [0, 1, 2]}
)
WRITERS = {
    "array": lambda events: events,
    "parquet": lambda events: (ak.to_parquet(events, "a.parquet", row_group_size=2), "a.parquet")[1],
    "feather": lambda events: (ak.to_feather(events, "a.feather"), "a.feather")[1],
    "defined": lambda events: Source(WRITERS["parquet"](events), define={"one": 1}),
}
each_source = pytest.mark.parametrize("write", WRITERS.values(), ids=WRITERS)


@pytest.fixture(autouse=True)
def _in_own_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def sort_particles(events):
    return ak.with_field(events, events.p[ak.argsort(events.p.e)], "p")


def mask_particles(events):
    events["p"] = events.p[events.p.e > 1]
    return events


@each_source
@pytest.mark.parametrize(
    ("function", "x"), [(sort_particles, [[1, 10], [3, 30], [2, 20]]), (mask_particles, [[3, 30], [2, 20]])]
)
@pytest.mark.parametrize("size", [{}, {"node_budget": 10}])
def test_the_fields_of_a_struct_move_together(write, function, x, size):
    settings = {"nodes": {"x": ["p.e", "p.z"]}, "event": {"y": "label"}, "columns": ["p.e"]}
    data = EventDataModule(test=write(PARTICLES), transform=function, **settings, **size)
    for batch in (data.preview("test"), data.to_batch(PARTICLES)):
        assert batch.x.tolist() == x and batch.y.tolist() == [0, 1, 2]
    assert ak.flatten(ak.concatenate(list(data.events("test"))).p.z).tolist() == [z for _, z in x]


def test_a_column_that_only_a_later_chunk_changes_counts_for_the_cut_too():
    def clip(events):
        return ak.with_field(events, np.minimum(events.n, 3000), "n")

    data = EventDataModule(
        test=ak.Array({"n": np.arange(5000), "m": np.arange(5000)}),
        event={"n": "n"},
        cut="n <= 3000",
        transform=clip,
        columns=["m"],
    )
    assert [n for batch in data.test_dataloader() for n in batch["n"].tolist()] == [
        *range(3000),
        *[3000] * 2000,
    ]


def test_it_gets_the_named_columns_its_own_and_entry():
    seen = []
    events = ak.with_field(ak.with_field(PARTICLES, 1, "own"), 2, "other")
    data = EventDataModule(
        test=WRITERS["parquet"](events),
        nodes={"x": ["p.z"]},
        event={"y": "twice"},
        cut="label >= 0",
        transform=lambda chunk: seen.append(chunk) or ak.Array({"twice": 2 * chunk.entry}),
        columns=["own"],
    )
    assert data.preview("test").y.tolist() == [0, 2, 4]
    assert (seen[0].fields, seen[0].p.fields) == (["p", "label", "own", "entry"], ["e", "z", "q"])


@each_source
@pytest.mark.parametrize("function", [lambda e: e[::-1], lambda e: e[ak.argsort(-e.label)]])
def test_events_may_not_move(write, function):
    data = EventDataModule(test=write(PARTICLES), event={"y": "label"}, transform=function, columns=["label"])
    with pytest.raises(DataError, match=r'transform moved the events of .* "entry"'):
        data.preview("test")


def test_a_field_that_it_leaves_out_of_a_struct_is_not_joined_on_again():
    def only_e(events):
        return ak.with_field(events, ak.zip({"e": ak.sort(events.p.e)}), "p")

    data = EventDataModule(test=PARTICLES, nodes={"x": ["p.e", "p.z"]}, transform=only_e, columns=["p.e"])
    with pytest.raises(DataError, match=r'transform returns "p" without "p\.z"'):
        data.preview("test")


@each_source
def test_a_copied_column_is_in_the_order_of_the_outputs(write):
    data = EventDataModule(
        predict=write(PARTICLES), nodes={"x": ["p.e"]}, transform=sort_particles, columns=["p.e"]
    )
    writer = PredictionWriter("out/p.parquet", per_node=["node"], columns=["p.z", "label"])
    quiet_trainer(callbacks=[writer]).predict(Recorder(), data)
    written = pq.read_table("out/p.parquet").to_pydict()
    assert written["node"] == [[[1], [3]], [], [[2]]] and written["label"] == [0, 1, 2]
    assert written["p"] == [[{"z": 10}, {"z": 30}], [], [{"z": 20}]]


class Pairs(ak.Array):
    @property
    def total(self):
        return self.e + self.z


@each_source
@pytest.mark.parametrize("zipped", [False, True])
def test_structs_keep_their_names_and_so_their_behaviour(write, zipped, monkeypatch):
    def add_total(events):
        return ak.with_field(events, events.total if zipped else events.p.total, "sum")

    monkeypatch.setitem(ak.behavior, ("*", "Pair"), Pairs)
    named = ak.with_name(PARTICLES.p, "Pair")
    columns = ["e", "z"] if zipped else ["p"]
    source = write(named if zipped else ak.Array({"p": named}))
    data = EventDataModule(test=source, nodes={"x": "sum"}, transform=add_total, columns=columns)
    assert data.preview("test").x.tolist() == [33, 11, 22]


def test_an_array_s_own_behaviour_goes_with_it():
    events = ak.Array({"p": ak.with_name(PARTICLES.p, "Pair")}, behavior={("*", "Pair"): Pairs})
    settings = {"transform": lambda e: ak.with_field(e, e.p.total, "sum"), "columns": ["p.e"]}
    assert EventDataModule(test=events, nodes={"x": "sum"}, **settings).preview("test").x.tolist() == [
        33,
        11,
        22,
    ]


@pytest.mark.parametrize(
    ("function", "kind"),
    [(lambda e: e.p.pt, DataError), (lambda e: e["mass"], DataError), (lambda e: 1 / 0, ZeroDivisionError)],
)
def test_its_error_comes_with_the_file_and_the_fields_that_it_got(function, kind):
    source = WRITERS["parquet"](PARTICLES)
    with pytest.raises(kind, match=r"a\.parquet, which have the fields p \(e, z, q\), entry"):
        EventDataModule(test=source, nodes={"x": "p.e"}, transform=function, columns=["p"]).preview("test")


def test_decimals_tensors_and_times_arrive_as_expressions_see_them():
    table = {
        "price": pa.array([Decimal("1.25"), None]),
        "prices": pa.array([[{"a": Decimal("0.1")}], []]),
        "id": pa.array([Decimal(10**30), Decimal(1)]),
        "image": pa.FixedShapeTensorArray.from_numpy_ndarray(np.arange(8.0).reshape(2, 2, 2)),
        "xy": pa.array([[1, 2], [3, 4]], pa.list_(pa.int64(), 2)),
        "wait": pa.array([1, 2], pa.duration("s")),
        "at": pa.array([datetime.time(0, 0, 3)] * 2),
    }
    pq.write_table(pa.table(table), "a.parquet")
    seen = []

    def double(events):
        seen.append(events)
        return ak.with_field(events, 2 * events.price, "twice")

    event = {"y": "fill(twice, 0)", "fold": "id % 7", "image": "image", "wait": "wait", "at": "at"}
    data = EventDataModule(test="a.parquet", event=event, transform=double, columns=["price", "prices", "xy"])
    batch = data.preview("test")
    assert batch["y"].tolist() == [2.5, 0] and batch["fold"].tolist() == [10**30 % 7, 1]
    assert batch["wait"].tolist() == [10**9, 2 * 10**9] and batch["at"].tolist() == [3 * 10**9] * 2
    assert (str(seen[0].image.type), str(seen[0].xy.type)) == ("2 * 2 * 2 * float64", "2 * 2 * int64")
    (shown,) = EventDataModule(test="a.parquet", event={"y": "price", "z": "sum(prices.a)"}).events("test")
    assert shown.price.tolist() == [1.25, None] and shown.prices.tolist() == [[{"a": 0.1}], []]


def test_a_column_that_it_changes_may_be_wider_in_a_later_file():
    ak.to_parquet(ak.Array({"e": [[2, 1]]}), "a.parquet")
    ak.to_parquet(ak.Array({"e": [[0.5, 0.25]]}), "b.parquet")
    settings = {"transform": lambda events: ak.with_field(events, ak.sort(events.e), "e"), "columns": ["e"]}
    data = EventDataModule(test="*.parquet", nodes={"x": "e"}, **settings)
    assert data.preview("test").x.tolist() == [1, 2, 0.25, 0.5]
