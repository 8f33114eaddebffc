"""Lists at any depth: random programs against plain Python, and the forms of the manual."""

import hashlib
import math
import re
import tracemalloc

import awkward as ak
import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
import torch
from pyarrow import feather

from jaggraph import DataError, EventDataModule, to_graphs
from jaggraph._dataset.dataset import Dataset
from jaggraph._expressions import lists
from tests.expressions import reference

EVENT = {"a": [1, 2], "b": [10, 20, 30], "n": [[1, 2], [], [3]], "s": 7, "w": "text", "f": [0.5]}


def values(text, events=(EVENT,)):
    data = EventDataModule(
        test=events if isinstance(events, ak.Array) else ak.Array(list(events)), define={"value": text}
    )
    return ak.concatenate(list(data.events("test"))).value.to_list()


@pytest.mark.parametrize("seed", range(40))
def test_random_programs_equal_python_on_each_event(seed, tmp_path, monkeypatch):
    rng = np.random.default_rng(seed)
    table, programs = reference.random_events(rng, 30), reference.random_program(rng, 30)
    pq.write_table(table, tmp_path / "a.parquet", row_group_size=[30, 7, 1][seed % 3] if seed < 4 else 30)
    if seed % 2:  # so that pairs are computed for a few events at a time
        monkeypatch.setattr(lists, "PART_VALUES", 4)
    define = {f"p{number}": program.text for number, program in enumerate(programs)}
    chunks = list(EventDataModule(test=tmp_path, define=define).events("test"))
    for name, program in zip(define, programs, strict=True):
        found = [value for chunk in chunks for value in chunk[name].to_list()]
        assert found == [program.run(event) for event in table.to_pylist()], program.text


@pytest.mark.parametrize("scale", [1, 2**60, 0.5])
@pytest.mark.parametrize("name", [name for name in reference.REDUCERS if name not in ("count", "any", "all")])
def test_a_reducer_with_no_axis_reduces_the_nodes_of_ragged_lists(name, scale):
    table = reference.random_events(np.random.default_rng(1), 60)
    back = "" if name.startswith("arg") else f" // {scale}"

    def across(lists, depth):
        if not depth:
            return reference.REDUCERS[name](lists)
        lists = [each or [] for each in lists]
        return [
            across([(each[i:] or [None])[0] for each in lists], depth - 1)
            for i in range(max(map(len, lists), default=0))
        ]

    for column, depth in (("n", 1), ("d", 2)):
        found = values(
            f"{name}({column} * 16 * {scale}){back} // {1 if not back else 16}", ak.from_arrow(table)
        )
        assert found == [across(each or [], depth) for each in table[column].to_pylist()]


