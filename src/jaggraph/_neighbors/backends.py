"""Which backend serves which device."""

import warnings
from functools import cache
from importlib.util import find_spec

import torch
from torch import Tensor

from jaggraph._neighbors import cpu, portable
from jaggraph._neighbors.metric import Integers
from jaggraph._neighbors.search import Search


def find(search: Search) -> tuple[Tensor, Integers]:
    """The edges `[2, E]` on the positions' device, and their offsets per event, `[B + 1]` on the host."""
    if search.pos.is_cpu:
        return cpu.find(search)
    if search.pos.is_cuda and _has_triton(search.pos.device):
        from jaggraph._neighbors import cuda

        return cuda.find(search)
    return portable.find(search)


@cache
def _has_triton(device: torch.device) -> bool:
    """Whether Triton is installed, works, and can compile for the device: NVIDIA, from Turing on."""
    if find_spec("triton") is None or torch.version.hip or torch.cuda.get_device_capability(device) < (7, 5):
        return False
    try:
        import triton

        # Triton builds its driver with a C compiler, which slim container images lack.
        triton.runtime.driver.active.get_current_target()
    except Exception as error:
        warnings.warn(f"Triton cannot start, so neighbours are found more slowly: {error}", stacklevel=1)
        return False
    return True
