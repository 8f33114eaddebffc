"""Where `augment`, `graph_transform` and `batch_transform` run, and what they may and may not do."""

import traceback
from dataclasses import dataclass
from functools import partial, wraps

import awkward as ak
import numpy as np
import pytest
import torch
import torch_geometric.transforms as T
from lightning.pytorch import LightningModule, Trainer
from torch_geometric.data import Batch, Data

from jaggraph import EventDataModule, packed
from jaggraph.models import EventModel
from tests.loader.lightning.recorder import Mean
from tests.reference import assert_same, write_sized

SPLITS = ("train", "val", "test", "predict")
ARGUMENTS = ("augment", "graph_transform", "batch_transform")
QUIET = {"logger": False, "enable_progress_bar": False, "enable_model_summary": False, "accelerator": "cpu"}


@pytest.fixture
def module(tmp_path):
    files = {
        name: write_sized(tmp_path / f"{name}.parquet", [2, 3, 4] * 4, first=100 * number)
        for number, name in enumerate(SPLITS)
    }
    settings = {
        "nodes": {"x": ["e"], "pos": ["e + local_index(e)"]},
        "event": {"y": "id % 2"},
        "batch_size": 4,
    }
    return partial(EventDataModule, **files, **settings, shuffle_buffer=0, num_workers=0)


def times(factor):
    return lambda graph: graph.update({"x": graph.x * factor})


def plus(term):
    return lambda graph: graph.update({"x": graph.x + term})


def first_values(data):
    return [float(next(iter(getattr(data, f"{split}_dataloader")())).x[0]) for split in SPLITS]


@pytest.mark.parametrize("argument", ARGUMENTS)
def test_which_splits_a_function_runs_on(module, argument):
    bare = [1, 100, 200, 300] if argument == "augment" else [1, 101, 201, 301]
    assert first_values(module(**{argument: plus(1)})) == bare
    assert first_values(module(**{argument: {"val": plus(1), "test": None}})) == [0, 101, 200, 300]
    assert first_values(module(**{argument: {"all": plus(1), "val": times(2)}})) == [1, 202, 201, 301]
    assert first_values(module(**{argument: {"val": [times(2), plus(5)], "all": plus(1)}})) == [
        1,
        206,
        201,
        301,
    ]


def test_the_steps_come_in_order(module):
    seen = []

    def note(name):
        return lambda value: seen.append((name, type(value).__name__, "edge_index" in value)) or value

    data = module(edges={"k": 1}, batch_size=2, **{name: note(name) for name in ARGUMENTS})
    data.preview(entries=[0, 1])
    assert seen == [*[("graph_transform", "Data", True)] * 2, ("batch_transform", "DataBatch", True)]
    seen.clear()
    next(iter(data.train_dataloader()))
    assert seen[0] == ("augment", "DataBatch", False)


def test_preview_and_to_batch_give_what_the_loader_does(module):
    data = module(edges={"k": 2}, graph_transform=T.Distance(), batch_transform=lambda b: (b.edge_attr, b.y))
    expected = next(iter(data.predict_dataloader()))
    events = ak.from_parquet(data.hparams["predict"])[:4]
    for found in (data.preview("predict"), data.preview("predict", [0, 1, 2, 3]), data.to_batch(events)):
        assert type(found) is tuple
        assert_same(dict(enumerate(found)), dict(enumerate(expected)))


def test_each_view_of_augment_goes_through_graph_transform(module):
    data = module(augment=lambda b: {"a": b, "b": [plus(1)(b.clone())]}, graph_transform=times(2))
    views = data.preview()
    assert_same(views["b"][0].x, views["a"].x + 2)


@pytest.mark.parametrize("named", [False, True])
def test_what_augment_adds_is_kept(module, named):
    def augment(batch):
        nodes = batch["hit"] if named else batch
        nodes.noise = nodes.x + 1
        batch.flipped = batch.y > 0
        batch.angle = 0.5
        return batch

    def check(graph):
        nodes = graph["hit"] if named else graph
        assert torch.equal(nodes.noise, nodes.x + 1) and torch.equal(graph.flipped, graph.y > 0)
        return graph

    nodes = {"x": ["e"], "pos": "e"}
    settings = {"nodes": {"hit": nodes} if named else nodes, "edges": {"k": 1}, "augment": augment}
    found = module(graph_transform=check, **settings).preview()
    assert_same(found.to_dict(), module(**settings).preview().to_dict())


def test_graph_transform_may_give_two_views_or_another_class(module, forked):
    class Pair(Data):
        def __inc__(self, key, value, *args, **kwargs):
            return 10 if key == "tag" else super().__inc__(key, value, *args, **kwargs)

    def views(graph):
        return {"plain": graph, "pair": Pair(x=graph.x, tag=torch.tensor([1]))}

    batch = next(iter(module(graph_transform=views, num_workers=2).val_dataloader()))
    assert isinstance(batch["pair"], Pair)
    assert batch["pair"].tag.tolist() == [1, 11, 21, 31]
    assert_same(batch["plain"], module().preview("val"))


