"""Lists of Arrow's null type, as a column with no value gives them. pyarrow's own cast damages those."""

import pyarrow as pa
import pyarrow.feather as feather
import pyarrow.parquet as pq
import pytest

from jaggraph import EventDataModule, Source
from jaggraph._apps.main import main
from tests.outputs.test_callback import predict

ROWS = [
    {"k": 1, "flat": None, "lists": [None] * 2, "nested": {"a": [[None] * 5], "b": 1}},
    {"k": 1, "flat": None, "lists": [], "nested": None},
    {"k": 2, "flat": None, "lists": [None] * 4, "nested": {"a": [[], [None]], "b": 3}},
]
COLUMNS = ["flat", "lists", "nested"]
EVENTS = [{"k": k} | {name: [row[name] for row in ROWS if row["k"] == k] for name in COLUMNS} for k in (1, 2)]


@pytest.fixture(params=["a.parquet", "a.arrow"])
def path(request, tmp_path):
    write = pq.write_table if request.param.endswith("parquet") else feather.write_feather
    write(pa.Table.from_pylist(ROWS), tmp_path / request.param)
    return str(tmp_path / request.param)


@pytest.mark.parametrize(("flags", "expected"), [([], ROWS), (["--group-by", "k"], EVENTS)])
def test_convert_keeps_them(path, tmp_path, flags, expected):
    assert main(["convert", path, "-o", str(tmp_path / "out"), *flags]) == 0
    assert pq.read_table(tmp_path / "out/a.parquet").to_pylist() == expected


@pytest.mark.parametrize(("group_by", "expected"), [(None, ROWS), ("k", EVENTS)])
def test_the_writer_copies_them(path, tmp_path, group_by, expected):
    data = EventDataModule(predict=Source(path, group_by=group_by), event={"id": "k"})
    predict(data, lambda batch: {"k": batch["id"]}, tmp_path / "out.parquet", columns=COLUMNS)
    assert pq.read_table(tmp_path / "out.parquet").drop_columns("entry").to_pylist() == expected


def test_the_loader_counts_their_items(path):
    data = EventDataModule(test=Source(path, group_by="k"), event={"n": "sum(flatten(isnull(lists)))"})
    assert data.preview("test")["n"].tolist() == [2, 4]
