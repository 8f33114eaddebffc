"""The public settings: `Nodes`, `Edges`, `Pad` and `Reweight`."""

import math
import os
from collections.abc import Callable, Mapping, Sequence, Set
from functools import cache
from itertools import pairwise
from typing import Annotated, Any, Literal, Self, TypeVar

import numpy as np
from pydantic import (
    BaseModel,
    BeforeValidator,
    ConfigDict,
    Field,
    PositiveInt,
    TypeAdapter,
    ValidationError,
    field_validator,
    model_validator,
)

from jaggraph._errors import as_typed, did_you_mean
from jaggraph._settings.explaining import ExplainsErrors, explaining
from jaggraph._settings.tables import is_table

T = TypeVar("T")


def _refuse_set(given: Any) -> Any:
    """pydantic would make a list of it, whose order differs from one process to the next."""
    if isinstance(given, Set):
        as_list = as_typed(sorted(map(str, given)))
        raise ValueError(f"a set has no order. Write a list, in the order that you want, as in {as_list}")
    return given


TextList = Annotated[list[str], BeforeValidator(_refuse_set)]
Texts = str | Annotated[list[str], Field(min_length=1), BeforeValidator(_refuse_set)]
LONGEST_AXIS = 1 << 24  # the most nodes, or neighbours of a node, that a setting may have a batch padded to
GEOMETRY = ("distance", "delta")  # the edge attributes that come from `pos`
# What PyG, pandas and others call our settings
_OTHER_WORDS = {
    "r": "radius",
    "cutoff": "radius",
    "knn": "k",
    "max_num_neighbors": "k",
    "self_loops": "loop",
    "force_undirected": "undirected",
    "edge_index": "index",
    "edge_attr": "attr",
    "max_length": "length",
    "on": "key",
    "how": "required",
    "sep": "delimiter",
    "names": "column_names",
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


class Settings(BaseModel, metaclass=ExplainsErrors):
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
        ours = _OTHER_WORDS.get(key)
        return f'Did you mean "{ours}"?' if ours in cls.model_fields else did_you_mean(key, cls.model_fields)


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
    """The tensors of one kind of node, and which nodes to keep.

    For example, `Nodes(x=["log(energy)", "eta"], sort_by="-energy", limit=64)` gives two features for each of
    an event's 64 most energetic nodes. The nodes are first cut, then sorted, and then limited.

    For each tensor, a list of expressions gives a float32 matrix, with their values side by side. It is
    float64 if each is wrapped in `float64(...)`. A single expression keeps its own shape, and stays integer
    or boolean if it is.

    Attributes:
        x: The features.
        pos: The coordinates, in which `Edges` measures distances.
        extra: More tensors by name, such as `{"y": "hit_label"}` for a label on each node.
        cut: A condition that a node must meet to be kept, such as `"energy > 1"`.
        sort_by: An expression to sort each event's nodes by, from the lowest value up. For the highest first,
            write `"-energy"`. Equal values keep their order, and null and NaN go last.
        limit: The most nodes to keep of each event.
        keep: Which nodes `limit` keeps: the `"first"`, the `"last"`, a `"random"` choice, or a `"window"` of
            consecutive ones. They stay in their order. In training, the random choice and the window are
            drawn anew in each pass over the data. In evaluation, the random choice is fixed, and the window
            is the middle one.
        standardize: Scale each column of `x` to a mean of 0 and a standard deviation of 1 on the training
            split. To give the statistics yourself, write `{"mean": [...], "std": [...]}`.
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
    """How to join the nodes of each event.

    For example, `Edges(k=8)` gives each node an edge from each of its 8 nearest neighbours in `pos`. The
    neighbour is the edge's source, in `edge_index[0]`, and the node is its target, in `edge_index[1]`.
    Without `k`, `radius` or `index`, all pairs of nodes are joined. `pos` is needed only to measure
    distances.

    A padded batch has no `edge_index`. With `k`, it has `neighbors`, of the shape `[B, L, k]`. Without, it
    has a boolean `adjacency`, of the shape `[B, L_target, L_source]`.

    Attributes:
        k: The number of nearest neighbours. In an event that has too few nodes, each gets all the others. Of
            two at the same distance, the one with the lower index is taken.
        radius: Join the nodes that are at most this far apart. With `k` too, take the `k` nearest of those.
        loop: Make each node its own first neighbour. It counts as one of the `k`.
        undirected: Add the reverse of every edge, where it is not there already.
        period: For coordinates that wrap around, as angles do. Give an item for each column of `pos`: its
            period, `"2*pi"`, or `None` if it does not wrap. A distance is then the shortest way round.
        cell: For crystals: an expression for the event's 3 x 3 cell, whose rows are the lattice vectors.
            Every periodic image of an atom within `radius` is then a neighbour. The batch also gets `cell`,
            `pbc`, and `edge_shift`, which says in which cell each edge's source lies.
        pbc: Which of the cell's three axes are periodic, as three booleans or as an expression. The default
            is the files' column `pbc`, or all three axes if they have no such column.
        cut: A condition that an edge must meet to be kept, such as `"source(time) < target(time)"`. Here, and
            in `attr` and `extra`, `source(...)` and `target(...)` give a node's value at that end of the
            edge, and `distance` is the edge's length.
        attr: The features `edge_attr`, as a list of expressions. `"delta"` among them is the source's `pos`
            minus the target's. A single expression, without a list, keeps its shape, and stays integer or
            boolean if it is.
        extra: More tensors by name, with a row for each edge, such as
            `{"edge_label": "source(id) == target(id)"}`.
        on_device: Under a Trainer, search for the edges on the GPU, after the batch has moved there.
        source: With several collections, the one that the edges come from. The default is `target`.
        target: With several collections, the one that the edges go to.
        index: Read the edges from the file, and do not search. Give one expression of the shape `[2, E]`, or
            a list of two: the sources and the targets. An edge with a negative or null end is dropped. In
            `cut`, `attr` and `extra`, a list as long as the edges then gives a value for each edge.
    """

    k: PositiveInt | None = None
    radius: Annotated[float, Field(ge=0)] | None = None
    loop: bool = False
    undirected: bool = False
    period: list[Annotated[float, Field(gt=0, allow_inf_nan=False)] | Literal["2*pi"] | None] | None = None
    cell: str | None = None
    pbc: Annotated[list[bool], Field(min_length=3, max_length=3)] | bool | str | None = None
    cut: str | None = None
    attr: str | TextList = []
    extra: dict[str, Texts | None] = {}
    on_device: bool = False
    source: str | None = None
    target: str | None = None
    index: str | Annotated[TextList, Field(min_length=2, max_length=2)] | None = None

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
    """How to pad a batch into tensors of the shape `[B, L, ...]`: `B` events with `L` slots each.

    The batch is then a dict. It also has `mask`, which is true for the real nodes, and `lengths`, their
    number in each event.

    Attributes:
        length: The padded length `L`. An event with more nodes loses the rest, as with `Nodes.limit`. By
            default, each batch is padded to its longest event.
        multiple: Round `L` up to a multiple of this. An event still keeps at most `length` nodes.
        side: Where the padding goes: `"right"` is after the nodes, and `"left"` is before them.
        value: The number to pad with, or a dict of them by tensor, such as `{"y": -1}`.
        mode: `"constant"` pads with `value`. `"wrap"` pads with copies of the event's own nodes, which are
            false in `mask`.
        channels_first: Give the shape `[B, F, L]`, and not `[B, L, F]`, to the tensors that come from a list
            of expressions.
        bucket: In training, put events of similar length in the same batch, which needs less padding.
    """

    length: PositiveInt | None = None
    multiple: PositiveInt = 1
    side: Literal["left", "right"] = "right"
    value: int | float | dict[str, int | float] = 0
    mode: Literal["constant", "wrap"] = "constant"
    channels_first: bool = False
    bucket: bool = False


class Reweight(Settings):
    """Adds a tensor `weight` that balances the classes. Multiply each event's loss by it.

    With `Reweight(by="label")`, every class has the same total weight on the training split, and the mean
    weight there is 1.

    Attributes:
        by: The class, as an integer or boolean expression. If it has a value for each node, so has `weight`.
        shares: Each class's share of the total weight, such as `{0: 3, 1: 1}`. List every class that training
            has. With `by="group()"`, you may use the names of the groups.
        base: A weight that the event already has, which may be negative. `weight` is this times a factor that
            gives each class its total. The totals of the classes, and of the bins of `flatten`, are sums of
            it.
        flatten: One or two expressions, each with the boundaries of its bins, such as
            `{"energy": [0, 10, 50]}`. Within a class, every bin that has events gets the same total weight.
            Values beyond the boundaries count in the outermost bins.
        cap: The largest absolute value that a weight may have.
        sample: In training, draw events in proportion to the absolute value of their weight, so that the
            batches themselves are balanced. `weight` then holds only the sign.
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
    with explaining(argument):
        result: T = _adapter(kind).validate_python(plain(value))
    return result
