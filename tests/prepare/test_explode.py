"""`explode` against pandas, and the guarantees that its events keep."""

import math
import tracemalloc

import awkward as ak
import numpy as np
import pandas as pd
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
import torch
from lightning.pytorch import LightningModule, Trainer

from jaggraph import DataError, EventDataModule, PredictionWriter, to_graphs, to_padded
from jaggraph._expressions import lists
from jaggraph._loader import schedule
from tests.expressions import reference
from tests.reference import as_rank

LINKED = {"x": ["cand_pt[link_cand] / Jet_pt"], "cut": "link_jet == subentry()"}


def random_rows(rng, count):
    """Jets with tracks of their own, and links from jets to the row's candidates."""
    rows = []
    for number in range(count):
        jets, candidates, links = int(rng.integers(4)), int(rng.integers(1, 7)), int(rng.integers(9))
        tracks = [rng.integers(1, 9, rng.integers(4)).tolist() or None for _ in range(jets)]
        rows.append(
            {"id": number, "Jet_pt": (2.0 ** rng.integers(5, size=jets)).tolist() or [None, []][number % 2]}
            | {"Jet_tracks": tracks, "cand_pt": rng.integers(1, 50, candidates).astype(float).tolist()}
            | {"link_jet": [[0, 1, 2, 3, -1, None][i] for i in rng.integers(6, size=links)]}
            | {"link_cand": rng.integers(candidates, size=links).tolist()}
        )
    return rows


def exploded(rows, names=("Jet_pt", "Jet_tracks")):
    """What pandas gives, less the rows whose lists are empty or null."""
    frame = pd.DataFrame(rows, dtype=object).rename_axis("entry")
    frame = frame[frame[names[0]].map(bool)].explode(list(names))
    return frame.assign(subentry=frame.groupby("entry").cumcount()).reset_index().to_dict("records")


@pytest.fixture
def rows():
    return random_rows(np.random.default_rng(0), 120)


@pytest.fixture
def path(tmp_path, rows):
    pq.write_table(pa.Table.from_pylist(rows), tmp_path / "rows.parquet", row_group_size=17)
    return tmp_path / "rows.parquet"


def ids(batches):
    return [pair for b in batches for pair in zip(b["entry"].tolist(), b["subentry"].tolist(), strict=True)]


def linked(jet):
    links = zip(jet["link_jet"], jet["link_cand"], strict=True)
    return [jet["cand_pt"][cand] / jet["Jet_pt"] for owner, cand in links if owner == jet["subentry"]]


@pytest.mark.parametrize("seed", range(16))
def test_random_programs_on_exploded_events_equal_python_on_the_rows_of_pandas(seed, tmp_path, monkeypatch):
    rng = np.random.default_rng(seed)
    events, programs = reference.random_events(rng, 40).to_pylist(), reference.random_program(rng, 20)
    # Three events at a time become a row, in which "t" and "c" are the row's and the others are lists.
    own = [name for name in reference.COLUMNS if name not in "tc"]
    bounds = np.sort(rng.integers(41, size=15)).tolist()
    rows = [
        {name: [event[name] for event in events[a:b]] for name in own}
        | {name: events[a - 1][name] for name in "tc"}
        for a, b in zip([0, *bounds], [*bounds, 40], strict=True)
    ]
    pq.write_table(pa.Table.from_pylist(rows), tmp_path / "a.parquet")
    if seed % 2:
        monkeypatch.setattr(lists, "PART_VALUES", 4)
    flat = {f"p{number}": program for number, program in enumerate(programs) if len(program.axes) == 1}
    data = EventDataModule(
        test=tmp_path,
        explode=own,
        define={f"p{number}": program.text for number, program in enumerate(programs)},
        nodes={name: {"x": f"fill({name}, 99)", "cut": f"fill({name}, 0) != 1", "limit": 3} for name in flat},
        cut="subentry() != 1",
    )
    expected = [event for event in exploded(rows, own) if event["subentry"] != 1]
    (found,), batch = data.events("test"), data.preview("test")
    assert ids([batch]) == [(event["entry"], event["subentry"]) for event in expected]
    for number, program in enumerate(programs):
        assert found[f"p{number}"].to_list() == [program.run(e) for e in expected], program.text
    for name, program in flat.items():
        nodes = [[99 if v is None else v for v in program.run(e) or [] if v != 1][:3] for e in expected]
        assert [x.tolist() for x in batch[name].x.split(batch[name].ptr.diff().tolist())] == nodes, (
            program.text
        )


