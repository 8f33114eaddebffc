"""Runs one stage: fit, validate, test or predict."""

import os
import re
from pathlib import Path
from typing import Any

from hydra.core.hydra_config import HydraConfig
from hydra.types import RunMode
from lightning.pytorch import Callback, LightningModule, Trainer, seed_everything
from lightning.pytorch.loggers import CSVLogger
from omegaconf import DictConfig, OmegaConf

from jaggraph import EventDataModule, PredictionWriter
from jaggraph._apps.train import building, checkpoints, modules
from jaggraph._apps.train.overrides import added_top_level_keys
from jaggraph._apps.train.targets import check_keys, factory
from jaggraph.core import without_secrets
from jaggraph.models import EventModel

_STAGES = ("fit", "validate", "test", "predict")
_URL_PROTOCOL = re.compile(r"(\w+)://")


def run(config: DictConfig, storage_options: DictConfig) -> None:
    """Runs one job. `storage_options` are those that `command_line` has kept from Hydra."""
    _check_config(config)
    run_folder = Path(HydraConfig.get().runtime.output_dir)
    checkpoint_path = checkpoints.find(config.ckpt_path, run_folder)
    if checkpoint_path is None and config.stage != "fit":
        raise ValueError(f"stage={config.stage} needs a checkpoint. Add ckpt_path=FILE.")

    seed_everything(config.seed, verbose=False)
    if checkpoint_path:
        model, data = building.restored(config, storage_options, checkpoint_path)
    elif config.init_from is not None:
        pretrained_path = os.path.expanduser(str(config.init_from))
        model, data = building.fine_tuned(config, storage_options, pretrained_path)
    else:
        model, data = building.new(config, storage_options)

    if config.stage == "fit":
        _fit(config, run_folder, model, data, checkpoint_path)
    elif config.stage == "predict":
        _predict(config, run_folder, model, data, storage_options)
    else:
        _evaluate(config, run_folder, model, data)


def _check_config(config: DictConfig) -> None:
    if config.stage not in _STAGES:
        raise ValueError(f'stage must be one of {", ".join(_STAGES)}, not "{config.stage}"')
    if config.init_from is not None and (config.stage != "fit" or config.ckpt_path not in (None, "last")):
        raise ValueError(
            "init_from starts a new fit, so it goes only with stage=fit, and no ckpt_path but last."
        )
    check_keys("trainer", config.trainer, Trainer)
    # Hydra answers lr=0.1 with the advice to write +lr=0.1, which nothing would read.
    for key in added_top_level_keys():
        is_referred_to = f"${{{key}}}" in OmegaConf.to_yaml(config)
        groups = [group for group in ("model", "trainer", "data") if key in config[group]]
        if groups and not is_referred_to:
            raise ValueError(f"+{key} would have no effect. Write {groups[0]}.{key}=... in its place.")


def _fit(
    config: DictConfig,
    run_folder: Path,
    model: LightningModule,
    data: EventDataModule,
    checkpoint_path: str | None,
) -> None:
    """Trains, from `checkpoint_path` if there is one, and prints the final validation metrics."""
    validates = _validates(config, model, data)
    # With a loader for each group, there is no single val_loss to go by.
    keep_best = validates and not data.hparams.get("separate_groups")
    last_validation = _LastValidation()
    callbacks = [
        last_validation,
        checkpoints.KeepsEarlierRun(run_folder),
        _CutflowPrinter(data, run_folder),
        *checkpoints.saving_callbacks(run_folder, config.checkpoint_every_n_steps, keep_best=keep_best),
    ]
    forced_arguments = {} if validates else {"limit_val_batches": 0}
    trainer = _make_trainer(config, run_folder, callbacks, **forced_arguments)

    last_path = checkpoints.last_path(run_folder)
    if trainer.is_global_zero:
        _save_config(config, run_folder, model, data)
        print(f"Checkpoints go to {last_path.parent}. To resume, add ckpt_path={last_path}", flush=True)
    trainer.fit(model, datamodule=data, ckpt_path=checkpoint_path, weights_only=True)

    # A run may stop between validations, and the figures must be those of the final weights.
    if validates and last_validation.step != trainer.global_step:
        trainer.validate(model, datamodule=data, verbose=False)
    _print_metrics(trainer)
    if trainer.is_global_zero and last_path.exists():
        print(f"Checkpoint: {last_path}")


