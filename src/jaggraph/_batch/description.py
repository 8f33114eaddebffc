"""A data module's preprocessing as plain JSON values. docs/serving.md gives the format."""

import math
from collections.abc import Iterable, Mapping, Sequence
from contextlib import suppress
from typing import Any

import numpy as np

from jaggraph._batch.serving import Server
from jaggraph._errors import DataError
from jaggraph._expressions.terms import Expression, columns_of
from jaggraph._expressions.writing import check_length, written
from jaggraph._settings.options import SPLITS
from jaggraph._settings.public import Pad
from jaggraph._settings.recipe import (
    Missing,
    NodeRecipe,
    Output,
    Recipe,
    Relation,
    Weighting,
    all_float64,
)
from jaggraph._splits.catalog import Catalog
from jaggraph._splits.known_types import KnownTypes, expression_key
from jaggraph._splits.statistics import key_of

VERSION = 1
_UNKNOWN_INPUT = dict.fromkeys(("dtype", "shape", "exploded", "from_transform"))


def describe(catalog: Catalog, server: Server) -> dict[str, Any]:
    check_length(catalog.recipe.expressions())
    catalog.statistics.fitted()
    known = server.known_types()
    recipe = catalog.recipe.for_columns(known["inputs"])
    if any(expression_key(expression) not in known["formulas"] for expression in _of_tensors(recipe)):
        # With neither the files nor a checkpoint that has the types, those are given as null.
        for split in catalog.sources:
            with suppress(DataError):
                catalog.split(split)
                break
        known = server.known_types()
        recipe = catalog.recipe.for_columns(known["inputs"])
    scales = catalog.statistics.saved
    transform = catalog.transform
    description: dict[str, Any] = {
        "version": VERSION,
        "inputs": _inputs(recipe, known),
        "transform": None if transform is None else {"columns": transform.columns},
        "explode": recipe.explode,
        "groups": catalog.group_order(),
        "cut": {split: written(recipe.for_split(split).cut) for split in SPLITS},
        "missing": recipe.missing,
        "layout": _layout(recipe),
        "named": recipe.named,
        "nodes": {name: _nodes(nodes, recipe.pads.get(name), known) for name, nodes in recipe.nodes.items()},
        "edges": [_edges(relation, recipe, known) for relation in recipe.relations],
        "event": _tensors(recipe.event, known),
        "weight": _weight(recipe.weighting, scales["reweight"]) if recipe.weighting else None,
    }
    if recipe.exploded:
        description["define"] = {name: written(expression) for name, expression in recipe.exploded.items()}
    for (collection, name), output in recipe.standardized.items():
        tensors = description["nodes"][collection]["tensors"] if collection else description["event"]
        tensors[name] |= _scaling(scales[key_of((collection, name))], output, tensors[name]["shape"])
    strict: dict[str, Any] = _strict(description)
    return strict


def _layout(recipe: Recipe) -> str:
    if recipe.gives_graphs:
        return "graph"
    return "padded" if recipe.nodes else "table"


def _of_tensors(recipe: Recipe) -> Iterable[Expression]:
    return (expression for output in recipe.outputs() for expression in output.expressions)


def _inputs(recipe: Recipe, known: KnownTypes) -> dict[str, Any]:
    names = [".".join(path) for path in columns_of(recipe.expressions())]
    inputs = {name: known["inputs"].get(name, _UNKNOWN_INPUT) for name in names}
    if not any(column["exploded"] for column in inputs.values()):
        # No expression reads the exploded lists, but one of them still says how many events a row has.
        inputs |= {name: column for name, column in known["inputs"].items() if column["exploded"]}
    return inputs


def _scaling(scale: Mapping[str, Any], output: Output, shape: Any) -> dict[str, Any]:
    """`shape` is the tensor's, if that is known. Fitted statistics have it too."""
    shape = shape if scale.get("given") else list(np.shape(scale["mean"]))
    flat = {key: np.ravel(scale[key]).tolist() for key in ("mean", "std")}
    return flat | {"shape": shape, "dtype": "float64" if output.float64 else "float32"}


def _nodes(nodes: NodeRecipe, pad: Pad | None, known: KnownTypes) -> dict[str, Any]:
    return {
        "cut": written(nodes.cut),
        "sort_by": written(nodes.sort_by),
        "limit": nodes.limit,
        "keep": nodes.keep,
        "tensors": _tensors(nodes.outputs, known),
        "pad": None if pad is None else _pad(pad, nodes.outputs),
    }


