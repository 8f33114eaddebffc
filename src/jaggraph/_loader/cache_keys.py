"""What prepared events depend on. Two runs share entries only if all of it is the same."""

from dataclasses import replace

from jaggraph._prepare.weights import Fitted
from jaggraph._recipe.fingerprint import digest, fingerprint
from jaggraph._scan.split import Split


def settings_key(split: Split, fitted: Fitted, budget: int | None, with_edges: bool, all_nodes: bool) -> str:
    """The part that all row groups of a split share. With `all_nodes`, a random limit is still to come."""
    # Padding comes after the cache, except that its length limits the nodes, which `nodes` has.
    recipe = replace(split.recipe, defined={}, pads={})
    types = [split.reader.types[path].describe() for path in split.program.paths]
    widths = [array.shape for array in split.blank.arrays()]
    packing = budget and (budget, split.name == "train")
    # Other files get a folder of their own, so that the old one can be deleted when the cache is full.
    files = split.identities(split.program.paths)
    return fingerprint([files, recipe, types, widths, split.share, fitted, packing, with_edges, all_nodes])


def row_group_key(split: Split, number: int, carry: int) -> str:
    """The part that is a row group's own. `carry` is its entry in the index."""
    dataset = split.dataset
    place = dataset.first[number], dataset.file_start[dataset.file[number]], dataset.rows[number]
    group = split.numbers[dataset.group[number]]
    return digest([dataset.reader(number).identity or (split.name, number), *map(int, place), group, carry])
