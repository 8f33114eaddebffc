"""Holds the GPU kernel to the reference on the CPU. Run it as a module with TRITON_INTERPRET=1."""

import numpy as np

from jaggraph._neighbors import cuda
from tests.neighbors.reference import check, random_points, random_problem

if __name__ == "__main__":
    lattice = random_points(np.random.default_rng(0), 41, 2, np.float32, "lattice")
    check(cuda.find_with_kernel, lattice, [0, 0, 1, 6, 41], k=34)
    check(cuda.find_with_kernel, lattice, [0, 41], radius=3.0, k=8, loop=True)
    check(cuda.find_with_kernel, np.ones((20, 3), np.float32), [0, 20], k=5)
    check(cuda.find_with_kernel, np.ones((0, 3), np.float32), [0, 0], k=5)
    # The interpreter is slow, so small events stand in for ones that need several tiles and rounds.
    cuda.TILE, cuda.BLOCK, cuda.SLOTS = 8, 4, (2, 4)
    for seed in range(12):
        check(cuda.find_with_kernel, **random_problem(seed, largest=11, events=3))
