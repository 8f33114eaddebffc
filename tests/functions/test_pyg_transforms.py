"""With `graph_transform`, a batch is `Batch.from_data_list` of what each of PyG's transforms gives."""

import random
import warnings
from functools import partial

import awkward as ak
import numpy as np
import pytest
import scipy.sparse.linalg
import torch
import torch_geometric.transforms as T
from torch_geometric.data import Batch, Data, HeteroData

from jaggraph import EventDataModule
from tests.reference import assert_same, edge_index

SIZES = [7, 0, 9, 1, 6, 2, 0, 12]
K = 3
RNG = np.random.default_rng(0)
POINTS = [RNG.normal(size=(size, 3)).astype(np.float32) for size in SIZES]
FEATURES = [RNG.uniform(size=(size, 4)).astype(np.float32) for size in SIZES]
EVENTS = ak.Array(
    {
        "id": range(len(SIZES)),
        "p": ak.unflatten(np.concatenate(POINTS), SIZES),
        "f": ak.unflatten(np.concatenate(FEATURES), SIZES),
    }
)


def plain_graph(number):
    """What a PyG data set would hold for an event."""
    pos = POINTS[number]
    return Data(
        x=torch.from_numpy(FEATURES[number].copy()),
        pos=torch.from_numpy(pos.copy()),
        edge_index=edge_index(pos.tolist(), pos.tolist(), k=K),
        y=torch.tensor([number % 3]),
        entry=torch.tensor([number]),
    )


def plain_hetero_graph(number):
    hits = POINTS[number]
    tracks = hits[:2]
    graph = HeteroData()
    graph["hit"].x = torch.from_numpy(FEATURES[number].copy())
    graph["hit"].pos = torch.from_numpy(hits.copy())
    graph["track"].x = torch.from_numpy(FEATURES[number][:2].copy())
    graph["track"].pos = torch.from_numpy(tracks.copy())
    graph["hit", "near", "hit"].edge_index = edge_index(hits.tolist(), hits.tolist(), k=K)
    graph["hit", "on", "track"].edge_index = edge_index(hits.tolist(), tracks.tolist(), within=False, k=K)
    graph.y = torch.tensor([number % 3])
    graph.entry = torch.tensor([number])
    return graph


NODES = {"x": "f", "pos": "p"}
ONE_COLLECTION = {"nodes": NODES, "edges": {"k": K}}
TWO_COLLECTIONS = {
    "nodes": {"hit": NODES, "track": NODES | {"limit": 2}},
    "edges": {"near": {"k": K, "target": "hit"}, "on": {"k": K, "source": "hit", "target": "track"}},
}


def setting(**makers):
    """A step that gives a graph the attributes that some transform needs."""
    return lambda graph: graph.update({name: make(graph) for name, make in makers.items()})


def faces(graph):
    return (torch.arange(graph.num_nodes) + torch.arange(3)[:, None]) % max(graph.num_nodes, 1)


IN_2D = setting(pos=lambda graph: graph.pos[:, :2])
WITH_FACES = setting(face=faces)
WITH_NODE_LABELS = setting(y=lambda graph: torch.arange(graph.num_nodes) % 3)
WITH_MASK = setting(train_mask=lambda graph: torch.arange(graph.num_nodes) % 2 == 0)

