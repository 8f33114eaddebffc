"""The public settings: `Nodes`, `Edges`, `Pad` and `Reweight`."""

import math
import os
from collections.abc import Mapping, Sequence
from itertools import pairwise
from typing import Annotated, Any, Literal, Self

import numpy as np
from pydantic import BaseModel, ConfigDict, Field, PositiveInt, model_validator

from jaggraph._errors import did_you_mean

Expressions = str | Annotated[list[str], Field(min_length=1)]


def plain(value: Any) -> Any:
    """`value` in built-in types, which a checkpoint needs: no `DictConfig`, `Path` or NumPy scalar."""
    if isinstance(value, BaseModel):
        return plain(value.model_dump(exclude_unset=True))
    if isinstance(value, Mapping):
        return {str(key): plain(value[key]) for key in value}
    if isinstance(value, np.ndarray | np.generic):
        return value.tolist()
    if isinstance(value, os.PathLike):
        return str(value)
    if isinstance(value, Sequence) and not isinstance(value, str | bytes):
        return [plain(item) for item in value]
    return value


class Settings(BaseModel):
    """Frozen settings in which `None` means unset and an unknown key is an error."""

    model_config = ConfigDict(
        frozen=True, extra="forbid", coerce_numbers_to_str=True, hide_input_in_errors=True
    )

    @model_validator(mode="before")
    @classmethod
    def _drop_unset(cls, given: Any) -> Any:
        if not isinstance(given, Mapping):
            return given
        values = plain(given)
        for key in values.keys() - cls.model_fields.keys():
            raise ValueError(f'unknown key "{key}". {did_you_mean(key, cls.model_fields)}')
        return {key: value for key, value in values.items() if value is not None}


class Nodes(Settings):
    """One collection of nodes, which are cut, then sorted, then limited.

    A list of expressions gives a float32 matrix; a single expression keeps its shape and kind.

    Attributes:
        x: Features.
        pos: Coordinates, which edges are built from.
        extra: More tensors by name, such as per-node labels.
        cut: The nodes to keep.
        sort_by: An ascending, stable sort key; `"-pt"` is hardest first. Null and NaN go last.
        limit: The most nodes per event.
        keep: Which nodes `limit` keeps. They stay in their order.
        standardize: Give `x` mean 0 and deviation 1 on the training split.
    """

    x: Expressions | None = None
    pos: Expressions | None = None
    extra: dict[str, Expressions | None] = {}
    cut: str | None = None
    sort_by: str | None = None
    limit: PositiveInt | None = None
    keep: Literal["first", "last", "random"] = "first"
    standardize: bool = False

    @model_validator(mode="after")
    def _check(self) -> Self:
        if self.x is None and self.pos is None and not any(self.extra.values()):
            raise ValueError("give at least one of x, pos and extra; for a flat table, leave nodes out")
        if self.standardize and self.x is None:
            raise ValueError("standardize needs x")
        return self


class Edges(Settings):
    """Edges from neighbours (`edge_index[0]`) to centres (`edge_index[1]`), by distance in `pos`.

    Attributes:
        k: The nearest `k`, nearest first, ties to the lower index.
        radius: Those within this distance; with `k`, the nearest `k` of them. With neither, all pairs.
        loop: Count a node as its own first neighbour.
        undirected: Add the reverse of every edge.
        period: For each `pos` column, `None`, a number or `"2*pi"`.
        attr: `"distance"` and `"delta"` (neighbour minus centre), joined in order as `edge_attr`.
        on_device: Build the edges after the batch has moved to the accelerator.
        source: The collection of the neighbours; by default, `target`.
        target: The collection of the centres.
        index: Two expressions, the sources and targets of edges stored in the file.
    """

    k: PositiveInt | None = None
    radius: Annotated[float, Field(ge=0)] | None = None
    loop: bool = False
    undirected: bool = False
    period: list[Annotated[float, Field(gt=0, allow_inf_nan=False)] | Literal["2*pi"] | None] | None = None
    attr: list[Literal["distance", "delta"]] = []
    on_device: bool = False
    source: str | None = None
    target: str | None = None
    index: Annotated[list[str], Field(min_length=2, max_length=2)] | None = None

    @model_validator(mode="after")
    def _check(self) -> Self:
        if self.index and (self.k or self.radius is not None or self.loop or self.on_device):
            raise ValueError("index reads edges from the file, so unset k, radius, loop and on_device")
        return self


class Pad(Settings):
    """Dense output, `[B, L, ...]`, with `mask` and `lengths`.

    Attributes:
        length: `L`, which also limits the nodes. By default, the batch's longest event.
        value: What pads, for all tensors or by tensor name.
        mode: `"wrap"` repeats an event's nodes in place of `value`.
        channels_first: Make the matrices built from lists `[B, F, L]`.
        bucket: In training, batch events of like length together.
    """

    length: PositiveInt | None = None
    value: int | float | dict[str, int | float] = 0
    mode: Literal["constant", "wrap"] = "constant"
    channels_first: bool = False
    bucket: bool = False


class Reweight(Settings):
    """An event tensor `weight`, with mean 1 in training, that gives every class the same total.

    Attributes:
        by: The class, an integer or boolean expression.
        flatten: One or two expressions with their bin edges, in which each class is also made flat.
            Values beyond the edges count in the outer bins.
        cap: The largest weight.
    """

    by: str
    flatten: Annotated[dict[str, list[float]], Field(max_length=2)] = {}
    cap: Annotated[float, Field(gt=0)] | None = None

    @model_validator(mode="after")
    def _check(self) -> Self:
        for name, edges in self.flatten.items():
            if len(edges) < 2 or not all(a < b for a, b in pairwise(edges)):
                raise ValueError(f'flatten["{name}"] needs two or more rising bin edges')
        return self


def periods(edges: Edges) -> list[float | None] | None:
    """`edges.period` as numbers."""
    if edges.period is None:
        return None
    return [math.tau if isinstance(period, str) else period for period in edges.period]
