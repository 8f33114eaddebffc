"""`fixed_shapes` and `packed`. Batches without padding are the reference."""

import pickle

import awkward as ak
import numpy as np
import pytest
import torch
from lightning.pytorch import LightningModule, Trainer
from torch.nn.functional import scaled_dot_product_attention
from torch_geometric.data import Batch, Data
from torch_geometric.nn import global_mean_pool

import jaggraph
from jaggraph import DataError, EventDataModule

MASKS = {"node_mask", "edge_mask", "event_mask"}
NODES = {"x": ["e", "u"], "pos": ["u", "v"], "extra": {"hit": "int(10 * e)"}}


def events_of(sizes, seed=0):
    rng, sizes = np.random.default_rng(seed), np.array(sizes)
    lists = {name: ak.unflatten(rng.normal(size=sizes.sum()).astype("f4"), sizes) for name in "euv"}
    return ak.Array(lists | {"label": np.arange(len(sizes)) % 2})


def fixed(sizes, budget, **more):
    settings = {"nodes": NODES, "event": {"y": "label"}, "node_budget": budget, "fixed_shapes": True}
    return EventDataModule(predict=events_of(sizes), **settings | more)


def tensors(batch):
    return {
        (getattr(store, "_key", None), name): value
        for store in batch.stores
        for name, value in store.items()
        if isinstance(value, torch.Tensor)
    }


def shapes(batch):
    return {key: (value.shape, value.dtype) for key, value in tensors(batch).items()}


def jitter(batch, generator):
    for store in batch.node_stores:
        store.pos = store.pos + torch.rand(store.pos.shape, generator=generator)
    return batch


def random_settings(seed):
    rng = np.random.default_rng(seed)
    edges = {"k": int(rng.integers(1, 6)), "attr": [["distance", "delta"], []][rng.integers(2)]}
    edges |= [{}, {"radius": 0.8}, {"loop": True}, {"undirected": True}, {"on_device": True}][seed % 5]
    edges |= {"extra": {"gap": "source(e) - target(e)"}} if seed % 5 == 0 else {}
    settings = {"nodes": NODES, "edges": None if seed % 7 == 6 else edges}
    if seed % 3 == 2:
        across = {"k": 2, "source": "hard", "target": "all", "on_device": seed % 5 == 4}
        settings["nodes"] = {"all": NODES, "hard": NODES | {"cut": "e > 0.5", "limit": 3}}
        settings["edges"] = {"near": edges | {"source": "all", "target": "all"}, "across": across}
    return settings | {
        "event": {"y": "label", "features": ["count(e)", "sum(u)"]},
        "node_budget": int(rng.integers(25, 200)),
        "augment": jitter if seed % 2 else None,
        "shuffle_buffer": [None, 40][rng.integers(2)],
    }


@pytest.mark.parametrize("seed", range(21))
def test_batches_have_one_shape_and_are_the_plain_ones_with_padding_after_them(seed):
    events = events_of(np.random.default_rng(seed).integers(0, 20, 150), seed)
    plain, padded = (
        EventDataModule(train=events, val=events, fixed_shapes=each, **random_settings(seed))
        for each in (False, True)
    )
    for split in ("train_dataloader", "val_dataloader"):
        seen = []
        for expected, batch in zip(getattr(plain, split)(), getattr(padded, split)(), strict=True):
            seen.append(shapes(batch))
            check(batch, expected)
        assert all(each == seen[0] for each in seen) and len(seen) > 5


def check(batch, expected):
    found, events = tensors(batch), expected.num_graphs
    assert {key for key in found if key[1] not in MASKS} == tensors(expected).keys()
    for key, value in tensors(expected).items():
        leading = found[key][:, : value.shape[1]] if key[1] == "edge_index" else found[key][: len(value)]
        assert torch.equal(leading, value), key
    assert batch.event_mask.tolist() == [True] * events + [False] * (batch.num_graphs - events)
    assert (batch.entry[events:] == -1).all() and batch.num_graphs == len(batch.y) > events
    for store in batch.node_stores:
        assert torch.equal(store.node_mask, store.batch < events) and store.batch.max() == events
        assert torch.equal(store.ptr.diff(), store.batch.bincount(minlength=batch.num_graphs))
    for store in (each for each in batch.edge_stores if "edge_index" in each):
        ends = [batch[name] for name in store._key[::2]] if hasattr(batch, "edge_types") else [batch] * 2
        for nodes, numbers in zip(ends, store.edge_index, strict=True):
            assert torch.equal(nodes.node_mask[numbers], store.edge_mask)
        sources, targets = store.edge_index[:, ~store.edge_mask]
        assert ((ends[0].pos[sources] - ends[1].pos[targets]).norm(dim=1) > 0.8).all()
        assert (store.edge_index[1].diff() >= 0).all()
    again = tensors(Batch.from_data_list(batch.to_data_list()))
    assert all(torch.equal(again[key], value) for key, value in found.items())