def _validates(config: DictConfig, model: LightningModule, data: EventDataModule) -> bool:
    """Tells whether the data, the model and the Trainer's settings all allow validation."""
    has_validation_step = type(model).validation_step is not LightningModule.validation_step
    is_switched_off = config.trainer.get("limit_val_batches") == 0
    return _has_val_split(data) and has_validation_step and not is_switched_off


def _has_val_split(data: EventDataModule) -> bool:
    return data.hparams.get("val") is not None


def _save_config(config: DictConfig, run_folder: Path, model: LightningModule, data: EventDataModule) -> None:
    """Records the settings in force. Those of the data are the checkpoint's, which hold no credentials."""
    record: Any = OmegaConf.to_container(config)
    if isinstance(model, EventModel):
        record["model"] = dict(model.hparams)
    else:
        record["model"] = modules.model_settings(config)
    record["data"] = {"_target_": config.data._target_, **data.hparams}
    text = without_secrets(OmegaConf.to_yaml(record))
    (run_folder / "config.yaml").write_text(text, encoding="utf-8")


def _evaluate(config: DictConfig, run_folder: Path, model: LightningModule, data: EventDataModule) -> None:
    """Runs the stage validate or test, and prints its metrics."""
    trainer = _make_trainer(config, run_folder, [_CutflowPrinter(data, run_folder)])
    if config.stage == "validate":
        trainer.validate(model, datamodule=data, verbose=False)
    else:
        trainer.test(model, datamodule=data, verbose=False)
    _print_metrics(trainer)


def _print_metrics(trainer: Trainer) -> None:
    metrics = trainer.callback_metrics  # Read on every rank, as Lightning may reduce them over the ranks.
    if not trainer.is_global_zero:
        return
    for name in sorted(metrics):
        if name.startswith(("val_", "test_")):
            print(f"{name}: {float(metrics[name]):.4f}")


def _predict(
    config: DictConfig,
    run_folder: Path,
    model: LightningModule,
    data: EventDataModule,
    storage_options: DictConfig,
) -> None:
    """Writes the model's predictions. The keys under `predictions` are the writer's arguments."""
    writer_arguments: dict[str, Any] = {"path": str(run_folder / "predictions.parquet")}
    writer_arguments |= _per_node_or_per_edge(model, data)
    configured: Any = OmegaConf.to_container(config.predictions, resolve=True)
    writer_arguments |= {key: value for key, value in configured.items() if value is not None}
    check_keys("predictions", writer_arguments, PredictionWriter)

    output_path = str(writer_arguments["path"])
    if _storage_options_apply_to(output_path, data.hparams["predict"]):
        writer_arguments["storage_options"] = building.merged_storage_options(
            config.data.get("storage_options"), storage_options
        )

    trainer = _make_trainer(config, run_folder, [PredictionWriter(**writer_arguments)])
    trainer.predict(model, datamodule=data, return_predictions=False)
    if trainer.is_global_zero:
        print(f"Predictions: {without_secrets(output_path)}")


