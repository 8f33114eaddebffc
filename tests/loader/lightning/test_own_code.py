"""The guarantees hold on real ranks with a reader, a table in memory and each function of a batch."""

import json
import pickle

import pyarrow.parquet as pq
import pytest

from tests.loader.lightning.test_ddp import launch

pytestmark = [pytest.mark.xdist_group("ddp"), pytest.mark.parametrize("source", ["reader", "table"])]
EVENTS = 75


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    folder = tmp_path_factory.mktemp("own_code")
    (folder / "data").mkdir()
    rows = [{"id": number, "e": [float(number)] * (1 + number % 3)} for number in range(EVENTS)]
    for number, part in enumerate([rows[:50], rows[50:53], rows[53:]]):
        (folder / f"data/{number}.pkl").write_bytes(pickle.dumps(part))
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("JAGGRAPH_CACHE", str(folder / "cache"))
        codes, printed = launch(["-m", "tests.loader.lightning.own_code_job", folder])
    assert codes == [0], printed
    return folder


def seen_by_ranks(folder, run):
    return [json.loads((folder / f"rank{rank}.json").read_text())[run] for rank in range(2)]


def test_ranks_take_equal_steps_on_other_events_and_validate_each_once(folder, source):
    ranks = seen_by_ranks(folder, f"{source} whole")
    validated = [number for rank in ranks for ids, _ in rank["validated"][0] for number in ids]
    assert len(set(validated)) == len(validated) > 10
    for rank in ranks:
        assert len(rank["trained"]) == 2 * ((EVENTS - len(validated)) // 8)
        assert rank["validated"][1] == rank["validated"][0]
    for epoch in range(2):
        trained = [
            number for rank in ranks for at, ids, _ in rank["trained"] if at == epoch for number in ids
        ]
        assert len({*trained, *validated}) == len(trained) + len(validated) > EVENTS - 8


def test_a_resumed_run_draws_the_same_numbers_with_other_workers(folder, source):
    whole, resumed = (seen_by_ranks(folder, f"{source} {run}") for run in ("whole", "resumed"))
    for of_whole, of_resumed in zip(whole, resumed, strict=True):
        assert of_resumed["trained"] == of_whole["trained"][3:]
        assert of_resumed["validated"] == of_whole["validated"]


def test_a_tuples_predictions_are_written_row_for_row(folder, source):
    table = pq.read_table(folder / f"{source}.parquet").to_pydict()
    assert (table["seen"], table["node"]) == (table["id"], table["e"])
    assert sorted(table["id"]) == list(range(EVENTS))