# Each name, with the steps that try it
TRANSFORMS = {
    "AddLaplacianEigenvectorPE": [T.ToUndirected(), T.AddLaplacianEigenvectorPE(2, is_undirected=True)],
    "AddRandomWalkPE": [T.AddRandomWalkPE(4)],
    "AddRemainingSelfLoops": [T.AddRemainingSelfLoops()],
    "AddSelfLoops": [T.AddSelfLoops()],
    "Cartesian": [T.Cartesian()],
    "Center": [T.Center()],
    "Compose": [T.Compose([T.Center(), T.Distance()])],
    "Constant": [T.Constant(2.0)],
    "Delaunay": [IN_2D, T.Delaunay()],
    "Distance": [T.Distance()],
    "FaceToEdge": [WITH_FACES, T.FaceToEdge()],
    "FeaturePropagation": [lambda graph: T.FeaturePropagation(graph.x > 0.7, num_iterations=3)(graph)],
    "FixedPoints": [T.FixedPoints(5)],
    "GCNNorm": [T.GCNNorm()],
    "GDC": [T.GDC(sparsification_kwargs={"method": "topk", "k": 2, "dim": 0})],
    "GenerateMeshNormals": [WITH_FACES, T.GenerateMeshNormals()],
    "HalfHop": [T.HalfHop(p=0.5)],
    "IndexToMask": [setting(train_index=lambda graph: torch.arange(0, graph.num_nodes, 2)), T.IndexToMask()],
    "LaplacianLambdaMax": [T.LaplacianLambdaMax("sym")],
    "LargestConnectedComponents": [T.LargestConnectedComponents()],
    "LineGraph": [T.LineGraph(force_directed=True)],
    "LinearTransformation": [T.LinearTransformation(torch.arange(9.0).view(3, 3))],
    "LocalCartesian": [T.LocalCartesian()],
    "LocalDegreeProfile": [T.LocalDegreeProfile()],
    "MaskToIndex": [WITH_MASK, T.MaskToIndex()],
    "NodePropertySplit": [T.NodePropertySplit("popularity", [0.2] * 5)],
    "NormalizeFeatures": [T.NormalizeFeatures()],
    "NormalizeRotation": [T.NormalizeRotation()],
    "NormalizeScale": [T.NormalizeScale()],
    "OneHotDegree": [T.OneHotDegree(12)],
    "Pad": [T.Pad(12, 40)],
    "PointPairFeatures": [
        setting(normal=lambda graph: graph.x[:, :3]),
        setting(norm=lambda graph: graph.x[:, :3]),
        T.PointPairFeatures(),
    ],
    "Polar": [IN_2D, T.Polar()],
    "RandomFlip": [T.RandomFlip(0)],
    "RandomJitter": [T.RandomJitter(0.1)],
    "RandomLinkSplit": [T.RandomLinkSplit(num_val=0.2, num_test=0.2)],
    "RandomNodeSplit": [WITH_NODE_LABELS, T.RandomNodeSplit(num_val=0.2, num_test=0.2)],
    "RandomRotate": [T.RandomRotate(90)],
    "RandomScale": [T.RandomScale((0.5, 2))],
    "RandomShear": [T.RandomShear(0.3)],
    "RemoveDuplicatedEdges": [T.RemoveDuplicatedEdges()],
    "RemoveIsolatedNodes": [T.RemoveIsolatedNodes()],
    "RemoveSelfLoops": [T.AddSelfLoops(), T.RemoveSelfLoops()],
    "RemoveTrainingClasses": [WITH_NODE_LABELS, WITH_MASK, T.RemoveTrainingClasses([0])],
    "RootedEgoNets": [T.RootedEgoNets(1)],
    "SIGN": [T.SIGN(2)],
    "SVDFeatureReduction": [T.SVDFeatureReduction(2)],
    "SamplePoints": [WITH_FACES, T.SamplePoints(5)],
    "Spherical": [T.Spherical()],
    "TargetIndegree": [T.TargetIndegree()],
    "ToDense": [T.ToDense(12)],
    "ToDevice": [T.ToDevice("cpu")],
    "ToSparseTensor": [T.ToSparseTensor(layout=torch.sparse_coo)],
    "ToUndirected": [T.ToUndirected()],
    "TwoHop": [T.TwoHop()],
    "VirtualNode": [T.VirtualNode()],
}
METAPATHS = [[("hit", "near", "hit"), ("hit", "on", "track")]]
HETERO_TRANSFORMS = {
    "AddMetaPaths": [T.AddMetaPaths(METAPATHS)],
    "AddRandomMetaPaths": [T.AddRandomMetaPaths(METAPATHS)],
    "RandomLinkSplit": [T.RandomLinkSplit(0.2, 0.2, edge_types=("hit", "near", "hit"))],
}
FOR_BOTH = """AddRemainingSelfLoops AddSelfLoops Center Constant NormalizeFeatures Pad RemoveDuplicatedEdges
    RemoveIsolatedNodes RemoveSelfLoops ToDevice ToSparseTensor ToUndirected"""
