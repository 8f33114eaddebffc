"""Batches reach the device whole, whatever holds them and whoever iterates."""

import contextlib
import os
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
import torch
from lightning.pytorch.utilities import CombinedLoader

from jaggraph import EventDataModule
from jaggraph._batch.device import pinned
from jaggraph._batch.view import each_tensor
from tests.loader.lightning.recorder import Recorder, quiet_trainer
from tests.reference import assert_same, random_events, write_events

NODES = {"x": ["e"], "pos": ["u", "v"]}
KINDS = {
    "graph": {"nodes": NODES},
    "named": {"nodes": {"hit": NODES}},
    "dense": {"nodes": NODES, "pad": {}},
    "named dense": {"nodes": {"hit": NODES}, "pad": {}},
}


@pytest.fixture
def path(tmp_path):
    return write_events(tmp_path / "events.parquet", random_events(np.random.default_rng(0), 12), 16)


def module(path, kind="graph", on_device=True, of=EventDataModule, **settings):
    edges = {"k": 2, "attr": ["delta"], "on_device": on_device}
    return of(train=path, test=path, edges=edges, shuffle_buffer=0, **KINDS[kind], **settings)


class Keeping(Recorder):
    def training_step(self, batch, index):
        self.trained.append(batch)

    def test_step(self, batch, index):
        self.trained.append(batch)


@pytest.mark.parametrize("kind", KINDS)
def test_batches_in_containers_are_moved_and_cast(path, kind):
    data = module(path, kind)
    data.trainer = quiet_trainer(precision="64-true")
    nested = {"a": data.preview(), "b": [data.preview(), "text"], "c": torch.nn.Linear(1, 1)}
    moved, tensors = data.transfer_batch_to_device(nested, torch.device("meta"), 0), []
    each_tensor(moved, lambda tensor: tensors.append(tensor) or tensor)
    assert len(tensors) >= 14 and all(tensor.is_meta for tensor in [*tensors, moved["c"].weight])
    assert {tensor.dtype for tensor in tensors if tensor.is_floating_point()} == {torch.float64}
    assert moved["b"][1] == "text"


@pytest.mark.parametrize("kind", KINDS)
@pytest.mark.parametrize("hold", [lambda a, b: [a, b], lambda a, b: {0: a, 1: b}], ids=["list", "dict"])
def test_combined_loaders_get_their_edges_on_the_device(path, kind, hold):
    class Combined(EventDataModule):
        def train_dataloader(self):
            table = EventDataModule(test=path, event={"y": "label"}).test_dataloader()
            return CombinedLoader(hold(super().train_dataloader(), table), "max_size_cycle")

    model = Keeping()
    quiet_trainer(max_steps=-1, max_epochs=1).fit(model, module(path, kind, of=Combined))
    assert_same(model.trained[0][0], module(path, kind, on_device=False).preview())
    assert model.trained[0][1].keys() == {"y", "entry"}


@pytest.mark.parametrize("kind", ["graph", "dense"])
@pytest.mark.parametrize("on_device", [False, True])
def test_each_view_from_augment_gets_edges(path, kind, on_device):
    def views(batch, generator):
        return {"a": batch, "b": dict(batch) if kind == "dense" else batch.clone()}

    model = Keeping()
    quiet_trainer(max_epochs=1).fit(model, module(path, kind, on_device, augment=views))
    for name in "ab":
        assert_same(model.trained[0][name], module(path, kind, on_device=False).preview())


def test_edges_wait_for_the_device_only_in_the_trainers_own_iteration(path):
    class ByHand(Keeping):
        def on_before_batch_transfer(self, batch, index):
            self.before = "edge_index" in batch
            return batch

        def training_step(self, batch, index):
            self.trained += [batch, *self.trainer.train_dataloader, *data.test_dataloader()]

    data, model = module(path), ByHand()
    quiet_trainer(max_epochs=1).fit(model, data)
    assert not model.before and len(model.trained) == 3
    for batch in model.trained:
        assert_same(batch, module(path, on_device=False).preview())


def test_a_step_that_takes_the_iterator_gets_edges(path):
    class Fetching(Keeping):
        def training_step(self, dataloader_iter):
            self.trained.append(next(dataloader_iter)[0])

    model = Fetching()
    quiet_trainer(max_epochs=1).fit(model, module(path))
    assert_same(model.trained[0], module(path, on_device=False).preview())


def test_a_trainer_that_is_later_given_only_a_loader_gets_edges(path):
    data, model, trainer = module(path), Keeping(), quiet_trainer(max_epochs=1)
    trainer.fit(model, data)
    trainer.test(model, data.test_dataloader(), verbose=False)
    assert_same(model.trained[1], module(path, on_device=False).preview())


@pytest.mark.parametrize("pad", [None, {}])
def test_float64_is_refused_by_name_on_apples_gpus(path, pad):
    data = EventDataModule(train=path, nodes={"x": "float64(e)"}, pad=pad)
    with pytest.raises(ValueError, match=r'MPS has no float64.*accelerator="cpu"'):
        data.transfer_batch_to_device(data.preview(), torch.device("mps"), 0)


@pytest.fixture
def page_locked(monkeypatch):
    """Stands in for CUDA, and lists the tensors that were asked for as pinned."""
    made, empty = [], torch.empty

    def allocate(*shape, pin_memory=False, **settings):
        tensor = empty(*shape, **settings)
        made.extend([tensor] * pin_memory)
        return tensor

    monkeypatch.setattr(torch, "empty", allocate)
    monkeypatch.setattr(torch.cuda, "device", contextlib.nullcontext)
    return made


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16, torch.bool, torch.int64])
def test_pinning_copies_tensors_of_any_strides(page_locked, dtype):
    values = torch.arange(6).reshape(2, 3).to(dtype)
    batch = {"expanded": values[:1].expand(4, 3), "turned": values.T, "one": values[1, 1], "no": values[:0]}
    copies = pinned(batch, torch.device("cuda"))
    torch.testing.assert_close(copies, batch, rtol=0, atol=0)
    assert [id(copy) for copy in copies.values()] == [id(tensor) for tensor in page_locked]


@pytest.mark.skipif(not os.path.isdir("/proc/self/task"), reason="counts threads as Linux shows them")
def test_pinning_starts_no_threads(page_locked):
    batch, threads = {"x": torch.ones(1 << 20)}, torch.get_num_threads()

    def started():
        torch.set_num_threads(4)
        before = set(os.listdir("/proc/self/task"))
        pinned(batch, torch.device("cuda"))
        return set(os.listdir("/proc/self/task")) - before

    try:
        with ThreadPoolExecutor(1) as pool:
            assert not pool.submit(started).result()
    finally:
        torch.set_num_threads(threads)
