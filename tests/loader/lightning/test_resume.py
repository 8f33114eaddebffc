"""Every checkpoint of a run is resumed, and must give the rest of that run."""

import shutil
from itertools import chain

import pytest
from lightning import Callback
from lightning.pytorch.callbacks import OnExceptionCheckpoint

from jaggraph import DataError
from tests.loader.lightning.recorder import Recorder, noise, quiet_trainer
from tests.reference import sized_module, write_sized

pytestmark = pytest.mark.filterwarnings("error:You're resuming")


class Everywhere(Callback):
    """Saves in every hook, and notes how many batches had been trained on."""

    def __init__(self, folder):
        self.folder, self.saved = folder, []

    def save(self, trainer, model, *_):
        if not trainer.sanity_checking:
            self.saved.append((self.folder / f"{len(self.saved)}.ckpt", len(model.trained)))
            trainer.save_checkpoint(self.saved[-1][0])

    on_train_batch_end = on_validation_end = on_train_epoch_end = on_train_epoch_start = on_train_end = save


@pytest.fixture
def run(tmp_path):
    path = write_sized(tmp_path / "a.parquet", [2, 3] * 12, 5)

    def run(limits, checkpoint=None, data=(), one_cycle=False, callbacks=(), model=None):
        folder = tmp_path / str(len(list(tmp_path.iterdir())))
        folder.mkdir()
        saver, model = Everywhere(folder), model or Recorder(one_cycle)
        arguments = {"train": path, "val": path, "batch_size": 6, "shuffle_buffer": 12, "augment": noise}
        trainer = quiet_trainer(callbacks=[saver, *callbacks], num_sanity_val_steps=0, **limits)
        trainer.fit(model, sized_module(**arguments | dict(data)), ckpt_path=checkpoint)
        passing = [event for event in range(24) if event != 4 or "cut" not in data]
        assert all(each == passing for each in model.validated)
        run.validations = len(model.validated)
        return model.trained, saver.saved

    return run


@pytest.mark.parametrize(
    ("limits", "more"),
    [
        ({"max_epochs": 3}, {}),
        ({"max_steps": 11}, {}),
        ({"max_epochs": 3, "limit_val_batches": 0}, {"one_cycle": True}),
        ({"max_steps": 10, "limit_val_batches": 0}, {}),
        ({"max_epochs": 3, "limit_train_batches": 3}, {}),
        ({"max_steps": 8, "limit_train_batches": 3, "val_check_interval": 2}, {"one_cycle": True}),
        ({"max_epochs": 2, "accumulate_grad_batches": 3, "val_check_interval": 0.5}, {}),
        ({"max_steps": 9, "val_check_interval": 3, "check_val_every_n_epoch": None}, {}),
        ({"max_epochs": 2}, {"data": {"batch_size": None, "node_budget": 16, "cut": "id != 4"}}),
        ({"max_epochs": 3}, {"data": {"epoch_size": 18, "num_workers": 2}}),
        ({"max_epochs": 4, "limit_train_batches": 2}, {"data": {"epoch_size": 18}}),
    ],
    ids=range(11),
)
def test_a_resume_from_any_checkpoint_gives_the_unbroken_run_even_twice(run, limits, more):
    whole, checkpoints = run(limits, **more)
    assert len({tuple(entry) for _, _, entry, _ in whole}) == len(whole) >= 8
    for number, (checkpoint, done) in enumerate(checkpoints):
        rest, later = run(limits, checkpoint, **more)
        assert rest == whole[done:], number
        for again, also in later[number % 3 : 7 : 4]:
            assert run(limits, again, **more)[0] == whole[done + also :], (number, again.name)


