"""What a loader saves, and what it takes over from a saved state."""

import warnings
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any, NamedTuple

from jaggraph._errors import DataError
from jaggraph._loader.schedule import ORDER_VERSION

STATE_VERSION = 2
_LAYOUT = {"the world size", "batch_size"}  # the terms that can change with no event repeated


class Layout(NamedTuple):
    """Ranks that worked on an epoch, and the number of the batch that they stopped before."""

    world: int
    batch_size: int | None
    stop: int


@dataclass(frozen=True)
class History:
    """What a resumed run inherits.

    Attributes:
        order_version: The rules of the order. A run keeps those that it began with.
        earlier: The layouts that worked on `epoch` before the present one.
    """

    order_version: int = ORDER_VERSION
    epoch: int = 0
    earlier: tuple[Layout, ...] = ()

    def saved(self) -> dict[str, Any]:
        earlier = {"epoch": self.epoch, "layouts": [list(layout) for layout in self.earlier]}
        return {"order_version": self.order_version, "earlier": earlier}

    @classmethod
    def of(cls, state: Mapping[str, Any]) -> "History":
        if state["version"] == 1:
            return cls(order_version=1)
        layouts = tuple(Layout(*layout) for layout in state["earlier"]["layouts"])
        return cls(state["order_version"], state["earlier"]["epoch"], layouts)

    def layouts(self, epoch: int) -> tuple[Layout, ...]:
        return self.earlier if epoch == self.epoch else ()


def check_version(state: Mapping[str, Any]) -> None:
    if state.get("version") not in range(1, STATE_VERSION + 1):
        raise DataError(
            f"the saved state has format version {state.get('version')}, but this jaggraph reads versions up "
            f"to {STATE_VERSION}. Upgrade jaggraph."
        )


def changes(state: Mapping[str, Any], terms: Mapping[str, Any]) -> list[str]:
    """The terms of the order that differ from the saved ones."""
    return [key for key in terms if state["order"].get(key, terms[key]) != terms[key]]


def only_layout(state: Mapping[str, Any], changed: list[str]) -> bool:
    """Whether the interrupted epoch can be finished exactly. Version 1 resumes as it always has."""
    return state["version"] > 1 and _LAYOUT.issuperset(changed)


def warn_of(state: Mapping[str, Any], terms: Mapping[str, Any]) -> None:
    named = "; ".join(f"{key} ({state['order'][key]} -> {terms[key]})" for key in changes(state, terms))
    warnings.warn(
        f"Changed since the checkpoint: {named}. Training carries on from the same batch number in the new "
        "order, so the interrupted epoch may repeat or miss events.",
        stacklevel=1,
    )
