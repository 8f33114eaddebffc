import pyarrow as pa
import pytest

from jaggraph import DataError
from tests.formats.reference import batches, events, nodes, write

# In each, the second value of the event in row 2 is null.
HOLES = {
    "value": [[{"e": 1.0}], [], [{"e": 2.0}, {"e": None}]],
    "struct in a list": [[{"e": 1.0}], [], [{"e": 2.0}, None]],
    "beside a null list": [[{"e": 1.0}], None, [{"e": 2.0}, None]],
    "beside a null struct": [{"e": [1.0]}, None, {"e": [2.0, None]}],
    "integer": [[{"e": 1}], [], [{"e": 2}, {"e": None}]],
}


@pytest.fixture(params=HOLES)
def holed(request, tmp_path):
    write(tmp_path / "0.parquet", {"hits": HOLES[request.param][:1]})
    write(tmp_path / "1.parquet", {"hits": HOLES[request.param]}, row_group_size=2)
    return tmp_path


def test_a_null_is_an_error_that_names_the_expression_file_and_row(holed):
    with pytest.raises(
        DataError, match=r'nodes\.x\[0\] "hits\.e \+ 1" in row 2 of .*/1\.parquet: it is null'
    ):
        nodes(holed, ["hits.e + 1"])


@pytest.mark.parametrize(("missing", "value"), [("keep", None), (-7, -7)])
def test_missing_decides_what_a_null_becomes(holed, missing, value):
    assert nodes(holed, ["hits.e"], missing=missing) == [[[1]], [[1]], [], [[2], [value]]]


def test_isnull_and_fill_see_it(holed):
    assert nodes(holed, "isnull(hits.e)") == [[False], [False], [], [False, True]]
    assert nodes(holed, "fill(hits.e, 9)") == [[1], [1], [], [2, 9]]


def test_a_cut_that_is_null_is_false(holed):
    (batch,) = batches(holed, nodes={"x": "hits.e", "cut": "hits.e < 5"}, cut="not hits.e[0] > 5")
    assert (batch.entry.tolist(), batch.x.tolist()) == ([0, 1, 3], [1, 1, 2])


@pytest.mark.parametrize("missing", ["raise", "keep", 0])
@pytest.mark.parametrize("values", [[1, None], [True, None]])
def test_a_null_label_always_raises(tmp_path, values, missing):
    with pytest.raises(DataError, match=r"row 1 of .*null.*fill"):
        events(write(tmp_path / "a.parquet", {"y": values}), "y", missing=missing)


def test_the_required_fields_of_a_null_struct_are_null(tmp_path):
    kind = pa.struct([pa.field("a", pa.int64(), False), pa.field("b", pa.list_(pa.int64()), False)])
    path = write(tmp_path / "a.parquet", {"s": pa.array([{"a": 5, "b": [1]}, None], kind)})
    assert events(path, ["fill(s.a, -1)", "count(s.b)"]) == [[5, 1], [-1, 0]]


def test_a_null_typed_column_is_null_in_the_other_files_type(tmp_path):
    path = write(tmp_path / "0.parquet", {"a": pa.nulls(2), "s": pa.nulls(2)})
    assert events(path, "a", missing="keep") == [None, None]
    write(tmp_path / "1.parquet", {"a": [2**53 + 1], "s": ["u"]})
    assert events(tmp_path, "fill(a, 0)") == [0, 0, 2**53 + 1]
    assert events(tmp_path, 'fill(s == "u", False)') == [False, False, True]


def test_a_null_inner_list_is_a_row_of_nulls(tmp_path):
    path = write(tmp_path / "a.parquet", {"a": [[None, [1.0, None]], None, [[3.0, 4.0]]]})
    assert nodes(path, "a", missing="keep") == [[[None, None], [1, None]], [], [[3, 4]]]
    with pytest.raises(DataError, match=r"row 0 of .*null"):
        nodes(path, "a")


def test_a_null_list_beside_a_full_one_is_a_null_for_each_node(tmp_path):
    path = write(tmp_path / "a.parquet", {"a": [[1], [2]], "b": [[1], None]})
    with pytest.raises(DataError, match=r"row 1 of .*null"):
        nodes(path, ["a", "b"])
    assert nodes(path, ["a", "b"], missing=-1) == [[[1, 1]], [[2, -1]]]
