"""A fit, a resumed fit and a prediction under DDP, each held to batches that are built on the CPU."""

import tempfile
from collections.abc import Mapping
from pathlib import Path

import awkward as ak
import numpy as np
import torch
import torch.distributed as distributed
from lightning.pytorch import Callback, Trainer, seed_everything
from lightning.pytorch.callbacks import ModelCheckpoint
from lightning.pytorch.plugins.environments import LightningEnvironment

from jaggraph import EventDataModule, PredictionWriter
from jaggraph.models import EventModel
from tests.gpu_check.processes import Result

BATCH, STEPS, EPOCHS, LIMIT = 16, 8, 2, 24  # events in a batch, steps in an epoch, epochs, nodes in an event


def run(layout: str, precision: str, on_device: bool, device: str, ranks: int, folder: Path) -> Result:
    events = make_events(ranks)

    def trainer(*callbacks):
        return Trainer(
            accelerator=device,
            devices=ranks,
            strategy="ddp",
            precision=precision,
            max_epochs=EPOCHS,
            callbacks=list(callbacks),
            plugins=[LightningEnvironment()],  # even inside a SLURM or MPI job
            enable_checkpointing=any(isinstance(each, ModelCheckpoint) for each in callbacks),
            logger=False,
            enable_progress_bar=False,
            enable_model_summary=False,
            num_sanity_val_steps=0,
        )

    def module(on_device=on_device):
        return make_module(work / "events.parquet", layout, on_device)

    def new_model():
        seed_everything(0, verbose=False)
        network = "transformer" if layout == "dense" and not on_device else "edgeconv"
        return Model(network, num_features=3, width=16, lr=0.02)

    work = _shared_folder(trainer(), folder, events)
    backend = distributed.get_backend()
    assert backend == ("nccl" if device == "cuda" else "gloo"), f"the backend is {backend}"
    on_cpu = module(on_device=False)

    # Fit, and save a checkpoint in the middle of the last epoch.
    model, watcher, saved_at = new_model(), Watcher(precision), STEPS + 3
    saver = ModelCheckpoint(work, "saved", every_n_train_steps=saved_at)
    fitting = trainer(watcher, saver)
    fitting.fit(model, module())
    loader = on_cpu.train_dataloader()
    expected = [batch for _ in range(EPOCHS) for batch in loader]
    assert len(expected) == STEPS * EPOCHS, f"{len(expected)} steps"
    _check_batches("training", watcher.batches["train"], expected)
    _check_batches("validation", watcher.batches["val"], list(on_cpu.val_dataloader()) * EPOCHS)
    passing = np.flatnonzero(events.id % 9 != 0).tolist()
    assert _all_entries(watcher.batches["train"][-STEPS:]) == passing, "an epoch lost or repeated events"
    weights = _gathered(torch.cat([each.detach().cpu().flatten() for each in model.parameters()]))
    assert all(each.equal(weights[0]) for each in weights), "the ranks' weights differ, or are NaN"
    auc = float(fitting.callback_metrics["val_auc"])
    assert auc > 0.9, f"the model did not learn: its AUC is {auc:.2f}"

    watcher = Watcher(precision)
    trainer(watcher).fit(new_model(), module(), ckpt_path=work / "saved.ckpt")
    _check_batches("resumed", watcher.batches["train"], expected[saved_at:])

    watcher = Watcher(precision)
    writer = PredictionWriter(work / "scores.parquet", per_node=["pos"], columns=["id"])
    trainer(watcher, writer).predict(model, module(), return_predictions=False)
    batches = list(on_cpu.predict_dataloader())
    _check_batches("prediction", watcher.batches["predict"], batches)
    written = ak.from_parquet(work / "scores.parquet")
    _check_alignment(written, events)
    error = _largest_error(written, model, batches)
    assert error < (1e-3 if precision == "32-true" else 0.1), f"scores are {error:.1e} from the CPU's"

    distributed.barrier()
    distributed.destroy_process_group()
    return Result("ok", f"AUC {auc:.2f}; scores within {error:.0e} of float32 on the CPU")


def make_events(ranks: int) -> ak.Array:
    """Events of 0 to 39 nodes. The eight in nine that pass the cut make `STEPS` batches a rank."""
    rng, count = np.random.default_rng(0), BATCH * STEPS * ranks * 9 // 8
    sizes, label = rng.integers(40, size=count), rng.integers(2, size=count)
    sizes[:4] = [5, 0, 1, 2]
    # Rounded positions give ties between neighbours.
    u, v = rng.normal(size=(2, sizes.sum())).round(1)
    nodes = {"e": rng.normal(2 * label.repeat(sizes)), "u": u, "v": v}
    lists = {name: ak.unflatten(values.astype(np.float32), sizes) for name, values in nodes.items()}
    return ak.Array(lists | {"label": label, "id": 1000 + np.arange(count)})


def make_module(path: Path, layout: str, on_device: bool) -> EventDataModule:
    return CheckedModule(
        train=path,
        val=path,
        predict=path,
        cut="id % 9 != 0",
        nodes={"x": ["e", "u", "v"], "pos": ["u", "v"], "sort_by": "-e", "limit": LIMIT, "standardize": True},
        event={"y": "label", "id": "id"},
        edges={"k": 8, "attr": ["distance", "delta"], "period": [None, "2*pi"], "on_device": on_device},
        pad={} if layout == "dense" else None,
        augment=_jitter,
        batch_size=BATCH,
        shuffle_buffer=100,
        num_workers=2,
    )


