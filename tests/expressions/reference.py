"""The expression language in plain Python, one event at a time, and random programs in it.

A value is a number or nested lists, and at any depth may be None.
"""

from collections.abc import Callable
from dataclasses import dataclass
from itertools import pairwise

import numpy as np
import pyarrow as pa


def items(value):
    return value or []


def each(function, values, depths):
    """Broadcasts values of those depths as awkward does: outer axes first, and a null list stays null."""
    if not any(depths):
        return function(*values)
    lists = [value for value, depth in zip(values, depths, strict=True) if depth]
    if None in lists:
        return None
    (length,) = {len(value) for value in lists}
    below = [max(depth - 1, 0) for depth in depths]
    rows = (
        [value[i] if depth else value for value, depth in zip(values, depths, strict=True)]
        for i in range(length)
    )
    return [each(function, row, below) for row in rows]


def at(depth, function, value):
    """`function` of each list that is `depth` levels down."""
    return each(function, [value], [depth])


def pick(value, i, from_end=False):
    if i is None or (i < 0 and not from_end):
        return None
    return value[i] if -len(items(value)) <= i < len(items(value)) else None


def leaves(value, depth):
    return [leaf for item in items(value) for leaf in leaves(item, depth - 1)] if depth else [value]


def known(values):
    return [value for value in values if value is not None]


REDUCERS = {
    "count": len,
    "sum": lambda values: sum(known(values)),
    "min": lambda values: min(known(values), default=None),
    "max": lambda values: max(known(values), default=None),
    "any": lambda values: any(known(values)),
    "all": lambda values: all(known(values)),
    "argmin": lambda values: values.index(min(known(values))) if known(values) else None,
    "argmax": lambda values: values.index(max(known(values))) if known(values) else None,
}


def strict(function):
    return lambda *values: None if None in values else function(*values)


PAIRS = {
    "({} + {})": strict(lambda a, b: a + b),
    "({} * {})": strict(lambda a, b: a * b),
    "({} % {})": strict(lambda a, b: a % b if b else None),
    "int({} < {})": strict(lambda a, b: int(a < b)),
    "fill({}, {})": lambda a, b: b if a is None else a,
    "full_like({}, {})": lambda a, b: b,
}
# The columns of random events, by the lists that they share: "i" and "o" are two unrelated outer lists.
COLUMNS = {"s": "", "t": "", "a": "i", "b": "i", "n": "ij", "m": "ij", "d": "ijk", "c": "o"}


def random_events(rng, count, scale=1):
    """A table with nulls and empty lists at every level, in which lists with the same letter are as long."""

    def lengths(depth):
        return [lengths(depth - 1) for _ in range(rng.integers(4))] if depth else None

    def filled(shape, depth, outermost=False):
        if not depth:
            return None if rng.random() < 0.15 else int(rng.integers(-3, 5)) * scale
        # The outermost list counts the nodes, so there a null list can only stand for an empty one.
        if rng.random() < (0.1 if not outermost else 0.5 * (not shape)):
            return None
        return [filled(item, depth - 1) for item in shape]

    events = []
    for _ in range(count):
        shapes = {"i": lengths(3), "o": lengths(1), "": None}
        events.append({name: filled(shapes[axes[:1]], len(axes), True) for name, axes in COLUMNS.items()})
    types = [pa.int64(), pa.list_(pa.int64()), pa.list_(pa.large_list(pa.int64()))]
    types.append(pa.list_(types[-1]))
    return pa.Table.from_pylist(events, pa.schema({name: types[len(axes)] for name, axes in COLUMNS.items()}))


@dataclass
class Program:
    """`axes` has a name for each level of lists; programs with the same names can be broadcast."""

    text: str
    axes: tuple
    run: Callable

    def then(self, form, axes, function):
        return Program(form.format(self.text), tuple(axes), lambda event: function(self.run(event)))


def choose(rng, options):
    options = list(options)
    return options[rng.integers(len(options))]


def column(name):
    return Program(name, tuple(COLUMNS[name]), lambda e: e[name])


def random_program(rng, size):
    """Grows a pool of programs, each from earlier ones, and gives the pool."""
    pool = [column(name) for name in COLUMNS]
    while len(pool) < len(COLUMNS) + size:
        first = choose(rng, pool)
        grow = choose(rng, GROWERS if first.axes else [_elementwise])
        if (program := grow(rng, first, pool)) and len(program.text) < 400 and len(program.axes) <= 3:
            pool.append(program)
    return pool[len(COLUMNS) :]


