"""Real processes on gloo: killed, and resumed on fewer ranks and then on more; and uneven evaluation."""

import json
from collections import Counter
from itertools import chain

import numpy as np
import pytest

from tests.loader.lightning.layouts_job import LAYOUTS, SETTINGS, module
from tests.loader.lightning.test_ddp import launch
from tests.reference import as_rank, entries, write_sized

pytestmark = pytest.mark.xdist_group("ddp")
SIZES = np.random.default_rng(0).integers(2, 12, 685)


@pytest.fixture(scope="module")
def job(tmp_path_factory):
    folder = tmp_path_factory.mktemp("layouts")
    write_sized(folder / "a.parquet", SIZES[:85], 1000)
    write_sized(folder / "b.parquet", SIZES[85:], 70, 85)
    write_sized(folder / "small.parquet", [5] * 46)
    write_sized(folder / "large.parquet", [9] * 23)
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("JAGGRAPH_CACHE", str(folder / "cache"))
        codes, printed = launch(["-m", "tests.loader.lightning.layouts_job", folder])
    assert codes == [0], printed

    def reports(label, world):
        paths = [folder / f"{label}-{rank}.json" for rank in range(world)]
        assert all(path.exists() for path in paths), printed
        return [json.loads(path.read_text()) for path in paths]

    return folder, reports


@pytest.mark.parametrize("name", SETTINGS)
def test_an_epoch_that_is_killed_twice_is_finished_by_other_ranks(job, name):
    folder, reports = job
    stages = [reports(f"{name}-{number}", world) for number, (world, *_) in enumerate(LAYOUTS)]
    seen = Counter(n for rank in chain(*stages) for step in rank["trained"] if step[0] == 0 for n in step[2])
    whole = Counter(range(685))
    if name != "events":
        loaders = [as_rank(module(folder, name, 8), rank, 3).train_dataloader() for rank in range(3)]
        whole = Counter(chain(*entries(chain(*loaders))))
    lost = list((whole - seen).elements())
    assert [len(stage[0]["trained"]) for stage in stages[:2]] == [4, 5]
    assert not seen - whole
    assert SIZES[lost].sum() < 4 * 60 if name == "budget" else len(lost) < 4 * 5
    for rank in stages[-1]:
        first, second = ([step[1] for step in rank["trained"] if step[0] == epoch] for epoch in range(2))
        assert second == list(range(rank["length"]))
        assert first == second[-len(first) :] != second
    for epoch in range(2):
        assert [n for rank in stages[-1] for n in rank["validated"][epoch]] == list(range(85))


def test_a_sharded_model_gets_equal_steps_or_a_refusal(job):
    ranks = job[1]("evaluate", 2)
    assert [len(rank["small"]) for rank in ranks] == [12, 12]
    assert [n for rank in ranks for batch in rank["small"] for n in batch] == list(range(46))
    assert all("some ranks get 11 batch(es) and others 12" in rank["large"] for rank in ranks)


def test_predicting_carries_on_when_a_rank_has_no_event(job):
    assert [rank["predicted"] for rank in job[1]("evaluate", 2)] == [[[6]], []]
