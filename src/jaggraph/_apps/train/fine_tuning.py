"""What `init_from` takes of a checkpoint: the network, its weights, and the scaling of its inputs."""

from collections.abc import Mapping
from functools import partial
from typing import Any

from lightning.pytorch import LightningModule
from omegaconf import DictConfig

from jaggraph import EventDataModule
from jaggraph._apps.train import modules, settings
from jaggraph._apps.train.settings import Settings
from jaggraph._respelling import with_meanings
from jaggraph._splits import statistics
from jaggraph._splits.held_out import without_marks
from jaggraph._state import saved_state
from jaggraph.models import EventModel

# The settings of a reference model that its weights were trained with. The data decides its shapes.
_NETWORK = ("network", "width", "depth", "k", "dynamic", "heads")


def model_factory(config: DictConfig, saved: Settings) -> "partial[Any]":
    """The config's model. A reference model has the checkpoint's network."""
    make = modules.model_factory(config)
    if not modules.is_reference(make.func):
        return make
    if not {"network", "num_features"} <= saved.keys():
        raise ValueError(
            "init_from: that is not a reference model. Name your own again, with model=FILE.yaml."
        )
    typed = settings.overrides(config, "model")
    if settings.is_typed("model"):
        typed["network"] = config.model.get("network")
    modules.refuse_changes({key: typed[key] for key in _NETWORK if key in typed}, saved)
    network = {key: saved[key] for key in _NETWORK if key in saved}
    # A `partial` of Hydra's own `partial` would hide its function and keywords.
    return partial(make.func, *make.args, **make.keywords | network)


def take_scaling(data: EventDataModule, checkpoint: Mapping[str, Any]) -> None:
    """Inputs are scaled as the weights expect. The rows that they were trained on are never held out."""
    needed, target = statistics.wanted(data._catalog.recipe), statistics.key_of((None, "y"))
    if (state := saved_state(checkpoint)) is None:
        return
    scales = {key: each for key, each in state["statistics"].items() if key != "reweight"}
    inputs = needed.keys() - statistics.given(data._catalog.recipe).keys()
    only_one_has = (inputs - scales.keys() | scales.keys() - needed.keys()) - {target, "reweight"}
    if only_one_has:
        key = min(only_one_has)
        raise ValueError(
            f"init_from: the model was trained {'with' if key in scales else 'without'} standardize for "
            f'"{key[len("standardize.") :]}", so its weights would get other inputs. Set it as it was.'
        )
    # Another target has other statistics, and other groups are other classes.
    scales = {key: each for key, each in scales.items() if key != target or each["of"] == needed.get(key)}
    groups = state["groups"] if set(state["groups"]) == set(data._catalog.group_order()) else []
    # Fine-tuning on a selection of the old events, in new files, is the user's choice.
    held_out = without_marks(state["held_out"])
    changes = {"statistics": scales, "groups": groups, "held_out": held_out}
    state = with_meanings(state, data._settings, data._catalog)
    data._restore(state | changes | {"order": {}, "types": None, "augment": False})  # type: ignore[arg-type]


def take_weights(model: LightningModule, saved: Mapping[str, Any]) -> None:
    """All must fit, except that a reference model gets a new last layer for another number of outputs."""
    own = model.state_dict()
    unfit = [
        name
        for name in {**own, **saved}
        if name not in own
        or name not in saved
        or getattr(own[name], "shape", ()) != getattr(saved[name], "shape", ())
    ]
    new = [name for name in unfit if isinstance(model, EventModel) and name.startswith("output.")]
    for name in (name for name in unfit if name not in new):
        there, here = (list(each[name].shape) if name in each else "absent" for each in (saved, own))
        raise ValueError(
            f"init_from: {name} is {there} in the checkpoint but {here} in the new model. Use data and a "
            "model with the inputs that it was trained on."
        )
    if new:
        print(f"The last layer is new, as the model now has {model.hparams['outputs']} output(s).")
    model.load_state_dict({**saved, **{name: own[name] for name in new}})