def _pad(pad: Pad, tensors: Iterable[str]) -> dict[str, Any]:
    values = {name: pad.value.get(name, 0) if isinstance(pad.value, dict) else pad.value for name in tensors}
    settings = pad.model_dump(include={"length", "multiple", "side", "mode", "channels_first"})
    return settings | {"value": values}


def _edges(relation: Relation, recipe: Recipe, known: KnownTypes) -> dict[str, Any]:
    tensors = {}
    if relation.attr:
        pos = recipe.nodes[relation.target].outputs.get("pos")
        widths: dict[str, int | None] = {"distance": 1, "delta": None}
        if pos is not None:
            widths["delta"] = _width([_column(expression, known) for expression in pos.expressions])
        columns = []
        for column in relation.attr:
            if isinstance(column, str):
                columns.append({"expression": f"{column}()", "dtype": "float32", "width": widths[column]})
            else:
                columns.append(_column(column, known))
        tensors["edge_attr"] = _matrix(columns, relation.missing, all_float64(relation.attr))
        if relation.settings.attr == "distance":
            tensors["edge_attr"] |= {"matrix": False, "shape": []}
        elif not relation.attr_is_matrix:
            tensors |= _tensors(relation.outputs, known)
    return {
        "name": relation.name,
        "source": relation.source,
        "target": relation.target,
        **relation.settings.model_dump(include={"k", "radius", "loop", "undirected"}),
        "period": relation.periods,
        "cell": relation.settings.cell is not None,
        "index": [written(expression) for expression in relation.index] or None,
        "cut": written(relation.cut),
        "tensors": tensors | _tensors(relation.extra, known),
    }


def _tensors(outputs: Mapping[str, Output], known: KnownTypes) -> dict[str, dict[str, Any]]:
    tensors = {}
    for name, output in outputs.items():
        columns = [_column(expression, known) for expression in output.expressions]
        tensor = _matrix(columns, output.missing, output.float64)
        if not output.matrix:  # A single expression keeps its shape and its kind.
            result = known["formulas"].get(expression_key(output.expressions[0]), {})
            tensor["matrix"] = False
            tensor["shape"] = result.get("shape")
            if result.get("dtype") not in ("float32", "float64"):
                tensor["dtype"] = result.get("dtype")
        tensors[name] = tensor
    return tensors


def _matrix(columns: Sequence[dict[str, Any]], missing: Missing, float64: bool) -> dict[str, Any]:
    width = _width(columns)
    shape = None if width is None else [width]
    return {
        "matrix": True,
        "dtype": "float64" if float64 else "float32",
        "shape": shape,
        "columns": columns,
        "mean": None,
        "std": None,
        "missing": missing,
    }


def _column(expression: Expression, known: KnownTypes) -> dict[str, Any]:
    result = known["formulas"].get(expression_key(expression))
    if result is None:
        return {"expression": written(expression), "dtype": None, "width": None}
    return {"expression": written(expression), "dtype": result["dtype"], "width": math.prod(result["shape"])}


def _width(columns: Sequence[Mapping[str, Any]]) -> int | None:
    widths = [column["width"] for column in columns]
    return None if None in widths else sum(widths)


def _weight(weighting: Weighting, table: Mapping[str, Any]) -> dict[str, Any]:
    settings = weighting.settings
    return {
        "by": written(weighting.by),
        "collection": table.get("collection"),
        "shares": settings.shares,
        "base": written(weighting.base),
        "flatten": [
            {"expression": written(expression), "edges": edges}
            for expression, edges in zip(weighting.flattened, settings.flatten.values(), strict=True)
        ],
        "classes": table["classes"],
        "factors": table["weights"],
        "other": table.get("other", 1.0),
        "cap": settings.cap,
        "sample": settings.sample,
    }


def _strict(value: Any) -> Any:
    """A fresh copy in JSON's own types. JSON has no NaN or infinity, so those become "nan", "inf", "-inf"."""
    if isinstance(value, Mapping):
        return {key: _strict(item) for key, item in value.items()}
    if isinstance(value, list | tuple):
        return [_strict(item) for item in value]
    return str(value) if isinstance(value, float) and not math.isfinite(value) else value
