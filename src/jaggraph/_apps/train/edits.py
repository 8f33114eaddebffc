"""Refuses a data config that contradicts the checkpoint that a run continues from.

With `ckpt_path`, the checkpoint decides which tensors and events the model gets. If the user has also named
a data config, and has edited those parts of it since, the edit would be ignored without a word.

Throughout, `configured` holds the data config's arguments and `in_force` those that the run will use. The
command line's overrides are in both.
"""

from typing import Any

from jaggraph._apps.train.overrides import is_typed
from jaggraph._apps.train.settings import SettingsDict
from jaggraph.core import LONG_FORMS, is_fraction, make_recipe, plain, plain_digest

# The arguments that a recipe is parsed from.
_RECIPE_KEYS = (
    "nodes",
    "event",
    "define",
    "explode",
    "cut",
    "edges",
    "pad",
    "missing",
    "standardize",
    "reweight",
)


def refuse_edits(configured: SettingsDict, in_force: SettingsDict, *, model_uses_edges: bool) -> None:
    """Raises if the data config asks for other tensors or events than the run will have."""
    for key in (*_RECIPE_KEYS, "columns"):
        new = _effective_value(configured, key)
        old = _effective_value(in_force, key)
        if key == "edges" and old is None and not model_uses_edges:
            continue  # The first run dropped the config's edges.
        if key == "pad" and old is not None and not is_typed("model"):
            # The model's config, which is not named now, may have added to the padding.
            new = old | (new or {})
        if new != old and _changes_the_batches(in_force, key, new):
            raise _edit_error(key, new, old)
    _refuse_other_fractions(configured, in_force)


def _changes_the_batches(settings: SettingsDict, key: str, new_value: Any) -> bool:
    """Tells whether `new_value` means something else than `settings[key]`. `"a+b"` and `"a + b"` do not."""
    digest = _digest(settings)
    try:
        return _digest(settings | {key: new_value}) != digest
    except ValueError:  # The value does not even go with the other settings.
        return True


def _digest(settings: SettingsDict) -> str:
    """Returns a digest of the recipe, and of the columns that `transform` reads. No file is opened."""
    recipe = make_recipe(**{key: _effective_value(settings, key) for key in _RECIPE_KEYS})
    return plain_digest([recipe, settings.get("columns")])


def _effective_value(settings: SettingsDict, key: str) -> Any:
    """Returns a setting in built-in types, without the nulls by which a config lists its unset keys."""
    long_form = LONG_FORMS.get(key, plain)
    value = _without_nulls(long_form(settings.get(key)))
    if key == "missing" and value is None:
        return "raise"
    return value


def _without_nulls(value: Any) -> Any:
    if not isinstance(value, dict):
        return value
    return {key: _without_nulls(item) for key, item in value.items() if item is not None}


def _refuse_other_fractions(configured: SettingsDict, in_force: SettingsDict) -> None:
    """Raises if the data config holds out another fraction of `train` than the run will."""
    for split in ("val", "test"):
        new: Any = configured.get(split)
        old: Any = in_force.get(split)
        if not is_fraction(new):
            continue
        if is_fraction(old):
            if float(new) != float(old):
                raise _edit_error(split, new, old)
        elif split == "test":  # `val` is a fraction by default, which gives way to the checkpoint's files.
            raise _edit_error(split, new, old)


def refuse_deletions(configured: SettingsDict, in_force: SettingsDict) -> None:
    """Raises if training would go on with a setting that the data config does not have, or no longer has."""
    keys = []
    if is_fraction(in_force.get("test")):  # Test files have no effect on training, but a fraction has.
        keys.append("test")
    keys += ["shuffle_buffer", "epoch_size", "mix"]
    if not configured.get("batch_size") and not configured.get("node_budget"):  # Either replaces the other.
        keys += ["batch_size", "node_budget"]

    for key in keys:
        if configured.get(key) is None and in_force.get(key) is not None:
            raise _edit_error(key, "unset", in_force[key])


def _edit_error(key: str, new: Any, old: Any) -> ValueError:
    return ValueError(
        f"data.{key} is {new} in the data config, but the checkpoint was trained with {old}. To keep the "
        f"checkpoint's, leave out data=, or undo the edit. To use another on purpose, also give it on the "
        f"command line, as data.{key}=... or a key below it."
    )