@pytest.mark.parametrize("seed", [4, 14])
def test_edges_that_wait_for_the_device_are_padded_there(seed):
    class Keeper(LightningModule):
        def predict_step(self, batch):
            kept.append(batch)

    class Watched(EventDataModule):
        def on_before_batch_transfer(self, batch, dataloader_idx):
            assert all(name != "edge_index" for _, name in tensors(batch))
            return batch

    kept, events = [], events_of(np.random.default_rng(seed).integers(0, 20, 60))
    trainer = Trainer(accelerator="cpu", logger=False, enable_progress_bar=False)
    data = Watched(predict=events, fixed_shapes=True, **random_settings(seed))
    trainer.predict(Keeper(), data, return_predictions=False)
    plain = EventDataModule(predict=events, **random_settings(seed)).predict_dataloader()
    for batch, expected in zip(kept, plain, strict=True):
        check(batch, expected)
        assert shapes(batch) == shapes(kept[0])


def test_a_full_batch_keeps_spare_nodes_and_a_spare_graph():
    (batch,) = fixed([10], 10, edges={"k": 9}).predict_dataloader()
    assert batch.ptr.diff().tolist() == [10, 2, 0] and batch.event_mask.tolist() == [True, False, False]
    assert batch.edge_mask.sum() == 90 and batch.edge_index.max() < batch.num_nodes


def test_an_event_with_no_nodes_is_real():
    (batch,) = fixed([2, 0], 8).predict_dataloader()
    assert batch.ptr.diff().tolist() == [2, 0, 8, 0, 0] and batch.entry.tolist() == [0, 1, -1, -1, -1]
    assert global_mean_pool(batch.x, batch.batch, batch.num_graphs).shape == (5, 2)


def test_padding_edges_give_finite_gradients():
    (batch,) = fixed([2, 3], 12, edges={"k": 4}).predict_dataloader()
    pos = batch.pos.requires_grad_()
    vectors = pos[batch.edge_index[0]] - pos[batch.edge_index[1]]
    (vectors / vectors.square().sum(1, keepdim=True).sqrt() * batch.edge_mask[:, None]).sum().backward()
    assert pos.grad.isfinite().all()


@pytest.mark.parametrize("budget", [31, 32, 63, 1000])
@pytest.mark.parametrize(
    "edges",
    [{}, {"undirected": True}, {"on_device": True}, {"source": "first"}, {"target": "first"}],
    ids=str,
)
def test_no_node_has_more_than_33_k_padding_edges_even_in_a_full_batch_without_real_edges(budget, edges):
    settings = {"edges": {"k": 4, "radius": 1e-9} | edges}
    if edges.keys() & {"source", "target"}:
        settings["nodes"] = {"all": NODES, "first": NODES | {"cut": "e > 9", "limit": 1}}
        settings["edges"] = {"to": {"source": "all", "target": "all"} | settings["edges"]}
    (batch,) = fixed([budget], budget, **settings).predict_dataloader()
    (store,) = batch.edge_stores
    bound = 66 * 4 if "undirected" in edges else 33 * 4
    assert not store.edge_mask.any()
    for ends in store.edge_index:
        assert ends.bincount().max() <= bound
    for nodes in batch.node_stores:
        assert len(nodes.batch) <= budget + budget // 32 + 2


def test_small_events_that_a_shuffle_brings_together_still_fit():
    # In file order a unit has two events, and a shuffled batch could have twenty.
    settings = {"nodes": NODES, "node_budget": 20, "fixed_shapes": True}
    loader = EventDataModule(train=events_of([19, 1] * 100), **settings).train_dataloader()
    for _ in range(5):
        batches = list(loader)
        assert {batch.num_graphs for batch in batches} == {5}
        assert sorted(torch.cat([b.entry[b.event_mask] for b in batches]).tolist()) == list(range(200))


def test_a_unit_that_spans_row_groups_is_counted_whole(tmp_path):
    events = events_of([1] * 90 + [30] * 9)
    ak.to_parquet(events, tmp_path / "a.parquet", row_group_size=4)
    batches = list(fixed([0], 30, train=tmp_path / "a.parquet", shuffle_buffer=0).train_dataloader())
    assert max(int(batch.event_mask.sum()) for batch in batches) > 8
    assert sorted(torch.cat([b.entry[b.event_mask] for b in batches]).tolist()) == list(range(99))


def test_real_nodes_fill_nine_tenths_of_the_budget_on_jets(real):
    data = EventDataModule(
        train=real / "jets/train_*.parquet", nodes={"x": ["part_energy"]}, node_budget=4000, fixed_shapes=True
    )
    assert torch.cat([batch.node_mask for batch in data.train_dataloader()]).float().mean() > 0.9