def _per_node_or_per_edge(model: LightningModule, data: EventDataModule) -> dict[str, Any]:
    """Returns the writer's `per_node` or `per_edge` argument, for a reference model with such a target.

    The model's settings of those names are `True` for the only collection, or else a collection's name.
    """
    if not isinstance(model, EventModel):
        return {}
    outputs = ["prediction"] if model.hparams["regression"] else ["scores", "prediction"]

    per_node = model.hparams["per_node"]
    if per_node is True:
        return {"per_node": outputs}
    if per_node:
        return {"per_node": dict.fromkeys(outputs, per_node)}

    per_edge = model.hparams["per_edge"]
    if per_edge is True:
        return {"per_edge": outputs}
    if per_edge:
        # The writer takes the name of the relation within that collection.
        relations = data.recipe.named_relations
        relation_name = next(
            name for name, relation in relations.items() if relation.source == relation.target == per_edge
        )
        return {"per_edge": dict.fromkeys(outputs, relation_name)}
    return {}


def _storage_options_apply_to(output_path: str, sources: Any) -> bool:
    """Tells whether `data.storage_options` are meant for the output too: no input has another protocol."""
    input_protocols = set(_URL_PROTOCOL.findall(str(sources)))
    output_protocols = set(_URL_PROTOCOL.findall(output_path))
    return input_protocols <= output_protocols


def _make_trainer(
    config: DictConfig, run_folder: Path, callbacks: list[Callback], **forced_arguments: Any
) -> Trainer:
    """Makes the config's Trainer. Its callbacks and plugins follow the application's own."""
    make_trainer = factory(config.trainer, "trainer")
    configured = make_trainer.keywords
    arguments: dict[str, Any] = {
        "default_root_dir": run_folder,
        "logger": False if config.stage == "predict" else CSVLogger(run_folder, name="logs"),
        "enable_checkpointing": config.stage == "fit",
    }
    arguments |= configured
    arguments["callbacks"] = [*callbacks, *_as_list(configured.get("callbacks"))]
    arguments["plugins"] = [checkpoints.AtomicCheckpointIO(), *_as_list(configured.get("plugins"))]
    arguments |= forced_arguments

    trainer: Trainer = make_trainer.func(**arguments)
    if trainer.world_size > 1 and HydraConfig.get().mode == RunMode.MULTIRUN:
        raise ValueError(
            "--multirun takes one device per job, as each further rank would repeat the whole sweep"
        )
    return trainer


def _as_list(value: Any) -> list[Any]:
    """The Trainer takes its callbacks and plugins as a list, as one object, or as `None`."""
    if value is None:
        return []
    if isinstance(value, list):
        return value
    return [value]


class _LastValidation(Callback):
    """Remembers the step at which validation last ran."""

    step: int | None = None

    def on_validation_end(self, trainer: Trainer, pl_module: LightningModule) -> None:
        if not trainer.sanity_checking:
            self.step = trainer.global_step


class _CutflowPrinter(Callback):
    """Shows and saves the cutflow of each split that has a cut, before its first batch.

    A cutflow is a table of the events that are left after each condition of the cut.
    """

    def __init__(self, data: EventDataModule, run_folder: Path) -> None:
        self._data = data
        self._run_folder = run_folder
        self._shown_splits: set[str] = set()

    def on_fit_start(self, trainer: Trainer, pl_module: LightningModule) -> None:
        self._show(trainer, "train")
        if _has_val_split(self._data) and trainer.limit_val_batches:
            self._show(trainer, "val")

    def on_validation_start(self, trainer: Trainer, pl_module: LightningModule) -> None:
        if trainer.state.fn == "validate":
            self._show(trainer, "val")

    def on_test_start(self, trainer: Trainer, pl_module: LightningModule) -> None:
        self._show(trainer, "test")

    def _show(self, trainer: Trainer, split: str) -> None:
        if split in self._shown_splits or self._data.recipe.for_split(split).cut is None:
            return
        self._shown_splits.add(split)
        cutflow = self._data.cutflow_over_ranks(split, trainer)
        if trainer.is_global_zero:
            print(f"Cutflow of {split}:\n{cutflow}", flush=True)
            (self._run_folder / f"cutflow_{split}.txt").write_text(f"{cutflow}\n", encoding="utf-8")