def test_num_features_and_for_data_see_the_result_of_graph_transform(module):
    data = module(edges={"k": 2}, graph_transform=[T.AddRandomWalkPE(3, attr_name=None), T.Distance()])
    assert (data.num_features, data.feature_names) == (4, ["e"])
    model = EventModel.for_data(data, outputs=2)
    assert (model.hparams["num_features"], model.hparams["edge_features"]) == (4, 1)
    named = module(nodes={"hit": {"x": ["e"]}, "bare": {"pos": "e"}}, graph_transform=T.Constant())
    assert named.num_features == {"hit": 2, "bare": 1}
    assert named.feature_names == {"hit": ["e"], "bare": []}


def test_feature_names_has_a_name_for_each_column():
    events = ak.Array({"p": [[[1.0, 2.0, 3.0]]], "e": [[1.0]]})
    assert EventDataModule(events, nodes={"x": ["log(e)", "p"]}).feature_names == [
        "log(e)",
        "p[0]",
        "p[1]",
        "p[2]",
    ]


def test_fixed_shapes_pads_the_result_of_graph_transform(module):
    settings = {"batch_size": None, "node_budget": 12, "edges": {"k": 2}, "graph_transform": T.Distance()}
    padded = list(module(fixed_shapes=True, **settings).val_dataloader())
    assert (
        len({batch.edge_attr.shape for batch in padded}) == len({packed(batch)[1] for batch in padded}) == 1
    )
    real = torch.cat([batch.edge_attr[batch.edge_mask] for batch in padded])
    assert_same(real, torch.cat([batch.edge_attr for batch in module(**settings).val_dataloader()]))

    def tripled(graph):
        return graph.update({"edge_index": graph.edge_index.repeat(1, 3)})

    with pytest.raises(ValueError, match="graph_transform added more edges than fixed_shapes has room for"):
        module(fixed_shapes=True, **settings | {"graph_transform": tripled}).preview()


@dataclass
class OwnBatch:
    x: torch.Tensor

    def to(self, *args, **kwargs):
        return OwnBatch(self.x.to(*args, **kwargs))


@pytest.mark.parametrize("precision", ["32-true", "bf16-true"])
def test_a_trainer_gets_a_tuple(module, precision, forked):
    class Model(LightningModule):
        def predict_step(self, batch):
            (inputs, own), name = batch
            return inputs["x"].dtype, type(own), name

    data = module(batch_transform=lambda b: (({"x": b.x}, OwnBatch(b.y)), "text"), num_workers=1)
    found = Trainer(precision=precision, **QUIET).predict(Model(), datamodule=data)
    assert set(map(tuple, found)) == {
        (torch.float32 if "32" in precision else torch.bfloat16, OwnBatch, "text")
    }


# Errors


def failing_line(value):
    return {}["absent"]


