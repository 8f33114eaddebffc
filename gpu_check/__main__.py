"""Runs jaggraph's CUDA path on this machine's GPUs, checks the results, and prints a table."""

import argparse
import json
import multiprocessing
import os
import sys
import tempfile
import time
from itertools import product
from pathlib import Path

from gpu_check.processes import Result, Step, run

TOTAL = 465  # seconds for all steps
LONGEST = 150  # seconds for any step but the last
RESERVED = 18  # seconds that a step must leave for each later one


def steps(device: str, ranks: int, folder: Path) -> list[Step]:
    found = [Step("edges equal the CPU's", "gpu_check.edges:run", {"device": device})]
    for layout, precision, on_device in product(
        ("graphs", "dense"), ("32-true", "bf16-mixed"), (False, True)
    ):
        title = f"fit, resume, predict: {layout}, {precision}{', on_device' if on_device else ''}"
        arguments = {"layout": layout, "precision": precision, "on_device": on_device}
        arguments |= {"device": device, "ranks": ranks, "folder": folder}
        found.append(Step(title, "gpu_check.training:run", arguments, ranks))
    for width in (2, 64):
        found.append(
            Step(f"kNN speed, {width} coordinates", "gpu_check.speed:knn", {"device": device, "width": width})
        )
    found.append(Step("training speed", "gpu_check.speed:training", {"device": device, "folder": folder}))
    # Last, because it compiles the most kernels and so takes whatever time is left.
    found.append(Step("the suite's CUDA tests", "gpu_check.suite:run", {"device": device}))
    return found


def context(rehearse: bool) -> multiprocessing.context.BaseContext:
    """A rehearsal imports the libraries once and forks. CUDA does not survive a fork."""
    if not rehearse:
        return multiprocessing.get_context("spawn")
    multiprocessing.set_forkserver_preload(["jaggraph.models", "torch._dynamo"])
    return multiprocessing.get_context("forkserver")


def check(rehearse: bool, only: str, folder: Path, logs: Path) -> bool:
    """Whether every step passed."""
    deadline, processes = time.monotonic() + TOTAL, context(rehearse)
    result = run(Step("machine", "gpu_check.machine:describe"), processes, logs / "machine", LONGEST)
    if result.status != "ok":
        sys.exit(f"gpu-check cannot start: {result.detail}")
    machine = json.loads(result.detail)
    print(machine["versions"])
    if rehearse:
        device, ranks = "cpu", 2
        print("Rehearsal on the CPU, with gloo and two processes. It shows nothing about a GPU.")
    elif machine["cards"]:
        device, ranks = "cuda", len(machine["cards"])
        print("NCCL on", ", ".join(machine["cards"]))
    else:
        sys.exit("No GPU: torch finds no CUDA device. ARGS=--rehearse runs the same steps on the CPU.")

    chosen = [step for step in steps(device, ranks, folder) if only in step.title]
    if not chosen:
        sys.exit(f'No step has "{only}" in its title.')
    print(f"\n| {'Step':52} | Result  | Seconds | Detail |\n|---|---|---|---|", flush=True)
    results: list[Result] = []
    for number, step in enumerate(chosen, 1):
        start = time.monotonic()
        seconds = deadline - start
        if later := len(chosen) - number:
            seconds = min(LONGEST, seconds - RESERVED * later)
        # A rehearsal may share its cores with other work, so only a hang should stop it.
        result = run(step, processes, logs / f"step{number}", 600 if rehearse else seconds)
        results.append(result)
        took = time.monotonic() - start
        print(f"| {step.title:52} | {result.status:7} | {took:7.0f} | {result.detail} |", flush=True)

    for number, (step, result) in enumerate(zip(chosen, results, strict=True), 1):
        if result.status == "FAILED":
            for log in sorted(logs.glob(f"step{number}/*.log")):
                print(f"\n{step.title}: the end of {log}", file=sys.stderr)
                print(*log.read_text(errors="replace").splitlines()[-15:], sep="\n", file=sys.stderr)
    failed = [step.title for step, r in zip(chosen, results, strict=True) if r.status in ("FAILED", "SLOW")]
    print(f"\nNot passed: {'; '.join(failed)}" if failed else "\nNo step failed.")
    print(f"Logs: {logs}")
    return not failed


def main() -> None:
    parser = argparse.ArgumentParser("python -m gpu_check", description=__doc__)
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
        os.environ.setdefault("OMP_NUM_THREADS", "1")
        sys.exit(0 if check(options.rehearse, options.only, Path(folder), logs) else 1)


if __name__ == "__main__":
    main()
