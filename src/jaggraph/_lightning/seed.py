"""The seed of a data module that was given none: rank 0's `seed_everything` value, or else 0."""

import os
from itertools import count

import torch.distributed as distributed

_AGREED = count()  # All ranks make their loaders in the same order, so this numbers them alike.


def own_seed(otherwise: int) -> int:
    """What `seed_everything` was last given in this process."""
    return int(os.environ.get("PL_GLOBAL_SEED", otherwise))


def of_rank_zero(seed: int) -> int:
    """Ranks are often seeded apart, but must agree on the order.

    It goes through the process group's store and not a broadcast, so that rank 0 can use a loader alone.
    """
    if distributed.get_backend() == "fake":  # torch's dry run, which has no other ranks
        return seed
    store, key = distributed.distributed_c10d._get_default_store(), f"jaggraph/seed/{next(_AGREED)}"
    if distributed.get_rank() == 0:
        store.set(key, str(seed))
    return int(store.get(key))