@pytest.mark.parametrize(
    ("text", "expected"),
    [
        ("sum(n, axis=-1)", [3, 0, 3]),
        ("mean(n, axis=-1)", [1.5, None, 3]),
        ("n[:, 0]", [1, None, 3]),
        ("n[..., -1]", [2, None, 3]),
        ("n[0]", [1, 2]),
        ("n[2, 0]", 3),
        ("n[b > 10, 0]", [None, 3]),
        ("n * b", [[10, 20], [], [90]]),
        ("flatten(n)", [1, 2, 3]),
        ("b[1:] - b[:-1]", [10, 10]),
        ("b[b > 10]", [20, 30]),
        ("n[n > 1]", [[2], [], [3]]),
        ("b[n]", [[20, 30], [], [None]]),
        ("b[None, :] - a[:, None]", [[9, 19, 29], [8, 18, 28]]),
        ("sum(a[:, None], axis=-1)", [1, 2]),
        ("n[0][:, None] - b[None, :]", [[-9, -19, -29], [-8, -18, -28]]),
        ("b * n[0]", [[10, 20], [20, 40], [30, 60]]),
        ("concat(a, b, s)", [1, 2, 10, 20, 30, 7]),
        ("concat(f, 1, s)", [0.5, 1, 7]),
        ("concat(n, a)", [[1, 2], [], [3], [1, 2]]),
        ("concat(w, 'x') == 'x'", [False, True]),
        ("full_like(a, 5)", [5, 5]),
        ("local_index(b)", [0, 1, 2]),
        ("local_index(n)", [[0, 1], [], [0]]),
        ("argmax(b)", 2),
        ("argmin(n, axis=-1)", [0, None, 0]),
        ("argmax([s, 9])", 1),
        ("reshape(b, [-1, 3])", [[10, 20, 30]]),
        ("reshape(concat(b, s), [2, -1])", [[10, 20], [30, 7]]),
        ("entry()", 0),
        ("sum(b, by=b == 20)", [40, 20, 40]),
        ("local_index(b) == argmax(b, by=b > 10)", [True, False, True]),
        ("sum(n, by=b != 20)", [[4, 2], [], [4, 2]]),
        ("mean(b, by=lookup(b, {10: 'u', 30: 'u'}))", [20, None, 20]),
        ("count(b, by=b / 0 * 0)", [None] * 3),
        ("quantile(b, 1 / 4)", 15),
        ("quantile(n, 0.5)", [2, 2]),
        ("isnan(quantile(concat(f, nan, 1), 0))", True),
        ("quantile(concat(f, inf), 1)", math.inf),
        ("argsort(concat(nan, s, f))", [2, 1, 0]),
        ("argsort(alphabetical(concat(w, 'a')))", [1, 0]),
        ("b[index_of(n, concat(3, a))]", [[20, 30], [], [10]]),
        ("index_of(20, b)", 1),
        ("index_of(2**62 + a, concat(a, 2**62 + 2))", [None, 2]),
        ("index_of(w, concat('x', w, w))", 1),
        ("lookup(w, {'text': 1.5, 'x': 2})", 1.5),
        ("lookup(2, {1: 'a', 2: 'b'}) == 'b'", True),
    ],
)
def test_the_forms_of_the_manual(text, expected):
    assert values(text) == [expected]


@pytest.mark.parametrize(
    ("text", "cause"),
    [
        ("quantile(b, 2)", "constant q from 0 to 1"),
        ("quantile(b, s)", "constant q from 0 to 1"),
        ("sum(b, by=s)", "by needs a list"),
        ("sum(b, by=a)", "different lengths"),
        ("sum(b, by=n)", "a key for each item"),
        ("sum(n, by=n, axis=-1)", "given by and axis, but it takes axis and keepdims, or else by"),
        ("index_of(a, n)", "use flatten"),
        ("index_of(w, a)", "mixes text with numbers"),
        ("lookup(s, {1: 2, 1.0: 3})", "a key twice"),
        ("lookup(s, {})", "lookup is written"),
    ],
)
def test_wrong_operands_of_the_matching_functions_are_named(text, cause):
    with pytest.raises(ValueError, match=cause):
        values(text)


def test_the_matching_functions_are_described_as_they_can_be_read_again():
    texts = ["quantile(b, 0.5, by=b > 10)", "lookup(b, {10: -1.5, 20: 2})", "index_of(b, b)", "argsort(b)"]
    data = EventDataModule(test=ak.Array([EVENT]), nodes={"x": texts}, missing=0)
    assert [
        each["expression"] for each in data.describe()["nodes"]["nodes"]["tensors"]["x"]["columns"]
    ] == texts
    assert data.preview("test").x.tolist() == [[10, -1.5, 0, 0], [25, 2, 1, 1], [25, 0, 2, 2]]


def test_nan_is_both_the_least_and_the_greatest():
    events = [{"a": [1.0, math.inf, math.nan, None]}, {"a": [2.0, 1.0]}]
    assert values("isnan(min(a)) and isnan(max(a))", events) == [True, False]
    assert values("concat(argmin(a), argmax(a))", events) == [[2, 2], [1, 0]]
    assert values("concat(argmin(a[:, None]), argmax(a[:, None]))", events) == [[2, 2], [1, 0]]


@pytest.mark.parametrize(
    ("x", "expected"),
    [
        ("b[1:] - b[:-1]", [10, 10]),
        ("b[b > 10]", [20, 30]),
        ("n[0]", [1, 2]),
        (["n[0]", "n[0] * s"], [[1, 7], [2, 14]]),
        (["b", "n[0]"], [[10, 1, 2], [20, 1, 2], [30, 1, 2]]),
        ("b[None, :] - a[:, None]", [[9, 19, 29], [8, 18, 28]]),
        ("concat(s)", [7]),
        ("reshape(b, [-1, 1])", [[10], [20], [30]]),
    ],
)
def test_any_list_can_be_the_nodes(x, expected):
    assert to_graphs(ak.Array([EVENT]), {"x": x}).x.tolist() == expected


