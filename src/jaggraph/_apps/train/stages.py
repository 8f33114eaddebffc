"""Runs one stage: fit, validate, test or predict."""

import os
import re
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from hydra.core.hydra_config import HydraConfig
from hydra.types import RunMode
from lightning.pytorch import Callback, LightningModule, Trainer, seed_everything
from lightning.pytorch.loggers import CSVLogger
from omegaconf import DictConfig, OmegaConf

from jaggraph import EventDataModule, PredictionWriter
from jaggraph._apps.train import building, checkpoints, modules
from jaggraph._apps.train.targets import check_keys, factory
from jaggraph._files.secrets import without_secrets
from jaggraph._outputs.outputs import named_relations
from jaggraph._splits.cutflow import count_cutflow
from jaggraph.models import EventModel

_STAGES = ("fit", "validate", "test", "predict")


def run(config: DictConfig, storage_options: DictConfig) -> None:
    if config.stage not in _STAGES:
        raise ValueError(f'stage must be one of {", ".join(_STAGES)}, not "{config.stage}"')
    if config.init_from is not None and (config.stage != "fit" or config.ckpt_path not in (None, "last")):
        raise ValueError(
            "init_from starts a new fit, so it goes only with stage=fit, and no ckpt_path but last."
        )
    check_keys("trainer", config.trainer, Trainer)
    folder = Path(HydraConfig.get().runtime.output_dir)
    path = checkpoints.find(config.ckpt_path, folder / "checkpoints")
    if path is None and config.stage != "fit":
        raise ValueError(f"stage={config.stage} needs a checkpoint. Add ckpt_path=FILE.")
    seed_everything(config.seed, verbose=False)
    if path:
        model, data = building.restored(config, storage_options, path)
    elif config.init_from is not None:
        model, data = building.fine_tuned(config, storage_options, os.path.expanduser(str(config.init_from)))
    else:
        model, data = building.new(config, storage_options)
    if config.stage == "fit":
        _fit(config, folder, model, data, path)
    elif config.stage == "predict":
        _predict(config, folder, model, data, storage_options)
    else:
        trainer = _trainer(config, folder, [_Cutflows(data, folder)])
        getattr(trainer, config.stage)(model, datamodule=data, verbose=False)
        _report(trainer, trainer.callback_metrics)


class _Validated(Callback):
    """Remembers the step at which validation last ran."""

    step: int | None = None

    def on_validation_end(self, trainer: Trainer, pl_module: LightningModule) -> None:
        if not trainer.sanity_checking:
            self.step = trainer.global_step


class _Cutflows(Callback):
    """Shows and saves the cutflow of each split that has a cut, before its first batch."""

    def __init__(self, data: EventDataModule, folder: Path) -> None:
        self._data, self._folder, self._shown = data, folder, set[str]()

    def on_fit_start(self, trainer: Trainer, pl_module: LightningModule) -> None:
        self._show(
            trainer,
            "train",
            *["val"] * ("val" in self._data._catalog.sources and bool(trainer.limit_val_batches)),
        )

    def on_validation_start(self, trainer: Trainer, pl_module: LightningModule) -> None:
        if trainer.state.fn == "validate":
            self._show(trainer, "val")

    def on_test_start(self, trainer: Trainer, pl_module: LightningModule) -> None:
        self._show(trainer, "test")

    def _show(self, trainer: Trainer, *names: str) -> None:
        for name in names:
            if name not in self._shown and (split := self._data._catalog.split(name)).recipe.cut:
                self._shown.add(name)
                cutflow = count_cutflow(split, self._data._team(trainer))
                if trainer.is_global_zero:
                    print(f"Cutflow of {name}:\n{cutflow}", flush=True)
                    (self._folder / f"cutflow_{name}.txt").write_text(f"{cutflow}\n", encoding="utf-8")


