import pyarrow.parquet as pq
import pytest

from tests.lightning.test_ddp import launch
from tests.reference import write_sized


@pytest.mark.xdist_group("ddp")
def test_ranks_that_share_a_replica_or_have_no_batch_write_every_row(tmp_path):
    write_sized(tmp_path / "in.parquet", [2] * 6)
    codes, printed = launch(["-m", "tests.predictions.job", tmp_path])
    assert codes == [0], printed
    for name, passed in {"replica": range(6), "one": [4], "none": []}.items():
        table = pq.read_table(tmp_path / f"{name}.parquet").to_pydict()
        assert table["id"] == list(range(6))
        assert table["twice"] == [2 * n if n in passed else None for n in range(6)]
    assert not list(tmp_path.glob(".jaggraph-*"))
