"""The statistics of `standardize` and `reweight`: when they are fitted, and which of a checkpoint's stay.

The scaling belongs to the model, so a checkpoint's always stays. The weights belong to the data, so they are
fitted again if the training data has changed.
"""

import math
import uuid
from collections.abc import Iterable, Set
from contextlib import nullcontext, suppress
from functools import partial
from typing import Any, Protocol

import numpy as np

from jaggraph._errors import DataError
from jaggraph._expressions.terms import Expression
from jaggraph._files import store
from jaggraph._hashing import digest
from jaggraph._offsets import Array
from jaggraph._prepare.program import Fitted, WeightTable
from jaggraph._settings.fingerprint import fingerprint
from jaggraph._settings.options import Options, Sources
from jaggraph._settings.public import Scaling
from jaggraph._settings.recipe import Recipe, TensorKey, Weighting
from jaggraph._splits.counting import total_weights
from jaggraph._splits.fitting import fit_scale, fit_weights, tensor_in
from jaggraph._splits.split import Split
from jaggraph._workers import Team

SavedStatistics = dict[str, dict[str, Any]]  # as plain values, by `REWEIGHT` or by the `key_of` a tensor
REWEIGHT = "reweight"
_OF_NODES = "standardize."
_OF_EVENT = "standardize/"


class TrainingData(Protocol):
    """What the statistics need of the `Catalog` that has them."""

    recipe: Recipe
    options: Options
    sources: Sources
    train_source: Any

    def split(self, name: str) -> Split: ...

    def open_splits(self) -> list[Split]: ...

    def has_opened(self, name: str) -> bool: ...


