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
from typing import Any, NamedTuple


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


def run(step: Step, context: Any, logs: Path, seconds: float) -> Result:
    """Rank 0's result, or a failure as soon as any rank fails or `seconds` have passed.

    `context` is a `multiprocessing` context. Each rank's output goes to a file in the new folder `logs`.
    """
    logs.mkdir(parents=True)
    deadline, port = time.monotonic() + seconds, _free_port()
    processes = [context.Process(target=_rank, args=(step, rank, port, logs)) for rank in range(step.ranks)]
    running = {}
    try:
        for rank, process in enumerate(processes):
            process.start()
            running[process.sentinel] = rank
        while running:
            ended = wait(list(running), max(deadline - time.monotonic(), 0))
            if not ended:
                for rank in running.values():
                    os.kill(processes[rank].pid, signal.SIGUSR1)  # logs where each thread is stuck
                time.sleep(0.5)
                return Result("FAILED", f"stopped after {seconds:.0f} s")
            for sentinel in ended:
                rank = running.pop(sentinel)
                processes[rank].join()
                if code := processes[rank].exitcode:
                    error = logs / f"rank{rank}.error"
                    reason = error.read_text() if error.exists() else f"exit code {code}"
                    return Result("FAILED", f"rank {rank}: {reason}")
    finally:
        for rank in running.values():
            _kill(processes[rank])
    return Result(*(logs / "rank0.result").read_text().split(" ", 1))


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
