from pathlib import Path

import awkward as ak
import numpy as np
import pytest
from omegaconf import OmegaConf

from jaggraph import Edges, EventDataModule, Nodes, Pad

NODES = {"x": ["e"], "pos": ["u", "v"]}


@pytest.mark.parametrize(
    ("arguments", "reason"),
    [
        ({"nodes": {"x": "e", "limt": 3}}, 'unknown key "limt". Did you mean "limit"'),
        ({"nodes": {"x": "e", "limit": 0}}, "nodes.limit"),
        ({"nodes": {}}, "at least one of x, pos and extra"),
        ({"nodes": {"x": "e"}, "edges": {"k": 2}}, "needs pos"),
        ({"edges": {"k": 2}, "nodes": None}, "edges needs nodes"),
        ({"edges": {"radius": 1, "cell": "cell"}, "pad": {}}, "need k"),
        ({"edges": {"k": 1, "undirected": True}, "pad": {}}, "cannot be undirected"),
        ({"edges": {"k": 1, "undirected": True}, "pad": {}}, "cannot be undirected"),
        ({"nodes": {"a": NODES}, "edges": {"r": {"target": "b"}}}, 'no collection "b"'),
        ({"pad": {"value": {"z": 1}}}, 'no tensor "z"'),
        ({"event": {"ptr": "id"}}, "reserved"),
        ({"event": {"event_index": "id"}}, "PyG would increment"),
        ({"event": {"num_graphs": "id"}}, "meaning in PyG"),
        ({"event": {"x": "id"}}, "used twice"),
        ({"event": {"weight": "id"}, "reweight": {"by": "label"}}, "used twice"),
        ({"batch_size": 2, "node_budget": 9}, "not both"),
        ({"batch_size": 0}, "batch_size"),
        ({"nodes": None, "node_budget": 9}, "needs nodes"),
        ({"missing": "drop"}, "missing"),
        ({"val": 1}, "fraction"),
        ({"val": 0.5, "test": 0.5}, "leave nothing"),
        ({"predict": 0.1}, "only val and test"),
        ({"train": None, "val": 0.1}, "train, which is not set"),
        ({"train": None}, "at least one of train"),
        ({"train": np.zeros(3)}, "not this ndarray"),
        ({"mix": {"a": 1}}, 'no named group "a"'),
        ({"train": {"a": "f", "b": "g"}, "mix": {"a": 1}}, 'group "b" a share'),
        ({"transform": divmod}, "must be a function of awkward events"),
        ({"augment": "flip"}, "must be a function"),
    ],
)
def test_bad_arguments_are_refused_before_any_file_is_opened(arguments, reason):
    with pytest.raises(ValueError, match=reason):
        EventDataModule(**{"train": "never-opened", "nodes": NODES} | arguments)


def test_models_dicts_and_hydra_configs_mean_the_same():
    given = {"nodes": NODES | {"cut": None}, "edges": {"k": 3}, "pad": {}, "train": ["f"], "seed": 2}
    modules = [
        EventDataModule(**given),
        EventDataModule(**OmegaConf.create(given)),
        EventDataModule(train=Path("f"), nodes=Nodes(**NODES), edges=Edges(k=3), pad=Pad(), seed=np.int64(2)),
    ]
    assert len({repr(module) for module in modules}) == 1


def test_settings_are_frozen():
    with pytest.raises(ValueError, match="frozen"):
        Edges().k = 3


def test_extra_alone_is_the_field_of_edges_and_not_a_relation():
    events, nodes = ak.Array({"z": [[1.0, 3.0]]}), {"x": ["z"], "pos": ["z"]}
    edges = {"extra": {"rise": "target(z) - source(z)", "both": ["source(z)", "target(z)"]}}
    batch = EventDataModule(val=events, nodes=nodes, edges=edges).preview("val")
    assert (batch.rise.tolist(), batch.both.tolist()) == ([-2, 2], [[3, 1], [1, 3]])
    named = EventDataModule(val=events, nodes={"hit": nodes}, edges={"extra": {"k": 1}}).preview("val")
    assert named.edge_types == [("hit", "extra", "hit")]