class Statistics:
    """Those of one data module. Each is fitted when it is first needed.

    Attributes:
        saved: What has been given, fitted or restored so far.
    """

    def __init__(self, data: TrainingData) -> None:
        self._data = data
        self.saved = given(data.recipe)
        self.are_restored = False
        self._fitted: Fitted | None = None
        self._weights_may_be_stale = False
        self._total_weights: dict[str, Array] = {}

    def forget_splits(self) -> None:
        self._total_weights = {}

    def fitted(self, workers: int | None = None, predicting: bool = False) -> Fitted:
        """All of them. Every rank fits the same sample in the same order, so they agree.

        For `predicting`, a checkpoint's weights serve as they are, so that the training files are not read.
        """
        if workers is None:
            workers = self._data.options.num_workers or 0
        if self._weights_may_be_stale and not predicting:
            self._drop_stale_weights()
        if self.are_restored:
            for split in self._data.open_splits():
                check_width(self.saved, split)
        if self._fitted is None:
            # "reweight" comes first, since the scaling may depend on it.
            for key in sorted(wanted(self._data.recipe).keys() - self.saved.keys()):
                self.saved[key] = self._fit(key, workers)
            scales = {
                _tensor_of(key): (np.array(scale["mean"]), np.array(scale["std"]))
                for key, scale in self.saved.items()
                if key != REWEIGHT
            }
            self._fitted = Fitted(scales, self._weight_table())
        return self._fitted

    def _weight_table(self) -> WeightTable | None:
        table = self.saved.get(REWEIGHT)
        if not table:
            return None
        return WeightTable(np.array(table["classes"]), np.array(table["weights"]), table.get("other", 1.0))

    def _fit(self, key: str, workers: int) -> dict[str, Any]:
        if "train" not in self._data.sources:
            raise ValueError(
                f"{key if key == REWEIGHT else 'standardize'} is fitted on train, which is not "
                "set. Pass train, or use EventDataModule.load_from_checkpoint."
            )
        train = self._data.split("train")
        options = self._data.options
        seed = options.seed or 0
        drawn_by = None
        if key == REWEIGHT:
            fit = partial(fit_weights, train, options.mix, seed, workers)
        else:
            drawn_by = self._weight_table() if train.recipe.draws_by_weight else None
            fit = partial(fit_scale, train, _tensor_of(key), options.mix, drawn_by, seed, workers)

        # With `cache`, later runs are to read no source, so the result is kept in the index.
        index_key = train.scan_key(key, train.program) if options.cache else None
        if index_key is not None:
            index_key = fingerprint([index_key, train.recipe, options.mix, drawn_by, seed])
        values = {"of": wanted(train.recipe)[key], **store.remembered(index_key, fit)}

        if key == REWEIGHT:
            assert train.recipe.weighting is not None
            values["settings"] = _weight_settings(train.recipe.weighting)
            if train.program.weighted_collection:
                values["collection"] = train.program.weighted_collection
            values["on"] = self._weighted_data()
            values["train"] = self._data.train_source
        return values

    # Drawing by weight

    def drawn_by(self, split: str, workers: int) -> str | None:
        """If the split's events are drawn by weight, a digest of the fitted weights."""
        if split != "train" or not self._data.recipe.draws_by_weight:
            return None
        self.fitted(workers)
        return digest(self.saved[REWEIGHT].get(key) for key in ("of", "classes", "weights", "other"))

    def total_weights(self, split: str, team: Team) -> Array | None:
        """If the split's events are drawn by weight, each row group's total. A `team` must call together."""
        table_id = self.drawn_by(split, team.workers)
        if table_id is None:
            return None
        table = self.fitted(team.workers).weights
        assert isinstance(table, WeightTable)
        if not all(team.gather(table_id in self._total_weights)):
            self._total_weights[table_id] = total_weights(self._data.split(split), table, table_id, team)
        return self._total_weights[table_id]

    # A checkpoint's

    def restore(self, saved: SavedStatistics) -> None:
        """Takes over those of a checkpoint's statistics that the recipe needs.

        The scaling stays whatever the expressions of `x` have become. The weights stay if `reweight` is
        written as it was, even if `define` gives its names other meanings. Statistics that are given count
        before all.
        """
        recipe = self._data.recipe
        needed = wanted(recipe)
        _refuse_unscaled_inputs(saved.keys() - needed.keys(), recipe)
        usable = {key: values for key, values in saved.items() if key in needed}
        weights = usable.get(REWEIGHT)
        if weights and recipe.weighting:
            is_written_alike = weights.get("settings") == _weight_settings(recipe.weighting)
            if weights["of"] != needed[REWEIGHT] and not is_written_alike:
                del usable[REWEIGHT]
        self.saved = usable | given(recipe)
        self.are_restored = True
        self._fitted = None
        self._weights_may_be_stale = REWEIGHT in self.saved

    def _weighted_data(self) -> dict[str, Any]:
        """What the weights depend on, besides their own settings."""
        train = self._data.split("train")
        cut = train.recipe.cut
        # Nothing shows whether an array, or what `transform` gives, is as it was.
        is_comparable = train.version_ids(train.program.paths) is not None
        return {
            "files": train.description,
            "source": self._data.train_source if is_comparable else uuid.uuid4().hex,
            "groups": train.group_numbers,
            "mix": self._data.options.mix,
            "cut": cut.text if cut else None,
            "events": [cut.term.digest if cut else None, *train.recipe.explode],
            "fractions": train.fractions,
        }

    def _drop_stale_weights(self) -> None:
        """Has a checkpoint's weights fitted again if they are of other data. Without `train`, they stay."""
        data = self._data
        if "train" not in data.sources:
            return
        weights = self.saved[REWEIGHT]
        names_same_files = weights["train"] in (data.train_source, None)

        def were_fitted_on(now: dict[str, Any]) -> bool:
            """What an old checkpoint does not tell is taken to be as it is now."""
            same_data = all(weights["on"].get(key, value) == value for key, value in now.items())
            return same_data and weights["of"] == wanted(data.recipe)[REWEIGHT]

        # Evaluating on other files need not open those of train, if no setting shows a change.
        cut = data.recipe.for_split("train").cut
        settings = {"source": data.train_source, "mix": data.options.mix, "cut": cut.text if cut else None}
        if not data.has_opened("train") and names_same_files and were_fitted_on(settings):
            return

        self._weights_may_be_stale = False
        # The files that the checkpoint names may be on another machine. Others must be there.
        with suppress(DataError) if names_same_files else nullcontext():
            if not were_fitted_on(self._weighted_data()):
                del self.saved[REWEIGHT]
                self._fitted = None


def _refuse_unscaled_inputs(unused: Set[str], recipe: Recipe) -> None:
    """Raises if one of a checkpoint's `unused` statistics is of an input that the recipe still has."""
    for key in sorted(unused - {REWEIGHT, key_of((None, "y"))}):
        collection, tensor = _tensor_of(key)
        if collection is None:
            is_there = tensor in recipe.event
            remedy = f'Set standardize=["{tensor}"]'
        else:
            is_there = collection in recipe.nodes and tensor in recipe.nodes[collection].outputs
            setting = f"nodes.{collection}" if recipe.named else "nodes"
            remedy = f'Put "standardize": True in {setting}'
        if is_there:
            raise ValueError(
                f"the checkpoint's model was trained on a standardized {tensor}, but this data module would "
                f"give it unscaled values. {remedy}, and the checkpoint's statistics are used."
            )


