"""The preprocessing written again from `describe()` and docs/serving.md, one event at a time, in NumPy.

Nothing of jaggraph is imported here. A row is a dict of NumPy arrays by column name.
"""

import ast
import operator
from functools import reduce

import numpy as np

OPERATORS = {
    ast.Add: operator.add, ast.Sub: operator.sub, ast.Mult: operator.mul, ast.Div: operator.truediv,
    ast.Pow: operator.pow, ast.Mod: operator.mod, ast.USub: operator.neg, ast.Not: np.logical_not,
    ast.And: np.logical_and, ast.Or: np.logical_or, ast.Eq: operator.eq, ast.NotEq: operator.ne,
    ast.Lt: operator.lt, ast.LtE: operator.le, ast.Gt: operator.gt, ast.GtE: operator.ge, ast.In: np.isin,
}  # fmt: skip
FUNCTIONS = {name: getattr(np, name) for name in ("log", "sqrt", "hypot", "abs", "clip", "where", "maximum")}
FUNCTIONS |= {"sum": lambda a, axis=0: a.sum(axis), "count": len, "float64": np.float64}
FUNCTIONS |= {"code": lambda a, values: values.index(a)}
FUNCTIONS["windows"] = lambda a, length, stride=1: [
    a[start : start + length] for start in range(0, len(a) - length + 1, stride)
]


def value(text, columns, **functions):
    """An expression's value for one event. `functions` adds those that depend on the event or the edge."""

    def walk(node):
        match node:
            case None:
                return None
            case ast.Constant():
                return node.value
            case ast.Name() | ast.Attribute():
                return columns[ast.unparse(node)]
            case ast.Call(func=ast.Name("col"), args=[name]):
                return columns[name.value]
            case ast.Call(func=ast.Name(name)):
                keywords = {each.arg: walk(each.value) for each in node.keywords}
                return (FUNCTIONS | functions)[name](*map(walk, node.args), **keywords)
            case ast.BinOp():
                return OPERATORS[type(node.op)](walk(node.left), walk(node.right))
            case ast.UnaryOp():
                return OPERATORS[type(node.op)](walk(node.operand))
            case ast.BoolOp():
                return reduce(OPERATORS[type(node.op)], map(walk, node.values))
            case ast.Compare(ops=[op], comparators=[right]):
                return OPERATORS[type(op)](walk(node.left), walk(right))
            case ast.Subscript():
                return walk(node.value)[walk(node.slice)]
            case ast.Slice():
                return slice(walk(node.lower), walk(node.upper), walk(node.step))
            case ast.Tuple():
                return tuple(map(walk, node.elts))
            case ast.List():
                return list(map(walk, node.elts))
        raise NotImplementedError(ast.dump(node))

    with np.errstate(all="ignore"):
        return walk(ast.parse(text, mode="eval").body)


def scrambled(number):
    number = (number + 0x9E3779B97F4A7C15) % 2**64
    for shift, factor in ((30, 0xBF58476D1CE4E5B9), (27, 0x94D049BB133111EB)):
        number = (number ^ number >> shift) * factor % 2**64
    number ^= number >> 31
    return number - 2**64 * (number >= 2**63)


