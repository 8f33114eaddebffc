"""Rewrites the command line before Hydra sees it.

data=my.yaml                    ->  data=file_my_yaml, an option that is registered with Hydra
data.nodes.limit=5              ->  ++data.nodes.limit=5, which works whether or not the key exists
ckpt_path=epoch=0.ckpt          ->  ckpt_path='epoch=0.ckpt'
data.storage_options.key=...    ->  nothing, as Hydra logs and saves its input
"""

import re
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import yaml  # type: ignore[import-untyped]
from hydra.core.config_store import ConfigStore
from hydra.core.override_parser.overrides_parser import OverridesParser
from hydra.errors import HydraException
from omegaconf import DictConfig, OmegaConf

from jaggraph.core import LONG_FORMS, without_secrets

# The overrides that are rewritten: the choice of data or model, and any key under data, model or trainer.
_OVERRIDE = re.compile(r"\+{0,2}(?P<key>data|model|(?:data|model|trainer)\.[^=]+)=(?P<value>.*)", re.DOTALL)
_EXPRESSION_KEY = re.compile(r"data\.(cut|define|event|nodes|edges)\b")
_GROUPS_WITH_FILES = ("data", "model")
_YAML_SUFFIXES = (".yaml", ".yml")
_SWEEP_FLAGS = ("-m", "--multirun", "hydra.mode=MULTIRUN")

_QUOTE = re.compile(r"""['"]""")
# A value with one of these already uses Hydra's grammar, for quotes, a dict, `${...}` or a function.
_HYDRA_SYNTAX = re.compile(r"""['"{}()\\]""")
# A whole value, or one item of a list or a sweep.
_ITEM = re.compile(r"[^\[\],]+")


@dataclass
class CommandLine:
    """A command line that is ready for Hydra.

    Attributes:
        arguments: What Hydra gets.
        storage_options: Those of the data config and the command line. Hydra must not see them.
        files: The paths of the user's config files, by the name of the option that stands for each.
    """

    arguments: list[str] = field(default_factory=list)
    storage_options: DictConfig = field(default_factory=lambda: OmegaConf.create({}), repr=False)
    files: dict[str, str] = field(default_factory=dict)


def prepare(arguments: list[str]) -> CommandLine:
    """Rewrites `arguments`, and registers the config files that they name with Hydra."""
    command = CommandLine()
    withheld = OmegaConf.create({"data": {"storage_options": {}}})
    for typed_argument in arguments:
        argument = _with_quotes(typed_argument)
        override = _OVERRIDE.fullmatch(argument)
        if override is None:
            command.arguments.append(argument)
            continue

        key = override["key"]
        value = override["value"]
        if key == "data.storage_options" or key.startswith("data.storage_options."):
            OmegaConf.update(withheld, key, _parse_override(key, value).value())
        elif key in _GROUPS_WITH_FILES:
            names = [name.strip("'\"") for name in value.split(",")]  # A sweep has several.
            options = [_option_for(key, name, command) for name in names]
            command.arguments.append(f"{key}={','.join(options)}")
        else:
            _parse_override(key, value)  # Only for its error, which says how to quote.
            # A user's file or a checkpoint may have keys that the composed config lacks.
            # The data module, the model and the Trainer refuse those that they do not know.
            command.arguments.append(f"++{key}={value}")

    # Merged last, so that the command line wins over a data config.
    command.storage_options.merge_with(withheld.data.storage_options or {})
    if any(flag in arguments for flag in _SWEEP_FLAGS):
        _refuse_secret_urls(command)
    return command


def _with_quotes(argument: str) -> str:
    """Quotes values with =, {stem} or letters such as é, which Hydra's grammar takes only in quotes."""
    key, equals, value = argument.partition("=")
    if key.lstrip("+") == "predictions.path" and "{stem}" in value and not _QUOTE.search(value):
        return f"{key}='{value}'"
    if argument.startswith("-") or _HYDRA_SYNTAX.search(value):
        return argument
    return key + equals + _ITEM.sub(_quote_if_needed, value)