HETERO_TRANSFORMS |= {name: TRANSFORMS[name] for name in FOR_BOTH.split()}
NEED_PYG_LIB = {"GridSampling", "KNNGraph", "RadiusGraph", "RootedRWSubgraph"}
# A base class, a filter, one that takes an image, and one that needs a trained model
NOT_OF_A_GRAPH = {"BaseTransform", "ComposeFilters", "ToSLIC", "AddGPSE"}


def test_no_transform_is_left_out():
    assert {*TRANSFORMS, *HETERO_TRANSFORMS, *NEED_PYG_LIB, *NOT_OF_A_GRAPH} >= set(T.__all__)


def seed_by_entry(graph):
    """So that the reference draws the same numbers."""
    seed = int(graph.entry)
    random.seed(seed)
    np.random.seed(seed)
    torch.manual_seed(seed)
    return graph


@pytest.fixture(autouse=True)
def _seeded_eigensolver(monkeypatch):
    """SciPy starts from a vector that it draws from a generator of its own, which no global seed reaches."""
    monkeypatch.setattr(scipy.sparse.linalg, "eigs", partial(scipy.sparse.linalg.eigs, rng=0))


def as_dense(value):
    """Tensors of any layout can then be compared."""
    return value.apply(lambda tensor: tensor.to_dense()) if hasattr(value, "apply") else value


CASES = [pytest.param(steps, ONE_COLLECTION, plain_graph, id=name) for name, steps in TRANSFORMS.items()] + [
    pytest.param(steps, TWO_COLLECTIONS, plain_hetero_graph, id=f"hetero {name}")
    for name, steps in HETERO_TRANSFORMS.items()
]


@pytest.mark.parametrize(("steps", "settings", "graph_of"), CASES)
def test_a_batch_is_pygs_own(steps, settings, graph_of):
    warnings.simplefilter("ignore")
    steps = [seed_by_entry, *steps]

    def module(numbers):
        cut = " or ".join(f"id == {number}" for number in numbers)
        return EventDataModule(
            test=EVENTS, event={"y": "id % 3"}, cut=cut, graph_transform=steps, num_workers=0, **settings
        )

    results = {}
    for number in range(len(SIZES)):
        try:
            results[number] = T.Compose(steps)(graph_of(number))
        except Exception as error:  # Many transforms cannot take a graph with no nodes.
            with pytest.raises(type(error), match=f"graph_transform was given the graph of entry {number}:"):
                module([number]).preview("test")
    assert len(results) >= 4

    # Some give a small graph other attributes or widths, which PyG cannot put into one batch.
    numbers = [number for number in results if can_share_a_batch(results[0], results[number])]
    assert len(numbers) >= 4
    found = module(numbers).preview("test")
    expected = [results[number] for number in numbers]
    if isinstance(expected[0], tuple):
        for part, of_graphs in zip(found, zip(*expected, strict=True), strict=True):
            assert_same(part, Batch.from_data_list(of_graphs))
    else:
        assert_same(as_dense(found), as_dense(Batch.from_data_list(expected)), tolerance=1e-6)


def can_share_a_batch(first, other):
    if isinstance(first, tuple):
        return all(map(can_share_a_batch, first, other))
    try:
        Batch.from_data_list([first, other])
    except (RuntimeError, LookupError):
        return False
    return True


@pytest.mark.parametrize("name", ["Center", "RandomRotate", "NormalizeScale"])
def test_a_transform_as_augment_runs_on_each_graph_before_the_edges(name):
    steps = T.Compose([seed_by_entry, *TRANSFORMS[name]])
    numbers = [number for number, size in enumerate(SIZES) if size > 1]
    data = EventDataModule(
        EVENTS,
        event={"y": "id % 3"},
        cut="count(p[:, 0]) > 1",
        augment=steps,
        shuffle_buffer=0,
        **ONE_COLLECTION,
    )
    expected = [steps(plain_graph(number)) for number in numbers]
    for graph in expected:
        graph.edge_index = edge_index(graph.pos.tolist(), graph.pos.tolist(), k=K)
    assert_same(data.preview(), Batch.from_data_list(expected))
