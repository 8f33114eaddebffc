import datetime as dt
from decimal import Decimal

import awkward as ak
import duckdb
import numpy as np
import polars as pl
import pyarrow as pa
import pytest
import torch

from jaggraph import DataError
from tests.formats.reference import batches, events, nodes, write

DAY = 86_400 * 10**9
NOON = dt.datetime(1970, 1, 2, 12)

# The Arrow type, values of it, and what the tensor holds.
TYPES = [
    (pa.bool_(), [True, False], [True, False]),
    (pa.int8(), [-128, 127], [-128, 127]),
    (pa.uint8(), [0, 255], [0, 255]),
    (pa.uint16(), [0, 65_535], [0, 65_535]),
    (pa.uint32(), [0, 2**32 - 1], [0, 2**32 - 1]),
    (pa.uint64(), [2**53 + 1, 2**63 - 1], [2**53 + 1, 2**63 - 1]),
    (pa.int64(), [-(2**63), 2**53 + 1], [-(2**63), 2**53 + 1]),
    (pa.float16(), [np.float16(0.5), np.float16(65_504)], [0.5, 65_504.0]),
    (pa.float64(), [0.1, -1e30], [float(np.float32(0.1)), float(np.float32(-1e30))]),
    (pa.decimal32(5, 2), [Decimal("1.25"), Decimal("-0.50")], [1.25, -0.5]),
    (pa.decimal128(20, 10), [Decimal("1.25"), Decimal("1e-10")], [1.25, float(np.float32(1e-10))]),
    (pa.decimal128(38, 0), [Decimal(2**53 + 1), Decimal(-3)], [2**53 + 1, -3]),
    (pa.decimal256(50, 0), [Decimal(2**53 + 1), Decimal(-3)], [2**53 + 1, -3]),
    (pa.dictionary(pa.int8(), pa.int32()), [70, 30], [70, 30]),
    *((pa.timestamp(unit), [NOON, NOON], [DAY * 3 // 2] * 2) for unit in ("s", "ms", "us", "ns")),
    (pa.timestamp("ns", "Asia/Tokyo"), [1, -1], [1, -1]),
    (pa.date32(), [dt.date(1970, 1, 3), dt.date(1969, 12, 31)], [2 * DAY, -DAY]),
    (pa.date64(), [dt.date(1970, 1, 3), dt.date(1969, 12, 31)], [2 * DAY, -DAY]),
    (pa.time32("s"), [dt.time(12), dt.time(0)], [DAY // 2, 0]),
    (pa.time64("us"), [dt.time(12), dt.time(0)], [DAY // 2, 0]),
    *((pa.duration(unit), [dt.timedelta(1), dt.timedelta(-2)], [DAY, -2 * DAY]) for unit in ("s", "us")),
]
DTYPES = {bool: torch.bool, int: torch.int64, float: torch.float32}


@pytest.mark.parametrize(("kind", "stored", "wanted"), TYPES, ids=[str(case[0]) for case in TYPES])
def test_each_type_gives_its_values_alone_in_lists_and_beside_nulls(tmp_path, kind, stored, wanted):
    values = pa.array([*stored, None], kind)
    lists = pa.ListArray.from_arrays([0, 2, 2, 3], values)
    path = write(tmp_path / "a.parquet", {"a": values, "b": lists})
    (batch,) = batches(path, nodes={"x": "b", "cut": "not isnull(b)"}, event={"null": "isnull(a)"})
    assert (batch.x.tolist(), batch.x.dtype) == (wanted, DTYPES[type(wanted[0])])
    assert batch.null.tolist() == [False, False, True]
    assert events(path, "a", cut="not isnull(a)") == wanted


@pytest.mark.parametrize("kind", [pa.uint64(), pa.decimal128(38, 0)], ids=str)
def test_integers_beyond_int64_are_exact_in_expressions_and_refused_as_tensors(tmp_path, kind):
    path = write(tmp_path / "a.parquet", {"id": pa.array([5, 2**64 - 1], kind)})
    assert events(path, "id % 1000") == [5, 615]
    with pytest.raises(DataError, match=r"row 1 of .*does not fit in int64"):
        events(path, "id")


def test_times_of_any_unit_and_writer_are_nanoseconds(tmp_path):
    write(tmp_path / "0.parquet", {"t": pa.array([NOON], pa.timestamp("ms"))})
    write(tmp_path / "1.parquet", {"t": [NOON]}, use_deprecated_int96_timestamps=True, store_schema=False)
    pl.DataFrame({"t": [NOON]}).write_parquet(tmp_path / "2.parquet")
    duckdb.sql(f"select timestamp '{NOON}' as t").write_parquet(str(tmp_path / "3.parquet"))
    assert events(tmp_path, "t") == [DAY * 3 // 2] * 4
    assert events(ak.Array({"t": np.array([NOON], "datetime64[s]")}), "t") == [DAY * 3 // 2]


@pytest.mark.parametrize("int96", [False, True])
@pytest.mark.parametrize("far", [dt.datetime(9999, 12, 31), dt.date(9999, 12, 31)], ids=["time", "date"])
def test_a_time_beyond_nanoseconds_never_wraps(tmp_path, far, int96):
    path = write(tmp_path / "a.parquet", {"t": [far]}, use_deprecated_int96_timestamps=int96)
    with pytest.raises(DataError, match="years 1678 to 2261"):
        events(path, "t")


TEXTS = [pa.string(), pa.large_string(), pa.string_view(), pa.binary(), pa.dictionary(pa.int8(), pa.string())]


@pytest.mark.parametrize("kind", TEXTS, ids=str)
def test_strings_work_through_code_and_comparisons_only(tmp_path, kind):
    path = write(tmp_path / "a.parquet", {"s": pa.array(["é", "", None, "g"], kind)}, row_group_size=3)
    expressions = ['code(s, ["g", "é"])', 's == ""', 's in ["g", "x"]']
    assert events(path, expressions, missing="keep") == [[1, 0, 0], [None, 1, 0], [None] * 3, [0, 0, 1]]
    with pytest.raises(DataError, match="code"):
        events(path, "s")


def test_categories_are_matched_by_value_not_by_each_files_numbering(tmp_path):
    pl.DataFrame({"s": ["b", "a"]}, {"s": pl.Enum(["b", "a"])}).write_parquet(tmp_path / "0.parquet")
    pl.DataFrame({"s": ["a", "b"]}, {"s": pl.Categorical}).write_parquet(tmp_path / "1.parquet")
    duckdb.sql("select 'b'::enum('c', 'b') as s").write_parquet(str(tmp_path / "2.parquet"))
    assert events(tmp_path, 'code(s, ["a", "b"])') == [1, 0, 0, 1, 1]


def test_booleans_integers_and_floats_widen_across_files(tmp_path):
    for number, values in enumerate(([True], pa.array([2], pa.uint8()), pa.array([0.5], pa.float32()))):
        write(tmp_path / f"{number}.parquet", {"a": values})
    assert events(tmp_path, "a") == [1, 2, 0.5]
    assert batches(tmp_path / "[01].parquet", event={"a": "a"})[0]["a"].dtype == torch.int64


@pytest.mark.parametrize(
    ("first", "second", "shown"),
    [
        ([1.5], ["1.5"], ("double", "string")),
        ([1], [[1]], ("int64", "var * int64")),
        ([[1]], [[[1]]], ("var * int64", "var * var * int64")),
        ([NOON], [1], ("timestamp[us]", "int64")),
        ([NOON], [dt.timedelta(1)], ("timestamp[us]", "duration[us]")),
        (
            *(pa.array([[[1] * n]], pa.list_(pa.list_(pa.int8(), n))) for n in (2, 3)),
            ("2 * int8", "3 * int8"),
        ),
    ],
)
def test_conflicting_types_are_an_error_that_shows_both(tmp_path, first, second, shown):
    paths = [write(tmp_path / f"{n}.parquet", {"a": a, "b": [n]}) for n, a in enumerate((first, second))]
    with pytest.raises(DataError) as error:
        events(tmp_path, "isnull(a)")
    for path, kind in zip(paths, shown, strict=True):
        assert f"{kind} in {path}" in str(error.value)
    assert events(tmp_path, "b") == [0, 1]


@pytest.mark.parametrize(
    "name",
    ["a b", "ts/list", "a.b", "a.list.element", "lambda", "é[0]*", '"', "1", "", "__a", "ARROW:schema"],
)
@pytest.mark.parametrize("stored_schema", [True, False])
def test_any_name_can_be_read(tmp_path, name, stored_schema):
    columns = {"a": [[9, 9]], name: [[1, 2]], "s": [[{name: 3, "z": 9}, {name: 4, "z": 9}]]}
    path = write(tmp_path / "a.parquet", columns, store_schema=stored_schema)
    for source in (path, ak.Array(columns)):
        assert nodes(source, [f"col({name!r})", f"col({'s.' + name!r})"]) == [[[1, 3], [2, 4]]]


def test_a_flat_name_with_a_dot_reads_like_a_field(tmp_path):
    path = write(tmp_path / "a.parquet", {"Part": [2], "Part.fPx": [[1.0, 2.0]]})
    assert nodes(path, "Part.fPx * Part") == [[2, 4]]


def test_two_columns_of_one_name_are_refused_only_when_asked_for(tmp_path):
    path = write(tmp_path / "a.parquet", pa.table([[1], [2], [3]], ["a", "a", "b"]))
    assert events(path, "b") == [3]
    with pytest.raises(DataError, match='several columns named "a"'):
        events(path, "a")


def test_columns_that_are_not_asked_for_never_matter(tmp_path):
    odd = {
        "map": pa.array([[("k", [1])], None], pa.map_(pa.string(), pa.list_(pa.int8()))),
        "blob": [b"\xff\xfe", b""],
        "uuid": pa.array([b"\xff" * 16] * 2, pa.uuid()),
        "ragged": [[[1], [2, 3]], []],
        "far": [dt.date(9999, 1, 1)] * 2,
    }
    inside = pa.StructArray.from_arrays([*map(pa.array, odd.values()), [3, 4]], [*odd, "z"])
    path = write(tmp_path / "a.parquet", odd | {"s": inside, "z": [1, 2]})
    assert events(path, ["z", "s.z"]) == [[1, 3], [2, 4]]
    for expression, cause in (("map.key", "part of a map"), ('blob == "a"', "not UTF-8"), ("s", "struct")):
        with pytest.raises(DataError, match=cause):
            events(path, expression)