@pytest.mark.parametrize("small_parts", [False, True])
@pytest.mark.parametrize(
    "cut",
    [
        "link_jet == subentry()",
        "(subentry() + 5 == link_jet + 5) & (link_cand >= 0)",
        "link_jet - subentry() == 0",  # which compares every link with every jet
    ],
)
def test_linked_tables_give_each_jet_its_candidates(rows, path, cut, small_parts, monkeypatch):
    if small_parts:
        monkeypatch.setattr(lists, "PART_VALUES", 4)
    nodes = LINKED | {"cut": cut, "sort_by": "-cand_pt[link_cand]", "limit": 2}
    jets = [jet for jet in exploded(rows) if jet["Jet_pt"] > 1]
    arguments = {"explode": ["Jet_*"], "cut": "Jet_pt > 1", "event": {"id": "id", "n": "count(Jet_tracks)"}}
    batch = EventDataModule(test=path, nodes=nodes, batch_size=999, **arguments).preview("test")
    assert ids([batch]) == [(jet["entry"], jet["subentry"]) for jet in jets]
    assert batch.id.tolist() == [jet["id"] for jet in jets]
    assert batch.n.tolist() == [len(jet["Jet_tracks"] or []) for jet in jets]
    expected = [sorted(linked(jet), reverse=True)[:2] for jet in jets]
    assert [graph.x.flatten().tolist() for graph in batch.to_data_list()] == expected
    dense = to_padded(ak.from_parquet(path), nodes, **arguments)
    assert [x[mask, 0].tolist() for x, mask in zip(dense["x"], dense["mask"], strict=True)] == expected


def test_a_struct_explodes_with_all_its_fields():
    jets = [[{"pt": 2.0, "tracks": [{"pt": 1.0}, {"pt": 4.0}]}, {"pt": 5.0, "tracks": []}], []]
    events = ak.Array({"jets": jets, "met": [7, 8], "other": [[1], [2]]})
    batch = to_graphs(events, {"x": "jets.tracks.pt / jets.pt"}, event={"met": "met"}, explode="jets")
    assert (batch.x.tolist(), batch.ptr.tolist(), batch.met.tolist()) == ([0.5, 2], [0, 2, 2], [7, 7])
    data = EventDataModule(test=events, explode=["jets"], event={"y": "jets.pt + sum(other)"})
    assert next(data.events("test")).to_list() == [
        {"entry": 0, "subentry": number, "jets": {"pt": pt}, "other": [1]} for number, pt in enumerate([2, 5])
    ]
    assert to_graphs(events, event={"met": "met"}, explode="jets")["met"].tolist() == [7, 7]


@pytest.mark.parametrize(
    ("explode", "reason"),
    [
        (["jet_*"], 'names no list column .* Did you mean "Jet_pt"'),
        (["id"], '"id" names no list column'),
        (["Jet_pt", "cand_pt"], r'in row \d+ of .* "Jet_pt" has \d items but "cand_pt" has \d'),
    ],
)
def test_bad_lists_are_refused(path, explode, reason):
    with pytest.raises(DataError, match=f"explode: .*{reason}"):
        EventDataModule(
            test=path,
            explode=explode,
            event={"y": "Jet_pt[0] + cand_pt[0]".replace("[0]", "", 2 * (len(explode) - 1))},
        ).setup("test")


@pytest.mark.parametrize("size", [{"batch_size": 8}, {"node_budget": 12}], ids=str)
@pytest.mark.parametrize("world", [1, 3])
def test_order_length_and_resuming_count_the_exploded_events(rows, path, size, world):
    def module(rank):
        data = EventDataModule(train=path, val=0.25, explode="Jet_*", nodes=LINKED, shuffle_buffer=40, **size)
        return as_rank(data, rank, world)

    train, val = (
        [getattr(module(r), f"{name}_dataloader")() for r in range(world)] for name in ("train", "val")
    )
    epochs = [list(loader) for loader in train]
    seen, held = [pair for each in epochs for pair in ids(each)], [pair for each in val for pair in ids(each)]
    assert {len(each) for each in epochs} == {len(loader) for loader in train} == {len(train[0])}
    assert not {entry for entry, _ in seen} & {entry for entry, _ in held}
    everything = {(jet["entry"], jet["subentry"]) for jet in exploded(rows)}
    assert len({*seen, *held}) == len(seen) + len(held) and {*seen, *held} <= everything
    assert len(everything) - len(seen) - len(held) <= (world > 1) * (world * max(size.values()) - 1)
    running = module(0).train_dataloader()
    for step, _ in enumerate(running, 1):
        if step < len(running):
            resumed = module(0).train_dataloader()
            resumed.load_state_dict(running.state_dict())
            assert ids(resumed) == ids(epochs[0][step:])


