"""The two speed targets. A rehearsal measures on less data and holds the figures to nothing."""

from functools import partial
from pathlib import Path

import numpy as np
import torch

from benchmarks import jets
from benchmarks.overlap import training_share
from benchmarks.timing import rates
from jaggraph import knn_graph
from tests.gpu_check.processes import Result

K = 16


def knn(device: str, width: int) -> Result:
    """kNN on 512 jets, beside `cdist` + `topk` on the same jets, which are padded beforehand."""
    rng = np.random.default_rng(0)
    sizes = torch.from_numpy(rng.gamma(9, 55 / 9, 512).round().clip(K + 1, 150).astype(np.int64))
    ptr = torch.nn.functional.pad(sizes.cumsum(0), (1, 0))
    pos = torch.from_numpy(rng.normal(0, 0.2, (int(ptr[-1]), width)).astype(np.float32)).to(device)
    real = (torch.arange(int(sizes.max())) < sizes[:, None]).to(device)
    # Padding that lies far away needs no masking pass.
    padded = pos.new_full((*real.shape, width), 100.0)
    padded[real] = pos

    def ours():
        return knn_graph(pos, K, ptr=ptr)

    def theirs():
        return torch.cdist(padded, padded).topk(K + 1, largest=False)

    neighbors, centres = ours()
    distances = (pos[neighbors] - pos[centres]).norm(dim=1).view(-1, K)
    # cdist multiplies matrices, which loses digits. Its nearest point is the centre itself.
    torch.testing.assert_close(distances, theirs().values[real][:, 1:], rtol=0, atol=2e-3)

    def timed(search, calls: int) -> int:
        for _ in range(calls):
            search()
        if device == "cuda":
            torch.cuda.synchronize()
        return calls

    calls, repeats = (50, 7) if device == "cuda" else (1, 1)
    found = rates({"ours": partial(timed, ours, calls), "theirs": partial(timed, theirs, calls)}, repeats)
    ratio = found["ours"] / found["theirs"]
    return _judged(device, ratio, 5, f"{1000 / found['ours']:.2f} ms, {ratio:.1f}x cdist + topk")


def training(device: str, folder: Path) -> Result:
    """EdgeConv's rate when it trains from Parquet, as a share of its rate on batches already on the card."""
    files, rows = (8, 100_000) if device == "cuda" else (2, jets.BATCH // 2)
    share = training_share(jets.files(folder, files, rows), torch.device(device), repeats=1)
    return _judged(device, share, 0.9, f"{share:.2f} of the preloaded rate")


def _judged(device: str, figure: float, target: float, text: str) -> Result:
    if device != "cuda":
        return Result("ok", f"{text} (no target on the CPU)")
    return Result("ok" if figure >= target else "SLOW", f"{text} (target {target})")
