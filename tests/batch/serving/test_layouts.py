"""Arrays in every layout that awkward has, held to their own `to_list`."""

import awkward as ak
import numpy as np
import pytest
from awkward import contents, index

from jaggraph import EventDataModule, to_graphs
from jaggraph._dataset.memory import schema_of
from tests.reference import assert_same

DTYPES = ["bool", "i1", "i2", "i4", "i8", "u1", "u2", "u4", "u8", "f2", "f4", "f8"]
INDEXES = [(index.Index32, np.int32), (index.IndexU32, np.uint32), (index.Index64, np.int64)]


def leaf_layout(rng, length):
    if rng.random() < 0.1:
        return ak.to_layout(rng.choice(["e", "mu", ""], length + 1).tolist())[:length]
    shape = rng.integers(1, 4, rng.choice(3, p=[0.8, 0.1, 0.1]))
    values = rng.integers(-100 * (rng.random() < 0.5), 100, (2 * length, *shape)).astype(rng.choice(DTYPES))
    return contents.NumpyArray(values[::2] if rng.random() < 0.3 else values[:length])


def list_layout(rng, length, inner):
    """Lists whose content is longer than they need, and which may overlap or be out of order."""
    wrap, dtype = INDEXES[rng.integers(3)]
    counts, kind = rng.integers(4, size=length), rng.integers(3)
    if kind == 0:
        size = int(rng.integers(1, 4))
        return contents.RegularArray(inner(length * size + int(rng.integers(size))), size)
    if kind == 1:
        offsets = np.append(0, counts.cumsum()) + rng.integers(3)
        return contents.ListOffsetArray(wrap(offsets.astype(dtype)), inner(int(offsets[-1]) + 2))
    starts = rng.integers(6, size=length)
    return contents.ListArray(wrap(starts.astype(dtype)), wrap((starts + counts).astype(dtype)), inner(9))


def option_layout(rng, length, inner):
    valid, when = rng.random(length) >= rng.choice([0, 0.2]), bool(rng.integers(2))
    picks = rng.integers(5, size=length)
    match rng.integers(5):
        case 0:
            return contents.IndexedArray(index.IndexU32(picks.astype(np.uint32)), inner(5))
        case 1:
            return contents.IndexedOptionArray(index.Index64(np.where(valid, picks, -1)), inner(5))
        case 2:
            return contents.ByteMaskedArray(
                index.Index8((valid == when).astype(np.int8)), inner(length + 1), when
            )
        case 3:
            order = rng.choice(["little", "big"])
            mask = index.IndexU8(np.packbits(valid == when, bitorder=order))
            return contents.BitMaskedArray(mask, inner(length + 1), when, length, bool(order == "little"))
    return contents.UnmaskedArray(inner(length))


def random_layout(rng, length, depth, optional=True):
    if optional and rng.random() < 0.35:
        return option_layout(rng, length, lambda n: random_layout(rng, n, depth, False))
    if not depth or rng.random() < 0.2:
        return leaf_layout(rng, length)
    if rng.random() < 0.3:
        fields = [random_layout(rng, length + extra, depth - 1) for extra in (0, 2)]
        return contents.RecordArray(fields, ["p", "q"], length)
    return list_layout(rng, length, lambda n: random_layout(rng, n, depth - 1))


def random_array(rng):
    events = ak.Array(contents.RecordArray([random_layout(rng, 10, 3) for _ in "ab"], ["a", "b"]))
    mask = rng.random(10) < 0.7
    where = [slice(None), slice(3, 4), slice(2, 9), slice(None, None, -2), slice(0), mask, [7, 1, 1]]
    return events.mask[mask] if rng.random() < 0.1 else events[where[rng.integers(len(where))]]


def picked(value, path):
    if isinstance(value, list):
        return [picked(item, path) for item in value]
    return picked(value[path[0]], path[1:]) if isinstance(value, dict) else value


def flat(value, depth):
    return [leaf for item in value or [] for leaf in flat(item, depth - 1)] if depth else [value]


def test_every_layout_gives_the_values_that_it_holds():
    rng = np.random.default_rng(0)
    for _ in range(150):
        events = random_array(rng)
        for leaf in (leaf for leaf in schema_of(events).leaves if leaf.kind != "text"):
            values = f"fill({'flatten' if leaf.shape else 'concat'}({leaf.name}), 777)"
            batch = to_graphs(events, {"x": f"float32({values})"})
            found = [[v for v in x.tolist() if v != 777] for x in batch.x.split(batch.ptr.diff().tolist())]
            rows = (flat(picked(row, leaf.path), len(leaf.shape)) for row in events.to_list())
            assert found == [[float(np.float32(v)) for v in row if v is not None] for row in rows], (
                events.layout
            )


def test_a_batch_of_any_form_is_the_one_that_to_graphs_gives():
    rng = np.random.default_rng(1)
    for _ in range(40):
        events, nodes = random_array(rng), {}
        for number, leaf in enumerate(schema_of(events).leaves):
            values = f"hash({leaf.name}) % 99" if leaf.kind == "text" else f"{leaf.name} % 99"
            nodes[f"n{number}"] = {"x": f"fill({'flatten' if leaf.shape else 'concat'}({values}), -1)"}
        data = EventDataModule(predict="nowhere.parquet", nodes=nodes)
        for part in (events[:1], events[1:2], events):
            assert_same(data.to_batch(part), to_graphs(part, nodes))


def test_buffers_that_are_loaded_when_first_used_are_read():
    events = ak.Array({"e": [[1.0, None], [3.0]], "f": [[1.0, 2.0], [3.0]], "y": [1, 2]})
    form, length, buffers = ak.to_buffers(events)
    lazy = ak.from_buffers(form, length, {key: lambda a=array: a for key, array in buffers.items()})
    data = EventDataModule(predict="nowhere.parquet", nodes={"x": ["fill(e, 0)", "f"]}, event={"y": "y"})
    assert_same(data.to_batch(lazy), data.to_batch(events))


@pytest.mark.parametrize("first", [[1.0], [[1.0]], {"p": 1.0}, {"p": [1.0]}, "text", [], np.ones((1, 3))])
def test_a_column_may_be_null_in_every_row(first):
    column = ak.Array([first]) if not isinstance(first, np.ndarray) else ak.Array(first)
    events = ak.Array({"a": column[ak.Array([0, None, None])]})[1:]
    name = "a.p" if isinstance(first, dict) else "a"
    settings = {"cut": "entry() == 1", "event": {"n": f"sum(flatten(concat(not isnull({name}))))"}}
    for batch in (
        to_graphs(events, **settings),
        EventDataModule(predict="nowhere", **settings).to_batch(events),
    ):
        assert (batch["entry"].tolist(), batch["n"].tolist()) == ([1], [0])
