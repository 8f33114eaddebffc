"""The user's functions of a batch: `augment`, `graph_transform` and `batch_transform`, for each split."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, fields
from functools import cached_property
from typing import Any, Literal

from jaggraph._settings.options import SPLITS, check_splits
from jaggraph._settings.recipe import Recipe
from jaggraph._settings.signatures import check_function, is_pyg_transform, pyg_transform_error, wants_two

Function = Callable[..., Any]
_OneOrSeveral = Function | Sequence[Function] | Literal[False] | None
Functions = _OneOrSeveral | Mapping[str, _OneOrSeveral]  # what each of the three arguments may be
SplitsByArgument = dict[str, list[str]]


@dataclass(frozen=True)
class BatchFunctions:
    """What runs on the batches of one split, in this order. Each argument may have several functions."""

    augment: tuple[Function, ...] = ()
    graph_transform: tuple[Function, ...] = ()
    batch_transform: tuple[Function, ...] = ()

    def __bool__(self) -> bool:
        return bool(self.augment or self.graph_transform or self.batch_transform)

    @cached_property
    def takes_generator(self) -> tuple[bool, ...]:
        """For each function of `augment`, whether it gets a generator. Reading a signature is slow."""
        return tuple(map(_takes_generator, self.augment))

    @property
    def run_on_each_graph(self) -> bool:
        return bool(self.graph_transform) or any(map(is_pyg_transform, self.augment))


NO_FUNCTIONS = BatchFunctions()


class UserFunctions:
    """The three arguments of a data module, and those that its checkpoint had but were not given again."""

    def __init__(self, recipe: Recipe, augment: Any, graph_transform: Any, batch_transform: Any) -> None:
        given = {"augment": augment, "graph_transform": graph_transform, "batch_transform": batch_transform}
        by_argument = {argument: _by_split(argument, value) for argument, value in given.items()}
        self._by_split = {
            split: BatchFunctions(**{argument: by_argument[argument][split] for argument in given})
            for split in SPLITS
        }
        for functions in self._by_split.values():
            _check_fit(functions, recipe)
        self._unset = [argument for argument, value in given.items() if value is None]
        self._lost: SplitsByArgument = {}

    def of(self, split: str) -> BatchFunctions:
        return self._by_split[split]

    def saved(self) -> SplitsByArgument:
        """What a checkpoint keeps: the splits that each argument has a function for."""
        splits_by_argument: SplitsByArgument = {}
        for split, functions in self._by_split.items():
            for argument in fields(functions):
                if getattr(functions, argument.name):
                    splits_by_argument.setdefault(argument.name, []).append(split)
        return splits_by_argument | self._lost

    def restore(self, saved: SplitsByArgument) -> None:
        """Notes what must be given again. That is an error at once if no split could do without it."""
        lost = {argument: splits for argument, splits in saved.items() if argument in self._unset}
        if needed_by_all := for_all_splits(lost):
            raise _not_saved(min(needed_by_all), "To use it")
        self._lost = lost

    def require(self, split: str, with_augment: bool = True) -> None:
        """Raises if the split lacks a function that it had in the checkpoint."""
        for argument, splits in self._lost.items():
            if split in splits and (with_augment or argument != "augment"):
                raise _not_saved(argument, "To train on" if split == "train" else f"For {split}")


def for_all_splits(saved: SplitsByArgument) -> SplitsByArgument:
    """The functions that every batch went through, and whose results a model's weights so expect."""
    return {argument: splits for argument, splits in saved.items() if len(splits) == len(SPLITS)}


def _not_saved(argument: str, purpose: str) -> ValueError:
    return ValueError(
        f"this checkpoint was trained with {argument}, which is never saved. {purpose}, pass "
        f"{argument}=... again, or {argument}=False to do without."
    )


def _by_split(argument: str, given: Any) -> dict[str, tuple[Function, ...]]:
    """Each split's functions. If it has its own and those of "all", they run in the order of the dict."""
    if isinstance(given, Mapping):
        if "_target_" in given:
            raise ValueError(f"{argument} is a config. Make the module with hydra.utils.instantiate.")
        check_splits(argument, given)
        by_key = {key: _listed(argument, f"{argument}.{key}", given[key]) for key in given}
    else:
        by_key = {"train" if argument == "augment" else "all": _listed(argument, argument, given)}
    return {
        split: tuple(function for key in by_key if key in ("all", split) for function in by_key[key])
        for split in SPLITS
    }


def _listed(argument: str, name: str, given: Any) -> list[Function]:
    """One function, several or none as a list. `name` is what errors call them."""
    if given is None or given is False:
        return []
    functions = list(given) if isinstance(given, Sequence) and not isinstance(given, str) else [given]
    for function in functions:
        if argument == "augment" and callable(function) and _takes_generator(function):
            continue
        check_function(name, function, "a graph" if argument == "graph_transform" else "a batch")
        if argument == "batch_transform" and is_pyg_transform(function):
            raise pyg_transform_error(name)
    return functions


def check_transform(transform: Any) -> None:
    """Raises unless it may be a function of awkward events."""
    if any(map(is_pyg_transform, transform if isinstance(transform, Sequence) else [transform])):
        raise pyg_transform_error("transform")
    check_function("transform", transform, "awkward events")


def _takes_generator(augment: Function) -> bool:
    """Whether it is called as `augment(batch, generator)`, and not as `augment(batch)`."""
    return not isinstance(augment, type) and not is_pyg_transform(augment) and wants_two(augment)


def _check_fit(functions: BatchFunctions, recipe: Recipe) -> None:
    """Raises if the recipe's batches cannot go through the functions."""
    if functions.run_on_each_graph and not recipe.gives_graphs:
        what = "graph_transform" if functions.graph_transform else "a PyG transform as augment"
        remedy = "Unset pad" if recipe.pads else "Set nodes"
        raise ValueError(
            f"{what} needs graphs, but these batches are dicts of tensors. {remedy}, or change the dict in "
            "batch_transform."
        )
    for relation in recipe.relations:
        for argument in ("graph_transform", "batch_transform"):
            if relation.settings.on_device and getattr(functions, argument):
                raise ValueError(
                    f"{argument} runs on the CPU after the edges are built, so it cannot go with "
                    f"{relation.argument}.on_device. Unset on_device, or change the batch in Lightning's "
                    "on_after_batch_transfer."
                )
