from pathlib import Path

import pandas as pd
import pyarrow as pa
import pytest

BIG = 2**53


def joining(table):
    return ["a.parquet", "--group-by", "id", "--join", f"{table}:id"]


@pytest.mark.parametrize(
    ("ours", "theirs"),
    [
        (pa.array([2, 1], pa.int32()), pa.array([1, 2], pa.int64())),
        (pa.array([BIG + 1, BIG], pa.int64()), pa.array([BIG, BIG + 1], pa.uint64())),
        (pa.array([2, 1]), pa.array([1.0, 2.0])),
        (pa.array([2.0, 1.0]), pa.array([1, 2])),
        (pa.array([2, 1]), pa.array([1, 2], pa.decimal128(38, 0))),
        (pa.array(["7", "007"], pa.string_view()), pa.array(["007", "7"]).dictionary_encode()),
    ],
)
def test_keys_of_different_types_match_by_value(ours, theirs, write, convert):
    write("a.parquet", {"id": ours})
    write("t.parquet", {"id": theirs, "y": [10, 20]})
    assert [event["y"] for event in convert(*joining("t.parquet"))["a.parquet"]] == [20, 10]


@pytest.mark.parametrize(
    ("ours", "theirs", "cause"),
    [
        (["007"], [7], "is text in"),
        ([BIG + 1], [float(BIG)], "cannot hold ids this large"),
        (pa.array([2**24], pa.float32()), [2**24], "cannot hold ids this large"),
        ([0.1], pa.array([0.1], pa.float32()), "rounding"),
        ([1.5], [1], "does not fit"),
        ([-1], pa.array([2**64 - 1], pa.uint64()), "does not fit"),
        (["abc"], ["ab"], "no row for id 'abc'"),
        ([BIG + 1], [BIG], f"no row for id {BIG + 1}"),
        ([1], pa.array([], pa.int64()), "no row for id 1"),
        ([1], [1, None], "null or NaN"),
        ([1], [1, 2, 2], "id 2 is twice in"),
    ],
)
def test_keys_that_do_not_match_one_row_exactly_are_named(ours, theirs, cause, write, refused):
    write("a.parquet", {"id": ours})
    write("t.parquet", {"id": theirs, "y": [0] * len(theirs)})
    message = refused(*joining("t.parquet"))
    assert cause in message and "t.parquet" in message


def test_a_table_may_span_files_of_different_widths_and_partitions(write, convert):
    write("a.parquet", {"id": [BIG, 1]})
    write("t/label=0/x.parquet", {"id": pa.array([1], pa.int8()), "y": pa.array([1], pa.int8())})
    write("t/label=1/x.parquet", {"y": [1000], "id": [BIG]})
    assert convert(*joining("t/*/*.parquet"))["a.parquet"] == [
        {"id": BIG, "y": 1000, "label": 1},
        {"id": 1, "y": 1, "label": 0},
    ]


def test_the_files_of_a_table_must_agree(write, refused):
    write("a.parquet", {"id": [1]})
    write("t/x.parquet", {"id": [1], "y": [1]})
    for other, cause in [
        ({"id": [1], "y": [2]}, "in both"),
        ({"id": [2]}, "only one"),
        ({"id": [2], "y": ["s"]}, "differ"),
    ]:
        write("t/z.parquet", other)
        assert cause in refused(*joining("t"))


def test_truth_with_no_hits_is_reported(write, convert):
    write("a.parquet", {"id": [1]})
    pd.DataFrame({"y": [5, 6, 7]}).rename_axis("id").to_parquet("t.parquet")
    assert convert(*joining("t.parquet"))["a.parquet"] == [{"id": 1, "y": 6}]
    assert "2 of the 3 rows of t.parquet have no hits" in convert.notes


def test_a_name_that_is_taken_gets_the_table_as_a_prefix(write, convert):
    write("a.parquet", {"id": [1], "x": [1]})
    write("truth/0.parquet", {"id": [1], "x": [2], "truth_x": [3]})
    assert convert(*joining("truth/*.parquet"))["a.parquet"] == [
        {"id": 1, "x": [1], "truth_truth_x": 2, "truth_x": 3}
    ]
    assert 'written as "truth_truth_x"' in convert.notes


def test_a_key_may_come_from_an_earlier_table_and_columns_keep_the_keys(write, convert):
    write("a.parquet", {"id": [1, 1], "s": [0, 1], "t": [1, 2], "junk": [0, 0]})
    write("t.parquet", {"id": [1], "run": [9]})
    write("r.parquet", {"run": [9], "year": [2020]})
    write("s.parquet", {"s": [1, 0], "z": [-1, -2]})
    flags = ["--join", "r.parquet:run", "--join", "s.parquet:s", "--columns", "t"]
    assert convert(*joining("t.parquet"), *flags)["a.parquet"] == [
        {"id": 1, "s": [0, 1], "t": [1, 2], "run": 9, "year": 2020, "z": [-2, -1]}
    ]


