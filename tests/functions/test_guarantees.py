"""Every guarantee holds with the user's functions: lengths, resuming, and the loop's own random numbers."""

import random
from itertools import islice

import numpy as np
import pytest
import torch
import torch_geometric.transforms as T

from tests.reference import as_rank, assert_same, entries, sized_module, write_sized


def noise():
    return random.random() + np.random.rand() + float(torch.rand(()))


def jitter(batch, generator):
    batch.x = batch.x + noise() + torch.rand((), generator=generator)
    return batch


def mark(graph):
    graph.mark = torch.tensor([noise()])
    return graph


def to_dict(batch):
    return {"x": batch.x, "mark": batch.mark, "entry": batch.entry, "drawn": torch.tensor(noise())}


FUNCTIONS = {"augment": {"all": jitter}, "graph_transform": mark, "batch_transform": to_dict}


@pytest.fixture
def file(tmp_path):
    return write_sized(tmp_path / "a.parquet", np.arange(300) % 4, row_group_size=40)


def module(file, **arguments):
    settings = {"val": 0.2, "batch_size": 16, "shuffle_buffer": 64, "num_workers": 0, "seed": 1}
    return sized_module(train=file, **settings | FUNCTIONS | arguments)


def assert_same_batches(found, expected):
    assert len(found) == len(expected)
    for ours, theirs in zip(found, expected, strict=True):
        assert_same(ours, theirs)


@pytest.mark.parametrize("kind", ["threads", "processes"])
@pytest.mark.parametrize("workers", [1, 2, 3])
def test_workers_change_nothing_and_resuming_is_exact(file, workers, kind, request):
    reference = module(file).train_dataloader()
    expected = [*reference, *reference]
    if kind == "processes":
        request.getfixturevalue("forked")

    first = module(file, num_workers=workers).train_dataloader()
    found = list(islice(first, 5))
    second = module(file, num_workers=workers).train_dataloader()
    second.load_state_dict(first.state_dict())
    assert len(second) == len(expected) // 2
    assert_same_batches([*found, *second, *second], expected)


def test_each_batch_and_epoch_and_rank_has_its_own_numbers(file):
    loaders = [as_rank(module(file), rank, 2).train_dataloader() for rank in range(2)]
    batches = [batch for loader in loaders for _ in range(2) for batch in loader]
    assert len({float(batch["drawn"]) for batch in batches}) == len(batches) == 28
    marks = torch.cat([batch["mark"] for batch in batches])
    assert len(marks.unique()) > 0.99 * len(marks)


def test_the_three_generators_and_the_three_steps_are_unrelated(file):
    draws = []

    def draw(value, generator=None):
        draws.extend([random.random(), np.random.rand(), float(torch.rand((), dtype=torch.float64))])
        if generator is not None:
            draws.append(float(torch.rand((), generator=generator, dtype=torch.float64)))
        return value

    module(file, augment=draw, graph_transform=draw, batch_transform=draw, batch_size=1).preview()
    assert len(set(draws)) == len(draws) >= 10


@pytest.mark.parametrize("workers", [0, 2])
def test_evaluation_draws_the_same_in_every_epoch_and_gives_each_event_once(file, workers, forked):
    loader = module(file, num_workers=workers).val_dataloader()
    first = list(loader)
    assert_same_batches(list(loader), first)
    assert entries(first) == entries(sized_module(train=file, val=0.2, batch_size=16).val_dataloader())


@pytest.mark.parametrize("workers", [0, 2])
def test_the_loops_own_generators_are_not_disturbed(file, workers):
    def seed():
        random.seed(5)
        np.random.seed(5)
        torch.manual_seed(5)

    data = module(file, num_workers=workers)
    loader = data.train_dataloader()
    seed()
    expected = [noise() for _ in range(len(loader) + 1)]
    seed()
    found = [noise() for _ in loader]
    data.preview()
    loader.dataset[3]
    assert [*found, noise()] == expected


def test_pygs_random_transform_resumes_exactly(file):
    def loader():
        nodes = {"pos": ["e", "e + 1"]}
        functions = {
            "augment": T.RandomRotate(90),
            "graph_transform": T.RandomJitter(0.1),
            "batch_transform": None,
        }
        return module(file, nodes=nodes, **functions).train_dataloader()

    first = loader()
    expected = list(loader())
    found = list(islice(first, 7))
    second = loader()
    second.load_state_dict(first.state_dict())
    assert_same_batches([*found, *second], expected)


@pytest.mark.parametrize("world", [1, 3])
@pytest.mark.parametrize("settings", [{}, {"epoch_size": 100}, {"shuffle_buffer": 0}])
def test_drop_last_gives_full_batches_in_training_and_every_event_in_evaluation(file, world, settings):
    modules = [
        as_rank(module(file, drop_last=True, batch_size=13, **settings), rank, world) for rank in range(world)
    ]
    trained = []
    for data in modules:
        loader = data.train_dataloader()
        batches = entries(loader)
        assert len(batches) == len(loader) == settings.get("epoch_size", len(loader.dataset)) // (13 * world)
        assert {len(batch) for batch in batches} == {13}
        trained += [entry for batch in batches for entry in batch]
    assert len(set(trained)) == len(trained)
    validated = [entry for data in modules for batch in entries(data.val_dataloader()) for entry in batch]
    assert len(validated) == len(set(validated) - set(trained)) == 300 - len(loader.dataset)


def test_drop_last_leaves_out_other_events_in_each_epoch(file):
    loader = module(file, val=None, drop_last=True, batch_size=32).train_dataloader()
    seen = {entry for _ in range(4) for batch in entries(loader) for entry in batch}
    assert seen == set(range(300))


@pytest.mark.parametrize(("before", "after"), [(False, True), (True, False), (True, True)])
def test_drop_last_may_change_in_the_middle_of_an_epoch(file, before, after):
    first = module(file, drop_last=before, batch_size=13).train_dataloader()
    done = entries(islice(first, 4))
    second = module(file, drop_last=after, batch_size=13).train_dataloader()
    second.load_state_dict(first.state_dict())
    rest = entries(second)
    trained = [entry for batch in done + rest for entry in batch]
    assert len(set(trained)) == len(trained) >= len(second.dataset) - 12
    assert not after or {len(batch) for batch in rest} == {13}


def test_drop_last_that_cannot_work_is_an_error(file):
    with pytest.raises(ValueError, match=r"drop_last leaves no batch.*takes 301"):
        len(module(file, drop_last=True, batch_size=301).train_dataloader())
    with pytest.raises(ValueError, match="drop_last needs batch_size"):
        module(file, drop_last=True, batch_size=None, node_budget=50)


def test_each_split_may_have_its_own_batch_size(file):
    data = module(file, test=0.1, batch_size={"val": 7, "all": 20})
    loaders = [data.train_dataloader(), data.val_dataloader(), data.test_dataloader()]
    assert [loader.batch_size for loader in loaders] == [20, 7, 20]
    assert [len(entries(loader)[0]) for loader in loaders] == [20, 7, 20]
    data.batch_size = 30  # as the Tuner does
    assert [len(entries(loader)[0]) for loader in loaders] == [30, 7, 20]
    assert data.hparams["batch_size"] == {"val": 7, "all": 20, "train": 30}
    with pytest.raises(ValueError, match=r'batch_size: there is no split "valid". Did you mean "val"'):
        module(file, batch_size={"valid": 3})
