"""Which row of a side table, and which hits, belong to an event."""

import os
import uuid

import pyarrow as pa
import pytest

from jaggraph import DataError, EventDataModule, Join, Source
from jaggraph._formats import side_table


def with_friends(write, rows, name="{}_friend"):
    """Writes files with those numbers of rows, each with a friend that has the same ids."""
    first = 0
    for stem, count in rows.items():
        ids = list(range(first, first + count))
        write(f"events/{stem}.parquet", {"id": ids})
        write(f"friends/{name.format(stem)}.parquet", {"id": ids})
        first += count


@pytest.mark.parametrize(
    "rows",
    [
        {"part_1": 3, "part_10": 2},
        {"part_1": 2, "part_10": 2, "part_2": 2},
        {f"chunk{number}": 2 for number in range(11)},
        {"top": 2, "top_extra": 2, "qcd": 2},
    ],
)
@pytest.mark.parametrize("name", ["{}", "{}_friend", "scores_{}", "{}.scores"])
@pytest.mark.parametrize("spelling", ["folder", "glob", "list"])
def test_without_a_key_files_are_paired_by_name(rows, name, spelling, write, read):
    with_friends(write, rows, name)
    backwards = [f"friends/{name.format(stem)}.parquet" for stem in reversed(rows)]
    friends = {"folder": "friends", "glob": "friends/*.parquet", "list": backwards}[spelling]
    found = read(Source("events", join={"friend": Join(friends)}), "id", "friend.id")
    assert sorted(found) == [(number, number) for number in range(sum(rows.values()))]


def test_the_rows_of_each_pair_are_counted(write, refused):
    with_friends(write, {"a": 3, "b": 2})
    write("friends/a_friend.parquet", {"id": [0, 1]})
    write("friends/b_friend.parquet", {"id": [2, 3, 4]})
    message = refused(Source("events", join={"friend": Join("friends")}), "friend.id")
    assert "2 rows in" in message and "a_friend.parquet" in message


def test_files_whose_names_do_not_pair_are_refused(write, refused):
    for name in ("events/qcd", "events/top", "friends/job1", "friends/job2"):
        write(f"{name}.parquet", {"id": [0, 1]})
    assert "qcd.parquet" in refused(Source("events", join={"friend": Join("friends")}), "friend.id")


def test_one_table_follows_many_files_if_their_order_is_sure(write, read, refused):
    files = [write(f"events/chunk{number}.parquet", {"id": [number]}) for number in range(11)]
    join = {"friend": Join(write("all.parquet", {"id": range(11)}))}
    assert "chunk10.parquet comes before" in refused(Source("events", join=join), "friend.id")
    assert read(Source(files, join=join), "id", "friend.id") == [(number, number) for number in range(11)]


def test_an_event_is_never_cut_in_two_by_the_order_of_the_files(write, read):
    files = [write(f"in/part{n}.csv", f"id,t\n{n},1\n{n + 1},0\n") for n in range(12)]
    # A folder gives part10 before part2.
    assert dict(read(Source("in", group_by="id"), "id", "t")) == {
        **{n: [0, 1] for n in range(1, 12)},
        0: [1],
        10: [1, 0],
        12: [0],
    }
    assert read(Source(files, group_by="id"), "t") == [([1],), *[([0, 1],)] * 11, ([0],)]


def test_hits_that_are_spread_over_files_are_one_event(write, read):
    for detector in range(4):
        write(f"in/detector{detector}.csv", f"id,t\n1,{detector}\n2,0\n")
    with pytest.warns(UserWarning, match="both begin with id 1"):
        assert read(Source("in", group_by="id"), "t") == [([0, 1, 2, 3],), ([0] * 4,)]


@pytest.fixture(params=["small", "large"])
def joined(request, write, read, monkeypatch):
    """Joins a table to events, given the keys of each. Gives each event's row of the table."""
    if request.param == "large":
        monkeypatch.setattr(side_table, "MEMORY_ROWS", 0)
        monkeypatch.setattr(side_table, "MEMORY_BYTES", 0)

    def joined(ours, theirs, **join):
        write("events.parquet", ours)
        write("table.parquet", theirs | {"row": range(len(pa.table(theirs)))})
        source = Source("events.parquet", join={"t": Join("table.parquet", list(ours), **join)})
        return [row for (row,) in read(source, "t.row")]

    return joined


def test_both_zeros_are_one_key(joined):
    assert joined({"a": [-0.0, 0.0, 1.0], "b": [1, 2, 1]}, {"a": [1.0, 0.0, -0.0], "b": [1, 1, 2]}) == [
        1,
        2,
        0,
    ]
    assert joined({"a": [-0.0, 1.0]}, {"a": [1.0, 0.0]}) == [1, 0]


def test_a_key_that_the_type_of_the_table_cannot_hold_has_no_row(joined):
    unsigned = pa.array([2**64 - 1, 5], pa.uint64())
    assert joined({"a": [-1, 5]}, {"a": unsigned}, required=False) == [None, 1]
    assert joined({"a": unsigned}, {"a": [-1, 5]}, required=False) == [None, 1]
    assert joined({"a": [300, 5]}, {"a": pa.array([44, 5], pa.int8())}, required=False) == [None, 1]
    with pytest.raises(DataError, match="-1"):
        joined({"a": [-1, 5]}, {"a": unsigned})


def test_a_uuid_joins_its_text(joined):
    ids = [uuid.UUID(int=number * 3**70) for number in range(3)]
    typed = pa.array([each.bytes for each in ids], pa.uuid())
    assert joined({"a": typed}, {"a": [str(each) for each in reversed(ids)]}) == [2, 1, 0]
    assert joined({"a": [str(each) for each in reversed(ids)]}, {"a": typed}) == [2, 1, 0]


def test_a_key_of_kilobytes_is_refused_with_the_limit(write, refused):
    write("a.parquet", {"id": ["x" * 8000, "y"], "n": [0, 1]})
    assert "1,024" in refused(Source("a.parquet", join={"t": Join("a.parquet", ["id", "n"])}), "t.n")


@pytest.mark.parametrize("name", ["table.parquet", "table.csv"])
@pytest.mark.parametrize("key", ["id", None])
def test_a_small_table_that_is_replaced_between_epochs_is_an_error(name, key, write):
    def table(y):
        return f"id,y\n0,{y}\n1,{y}\n" if name.endswith("csv") else {"id": [0, 1], "y": [y, y]}

    source = Source(write("events.parquet", {"id": [0, 1]}), join={"t": Join(write(name, table(1)), key)})
    loader = EventDataModule(train=source, event={"y": "t.y"}, batch_size=2).train_dataloader()
    assert [batch["y"].tolist() for batch in loader] == [[1, 1]]
    os.replace(write(f"new-{name}", table(2)), name)
    with pytest.raises(DataError, match=f"{name} has changed"):
        list(loader)


def test_a_list_key_with_a_null_in_any_item_has_no_row(joined):
    pairs = pa.list_(pa.int64(), 2)
    ours = pa.array([[None, 2], [1, None], [1, 2]], pairs)
    assert joined({"a": ours}, {"a": pa.array([[0, 0], [1, 2]], pairs)}, required=False) == [None, None, 1]