def test_events_that_are_already_rows_can_be_joined(write, convert):
    write("a.parquet", {"s": [[1, 0], None, [], [1]]}, row_group_size=3)
    write("s.parquet", {"s": [0, 1], "z": [5, 6]})
    events = convert("a.parquet", "--join", "s.parquet:s", "--row-group-size", 1)["a.parquet"]
    assert [event["z"] for event in events] == [[6, 5], None, [], [6]]


@pytest.mark.parametrize("text", ["t.parquet", "t.parquet:", ":id", "memory://t.parquet"])
def test_a_join_needs_a_table_and_a_key(text, write, refused):
    write("a.parquet", {"id": [1]})
    assert "TABLE:KEY" in refused("a.parquet", "--join", text)


@pytest.mark.parametrize(
    ("ids", "text", "values"),
    [
        (["7", "007", "NA"], "id,y\n007,1\n7,2\nNA,3\n", [2, 1, 3]),
        ([7, 8], "id,y\n007,1\n8.0,2\n", [1, 2]),
        ([BIG + 1, BIG], f"id,y\n{BIG},{2**64 - 1}\n{BIG + 1},1\n", [1, 2**64 - 1]),
        ([1, 2], f"id,y\n1,{BIG + 1}\n2,\n", [BIG + 1, None]),
        ([1, 2], "\ufeffid ; y\r\n1 ; +1.5\r\n;\r\n\r\n2 ; NA\r\n", [1.5, None]),
        ([1, 2], "id,y\n1,007\n  \n2,7\n", ["007", "7"]),
        ([1, 2], "id,y\n1,04.03.2020\n2,31.12.1999\n", ["04.03.2020", "31.12.1999"]),
        ([1, 2], "id,y\n1,1.2.3\n2,10.0.0.1\n", ["1.2.3", "10.0.0.1"]),
        ([1, 2], "id\ty\n1\tTrue\n2\tfalse", [True, False]),
        ([1, 2], ',id,y\n0,1,"a,\nb"\n1,2,NA\n', ["a,\nb", "NA"]),
    ],
)
def test_a_csv_keeps_its_keys_and_values_exact(ids, text, values, write, convert):
    write("a.parquet", {"id": ids})
    Path("t.csv").write_bytes(text.encode())
    assert convert(*joining("t.csv"))["a.parquet"] == [
        {"id": i, "y": y} for i, y in zip(ids, values, strict=True)
    ]


@pytest.mark.parametrize(
    ("text", "cause"),
    [
        (b"id;y\n1;1,234\n", "decimal_point or thousands"),
        (b"id,y\n1,1.5\n2,2.5\n3,2.S\n", "'2.S' is not one"),
        (b"id;y\n1;1.234.567,5\n", "'1.234.567,5' is not one"),
        (b"id,y\n1,9007199254740993\n2,0.0\n", "would be rounded"),
        (b"id,y\n1,9007199254740993.0\n", "would be rounded"),
        (b"id,y\n1,(1.5)\n", "'(1.5)' is not one"),
        (b"id,y\n1,1\ntotal,1\n", "total"),
        (b"id,y\n1,1\n,2\n", "null or NaN"),
        (b"id,y\n1,1\n01,2\n", "id 1 is twice"),
        (b"id,y\n1,1,1\n", "Expected 2 columns"),
        (b"id,y,y\n1,1,1\n", 'several columns named "y"'),
        (b"ID,y\n1,1\n", 'Did you mean "ID"'),
        (b"id,y\n", "no row for id 1"),
        (b"id,y\n1,\xe9\n", "UTF8"),
        (b"", "has no bytes"),
    ],
)
def test_a_doubtful_csv_is_refused(text, cause, write, refused):
    write("a.parquet", {"id": [1]})
    Path("t.csv").write_bytes(text)
    message = refused(*joining("t.csv"))
    assert cause in message and "t.csv" in message


def test_options_are_those_of_a_source_and_their_columns_keep_its_names(write, convert):
    write("a.parquet", {"run": [1, 1], "id": [1, 2]})
    Path("t.csv").write_text("A title\nrun,id,y\n1,2,5\n1,1,6\n")
    options = "{csv: {skip_rows: 1}, join: {all: {files: t.csv, key: run, many: true}}, define: {z: 2 * y}}"
    first, _ = convert("a.parquet", "--join", "t.csv:run,id", "--options", options)["a.parquet"]
    assert first == {"run": 1, "id": 1, "y": 6, "all.run": [1, 1], "all.id": [2, 1], "all.y": [5, 6], "z": 12}