def key_of(tensor: TensorKey) -> str:
    """Of the nodes' tensors, only `x` can be standardised."""
    collection, name = tensor
    return _OF_EVENT + name if collection is None else _OF_NODES + collection


def _tensor_of(key: str) -> TensorKey:
    if key.startswith(_OF_EVENT):
        return None, key.removeprefix(_OF_EVENT)
    return key.removeprefix(_OF_NODES), "x"


def wanted(recipe: Recipe) -> dict[str, str]:
    """The statistics that a recipe needs, each with a digest of the expressions that it is of."""

    def of(expressions: Iterable[Expression], *more: Any) -> str:
        return digest([*(expression.term.digest for expression in expressions), *more])

    keys = {
        key_of(tensor): of(output.expressions, output.matrix)
        for tensor, output in recipe.standardized.items()
    }
    if recipe.weighting:
        settings = recipe.weighting.settings
        shares = [settings.shares] if settings.shares else []
        keys[REWEIGHT] = of(
            recipe.weighting.expressions(), [*settings.flatten.values()], settings.cap, *shares
        )
    return keys


def given(recipe: Recipe) -> SavedStatistics:
    """The statistics that need no fit."""
    return {
        key_of(tensor): {
            "of": wanted(recipe)[key_of(tensor)],
            "given": True,
            **output.standardize.model_dump(),
        }
        for tensor, output in recipe.standardized.items()
        if isinstance(output.standardize, Scaling)
    }


def inherited_scales(saved: SavedStatistics, recipe: Recipe) -> SavedStatistics:
    """Those of a checkpoint's statistics that a run keeps which fine-tunes its model.

    It is an error if an input is standardised in just one of the two runs.
    """
    scales = {key: scale for key, scale in saved.items() if key != REWEIGHT}
    needed = wanted(recipe)
    target_key = key_of((None, "y"))

    only_in_new_run = needed.keys() - given(recipe).keys() - scales.keys()
    only_in_checkpoint = scales.keys() - needed.keys()
    mismatched_inputs = (only_in_new_run | only_in_checkpoint) - {target_key, REWEIGHT}
    if mismatched_inputs:
        key = min(mismatched_inputs)
        how = "with" if key in only_in_checkpoint else "without"
        collection, tensor = _tensor_of(key)
        raise ValueError(
            f'init_from: the model was trained {how} standardize for "{collection or tensor}", so its '
            "weights would get other inputs. Set it as it was."
        )

    # Another target has other statistics.
    if target_key in scales and scales[target_key]["of"] != needed.get(target_key):
        del scales[target_key]
    return scales


def _weight_settings(weighting: Weighting) -> dict[str, Any]:
    """What the weights were fitted by. Checkpoints store it, and earlier ones have no `shares`."""
    left_out = {"sample"} if weighting.settings.shares else {"sample", "shares"}
    return weighting.settings.model_dump(exclude=left_out)


def check_width(statistics: SavedStatistics, split: Split) -> None:
    """Raises if a scaling that was given, or is a checkpoint's, is for another number of values."""
    for tensor, output in split.recipe.standardized.items():
        collection, name = tensor
        scale = statistics.get(key_of(tensor))
        shape = tensor_in(split.empty, tensor).shape[1:]
        if scale is None or 0 in shape:
            continue
        saved_shape = np.shape(scale["mean"])
        flat_shape = (math.prod(shape),)  # in which statistics are given

        if isinstance(output.standardize, Scaling) and saved_shape != flat_shape:
            item = "node" if collection else "event"
            shown = f"{collection}.{name}" if collection and split.recipe.named else name
            raise DataError(
                f"standardize: mean and std have {saved_shape[0]} values, but {shown} has {flat_shape[0]} "
                f"for each {item} in {split.name}. Give both a list of {flat_shape[0]} numbers."
            )
        if saved_shape != shape and not (scale.get("given") and saved_shape == flat_shape):
            raise DataError(
                f"standardize: the checkpoint's model was trained on {name} of shape {list(saved_shape)} for "
                f"each {'node' if collection else 'event'}, but {split.name} now gives {list(shape)}. For a "
                "model with other inputs, make a new EventDataModule, with no checkpoint."
            )
