"""What a resumed loader inherits from a saved state."""

from collections.abc import Mapping
from typing import Any, NamedTuple

from jaggraph._errors import DataError

# The terms of the order that can change with no event repeated, by the fields of a `Layout`.
_LAYOUT = {
    "world": "the world size",
    "batch_size": "batch_size",
    "shuffle_buffer": "shuffle_buffer",
    "order_version": "the order version",
    "cut_short": "cut short",
}


class Layout(NamedTuple):
    """How earlier ranks divided the events among them, until they stopped before batch `stop` of `epoch`."""

    world: int
    batch_size: int | None
    shuffle_buffer: int | None
    order_version: int
    cut_short: bool
    epoch: int
    stop: int

    @classmethod
    def of(cls, terms: Mapping[str, Any], epoch: int, stop: int) -> "Layout":
        return cls(**{field: terms[term] for field, term in _LAYOUT.items()}, epoch=epoch, stop=stop)


def breaking_changes(saved: Mapping[str, Any], terms: Mapping[str, Any]) -> list[str]:
    """The terms that have changed so that the events which remain of an epoch cannot be found."""
    changed = [key for key in terms if saved[key] != terms[key] and key not in _LAYOUT.values()]
    return changed + ["shuffle_buffer"] * (bool(saved["shuffle_buffer"]) != bool(terms["shuffle_buffer"]))


def cannot_resume(saved: Mapping[str, Any], terms: Mapping[str, Any]) -> DataError:
    named = "; ".join(f"{key} ({saved[key]} -> {terms[key]})" for key in breaking_changes(saved, terms))
    return DataError(
        f"the checkpoint is from the middle of an epoch, and these have changed since: {named}. The rest of "
        'that epoch would repeat or miss events. Undo the change, or pass if_changed="new_epoch" to '
        "EventDataModule (in jaggraph-train, data.if_changed=new_epoch) to skip to the next epoch."
    )
