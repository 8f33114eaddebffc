"""The data module."""

import copy
import math
import sys
import warnings
from collections.abc import Callable, Iterator, Mapping, Sequence
from os import PathLike
from typing import Any, Literal, NamedTuple, NoReturn, Self, cast

import torch
from lightning.pytorch import LightningDataModule, Trainer
from lightning.pytorch.utilities import AttributeDict
from pydantic import PositiveInt

from jaggraph._batch.description import describe
from jaggraph._batch.device import move
from jaggraph._batch.fixed import check_fixed_shapes
from jaggraph._batch.scaling import unscaled
from jaggraph._batch.serving import Server, batch_of_entries, first_entries
from jaggraph._batch.single_events import feature_names, num_features
from jaggraph._dataset.transform import Transform
from jaggraph._errors import NO_DATA_SETTINGS, DataError, did_you_mean
from jaggraph._loader.cache import Cache
from jaggraph._loader.lightning_counters import mend
from jaggraph._loader.lightning_host import TrainerHost, in_precision, team_of
from jaggraph._loader.lightning_internals import (
    NoLoaders,
    ValidationHook,
    call_after_restoring,
    log_hyperparameters,
    read_checkpoint,
    restored_fit_loop,
    restored_hparams,
)
from jaggraph._loader.loader import Loader, workers_of
from jaggraph._loader.predicted import PredictSource, let_callbacks_choose
from jaggraph._respelling import with_meanings
from jaggraph._settings.keywords import LOADER_KEYWORDS, with_hints
from jaggraph._settings.options import SPLITS, NoSource, Options, make_sources, saved
from jaggraph._settings.parsing import Respellings, make_recipe, refuse_triples
from jaggraph._settings.public import Edges, Nodes, Pad, Reweight, checked, plain
from jaggraph._settings.recipe import SOLE, Recipe
from jaggraph._settings.short_forms import long_nodes, long_pad
from jaggraph._settings.summary import summary
from jaggraph._settings.tables import is_instance
from jaggraph._settings.user_functions import Functions, UserFunctions, check_transform, for_all_splits
from jaggraph._splits.catalog import Catalog
from jaggraph._splits.cutflow import Cutflow, count_cutflow
from jaggraph._splits.events import awkward_chunks, what_to_choose
from jaggraph._splits.held_out import without_marks
from jaggraph._splits.split import Split
from jaggraph._splits.statistics import Statistics, inherited_scales
from jaggraph._state import (
    STATE_VERSION,
    ModuleState,
    features_of,
    module_state,
    refuse_moved,
    saved_state,
    stored_state,
)
from jaggraph._workers import Team

_STAGES = {"fit": ("train", "val"), "validate": ("val",), "test": ("test",), "predict": ("predict",)}
_OTHER_LIGHTNING = (
    "pytorch_lightning is a second copy of Lightning, whose Trainer does not know this data module. Write "
    "`import lightning.pytorch as pl` in place of `import pytorch_lightning as pl`, also for the model."
)


class _OwnState(NamedTuple):
    """A data module's state from before a Trainer restored a checkpoint just to evaluate a model."""

    model_id: int
    state: ModuleState


