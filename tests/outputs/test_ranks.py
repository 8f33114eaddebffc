import json
import math
from itertools import pairwise

import numpy as np
import pyarrow.parquet as pq
import pytest
import uproot

from tests.loader.lightning.test_ddp import launch
from tests.reference import write_sized


@pytest.mark.xdist_group("ddp")
def test_ranks_that_share_a_replica_or_have_no_batch_write_every_row(tmp_path):
    write_sized(tmp_path / "in.parquet", [2] * 6)
    codes, printed = launch(["-m", "tests.outputs.job", tmp_path])
    assert codes == [0], printed
    for name, passed in {"replica": range(6), "one": [4], "none": []}.items():
        table = pq.read_table(tmp_path / f"{name}.parquet").to_pydict()
        assert table["id"] == list(range(6))
        assert table["twice"] == [2 * n if n in passed else None for n in range(6)]
    assert not list(tmp_path.glob(".jaggraph-*"))


@pytest.mark.xdist_group("ddp")
def test_killed_ranks_carry_on_and_make_no_output_twice(tmp_path):
    (tmp_path / "in").mkdir()
    sizes = [np.random.default_rng(n).integers(0, 4, 0 if n == 3 else 9) for n in range(40)]
    for n, own in enumerate(sizes):
        write_sized(tmp_path / f"in/{n}.parquet", own, 4, first=100 * n, label=int(n % 7 == 2))
    codes, printed = launch(["-m", "tests.outputs.killed_job", tmp_path, "out/{stem}.root"])
    assert codes == [0], printed
    seen = json.loads((tmp_path / "seen.json").read_text())
    for earlier, later in pairwise([{}, *seen]):
        assert earlier.items() < later.items()
    assert len(seen[-1]) == 40
    for n, own in enumerate(sizes):
        with uproot.open(tmp_path / f"out/{n}.root") as file:
            rows = file["Events"].arrays(["entry", "id", "passed", "twice"]).to_list()
        passed = n % 7 != 2
        assert repr(rows) == repr(
            [
                {"entry": row, "id": 100 * n + row, "passed": [passed] * size}
                | {"twice": [2.0 * (100 * n + row) if passed else math.nan] * size}
                for row, size in enumerate(own.tolist())
            ]
        )
