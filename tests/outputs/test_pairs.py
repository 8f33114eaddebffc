"""Outputs over two collections, as a mask model gives them."""

import awkward as ak
import numpy as np
import pytest
from lightning.pytorch import LightningModule

from jaggraph import EventDataModule, PredictionWriter
from jaggraph._outputs import alignment
from tests.batch.test_adjacency import MASK, kept_nodes, random_choice, random_events
from tests.loader.lightning.recorder import quiet_trainer
from tests.outputs.test_callback import predict


def products(batch):
    """`[B, particles, hits]`, in which each value tells its two nodes."""
    return 100 * batch["particle"]["number"][:, :, None] + batch["hit"]["number"][:, None, :]


@pytest.mark.parametrize("seed", range(12))
def test_pairs_and_edges_come_back_in_the_file_s_order_of_both_collections(seed, tmp_path, monkeypatch):
    rng = np.random.default_rng(seed)
    monkeypatch.setattr(alignment, "_PAIRS_AT_A_TIME", int(rng.choice([5, 1000])))
    events = random_events(rng)
    ak.to_parquet(ak.Array(events), tmp_path / "in.parquet", row_group_size=9)
    nodes, pads = {}, {}
    for name in ("particle", "hit"):
        nodes[name], pads[name] = random_choice(rng, name)
        nodes[name]["extra"] = {"number": f"local_index({name}_e)"}
    data = EventDataModule(
        predict=tmp_path / "in.parquet", nodes=nodes, pad=pads, edges=MASK, cut="scale > 1", batch_size=4
    )

    def outputs(batch):
        pairs = products(batch)
        return {"pairs": pairs, "turned": pairs.transpose(1, 2)[..., None], "of_edges": pairs}

    per_pair = {"pairs": ("particle", "hit"), "turned": ["hit", "particle"]}
    rows = predict(
        data, outputs, tmp_path / "out.parquet", per_node=[], per_pair=per_pair, per_edge=["of_edges"]
    )
    for row, event in zip(rows.to_list(), events, strict=True):
        if event["scale"] == 1:
            assert row["pairs"] is row["turned"] is row["of_edges"] is None
            continue
        particles, hits = (kept_nodes(event, name, nodes[name], pads[name]) for name in ("particle", "hit"))
        all_particles, all_hits = range(len(event["particle_e"])), range(len(event["hit_e"]))
        assert row["pairs"] == [
            [100 * p + h if h in hits else None for h in all_hits] if p in particles else None
            for p in all_particles
        ]
        assert row["turned"] == [
            [[100 * p + h] if p in particles else None for p in all_particles] if h in hits else None
            for h in all_hits
        ]
        owned = [(p, h) for p in particles for h in hits if event["owner"][h] == event["particle_id"][p]]
        assert list(zip(row["edge_target"], row["edge_source"], strict=True)) == owned
        assert row["of_edges"] == [100 * p + h for p, h in owned]


def module(events, **settings):
    nodes = {
        "particle": {"extra": {"number": "local_index(particle_e)"}},
        "hit": {"x": "hit_e", "extra": {"number": "local_index(hit_e)"}, "sort_by": "-hit_e"},
    }
    return EventDataModule(predict=events, **{"nodes": nodes, "pad": True, "batch_size": 4} | settings)


EVENTS = ak.Array(random_events(np.random.default_rng(0)))


@pytest.mark.filterwarnings("error::UserWarning:jaggraph")
def test_an_output_for_each_hit_may_have_as_many_queries_as_the_particles_length(tmp_path):
    data = module(EVENTS, pad={"particle": {"length": 6}})
    rows = predict(
        data,
        lambda b: b["hit"]["x"][..., None].expand(-1, -1, 6),
        tmp_path / "a",
        per_node={"prediction": "hit"},
    )
    assert rows.prediction.to_list() == [[[e] * 6 for e in energies] for energies in EVENTS.hit_e.to_list()]


def test_pairs_that_were_declared_for_each_node_are_told_their_two_collections(tmp_path):
    with pytest.raises(ValueError, match=r'per_pair={"prediction": \("particle", "hit"\)}'):
        predict(module(EVENTS), products, tmp_path / "a", per_node={"prediction": "particle"})


@pytest.mark.parametrize(
    ("collections", "reason"),
    [
        (("particle", "hits"), 'no collection "hits". Did you mean "hit"'),
        (("hit", "particle"), "begins with"),
        (("hit",), "per_pair"),
    ],
)
def test_wrong_collections_are_named(collections, reason, tmp_path):
    with pytest.raises(ValueError, match=reason):
        predict(module(EVENTS), products, tmp_path / "a", per_pair={"prediction": collections})


def test_files_to_predict_on_need_no_true_particles(tmp_path):
    nodes = {"particle": {"extra": {"e": "particle_e"}}, "hit": {"pos": ["hit_z"]}}
    edges = {"own": MASK, "hit": {"k": 1, "on_device": True}}
    edges["all"] = {"target": "particle", "on_device": True}
    data = module(EVENTS[["hit_z"]], train=EVENTS, nodes=nodes, edges=edges)

    def outputs(batch):
        assert batch.keys() == {"hit", "entry"} and "neighbors" in batch["hit"]
        return batch["hit"]["pos"][..., 0]

    with pytest.warns(UserWarning, match="lack the columns of e"):
        rows = predict(data, outputs, tmp_path / "a", per_node={"prediction": "hit"})
    assert rows.prediction.to_list() == EVENTS.hit_z.to_list()


def test_finished_masks_are_recognised_and_other_code_is_noticed(tmp_path):
    ak.to_parquet(EVENTS, tmp_path / "in.parquet")

    def run(function):
        class Model(LightningModule):
            def predict_step(self, batch):
                return function(batch)

        per_pair = {"prediction": ("particle", "hit")}
        writer = PredictionWriter(tmp_path / "out/{stem}.parquet", per_pair=per_pair, skip_existing=True)
        quiet_trainer(callbacks=[writer]).predict(Model(), module(tmp_path / "in.parquet"))

    run(products)
    written = (tmp_path / "out/in.parquet").stat().st_mtime_ns
    run(products)
    assert (tmp_path / "out/in.parquet").stat().st_mtime_ns == written
    with pytest.raises(ValueError, match="by this code"):
        run(lambda batch: products(batch) + 50)
