"""The entry point of `jaggraph-train`.

Hydra is optional and torch is slow to import, so both are imported only inside the functions that need them.
"""

import argparse
import os
import sys
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from importlib.util import find_spec
from typing import Any
from unittest.mock import patch

from jaggraph._apps.train.quiet import quiet
from jaggraph.core import needs_extra, without_secrets


def main(argv: Sequence[str] | None = None) -> int:
    """Runs the application and returns the exit status."""
    if find_spec("hydra") is None:
        print(needs_extra("jaggraph-train", "hydra"), file=sys.stderr)
        return 1
    if argv is None:
        argv = sys.argv[1:]
    try:
        _launch(list(argv))
    except SystemExit as stop:
        return _exit_status(stop)
    return 0


def _exit_status(stop: SystemExit) -> int:
    """Returns the status that Python would exit with. Any code but a number or `None` means failure."""
    if stop.code is None:
        return 0
    if isinstance(stop.code, int):
        return stop.code
    return 1


def _launch(typed_arguments: list[str]) -> None:
    """Has Hydra compose the config and run the stage: once, or for each job of a sweep."""
    import hydra
    from omegaconf.errors import OmegaConfBaseException

    from jaggraph._apps.train.command_line import prepare

    bad_input = (ValueError, OSError, OmegaConfBaseException)
    with _reported_briefly(*bad_input):
        command = prepare(typed_arguments)

    def task(config: Any) -> None:
        # Imported here, so that --help and --cfg do not wait for torch.
        from lightning.fabric.utilities.exceptions import MisconfigurationException

        from jaggraph._apps.train.stages import run

        # Lightning starts the other ranks from sys.argv, and they need what the user typed.
        with quiet(), _as_argv(typed_arguments), _reported_briefly(*bad_input, MisconfigurationException):
            run(config, command.storage_options)

    # Python 3.14 checks that each help text is a string, and one of Hydra 1.3's is not.
    without_help_check = patch.object(argparse.ArgumentParser, "_check_help", lambda *_: None, create=True)
    with _as_argv(command.arguments), without_help_check:
        decorate = hydra.main(config_path="pkg://jaggraph.configs", config_name="train", version_base="1.3")
        application = decorate(task)
        application()


@contextmanager
def _as_argv(arguments: list[str]) -> Iterator[None]:
    """Puts `arguments` in `sys.argv`, after the program's name, for as long as the block runs."""
    original = sys.argv
    sys.argv = [original[0], *arguments]
    try:
        yield
    finally:
        sys.argv = original


@contextmanager
def _reported_briefly(*error_types: type[Exception]) -> Iterator[None]:
    """Turns those errors into one message and exit status 1. HYDRA_FULL_ERROR=1 keeps the traceback."""
    try:
        yield
    except error_types as error:
        if os.environ.get("HYDRA_FULL_ERROR") == "1":
            raise
        print(f"jaggraph-train: {without_secrets(str(error))}", file=sys.stderr)
        raise SystemExit(1) from None