def test_only_kept_nodes_and_events_need_lists_of_one_size():
    events = ak.Array([EVENT, EVENT | {"n": [[5], [6, 7]], "b": [1]}])
    assert to_graphs(events, {"x": "n", "cut": "count(n, axis=-1) == 2"}).x.tolist() == [[1, 2], [6, 7]]
    assert to_graphs(events, event={"y": "b[:2]"}, cut="count(b) > 1")["y"].tolist() == [[10, 20]]
    with pytest.raises(DataError, match=r"row 0 .* inner size varies.* axis=-1.* flatten.* explode"):
        to_graphs(events, {"x": "n"})


@pytest.mark.parametrize("kind", [pa.list_(pa.float64()), pa.list_(pa.float64(), 2)], ids=str)
def test_inner_axes_keep_their_size_through_null_and_empty_lists(kind):
    xy = pa.array([[], [[1, 2], None, [3, 5]], None], pa.list_(kind))
    table = {
        "xy": xy,
        "v": pa.array([[1, 1], [1, 2], None], kind),
        "one": pa.array([[], [[2], [3], [4]], []], pa.list_(pa.list_(pa.int64(), 1))),
    }
    nodes = {"fill(xy - xy[0], 9)": [[0, 0], [9, 9], [2, 3]], "fill(xy, 1) * one": [[2, 4], [3, 3], [12, 20]]}
    nodes["fill(xy * one, 0)"] = [[2, 4], [0, 0], [12, 20]]
    event = {"sum(xy)": [[0, 0], [4, 7], [0, 0]], "fill(v - mean(xy), 9)": [[9, 9], [-1, -1.5], [9, 9]]}
    if pa.types.is_fixed_size_list(kind):  # Where the type has no size, a null list has none before a tensor.
        nodes["fill(xy, 8)[:, 1]"] = [2, 8, 5]
        event |= {"sum(xy)[1]": [0, 7, 0], "all(sum(xy) > 0)": [False, True, False]}
        event["sum(fill(xy, 10))"] = [[0, 0], [14, 17], [0, 0]]
    batch = EventDataModule(
        test=ak.from_arrow(pa.table(table)),
        nodes={"extra": {f"n{i}": text for i, text in enumerate(nodes)}},
        event={f"e{i}": text for i, text in enumerate(event)},
    ).preview("test")
    assert [batch[f"n{i}"].tolist() for i in range(len(nodes))] == list(nodes.values())
    assert [batch[f"e{i}"].tolist() for i in range(len(event))] == list(event.values())


@pytest.mark.parametrize(
    ("text", "expected"),
    [
        ("a + 1", [None, [2]]),
        ("a + b", [None, [3]]),
        ("fill(a, 0)", [None, [1]]),
        ("n * 2", [[None, [2]], []]),
        ("a[:1]", [None, [1]]),
        ("b + s", [[None], [9]]),
        ("concat(count(a), sum(a), max(a))", [[0, 0, None], [1, 1, 1]]),
        ("concat(a, b, flatten(n))", [[5, 1], [1, 2]]),
    ],
)
def test_a_null_list_stays_null_and_has_no_items(text, expected):
    events = [{"a": None, "b": [5], "n": [None, [1]], "s": None}, {"a": [1], "b": [2], "n": [], "s": 7}]
    assert values(text, events) == expected


@pytest.mark.parametrize("row_group_size", [1, 2])
def test_a_list_of_one_item_is_never_repeated_unless_its_type_fixes_that_size(row_group_size, tmp_path):
    rows = [{"a": [[1], [2]], "b": [[10, 20], [30, 40]]}, {"a": [[1, 2]], "b": [[5, 6]]}]
    pq.write_table(pa.Table.from_pylist(rows), tmp_path / "a.parquet", row_group_size=row_group_size)
    for x in ("sum(a * b, axis=-1)", "a * b"):
        with pytest.raises(DataError, match=r"row 0 of .*(different lengths, 1 and 2|size varies)"):
            list(EventDataModule(test=tmp_path, nodes={"x": x}).test_dataloader())
    with pytest.raises(DataError, match="different lengths, 1 and 3"):
        values("flatten(mu + jet)", [{"mu": [[1]], "jet": [[10, 20, 30]]}])
    assert values("flatten(reshape(mu, [-1, 1]) + jet)", [{"mu": [[1]], "jet": [[10, 20, 30]]}]) == [
        [11, 21, 31]
    ]


