"""The errors for bad data, and the phrases that error messages share."""

import difflib
import json
import re
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager

_MOST_NAMES_SHOWN = 16  # which is enough for all the keys of any setting

NO_DATA_SETTINGS = (
    "the checkpoint has no data settings. Lightning saves them only in a process that ran "
    "Trainer.fit(model, datamodule=...). So give it the data module, not loaders; and under ddp_spawn, "
    "ddp_fork or ddp_notebook, save with the ModelCheckpoint callback, not with save_checkpoint after fit."
)
FUNCTION_AS_EXPRESSION = (
    'An expression is text, such as "log(pt)". Or compute a column with your function, as in '
    'transform=lambda events: {"name": ...}, and give its name here.'
)


class DataError(ValueError):
    """A file, or a value in one, cannot be used. The message says what is wrong, where, and what to do."""

    __module__ = "jaggraph"


# Code that works on values does not know the user's text. It puts these gaps in its message instead.
EXPRESSION = "<the expression>"
OPERAND = "<the operand>"


class Unusable(Exception):
    """Some values cannot be used. `located` turns this into a `DataError` that also says where they are.

    Attributes:
        values: Which of a function's operands is at fault, if that may be another than the first.
        subject: The expression or column, once `blaming` has named it. Its text fills `EXPRESSION`.
        operand: The text of the operand at fault, once the evaluator has named it. It fills `OPERAND`. If no
            function was being called, the whole expression does.
    """

    def __init__(self, message: str, values: object = None) -> None:
        super().__init__(message)
        self.values = values
        self.subject: object = None
        self.operand: str | None = None

    def __str__(self) -> str:
        expression = getattr(self.subject, "text", "...")
        message = super().__str__().replace(OPERAND, self.operand or expression)
        if re.fullmatch(r"[\w.]+", expression):  # A name needs no brackets of its own.
            message = message.replace(f" ({EXPRESSION})", f" {EXPRESSION}")
        return message.replace(EXPRESSION, expression)


@contextmanager
def blaming(subject: object) -> Iterator[None]:
    """Names the expression or column that is being worked on, in case its values are `Unusable`."""
    try:
        yield
    except Unusable as error:
        error.subject = error.subject or subject
        raise


def located(
    error: Unusable, retry: Callable[[slice], object], count: int, place: Callable[[int | None], str]
) -> DataError:
    """The error to show for one that came from work on `count` rows, which `retry` repeats on some of them.

    Halving the rows finds the first one at fault, so no other code has to keep track of rows. `place` words
    where that row is. It gets `None` if only many rows together are at fault.
    """
    rows = range(count)
    while len(rows) > 1:
        middle = len(rows) // 2
        for half in (rows[:middle], rows[middle:]):
            try:
                retry(slice(half.start, half.stop))
            except Unusable as again:
                if type(again) is type(error):
                    error = again
                    rows = half
                    break
        else:
            break  # Neither half fails by itself.
    row = rows[0] if len(rows) == 1 else None
    return DataError(f"{error.subject} in {place(row)}: {error}.")


def did_you_mean(name: str, known: Iterable[str]) -> str:
    """A sentence with the names nearest to `name`, or with the first few if none is near."""
    names = list(known)
    lowered = {other.lower(): other for other in names}
    near = [lowered[match] for match in difflib.get_close_matches(name.lower(), lowered, n=3)]
    if not near:  # It may be a field of a struct.
        near = [other for other in names if other.endswith(f".{name}")][:3]
    if near:
        return "Did you mean " + " or ".join(f'"{other}"' for other in near) + "?"
    if not names:
        return "There are none."
    ending = ", ..." if len(names) > _MOST_NAMES_SHOWN else "."
    return "There are: " + ", ".join(names[:_MOST_NAMES_SHOWN]) + ending


def as_typed(value: object) -> str:
    """Text, a number, or a list or dict of those, as a message shows it for the user to copy."""
    return json.dumps(value, ensure_ascii=False)


def with_csv_options(**options: object) -> str:
    """How a message shows where options for CSV files go."""
    return f"Source(..., csv={as_typed(options)})"


def needs_extra(what: str, extra: str) -> str:
    """The message for a feature whose optional dependency is absent."""
    return f'{what} needs the "{extra}" extra. In the jaggraph checkout, run: pip install ".[{extra}]"'
