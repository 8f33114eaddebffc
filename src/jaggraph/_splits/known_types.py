"""The types and sizes that only the files can tell, as plain values that a checkpoint can hold."""

from collections.abc import Sequence
from dataclasses import replace
from typing import Any, TypedDict

from jaggraph._dataset.schema import Leaf, saved_leaf
from jaggraph._errors import DataError
from jaggraph._expressions.terms import Expression, columns_of
from jaggraph._prepare.program import Program
from jaggraph._settings.recipe import Recipe
from jaggraph._splits.split import Split


class KnownTypes(TypedDict):
    """Expressions go by their digests, so what is known of one that has since changed is never used.

    Attributes:
        explode: The patterns under which the rest holds.
        inputs: Each column that is read, by name, as `describe` shows it.
        formulas: The `dtype` of each expression of a tensor, and its `shape` for one node, edge or event.
        sizes: The program's `sizes`, with `None` where the files had only empty lists.
    """

    explode: list[str]
    inputs: dict[str, dict[str, Any]]
    formulas: dict[str, dict[str, Any]]
    sizes: dict[str, list[int | None]]


def nothing_known() -> KnownTypes:
    return {"explode": [], "inputs": {}, "formulas": {}, "sizes": {}}


def expression_key(expression: Expression) -> str:
    return f"{expression.argument} {expression.term.digest}"


def types_of(split: Split, recipe: Recipe) -> KnownTypes:
    """What an open split tells about `recipe`, which has the cuts of all splits. This reads no file."""
    program = split.program
    reader = split.reader
    leaves = {leaf.name: leaf for leaf in reversed(reader.leaves())}
    inputs = {}
    for path in dict.fromkeys([*program.paths, *columns_of(recipe.expressions())]):
        if leaf := reader.types.get(path) or leaves.get(".".join(path)):
            inputs[".".join(path)] = {
                "dtype": "time" if leaf.kind == "time" else leaf.dtype,
                "shape": list(leaf.shape),
                "exploded": program.is_exploded(leaf),
                "from_transform": reader.is_made(path),
            }
    results = {
        expression_key(expression): {"dtype": result.dtype, "shape": list(result.sizes)}
        for expression, result in program.results.items()
    }
    sizes = {key: [size or None for size in of_term] for key, of_term in program.sizes.items()}
    return {"explode": list(recipe.explode), "inputs": inputs, "formulas": results, "sizes": sizes}


def merged(weaker: KnownTypes, stronger: KnownTypes) -> KnownTypes:
    """What either knows. Where both do, `stronger` counts."""
    return {
        "explode": weaker["explode"] or stronger["explode"],
        "inputs": weaker["inputs"] | stronger["inputs"],
        "formulas": weaker["formulas"] | stronger["formulas"],
        "sizes": weaker["sizes"] | stronger["sizes"],
    }


def typed(leaf: Leaf, name: str, known: KnownTypes) -> Leaf:
    """A column of only empty lists and nulls has no type of its own. It gets the one it had in the files."""
    before = known["inputs"].get(name)
    if leaf.kind != "null" or before is None or len(before["shape"]) < len(leaf.shape):
        return leaf
    saved = saved_leaf(name, before)
    return replace(
        leaf, kind=saved.kind, type=saved.type, shape=(*leaf.shape, *saved.shape[len(leaf.shape) :])
    )


def fixed_lengths(known: KnownTypes) -> dict[str, int | None]:
    """For each column of lists, the size that its type fixed in the files, or `None`.

    It decides which axes meet in `pos - origin`, and a Python list has no such type.
    """
    lengths = {}
    for name, column in known["inputs"].items():
        shape = column["shape"][1:] if column["exploded"] else column["shape"]
        if shape:
            lengths[name] = shape[0]
    return lengths


def take_sizes(program: Program, known: KnownTypes) -> None:
    """Gives a program the inner sizes of the files, so that an event with no nodes is as wide as any."""
    for expression, result in program.results.items():
        in_files = known["formulas"].get(expression_key(expression), {}).get("shape")
        if in_files and all(in_files) and not _fits(result.sizes, in_files):
            raise DataError(
                f"{expression} in events: its shape is {list(result.sizes)}, but it was {in_files} in the "
                f"files."
            )
    for key, sizes in program.sizes.items():
        sizes[:] = [new or old for new, old in zip(sizes, known["sizes"].get(key, sizes), strict=True)]


def _fits(shape: Sequence[int | None], in_files: Sequence[int]) -> bool:
    """A size of 0 is one that no event has shown yet."""
    return len(shape) == len(in_files) and all(
        size in (0, known) for size, known in zip(shape, in_files, strict=True)
    )
