"""What a Trainer's precision does to a batch."""

import awkward as ak
import pytest
import torch
from lightning.pytorch import LightningModule

from jaggraph import EventDataModule
from jaggraph._batch.view import each_tensor
from tests.loader.lightning.recorder import quiet_trainer
from tests.reference import assert_same

DTYPES = {"bf16-true": torch.bfloat16, "16-true": torch.float16, "64-true": torch.float64}
DTYPES |= {"32-true": torch.float32, "bf16-mixed": torch.float32}
# Sixteen bits cannot tell the first event's nodes apart. The second's distances tie only in float32.
EVENTS = ak.Array({"z": [[1000, 1001, 1001.5, 1003], [2**26, -1, 0.5]], "t": [59000.123, 1.7e9 + 0.01]})


class Keeper(LightningModule):
    def __init__(self):
        super().__init__()
        self.net, self.batches, self.classes = torch.nn.Linear(1, 1), [], set()

    def on_before_batch_transfer(self, batch, dataloader_idx):
        return each_tensor(batch, lambda tensor: self.classes.add(type(tensor)) or tensor)

    def training_step(self, batch):
        self.batches.append(batch)

    validation_step = test_step = predict_step = training_step

    def configure_optimizers(self):
        return torch.optim.SGD(self.parameters(), 0.1)


@pytest.mark.parametrize("precision", DTYPES)
@pytest.mark.parametrize("pad", [None, {}], ids=["graph", "dense"])
@pytest.mark.parametrize("named", [False, True])
def test_floats_are_cast_after_the_search_and_float64_is_not_cast(precision, pad, named):
    nodes = {"pos": ["z"], "extra": {"times": "float64(t + z)"}}
    data = EventDataModule(
        **dict.fromkeys(["train", "val", "test", "predict"], EVENTS),
        nodes={"hit": nodes, "wide": {"pos": "float64(z + 1e9)"}} if named else nodes,
        event={"t": "float64(t)", "rounded": "t % 10"},
        edges={"k": 1, "attr": ["distance"], "on_device": True},
        pad=pad,
        shuffle_buffer=0,
        num_workers=0,
    )
    expected = each_tensor(
        data.preview(), lambda each: each.to(DTYPES[precision]) if each.dtype == torch.float32 else each
    )
    model, trainer = Keeper(), quiet_trainer(precision=precision, max_epochs=1, num_sanity_val_steps=0)
    for run in (trainer.fit, trainer.validate, trainer.test, trainer.predict):
        run(model, datamodule=data)
    assert len(model.batches) == 5 and model.classes == {torch.Tensor}
    for batch in model.batches:
        assert_same(batch, expected)
        assert batch["t"].tolist() == [59000.123, 1.7e9 + 0.01]
    if pad is not None and not named:
        assert model.batches[0]["neighbors"][0, :, 0].tolist() == [1, 2, 1, 2]


def test_a_flat_table_keeps_float64():
    model, data = Keeper(), EventDataModule(predict=EVENTS, event={"t": "float64(t)", "x": ["t % 10"]})
    quiet_trainer(precision="bf16-true").predict(model, data)
    assert (model.batches[0]["t"][0].item(), model.batches[0]["x"].dtype) == (59000.123, torch.bfloat16)
