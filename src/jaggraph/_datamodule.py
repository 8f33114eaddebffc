"""The data module."""

import copy
import inspect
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
from jaggraph._settings.keywords import LOADER_KEYWORDS, refuse_unknown, with_hints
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
_LOADING = ("map_location", "hparams_file", "weights_only")  # Lightning's keywords of `load_from_checkpoint`
_OTHER_LIGHTNING = (
    "pytorch_lightning is a second copy of Lightning, whose Trainer does not know this data module. Write "
    "`import lightning.pytorch as pl` in place of `import pytorch_lightning as pl`, also for the model."
)


class _OwnState(NamedTuple):
    """A data module's state from before a Trainer restored a checkpoint just to evaluate a model."""

    model_id: int
    state: ModuleState


class EventDataModule(LightningDataModule):
    """Streams events of varying size from files, as PyG batches or as padded tensors.

    An event is one sample, usually a row of a file, and its nodes are the items of its lists. You describe
    each tensor by expressions: strings such as `"log(energy)"`, written as NumPy for one event.

    ```python
    from jaggraph import EventDataModule

    data = EventDataModule(
        train="outputs/toy_jets",
        val=0.1,
        nodes={"x": ["log(part_energy)"], "pos": ["part_deta", "part_dphi"]},
        event={"y": "label"},
        edges={"k": 4},
        batch_size=8,
    )
    print(data.preview())
    ```

    ```text
    DataBatch(x=[269, 1], pos=[269, 2], batch=[269], ptr=[9], y=[8], entry=[8], edge_index=[2, 1076])
    ```

    Use it with the Trainer of `lightning.pytorch`, and not with that of `pytorch_lightning`. For any
    argument, `None` means the default. A dict can stand for a `Source`, `Nodes`, `Edges`, `Pad` or
    `Reweight`.

    Args:
        train, val, test, predict: The events of each split. Give a file, a folder, a glob, a URL, a `Source`,
            a list of those, or a table in memory, such as an `ak.Array` or a data frame. A dict such as
            `{"cats": "cats/", "dogs": "dogs/"}` gives named groups. `val` and `test` may also be a fraction,
            such as 0.1, which is taken out of `train`.
        separate_groups: In evaluation, give a dict with a loader for each named group, and not one loader for
            all.
        nodes: The tensors that have a row for each node, as a `Nodes`. A plain list of expressions is short
            for `{"x": [...]}`. For several kinds of node, give `{name: Nodes}`. Without `nodes`, a batch is a
            dict of event tensors.
        event: The tensors that have a row for each event, such as `{"y": "label"}`. A list of expressions
            gives a float32 matrix. A single one keeps its shape, and stays integer or boolean if it is.
        define: New columns for any expression to use, such as `{"pt": "hypot(px, py)"}`.
        explode: List columns whose items each become an event, such as `["Jet_*"]`. The row's other columns
            are repeated for each. Give names of columns, of structs or of definitions, or glob patterns.
        cut: A condition that an event must meet to be kept, such as `"count(energy) > 2"`. For another one in
            each split, give `{"train": ..., "val": ...}`. A cut under `"all"` applies to every split too.
        edges: How to join the nodes, as an `Edges`, such as `{"k": 8}`. For several kinds of edge, give
            `{name: Edges}`.
        pad: Give dicts of padded tensors, and not graphs. `True` pads each batch to its longest event, and a
            number pads or shortens every event to that length. For more choices, give a `Pad`, or
            `{collection: Pad}`.
        missing: What to do with a null, NaN or infinity in a float tensor. `"raise"` makes it an error,
            `"keep"` lets it through, and a number replaces it. For a rule by tensor, give a dict such as
            `{"y": "keep", "all": 0}`, where `"all"` stands for the others. `"jet.x"` names the `x` of the
            collection `jet`.
        standardize: The event tensors to scale to a mean of 0 and a standard deviation of 1 on the training
            split, such as `["y"]`. To give the statistics yourself, write
            `{"y": {"mean": [...], "std": [...]}}`, with `True` for any tensor that is still to be fitted. For
            the nodes, see `Nodes`.
        reweight: Add a tensor `weight` that balances the classes, as a `Reweight`, such as `{"by": "label"}`.
        batch_size: The number of events in a batch, on each GPU. It is 128 unless you set it or
            `node_budget`. For another size in each split, give a dict such as `{"train": 64, "all": 512}`,
            where `"all"` stands for the others.
        drop_last: In training, leave out the events that do not fill a batch. On several GPUs, that always
            happens. Evaluation never leaves out an event. `drop_last` cannot be used with `node_budget`.
        node_budget: The most nodes in a batch, on each GPU, in place of `batch_size`. It counts the nodes of
            all collections, and an empty event as one. An event that is over the budget gets a batch of its
            own, with a warning.
        fixed_shapes: Pad all graph batches of a split to the same numbers of nodes, edges and graphs, for
            `torch.compile` and CUDA graphs. It needs `node_budget`, and a `k` if there are edges.
        shuffle_buffer: How many training events are shuffled together. The loader's memory grows with it. `0`
            keeps the order of the files. The default is 100,000, or as many as make 256 MiB if that is fewer.
            When many files with many list columns are read side by side, the default shrinks to as little as
            half of that.
        mix: The share of the training events that comes from each named group, such as
            `{"cats": 3, "dogs": 1}`. A group that runs out is repeated, and one with a share of 0 is left
            out.
        epoch_size: The number of training events in an epoch, over all GPUs, rounded down to whole steps. The
            next epoch goes on where the last one stopped. By default, an epoch is one pass over the data.
        seed: The seed of the training order. By default, it is the one that `seed_everything` was given on
            rank 0, or else 0. Unless you pass `seed`, a resumed run keeps the seed that it had.
        if_changed: What to do when you resume in the middle of an epoch, but the files or settings have
            changed so that the rest of that epoch cannot be found. `"raise"` makes it an error, and
            `"new_epoch"` starts the next epoch. It is not saved in checkpoints.
        num_workers: How many background processes read the files. Up to as many more build the batches. Where
            forking is not safe, they are threads. The default is this rank's share of the cores, up to 8.
            With `0`, the calling process does everything.
        cache: A local folder in which to keep the prepared events. The first epoch fills it, and later epochs
            and runs read it in place of your files.
        storage_options: Options for opening URLs, such as credentials, which go to fsspec. They are never
            saved or shown.
        transform: A function that gets many events as an `ak.Array`, after a `Source`'s joins and `define`,
            and before the data module's expressions. It returns a dict of new columns, or the events with
            fields added or replaced. It must not be random.
        columns: The columns that `transform` reads, as names or glob patterns. It also gets those that the
            other settings use. By default, it gets all columns.
        augment: A function that changes a training batch before its edges are built. It takes the batch, and
            if you like a `torch.Generator`. A PyG transform is applied to each graph by itself.
        graph_transform: A function of one `Data` or `HeteroData`, such as a PyG transform. It is applied to
            each graph, after the edges are built.
        batch_transform: A function of the finished batch. The model gets whatever it returns, such as a
            tuple.

    Each of the last three may also be a list of functions, or a dict such as `{"train": f, "val": g}`, in
    which `"all"` applies to every split too. While they run, `random`, NumPy and torch are seeded for the
    batch.

    A checkpoint holds no functions, so pass them again when you load one. To go on without an `augment`,
    `graph_transform` or `batch_transform` that the checkpoint was trained with, pass `False` for it.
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
        """The data module that a checkpoint was trained with.

        Each keyword argument replaces the whole saved one, as in
        `load_from_checkpoint("best.ckpt", predict="new")`. What was fitted for the model stays: the means and
        standard deviations, the numbers of `group()`, and the rows that were held out. Functions, tables in
        memory and `storage_options` are not saved, so pass those again.
        """
        # Lightning drops the keywords that the class does not take, so a mistyped cut would go unseen.
        parameters = inspect.signature(cls).parameters
        if not any(parameter.kind is parameter.VAR_KEYWORD for parameter in parameters.values()):
            refuse_unknown("load_from_checkpoint", kwargs, [*parameters, *_LOADING], LOADER_KEYWORDS)

        position = checkpoint_path.tell() if hasattr(checkpoint_path, "seek") else None
        try:
            module: Self = super().load_from_checkpoint(checkpoint_path, *args, **kwargs)
        except KeyError as error:
            if error.args != ("pytorch-lightning_version",):
                raise
            raise ValueError(
                "this file is not a Lightning checkpoint, so it has no data settings. Load one that "
                "Trainer.save_checkpoint or ModelCheckpoint wrote."
            ) from None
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
        """The number of events in a training batch, or `None` with a `node_budget`.

        You can set it, and so can Lightning's Tuner.
        """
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
        """The number of values that each node has in `x`, after any `graph_transform`.

        It is 0 if there is no `x`. With several collections, it is a dict with a number for each.
        """
        split = self._catalog.any_split()
        return num_features(split, self._functions.of(split.name).graph_transform)

    @property
    def feature_names(self) -> Any:
        """A name for each column of `x`, made from its expression, such as `["log(energy)", "eta"]`.

        Columns that `graph_transform` adds are not among them. With several collections, it is a dict with a
        list for each.
        """
        names = feature_names(self._catalog.any_split())
        return names if self.recipe.named else names.get(SOLE, [])

    def events(self, split: str = "train") -> Iterator[Any]:
        """The events of a split as Awkward Arrays, a chunk at a time, in the order of the files.

        They have passed the `cut`. Their fields are `entry`, the names in `define`, and the stored columns
        that the settings use. To get all of a small split, write `ak.concatenate(list(data.events()))`.
        """
        self._catalog.check_apart(split, self._team())
        return awkward_chunks(self._catalog.split(split))

    def preview(self, split: str | int = "train", entries: Any = None) -> Any:
        """One batch to look at. It has no effect on what the loaders give later.

        Args:
            split: The split whose first batch to give. With a number in its place, as in `preview(5)`, the
                batch has the first 5 events of the first split that is set, in the order of the files.
            entries: Row numbers, such as `[0, 17]`. The batch then has the events of those rows, in that
                order, and `augment` is not applied.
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
        """How many events of a split are left after each condition of its cut. It prints as a table.

        The conditions are the parts of the cut that `and` joins. The result has them as the list `steps`, and
        the counts as `events[name]`, where `name` is a named group or else the split. If `reweight` has a
        `base`, the sums of that weight are `weights[name]`.
        """
        return count_cutflow(self._catalog.split(split), self._team())

    def unscale(self, tensor: str, values: Any) -> Any:
        """Undoes `standardize`, as in `data.unscale("y", predictions)`.

        Args:
            tensor: The name of the tensor that was standardised: an event tensor or `"x"`. With several
                collections, `"jet.x"` is the `x` of the collection `jet`.
            values: A tensor whose last axes are those of that tensor.
        """
        recipe = self._catalog.recipe
        names = {
            f"{owner}.{name}" if owner and recipe.named else name: (owner, name)
            for owner, name in recipe.standardized
        }
        if tensor not in names:
            others = did_you_mean(tensor, names) if names else "No tensor is, so there is nothing to undo."
            raise ValueError(f'unscale: "{tensor}" is not standardized. {others}')
        fitted = self.statistics.fitted(predicting=True)
        return unscaled(values, *fitted.scales[names[tensor]])

    def to_batch(self, events: Any) -> Any:
        """Prepares new events as one batch, just as the `predict` split would.

        `events` is an `ak.Array`, a list of dicts or another table in memory, and needs no labels. No file is
        read, unless `standardize` or `reweight` has yet to be fitted.
        """
        self._functions.require("predict")
        return self._server.to_batch(events, self._functions.of("predict"))

    def describe(self) -> dict[str, Any]:
        """All the preprocessing as plain JSON values, so that you can write it again in another language.

        The manual's page on serving specifies the format.
        """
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

    def __getitem__(self, index: Any) -> NoReturn:
        raise TypeError(f"a data module is no data set. Write train_dataloader().dataset[{index!r}].")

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
        """The loader of the training split. The other splits have `val_dataloader` and so on.

        A loader also works without a Trainer, and each loop over it is a new epoch. It has `len()`, `dataset`
        and `batch_size`, as a `DataLoader` does. `set_epoch(n)` chooses the next epoch, and `state_dict()`
        and `load_state_dict()` save and restore its position.
        """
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
        """Moves a batch to a device without blocking, and builds its `on_device` edges there.

        A Trainer calls this for you. Under a precision such as `"bf16-true"`, it then casts all float tensors
        except the float64 ones.
        """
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