def _quote_if_needed(match: re.Match[str]) -> str:
    item = match.group()
    if item.isascii() and "=" not in item:
        return item
    return f"'{item.strip()}'"


def _parse_override(key: str, value: str) -> Any:
    """Returns Hydra's `Override` for `key=value`."""
    try:
        return OverridesParser.create().parse_override(f"{key}={value}")
    except HydraException:
        # Any value but an expression may be a credential, and is not repeated.
        example = "\"data.cut='abs(eta) < 2'\" or \"data.nodes.x=['log(pt)',eta]\""
        if _EXPRESSION_KEY.match(key) and not value.startswith(("[", "{")) and not _QUOTE.search(value):
            example = f"\"{key}='{value}'\""
        raise ValueError(
            f"Hydra cannot parse the value of {key}. Give it quotes of its own inside the shell's, as in "
            f"{example}."
        ) from None


def _option_for(group: str, name: str, command: CommandLine) -> str:
    """Returns the option of `group` that `name` stands for.

    A shipped config's name is its own option. A YAML file is registered with Hydra under a new name, and its
    storage options move to `command`.
    """
    path = Path(name).expanduser()
    if path.suffix.lower() not in _YAML_SUFFIXES:
        looks_like_path = "/" in name or path.suffix != ""
        if group == "data" and looks_like_path and path.exists():
            raise ValueError(
                f"data={name}: data names a config, and not the files. {how_to_make_config(name)}"
            )
        return name

    config = _read_config_file(group, name)
    if group == "data":
        command.storage_options.merge_with(config.pop("storage_options", None) or {})
        # Hydra can add a model's settings, or the command line's, only to the long forms.
        for key in LONG_FORMS.keys() & config.keys():
            if not isinstance(config[key], str):  # A text may be `${another.key}`.
                config[key] = LONG_FORMS[key](config[key])
        if "pad" in config and config["pad"] is None:
            del config["pad"]  # Otherwise it would erase the padding that a model asks for.

    option = "file_" + re.sub(r"\W", "_", name, flags=re.ASCII)
    # Two files of a sweep may differ only in an accent, which the option's name has lost.
    while option in command.files and command.files[option] != name:
        option += "_"
    command.files[option] = name
    ConfigStore.instance().store(group=group, name=option, node=config)
    return option


def how_to_make_config(files: str) -> str:
    return (
        f"To make a config for yours, run: jaggraph inspect {files} --config > my.yaml, and pass data=my.yaml"
    )


def _read_config_file(group: str, name: str) -> dict[str, Any]:
    """Returns the content of the file in `group=name`, with any `${...}` still in it."""
    path = Path(name).expanduser()
    if not path.is_file():
        raise ValueError(
            f"{group}={name}: there is no such file. A shipped config is named without {path.suffix}."
        )
    try:
        config = OmegaConf.load(path)
    except yaml.YAMLError as error:
        # The parser's message would quote the line, which may hold a credential.
        where = f" at line {error.problem_mark.line + 1}" if hasattr(error, "problem_mark") else ""
        raise ValueError(f"{group}={name}: it is not valid YAML{where}") from None
    if not isinstance(config, DictConfig):
        raise ValueError(f"{group}={name}: it must hold _target_ and its arguments, by name")
    content: Any = OmegaConf.to_container(config)
    return dict(content)


def _refuse_secret_urls(command: CommandLine) -> None:
    """Raises if the arguments or the user's config files have a URL that may hold credentials."""
    texts = list(command.arguments)
    for group in _GROUPS_WITH_FILES:
        registered = ConfigStore.instance().repo.get(group, {})
        for file_name, entry in registered.items():
            if file_name.removesuffix(".yaml") in command.files:  # Hydra adds that suffix to an option.
                texts.append(OmegaConf.to_yaml(entry.node))

    # The first line break keeps `without_secrets` from taking the whole text for one URL.
    text = "\n" + "\n".join(texts)
    if without_secrets(text) != text:
        raise ValueError(
            "a URL may hold credentials, and in a sweep Hydra logs and saves its input. "
            "Put the URL in an environment variable, and write '${oc.env:NAME}' in its place."
        )
