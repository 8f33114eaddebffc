"""What the commands' arguments and messages have in common."""

from collections.abc import Container, Iterable


def separated(texts: Iterable[str], columns: Container[str]) -> list[str]:
    """The names in some arguments, once each. Commas separate them, except in the name of a column."""
    names = (name for text in texts for name in ([text] if text in columns else text.split(",")))
    return list(dict.fromkeys(filter(None, names)))


def counted(count: int, noun: str) -> str:
    plural = "es" if noun.endswith("s") else "s"
    return f"{count:,} {noun}{'' if count == 1 else plural}"