def test_what_augment_adds_is_padded_in_every_view():
    def views(batch, generator):
        batch.noise, batch.turn = (
            torch.ones(batch.num_nodes, dtype=torch.bfloat16),
            torch.ones(batch.num_graphs),
        )
        return batch, batch.subgraph(batch.x[:, 0] > 0)

    data = fixed([0], 60, train=events_of([7] * 50), augment=views, edges={"k": 2})
    for batch in (view for pair in data.train_dataloader() for view in pair):
        assert torch.equal(batch.noise > 0, batch.node_mask) and len(batch.noise) == 63
        assert torch.equal(batch.turn > 0, batch.event_mask) and batch.edge_index.shape == (2, 126)


def test_augment_may_not_outgrow_the_shapes():
    def doubled(batch, generator):
        return Batch.from_data_list(batch.to_data_list() * 2)

    def linked(batch, generator):
        batch.edge_index = torch.zeros(2, 1, dtype=torch.long)
        return batch

    for augment, message in (
        (doubled, "more events or nodes"),
        (linked, "augment or graph_transform added edges"),
    ):
        with pytest.raises(ValueError, match=message):
            fixed([0], 60, train=events_of([7] * 50), augment=augment).preview()


def test_an_event_over_the_budget_is_an_error_that_names_limit():
    with pytest.raises(DataError, match=r"1 event\(s\) have more nodes than node_budget=5.*Nodes.limit"):
        len(fixed([2, 6], 5).predict_dataloader())
    assert len(fixed([2, 6], 5, nodes=NODES | {"limit": 5}).predict_dataloader()) == 2


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"node_budget": None}, "needs node_budget"),
        ({"pad": {}}, "is for graphs"),
        ({"edges": {"radius": 1}}, "searched for with k"),
        ({"edges": {"index": ["i", "j"]}}, "searched for with k"),
        ({"event": {"event_mask": "label"}}, "another name"),
    ],
)
def test_settings_that_cannot_have_fixed_shapes_are_refused_at_once(settings, message):
    with pytest.raises(ValueError, match=message):
        fixed([2], 5, **settings)


def test_a_resume_gives_the_same_batches_and_notices_the_setting():
    def loader(**more):
        return fixed([0], 30, train=events_of([3, 9, 0, 5] * 20), **more).train_dataloader()

    first, second = loader(), loader()
    batches = iter(first)
    next(batches)
    second.load_state_dict(state := first.state_dict())
    assert [each.entry.tolist() for each in second] == [each.entry.tolist() for each in batches]
    with pytest.raises(DataError, match="fixed_shapes"):
        loader(fixed_shapes=False).load_state_dict(state)


@pytest.mark.parametrize(
    ("sizes", "offsets", "longest"),
    [([2, 0, 3], [0, 2, 2, 5], 3), ([0, 1, 0, 1], [0, 0, 1, 1, 2], 1), ([0, 0], [0, 0, 0], 0)],
)
@pytest.mark.parametrize("nodes", [NODES, {"extra": {"hit": "e"}}])
def test_packed_gives_int32_offsets_and_an_int_that_needs_no_device(sizes, offsets, longest, nodes):
    batch = EventDataModule(predict=events_of(sizes), nodes=nodes).preview("predict")
    found, most = jaggraph.packed(batch)
    assert (found.tolist(), found.dtype, found.is_contiguous()) == (offsets, torch.int32, True)
    # A tensor on this device has no values to wait for.
    found, most = jaggraph.packed(batch.to("meta"))
    assert found.is_meta and (most, type(most)) == (longest, int)


def check_packed(batches, name=None):
    """Holds `packed` to a loop over each batch's sequences, and gives the one `max_seqlen` of all batches."""
    seen = set()
    for batch in batches:
        offsets, longest = jaggraph.packed(batch, name)
        store = batch[name] if name else batch
        expected = store.ptr[: batch.event_mask.sum() + 1].tolist()
        while len(expected) < len(offsets):
            expected.append(min(expected[-1] + longest, len(store.batch)))
        assert offsets.tolist() == expected and offsets.dtype == torch.int32
        assert offsets[-1] == len(store.batch) and offsets.diff().max() <= longest
        seen.add((offsets.shape, longest))
    assert len(seen) == 1
    return longest


@pytest.mark.parametrize("sizes", [[2, 3], [0, 0], [10], [0] * 30 + [4], [2, 3, 9, 1, 10]], ids=str)
def test_packed_cuts_the_padding_into_sequences_as_long_as_the_longest_event(sizes):
    assert check_packed(fixed(sizes, 10).predict_dataloader()) == max(*sizes, 1)


