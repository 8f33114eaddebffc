"""Answers a keyword argument that we do not have, but that people bring from other libraries, with ours."""

import inspect
from collections.abc import Callable, Collection, Mapping
from functools import wraps
from typing import Any, TypeVar, cast

from jaggraph._errors import as_typed, did_you_mean

F = TypeVar("F", bound=Callable[..., Any])

# Those of torch's and PyG's `DataLoader`, of PyG's data sets and of other data modules, and settings that
# belong one level down. VALUE stands for what the user gave.
LOADER_KEYWORDS = {
    "shuffle": "Leave it out: only training is shuffled. For file order there too, set shuffle_buffer=0.",
    "pin_memory": "Leave it out: batches are pinned whenever they go to a GPU.",
    "persistent_workers": "Leave it out: workers start within milliseconds in each epoch.",
    "prefetch_factor": "Leave it out: each worker is always a few batches ahead.",
    "sampler": "Leave it out: ranks get their own events. To draw by weight, see mix and Reweight's sample.",
    "collate_fn": "Use batch_transform, a function of the whole batch.",
    "pre_transform": "Use graph_transform, a function of each graph.",
    "pre_filter": 'Use cut, an expression such as cut="count(pt) > 2".',
    "filter": "Write cut=VALUE.",
    "val_split": "Write val=VALUE.",
    "k": 'Write edges={"k": VALUE}.',
    "radius": 'Write edges={"radius": VALUE}.',
    **dict.fromkeys(("x", "features"), 'Write nodes={"x": VALUE}.'),
    **dict.fromkeys(("y", "label", "target"), 'Write event={"y": VALUE}.'),
    "group_by": "It belongs to the files: write train=Source(..., group_by=VALUE).",
    # The value is not shown, as that of `join` may be a URL with credentials.
    **{
        name: f"It belongs to the files: write train=Source(..., {name}=...)."
        for name in ("join", "csv", "reader")
    },
}


def refuse_unknown(
    owner: str, kwargs: Mapping[str, Any], known: Collection[str], hints: Mapping[str, str]
) -> None:
    """Raises a `TypeError` that says what to do, if the function `owner` was given an unknown keyword."""
    for name, value in kwargs.items():
        if name not in known:
            hint = hints[name].replace("VALUE", _shown(value)) if name in hints else did_you_mean(name, known)
            raise TypeError(f'{owner} has no argument "{name}". {hint}')


def _shown(value: Any) -> str:
    """Names and numbers as they are written. Anything else may be large."""
    items = value if isinstance(value, list) else [value]
    is_plain = all(type(item) in (str, int, float) for item in items)
    return as_typed(value) if is_plain else "..."


def with_hints(hints: Mapping[str, str]) -> Callable[[F], F]:
    """Makes the `TypeError` for an unknown keyword say what to do. The signature stays as it is."""

    def decorate(function: F) -> F:
        signature = inspect.signature(function)

        @wraps(function)
        def checking(*args: Any, **kwargs: Any) -> Any:
            owner = function.__qualname__.removesuffix(".__init__")
            refuse_unknown(owner, kwargs, [name for name in signature.parameters if name != "self"], hints)
            return function(*args, **kwargs)

        # Lightning asks `getfullargspec`, which does not look through `wraps`.
        checking.__signature__ = signature  # type: ignore[attr-defined]
        return cast(F, checking)

    return decorate
