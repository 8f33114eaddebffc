"""The arguments that say which events are read, and in what batches."""

import os
import re
import warnings
from collections.abc import Mapping
from numbers import Real
from typing import Annotated, Any, Literal, Self

from pydantic import Field, NonNegativeInt, PositiveInt, model_validator

from jaggraph._errors import did_you_mean
from jaggraph._settings.public import Settings
from jaggraph._settings.source import is_source, items_of, saved_items
from jaggraph._settings.tables import hint_for, is_table

SPLITS = ("train", "val", "test", "predict")
DEFAULT_BATCH = 128
SMALLEST_FRACTION = 1e-6

Groups = dict[str | None, list[Any]]  # paths, `Source`s or arrays by group name, which is None for no groups
Sources = dict[str, Groups | float]
# What other libraries call the splits that are not for training, with our names
_EVALUATION_NAMES = {"val": "val", "valid": "val", "validation": "val", "test": "test"}


class NoSource(ValueError):
    """No split is set."""


class Options(Settings):
    """The data module's arguments of the same names."""

    separate_groups: bool = False
    batch_size: PositiveInt | dict[str, PositiveInt | None] | None = None
    drop_last: bool = False
    node_budget: Annotated[int, Field(gt=0, lt=2**60)] | None = None
    fixed_shapes: bool = False
    shuffle_buffer: NonNegativeInt | None = None
    mix: dict[str, Annotated[float, Field(ge=0, allow_inf_nan=False)]] | None = None
    epoch_size: PositiveInt | None = None
    seed: int | None = None
    if_changed: Literal["raise", "new_epoch"] = "raise"
    num_workers: NonNegativeInt | None = None
    cache: str | None = None

    @model_validator(mode="after")
    def _check(self) -> Self:
        if self.batch_size and self.node_budget:
            raise ValueError("give batch_size or node_budget, not both. Set the other to None")
        if isinstance(self.batch_size, dict):
            check_splits("batch_size", self.batch_size)
        if self.drop_last and self.node_budget:
            raise ValueError("drop_last needs batch_size. Under node_budget, no batch is full or short")
        if self.fixed_shapes and not self.node_budget:
            raise ValueError("fixed_shapes needs node_budget, which sets the number of nodes")
        if self.cache and "://" in self.cache:
            raise ValueError("cache must be a local folder, because its files are mapped into memory")
        if self.mix and not any(self.mix.values()):
            raise ValueError("mix needs a share above zero")
        return self

    def batch_size_of(self, split: str) -> int | None:
        """A split's events per batch, or `None` under a node budget."""
        if self.node_budget:
            return None
        if isinstance(self.batch_size, dict):
            return self.batch_size.get(split) or self.batch_size.get("all") or DEFAULT_BATCH
        return self.batch_size or DEFAULT_BATCH


def check_splits(argument: str, by_split: Mapping[Any, Any]) -> None:
    """Raises unless each key of an argument that is given as `{split: value}` is a split or "all"."""
    known = ["all", *SPLITS]
    for key in by_split:
        if key not in known:
            raise ValueError(f'{argument}: there is no split "{key}". {did_you_mean(str(key), known)}')


def make_sources(given: Mapping[str, Any], mix: Mapping[str, float] | None) -> Sources:
    """Each split that is set, as its groups or its fraction of `train`."""
    sources = {split: _source(split, value) for split, value in given.items() if _is_set(split, value)}
    if not sources:
        raise NoSource("give at least one of train, val, test and predict")
    fractions = [value for value in sources.values() if isinstance(value, float)]
    if fractions and "train" not in sources:
        raise ValueError("a fraction for val or test is taken out of train, which is not set")
    if sum(fractions) >= 1:
        raise ValueError("the fractions for val and test leave nothing of train")
    train = sources.get("train")
    if mix and isinstance(train, dict):
        names = list(filter(None, train))
        if unknown := mix.keys() - names:
            name = min(unknown)
            example = ", ".join(f'"{group}": ...' for group in mix)
            remedy = did_you_mean(name, names) if names else f"Name its files, as in train={{{example}}}."
            raise ValueError(f'mix: train has no named group "{name}". {remedy}')
        if without_share := train.keys() - mix.keys():
            raise ValueError(
                f'mix: give the group "{min(without_share, key=str)}" a share too; 0 leaves it out'
            )
    return sources


def _is_set(split: str, source: Any) -> bool:
    holds_out_nothing = split in ("val", "test") and is_fraction(source) and float(source) == 0
    return source is not None and not holds_out_nothing


def is_fraction(source: Any) -> bool:
    """Whether a source is a number. Configs and command lines may give one as text."""
    if isinstance(source, str):
        is_number = re.fullmatch(r"\s*(0|0?\.\d+|\d(\.\d*)?[eE]-\d+)\s*", source)
        return bool(is_number) and not os.path.exists(source)
    return isinstance(source, Real)


def _source(split: str, value: Any) -> Groups | float:
    if is_fraction(value):
        if split not in ("val", "test"):
            raise ValueError(f"{split}={value}: only val and test can be a fraction. Give {split} its files.")
        if not SMALLEST_FRACTION <= float(value) < 1:
            hint = " For a number of events, divide it by the number in train." if float(value) > 1 else ""
            raise ValueError(
                f"{split}={value}: a fraction must be from 0.000001 to below 1, as in {split}=0.1.{hint}"
            )
        return float(value)
    has_groups = isinstance(value, Mapping) and not (is_source(value) or is_table(value) or hint_for(value))
    if not has_groups:
        return {None: items_of(split, value)}
    groups: Groups = {
        str(name): items_of(f"{split}.{name}", files) for name, files in value.items() if files is not None
    }
    if not groups:
        raise ValueError(f"{split} has no groups. Leave it out, or name one")
    if split == "train" and "train" in groups and (held_out := groups.keys() & _EVALUATION_NAMES):
        name = min(map(str, held_out))
        warnings.warn(
            f'train has the named groups "train" and "{name}", and the model is trained on both. If they '
            f"are meant as splits, pass them as the arguments train and {_EVALUATION_NAMES[name]}.",
            stacklevel=1,
        )
    return groups


def saved(source: Groups | float) -> Any:
    """A source as it may be shown or saved: without credentials, and with no paths for an array."""
    if not isinstance(source, dict):
        return source
    groups = {name: saved_items(items) for name, items in source.items()}
    return groups.get(None, groups)
