"""Periodic edges through the loader, with everything else that it does."""

import awkward as ak
import numpy as np
import pytest
import torch

from jaggraph import DataError, EventDataModule, PredictionWriter, periodic_graph, to_graphs
from tests.loader.lightning.recorder import Recorder, quiet_trainer
from tests.neighbors.test_periodic import as_events, brute_force, listed, random_crystals
from tests.reference import as_rank

EVENTS = [each for seed in range(4) for each in random_crystals(np.random.default_rng(seed))]
EDGES = {"radius": 3, "cell": "cell", "pbc": "pbc"}


@pytest.fixture
def path(tmp_path):
    ak.to_parquet(as_events(EVENTS), tmp_path / "a.parquet", row_group_size=6)
    return tmp_path / "a.parquet"


def stretched(batch, generator):
    batch.pos, batch.cell = 1.25 * batch.pos, 1.25 * batch.cell
    return batch


@pytest.mark.parametrize("settings", [{}, {"augment": stretched}, {"fixed_shapes": True}])
def test_ranks_get_every_crystal_s_edges_from_the_files_and_from_the_cache(path, tmp_path, settings):
    k, scale = 7 if "fixed_shapes" in settings else None, 1.25 if "augment" in settings else 1
    settings = settings | {"nodes": {"pos": "float64(pos)"}, "edges": EDGES | {"k": k}, "node_budget": 8}
    expected = [brute_force(scale * each["pos"], scale * each["cell"], each["pbc"], 3, k) for each in EVENTS]
    for _ in range(2):
        modules = [
            as_rank(EventDataModule(train=path, cache=tmp_path / "cache", **settings), r, 2) for r in (0, 1)
        ]
        batches = [batch for data in modules for batch in data.train_dataloader()]
        graphs = [graph for batch in batches for graph in batch.to_data_list() if graph.entry >= 0]
        assert len({graph.entry.item() for graph in graphs}) == len(graphs) >= 15
        for graph in graphs:
            assert listed(graph.edge_index, graph.edge_shift, k) == expected[graph.entry]
        assert k is None or len({(batch.edge_shift.shape, batch.cell.shape) for batch in batches}) == 1


def test_predictions_for_atoms_and_edges_say_which_image_each_edge_is(path, tmp_path):
    class Model(Recorder):
        def predict_step(self, batch, index):
            return {"forces": batch.pos, "length": batch.edge_attr[:, 0]}

    nodes = {"pos": "float64(pos)", "sort_by": "pos[:, 2]"}
    data = EventDataModule(predict=path, nodes=nodes, edges=EDGES | {"attr": ["distance"]}, batch_size=3)
    writer = PredictionWriter(tmp_path / "out.parquet", per_node=["forces"], per_edge=["length"])
    quiet_trainer(callbacks=[writer]).predict(Model(), data, return_predictions=False)
    for row, each in zip(ak.from_parquet(tmp_path / "out.parquet").to_list(), EVENTS, strict=True):
        assert row["forces"] == each["pos"].tolist()
        edges = [
            (i, j, *s)
            for i, j, s in zip(row["edge_target"], row["edge_source"], row["edge_shift"], strict=True)
        ]
        assert sorted(edges) == sorted(brute_force(*each.values(), 3))
        lengths = [np.linalg.norm(each["pos"][j] - each["pos"][i] + s @ each["cell"]) for i, j, *s in edges]
        assert row["length"] == pytest.approx(lengths, abs=1e-6)


def test_a_cell_is_never_left_out_as_a_label_would_be(path):
    data = EventDataModule(train=path, nodes={"pos": "pos"}, edges=EDGES)
    batch = data.to_batch(as_events(EVENTS))
    assert data.describe()["edges"][0]["cell"] and batch.edge_shift.dtype == batch.cell.dtype == torch.float32
    assert batch.edge_index.equal(periodic_graph(batch.pos, 3, batch.cell, ptr=batch.ptr, pbc=batch.pbc)[0])
    with pytest.raises(DataError, match='no column "cell"'):
        data.to_batch(as_events(EVENTS)[["pos", "pbc"]])


SLAB = {"pos": [[0.0, 0, 0]], "cell": np.diag([3.0, 3, 3]).tolist()}
BY_DEFAULT = {"nodes": {"pos": "pos"}, "edges": {"radius": 3.1, "cell": "cell"}}


def test_the_column_pbc_is_the_default(tmp_path):
    slabs = ak.Array([SLAB | {"pbc": [True, True, False]}, SLAB | {"pbc": [False, False, True]}])
    ak.to_parquet(slabs, tmp_path / "a.parquet")
    data = EventDataModule(test=tmp_path, **BY_DEFAULT)
    for batch in (data.preview("test"), data.to_batch(slabs), to_graphs(slabs, **BY_DEFAULT)):
        assert batch.pbc.tolist() == slabs.pbc.to_list()
        assert batch.edge_index[1].bincount().tolist() == [4, 2]
    assert "pbc" in data.describe()["inputs"]
    assert data.to_batch(ak.Array([SLAB])).num_edges == 6
    chosen = {"nodes": {"pos": "pos"}, "edges": BY_DEFAULT["edges"] | {"pbc": True}}
    assert to_graphs(slabs, **chosen).num_edges == 12


def test_the_pbc_of_an_xyz_file_or_a_definition_is_the_default(tmp_path):
    (tmp_path / "a.xyz").write_text('1\nLattice="3 0 0 0 3 0 0 0 3" pbc="T T F"\nH 0 0 0\n')
    data = EventDataModule(test=tmp_path, nodes={"pos": "positions"}, edges=BY_DEFAULT["edges"])
    assert data.preview("test").num_edges == 4
    assert to_graphs(ak.Array([SLAB]), define={"pbc": "concat(1, 0, 0)"}, **BY_DEFAULT).num_edges == 2


@pytest.mark.parametrize("regular", [False, True])
def test_a_file_without_pbc_is_periodic_along_all_axes(tmp_path, regular):
    slab = ak.Array([SLAB | {"pbc": [True, True, False]}])
    slab["pbc"] = ak.to_regular(slab.pbc) if regular else slab.pbc
    ak.to_parquet(slab, tmp_path / "a.parquet")
    ak.to_parquet(ak.Array([SLAB]), tmp_path / "b.parquet")
    batch = EventDataModule(test=tmp_path, **BY_DEFAULT).preview("test")
    assert batch.pbc.tolist() == [[True, True, False], [True, True, True]]
