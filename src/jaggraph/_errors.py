"""The error for bad data, and the phrases that error messages share."""

import difflib
from collections.abc import Iterable

NO_DATA_SETTINGS = (
    "the checkpoint has no data settings. Lightning saves them only in a process that ran "
    "Trainer.fit(model, datamodule=...). So give it the data module, not loaders; and under ddp_spawn, "
    "ddp_fork or ddp_notebook, save with the ModelCheckpoint callback, not with save_checkpoint after fit."
)


class DataError(ValueError):
    """A file or a value cannot be used. The message says what, where and what to do."""

    __module__ = "jaggraph"


def did_you_mean(name: str, known: Iterable[str]) -> str:
    """A sentence with the names nearest to `name`, or with the first few if none is near."""
    names = list(known)
    lowered = {other.lower(): other for other in names}
    near = [lowered[match] for match in difflib.get_close_matches(name.lower(), lowered, n=3)]
    near = near or [other for other in names if other.endswith(f".{name}")][:3]
    if near:
        return "Did you mean " + " or ".join(f'"{other}"' for other in near) + "?"
    if not names:
        return "There are none."
    return "There are: " + ", ".join(names[:12]) + (", ..." if len(names) > 12 else ".")


def needs_extra(what: str, extra: str) -> str:
    """The message for a feature whose optional dependency is absent."""
    return f'{what} needs the "{extra}" extra. In the jaggraph checkout, run: pip install ".[{extra}]"'