def _partner(rng, first, pool):
    return choose(rng, (other for other in pool if other.axes == first.axes[: len(other.axes)]))


def _elementwise(rng, first, pool):
    (form, function), parts = choose(rng, PAIRS.items()), [first, _partner(rng, first, pool)]
    a, b = parts[:: choose(rng, (1, -1))]
    depths = [len(a.axes), len(b.axes)]
    return Program(
        form.format(a.text, b.text), first.axes, lambda e: each(function, [a.run(e), b.run(e)], depths)
    )


def _reduce(rng, first, pool):
    name, depth = choose(rng, REDUCERS), len(first.axes) - 1
    function = lambda value: at(depth, lambda own: strict(int)(REDUCERS[name](items(own))), value)  # noqa: E731
    return first.then(f"int({name}({{}}{', axis=-1' * bool(depth)}))", first.axes[:-1], function)


def _item(rng, first, pool):
    depth, i = int(rng.integers(len(first.axes))), int(rng.integers(-2, 3))
    below = len(first.axes) - depth - 1
    if below and not depth:  # an inner axis, which flatten makes a list again
        return first.then(f"flatten({{}}[{i}])", [object()], lambda v: leaves(pick(v, i, True), below))
    axes = [*first.axes[:depth], *(object() for _ in range(below))]
    form = f"{{}}[{':, ' * depth}{i}]"
    return first.then(form, axes, lambda v: at(depth, lambda own: pick(own, i, True), v))


def _slice(rng, first, pool):
    depth = int(rng.integers(len(first.axes)))
    text = choose(rng, ["1:", ":-1", ":2", "::-1", "-2:", "::2", "2:0:-1"])
    part = slice(*(int(bound) if bound else None for bound in text.split(":")))
    axes = [*first.axes[:depth], *((axis, depth, text) for axis in first.axes[depth:])]
    cut = lambda own: own and own[part]  # noqa: E731
    return first.then(f"{{}}[{':, ' * depth}{text}]", axes, lambda v: at(depth, cut, v))


def _mask(rng, first, pool):
    other = _partner(rng, first, pool)
    if not (depth := len(other.axes)):
        return None

    def shortened(value, mask):
        if value is None or mask is None:
            return None
        return [item for item, flag in zip(value, mask, strict=True) if flag is not None and flag > 0]

    axes = (*first.axes[: depth - 1], *(object() for _ in first.axes[depth - 1 :]))
    return Program(
        f"{first.text}[{other.text} > 0]",
        axes,
        lambda e: each(shortened, [first.run(e), other.run(e)], [depth - 1] * 2),
    )


def _pick(rng, first, pool):
    index, below = choose(rng, pool), len(first.axes) - 1
    if below and not index.axes:
        return None

    def run(event):
        value = first.run(event)
        return at(len(index.axes), lambda i: pick(value, i), index.run(event))

    return Program(f"{first.text}[{index.text}]", (*index.axes, *(object() for _ in range(below))), run)


def _pairs(rng, first, pool):
    a, b = (choose(rng, (each for each in pool if len(each.axes) == 1)) for _ in range(2))
    minus = strict(lambda x, y: x - y)
    text = f"({b.text}[None, :] - {a.text}[:, None])"
    return Program(
        text, (*a.axes, object()), lambda e: at(1, lambda x: at(1, lambda y: minus(y, x), b.run(e)), a.run(e))
    )


def _concat(rng, first, pool):
    depth = len(first.axes)
    parts = [first, *(choose(rng, (p for p in pool if depth - 1 <= len(p.axes) <= depth)) for _ in range(2))]

    def run(event):
        return [
            item for p in parts for item in (items(p.run(event)) if len(p.axes) == depth else [p.run(event)])
        ]

    return Program(f"concat({', '.join(p.text for p in parts)})", tuple(object() for _ in first.axes), run)


def _flatten(rng, first, pool):
    return first.then("flatten({})", [object()], lambda v: leaves(v, len(first.axes)))


def _local_index(rng, first, pool):
    depth = len(first.axes) - 1
    axes = (*first.axes[:-1], object()) if depth else first.axes
    return first.then(
        "local_index({})", axes, lambda v: at(depth, lambda own: own and list(range(len(own))), v)
    )


def quantile(values, q):
    return float(np.quantile(known(values), q)) if known(values) else None


def _quantile(rng, first, pool):
    """Quarters of small integers are exact, and four times one is an integer again."""
    q, depth = choose(rng, (0, 0.25, 0.5, 0.75, 1)), len(first.axes) - 1
    function = lambda own: strict(lambda a: int(4 * a))(quantile(items(own), q))  # noqa: E731
    form = f"int(4 * quantile({{}}, {q}{', axis=-1' * bool(depth)}))"
    return first.then(form, first.axes[:-1], lambda value: at(depth, function, value))


