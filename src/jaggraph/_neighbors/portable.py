"""The search in plain torch operations, for any device, with bounded memory."""

from collections.abc import Iterator
from typing import Any, NamedTuple

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from jaggraph._hashing import Integers
from jaggraph._neighbors.metric import folded
from jaggraph._neighbors.problems import SearchProblem, check_edge_count
from jaggraph._offsets import offsets_of

# Distances held at a time. With the sort's buffers each takes some 50 bytes.
PAIRS = 1 << 22


def upload(values: NDArray[Any], device: torch.device) -> Tensor:
    """A small host array on `device`. On CUDA the copy is queued: the host does not wait for the GPU."""
    tensor = torch.from_numpy(values)
    if device.type == "cuda":
        return tensor.pin_memory().to(device, non_blocking=True)
    return tensor.to(device)


def takes(problem: SearchProblem) -> bool:
    """This search solves any problem."""
    return True


def find(problem: SearchProblem) -> tuple[Tensor, Integers]:
    """The edges `[2, E]` and their offsets per event, `[B + 1]`. Only a radius makes the host wait."""
    device = problem.pos.device
    event_sizes = np.diff(problem.ptr)
    degree = upload(problem.degree.repeat(event_sizes), device)  # [N]
    if problem.squared_radius is not None:
        for block in _distance_blocks(problem):
            within_radius = (block.squares <= problem.squared_radius).sum(1)
            degree[block.centres] = degree[block.centres].minimum(within_radius)

    edge_counts = degree + problem.loop
    starts = torch.nn.functional.pad(edge_counts.cumsum(0), (1, 0))  # [N + 1] each centre's first edge
    if problem.squared_radius is None:
        edge_ptr = offsets_of(event_sizes * (problem.degree + problem.loop))
    else:
        edge_ptr = starts[upload(problem.ptr, device)].cpu().numpy()
    edge_count = int(edge_ptr[-1])
    check_edge_count(edge_count)

    centres = torch.repeat_interleave(edge_counts, output_size=edge_count)
    # Every edge starts as a loop, so the real loops need no writing. Candidates beyond a centre's degree go
    # to a spare slot at the end, because masking them out would synchronise.
    neighbors = torch.nn.functional.pad(centres, (0, 1))
    spare_slot = edge_count
    for block in _distance_blocks(problem):
        nearest = block.squares.argsort(dim=1, stable=True)[:, : block.max_degree]
        rank = torch.arange(block.max_degree, device=device)
        slots = starts[block.centres, None] + problem.loop + rank
        slots = slots.where(rank < degree[block.centres, None], spare_slot)
        neighbors[slots] = block.candidates.gather(1, nearest)
    return torch.stack([neighbors[:edge_count], centres]), edge_ptr


class _DistanceBlock(NamedTuple):
    """Some centres, each with all its candidates.

    Rows end in padding whose distance is NaN, which sorts after infinity and is within no radius.
    """

    centres: Tensor  # [n]
    candidates: Tensor  # [n, m]
    squares: Tensor  # [n, m] squared distances
    max_degree: int


def _distance_blocks(problem: SearchProblem) -> Iterator[_DistanceBlock]:
    """The distances of every centre that wants neighbours, about `PAIRS` of them at a time."""
    pos = problem.pos
    source = problem.source
    device = pos.device
    if problem.periodic:
        period = upload(problem.period, device)
        pos = folded(pos, period)
        source = folded(source, period)

    event_of_centre = np.arange(len(problem.degree)).repeat(np.diff(problem.ptr))
    candidate_counts = np.diff(problem.source_ptr) - problem.same_nodes
    for host_centres in _similar_centres(problem, event_of_centre, candidate_counts):
        events = event_of_centre[host_centres]
        table = np.stack([host_centres, problem.source_ptr[events], candidate_counts[events]])
        centres, first_candidates, counts = upload(table, device)

        slots = torch.arange(int(candidate_counts[events].max()), device=device)
        candidates = first_candidates[:, None] + slots
        if problem.same_nodes:
            # Each row steps over its own centre.
            candidates += candidates >= centres[:, None]
        candidates.clamp_(max=len(source) - 1)

        squares = pos.new_zeros(candidates.shape)
        for column, column_period in enumerate(problem.period.tolist()):
            gap = source[:, column][candidates] - pos[:, column][centres, None]
            if column_period < np.inf:
                gap = torch.minimum(gap.abs(), column_period - gap.abs())
            squares += gap * gap
        squares = squares.nan_to_num(nan=np.inf, posinf=np.inf)
        squares = squares.masked_fill(slots >= counts[:, None], np.nan)
        yield _DistanceBlock(centres, candidates, squares, int(problem.degree[events].max()))


def _similar_centres(
    problem: SearchProblem, event_of_centre: Integers, candidate_counts: Integers
) -> Iterator[Integers]:
    """Groups of centres whose events are within a factor of two in size: padding at most doubles the work."""
    # An event of class `c` has fewer than `2**c` candidates. Those that want no neighbours are in class 0.
    _, exponents = np.frexp(candidate_counts)
    size_classes = np.where(problem.degree > 0, exponents, 0)[event_of_centre]
    for size_class in np.unique(size_classes[size_classes > 0]):
        centres = np.flatnonzero(size_classes == size_class)
        group_size = max(PAIRS >> int(size_class), 1)
        for start in range(0, len(centres), group_size):
            yield centres[start : start + group_size]