@pytest.mark.parametrize("workers", [0, 2])
@pytest.mark.parametrize("argument", ARGUMENTS)
def test_an_error_names_the_argument_and_the_batch_and_keeps_the_traceback(module, argument, workers, forked):
    with pytest.raises(KeyError, match=f"{argument} failed on the batch of the entries 0, 1, 2, 3") as caught:
        next(iter(module(num_workers=workers, **{argument: failing_line}).train_dataloader()))
    assert 'return {}["absent"]' in "".join(traceback.format_exception(caught.value))


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ({"augment": lambda b: None}, "augment must return the batch"),
        ({"augment": lambda b: b.x, "edges": {"k": 1}}, "it returned Tensor.*use batch_transform"),
        ({"augment": [lambda b: [b, b], lambda b: b]}, "only the last may return anything but the batch"),
        ({"augment": T.Distance(), "edges": {"k": 1}}, "augment runs before the edges"),
        ({"graph_transform": lambda g: None}, "for entry 0 it returned NoneType"),
        ({"graph_transform": lambda g: (g, g.y)}, "it returned tuple.*use batch_transform"),
        ({"graph_transform": lambda g: g.update({"a": 1}) if g.y else g}, 'only some have "a"'),
        ({"graph_transform": lambda g: [g] * g.num_nodes}, "only some have the item 2"),
        ({"graph_transform": lambda g: g.update({"a": torch.eye(g.num_nodes)})}, "graph_transform failed on"),
        ({"batch_transform": lambda b: None}, "batch_transform returned None"),
    ],
)
def test_a_wrong_result_is_an_error(module, arguments, message):
    with pytest.raises((ValueError, RuntimeError, AssertionError), match=f"(?s){message}") as caught:
        module(**arguments).preview()
    assert "the batch of the entries 0, 1, 2, 3" in "".join(traceback.format_exception_only(caught.value))


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ({"graph_transform": "Distance"}, "graph_transform must be a function of a graph, not this str"),
        ({"graph_transform": T.Distance}, r"is a class. Pass an instance, as in Distance\(...\)"),
        ({"augment": T.Center}, "is a class"),
        ({"graph_transform": lambda graph, k: graph}, r"its parameters are \(graph, k\)"),
        ({"augment": lambda: None}, "augment must be a function of a batch"),
        ({"batch_transform": {"valid": abs}}, 'batch_transform: there is no split "valid"'),
        ({"batch_transform": {"val": 3}}, "batch_transform.val must be a function"),
        ({"batch_transform": {"_target_": "a.b"}}, "hydra.utils.instantiate"),
        ({"batch_transform": T.Distance()}, "Pass it as graph_transform"),
        ({"transform": T.Compose([])}, "transform is a PyG transform.*graph_transform"),
        ({"transform": [T.Center()]}, "transform is a PyG transform.*graph_transform"),
        ({"edges": T.KNNGraph(3)}, "edges is a PyG transform.*graph_transform"),
        ({"graph_transform": T.Center(), "pad": {}}, "graph_transform needs graphs.*Unset pad"),
        ({"augment": T.Center(), "nodes": None}, "a PyG transform as augment needs graphs.*Set nodes"),
        (
            {"graph_transform": T.Center(), "edges": {"k": 1, "on_device": True}},
            "cannot go with edges.on_device",
        ),
        (
            {"batch_transform": {"val": abs}, "edges": {"k": 1, "on_device": True}},
            "cannot go with edges.on_dev",
        ),
    ],
)
def test_what_cannot_work_is_refused_in_the_constructor(module, arguments, message):
    with pytest.raises(ValueError, match=message):
        module(**arguments)


# Checkpoints


def checkpoint_of(data, folder):
    trainer = Trainer(max_steps=1, enable_checkpointing=False, limit_val_batches=0, **QUIET)
    trainer.fit(Mean(), datamodule=data)
    trainer.save_checkpoint(folder / "a.ckpt")
    torch.load(folder / "a.ckpt", weights_only=True)
    return folder / "a.ckpt"


@pytest.mark.parametrize("argument", ["graph_transform", "batch_transform"])
def test_a_checkpoint_asks_for_a_function_again(module, argument, tmp_path):
    path = checkpoint_of(module(**{argument: plus(1)}), tmp_path)
    with pytest.raises(ValueError, match=f"trained with {argument}, which is never saved"):
        EventDataModule.load_from_checkpoint(path)
    assert first_values(EventDataModule.load_from_checkpoint(path, **{argument: plus(1)})) == [
        1,
        101,
        201,
        301,
    ]
    assert first_values(EventDataModule.load_from_checkpoint(path, **{argument: False})) == [0, 100, 200, 300]


@pytest.mark.parametrize("argument", ARGUMENTS)
def test_only_the_splits_that_had_a_function_ask_for_it(module, argument, tmp_path):
    path = checkpoint_of(module(**{argument: {"val": plus(1), "predict": plus(1)}}), tmp_path)
    data = EventDataModule.load_from_checkpoint(path)
    assert isinstance(next(iter(data.test_dataloader())), Batch)
    assert data.state_dict()["functions"] == {argument: ["val", "predict"]}
    for use in (data.val_dataloader, partial(data.to_batch, ak.Array({"e": [[1.0]]}))):
        with pytest.raises(ValueError, match=f"pass {argument}=... again"):
            use()


def test_overfit_batches_leaves_the_loader_as_it_is(module):
    trainer = Trainer(max_epochs=2, overfit_batches=2, enable_checkpointing=False, **QUIET)
    trainer.fit(Mean(), datamodule=module())
    assert trainer.global_step == 4


def given_seed(function):
    @wraps(function)
    def wrapper(*arguments):
        return function(*arguments, 7)

    return wrapper


@pytest.mark.parametrize(
    ("augment", "expected"),
    [
        (lambda batch, sigma=0.1: {"second": sigma}, float),
        (lambda batch, generator=None: {"second": generator}, torch.Generator),
        (lambda *arguments: {"second": arguments[-1]}, torch.Generator),
        (torch.no_grad()(lambda batch: {"second": 1}), int),
        (torch.no_grad()(lambda batch, generator: {"second": generator}), torch.Generator),
        (given_seed(lambda batch, generator, seed: {"second": generator}), torch.Generator),
    ],
)
def test_augment_gets_a_generator_only_if_it_has_a_place_for_one(augment, expected):
    data = EventDataModule({"e": np.ones(3)}, event={"e": "e"}, augment=augment)
    assert type(next(iter(data.train_dataloader()))["second"]) is expected
