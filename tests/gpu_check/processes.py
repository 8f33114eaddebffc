"""Runs a step in processes of its own, so that its crash or hang cannot stop the other steps."""

import faulthandler
import os
import signal
import socket
import sys
import time
import traceback
from contextlib import suppress
from dataclasses import dataclass, field
from importlib import import_module
from multiprocessing.connection import wait
from pathlib import Path
from typing import Any, NamedTuple, Self


class Result(NamedTuple):
    """A row of the table. `status` is "ok", "skipped", "SLOW" or "FAILED"."""

    status: str
    detail: str


@dataclass(frozen=True)
class Step:
    """A call of `function`, written "module:name", in each of `ranks` processes. It returns a `Result`."""

    title: str
    function: str
    arguments: dict[str, Any] = field(default_factory=dict)
    ranks: int = 1


class Running:
    """A step that has been started. Leaving its `with` block ends any rank that is still there.

    `context` is a `multiprocessing` context. Each rank's output goes to a file in the new folder `logs`.
    """

    def __init__(self, step: Step, context: Any, logs: Path) -> None:
        logs.mkdir(parents=True)
        self.step, self.logs, self._started, port = step, logs, time.time(), _free_port()
        self._ranks = {
            r: context.Process(target=_rank, args=(step, r, port, logs)) for r in range(step.ranks)
        }
        for process in self._ranks.values():
            process.start()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        while self._ranks:
            _kill(self._ranks.popitem()[1])

    def result(self, deadline: float) -> Result:
        """Rank 0's result, or a failure as soon as any rank fails or `time.monotonic()` passes `deadline`."""
        with self:
            while self._ranks:
                sentinels = {process.sentinel: rank for rank, process in self._ranks.items()}
                ended = wait(list(sentinels), max(deadline - time.monotonic(), 0))
                if not ended:
                    for process in self._ranks.values():
                        os.kill(process.pid, signal.SIGUSR1)  # logs where each thread is stuck
                    time.sleep(0.5)
                    return Result("FAILED", "ran out of time")
                for rank in (sentinels[each] for each in ended):
                    process, error = self._ranks.pop(rank), self.logs / f"rank{rank}.error"
                    process.join()
                    if process.exitcode:
                        reason = error.read_text() if error.exists() else f"exit code {process.exitcode}"
                        return Result("FAILED", f"rank {rank}: {reason}")
        return Result(*(self.logs / "rank0.result").read_text().split(" ", 1))

    @property
    def seconds(self) -> float:
        """From the start until a rank last wrote something."""
        return max(path.stat().st_mtime for path in [self.logs, *self.logs.iterdir()]) - self._started


def _free_port() -> int:
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        return probe.getsockname()[1]


def _kill(process: Any) -> None:
    """Ends a rank and whatever it started, such as a compiler."""
    with suppress(ProcessLookupError):
        os.killpg(process.pid, signal.SIGKILL)
    process.kill()
    process.join(10)


def _rank(step: Step, rank: int, port: int, logs: Path) -> None:
    os.setsid()
    with open(logs / f"rank{rank}.log", "w") as log:
        os.dup2(log.fileno(), 1)
        os.dup2(log.fileno(), 2)
    # With these set, Lightning joins the other ranks and starts none itself.
    os.environ |= {"LOCAL_RANK": str(rank), "MASTER_ADDR": "127.0.0.1", "MASTER_PORT": str(port)}
    faulthandler.enable()
    faulthandler.register(signal.SIGUSR1)
    try:
        module, name = step.function.split(":")
        result = getattr(import_module(module), name)(**step.arguments)
    except Exception as error:
        traceback.print_exc()
        (logs / f"rank{rank}.error").write_text(" ".join(f"{type(error).__name__}: {error}".split())[:200])
        sys.stdout.flush()
        # An orderly exit could wait for the other ranks.
        os._exit(1)
    (logs / f"rank{rank}.result").write_text(" ".join(result))
