import os

import pytest

from jaggraph._workers import default_workers


@pytest.mark.parametrize(
    ("slurm", "usable", "ranks", "workers"),
    [
        ({}, 16, 4, 4),
        ({}, 2, 4, 1),
        ({}, 64, 1, 8),
        # srun starts each rank, and binds it to its own cores, to a socket, or not at all.
        ({"NTASKS_PER_NODE": 4, "CPUS_PER_TASK": 6}, 6, 4, 6),
        ({"NTASKS": 8, "NNODES": 2, "CPUS_PER_TASK": 6}, 12, 4, 6),
        ({"NTASKS_PER_NODE": 4, "CPUS_PER_TASK": 6}, 24, 4, 6),
        ({"NTASKS": 4, "CPUS_ON_NODE": 24}, 6, 4, 6),
        ({"NTASKS": 4, "CPUS_ON_NODE": 128}, 2, 4, 2),
        # One task starts all the ranks of its machine.
        ({"NTASKS": 2, "NNODES": 2, "CPUS_PER_TASK": 24, "CPUS_ON_NODE": 128}, 24, 4, 6),
        ({"CPUS_PER_TASK": 24, "CPUS_ON_NODE": 24}, 24, 4, 6),
    ],
)
def test_the_cores_are_divided_among_the_ranks_once(monkeypatch, slurm, usable, ranks, workers):
    monkeypatch.setattr(os, "environ", {f"SLURM_{name}": str(value) for name, value in slurm.items()})
    monkeypatch.setattr(os, "sched_getaffinity", lambda _: set(range(usable)), raising=False)
    assert default_workers(ranks) == workers
