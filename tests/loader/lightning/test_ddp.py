"""Real processes on gloo."""

import json
import os
import signal
import socket
import subprocess
import sys
from pathlib import Path

import pyarrow.parquet as pq
import pytest

from tests.reference import write_sized

pytestmark = pytest.mark.xdist_group("ddp")


def launch(*commands):
    """Runs the commands side by side, and gives their exit codes and what they printed."""
    options = {
        "stdout": subprocess.PIPE,
        "stderr": subprocess.STDOUT,
        "text": True,
        "start_new_session": True,
    }
    environment = os.environ | {"GLOO_SOCKET_IFNAME": "lo", "JAGGRAPH_WORKERS": "processes"}
    started = [
        subprocess.Popen(
            [sys.executable, *map(str, c)], cwd=Path(__file__).parents[3], env=environment, **options
        )
        for c in commands
    ]
    try:
        printed = "".join(process.communicate(timeout=240)[0] for process in started)
    finally:
        for process in (process for process in started if process.poll() is None):
            os.killpg(process.pid, signal.SIGKILL)
    return [process.returncode for process in started], printed


@pytest.fixture(scope="module", params=["devices", "torchrun"])
def job(request, tmp_path_factory):
    folder = tmp_path_factory.mktemp("job")
    (folder / "data").mkdir()
    for number, (first, count) in enumerate([(0, 7), (7, 50), (57, 3)]):
        write_sized(folder / f"data/{number}.parquet", [2 + n % 5 for n in range(count)], 20, first)
    script = ["-m", "tests.loader.lightning.job", folder]
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("JAGGRAPH_CACHE", str(folder / "cache"))
        if request.param == "devices":
            codes, printed = launch([*script, "killed", 1])
            assert codes == [-signal.SIGKILL], printed
            codes, printed = launch([*script, "resumed", 1])
        else:
            with socket.create_server(("127.0.0.1", 0)) as free:
                port = free.getsockname()[1]
            node = [
                "-m",
                "torch.distributed.run",
                "--nnodes=2",
                "--master-addr=127.0.0.1",
                f"--master-port={port}",
            ]
            codes, printed = launch(
                *([*node, f"--node-rank={rank}", *script, "whole", 2] for rank in range(2))
            )
    assert not any(codes), printed
    return folder, [json.loads((folder / f"rank{rank}.json").read_text()) for rank in range(2)]


@pytest.mark.parametrize("name", ["events", "budget"])
def test_ranks_train_in_step_on_disjoint_events(job, name):
    first, second = (rank[name]["trained"] for rank in job[1])
    assert [step[:2] for step in first] == [step[:2] for step in second]
    for epoch in range(3):
        seen = [event for step in first + second if step[0] == epoch for event in step[2]]
        assert 57 - 12 < len(seen) == len(set(seen))
    assert job[1][0][name]["state"] == job[1][1][name]["state"] != {}


@pytest.mark.parametrize(("name", "count"), [("events", 57), ("budget", 57), ("tiny", 7)])
def test_validation_counts_each_event_once(job, name, count):
    assert [event for rank in job[1] for event in rank[name]["validated"]] == list(range(count))
    assert [rank[name]["mean"] for rank in job[1]] == pytest.approx([(count - 1) / 2] * 2)


def test_a_resume_after_sigkill_or_a_rerun_gives_the_same_batches(job):
    done = 7 if (job[0] / "saved.ckpt").exists() else 0
    for rank in job[1]:
        assert rank["resumed"]["trained"] == rank["events"]["trained"][done:] != []


def test_an_error_is_raised_on_every_rank(job):
    for rank in job[1]:
        assert "fewer than the 2 ranks" in rank["few"]
        assert "2.parquet" in rank["broken"]


def test_the_ranks_predictions_come_out_in_input_order(job):
    table = pq.read_table(job[0] / "scores.parquet").to_pydict()
    assert table["entry"] == table["id"] == list(range(60))
    assert table["twice"] == [2 * n if n % 4 else None for n in range(60)]
    assert [node and node[:3] for node in table["node"][7:10]] == [[7, 7], None, [9, 9, None]]
    assert not list(job[0].glob(".jaggraph-*"))


def test_a_fabric_loop_shares_the_events_and_resumes_from_the_loader_s_state(tmp_path):
    write_sized(tmp_path / "data.parquet", [2, 3] * 30, 20)
    codes, printed = launch(["-m", "tests.loader.lightning.fabric_job", tmp_path])
    assert codes == [0], printed
    ranks = [json.loads((tmp_path / f"rank{rank}.json").read_text()) for rank in range(2)]
    first_epoch = [entry for unbroken, _ in ranks for batch in unbroken[:6] for entry in batch]
    assert sorted(first_epoch) == list(range(60))
    for unbroken, resumed in ranks:
        assert len(unbroken) == 12 and resumed == unbroken[2:]
