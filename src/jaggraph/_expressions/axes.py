"""Where a list of fixed size goes when it meets a value with more axes, as `origin` does in `pos - origin`.

Lists of any length are matched from the outside, as in awkward: `weight * pos` scales each point. But a list
whose type fixes its size cannot have an item for each of a varying number of nodes. So it is matched from the
inside, as in NumPy.
"""

from collections.abc import Sequence

Shape = Sequence[int | None]  # the size of each axis within one event, or `None` where no type fixes it


def fits_outer_axes(short: Shape, deep: Shape) -> bool:
    """Whether the types show that `short` has an item for each item of `deep`."""
    pairs = zip(short[1:], deep[1:], strict=False)
    return short[0] == deep[0] and all(size == 1 or other in (None, size) for size, other in pairs)


def fits_inner_axes(short: Shape, deep: Shape) -> bool:
    """Whether NumPy could match `short`, whose sizes are all fixed, with the last axes of `deep`."""
    if None in short or len(short) > len(deep):
        return False
    pairs = zip(short, deep[len(deep) - len(short) :], strict=True)
    return all(size == 1 or other in (None, 1, size) for size, other in pairs)


def is_ambiguous(short: Shape, deep: Shape) -> bool:
    """Whether the types fix both the first and the last axes of `deep` at the sizes of `short`."""
    same_as_last = list(short) == list(deep[len(deep) - len(short) :])
    return same_as_last and short[0] not in (None, 1) and fits_outer_axes(short, deep) and None not in short


def goes_last(short: Shape, deep: Shape) -> bool:
    """Whether `short` is matched with the last axes of `deep`."""
    return fits_inner_axes(short, deep) and not fits_outer_axes(short, deep)


def both_spellings(short_text: str, short: Shape, deep_text: str, deep: Shape) -> str:
    """The message for operands that are ambiguous."""
    own = ", ".join([":"] * len(short))
    new = ", ".join(["None"] * (len(deep) - len(short)))
    return (
        f"{short_text} has the shape {list(short)}, which fits both the first and the last axes of "
        f"{deep_text}, {list(deep)}. For the last, as in NumPy, write {short_text}[{new}, {own}]. For the "
        f"first, write {short_text}[{own}, {new}]"
    )
