"""Runs jaggraph's CUDA path on this machine's GPUs, checks the results, and prints a table."""

import argparse
import json
import multiprocessing
import os
import re
import sys
import tempfile
import time
from contextlib import ExitStack
from itertools import product
from pathlib import Path

from tests.gpu_check.processes import Result, Running, Step

CHECKS = 360  # seconds from the start by which the steps that check results must end
TOTAL = 510  # and by which all steps must
LONGEST = 150  # seconds for one step of a series
RESERVED = 20  # seconds that a step must leave for each later one of its series


def checks(device: str, ranks: int, folder: Path) -> list[Step]:
    found = [Step("edges equal the CPU's", "tests.gpu_check.edges:run", {"device": device})]
    found.append(
        Step("packed attention equals padded", "tests.gpu_check.fixed:attention", {"device": device})
    )
    for title, function in (
        ("packed attention in a split", "fixed:attention_in_split"),
        ("padding edges in float16", "fixed:padding_edges"),
        ("capture beside a loader", "workers:capture"),
        ("forked workers", "workers:forked"),
    ):
        found.append(Step(title, f"tests.gpu_check.{function}", {"device": device}))
    for layout, precision, on_device in product(
        ("graphs", "dense"), ("32-true", "bf16-mixed"), (False, True)
    ):
        title = f"fit, resume, predict: {layout}, {precision}{', on_device' if on_device else ''}"
        arguments = {"layout": layout, "precision": precision, "on_device": on_device}
        arguments |= {"device": device, "ranks": ranks, "folder": folder}
        found.append(Step(title, "tests.gpu_check.training:run", arguments, ranks))
    return found


def timings(device: str, folder: Path) -> list[Step]:
    return [
        Step("kNN speed, 2 coordinates", "tests.gpu_check.speed:knn", {"device": device, "width": 2}),
        Step("kNN speed, 64 coordinates", "tests.gpu_check.speed:knn", {"device": device, "width": 64}),
        Step("training speed", "tests.gpu_check.speed:training", {"device": device, "folder": folder}),
        Step(
            "fixed shapes under CUDA graphs",
            "tests.gpu_check.fixed:graphs",
            {"device": device, "folder": folder},
        ),
    ]


class Check:
    """One run of the command."""

    def __init__(self, rehearse: bool, only: str, logs: Path) -> None:
        self.rehearse, self.only, self.logs = rehearse, only, logs
        self.started = time.monotonic()
        self.rows: list[tuple[Running, Result]] = []
        # A rehearsal imports the libraries once and forks. CUDA does not survive a fork.
        self.context = multiprocessing.get_context("forkserver" if rehearse else "spawn")
        self.context.set_forkserver_preload(["jaggraph.models", "torch._dynamo"])

    def run(self, folder: Path) -> bool:
        """Whether every step passed. The steps write their data in `folder`."""
        device, ranks = self._look_at_machine()
        print(f"\n| {'Step':52} | Result  | Seconds | Detail |\n|---|---|---|---|", flush=True)
        suite = Step("the suite's CUDA tests", "tests.gpu_check.suite:run", {"device": device})
        with ExitStack() as stack:
            # These tests spend minutes compiling Triton kernels, so they run beside the other checks.
            beside = stack.enter_context(self._start(suite)) if self.only in suite.title else None
            self._series(checks(device, ranks, folder), self.started + CHECKS)
            if beside:
                self._finish(beside, self.started + CHECKS)
        self._series(timings(device, folder), self.started + TOTAL)
        return self._summarize()

    def _look_at_machine(self) -> tuple[str, int]:
        """Prints what is here, and gives the kind of device and the number of ranks."""
        result = self._start(Step("machine", "tests.gpu_check.machine:describe")).result(
            self.started + CHECKS
        )
        if result.status != "ok":
            sys.exit(f"gpu-check cannot start: {result.detail}")
        machine = json.loads(result.detail)
        print(machine["versions"], flush=True)
        if self.rehearse:
            print("Rehearsal on the CPU, with gloo and two processes. It shows nothing about a GPU.")
            return "cpu", 2
        if not machine["cards"]:
            sys.exit("No GPU: torch finds no CUDA device. ARGS=--rehearse runs the same steps on the CPU.")
        print("NCCL on", ", ".join(machine["cards"]))
        return "cuda", len(machine["cards"])

    def _start(self, step: Step) -> Running:
        return Running(step, self.context, self.logs / re.sub(r"\W+", "-", step.title))

    def _series(self, steps: list[Step], deadline: float) -> None:
        steps = [step for step in steps if self.only in step.title]
        for number, step in enumerate(steps, 1):
            latest = deadline - RESERVED * (len(steps) - number)
            self._finish(self._start(step), min(time.monotonic() + LONGEST, latest))

    def _finish(self, running: Running, deadline: float) -> None:
        # A rehearsal may share its cores with other work, so only a hang should stop it.
        result = running.result(time.monotonic() + 300 if self.rehearse else deadline)
        self.rows.append((running, result))
        cells = f"{running.step.title:52}", f"{result.status:7}", f"{running.seconds:7.0f}", result.detail
        print("|", " | ".join(cells), "|", flush=True)

    def _summarize(self) -> bool:
        if not self.rows:
            sys.exit(f'No step has "{self.only}" in its title.')
        for running, result in self.rows:
            if result.status == "FAILED":
                for log in sorted(running.logs.glob("*.log"))[:2]:
                    print(
                        f"\nThe end of {log}:", *log.read_text(errors="replace").splitlines()[-12:], sep="\n"
                    )
        failed = [running.step.title for running, result in self.rows if result.status in ("FAILED", "SLOW")]
        print(f"\nNot passed: {'; '.join(failed)}" if failed else "\nNo step failed.")
        print(f"Logs: {self.logs}")
        return not failed


def main() -> None:
    parser = argparse.ArgumentParser("python -m tests.gpu_check", description=__doc__)
    parser.add_argument("--rehearse", action="store_true", help="run the same steps on the CPU")
    parser.add_argument("--only", default="", metavar="TEXT", help="run the steps with TEXT in their title")
    parser.add_argument("--logs", type=Path, default="outputs/gpu-check", help="where the logs' folder goes")
    options = parser.parse_args()
    if not __debug__:
        sys.exit("gpu-check uses assert, so run it without -O.")
    options.logs.mkdir(parents=True, exist_ok=True)
    logs = Path(tempfile.mkdtemp(prefix=time.strftime("%Y%m%d-%H%M%S-"), dir=options.logs))
    with tempfile.TemporaryDirectory() as folder:
        os.environ |= {"JAGGRAPH_CACHE": f"{folder}/cache", "PYTHONUNBUFFERED": "1"}
        os.environ |= {"NCCL_SOCKET_IFNAME": "lo", "GLOO_SOCKET_IFNAME": "lo"}
        os.environ["JAGGRAPH_GPU_SEARCH"] = "triton"  # so that a kernel that fails is not replaced
        os.environ.setdefault("OMP_NUM_THREADS", "1")
        sys.exit(0 if Check(options.rehearse, options.only, logs).run(Path(folder)) else 1)


if __name__ == "__main__":
    main()