def _jitter(batch, generator):
    batch["pos"] = batch["pos"] + torch.randint(2, batch["pos"].shape, generator=generator) / 8
    return batch


class CheckedModule(EventDataModule):
    def on_before_batch_transfer(self, batch, dataloader_idx):
        if self.trainer.strategy.root_device.type == "cuda":
            loose = [name for name, each in _tensors(batch).items() if each.numel() and not each.is_pinned()]
            assert not loose, f"{loose} are not pinned"
        return super().on_before_batch_transfer(batch, dataloader_idx)


class Model(EventModel):
    """Also predicts each event's id and each node's position, which show where a prediction landed."""

    def predict_step(self, batch, batch_idx=0, dataloader_idx=0):
        return super().predict_step(batch) | {"id_seen": batch["id"], "pos": batch["pos"]}


class Watcher(Callback):
    """Keeps each batch as the model gets it, and checks its device and the precision of the arithmetic."""

    def __init__(self, precision: str) -> None:
        self.dtype = torch.float32 if precision == "32-true" else torch.bfloat16
        self.batches = {"train": [], "val": [], "predict": []}

    def setup(self, trainer, model, stage):
        last = [each for each in model.modules() if isinstance(each, torch.nn.Linear)][-1]
        self.hook = last.register_forward_hook(self._check_dtype)

    def teardown(self, trainer, model, stage):
        self.hook.remove()

    def _check_dtype(self, layer, inputs, output):
        assert output.dtype == self.dtype, f"the model computes in {output.dtype}"

    def _keep(self, split, trainer, batch):
        tensors, device = _tensors(batch), trainer.strategy.root_device
        elsewhere = [name for name, each in tensors.items() if each.device != device]
        assert not elsewhere, f"{elsewhere} are not on {device}"
        # The copies stay on the device: waiting for it here would hide a race with the transfer.
        self.batches[split].append({name: each.clone() for name, each in tensors.items()})

    def on_train_batch_start(self, trainer, model, batch, *_):
        self._keep("train", trainer, batch)

    def on_validation_batch_start(self, trainer, model, batch, *_):
        self._keep("val", trainer, batch)

    def on_predict_batch_start(self, trainer, model, batch, *_):
        self._keep("predict", trainer, batch)


def _shared_folder(trainer: Trainer, parent: Path, events: ak.Array) -> Path:
    """Joins the other ranks. Rank 0 makes a new folder for all of them, with the events in it."""
    trainer.strategy.setup_environment()
    work = None
    if trainer.is_global_zero:
        work = Path(tempfile.mkdtemp(dir=parent))
        parts = (events[start : start + 50] for start in range(0, len(events), 50))
        ak.to_parquet_row_groups(parts, work / "events.parquet", extensionarray=False)
    return _gathered(work)[0]


def _gathered(value) -> list:
    values = [None] * distributed.get_world_size()
    distributed.all_gather_object(values, value)
    return values


def _all_entries(batches) -> list[int]:
    own = torch.cat([batch["entry"] for batch in batches]).tolist()
    return sorted(entry for each in _gathered(own) for entry in each)


def _tensors(batch) -> dict[str, torch.Tensor]:
    items = batch if isinstance(batch, Mapping) else batch.to_dict()
    return {name: each for name, each in items.items() if isinstance(each, torch.Tensor)}


def _check_batches(what: str, found, expected) -> None:
    assert len(found) == len(expected) > 0, f"{len(found)} {what} batches, not {len(expected)}"
    for number, (got, batch) in enumerate(zip(found, expected, strict=True)):
        wanted = _tensors(batch)
        assert got.keys() == wanted.keys(), f"{what} batch {number} has {sorted(got)}, not {sorted(wanted)}"
        for name, tensor in wanted.items():
            # Only the edges' attributes are rounded on the device. All else must be equal.
            tolerance = 1e-5 if name == "edge_attr" else 0
            message = f"{name} of {what} batch {number} differs from the CPU's"
            torch.testing.assert_close(got[name].cpu(), tensor, rtol=0, atol=tolerance, msg=message)


def _check_alignment(written: ak.Array, events: ak.Array) -> None:
    assert written.id.tolist() == events.id.tolist(), "the predictions are not in the order of the input"
    for row, event in zip(written.tolist(), events.tolist(), strict=True):
        if event["id"] % 9 == 0:
            assert row["scores"] is None, f"event {event['id']} was cut, but has a prediction"
            continue
        kept = np.argsort(np.negative(event["e"]), kind="stable")[:LIMIT]
        pos = [
            [event["u"][node], event["v"][node]] if node in kept else None for node in range(len(event["e"]))
        ]
        assert (row["id_seen"], row["pos"]) == (event["id"], pos), f"event {event['id']} is misaligned"


def _largest_error(written: ak.Array, model: EventModel, batches) -> float:
    """How far the written scores are from those that the model gives on the CPU in float32."""
    with torch.no_grad():
        expected = torch.cat([model.cpu().eval().predict_step(batch)["scores"] for batch in batches])
    entries = torch.cat([batch["entry"] for batch in batches]).numpy()
    return float((torch.tensor(written.scores[entries].tolist()) - expected).abs().max())
