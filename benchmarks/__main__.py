"""Makes the data, checks that the sides agree, and prints medians and ratios."""

import argparse
from pathlib import Path

import pyarrow as pa
import torch

from benchmarks import memory, neighbors, overlap, scale, settings, tensors, throughput
from benchmarks.timing import cores

SUITES = {
    module.__name__.partition(".")[2]: module.run
    for module in (throughput, neighbors, settings, scale, overlap, tensors, memory)
}


def main() -> None:
    parser = argparse.ArgumentParser("python -m benchmarks", description=__doc__)
    parser.add_argument(
        "suites", nargs="*", metavar="SUITE", help=f"any of {', '.join(SUITES)}; by default all"
    )
    parser.add_argument("--repeats", type=int, default=5)
    parser.add_argument(
        "--data", type=Path, default=Path(__file__).with_name("data"), help="takes about 8 GB"
    )
    parser.add_argument("--plot", type=Path, help="where to save a picture of the throughput")
    arguments = parser.parse_args()
    for name in set(arguments.suites) - SUITES.keys():
        parser.error(f"there is no suite {name}")
    arguments.data.mkdir(parents=True, exist_ok=True)
    torch.set_num_threads(1)
    pa.set_cpu_count(1)
    with cores(1):
        for name in arguments.suites or SUITES:
            more = [arguments.plot] if name == "throughput" else []
            SUITES[name](arguments.data, arguments.repeats, *more)


main()