class EventDataModule(LightningDataModule):
    """Streams variable-size events from Parquet and other files as PyG batches or padded tensors.

    `None` leaves an argument unset, and a dict stands for a `Source`, `Nodes`, `Edges`, `Pad` or `Reweight`.

    Args:
        train, val, test, predict: A file, folder, glob or URL, a `Source`, a list of those, or a table in
            memory, such as an `ak.Array` or a data frame; or `{name: source}` for named groups. `val` and
            `test` may be a fraction, taken out of `train`.
        separate_groups: In evaluation, give `{name: loader}` in place of one loader.
        nodes: A `Nodes`, or `{name: Nodes}`, or just the list of `x`. Without it, a batch is a dict of event
            tensors.
        event: `{tensor name: expression or list}`, with one value for each event.
        define: `{name: expression}`: derived columns, for use in any expression.
        explode: Names, structs or glob patterns of list columns, or names from `define`. Each of their items
            becomes an event, in which the row's other columns repeat.
        cut: The events to keep; or `{split: cut}`, where the cut of `"all"` applies to every split too.
        edges: An `Edges`, or `{relation name: Edges}`.
        pad: A `Pad`, or `{collection: Pad}`: dense batches in place of graphs. A number is the `length`, and
            `True` pads to the longest event of each batch.
        missing: What a null, NaN or infinity in a float tensor does: `"raise"`, `"keep"`, or a number. Or
            `{tensor: rule}`, with `"all"` for the rest, and `"jet.x"` for one collection's `x`.
        standardize: The event tensors to give mean 0 and deviation 1 on the training split; or
            `{tensor: {"mean": [...], "std": [...]}}`, with `True` for those to be fitted.
        reweight: A `Reweight`, which adds the tensor `weight`.
        batch_size: Events per batch on each rank; 128 if there is no `node_budget`. Or `{split: events}`,
            with `"all"` for the other splits.
        drop_last: In training, leave out the events that do not fill a batch, as several ranks always do.
            Evaluation never drops an event.
        node_budget: The most nodes per batch on each rank, over all collections. An empty event counts as
            one, and an event over the budget travels alone, with a warning.
        fixed_shapes: Pad every graph batch of a split to the same numbers of nodes, edges and graphs, for
            `torch.compile` and CUDA graphs. It needs `node_budget`, and `k` if there are edges.
        shuffle_buffer: Training events mixed at a time, which bounds memory. `0` keeps file order.
            By default 100,000, or as many as make 256 MiB; down to half of that while many files are open.
        mix: `{group: share}` of the training events. A share of 0 leaves a group out.
        epoch_size: Training events per epoch over all ranks, rounded down to whole steps. The next epoch goes
            on where this one stopped.
        seed: Decides the training order, with the files, the settings, the epoch and the world size.
            By default it is rank 0's `seed_everything` value, or else 0; a resumed run keeps its own.
        if_changed: What a resume in the middle of an epoch does if the files or settings have changed so
            that the rest of it cannot be found: `"raise"`, or start a `"new_epoch"`. It is never saved.
        num_workers: How many workers read the files, and at most how many more build the batches.
            They are processes where forking is safe, and else threads. By default it is this rank's
            share of the cores, up to 8. `0` does everything in the caller.
        cache: A local folder for prepared events. The first epoch fills it, and later ones read no source.
        storage_options: Passed to fsspec, and never saved or shown.
        transform: A deterministic function of a chunk of awkward events. It returns them with more or other
            fields, or a dict of new fields.
        columns: Names or glob patterns of the columns that `transform` reads, besides those that the settings
            name. By default it gets all.
        augment: A function `(batch)` or `(batch, torch.Generator)` that changes a training batch before its
            edges are built. A PyG transform runs on each graph.
        graph_transform: A function of one `Data` or `HeteroData`, such as a PyG transform. It runs on each
            graph once the edges are built.
        batch_transform: A function of the finished batch. It may return anything, such as a tuple.

    Each of the last three may also be a list of functions, or `{split: function}`, where `"all"` applies to
    every split too. `random`, NumPy and torch are seeded for each batch while they run. No function is saved:
    a checkpoint asks for it again, and `False` does without.
    """

    @with_hints(LOADER_KEYWORDS)
    def __init__(
        self,
        train: Any = None,
        *,
        val: Any = None,
        test: Any = None,
        predict: Any = None,
        separate_groups: bool | None = False,
        nodes: Nodes | Mapping[str, Any] | Sequence[str] | None = None,
        event: Mapping[str, str | Sequence[str] | None] | None = None,
        define: Mapping[str, str | float | None] | None = None,
        explode: str | Sequence[str] | None = None,
        cut: str | Mapping[str, str | None] | None = None,
        edges: Edges | Mapping[str, Any] | None = None,
        pad: Pad | Mapping[str, Any] | int | None = None,
        missing: str | float | Mapping[str, str | float | None] | None = "raise",
        standardize: str | Sequence[str] | Mapping[str, Any] | None = None,
        reweight: Reweight | Mapping[str, Any] | None = None,
        batch_size: int | Mapping[str, int | None] | None = None,
        drop_last: bool | None = False,
        node_budget: int | None = None,
        fixed_shapes: bool | None = False,
        shuffle_buffer: int | None = None,
        mix: Mapping[str, float] | None = None,
        epoch_size: int | None = None,
        seed: int | None = None,
        if_changed: Literal["raise", "new_epoch"] | None = "raise",
        num_workers: int | None = None,
        cache: str | PathLike[str] | None = None,
        storage_options: Mapping[str, Any] | None = None,
        transform: Callable[[Any], Any] | None = None,
        columns: str | Sequence[str] | None = None,
        augment: Functions = None,
        graph_transform: Functions = None,
        batch_transform: Functions = None,
    ) -> None:
        super().__init__()
        self.allow_zero_length_dataloader_with_multiple_devices = True  # predict may have few events

        # What a batch holds, and which events it holds. Both are saved as hyperparameters.
        refuse_triples(edges)
        content = plain(
            {
                "nodes": long_nodes(nodes),
                "event": event,
                "define": define,
                "cut": cut,
                "edges": edges,
                "pad": long_pad(pad),
                "explode": explode,
                "missing": missing,
                "standardize": standardize,
                "reweight": reweight,
            }
        )
        order = plain(
            {
                "separate_groups": separate_groups,
                "batch_size": batch_size,
                "drop_last": drop_last,
                "node_budget": node_budget,
                "shuffle_buffer": shuffle_buffer,
                "mix": mix,
                "epoch_size": epoch_size,
                "seed": seed,
                "fixed_shapes": fixed_shapes,
                "num_workers": num_workers,
                "cache": cache,
            }
        )
        recipe = make_recipe(**content)
        options: Options = checked(Options, order | {"if_changed": if_changed}, "EventDataModule")
        sources = make_sources({"train": train, "val": val, "test": test, "predict": predict}, options.mix)
        if options.node_budget:
            _check_node_budget(recipe, options.node_budget, options.fixed_shapes, trains="train" in sources)
        names: list[str] | None = checked(
            list[str] | None, [columns] if isinstance(columns, str) else columns, "columns"
        )
        if transform is not None:
            check_transform(transform)
        self._functions = UserFunctions(recipe, augment, graph_transform, batch_transform)
        chunk_transform = None if transform is None else Transform(transform, names or None)
        self._catalog = Catalog(sources, recipe, options, chunk_transform, plain(storage_options))
        self._server = Server(self._catalog)
        self._host = TrainerHost(self)
        self._cache = Cache(options.cache) if options.cache else None
        self._loaders: dict[tuple[str, str | None], Loader] = {}  # by split and named group
        self._settings = content
        self._features = features_of(recipe)

        # What restoring a checkpoint leaves behind
        self._respellings: list[list[str]] | None = None
        self._loaded_version: int | None = None
        self._failed_setup: tuple[str | None, DataError] | None = None  # its stage, and why
        self._before_evaluating: _OwnState | None = None

        # Not `save_hyperparameters`, which would take in functions and credentials.
        self.hparams.update({name: saved(source) for name, source in sources.items()}, **content, **order)
        self.hparams["columns"] = names
        log_hyperparameters(self)

    @classmethod
    def load_from_checkpoint(cls, checkpoint_path: Any, *args: Any, **kwargs: Any) -> Self:
        """The data module that a checkpoint was trained with. Keyword arguments replace the saved ones.

        What was fitted for the model stays: its scaling, the numbers of `group()` and the held-out rows.
        """
        position = checkpoint_path.tell() if hasattr(checkpoint_path, "seek") else None
        try:
            module: Self = super().load_from_checkpoint(checkpoint_path, *args, **kwargs)
        except NoSource:
            if kwargs.keys() & {*SPLITS}:
                raise
            raise ValueError(NO_DATA_SETTINGS) from None
        if not module.hparams.get("nodes") and not module.hparams.get("event"):
            raise ValueError(f"{NO_DATA_SETTINGS} Or pass nodes or event too.")
        if module._loaded_version != STATE_VERSION:
            # Lightning shows a state without its hyperparameters, and only to the very class that saved it.
            if position is not None:
                checkpoint_path.seek(position)
            if state := saved_state(read_checkpoint(checkpoint_path, kwargs.get("weights_only"))):
                module._restore(with_meanings(state, module._settings, module._catalog))
        return module

    @property
    def trainer(self) -> Trainer | None:
        return self._trainer

    @trainer.setter
    def trainer(self, trainer: Trainer | None) -> None:
        if is_instance(trainer, "pytorch_lightning", "Trainer"):
            raise ValueError(_OTHER_LIGHTNING)
        self._trainer = trainer
        if isinstance(trainer, Trainer):
            call_after_restoring(trainer)

    @property
    def hparams_initial(self) -> AttributeDict:
        """The settings that loggers get. One whose name the model also uses becomes `data/NAME`."""
        model = self.trainer.lightning_module if self.trainer else None
        taken = getattr(model, "hparams_initial", {})
        settings = copy.deepcopy(dict(self.hparams))
        return AttributeDict({f"data/{key}" if key in taken else key: settings[key] for key in settings})

    @property
    def batch_size(self) -> int | None:
        """Events per training batch, or `None` under a node budget. Lightning's Tuner can set it."""
        return self._catalog.options.batch_size_of("train")

    @batch_size.setter
    def batch_size(self, size: int) -> None:
        given = self._catalog.options.model_dump()
        by_split = given["batch_size"]
        sizes = (
            by_split | {"train": size}
            if isinstance(by_split, dict) and not isinstance(size, Mapping)
            else size
        )
        self._catalog.options = checked(Options, given | {"batch_size": sizes}, "EventDataModule")
        self.hparams["batch_size"] = plain(sizes)

    @property
    def num_features(self) -> Any:
        """The flattened width of `x` after `graph_transform`, or 0; for several collections, a dict."""
        split = self._catalog.any_split()
        return num_features(split, self._functions.of(split.name).graph_transform)

    @property
    def feature_names(self) -> Any:
        """A name for each column that `nodes` gives `x`; for several collections, a dict of such lists."""
        names = feature_names(self._catalog.any_split())
        return names if self.recipe.named else names.get(SOLE, [])

    def events(self, split: str = "train") -> Iterator[Any]:
        """Awkward chunks in file order, after `define` and `cut`, with `entry` and the columns named."""
        self._catalog.check_apart(split, self._team())
        return awkward_chunks(self._catalog.split(split))

    def preview(self, split: str | int = "train", entries: Any = None) -> Any:
        """The split's first batch, which leaves the loaders where they are.

        With `entries`, a list of row numbers, the batch has those rows' events in that order, unaugmented.
        A number in place of the split, as in `preview(5)`, gives so many of the first events in file order.
        """
        count: int | None = None
        if not isinstance(split, str):
            count = checked(PositiveInt, split, "preview")
            split = next(iter(self._catalog.sources))
            entries = first_entries(self._catalog.split(split), count)
        self._catalog.origin(split)  # raises if there is no such split
        if self.recipe.is_empty:
            raise DataError(what_to_choose(self._catalog, split))
        self._functions.require(split, with_augment=False)
        functions = self._functions.of(split)
        loader = Loader(self._catalog, split, None, self._host, functions)
        if entries is not None:
            return batch_of_entries(self._catalog, split, entries, loader._seed(), functions, count)
        return loader._first_batch()

    def cutflow(self, split: str = "train") -> Cutflow:
        """The events left after each `and` of the split's cut, for each named group. It prints as a table.

        The result has `steps`, `events[group]`, and `weights[group]` with the sums of `Reweight.base`.
        """
        return count_cutflow(self._catalog.split(split), self._team())

    def unscale(self, tensor: str, values: Any) -> Any:
        """Undoes `standardize` on values, such as predictions, whose last axes are those of `tensor`.

        `tensor` is the name of an event tensor, `"x"`, or `"jet.x"` with several collections.
        """
        recipe = self._catalog.recipe
        names = {
            f"{owner}.{name}" if owner and recipe.named else name: (owner, name)
            for owner, name in recipe.standardized
        }
        if tensor not in names:
            raise ValueError(f'unscale: "{tensor}" is not standardized. {did_you_mean(tensor, names)}')
        fitted = self.statistics.fitted(predicting=True)
        return unscaled(values, *fitted.scales[names[tensor]])

    def to_batch(self, events: Any) -> Any:
        """An `ak.Array` or another table as the one batch that `predict` would give. Labels may be absent.

        No file is read, unless statistics have yet to be fitted.
        """
        self._functions.require("predict")
        return self._server.to_batch(events, self._functions.of("predict"))

    def describe(self) -> dict[str, Any]:
        """The preprocessing as plain JSON values, from which it can be written again in another language."""
        return describe(self._catalog, self._server)

    def __repr__(self) -> str:
        catalog = self._catalog
        columns = (catalog.transform.columns or ["*"]) if catalog.transform else ()
        text = summary(type(self).__name__, catalog.sources, catalog.recipe, catalog.options, columns)
        return f"{text}\n{what_to_choose(catalog)}" if catalog.recipe.is_empty else text

    __str__ = __repr__

    def __iter__(self) -> NoReturn:
        # The Trainer of pytorch_lightning takes what it does not know as a data module for a loader.
        other_lightning = f" {_OTHER_LIGHTNING}" if "pytorch_lightning" in sys.modules else ""
        raise ValueError(f"a data module is no loader. Loop over its train_dataloader().{other_lightning}")

    # For the layers above the core: see `core.py`. These are not part of the manual.

    @property
    def recipe(self) -> Recipe:
        return self._catalog.recipe

    @property
    def statistics(self) -> Statistics:
        return self._catalog.statistics

    def open_split(self, name: str) -> Split:
        return self._catalog.split(name)

    def cutflow_over_ranks(self, split: str, trainer: Trainer) -> Cutflow:
        """`cutflow`, with the scan shared among the Trainer's ranks. All of them must call it."""
        return count_cutflow(self._catalog.split(split), self._team(trainer))

    def prepare_fine_tuning(self, checkpoint: Mapping[str, Any]) -> None:
        """Scales the inputs as a checkpoint's weights expect, for a new run that starts from those.

        The rows that they were trained on are never held out. The order of events starts anew.
        """
        state = saved_state(checkpoint)
        if state is None:
            return
        scales = inherited_scales(state["statistics"], self.recipe)
        state = with_meanings(state, self._settings, self._catalog)
        # Other groups are other classes, so they do not inherit the numbers of `group()`.
        has_same_groups = set(state["groups"]) == set(self._catalog.group_order())
        changes = ModuleState(
            statistics=scales,
            groups=state["groups"] if has_same_groups else [],
            # The marks would refuse new files with a selection of the old events, which is the user's choice.
            held_out=without_marks(state["held_out"]),
            order={},
            types=None,
            functions=for_all_splits(state["functions"]),
        )
        self._restore(state | changes)

    # Lightning's hooks

    def _team(self, trainer: Trainer | None = None) -> Team:
        """This process alone; or within a hook that all ranks call, all those of the `trainer`."""
        return team_of(trainer, workers_of(self._catalog.options, self._host))

    def setup(self, stage: str | None = None) -> None:
        """Checks and indexes the files, with the work shared over the ranks. Loaders need no call of it."""
        stage = getattr(stage, "value", stage)
        if stage == "fit" and self._host.trainer:
            self._forget_evaluated(self._host.trainer.lightning_module)
            self._host.start_fit()
        if stage == "predict" and (trainer := self._host.trainer):
            let_callbacks_choose(trainer, PredictSource(self._catalog))
        try:
            self._index_splits(stage)
        except DataError as error:
            if self._host.trainer is None:
                raise
            # The Trainer has yet to restore its checkpoint. An old one may give the expression a meaning.
            self._failed_setup = stage, error
        else:
            self._check_loaders(stage)

    def _splits_of(self, stage: str | None) -> list[str]:
        if stage == "fit" and "val" not in self._catalog.sources:
            return ["train"]
        return list(_STAGES[stage] if stage else self._catalog.sources)

    def _index_splits(self, stage: str | None) -> None:
        team = self._team(self._host.trainer)
        for split in self._splits_of(stage):
            self._catalog.origin(split)  # raises if it is not set
            self._catalog.index(split, team)
            self.statistics.total_weights(split, team)
            if split == "train" and self._host.fitting:
                self._catalog.mark_rows(team)

    def _check_loaders(self, stage: str | None) -> None:
        for split in self._splits_of(stage):
            for loader in self._groups(split).values():
                self._host.check_steps(split, loader)
                # A Trainer restores its checkpoint after this, and that may hold out other rows.
                if self._catalog.origin(split) == split or not self._host.trainer:
                    len(loader)  # raises if there are too few events

    def _forget_evaluated(self, model: Any) -> None:
        """A checkpoint that a Trainer only evaluated has no part in another model's training."""
        before = self._before_evaluating
        self._before_evaluating = None
        if before is not None and before.model_id != id(model):
            self._restore(before.state)

    def train_dataloader(self) -> Any:
        self._functions.require("train")
        if self.recipe.is_empty:
            warnings.warn(what_to_choose(self._catalog, "train"), stacklevel=2)
        return self._groups("train")[None]

    @ValidationHook
    def val_dataloader(self) -> Any:
        if "val" in self._catalog.sources:
            return self._evaluation("val")
        return NoLoaders() if self._host.trainer else []

    def test_dataloader(self) -> Any:
        return self._evaluation("test")

    def predict_dataloader(self) -> Any:
        return self._evaluation("predict")

    def _evaluation(self, split: str) -> Any:
        loaders = self._groups(split)
        self._functions.require(split)
        self._catalog.check_held_out(split)
        return loaders.get(None, loaders)

    def _groups(self, split: str) -> dict[str | None, Loader]:
        """The split's loader under `None`, or with `separate_groups` one for each named group.

        They are the same loaders every time, so that each pass by hand is a new epoch.
        """
        groups: list[str | None] = [None]
        if self._catalog.options.separate_groups and split != "train":
            groups = [*self._catalog.names(split)] or groups
        for group in groups:
            if (split, group) not in self._loaders:
                self._loaders[split, group] = Loader(
                    self._catalog, split, group, self._host, self._functions.of(split), self._cache
                )
        return {group: self._loaders[split, group] for group in groups}

    def transfer_batch_to_device(self, batch: Any, device: torch.device, dataloader_idx: int) -> Any:
        """Copies without blocking, builds `on_device` edges, and then casts all floats but float64."""
        batch = move(batch, self._catalog.recipe, torch.device(device))
        return batch if self.trainer is None else in_precision(batch, self.trainer.precision_plugin)

    def teardown(self, stage: str) -> None:
        for loader in self._loaders.values():
            loader._close()
        self._host.stop_watching()

    def on_exception(self, exception: BaseException) -> None:
        self.teardown("")

    # Checkpoints

    def state_dict(self) -> dict[str, Any]:
        """What was fitted and held out, and what the order depends on. Lightning saves the position."""
        catalog = self._catalog
        trainer = self.trainer
        loader = self._loaders.get(("train", None))
        has_trained = loader is not None and loader._last_schedule is not None
        state: dict[str, Any] = {}
        state |= ModuleState(
            version=STATE_VERSION,
            transform=catalog.transform is not None,
            functions=self._functions.saved(),
            statistics=catalog.statistics.saved,
            groups=catalog.group_order(),
            held_out=catalog.held_out_state(has_trained),
            types=self._server.known_types(),
            features=self._features,
            respellings=self._respellings,
        )
        if loader is not None and trainer and (self._host.fitting or trainer.train_dataloader is not None):
            length = trainer.num_training_batches
            if math.isinf(length):  # Lightning has yet to ask for the loader.
                length = self._host.epoch_length(len(loader))
            state |= loader._order_state()
            state["length"] = length
            state |= self._host.moment(trainer)
        return copy.deepcopy(state)

    def load_state_dict(self, state_dict: dict[str, Any]) -> None:
        trainer = self._host.trainer
        state = module_state(state_dict, restored_hparams(trainer))
        state = with_meanings(state, self._settings, self._catalog)
        if trainer is not None and not self._host.fitting:
            before = self._before_evaluating
            own_state = cast(ModuleState, self.state_dict()) if before is None else before.state
            self._before_evaluating = _OwnState(id(trainer.lightning_module), own_state)
        self._restore(state)
        self._loaded_version = state_dict["version"]
        if trainer is not None and self._host.fitting and "order" in state:
            self._resume_fit(trainer, state)

    def _resume_fit(self, trainer: Trainer, state: ModuleState) -> None:
        """Has the training loader and Lightning's counters go on from the same batch."""
        counters = restored_fit_loop(trainer)
        if not counters:
            return
        loader = self._groups("train")[None]
        length = self._host.epoch_length(len(loader))

        def carry_on(epoch: int, done: int) -> int | None:
            start = loader._carry_on(state, epoch, done)
            return start if start is not None and start < length else None

        self._host.watch(mend(counters, state, length, carry_on))

    def _after_restoring(self, checkpoint: Mapping[str, Any]) -> None:
        # Lightning keeps a state under the name of its class, and restores nothing under another name.
        if type(self).__qualname__ not in checkpoint and (state := stored_state(checkpoint)):
            # A subclass's own method would look for what only its own `state_dict` saves.
            EventDataModule.load_state_dict(self, state)
        failed = self._failed_setup
        self._failed_setup = None
        if failed:
            stage, error = failed
            if self._respellings is None:
                raise error
            self._index_splits(stage)
            self._check_loaders(stage)

    def _restore(self, state: ModuleState) -> None:
        if state["transform"] and self._catalog.transform is None:
            raise ValueError(
                "this checkpoint was made with a transform, which is never saved. Pass transform=..."
            )
        self._functions.restore(state["functions"])
        refuse_moved(state["features"], self._features)
        self._respell(state["respellings"])
        self._catalog.restore(state)
        self._server.restore(state.get("types"))
        if "seed" in state.get("order", {}):
            self._host.use_seed(state["order"]["seed"])

    def _respell(self, changes: list[list[str]] | None) -> None:
        """Gives the expressions that an old checkpoint was trained on the meaning that they had."""
        if changes == self._respellings:
            return
        respellings: Respellings | None = None
        if changes is not None:
            respellings = {(argument, old): new for argument, old, new in changes}
        self._catalog.use_recipe(make_recipe(**self._settings, respellings=respellings))
        self._server = Server(self._catalog)
        self._respellings = changes


def _check_node_budget(recipe: Recipe, node_budget: int, fixed_shapes: bool, trains: bool) -> None:
    if not recipe.nodes:
        raise ValueError("node_budget needs nodes. For a flat table, use batch_size.")
    if fixed_shapes:
        check_fixed_shapes(recipe, node_budget)
    if trains and recipe.draws_by_weight:
        raise ValueError(
            "reweight.sample cannot go with node_budget: the sizes of the events that will be drawn are "
            "not known when the batches are counted. Use batch_size, or unset sample and weight the loss."
        )