def test_a_one_hot_label_with_two_winners_is_null():
    events = ak.Array({"a": [1, 1, 0], "b": [0, 1, 0], "p": [[0.2, 0.8], [0.5, 0.5], [0.9, 0.1]]})
    assert values("argmax([a, b])", events) == [0, None, None]
    assert to_graphs(events, event={"y": "fill(argmax([p]), -1)"})["y"].tolist() == [1, -1, 0]
    with pytest.raises(DataError, match=r"row 1 of .* it is null"):
        to_graphs(events, event={"y": "argmax([a, b])"})


def test_an_inner_axis_meets_the_inner_axis_of_an_event_tensor_too():
    xyz = np.arange(9).reshape(1, 3, 3) ** 2
    assert (
        to_graphs(ak.Array({"xyz": xyz}), event={"y": "xyz - xyz[0]"})["y"].tolist()
        == (xyz - xyz[0, 0]).tolist()
    )


@pytest.mark.parametrize("fixed", [False, True])
@pytest.mark.parametrize("second", ["pt", "eta"])
@pytest.mark.parametrize("choice", [{"sort_by": "-pt"}, {"cut": "pt > 1"}, {"limit": 2}], ids=str)
def test_pairs_of_nodes_are_refused_where_only_their_first_axis_would_move(choice, second, fixed):
    pt = np.array([[1.0, 3.0, 2.0], [6.0, 5.0, 4.0]])
    events, x = (
        ak.Array({"pt": pt if fixed else pt.tolist(), "eta": pt.tolist()}),
        f"pt[:, None] - {second}[None, :]",
    )
    with pytest.raises(DataError, match="each pair of nodes, but cut, sort_by and limit move only its first"):
        to_graphs(events, {"x": x, **choice})
    assert to_graphs(events, {"x": x, "limit": 3}).x[:3].tolist() == (pt[0, :, None] - pt[0]).tolist()


def test_pairs_with_another_list_can_be_sorted():
    events = ak.Array({"jet": [[1, 2], [3, 5, 4]], "mu": [[10, 20], [30, 40]]})
    nodes = {"x": "jet[:, None] + mu[None, :]", "sort_by": "-jet"}
    assert to_graphs(events, nodes).x.tolist() == [[12, 22], [11, 21], [35, 45], [34, 44], [33, 43]]
    nodes["x"] = "jet[:, None] + reshape(mu, [1, -1])"
    assert to_graphs(events[:1], nodes).x.tolist() == [[12, 22], [11, 21]]


