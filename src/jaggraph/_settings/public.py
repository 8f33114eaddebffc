"""The public settings: `Nodes`, `Edges`, `Pad` and `Reweight`."""

import math
import os
import re
from collections.abc import Callable, Mapping, Sequence
from functools import cache
from itertools import pairwise
from typing import Annotated, Any, Literal, Self, TypeVar

import numpy as np
from pydantic import (
    BaseModel,
    ConfigDict,
    Field,
    PositiveInt,
    TypeAdapter,
    ValidationError,
    field_validator,
    model_validator,
)

from jaggraph._errors import FUNCTION_AS_EXPRESSION, did_you_mean
from jaggraph._settings.signatures import is_pyg_transform, pyg_transform_error
from jaggraph._settings.tables import is_table

T = TypeVar("T")
Texts = str | Annotated[list[str], Field(min_length=1)]
_TYPE_NAME = re.compile(r".*\[.*|constrained-.*|str|int|float|bool|Scaling")
_SHOULD_BE = "Input should be "
LONGEST_AXIS = 1 << 24  # the most nodes, or neighbours of a node, that a setting may have a batch padded to
GEOMETRY = ("distance", "delta")  # the edge attributes that come from `pos`
# What PyG and others call the settings of `Edges`
_EDGE_WORDS = {
    "r": "radius",
    "cutoff": "radius",
    "max_num_neighbors": "k",
    "force_undirected": "undirected",
    "edge_index": "index",
    "edge_attr": "attr",
}


def plain(value: Any) -> Any:
    """`value` in built-in types, which a checkpoint needs: no `DictConfig`, `Path` or NumPy scalar."""
    if isinstance(value, BaseModel):
        # Not `model_dump`, which would take apart a `reader` that is a dataclass.
        return plain({name: item for name, item in value if name in value.model_fields_set})
    if isinstance(value, Mapping):
        # The `files` of a source may be a dict of large arrays.
        return {
            str(key): item if key == "files" and is_table(item) else plain(item)
            for key, item in value.items()
        }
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
        if unknown := values.keys() - cls.model_fields.keys():
            raise ValueError(f'unknown key "{min(unknown)}". {cls._hint(min(unknown))}')
        return {key: value for key, value in values.items() if value is not None}

    @classmethod
    def _hint(cls, key: str) -> str:
        """What to write in place of an unknown key."""
        return did_you_mean(key, cls.model_fields)


