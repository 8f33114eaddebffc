"""What the commands' arguments and messages have in common."""

from collections.abc import Container, Iterable


def separated(texts: Iterable[str], columns: Container[str]) -> list[str]:
    """Splits command-line arguments at their commas, and returns each name once, in order.

    An argument that is in `columns` stays whole, because a column's name may have a comma in it.
    For example, `["a,b", "c,d", "a"]` with the column `"c,d"` gives `["a", "b", "c,d"]`.
    """
    names = []
    for text in texts:
        if text in columns:
            names.append(text)
        else:
            names.extend(text.split(","))
    return [name for name in dict.fromkeys(names) if name]


def counted(count: int, noun: str) -> str:
    """Returns a count with its noun, such as `1 file`, `1,200 files` or `3 classes`."""
    if count == 1:
        return f"{count:,} {noun}"
    plural_ending = "es" if noun.endswith("s") else "s"
    return f"{count:,} {noun}{plural_ending}"