def _fit(
    config: DictConfig, folder: Path, model: LightningModule, data: EventDataModule, path: str | None
) -> None:
    validates = data.hparams.get("val") is not None and config.trainer.get("limit_val_batches") != 0
    validates &= type(model).validation_step is not LightningModule.validation_step
    best = validates and not data.hparams.get("separate_groups")
    validated = _Validated()
    savers = checkpoints.savers(folder / "checkpoints", config.checkpoint_every_n_steps, best=best)
    unvalidated = {} if validates else {"limit_val_batches": 0}
    trainer = _trainer(config, folder, [validated, _Cutflows(data, folder), *savers], **unvalidated)
    last = folder / "checkpoints" / "last.ckpt"
    if trainer.is_global_zero:
        _save_config(config, folder, model, data)
        print(f"Checkpoints go to {last.parent}. To resume, add ckpt_path={last}", flush=True)
    trainer.fit(model, datamodule=data, ckpt_path=path, weights_only=True)
    # A run may stop between validations, and the figures must be those of the final weights.
    if validates and validated.step != trainer.global_step:
        trainer.validate(model, datamodule=data, verbose=False)
    _report(trainer, trainer.callback_metrics)
    if trainer.is_global_zero and last.exists():
        print(f"Checkpoint: {last}")


def _predict(
    config: DictConfig,
    folder: Path,
    model: LightningModule,
    data: EventDataModule,
    storage_options: DictConfig,
) -> None:
    given: Any = OmegaConf.to_container(config.predictions, resolve=True)
    defaults = {"path": str(folder / "predictions.parquet"), **_listed_outputs(model, data)}
    options = defaults | {key: value for key, value in given.items() if value is not None}
    check_keys("predictions", options, PredictionWriter)
    path = str(options["path"])
    if _same_store(path, data.hparams["predict"]):
        options["storage_options"] = building.merged_storage_options(
            config.data.get("storage_options"), storage_options
        )
    writer = PredictionWriter(**options)
    trainer = _trainer(config, folder, [writer])
    trainer.predict(model, datamodule=data, return_predictions=False)
    if trainer.is_global_zero:
        print(f"Predictions: {without_secrets(path)}")


def _listed_outputs(model: LightningModule, data: EventDataModule) -> dict[str, Any]:
    """The writer's `per_node` or `per_edge`: all outputs of a reference model that has such a target."""
    if not isinstance(model, EventModel):
        return {}
    names = ["prediction"] if model.hparams["regression"] else ["scores", "prediction"]
    if collection := model.hparams["per_node"]:
        return {"per_node": names if collection is True else dict.fromkeys(names, collection)}
    if collection := model.hparams["per_edge"]:
        if collection is True:
            return {"per_edge": names}
        relations = named_relations(data._catalog.recipe).items()
        relation = next(name for name, each in relations if each.source == each.target == collection)
        return {"per_edge": dict.fromkeys(names, relation)}
    return {}


def _same_store(path: str, sources: Any) -> bool:
    """Whether `data.storage_options` are meant for `path` too: no input has another protocol."""
    return set(re.findall(r"(\w+)://", str(sources))) <= set(re.findall(r"(\w+)://", path))


def _trainer(config: DictConfig, folder: Path, callbacks: list[Callback], **fixed: Any) -> Trainer:
    make = factory(config.trainer, "trainer")
    defaults = {
        "default_root_dir": folder,
        "logger": CSVLogger(folder, name="logs") if config.stage != "predict" else False,
        "enable_checkpointing": config.stage == "fit",
    }
    added = {
        "callbacks": [*callbacks, *_listed(make.keywords.get("callbacks"))],
        "plugins": [checkpoints.AtomicCheckpointIO(), *_listed(make.keywords.get("plugins"))],
    }
    trainer: Trainer = make.func(**defaults | make.keywords | added | fixed)
    if trainer.world_size > 1 and HydraConfig.get().mode == RunMode.MULTIRUN:
        raise ValueError(
            "--multirun takes one device per job, as each further rank would repeat the whole sweep"
        )
    return trainer


def _listed(value: Any) -> list[Any]:
    return [] if value is None else value if isinstance(value, list) else [value]


def _save_config(config: DictConfig, folder: Path, model: LightningModule, data: EventDataModule) -> None:
    """Records the settings in force. Those of the data are the checkpoint's, which hold no credentials."""
    record: Any = OmegaConf.to_container(config)
    arguments = model.hparams if isinstance(model, EventModel) else modules.model_settings(config)
    record |= {"model": dict(arguments), "data": {"_target_": config.data._target_, **data.hparams}}
    (folder / "config.yaml").write_text(without_secrets(OmegaConf.to_yaml(record)), encoding="utf-8")


def _report(trainer: Trainer, metrics: Mapping[str, Any]) -> None:
    if trainer.is_global_zero:
        for name in sorted(metrics):
            if name.startswith(("val_", "test_")):
                print(f"{name}: {float(metrics[name]):.4f}")