class Scaling(Settings):
    """Given statistics, with a number for each value of a node's or an event's tensor."""

    mean: list[Annotated[float, Field(allow_inf_nan=False)]]
    std: list[Annotated[float, Field(gt=0, allow_inf_nan=False)]]

    @field_validator("mean", "std", mode="before")
    @classmethod
    def _flat(cls, given: Any) -> Any:
        return np.ravel(given).tolist()

    @model_validator(mode="after")
    def _check(self) -> Self:
        if len(self.mean) != len(self.std):
            raise ValueError(f"mean has {len(self.mean)} values but std has {len(self.std)}")
        return self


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
        keep: Which nodes `limit` keeps: `"first"`, `"last"`, `"random"`, or with `"window"` a run of
            consecutive ones. They stay in their order. In training, the last two are drawn anew in each pass,
            from the seed. In evaluation, the random choice is fixed, and the window is the middle one.
        standardize: Give `x` mean 0 and deviation 1 on the training split. Or give the statistics, such as a
            published model's: `{"mean": [...], "std": [...]}`.
    """

    x: Texts | None = None
    pos: Texts | None = None
    extra: dict[str, Texts | None] = {}
    cut: str | None = None
    sort_by: str | None = None
    limit: PositiveInt | None = None
    keep: Literal["first", "last", "random", "window"] = "first"
    standardize: bool | Scaling = False

    @classmethod
    def _hint(cls, key: str) -> str:
        return (
            f'{super()._hint(key)} Another tensor of the nodes goes in extra: {{"extra": {{"{key}": ...}}}}. '
            f'A collection of that name is {{"{key}": {{"x": ...}}}}.'
        )

    @model_validator(mode="after")
    def _check(self) -> Self:
        if self.x is None and self.pos is None and not any(self.extra.values()):
            raise ValueError("give at least one of x, pos and extra; for a flat table, leave nodes out")
        if self.standardize and self.x is None:
            raise ValueError("standardize needs x")
        return self


class Edges(Settings):
    """Edges from neighbours (`edge_index[0]`) to centres (`edge_index[1]`), by distance in `pos`.

    Edges that measure no distance need no `pos`. With `pad`, edges with a `k` give `neighbors`, `[B, L, k]`,
    and all others give `adjacency`, bool `[B, L_target, L_source]`.

    Attributes:
        k: The nearest `min(k, n - 1)`, or with `loop` `min(k, n)`. Ties go to the lower index.
        radius: Those within this distance; with `k`, the nearest `k` of them. With neither, all pairs.
        loop: Count a node as its own first neighbour.
        undirected: Add the reverse of every edge.
        period: For each `pos` column, `None`, a number or `"2*pi"`. Only the nearest image counts.
        cell: An expression for the event's 3 x 3 cell, whose rows are its lattice vectors. Every image within
            `radius` is then a neighbour, and the batch gets `edge_shift`, `cell` and `pbc`.
        pbc: Which of the cell's axes are periodic: three booleans, or an expression. By default the files'
            column `pbc`, or all three if they have none.
        cut: The edges to keep. Here, in `attr` and in `extra`, nodes' values are
            `source(a)` and `target(a)`, and the edge's length is `distance`.
        attr: The columns of `edge_attr`: expressions, `"distance"` and `"delta"` (neighbour minus centre).
            A single one, without a list, keeps its shape and kind.
        extra: More tensors by name, with a value for each edge, such as labels.
        on_device: Under a Trainer, build the edges after the batch has moved to the accelerator.
        source: The collection of the neighbours; by default, `target`.
        target: The collection of the centres.
        index: Edges stored in the file: two expressions, the sources and the targets, or one of the shape
            `[2, E]`. A negative or null end drops the edge. In the other expressions, a list as long as these
            has a value for each edge.
    """

    k: PositiveInt | None = None
    radius: Annotated[float, Field(ge=0)] | None = None
    loop: bool = False
    undirected: bool = False
    period: list[Annotated[float, Field(gt=0, allow_inf_nan=False)] | Literal["2*pi"] | None] | None = None
    cell: str | None = None
    pbc: Annotated[list[bool], Field(min_length=3, max_length=3)] | bool | str | None = None
    cut: str | None = None
    attr: str | list[str] = []
    extra: dict[str, Texts | None] = {}
    on_device: bool = False
    source: str | None = None
    target: str | None = None
    index: str | Annotated[list[str], Field(min_length=2, max_length=2)] | None = None

    @classmethod
    def _hint(cls, key: str) -> str:
        ours = _EDGE_WORDS.get(key)
        return super()._hint(key) if ours is None else f'Did you mean "{ours}"?'

    @field_validator("period", mode="wrap")
    @classmethod
    def _explain_period(cls, given: Any, validate: Callable[[Any], Any]) -> Any:
        try:
            return validate(given)
        except ValidationError:
            raise ValueError(
                f'give a list with None, a positive number or "2*pi" for each column of pos, not {given!r}. '
                "For a period that a column holds, divide pos by that column and give 1"
            ) from None

    @model_validator(mode="after")
    def _check(self) -> Self:
        if self.cell is not None:
            if self.radius is None or math.isinf(self.radius):
                raise ValueError("cell needs radius, as an atom has images at every distance")
            for name in ("period", "index", "on_device"):
                if getattr(self, name):
                    raise ValueError(f"cell cannot go with {name}. Unset {name}")
        elif self.pbc is not None:
            raise ValueError("pbc needs cell")
        if self.index and (self.k or self.radius is not None or self.loop or self.on_device):
            raise ValueError("index reads edges from the file, so unset k, radius, loop and on_device")
        if self.on_device and (self.cut or any(self.extra.values()) or set(self._attr_texts()) - {*GEOMETRY}):
            raise ValueError(
                "cut, extra and expressions in attr are computed on the CPU, so they cannot go with "
                "on_device. Unset on_device"
            )
        return self

    def _attr_texts(self) -> list[str]:
        return [self.attr] if isinstance(self.attr, str) else self.attr


class Pad(Settings):
    """Dense output, `[B, L, ...]`, with `mask` and `lengths`.

    Attributes:
        length: `L`, which also limits the nodes. By default, the batch's longest event.
        multiple: Round `L` up to a multiple of this. The limit stays `length`.
        side: Where the padding goes: `"right"`, after the nodes, or `"left"`, before them.
        value: What pads: a number, or `{tensor: number}`.
        mode: `"wrap"` repeats an event's nodes in place of `value`. The copies are false in `mask`.
        channels_first: Make the matrices built from lists `[B, F, L]`.
        bucket: In training, batch events of like length together.
    """

    length: PositiveInt | None = None
    multiple: PositiveInt = 1
    side: Literal["left", "right"] = "right"
    value: int | float | dict[str, int | float] = 0
    mode: Literal["constant", "wrap"] = "constant"
    channels_first: bool = False
    bucket: bool = False


class Reweight(Settings):
    """A tensor `weight`, with mean 1 in training, that gives every class the same total, or its share.

    Attributes:
        by: The class, an integer or boolean expression. If it has a value for each node, so has `weight`.
        shares: `{class: share}` of the total, for every class that training has. With `by="group()"`, a class
            may go by its group's name.
        flatten: One or two expressions with their bin edges, in which each class is also made flat.
            Values beyond the edges count in the outer bins.
        base: The event's own weight, which may be negative. It is multiplied in, and the totals of the
            classes and bins are sums of it.
        cap: The largest size of a weight.
        sample: In training, draw events in proportion to the size of their weight, and leave `weight` with
            the sign.
    """

    by: str
    shares: dict[str, Annotated[float, Field(ge=0, allow_inf_nan=False)]] | None = None
    base: str | None = None
    flatten: Annotated[dict[str, list[float]], Field(max_length=2)] = {}
    cap: Annotated[float, Field(gt=0)] | None = None
    sample: bool = False

    @model_validator(mode="after")
    def _check(self) -> Self:
        if self.shares is not None and not any(self.shares.values()):
            raise ValueError("shares needs a share above zero")
        for name, edges in self.flatten.items():
            if len(edges) < 2 or not all(a < b for a, b in pairwise(edges)):
                raise ValueError(f'flatten["{name}"] needs two or more rising bin edges')
        return self


_adapter: Callable[[Any], TypeAdapter[Any]] = cache(TypeAdapter)  # Making one is slower than using it.


def checked(kind: type[T] | Any, value: Any, argument: str) -> T:
    """`value` validated as `kind`, or a `ValueError` that names the argument and says what it may be."""
    try:
        result: T = _adapter(kind).validate_python(plain(value))
    except ValidationError as error:
        raise ValueError(_explained(error, argument)) from None
    return result


def _one_reason(messages: list[str]) -> str:
    """Joins what pydantic says of each type that an argument may have."""
    for message in messages:
        if not message.startswith(_SHOULD_BE):  # It is one of our own checks, which says the most.
            return message.removeprefix("Value error, ")
    wanted = (message.removeprefix(_SHOULD_BE).partition(", unable")[0] for message in messages)
    return "it must be " + " or ".join(dict.fromkeys(wanted))


def _explained(error: ValidationError, argument: str) -> str:
    """One reason for each setting that is wrong."""
    # A dict for an argument that may also be a boolean was meant as settings.
    faults = [
        fault
        for fault in error.errors()
        if fault["type"] != "bool_type" or not isinstance(fault["input"], dict)
    ]
    messages: dict[str, list[str]] = {}
    for fault in faults or error.errors():
        # Where an argument may be one of several types, pydantic adds each type's name to its place.
        names = [str(part) for part in fault["loc"] if not _TYPE_NAME.fullmatch(str(part))]
        setting = ".".join([argument, *names])
        if is_pyg_transform(fault["input"]):
            return str(pyg_transform_error(setting))
        if callable(fault["input"]) and fault["type"] == "string_type":
            return f"{setting} is a function. {FUNCTION_AS_EXPRESSION}"
        messages.setdefault(setting, []).append(fault["msg"])
    return "; ".join(f"{setting}: {_one_reason(reasons)}" for setting, reasons in messages.items())
