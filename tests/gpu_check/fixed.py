"""`fixed_shapes` under CUDA graphs and in float16, and `packed` in torch's variable-length attention."""

import copy
from functools import partial
from importlib.util import find_spec
from itertools import islice
from pathlib import Path

import awkward as ak
import numpy as np
import torch
from torch.nn.functional import cross_entropy, scaled_dot_product_attention

import jaggraph
from benchmarks import jets
from benchmarks.timing import rates
from jaggraph.models import EventModel
from tests.gpu_check.processes import Result

HEADS, WIDTH = 2, 16


def graphs(device: str, folder: Path) -> Result:
    """EdgeConv's training step as a CUDA graph, beside the eager step on the same events without padding."""
    rows, budget, count, repeats = (20_000, 7000, 100, 5) if device == "cuda" else (100, 500, 6, 1)
    paths, batches = jets.files(folder, 2, rows), {}
    for fixed in (False, True):
        edges = {"k": 16, "on_device": fixed}
        data = jets.module(paths, edges=edges, batch_size=None, node_budget=budget, fixed_shapes=fixed)
        first = list(islice(data.train_dataloader(), count))
        for batch in first if fixed else ():
            del batch.edge_index, batch.edge_mask  # so that they are found, and padded, on the device
        batches[fixed] = [data.transfer_batch_to_device(batch, torch.device(device), 0) for batch in first]
    torch.manual_seed(0)
    model = EventModel.for_data(data, "edgeconv").to(device)
    steps = {False: _step(copy.deepcopy(model)), True: _replayed(model, batches[True][0], device)}

    def train(fixed: bool) -> list[float]:
        return torch.stack([steps[fixed](batch).clone() for batch in batches[fixed]]).tolist()

    np.testing.assert_allclose(train(True), train(False), atol=5e-3)
    found = rates({str(fixed): partial(lambda each: len(train(each)), fixed) for fixed in steps}, repeats)
    kind = "as a CUDA graph" if device == "cuda" else "padded"
    return Result("ok", f"{1000 / found['True']:.2f} ms a step {kind}, {1000 / found['False']:.2f} ms eager")


def _step(model):
    optimizer = torch.optim.SGD(model.parameters(), lr=0.01)

    def step(batch):
        labels = batch.y.where(batch.event_mask, -1) if "event_mask" in batch else batch.y
        optimizer.zero_grad()
        (loss := cross_entropy(model(batch), labels, ignore_index=-1)).backward()
        optimizer.step()
        return loss.detach()

    return step


def _replayed(model, example, device: str):
    """A step that copies each batch into the same tensors. The CPU has no graphs, and runs it eagerly."""
    step, static, before = _step(model), example.clone(), copy.deepcopy(model.state_dict())
    replay = partial(step, static)
    if device == "cuda":
        (stream := torch.cuda.Stream()).wait_stream(torch.cuda.current_stream())
        with torch.cuda.stream(stream):
            for _ in range(3):
                step(static)
        torch.cuda.current_stream().wait_stream(stream)
        with torch.cuda.graph(graph := torch.cuda.CUDAGraph()):
            loss = step(static)
        model.load_state_dict(before)  # which undoes the steps of the warm-up, in place

        def replay():
            graph.replay()
            return loss

    def copied(batch):
        for name, tensor in batch.to_dict().items():
            assert tensor.shape == static[name].shape, f"the shape of {name} has changed"
            static[name].copy_(tensor)
        return replay()

    return copied


def attention(device: str) -> Result:
    """Attention within the offsets of `packed`, against padded attention with a mask on the CPU."""
    if device == "cuda" and not find_spec("torch.nn.attention.varlen"):
        return Result("skipped", f"torch {torch.__version__} has no varlen_attn")
    rng, error = np.random.default_rng(0), 0.0
    fixed = {"node_budget": 300, "fixed_shapes": True}
    for sizes, more in (
        ([2, 0, 3], {}),
        ([0, 1, 0, 1], {}),
        ([150, 7, 0, 64], {}),
        ([2, 3], fixed),
        ([0, 0], fixed),
    ):
        values = rng.normal(size=(sum(sizes), HEADS, WIDTH)).astype(np.float16).astype(np.float32)
        settings = {"predict": ak.Array({"a": ak.unflatten(values, sizes)}), "nodes": {"x": "a"}}
        batch = jaggraph.EventDataModule(**settings, **more).preview("predict").to(device)
        dense = jaggraph.EventDataModule(**settings, pad={"length": 150}).preview("predict")
        found = _attend(batch).float().cpu()
        x, mask = dense["x"].transpose(1, 2), dense["mask"]
        expected = scaled_dot_product_attention(x, x, x, mask[:, None, None]).transpose(1, 2)[mask]
        assert found.isfinite().all(), f"events of the sizes {sizes} give NaN"
        torch.testing.assert_close(found[: len(expected)], expected, rtol=0, atol=1e-2)
        error = max([error, *(found[: len(expected)] - expected).abs().flatten().tolist()])
    return Result("ok", f"within {error:.0e} of padded attention")