@pytest.mark.parametrize(
    ("arguments", "reason"),
    [
        ({"event": {"y": "sum(s, axis=-1)"}}, "needs a list"),
        ({"event": {"y": "flatten(s)"}}, "needs a list"),
        ({"event": {"y": "a[:, 0]"}}, "names 2 axes of a value that has 1"),
        ({"event": {"y": "a[f]"}}, r"must be an integer.* Write int\(f\)"),
        ({"event": {"y": "a[n > 1]"}}, "a mask needs a boolean for each node"),
        ({"event": {"y": "hash(f[0])"}}, r"integers and text.* hash\(int\(f\[0\]\)\)"),
        ({"event": {"y": "concat(w, s)"}}, "mixes text with numbers"),
        ({"event": {"y": "concat(n, s)"}}, "Use flatten"),
        ({"event": {"y": "subentry()"}}, "but explode is not set"),
        ({"event": {"y": "reshape(b, [-1, 3]) + reshape(a, [-1, 2])"}}, "different shapes: 3 .* and 2"),
        ({"event": {"y": "reshape(b, [-1, 3])[:, 3]"}}, "outside an inner axis of size 3"),
        ({"nodes": {"x": "b", "cut": "n > 0"}}, "several values for each node.* axis=-1"),
        ({"nodes": {"x": "b", "sort_by": "n"}}, "several values for each node"),
        ({"nodes": {"x": "b", "cut": "b * 0.5"}}, "must be boolean or integer"),
        ({"nodes": {"x": ["b", "w"]}}, r"as in code\(w, "),
        ({"cut": "sum(n) > 0"}, "several values for each event.*axis=None"),
        ({"cut": "b > 0"}, "a value for each node"),
        ({"event": {"y": "sum(b, axis=1)"}}, "awkward's axis=1 is axis=0 here.* leave the axis out"),
        ({"event": {"y": "sum(n, axis=-3)"}}, "use 0 to 1, or -1"),
        ({"nodes": {"x": "norm(n)"}}, r"write norm\(n, axis=-1\)"),
        ({"nodes": {"x": "cumsum(n)"}}, "say what cumsum is to work on"),
        ({"nodes": {"x": "stack([n, b], axis=-1)"}}, "as many axes"),
        ({"reweight": {"by": "f[0]"}}, "a class must be an integer"),
    ],
)
def test_what_cannot_be_typed_is_refused_before_any_data_is_read(arguments, reason, tmp_path, monkeypatch):
    pq.write_table(pa.Table.from_pylist([EVENT]), tmp_path / "a.parquet")
    monkeypatch.setattr(Dataset, "read", lambda *_: pytest.fail("data was read"))
    with pytest.raises(DataError, match=rf'^\S+ ".*" in \S+a.parquet: .*{reason}'):
        EventDataModule(train=tmp_path, **arguments).setup("fit")


@pytest.mark.parametrize(
    ("text", "reason"),
    [
        ("sum(n, axis=(0, 1))", "the axis is one integer"),
        ("sum(n, axis=None, keepdims=True)", "the axis is one integer"),
        ("sum(n, 0)", "axis=0"),
        ("cumsum(b, keepdims=True)", "given keepdims, but it takes only axis"),
        ("b * [s, 1]", "can hold only constants"),
        ("n[[0], [1]]", "only one axis"),
        ("log(n, axis=-1)", "given axis, but it takes no argument by name"),
        ("argmax([a, b], axis=-1)", "given axis, but it takes no argument by name"),
        ("b[:s]", r"b\[local_index\(b\) < s\]"),
        ("b[::0]", "cannot be 0"),
        ("reshape(b, [-1, -1])", "at most one -1"),
        ("concat()", r"concat\(a, b"),
    ],
)
def test_other_forms_are_refused_with_a_remedy(text, reason):
    with pytest.raises(ValueError, match=reason):
        EventDataModule(train="never-opened", event={"y": text})


@pytest.mark.parametrize(
    ("text", "reason"),
    [
        ("reshape(b, [-1, 3])", "2 values does not fit the shape"),
        ("n * n[::-1]", "different lengths, 2 and 1"),
    ],
)
def test_lists_that_do_not_fit_name_their_row(text, reason):
    with pytest.raises(DataError, match=f"row 1 of .*{reason}"):
        values(text, [EVENT | {"n": []}, EVENT | {"b": [1, 2]}])


def test_float64_stays_float64_as_a_tensor_of_its_own():
    events = ak.Array({"t": [[2459000.01, 2459000.02]], "s": [2**40 + 1]})
    batch = to_graphs(events, {"x": "float64(t)"}, event={"y": "float64(s)", "z": ["float64(s)", "0"]})
    assert (batch.x.tolist(), batch.y.tolist()) == ([2459000.01, 2459000.02], [2**40 + 1])
    assert (batch.x.dtype, batch.y.dtype, batch.z.dtype) == (torch.float64, torch.float64, torch.float32)


def splitmix(number):
    mixed = (number + 0x9E3779B97F4A7C15) % 2**64
    mixed = (mixed ^ mixed >> 30) * 0xBF58476D1CE4E5B9 % 2**64
    mixed = (mixed ^ mixed >> 27) * 0x94D049BB133111EB % 2**64
    return mixed ^ mixed >> 31


