"""Which backend serves which device."""

import os
import warnings
from functools import cache
from importlib.util import find_spec

import torch
from torch import Tensor

from jaggraph._neighbors import cpu, portable
from jaggraph._neighbors.limit import TooManyEdges
from jaggraph._neighbors.metric import Integers
from jaggraph._neighbors.search import Search

_kernel_failed = False


def find(search: Search) -> tuple[Tensor, Integers]:
    """The edges `[2, E]` on the positions' device, and their offsets per event, `[B + 1]` on the host."""
    if search.pos.is_cpu:
        return cpu.find(search)
    return _on_cuda(search) if search.pos.is_cuda else portable.find(search)


def _on_cuda(search: Search) -> tuple[Tensor, Integers]:
    """The search that `JAGGRAPH_GPU_SEARCH` names, or else the Triton kernel until it fails."""
    global _kernel_failed
    choice = os.environ.get("JAGGRAPH_GPU_SEARCH", "")
    if choice not in ("", "triton", "portable"):
        raise ValueError(f'JAGGRAPH_GPU_SEARCH must be "triton", "portable" or unset, not "{choice}"')
    if choice == "triton" or (not choice and not _kernel_failed and _has_triton(search.pos.device)):
        try:
            from jaggraph._neighbors import cuda

            return cuda.find(search)
        except (TooManyEdges, torch.OutOfMemoryError):
            raise
        # Triton has no one class for its errors. It also needs a C compiler, which slim images lack.
        except Exception as error:
            if choice:
                error.add_note(
                    "JAGGRAPH_GPU_SEARCH=triton forbids the portable search. Unset it to use that."
                )
                raise
            _kernel_failed = True
            warnings.warn(
                f"The Triton kernel failed, so the same neighbours are now found more slowly: {error!r}. "
                "Set JAGGRAPH_GPU_SEARCH=portable to skip the kernel.",
                stacklevel=1,
            )
    return portable.find(search)


@cache
def _has_triton(device: torch.device) -> bool:
    """Whether Triton is installed and supports the device: NVIDIA, from Turing on."""
    if find_spec("triton") is None or torch.version.hip:
        return False
    return torch.cuda.get_device_capability(device) >= (7, 5)