def test_statistics_are_fitted_on_the_exploded_events(rows, path):
    data = EventDataModule(
        train=path,
        explode="Jet_*",
        nodes=LINKED | {"standardize": True},
        reweight={"by": "Jet_pt > 8"},
        batch_size=999,
    )
    batch, jets = data.preview(), {(jet["entry"], jet["subentry"]): jet for jet in exploded(rows)}
    x = np.concatenate([linked(jets[pair]) for pair in ids([batch])])
    np.testing.assert_allclose(batch.x[:, 0], (x - x.mean()) / x.std(), atol=1e-5)
    hard = torch.tensor([jets[pair]["Jet_pt"] > 8 for pair in ids([batch])])
    assert [float(batch.weight[own].sum()) for own in (hard, ~hard)] == pytest.approx([len(jets) / 2] * 2)


def test_random_keep_differs_between_the_events_of_a_row():
    events = ak.Array({"jet": [[0] * 20], "n": [list(range(30))]})
    batch = to_graphs(events, {"x": "n", "limit": 4, "keep": "random"}, explode="jet")
    assert len({tuple(graph.x.tolist()) for graph in batch.to_data_list()}) == 20


class Scoring(LightningModule):
    def predict_step(self, batch):
        return {"score": batch.pt, "node": batch.x[:, 0]}


def test_predictions_are_a_list_for_each_row_with_nulls_where_events_were_cut(rows, path, tmp_path):
    data = EventDataModule(
        predict=path, explode="Jet_*", cut="Jet_pt > 2", nodes=LINKED, event={"pt": "Jet_pt"}, batch_size=7
    )
    writer = PredictionWriter(tmp_path / "out/scores.parquet", per_node=["node"], columns=["id"])
    Trainer(callbacks=[writer], logger=False, enable_progress_bar=False).predict(Scoring(), data)
    for row, found in zip(rows, pq.read_table(tmp_path / "out/scores.parquet").to_pylist(), strict=True):
        links, pts = list(zip(row["link_jet"], row["link_cand"], strict=True)), row["Jet_pt"] or []
        nodes = [
            [row["cand_pt"][c] / pt if j == jet else None for j, c in links] for jet, pt in enumerate(pts)
        ]
        assert found == {
            "entry": row["id"],
            "id": row["id"],
            "score": [pt if pt > 2 else None for pt in pts],
            "node": [each if pt > 2 else None for each, pt in zip(nodes, pts, strict=True)],
        }


@pytest.mark.parametrize("cut", ["jet == subentry()", "abs(jet - subentry()) < 1"])
def test_memory_follows_the_nodes_kept_and_not_jets_times_candidates(cut):
    jets, candidates = 1000, 50_000
    events = ak.Array(
        {"Jet_pt": [np.ones(jets)], "jet": [np.arange(candidates) % jets], "e": [np.ones(candidates)]}
    )
    tracemalloc.start()
    batch = to_graphs(events, {"x": ["log(e / Jet_pt)"], "cut": cut}, explode="Jet_pt")
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert batch.ptr.diff().tolist() == [candidates // jets] * jets
    assert peak < 2 * math.prod([jets, candidates])  # bytes, where one float32 for each pair would be 4


def test_the_default_buffer_counts_the_nodes_that_exploded_events_copy_from_their_rows(tmp_path, monkeypatch):
    rows, jets, candidates = 200, 50, 3000
    events = ak.Array(
        {"jet": np.ones((rows, jets), np.float32), "cand": np.ones((rows, candidates), np.float32)}
    )
    ak.to_parquet(ak.from_regular(events, axis=1), tmp_path / "a.parquet")
    monkeypatch.setattr(schedule, "BUFFER_BYTES", 4 << 20)
    data = EventDataModule(
        train=tmp_path, explode=["jet"], nodes={"x": ["cand"]}, batch_size=16, num_workers=0
    )
    data.preview()  # compiles the kernels
    tracemalloc.start()
    assert sum(batch.num_nodes for batch in data.train_dataloader()) == rows * jets * candidates
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert peak < rows * jets * candidates  # bytes, where all the events at once would take 4 for each node
