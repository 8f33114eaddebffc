"""The distance and the displacement along each edge."""

from collections.abc import Sequence

import numpy as np
import torch
from torch import Tensor

from jaggraph._hashing import Integers
from jaggraph._jit import kernel
from jaggraph._neighbors.metric import (
    Floats,
    Period,
    folded,
    folded_array,
    in_one_precision,
    periods,
    wrapped,
)
from jaggraph._neighbors.portable import upload

# Working on a column of a few hundred edges at a time makes the inner loops long and keeps them in cache.
EDGES_AT_A_TIME = 256


def edge_attributes(
    index: Tensor, pos: Tensor, source_pos: Tensor | None, attr: Sequence[str], period: Period
) -> Tensor:
    """Float32 `[E, A]`: one column for "distance" and D for "delta", joined in the order of `attr`.

    `index[0]` numbers the rows of `source_pos` `[M, D]` (`None` means `pos`), and `index[1]` those of
    `pos` `[N, D]`. Delta is neighbour minus centre, wrapped to within half a period. If either
    collection is float64 or integer, the values are computed in float64 and rounded last.
    """
    if not attr or not set(attr) <= {"distance", "delta"}:
        raise ValueError(f'attr is a list of "distance" and "delta", got {attr!r}')
    if source_pos is None:
        source_pos = pos
    pos, source = in_one_precision(pos, source_pos)
    if source.shape[1] != pos.shape[1]:
        raise ValueError(f"the source has {source.shape[1]} coordinates, but the target has {pos.shape[1]}")

    column_periods = periods(period, pos)
    if not pos.is_cpu or pos.requires_grad or source.requires_grad:
        return with_torch(index, pos, source, attr, column_periods)
    return _with_kernel(index, pos, source, attr, column_periods)


def attribute_columns(attr: Sequence[str], width: int) -> list[int]:
    """Which value each output column holds: 0 to `width - 1` are the deltas, and `width` is the distance.

    With two coordinates, `["distance", "delta"]` gives `[2, 0, 1]`.
    """
    columns: list[int] = []
    for name in attr:
        if name == "delta":
            columns.extend(range(width))
        else:
            columns.append(width)
    return columns


def with_torch(index: Tensor, pos: Tensor, source: Tensor, attr: Sequence[str], period: Floats) -> Tensor:
    """The values of `edge_attributes` on any device, and with gradients."""
    neighbors = index[0]
    centres = index[1]
    if period.min() < np.inf:
        device_period = upload(period, pos.device)
        delta = folded(source, device_period)[neighbors] - folded(pos, device_period)[centres]
        delta = wrapped(delta, device_period)
    else:
        delta = source[neighbors] - pos[centres]

    parts = {"delta": delta}
    if "distance" in attr:
        # The squares are added one by one, because `metric` fixes their order and `Tensor.sum` does not.
        first_square, *other_squares = (delta * delta).split(1, dim=1)
        parts["distance"] = sum(other_squares, first_square).sqrt()
    return torch.cat([parts[name] for name in attr], dim=1).float()


def _with_kernel(index: Tensor, pos: Tensor, source: Tensor, attr: Sequence[str], period: Floats) -> Tensor:
    """The values of `edge_attributes` on the CPU."""
    columns = np.array(attribute_columns(attr, pos.shape[1]))
    edges = np.ascontiguousarray(index.numpy(), np.int64)
    out = np.empty((edges.shape[1], len(columns)), np.float32)
    in_range = _fill(edges, folded_array(pos, period), folded_array(source, period), period, columns, out)
    if not in_range:
        raise ValueError(f"an edge lies outside the {len(source)} source and {len(pos)} target nodes")
    return torch.from_numpy(out)


@kernel
def _fill(
    index: Integers, pos: Floats, source: Floats, period: Floats, columns: Integers, out: Floats
) -> bool:
    """Fill `out` `[E, A]` with the `attribute_columns`. Returns false if an edge is out of range."""
    width = len(period)
    # A row for the delta of each coordinate, and a last one for the distance.
    values = np.empty((width + 1, EDGES_AT_A_TIME), pos.dtype)
    for start in range(0, index.shape[1], EDGES_AT_A_TIME):
        neighbors = index[0, start : start + EDGES_AT_A_TIME]
        centres = index[1, start : start + EDGES_AT_A_TIME]
        edge_count = len(centres)
        distances = values[width]

        out_of_range = False
        for edge in range(edge_count):
            # As an unsigned integer, a negative number is too large.
            out_of_range |= bool(np.uint64(neighbors[edge]) >= np.uint64(len(source)))
            out_of_range |= bool(np.uint64(centres[edge]) >= np.uint64(len(pos)))
            distances[edge] = 0
        if out_of_range:
            return False

        for column in range(width):
            deltas = values[column]
            column_period = period[column]
            for edge in range(edge_count):
                neighbor = np.uint64(neighbors[edge])
                centre = np.uint64(centres[edge])
                deltas[edge] = source[neighbor, column] - pos[centre, column]
            for edge in range(edge_count):
                delta = deltas[edge]
                if column_period - abs(delta) < abs(delta):
                    delta = delta - np.copysign(column_period, delta)
                deltas[edge] = delta
                distances[edge] += delta * delta
        for edge in range(edge_count):
            distances[edge] = np.sqrt(distances[edge])

        out_rows = out[start : start + edge_count]
        for column in range(len(columns)):
            column_values = values[columns[column]]
            for edge in range(edge_count):
                out_rows[edge, column] = column_values[edge]
    return True