def test_packed_has_one_bound_for_each_collection_whichever_row_group_has_the_longest_event(tmp_path):
    sizes = [*np.random.default_rng(0).integers(0, 9, 80), 25, 1, 1, 1, 1, 1, 1, 1, 1]
    ak.to_parquet(events_of(sizes), tmp_path / "a.parquet", row_group_size=7)
    nodes = {"all": NODES, "first": NODES | {"limit": 2}}
    for _ in range(2):  # The second time, the index is read from disk.
        batches = list(fixed([0], 60, train=tmp_path / "a.parquet", nodes=nodes).train_dataloader())
        assert [check_packed(batches, name) for name in nodes] == [27, 2]


@pytest.mark.parametrize("name", [None, "all"])
def test_packed_is_the_same_for_a_copy_and_needs_no_values_from_the_device(name):
    data = fixed([2, 5, 1], 20, nodes={name: NODES} if name else NODES)
    (batch,) = data.predict_dataloader()
    moved = data.transfer_batch_to_device(batch.clone(), torch.device("cpu"), 0)
    copies = [batch, moved, batch.clone().to("cpu"), pickle.loads(pickle.dumps(batch))]
    assert check_packed(copies, name) == 5
    offsets, longest = jaggraph.packed(batch.clone().to("meta"))
    assert offsets.is_meta and offsets.shape == jaggraph.packed(batch)[0].shape
    assert (longest, type(longest)) == (5, int)


def test_packed_follows_a_batch_that_is_copied_into_another():
    static, *others = fixed([2, 3, 9, 1, 10, 1, 1, 1, 1], 10).predict_dataloader()
    for batch in others:
        for name, tensor in batch.to_dict().items():
            static[name].copy_(tensor)
        assert torch.equal(jaggraph.packed(static)[0], jaggraph.packed(batch)[0])


@pytest.mark.parametrize("nodes", [NODES, {"all": NODES}])
def test_packed_compiles_once(nodes):
    def backend(graph, inputs):
        graphs.append(graph)
        return graph

    torch.compiler.reset()
    graphs = []
    compiled = torch.compile(jaggraph.packed, backend=backend)
    for batch in fixed([2, 3, 9, 1, 10, 1, 1, 1, 1], 10, nodes=nodes).predict_dataloader():
        torch.testing.assert_close(compiled(batch), jaggraph.packed(batch))
    assert len(graphs) == 1


def test_packed_keeps_one_bound_when_augment_lengthens_the_events_of_some_batches():
    def lengthened(batch, generator):
        if 0 not in batch.entry:
            return batch
        first, *others = batch.to_data_list()
        first.x = first.x.repeat(12, 1)
        return Batch.from_data_list([first, *others[:2]])

    events = events_of([4] * 50)
    data = fixed([0], 60, train=events, val=events, nodes={"x": ["e"], "limit": 4}, augment=lengthened)
    batches = list(data.train_dataloader())
    assert {int(batch.ptr[1]) for batch in batches} == {4, 48}
    assert check_packed(batches) == 62
    assert check_packed(data.val_dataloader()) == 4


@pytest.mark.parametrize("more", [{}, {"node_budget": 80, "fixed_shapes": True}])
def test_attention_within_packed_offsets_equals_padded_attention_with_a_mask(more):
    settings = {"predict": events_of([5, 0, 1, 17, 30, 2]), "nodes": {"x": ["e", "u", "v"]}}
    batch, dense = (EventDataModule(**settings, **each).preview("predict") for each in (more, {"pad": {}}))
    offsets, longest = jaggraph.packed(batch)
    found = torch.full_like(batch.x, torch.nan)
    for start, stop in offsets.unfold(0, 2, 1).tolist():
        own = batch.x[start : min(stop, start + longest)]  # all that a kernel would visit
        found[start : start + len(own)] = scaled_dot_product_attention(own, own, own)
    expected = scaled_dot_product_attention(*[dense["x"]] * 3, attn_mask=dense["mask"][:, None])[
        dense["mask"]
    ]
    torch.testing.assert_close(found[: len(expected)], expected)
    assert found.isfinite().all()


def test_packed_takes_a_name_and_says_when_it_needs_one():
    nodes = {"all": NODES, "first": NODES | {"limit": 2}}
    batch = EventDataModule(predict=events_of([5, 1]), nodes=nodes).preview("predict")
    assert [jaggraph.packed(batch, name)[1] for name in nodes] == [5, 2]
    plain = Batch.from_data_list([Data(x=torch.ones(size, 1)) for size in (4, 2)])
    assert jaggraph.packed(plain)[1] == 4
    for arguments, message in (
        ([batch], "name one of the collections all, first"),
        ([plain, "all"], "one unnamed collection"),
        ([{"mask": None}], "batch of graphs"),
    ):
        with pytest.raises(ValueError, match=message):
            jaggraph.packed(*arguments)