def attention_in_split(device: str) -> Result:
    """Attention over `packed` in every padded batch of a split, against attention on each event."""
    rng = np.random.default_rng(0)
    sizes = rng.integers(60, size=200)
    sizes[77] = 150  # more than one of FlashAttention's blocks
    values = rng.normal(size=(sizes.sum(), HEADS, WIDTH)).astype(np.float16).astype(np.float32)
    events = ak.Array({"a": ak.unflatten(values, sizes)})
    data = jaggraph.EventDataModule(val=events, nodes={"x": "a"}, node_budget=2000, fixed_shapes=True)

    shapes = set()
    for batch in data.val_dataloader():
        real_events = batch.to_data_list()[: batch.event_mask.sum()]
        expected = torch.cat([_self_attention(event.x) for event in real_events])
        batch = batch.to(device)
        offsets, longest = _packed_without_waiting(batch)
        shapes.add(offsets.shape)
        assert longest == sizes.max(), f"max_seqlen is {longest}, not {sizes.max()}"
        assert offsets[-1] == batch.num_nodes, "some nodes lie in no sequence"
        assert offsets.diff().max() <= longest, "a sequence is longer than max_seqlen"
        found = _attend(batch).float().cpu()
        assert found.isfinite().all(), "attention gives NaN"
        torch.testing.assert_close(found[: len(expected)], expected, rtol=0, atol=1e-2)
    assert len(shapes) == 1, f"cu_seqlens has the shapes {shapes}"
    kernel = "varlen_attn" if _has_varlen(batch) else "a loop in place of varlen_attn"
    return Result("ok", f"max_seqlen {longest} for {batch.num_nodes} nodes, with {kernel}")


def _has_varlen(batch) -> bool:
    return batch.x.is_cuda and find_spec("torch.nn.attention.varlen") is not None


def _packed_without_waiting(batch):
    if batch.x.is_cpu:
        return jaggraph.packed(batch)
    torch.cuda.set_sync_debug_mode("error")
    try:
        return jaggraph.packed(batch)
    finally:
        torch.cuda.set_sync_debug_mode("default")


def _self_attention(nodes):
    x = nodes.transpose(0, 1)  # [heads, nodes, width]
    return scaled_dot_product_attention(x, x, x).transpose(0, 1)


def _attend(batch):
    offsets, longest = _packed_without_waiting(batch)
    if not _has_varlen(batch):
        sequences = batch.x.cpu().split(offsets.diff().tolist())
        return torch.cat([_self_attention(nodes) for nodes in sequences])
    from torch.nn.attention.varlen import varlen_attn

    x = batch.x.half()
    return varlen_attn(x, x, x, offsets, offsets, longest, longest)


def padding_edges(device: str) -> Result:
    """Sums over edges in float16, in evaluation batches that are full of nodes and have few real edges."""
    k = 16
    # Events of 4 nodes fill two batches exactly, and each node has only 3 of its k neighbours.
    positions = np.random.default_rng(0).random(14_000, np.float32)
    events = ak.Array({"z": ak.unflatten(positions, [4] * 3500)})
    most = 0
    for on_device in (False, True):
        data = jaggraph.EventDataModule(
            val=events,
            nodes={"pos": ["z"]},
            edges={"k": k, "on_device": on_device},
            node_budget=7000,
            fixed_shapes=True,
        )
        for batch in data.val_dataloader():
            if on_device:
                del batch.edge_index, batch.edge_mask  # so that they are found, and padded, on the device
            batch = data.transfer_batch_to_device(batch, torch.device(device), 0)
            assert _float16_gradient(batch).isfinite().all(), "the float16 gradients overflowed"
            for ends in batch.edge_index[:, ~batch.edge_mask]:
                most = max(most, int(ends.bincount().max()))
    assert most <= 33 * k, f"{most} padding edges meet at one node"
    return Result("ok", f"finite gradients; at most {most} padding edges at a node")


def _float16_gradient(batch):
    """The gradient of a layer that masks only its loss. An infinite sum in the padding makes it NaN."""
    sources, targets = batch.edge_index
    pos = batch.pos.half()
    weight = pos.new_ones(()).requires_grad_()
    # A float16 sum of equal terms stops growing at 2048 of them, so they must be over 32 to overflow.
    messages = weight * (pos[sources] - pos[targets]).abs().sum(dim=1) + 64
    sums = pos.new_zeros(len(pos)).index_add(0, targets, messages)
    (weight * sums).float()[batch.node_mask].mean().backward()
    return weight.grad
