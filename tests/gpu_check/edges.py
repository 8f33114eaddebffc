"""Neighbour search on the device gives exactly the edges that it gives on the CPU."""

from collections.abc import Iterator
from contextlib import contextmanager

import numpy as np
import torch

from jaggraph import knn_graph, radius_graph
from tests.gpu_check.processes import Result
from tests.neighbors.reference import brute_force, random_points

KINDS = ["normal", "lattice", "duplicates", "last bits", "scales", "not finite"]
# Each line compiles another variant of the Triton kernel, which takes seconds.
SEARCHES = [
    (np.float32, {"k": 5}),
    (np.float32, {"k": 16, "loop": True}),
    (np.float32, {"k": 40}),
    (np.float32, {"k": 8, "period": [None, 3.0]}),
    (np.float32, {"k": 8, "radius": 1.0}),
    (np.float64, {"k": 8}),
]


def run(device: str) -> Result:
    rng, count = np.random.default_rng(0), 0
    ptr = np.cumsum([0, 70, 0, 1, 2, 33, 16])
    for dtype, settings in SEARCHES:
        for kind in KINDS:
            pos = random_points(rng, ptr[-1], 2, dtype, kind)
            expected = torch.tensor(brute_force(pos, ptr, **settings)[0]).reshape(-1, 2).T
            found = _search(torch.from_numpy(pos).to(device), ptr, **settings)
            assert found.device.type == device, f"the edges are on {found.device}"
            assert found.cpu().equal(expected), f"{settings} on {kind} points differs from brute force"
            count += 1

    ptr = np.cumsum([0, 40, 0, 3000, 1, 200])
    for width in (3, 64, 256):
        x = torch.from_numpy(random_points(rng, ptr[-1], width, np.float32, "normal"))
        # The last card is not the current one, if there are several.
        last = f"cuda:{torch.cuda.device_count() - 1}" if device == "cuda" else device
        assert knn_graph(x.to(last), 16, ptr=ptr).cpu().equal(knn_graph(x, 16, ptr=ptr)), f"width {width}"
        rounded = x.bfloat16().to(device)
        with torch.autocast(device, torch.bfloat16), _no_waiting(device):
            found = knn_graph(rounded, 16, ptr=ptr)
        assert found.cpu().equal(knn_graph(rounded.cpu().float(), 16, ptr=ptr)), f"bf16, width {width}"
        count += 2
    return Result("ok", f"{count} searches")


def _search(pos, ptr, k, radius=None, **settings):
    if radius is None:
        return knn_graph(pos, k, ptr=ptr, **settings)
    return radius_graph(pos, radius, max_num_neighbors=k, ptr=ptr, **settings)


@contextmanager
def _no_waiting(device: str) -> Iterator[None]:
    """Makes it an error for the host to wait for the GPU."""
    if device == "cuda":
        torch.cuda.set_sync_debug_mode("error")
    yield
    if device == "cuda":
        torch.cuda.set_sync_debug_mode("default")
