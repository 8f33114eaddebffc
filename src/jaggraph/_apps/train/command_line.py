"""Prepares the command line for Hydra: config files by path, keys without `+`, and no credentials."""

import re
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import yaml  # type: ignore[import-untyped]
from hydra.core.config_store import ConfigStore
from hydra.core.override_parser.overrides_parser import OverridesParser
from hydra.errors import HydraException
from omegaconf import DictConfig, OmegaConf

from jaggraph._files.secrets import without_secrets

_OVERRIDE = re.compile(r"\+{0,2}(data|model|(?:data|model|trainer)\.[^=]+)=(.*)", re.DOTALL)
_YAML = (".yaml", ".yml")


@dataclass
class CommandLine:
    """What Hydra gets, and the storage options that it must not see: it logs and saves its input."""

    arguments: list[str] = field(default_factory=list)
    storage_options: DictConfig = field(default_factory=lambda: OmegaConf.create({}), repr=False)
    files: dict[str, str] = field(default_factory=dict)  # the config files by the option that stands for each


def prepare(arguments: list[str]) -> CommandLine:
    command, typed = CommandLine(), OmegaConf.create({"data": {"storage_options": {}}})
    for argument in map(_quoted, arguments):
        key, text = match.groups() if (match := _OVERRIDE.fullmatch(argument)) else ("", "")
        if key.split(".")[:2] == ["data", "storage_options"]:
            OmegaConf.update(typed, key, _parse(key, text).value())
        elif key in ("data", "model"):
            names = [_store(key, name.strip("'\""), command) for name in text.split(",")]
            command.arguments.append(f"{key}={','.join(names)}")
        elif key:
            # A user's file or a checkpoint may have keys that the composed config lacks.
            # The data module, the model and the Trainer refuse those that they do not know.
            _parse(key, text)
            command.arguments.append(f"++{key}={text}")
        else:
            command.arguments.append(argument)
    command.storage_options.merge_with(typed.data.storage_options or {})
    if {"-m", "--multirun", "hydra.mode=MULTIRUN"} & set(arguments):
        stored = (ConfigStore.instance().repo.get(group, {}) for group in ("data", "model"))
        files = [node.node for group in stored for name, node in group.items() if name[:-5] in command.files]
        text = "\n".join(["", *command.arguments, *map(OmegaConf.to_yaml, files)])
        if without_secrets(text) != text:
            raise ValueError(
                "a URL may hold credentials, and in a sweep Hydra logs and saves its input. "
                "Put the URL in an environment variable, and write '${oc.env:NAME}' in its place."
            )
    return command


def _quoted(argument: str) -> str:
    """Quotes values with =, {stem} or letters such as é, which Hydra's grammar takes only in quotes."""
    key, equals, text = argument.partition("=")
    if key.lstrip("+") == "predictions.path" and "{stem}" in text and not re.search("['\"]", text):
        return f"{key}='{text}'"
    if argument.startswith("-") or re.search(r"""['"{}()\\]""", text):
        return argument

    def quoted(item: re.Match[str]) -> str:
        return item[0] if item[0].isascii() and "=" not in item[0] else f"'{item[0].strip()}'"

    return key + equals + re.sub(r"[^\[\],]+", quoted, text)


def _parse(key: str, text: str) -> Any:
    try:
        return OverridesParser.create().parse_override(f"{key}={text}")
    except HydraException:
        # The value is not repeated, as it may be a credential.
        raise ValueError(
            f"Hydra cannot parse the value of {key}. Give it quotes of its own inside the shell's, as in "
            "\"data.cut='abs(eta) < 2'\" or \"data.nodes.x=['log(pt)',eta]\"."
        ) from None


def _store(group: str, name: str, command: CommandLine) -> str:
    """The option of `group` for `name`, which is registered first if it is the path of a file."""
    path = Path(name).expanduser()
    if path.suffix.lower() not in _YAML:
        return name
    if not path.is_file():
        raise ValueError(
            f"{group}={name}: there is no such file. A shipped config is named without {path.suffix}."
        )
    try:
        config = OmegaConf.load(path)
    except yaml.YAMLError as error:
        # The parser's message would quote the line, which may hold a credential.
        line = f" at line {error.problem_mark.line + 1}" if hasattr(error, "problem_mark") else ""
        raise ValueError(f"{group}={name}: it is not valid YAML{line}") from None
    if not isinstance(config, DictConfig):
        raise ValueError(f"{group}={name}: it must hold _target_ and its arguments, by name")
    values: Any = OmegaConf.to_container(config)
    if group == "data":
        command.storage_options.merge_with(values.pop("storage_options", None) or {})
        if values.get("pad", {}) is None:
            del values["pad"]  # or it would erase the padding that a model asks for
    option = "file_" + re.sub(r"\W", "_", name, flags=re.ASCII)
    while command.files.setdefault(option, name) != name:  # two files of a sweep may differ only in an accent
        option += "_"
    ConfigStore.instance().store(group=group, name=option, node=values)
    return option
