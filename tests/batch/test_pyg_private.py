"""The private parts of PyG that `_batch/graphs.py` uses. A failure here means that PyG has changed."""

import awkward as ak
import pytest
import torch
from torch_geometric.data import Batch, Data, HeteroData

from jaggraph import EventDataModule, to_graphs
from tests.reference import assert_same

GRAPH = {"x": torch.zeros(2), "edge_index": torch.tensor([[0], [1]])}


@pytest.mark.parametrize("name", ["_slice_dict", "_inc_dict"])
def test_pyg_keeps_a_table_by_tensor_name_on_the_host(name):
    table = getattr(Batch.from_data_list([Data(**GRAPH)] * 2).to("meta"), name)
    assert table["edge_index"].tolist() == {"_slice_dict": [0, 1, 2], "_inc_dict": [0, 2]}[name]


def test_pyg_keeps_num_graphs_and_num_nodes_under_private_names():
    batch = Batch.from_data_list([Data(num_nodes=2), Data(num_nodes=3)])
    assert (batch._num_graphs, batch._store._num_nodes) == (2, [2, 3])


def test_pyg_keeps_tensors_in_the_mapping_of_a_store():
    assert Data(**GRAPH)._store._mapping.keys() == GRAPH.keys()
    assert HeteroData(y=1)._global_store._mapping == {"y": 1}


@pytest.mark.parametrize("named", [False, True])
def test_a_batch_that_is_put_together_has_all_that_pygs_constructors_give(named):
    ours = to_graphs(ak.Array({"a": [[1.0]]}), {"hits": {"x": "a"}} if named else {"x": "a"})
    graph = HeteroData(hits={"x": GRAPH["x"]}) if named else Data(x=GRAPH["x"])
    theirs = Batch.from_data_list([graph])
    assert vars(ours).keys() == vars(theirs).keys()
    for store, other in zip(ours.stores, theirs.stores, strict=True):
        assert (type(store), vars(store).keys()) == (type(other), vars(other).keys())
        assert store._parent() is ours


class Shifted(Data):
    def __inc__(self, key, *_):
        return 10


@pytest.mark.parametrize(
    "graph",
    [
        Data(**GRAPH, y=torch.ones(1, 3)),
        Data(num_nodes=3, edge_index=GRAPH["edge_index"]),
        Data(node_kind=torch.ones(0), edge_index=torch.zeros(2, 0, dtype=torch.int64)),
        Data(y=torch.ones(1)),
        Data(**GRAPH, y=torch.tensor(1.0)),
        Data(**GRAPH, name="a"),
        Data(**GRAPH, ptr=torch.tensor([0, 2])),
        Data(**GRAPH, face=torch.tensor([[0], [1], [0]]), root_index=torch.tensor([1])),
        Shifted(**GRAPH),
    ],
)
def test_graphs_are_joined_as_pyg_joins_them(graph):
    events = ak.Array({"a": [[1.0]] * 3})
    ours = EventDataModule(events, nodes=["a"], graph_transform=lambda _: graph.clone()).preview()
    theirs = Batch.from_data_list([graph] * 3)
    assert_same(ours, theirs)
    assert list(ours._store) == list(theirs._store)
    assert (vars(ours).keys(), vars(ours._store).keys()) == (vars(theirs).keys(), vars(theirs._store).keys())
