"""Answers a keyword argument that we do not have, but that people bring from other libraries, with ours."""

import inspect
from collections.abc import Callable, Mapping
from functools import wraps
from typing import Any, TypeVar, cast

from jaggraph._errors import did_you_mean

F = TypeVar("F", bound=Callable[..., Any])

# Those of torch's and PyG's `DataLoader` and of PyG's data sets
LOADER_KEYWORDS = {
    "shuffle": "Leave it out: only training is shuffled. For file order there too, set shuffle_buffer=0.",
    "pin_memory": "Leave it out: batches are pinned whenever they go to a GPU.",
    "persistent_workers": "Leave it out: workers start within milliseconds in each epoch.",
    "prefetch_factor": "Leave it out: each worker is always a few batches ahead.",
    "sampler": "Leave it out: ranks get their own events. To draw by weight, see mix and Reweight's sample.",
    "collate_fn": "Use batch_transform, a function of the whole batch.",
    "pre_transform": "Use graph_transform, a function of each graph.",
    "pre_filter": 'Use cut, an expression such as cut="count(pt) > 2".',
}


def with_hints(hints: Mapping[str, str]) -> Callable[[F], F]:
    """Makes the `TypeError` for an unknown keyword say what to do. The signature stays as it is."""

    def decorate(function: F) -> F:
        signature = inspect.signature(function)

        @wraps(function)
        def checking(*args: Any, **kwargs: Any) -> Any:
            for name in kwargs:
                if name not in signature.parameters:
                    hint = hints.get(name) or did_you_mean(
                        name, [each for each in signature.parameters if each != "self"]
                    )
                    owner = function.__qualname__.removesuffix(".__init__")
                    raise TypeError(f'{owner} has no argument "{name}". {hint}')
            return function(*args, **kwargs)

        # Lightning asks `getfullargspec`, which does not look through `wraps`.
        checking.__signature__ = signature  # type: ignore[attr-defined]
        return cast(F, checking)

    return decorate