class Event:
    def __init__(self, description, columns, entry, subentry):
        self.description, self.columns, self.entry, self.subentry = description, columns, entry, subentry

    def value(self, text, **functions):
        functions |= {"entry": lambda: self.entry, "subentry": lambda: self.subentry}
        return np.asarray(value(text, self.columns, **functions))

    def tensor(self, tensor, values):
        """`values` has an array `[n, ...]` for each of the tensor's columns."""
        pairs = zip(values, tensor["columns"], strict=True)
        table = np.concatenate([each.reshape(len(each), column["width"]) for each, column in pairs], axis=1)
        if tensor["mean"] is not None:
            table = (table - np.array(tensor["mean"])) / np.array(tensor["std"])
        table = table.astype(tensor["dtype"]).reshape(len(table), *tensor["shape"])
        if table.dtype.kind == "f" and self.description["missing"] not in ("raise", "keep"):
            table[~np.isfinite(table)] = float(self.description["missing"])
        return table

    def own_tensors(self):
        tensors = {
            name: self.tensor(tensor, [self.value(each["expression"])[None] for each in tensor["columns"]])
            for name, tensor in self.description["event"].items()
        }
        if weight := self.description["weight"]:
            tensors["weight"] = np.array([self.weight(weight)], np.float32)
        tensors["entry"] = np.array([self.entry])
        return tensors if self.subentry is None else tensors | {"subentry": np.array([self.subentry])}

    def weight(self, weight):
        label, number = int(self.value(weight["by"])), 0
        for each in weight["flatten"]:
            inner = [float(edge) for edge in each["edges"][1:-1]]
            number = number * (len(inner) + 1) + sum(edge <= self.value(each["expression"]) for edge in inner)
        known = label in weight["classes"]
        factor = weight["factors"][weight["classes"].index(label)][number] if known else weight["other"]
        cap = float(weight["cap"] or "inf")
        return np.clip(factor * self.value(weight["base"]), -cap, cap) if weight["base"] else factor

    def kept(self, nodes, number):
        """The places of the kept nodes in the stored lists."""
        texts = [each["expression"] for tensor in nodes["tensors"].values() for each in tensor["columns"]]
        kept = np.arange(next(len(each) for each in map(self.value, texts) if each.ndim))
        if nodes["cut"]:
            kept = kept[self.value(nodes["cut"])]
        if nodes["sort_by"]:
            kept = kept[np.argsort(self.value(nodes["sort_by"])[kept], kind="stable")]
        limit = nodes["limit"]
        if limit is None or len(kept) <= limit:
            return kept
        if nodes["keep"] == "random":
            seed = scrambled(scrambled(self.entry) ^ number)
            seed = seed if self.subentry is None else scrambled(seed + self.subentry)
            keys = [scrambled(seed + place) for place in range(len(kept))]
            return kept[np.sort(np.argsort(keys)[:limit])]
        spare = len(kept) - limit
        start = {"first": 0, "window": spare // 2, "last": spare}[nodes["keep"]]
        return kept[start : start + limit]

    def node_tensors(self, nodes, kept):
        return {
            name: self.tensor(
                tensor, [at(self.value(each["expression"]), kept) for each in tensor["columns"]]
            )
            for name, tensor in nodes["tensors"].items()
        }

    def edge_tensors(self, edges, kept, tensors):
        # Without pos, all nodes are at one point.
        sources, targets = (
            tensors[edges[end]].get("pos", np.zeros((len(kept[edges[end]]), 1)))
            for end in ("source", "target")
        )
        delta = sources[:, None] - targets[None]
        for column, period in enumerate(edges["period"] or ()):
            if period:
                delta[..., column] -= period * np.rint(delta[..., column] / period)
        distance = np.sqrt(np.square(delta).sum(-1))
        index = np.array(near_pairs(edges, distance), np.int64).reshape(-1, 2).T

        def at_edges(text):
            values = self.value(
                text,
                source=lambda a: at(a, kept[edges["source"]][index[0]]),
                target=lambda a: at(a, kept[edges["target"]][index[1]]),
                distance=lambda: distance[*index],
                delta=lambda: delta[*index],
            )
            return at(values, np.arange(index.shape[1]))

        if edges["cut"]:
            index = index[:, at_edges(edges["cut"])]
        return {"edge_index": index} | {
            name: self.tensor(tensor, [at_edges(each["expression"]) for each in tensor["columns"]])
            for name, tensor in edges["tensors"].items()
        }


def at(values, places):
    return values[places] if np.ndim(values) else np.full(len(places), values)


def near_pairs(edges, distance):
    """(neighbour, centre) for each edge, from the distances `[sources, targets]`."""
    near = []
    for centre, column in enumerate(distance.T):
        own = centre if edges["source"] == edges["target"] else None
        others = [j for j in np.argsort(column, kind="stable") if j != own]
        others = [j for j in others if edges["radius"] is None or column[j] <= float(edges["radius"])]
        near.append(([own] * edges["loop"] + others)[: edges["k"]])
    if edges["undirected"]:
        near = [
            own + [j for j, other in enumerate(near) if centre in other and j not in own]
            for centre, own in enumerate(near)
        ]
    return [(j, centre) for centre, own in enumerate(near) for j in own]


def events_of(description, rows):
    inputs = description["inputs"]
    exploded = [name for name in inputs if inputs[name]["exploded"]]
    for entry, row in enumerate(rows):
        columns = {name: row[name] for name in inputs}
        lists = {name: row[name] for name in exploded}
        lists |= {name: value(text, columns) for name, text in description.get("define", {}).items()}
        for subentry in range(len(next(iter(lists.values())))) if lists else [None]:
            own = columns | {name: items[subentry] for name, items in lists.items()}
            event, cut = Event(description, own, entry, subentry), description["cut"]["predict"]
            if cut is None or event.value(cut):
                yield event


def rebuild(description, rows):
    """The batch as nested dicts of arrays, laid out as `Batch.to_dict()` or the padded batch is."""
    own, nodes, edges = [], [], []
    for event in events_of(description, rows):
        kept = {name: event.kept(each, n) for n, (name, each) in enumerate(description["nodes"].items())}
        own.append(event.own_tensors())
        nodes.append({name: event.node_tensors(description["nodes"][name], kept[name]) for name in kept})
        edges.append([event.edge_tensors(each, kept, nodes[-1]) for each in description["edges"]])
    lengths = {name: np.array([len(next(iter(each[name].values()))) for each in nodes]) for name in nodes[0]}
    layout = as_padded if description["layout"] == "padded" else as_graph
    stores = layout(description, nodes, edges, lengths)
    if not description["named"]:
        return reduce(operator.or_, stores.values(), joined(own))
    return stores | (joined(own) if layout is as_padded else {"_global_store": joined(own)})


def joined(tensors):
    return {
        name: np.concatenate([each[name] for each in tensors], axis=int(name == "edge_index"))
        for name in tensors[0]
    }


def as_graph(description, nodes, edges, lengths):
    stores = {}
    for name, counts in lengths.items():
        tables = {"ptr": np.append(0, counts.cumsum()), "batch": np.arange(len(counts)).repeat(counts)}
        stores[name] = joined([each[name] for each in nodes]) | tables
    for number, relation in enumerate(description["edges"]):
        shifts = np.stack([stores[relation[end]]["ptr"][:-1] for end in ("source", "target")], axis=1)
        own = [
            each[number] | {"edge_index": each[number]["edge_index"] + shift[:, None]}
            for each, shift in zip(edges, shifts, strict=True)
        ]
        stores[relation["source"], relation["name"], relation["target"]] = joined(own)
    return stores


def as_padded(description, nodes, edges, lengths):
    stores, starts = {}, {}
    for name, counts in lengths.items():
        pad = description["nodes"][name]["pad"]
        length = -(-(pad["length"] or counts.max()) // pad["multiple"]) * pad["multiple"]
        starts[name] = (length - counts) * (pad["side"] == "left")
        places = np.arange(length) - starts[name][:, None]
        mask = (places >= 0) & (places < counts[:, None])
        stores[name] = {"mask": mask, "lengths": counts}
        for key, tensor in description["nodes"][name]["tensors"].items():
            out = np.full((*mask.shape, *tensor["shape"]), float(pad["value"][key]), tensor["dtype"])
            for event in np.flatnonzero(counts):
                filled = mask[event] | (pad["mode"] == "wrap")
                out[event, filled] = nodes[event][name][key][places[event, filled] % counts[event]]
            stores[name][key] = out.swapaxes(1, 2) if pad["channels_first"] and tensor["matrix"] else out
    for number, relation in enumerate(description["edges"]):
        source, target = relation["source"], relation["target"]
        shape = (*stores[target]["mask"].shape, relation["k"] or stores[source]["mask"].shape[1])
        tables = {"neighbors": np.full(shape, -1)} if relation["k"] else {"adjacency": np.zeros(shape, bool)}
        for key, tensor in relation["tensors"].items():
            tables[key] = np.zeros((*shape, *tensor["shape"]), tensor["dtype"])
        for event, own in enumerate(each[number] for each in edges):
            neighbours, centres = own["edge_index"]
            neighbour_slots = neighbours + starts[source][event]
            ranks = np.arange(len(centres)) - centres.searchsorted(centres)
            slots = (event, centres + starts[target][event], ranks if relation["k"] else neighbour_slots)
            values = own | {"neighbors": neighbour_slots, "adjacency": True}
            for key, table in tables.items():
                table[slots] = values[key]
        stores[target] |= {key if source == target else f"{key}_{source}": tables[key] for key in tables}
    return stores