def test_hash_is_the_documented_function_whatever_the_width():
    for array in (np.int8([0, -3, 9]), np.uint16([0, 9]), np.int64([-(2**63), 9]), np.uint64([9, 2**64 - 1])):
        assert values("hash(v)", ak.Array({"v": array})) == [splitmix(int(v)) % 2**63 for v in array]
    texts = ["", "ab", "ba", "José", hashlib.md5().hexdigest()]
    keys = [sum(splitmix(256 * place + byte) for place, byte in enumerate(text.encode())) for text in texts]
    assert values("hash(v)", ak.Array({"v": [*texts, None]})) == [*(splitmix(k) % 2**63 for k in keys), None]
    assert values("hash(s)") == [7191089600892374487]  # users' folds depend on it


@pytest.mark.parametrize("ids", [np.arange(5000) * 5, [f"patient {n}" for n in range(5000)]], ids=type)
def test_hash_gives_even_folds(ids):
    folds = to_graphs(ak.Array({"id": ids}), event={"fold": "hash(id) % 5"})["fold"]
    assert all(900 < count < 1100 for count in folds.bincount())


def test_pairs_that_are_reduced_are_computed_a_few_events_at_a_time():
    a = np.random.default_rng(0).random((300, 400), np.float32)
    events = ak.Array({"a": ak.from_regular(a)})
    tracemalloc.start()
    batch = to_graphs(events, {"x": "sum(a[None, :] < a[:, None], axis=-1)"})
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert batch.x.tolist() == np.concatenate([np.sort(row).searchsorted(row) for row in a]).tolist()
    assert peak < 300 * 400 * 400 * 2  # bytes, where all the pairs at once would need over 16 each


def test_pairs_too_large_for_memory_are_refused_before_they_are_made():
    events = ak.Array({"a": ak.unflatten(np.zeros(100_003, np.float32), [3, 100_000])})
    with pytest.raises(DataError, match=r"row 1 of .* 10,000,000,000 values .* Shorten the lists"):
        to_graphs(events, {"x": "min(a[None, :] - a[:, None], axis=-1)"})


@pytest.mark.parametrize("seed", range(6))
def test_lists_of_fixed_size_give_the_same_values_however_the_file_is_cut_up(seed, tmp_path):
    rng = np.random.default_rng(seed)

    def pair(item):
        return None if rng.random() < 0.2 else [item(), item()]

    def value():
        return None if rng.random() < 0.15 else int(rng.integers(-3, 5))

    rows, pairs = reference.random_events(rng, 8).to_pylist(), pa.list_(pa.int64(), 2)
    for row in rows:
        row |= {name: row["a"] and [pair(value) for _ in row["a"]] for name in "nm"}
        row["d"] = row["a"] and [pair(lambda: pair(value)) for _ in row["a"]]
    types = dict.fromkeys("st", pa.int64()) | dict.fromkeys("abc", pa.list_(pa.int64()))
    types |= dict.fromkeys("nm", pa.list_(pairs)) | {"d": pa.list_(pa.list_(pairs, 2))}
    table = pa.Table.from_pylist(rows, pa.schema(types))
    # The types alone refuse an index past a fixed size.
    texts = [
        each.text for each in reference.random_program(rng, 30) if not re.search(r"[ ]-?[12]\]", each.text)
    ]
    define = {f"p{number}": text for number, text in enumerate(texts)}
    found = []
    for size in (1, 8):
        # The oldest pyarrow cannot write a null list of fixed size to Parquet. A chunk never spans files.
        paths = [tmp_path / f"{size}_{start}.arrow" for start in range(0, 8, size)]
        for number, path in enumerate(paths):
            feather.write_feather(table.slice(number * size, size), path)
        chunks = list(EventDataModule(test=paths, define=define).events("test"))
        assert len(chunks) == len(paths)
        found.append([event for chunk in chunks for event in chunk[list(define)].to_list()])
    assert found[0] == found[1]


def test_a_null_point_takes_its_size_from_a_later_operand():
    events = ak.Array({"xyz": [[None, [1.0, 2.0, 3.0]]], "good": [[True, False]]})
    data = EventDataModule(test=events, nodes={"x": ["xyz - mean(xyz)"], "cut": "good"}, missing=-1)
    assert data.preview("test").x.tolist() == [[-1, -1, -1]]
