"""Hashes, and randomness that is a function of position."""

import hashlib
from collections.abc import Iterable
from typing import Any

import numpy as np
from numpy.typing import NDArray

Integers = NDArray[np.int64]
# Each use of the seed has its own number, so that no two draw alike.
LANE = 0  # the order of a lane's row groups
WINDOW = 1  # the shuffle
REMAINDER = 2  # the window that leaves out what does not fill a batch
NODES = 3  # keep="random"
AUGMENT = 4
SAMPLE = 5  # the rows that statistics are fitted on
DRAW = 6  # Reweight.sample
SPREAD = 7  # where a sorted row group is entered


def generator(seed: int, use: int, a: int = 0, b: int = 0, c: int = 0) -> np.random.Generator:
    """A generator that depends on its arguments alone.

    The key always has four numbers, because NumPy gives `(1, 2)` and `(1, 2, 0)` the same stream.
    """
    return np.random.default_rng(np.random.SeedSequence(seed % 2**64, spawn_key=(use, a, b, c)))


def derived(seed: int, use: int, a: int = 0, b: int = 0, c: int = 0) -> int:
    """A 63-bit seed that depends on the arguments alone."""
    return int(generator(seed, use, a, b, c).integers(2**63))


def scrambled(numbers: Integers) -> Integers:
    """Each number's SplitMix64 hash. Stored splits depend on it, so it must never change."""
    mixed = numbers.astype(np.uint64) + np.uint64(0x9E3779B97F4A7C15)
    for shift, factor in ((30, 0xBF58476D1CE4E5B9), (27, 0x94D049BB133111EB)):
        mixed = (mixed ^ (mixed >> np.uint64(shift))) * np.uint64(factor)
    hashes: Integers = (mixed ^ (mixed >> np.uint64(31))).view(np.int64)
    return hashes


def digest(items: Iterable[Any]) -> str:
    """A short name for a list of plain values. Checkpoints store some, so it must never change."""
    return hashlib.blake2b(repr(list(items)).encode(), digest_size=16).hexdigest()
