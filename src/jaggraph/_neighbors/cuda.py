"""The search on NVIDIA's GPUs. It lays the work out on the host, and launches `triton_kernel`.

If the kernel fails, the portable search takes over. `JAGGRAPH_GPU_SEARCH` insists on one of the two.
"""

import os
import warnings
from functools import cache
from importlib.util import find_spec

import numpy as np
import torch
from torch import Tensor

from jaggraph._hashing import Integers
from jaggraph._jit import kernel
from jaggraph._neighbors import portable
from jaggraph._neighbors.metric import folded, precision
from jaggraph._neighbors.portable import upload
from jaggraph._neighbors.problems import SearchProblem, TooManyEdges, check_edge_count

TILE = 32  # centres per program: one warp
BLOCK = 8  # candidates measured for each load of a centre's coordinate
SLOTS = (8, 16, 32)  # the lengths of neighbour list that are compiled; a higher degree takes several rounds
# A fused multiply-add rounds differently from the CPU's two steps.
OPTIONS = {"num_warps": 1, "num_stages": 1, "enable_fp_fusion": False}

_TURING = (7, 5)  # the oldest compute capability that Triton supports
_MOST_ROW_MAJOR_COLUMNS = 8

_kernel_failed = False


def takes(problem: SearchProblem) -> bool:
    """On CUDA, whether `JAGGRAPH_GPU_SEARCH` names the kernel, or is unset and the kernel may work."""
    if not problem.pos.is_cuda:
        return False
    forced = _forced_search()
    if forced:
        return forced == "triton"
    return not _kernel_failed and _has_triton(problem.pos.device)


def _forced_search() -> str:
    """The search that the environment insists on: "triton", "portable", or "" for neither."""
    choice = os.environ.get("JAGGRAPH_GPU_SEARCH", "")
    if choice not in ("", "triton", "portable"):
        raise ValueError(f'JAGGRAPH_GPU_SEARCH must be "triton", "portable" or unset, not "{choice}"')
    return choice


@cache
def _has_triton(device: torch.device) -> bool:
    """Whether Triton is installed and supports the device: NVIDIA, from Turing on."""
    if find_spec("triton") is None or torch.version.hip:
        return False
    return torch.cuda.get_device_capability(device) >= _TURING


def find(problem: SearchProblem) -> tuple[Tensor, Integers]:
    """The kernel's edges and offsets. If it fails, this warns once and leaves all work to `portable`."""
    global _kernel_failed
    try:
        return find_with_kernel(problem)
    except (TooManyEdges, torch.OutOfMemoryError):
        raise
    # Triton has no one class for its errors. It also needs a C compiler, which slim images lack.
    except Exception as error:
        if _forced_search() == "triton":
            error.add_note("JAGGRAPH_GPU_SEARCH=triton forbids the portable search. Unset it to use that.")
            raise
        _kernel_failed = True
        warnings.warn(
            f"The Triton kernel failed, so the same neighbours are now found more slowly: {error!r}. "
            "Set JAGGRAPH_GPU_SEARCH=portable to skip the kernel.",
            stacklevel=1,
        )
    return portable.find(problem)


