"""Makes the data, checks that the sides agree, and prints medians and ratios."""

import argparse
import gc
import time
from importlib import import_module
from pathlib import Path

import pyarrow as pa
import torch

from benchmarks import timing

SUITES = [
    "throughput",
    "wide",
    "workers",
    "peers",
    "formats",
    "tables",
    "explode",
    "logs",
    "windows",
    "masks",
    "functions",
    "own_code",
    "edges",
    "neighbors",
    "crystals",
    "kernels",
    "serving",
    "tensors",
    "overlap",
    "scale",
    "memory",
    "drawing",
    "sorted_rows",
    "growth",
]


def main() -> None:
    parser = argparse.ArgumentParser("python -m benchmarks", description=__doc__)
    parser.add_argument(
        "suites", nargs="*", metavar="SUITE", help=f"any of {', '.join(SUITES)}; by default all"
    )
    parser.add_argument("--repeats", type=int, default=5, help="how many turns each side gets")
    parser.add_argument(
        "--data", type=Path, default=Path(__file__).with_name("data"), help="takes about 14 GB"
    )
    parser.add_argument(
        "--scale", type=float, default=1.0, help="a share of the data, such as 0.02, to try the suites out"
    )
    parser.add_argument("--plot", type=Path, help="where the peers suite saves its chart")
    arguments = parser.parse_args()
    if unknown := set(arguments.suites) - set(SUITES):
        parser.error(f"there is no suite {min(unknown)}")
    if arguments.repeats < 1 or arguments.scale <= 0:
        parser.error("--repeats and --scale must be above zero")
    arguments.data.mkdir(parents=True, exist_ok=True)
    timing.SCALE = arguments.scale
    torch.set_num_threads(1)
    pa.set_cpu_count(1)
    with timing.cores(1):
        for name in arguments.suites or SUITES:
            start, more = time.perf_counter(), [arguments.plot] if name == "peers" else []
            # Imported only when asked for, so that a suite can also run against an older jaggraph.
            suite = import_module(f"benchmarks.{name}")
            gc.freeze()  # or the collection before each side would walk through all the imports
            suite.run(arguments.data, arguments.repeats, *more)
            print(f"\nThe {name} suite took {time.perf_counter() - start:.0f} s.", flush=True)


main()
