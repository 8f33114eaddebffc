"""The entry point of `jaggraph-train`."""

import argparse
import os
import sys
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from importlib.util import find_spec
from typing import Any
from unittest.mock import patch

from jaggraph._apps.train.quiet import quiet
from jaggraph._errors import needs_extra
from jaggraph._files.secrets import without_secrets


def main(argv: Sequence[str] | None = None) -> int:
    """Runs the application and returns the exit status."""
    if find_spec("hydra") is None:
        print(needs_extra("jaggraph-train", "hydra"), file=sys.stderr)
        return 1
    try:
        _launch(list(sys.argv[1:] if argv is None else argv))
    except SystemExit as stop:
        return stop.code if isinstance(stop.code, int) else int(stop.code is not None)
    return 0


def _launch(arguments: list[str]) -> None:
    import hydra
    from omegaconf.errors import OmegaConfBaseException

    from jaggraph._apps.train.command_line import prepare

    with _reported(ValueError, OSError, OmegaConfBaseException):
        command = prepare(arguments)

    def task(config: Any) -> None:
        # Imported here, so that --help and --cfg do not wait for torch.
        from lightning.fabric.utilities.exceptions import MisconfigurationException

        from jaggraph._apps.train.stages import run

        # Lightning starts the other ranks from sys.argv, and they need what the user typed.
        with (
            quiet(),
            _arguments(arguments),
            _reported(ValueError, OSError, OmegaConfBaseException, MisconfigurationException),
        ):
            run(config, command.storage_options)

    # Python 3.14 checks that each help text is a string, and one of Hydra 1.3's is not.
    unchecked = patch.object(argparse.ArgumentParser, "_check_help", lambda *_: None, create=True)
    with _arguments(command.arguments), unchecked:
        hydra.main("pkg://jaggraph.configs", "train", version_base="1.3")(task)()


@contextmanager
def _arguments(arguments: list[str]) -> Iterator[None]:
    before, sys.argv = sys.argv, [sys.argv[0], *arguments]
    try:
        yield
    finally:
        sys.argv = before


@contextmanager
def _reported(*kinds: type[Exception]) -> Iterator[None]:
    """Turns bad input into one message and exit status 1. HYDRA_FULL_ERROR=1 keeps the traceback."""
    try:
        yield
    except kinds as error:
        if os.environ.get("HYDRA_FULL_ERROR") == "1":
            raise
        print(f"jaggraph-train: {without_secrets(str(error))}", file=sys.stderr)
        raise SystemExit(1) from None