def _by_key(rng, first, pool):
    key = choose(rng, (other for other in pool if other.axes == first.axes))
    name, depth = choose(rng, [*REDUCERS, "quantile"]), len(first.axes) - 1

    def reduced(values, keys):
        if values is None or keys is None:
            return None
        results = []
        for own in keys:
            places = [i for i, other in enumerate(keys) if other == own]
            alike = [values[i] for i in places]
            result = quantile(alike, 0) if name == "quantile" else REDUCERS[name](alike)
            result = places[result] if name.startswith("arg") and result is not None else result
            results.append(None if own is None or result is None else int(result))
        return results

    text = f"int({name}({first.text}{', 0' * (name == 'quantile')}, by={key.text}))"
    return Program(text, first.axes, lambda e: each(reduced, [first.run(e), key.run(e)], [depth] * 2))


def _argsort(rng, first, pool):
    order = lambda own: own and sorted(range(len(own)), key=lambda i: (own[i] is None, own[i] or 0))  # noqa: E731
    return first.then("argsort({})", first.axes, lambda value: at(len(first.axes) - 1, order, value))


def _index_of(rng, first, pool):
    a, b = choose(rng, pool), choose(rng, (other for other in pool if len(other.axes) == 1))

    def run(event):
        within = items(b.run(event))
        return at(len(a.axes), strict(lambda x: within.index(x) if x in within else None), a.run(event))

    return Program(f"index_of({a.text}, {b.text})", a.axes, run)


def _lookup(rng, first, pool):
    table = {int(key): int(rng.integers(-3, 5)) for key in rng.integers(-3, 5, 4)}
    return Program(
        f"lookup({first.text}, {table})", first.axes, lambda e: at(len(first.axes), table.get, first.run(e))
    )


def _cumsum(rng, first, pool):
    def running(own):
        return own and [None if value is None else sum(known(own[: i + 1])) for i, value in enumerate(own)]

    return first.then(
        "cumsum({}, axis=-1)", first.axes, lambda value: at(len(first.axes) - 1, running, value)
    )


def _diff(rng, first, pool):
    def differences(own):
        return own and [strict(lambda a, b: b - a)(*pair) for pair in pairwise(own)]

    axes = (*first.axes[:-1], object())
    return first.then("diff({})", axes, lambda value: at(len(first.axes) - 1, differences, value))


def _stack(rng, first, pool):
    second = choose(rng, (other for other in pool if other.axes in (first.axes, ())))
    depths = [len(first.axes), len(second.axes)]
    # The sum keeps lists of a fixed size, which follow other rules for nulls, out of the pool.
    text = f"sum(stack([{first.text}, 2 * {second.text}], axis=-1), axis=-1)"

    def total(a, b):
        return sum(known([a, None if b is None else 2 * b]))

    return Program(text, first.axes, lambda e: each(total, [first.run(e), second.run(e)], depths))


def _len(rng, first, pool):
    return first.then("len({})", (), lambda value: len(items(value)))


def _isin(rng, first, pool):
    wanted = rng.integers(-3, 5, 3).tolist()
    is_wanted = strict(lambda value: int(value in wanted))
    return first.then(f"int(isin({{}}, {wanted}))", first.axes, lambda v: at(len(first.axes), is_wanted, v))


def _spread(rng, first, pool):
    """Each form is a whole number for small integers, but for the rounding that `rint` undoes."""
    form, function = choose(
        rng,
        [
            ("norm({0}, axis=-1) ** 2", lambda own: sum(value**2 for value in own)),
            ("2 * median({0}, axis=-1)", lambda own: 2 * np.median(own) if own else None),
            (
                "(std({0}, axis=-1) * sum({0} == {0}, axis=-1)) ** 2",
                lambda own: np.var(own) * len(own) ** 2 if own else None,
            ),
        ],
    )
    reduced = lambda own: strict(round)(function(known(items(own))))  # noqa: E731
    return first.then(f"int(rint({form}))", first.axes[:-1], lambda v: at(len(first.axes) - 1, reduced, v))


GROWERS = [_elementwise] * 3 + [_reduce, _reduce, _item, _slice, _mask, _pick, _pairs, _concat, _flatten]
GROWERS += [_local_index, _quantile, _by_key, _by_key, _argsort, _index_of, _lookup]
GROWERS += [_cumsum, _diff, _stack, _len, _isin, _spread]