@pytest.mark.parametrize("steps", [3, 4, 6])
@pytest.mark.parametrize("limits", [{"max_epochs": 3}, {"max_steps": 12}])
def test_a_run_that_max_steps_stopped_carries_on_inside_its_epoch(run, steps, limits):
    whole, _ = run(limits)
    first, checkpoints = run({"max_steps": steps})
    for checkpoint, done in checkpoints[-3:]:
        assert first[:done] + run(limits, checkpoint)[0] == whole


@pytest.mark.parametrize("step", [1, 3, 4])
def test_a_batch_that_failed_is_given_again(run, tmp_path, step):
    class Failing(Recorder):
        def training_step(self, batch, index):
            if len(self.trained) == step:
                raise RuntimeError("out of memory")
            return super().training_step(batch, index)

    whole, _ = run({"max_epochs": 2})
    with pytest.raises(RuntimeError, match="out of memory"):
        run({"max_epochs": 2}, model=Failing(), callbacks=[OnExceptionCheckpoint(tmp_path / "failed")])
    rest, later = run({"max_epochs": 2}, tmp_path / "failed/on_exception.ckpt")
    assert rest == whole[step:]
    assert run({"max_epochs": 2}, later[1][0])[0] == whole[step + later[1][1] :]


@pytest.mark.parametrize(
    ("change", "reason"),
    [
        ({"batch_size": 12, "seed": 1}, r"seed \(0 -> 1\)"),
        ({"shuffle_buffer": 0}, r"shuffle_buffer \(12 -> 0\)"),
        ("files", r"the files \(24 rows in 1 file.* -> 30 rows"),
    ],
)
def test_a_change_in_the_middle_of_an_epoch_is_refused_or_starts_a_new_one(run, tmp_path, change, reason):
    change = {"train": write_sized(tmp_path / "b.parquet", [2] * 30)} if change == "files" else change
    second = [step for step in run({"max_epochs": 2}, data=change)[0] if step[0] == 1]
    for checkpoint, done in run({"max_epochs": 1})[1][2:]:
        more = {} if done == 4 else {"if_changed": "new_epoch"}
        assert run({"max_epochs": 2}, checkpoint, data=change | more)[0] == second
        if more:
            with pytest.raises(DataError, match=reason):
                run({"max_epochs": 2}, checkpoint, data=change)


def test_files_that_moved_and_another_buffer_finish_the_epoch(run, tmp_path):
    whole, checkpoints = run({"max_epochs": 1})
    moved = shutil.copy(tmp_path / "a.parquet", tmp_path / "moved.parquet")
    checkpoint, done = checkpoints[2]
    assert run({"max_epochs": 1}, checkpoint, {"train": moved, "shuffle_buffer": 6})[0] == whole[done:]


@pytest.mark.parametrize(
    ("limits", "second", "third"),
    [({}, 2, 12), ({"val_check_interval": 2, "accumulate_grad_batches": 2}, 12, 4)],
)
def test_another_batch_size_finishes_the_epoch_and_later_ones_are_whole(run, limits, second, third):
    def check(before, rest, size):
        """One process leaves out nothing, the epoch ends on its last number, and validation follows."""
        first = [step for step in before + rest if step[0] == 0]
        assert sorted(chain(*(entry for _, _, entry, _ in first))) == list(range(24))
        numbers = [index for epoch, index, *_ in rest if epoch == 0]
        assert numbers == list(range(24 // size - len(numbers), 24 // size))
        assert [index for epoch, index, *_ in rest if epoch == 1] == list(range(24 // size))
        assert limits or run.validations == 1 + bool(numbers)

    whole, checkpoints = run(limits | {"max_epochs": 1})
    for checkpoint, done in checkpoints:
        rest, later = run(limits | {"max_epochs": 2}, checkpoint, {"batch_size": second})
        check(whole[:done], rest, second)
        for again, also in [each for each in later[:2] if each[1] and rest[each[1] - 1][0] == 0]:
            check(
                whole[:done] + rest[:also],
                run(limits | {"max_epochs": 2}, again, {"batch_size": third})[0],
                third,
            )
