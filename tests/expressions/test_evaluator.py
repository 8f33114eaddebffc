"""Random expressions over values with nulls, against Python's own arithmetic on each event."""

import math
import operator

import awkward as ak
import numpy as np
import pyarrow as pa
import pytest
import torch

from jaggraph import DataError, to_graphs

NULL = -987654321


def strict(function):
    return lambda *values: None if None in values else function(*values)


def kleene(decisive):
    return lambda a, b: decisive if decisive in (a, b) else None if None in (a, b) else not decisive


NUMBERS = {
    "({} + {})": strict(operator.add),
    "({} - {})": strict(operator.sub),
    "({} * {})": strict(operator.mul),
    "({} // {})": strict(lambda a, b: a // b if b else None),
    "({} % {})": strict(lambda a, b: a % b if b else None),
    "minimum({}, {})": strict(min),
    "np.maximum({}, {})": strict(max),
    "fill({}, {})": lambda a, b: b if a is None else a,
    "(abs({}) ^ {})": strict(lambda a, b: abs(a) ^ b),
    "clip({}, -2, abs({}))": strict(lambda a, b: min(max(a, -2), abs(b))),
}
TESTS = {
    "({} < {})": strict(operator.lt),
    "({} == {})": strict(operator.eq),
    "(-1 <= {} != {})": lambda a, b: kleene(False)(strict(operator.le)(-1, a), strict(operator.ne)(a, b)),
    "(isnull({}) or {} in [1, -2])": lambda a, b: kleene(True)(a is None, strict((1, -2).__contains__)(b)),
}
LOGIC = {
    "({} and {})": kleene(False),
    "({} | {})": kleene(True),
    "(~{} & (not {}))": lambda a, b: kleene(False)(*map(strict(operator.not_), (a, b))),
}
REDUCERS = {
    "sum": sum,
    "min": lambda values: min(values, default=None),
    "max": lambda values: max(values, default=None),
}


def pick(rng, table):
    return list(table.items())[rng.integers(len(table))]


def joined(form, function, *parts):
    return form.format(*(text for text, _ in parts)), lambda e, j: function(*(f(e, j) for _, f in parts))


def condition(rng, depth, node):
    if depth > 0 and rng.random() < 0.4:
        return joined(*pick(rng, LOGIC), condition(rng, depth - 1, node), condition(rng, depth - 1, node))
    return joined(*pick(rng, TESTS), number(rng, depth - 1, node), number(rng, depth - 1, node))


def number(rng, depth, node):
    """Text, and a function of an event and a node's number."""
    choice = rng.integers(3) if depth <= 0 else rng.integers(3, 9)
    if choice == 0:
        value = int(rng.integers(-3, 4))
        return f"({value})", lambda e, j: value
    if choice < 3:
        name = str(rng.choice(["a", "b"] if node and rng.random() < 0.7 else ["c"]))
        return name, lambda e, j: e[name] if name == "c" else e[name][j]
    if choice < 6:
        return joined(*pick(rng, NUMBERS), number(rng, depth - 1, node), number(rng, depth - 1, node))
    if choice == 6:
        parts = condition(rng, depth - 1, node), number(rng, depth - 1, node), number(rng, depth - 1, node)
        return joined("where({}, {}, {})", lambda c, a, b: None if c is None else a if c else b, *parts)
    text, value = joined("({} + {})", strict(operator.add), number(rng, depth - 1, True), A)
    test, passes = joined("({} or {} > 1)", masked, condition(rng, depth - 1, True), A)

    def kept(event):
        return [value(event, j) for j in range(len(event["a"] or [])) if passes(event, j)]

    if choice == 7:
        name, reducer = pick(rng, REDUCERS)
        return f"{name}({text}[{test}])", lambda e, j: reducer([v for v in kept(e) if v is not None])
    i = int(rng.integers(-3, 3))
    return f"{text}[{test}][{i}]", lambda e, j: kept(e)[i] if -len(kept(e)) <= i < len(kept(e)) else None


A = "a", lambda e, j: e["a"][j]


def masked(test, a):
    return kleene(True)(test, strict(operator.gt)(a, 1))


@pytest.mark.parametrize("seed", range(40))
def test_random_expressions_equal_python_on_each_event(seed):
    rng = np.random.default_rng(seed)

    def value():
        return None if rng.random() < 0.15 else int(rng.integers(-4, 5))

    events = [
        {"a": [value() for _ in range(n)] or None, "b": [value() for _ in range(n)], "c": value()}
        for n in rng.integers(0, 6, 25)
    ]
    schema = pa.schema({"a": pa.list_(pa.int8()), "b": pa.large_list(pa.int16()), "c": pa.int32()})
    nodes, whole = ([number(rng, 3, node) for _ in range(5)] for node in (True, False))
    batch = to_graphs(
        ak.from_arrow(pa.Table.from_pylist(events, schema)),
        nodes={"x": "fill(a, 0)", "extra": {f"n{i}": f"fill({t}, {NULL})" for i, (t, _) in enumerate(nodes)}},
        event={f"e{i}": f"fill({text}, {NULL})" for i, (text, _) in enumerate(whole)},
    )
    for i, (text, function) in enumerate(nodes):
        expected = [function(event, j) for event in events for j in range(len(event["b"]))]
        assert batch[f"n{i}"].tolist() == [NULL if v is None else v for v in expected], text
    for i, (text, function) in enumerate(whole):
        expected = [function(event, None) for event in events]
        assert batch[f"e{i}"].tolist() == [NULL if v is None else v for v in expected], text


def values(text, missing="raise", **columns):
    return to_graphs(ak.Array(columns), event={"y": text}, missing=missing)["y"]


@pytest.mark.parametrize("dtype", [np.float32, np.float64])
@pytest.mark.parametrize(
    ("text", "function"),
    [
        ("log10(a) + np.tanh(b)", lambda a, b: math.log10(a) + math.tanh(b)),
        ("hypot(a * 1e30, b * 1e30) / 1e30", math.hypot),
        ("atan2(a, b) / pi", lambda a, b: math.atan2(a, b) / math.pi),
        ("a ** 2 + a ** -0.5 + 2 ** b", lambda a, b: a**2 + a**-0.5 + 2**b),
        ("delta_phi(a, b)", lambda a, b: math.remainder(a - b, math.tau)),
        ("floor(a) + int(b) + sign(b)", lambda a, b: math.floor(a) + int(b) + math.copysign(1, b)),
        ("clip(b, None, 1) + (a > 3) + (a > 4)", lambda a, b: min(b, 1) + (a > 3) + (a > 4)),
    ],
)
def test_float_functions_equal_the_math_module(text, function, dtype):
    a, b = np.random.default_rng(0).uniform([[0.1], [-5]], 7, (2, 200)).astype(dtype)
    expected = torch.tensor([function(*pair) for pair in zip(a.tolist(), b.tolist(), strict=True)])
    torch.testing.assert_close(values(text, a=a, b=b), expected, rtol=1e-5, atol=1e-5)


@pytest.mark.parametrize(
    ("text", "columns", "expected"),
    [
        ("jd - 2459000", {"jd": [2459000.125001]}, torch.tensor([0.125001])),
        ("a - b * 2", {"a": np.uint8([1]), "b": np.uint8([200])}, torch.tensor([-399])),
        ("a * a // a + 1", {"a": [2**53]}, torch.tensor([2**53 + 1])),
        ("a % 2**63", {"a": np.uint64([2**63 + 5])}, torch.tensor([5])),
        ("a == 18446744073709551615", {"a": np.uint64([2**64 - 1, 3])}, torch.tensor([True, False])),
        ("sum(a) // 4", {"a": [[2**62, 2**62]]}, torch.tensor([2**61])),
        ("(a >> 1) & 1 | 1 << 2", {"a": [2, 1]}, torch.tensor([5, 4])),
        ("a + a", {"a": [True]}, torch.tensor([2])),
        ("count(a)", {"a": [[1, None], None, []]}, torch.tensor([2, 0, 0])),
        ("fill(mean(a), -1)", {"a": [[1, None, 2], [None], []]}, torch.tensor([1.5, -1, -1])),
        ("any(a > 1)", {"a": [[1, 2], [1, None], []]}, torch.tensor([True, False, False])),
        ("all(a > 1)", {"a": [[1, 2], [2, None], []]}, torch.tensor([False, True, True])),
        ("fill(a[i], 0)", {"a": [[5, 6]] * 3, "i": [1, -1, 2]}, torch.tensor([6, 0, 0])),
        ("sum(a[i])", {"a": [[5, 6], [7]], "i": [[1, 1, -1], [0]]}, torch.tensor([12, 7])),
        ("fill(argmax([a, b]), -1)", {"a": [0.0, 1, 0], "b": [True, False, False]}, torch.tensor([1, 0, -1])),
        ("argmax([a])", {"a": [[0, 1, 0], [0, 0, 1]]}, torch.tensor([1, 2])),
        ("fill(code(a, ['u', 'é']), -1)", {"a": ["é", "u", "z", None]}, torch.tensor([1, 0, -1, -1])),
        ("a == 'u' or a in ['g']", {"a": ["u", "g", "uu"]}, torch.tensor([True, True, False])),
        ("col('ts/list') + col('s.lambda')", {"ts/list": [1], "s": [{"lambda": 2}]}, torch.tensor([3])),
        ("a[:, 1]", {"a": [[[1, 2], [3, 4]]]}, torch.tensor([[2, 4]])),
        ("sum(a)", {"a": [[[1, 2], [3, 4]], []]}, torch.tensor([[4, 6], [0, 0]])),
        ("a * b", {"a": [[1, 2], [3, 4]], "b": [10, 100]}, torch.tensor([[10, 20], [300, 400]])),
        ("7", {"a": [0, 0]}, torch.tensor([7, 7])),
    ],
)
def test_an_expression_keeps_its_kind_and_its_digits(text, columns, expected):
    torch.testing.assert_close(values(text, **columns), expected, rtol=1e-7, atol=0)


@pytest.mark.parametrize(
    ("text", "reason"),
    [
        ("count(a > 1)", r"write sum\(a > 1\)"),
        ("s + 1", "s is text, where a number is needed"),
        ("s", r"as in code\(s, "),
        ("s == 1", "mixes text with numbers"),
        ("sum(n)", "needs a list"),
        ("f and n", "must be boolean or integer"),
        ("f & n", "need booleans or integers"),
        ("a[f]", "index must be an integer"),
        ("sum(a + b)", "row 1 .* different lengths, 1 and 2"),
        ("a", "row 1 .* a value for each node"),
        ("9 ** 9 ** 9", "256 bits"),
        ("n * 2**62", "row 1 .* does not fit in int64"),
        ("group()", "named group"),
    ],
)
def test_a_meaningless_expression_names_its_cause(text, reason):
    with pytest.raises(DataError, match=reason):
        values(text, a=[[1, 2], [3]], b=[[1, 2], [3, 4]], s=["u", "g"], n=[1, 2], f=[0.5, 1.5])


def test_a_definition_may_shadow_the_column_that_it_reads():
    batch = to_graphs(ak.Array({"a": [1, 2]}), event={"y": "b"}, define={"b": "a + a", "a": "a * 10"})
    assert batch["y"].tolist() == [20, 40]


def test_definitions_that_double_at_each_level_are_computed_once():
    define = {f"d{i + 1}": f"(d{i} + d{i}) // 2" for i in range(30)}
    assert to_graphs(ak.Array({"d0": [3]}), event={"y": "d30"}, define=define)["y"].tolist() == [3]


def test_a_column_named_like_a_constant_is_not_mistaken_for_it():
    with pytest.raises(DataError, match="both a column and a constant"):
        values("pi", pi=[1.0])
    assert values("col('pi') + 0 * np.pi", pi=[1.0]).tolist() == [1.0]
