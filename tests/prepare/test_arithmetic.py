"""The kernel that writes matrices, against the evaluator and NumPy."""

import awkward as ak
import numpy as np
import pytest
import torch

from jaggraph import EventDataModule, to_graphs
from jaggraph._prepare import fusing
from jaggraph._prepare.arithmetic import Arithmetic
from jaggraph._prepare.ufunc_loops import float32_loop
from jaggraph._recipe.expression import FLOAT_FUNCTIONS, ROUNDINGS
from tests.reference import assert_same

FORMS = [
    f"{name}({{}})" for name in (*FLOAT_FUNCTIONS, *ROUNDINGS, "abs", "sign", "square") if name[:2] != "is"
]
FORMS += [
    f"{name}({{}}, {{}})"
    for name in ("hypot", "delta_phi", "arctan2", "minimum", "maximum", "logaddexp", "fill")
]
FORMS += [
    "({} + {})",
    "({} - {})",
    "({} * {})",
    "({} / {})",
    "(-{})",
    "({}**2)",
    "({}**3)",
    "clip({}, -1, {})",
] * 4
FORMS += ["where({} > 0, {}, a)", "(sum(a * {}) + b)"]


def test_numpy_still_offers_its_strided_loops():
    assert all(float32_loop(name) for name in ("subtract", "divide", "log", "minimum", "floor", "square"))


@pytest.mark.parametrize("width", [1, 2, 7, 8, 9, 17, 5000])
def test_columns_become_rows_at_every_size(width):
    rng = np.random.default_rng(width)
    for length in (0, 1, 7, 8, 9, 16, 17, 1023, 1024, 1033, 2500)[: 7 if width > 100 else None]:
        values = rng.random((length, width), np.float32)
        for rows in (None, rng.permutation(length)[: length - length // 3]):
            matrix = Arithmetic()
            slots = [*matrix.columns(values[:, 0].copy()), *matrix.columns(values[:, 1:].copy())]
            out, finite = matrix.matrix(slots, length, rows)
            assert finite and np.array_equal(out, values if rows is None else values[rows])


def test_the_kernel_is_never_given_what_it_would_misread():
    arithmetic = Arithmetic()
    slots = arithmetic.columns(np.zeros(3, np.float32))
    for length, rows in ((3, np.array([0, 3])), (3, np.array([-1])), (4, None)):
        with pytest.raises(IndexError, match="outside its column"):
            arithmetic.matrix(slots, length, rows)
    for values in (np.zeros(3), np.zeros(6, np.float32)[::2]):
        with pytest.raises(RuntimeError, match="not contiguous float32"):
            arithmetic.columns(values)


@pytest.mark.parametrize("seed", range(12))
def test_random_arithmetic_equals_the_evaluators_exactly(seed, monkeypatch):
    rng = np.random.default_rng(seed)
    counts = rng.integers(0, 40, 150)

    def values(size, dtype=np.float32):
        return rng.normal(1, 2, size).astype(dtype)

    def text(depth):
        if not depth:
            return str(rng.choice([*"aaabbbss", "0.7", "3", "wide", "holed", "1e-50"]))
        return str(rng.choice(FORMS)).format(text(depth - 1), text(rng.integers(depth)))

    lists = {"a": values(counts.sum()), "b": values(counts.sum()), "wide": values(counts.sum(), float)}
    lists["holed"] = ak.mask(lists["a"], lists["b"] > -2)
    events = ak.Array(
        {name: ak.unflatten(each, counts) for name, each in lists.items()}
        | {"s": values(150), "jet": [[0, 1]] * 150}
    )
    nodes = {"x": ["a", *(text(int(rng.integers(4))) for _ in range(25))], "standardize": seed % 2 == 0}
    nodes |= [{}, {"cut": "a > subentry()"}, {"sort_by": "b", "limit": 9}][seed % 3]
    settings = {
        "nodes": nodes,
        "missing": ["keep", -1][seed // 6],
        "explode": ["jet"] if seed % 3 == 1 else None,
    }
    fused = EventDataModule(train=events, batch_size=999, **settings).preview()
    monkeypatch.setattr(fusing, "float32_loop", lambda name: None)
    assert_same(fused, EventDataModule(train=events, batch_size=999, **settings).preview())


def test_a_matrix_equals_numpy():
    a, b = np.random.default_rng(0).normal(3, 1, (2, 3000)).astype(np.float32) ** 2
    x = to_graphs(
        ak.Array({"a": a[None], "b": b[None]}), {"x": ["clip((log(a / b) - 0.3) * 0.7, -1, 1)", "2 - b"]}
    ).x
    assert torch.equal(
        x, torch.tensor(np.stack([np.clip((np.log(a / b) - 0.3) * 0.7, -1, 1), 2 - b], axis=1))
    )


@pytest.mark.parametrize("seed", range(8))
def test_random_edge_cuts_equal_the_evaluators_exactly(seed, monkeypatch):
    rng = np.random.default_rng(seed)
    counts = np.array([0, 70, 3, 40])
    a, b = (ak.unflatten(rng.integers(-4, 5, counts.sum()).astype(np.float32) / 2, counts) for _ in "ab")
    events = ak.Array({"a": a, "b": b, "holed": ak.mask(a, b < 2), "s": np.float32([1, 2, 3, 4])})
    sides = [
        "source(a)",
        "target(b) - source(b)",
        "source(a) / target(a)",
        "s",
        "target(holed)",
        "source(a > 0)",
    ]
    orders = rng.choice(["<", "<=", ">", ">=", "!="], 3)
    cut = " and ".join(f"{rng.choice(sides)} {order} {rng.choice([*sides, '0.5', '0'])}" for order in orders)
    stored = {"index": ["local_index(a)", "local_index(a)[::-1]"], "cut": f"b <= source(a) + 1 and {cut}"}
    settings = [each | {"attr": sides[: 3 + seed % 4]} for each in ({"cut": cut}, stored)]
    found = [to_graphs(events, {"pos": "a"}, edges=edges, missing=7) for edges in settings]
    monkeypatch.setattr(fusing, "float32_loop", lambda name: None)
    for batch, edges in zip(found, settings, strict=True):
        assert_same(batch, to_graphs(events, {"pos": "a"}, edges=edges, missing=7))


@pytest.mark.parametrize("size", [3, 3000])
def test_a_cut_keeps_whole_lists_however_long_they_are(size):
    rng = np.random.default_rng(size)
    lists = [
        [None if v > 8 else int(v) for v in rng.integers(10, size=n)] for n in rng.integers(size, size=12)
    ]
    keep = rng.random(12) < 0.7
    batch = to_graphs(ak.Array({"a": lists, "keep": keep}), {"x": "fill(a, -1)"}, cut="keep")
    expected = [[-1 if v is None else v for v in own] for own, kept in zip(lists, keep, strict=True) if kept]
    assert [graph.x.tolist() for graph in batch.to_data_list()] == expected