def find_with_kernel(problem: SearchProblem) -> tuple[Tensor, Integers]:
    """The edges `[2, E]` and their offsets per event, `[B + 1]`. Only a radius makes the host wait."""
    # Importing the kernel imports Triton, which may be missing, and which the other searches do without.
    from jaggraph._neighbors import triton_kernel

    device = problem.pos.device
    event_count = len(problem.degree)
    host_table, edge_ptr, tile_count, max_degree = _work_table(
        problem.ptr, problem.source_ptr, problem.degree, problem.loop, _radius_bits(problem), TILE
    )
    if edge_ptr[-1] == 0:
        return torch.empty((2, 0), dtype=torch.int64, device=device), edge_ptr
    table = upload(host_table, device)
    period = upload(problem.period, device) if problem.periodic else None
    pos, source = _kernel_positions(problem, period)
    row_stride, column_stride = pos.stride()

    def launch(
        counts: Tensor | None, ends: Tensor | None, index: Tensor | None, edge_count: int, slots: int
    ) -> None:
        # Triton launches on the current device, wherever the tensors are.
        with torch.cuda.device_of(pos):
            triton_kernel.search[(tile_count,)](
                pos,
                source,
                period,
                table,
                counts,
                ends,
                index,
                event_count,
                edge_count,
                pos.shape[1],
                row_stride,
                column_stride,
                int(problem.same_nodes),
                int(problem.loop),
                slots,
                TILE,
                BLOCK,
                **OPTIONS,
            )

    counts = None
    ends = None
    if problem.squared_radius is not None:
        # A radius leaves the number of edges open, so a first launch counts each centre's.
        counts = table.new_empty(len(pos))
        launch(counts, ends=None, index=None, edge_count=int(edge_ptr[-1]), slots=0)
        ends = counts.cumsum(0)
        starts = torch.nn.functional.pad(ends, (1, 0))
        device_ptr = table[: event_count + 1]
        edge_ptr = starts[device_ptr].cpu().numpy()

    edge_count = int(edge_ptr[-1])
    check_edge_count(edge_count)
    index = table.new_empty((2, edge_count))
    if edge_count > 0:
        launch(counts, ends, index, edge_count, _slots_for(max_degree))
    return index, edge_ptr


def _radius_bits(problem: SearchProblem) -> int:
    """The bits of the squared radius as an integer, which is how the kernel compares distances."""
    if problem.squared_radius is None:
        return 0
    squared_radius = precision(problem.pos)(problem.squared_radius)
    return int(squared_radius.view(f"i{problem.pos.element_size()}"))


def _slots_for(degree: int) -> int:
    """The shortest compiled neighbour list that holds `degree` neighbours, or else the longest."""
    for slots in SLOTS:
        if slots >= degree:
            return slots
    return SLOTS[-1]


@kernel
def _work_table(
    ptr: Integers, source_ptr: Integers, degree: Integers, loop: bool, radius_bits: int, tile_size: int
) -> tuple[Integers, Integers, int, int]:
    """The GPU kernel's `table`, its row of edge offsets, the number of tiles and the highest degree.

    The table is flat. It has five rows of `B + 1` entries, and then the event of each tile:

        0  the offsets of the centres
        1  the offsets of the candidates
        2  the offsets of the edges, if every centre gets its full degree
        3  the offsets of the tiles
        4  each event's degree, and in the last entry the bits of the squared radius

    On a batch of small events the host's time rivals the GPU's, hence one compiled pass and one copy.
    """
    row = len(ptr)
    # Each event may end in a tile that is not full, which takes at most a sixth row.
    table = np.empty(6 * row + ptr[-1] // tile_size, np.int64)
    edge_count = 0
    tile_count = 0
    max_degree = 0
    for event in range(row):
        table[event] = ptr[event]
        table[row + event] = source_ptr[event]
        table[2 * row + event] = edge_count
        table[3 * row + event] = tile_count
        if event < len(degree):
            table[4 * row + event] = degree[event]
            edge_count += (ptr[event + 1] - ptr[event]) * (degree[event] + loop)
            max_degree = max(max_degree, degree[event])
            for _ in range(ptr[event], ptr[event + 1], tile_size):
                table[5 * row + tile_count] = event
                tile_count += 1
        else:
            table[4 * row + event] = radius_bits
    return table[: 5 * row + tile_count], table[2 * row : 3 * row], tile_count, max_degree


def _kernel_positions(problem: SearchProblem, period: Tensor | None) -> tuple[Tensor, Tensor]:
    """The centres and the candidates, folded, with the same strides."""
    points = problem.pos if problem.same_nodes else torch.cat([problem.pos, problem.source])
    if period is not None:
        points = folded(points, period)
    if points.shape[1] > _MOST_ROW_MAJOR_COLUMNS:
        # A warp reads one column of 32 centres at a time, which wide rows would scatter over 32 cache lines.
        points = points.T.contiguous().T
    if problem.same_nodes:
        return points, points
    centre_count = len(problem.pos)
    return points[:centre_count], points[centre_count:]
