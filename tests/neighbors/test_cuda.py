import os
import subprocess
import sys
from collections import defaultdict
from pathlib import Path
from unittest.mock import Mock

import numpy as np
import pytest
import torch
from packaging.version import Version

from jaggraph import knn_graph
from jaggraph._neighbors import connect, connections, cuda, portable
from jaggraph._neighbors.problems import plan, too_many_edges
from tests.gpu_check.__main__ import Check, main
from tests.neighbors.reference import check, random_problem

needs_gpu = pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a CUDA device")


def test_the_interpreted_kernel_matches_brute_force():
    triton = pytest.importorskip("triton")
    if Version(triton.__version__) < Version("3.7") and Version(np.__version__) >= Version("2.5"):
        pytest.skip("this Triton's interpreter turns arrays into scalars, which this NumPy refuses")
    # Triton chooses between compiling and interpreting when it is imported.
    subprocess.run(
        [sys.executable, "-W", "ignore", "-m", "tests.neighbors.interpreted"],
        env=os.environ | {"TRITON_INTERPRET": "1"},
        cwd=Path(__file__).parents[2],
        check=True,
    )


@pytest.mark.parametrize(
    ("dtype", "radius", "period"), [(torch.float32, None, None), (torch.float64, 1.0, [None, 2.0])]
)
def test_every_launch_compiles_for_an_h100_with_no_fused_arithmetic(dtype, radius, period, monkeypatch):
    triton = pytest.importorskip("triton")
    from triton.backends.compiler import GPUTarget

    from jaggraph._neighbors import triton_kernel

    kernel, compiled = triton_kernel.search, []
    pointers = {torch.float32: "*fp32", torch.float64: "*fp64", torch.int64: "*i64"}

    def compile_only(*arguments, **options):
        given = dict(zip(kernel.arg_names, arguments, strict=True))
        constants = {name: value for name, value in given.items() if value is None or name.isupper()}
        signature = {name: pointers[v.dtype] if torch.is_tensor(v) else "i32" for name, v in given.items()}
        source = triton.compiler.ASTSource(
            kernel, signature | dict.fromkeys(constants, "constexpr"), constants
        )
        compiled.append(triton.compile(source, target=GPUTarget("cuda", 90, 32), options=options))
        if given["index"] is None:
            given["counts"].fill_(1)

    monkeypatch.setattr(triton_kernel, "search", defaultdict(lambda: compile_only))
    cuda.find_with_kernel(
        plan(torch.zeros(9, 2, dtype=dtype), [0, 9], k=4, radius=radius, loop=False, period=period)
    )
    assert len(compiled) == (2 if radius else 1)
    for binary in compiled:
        assert binary.asm["cubin"]
        assert "fma." not in binary.asm["ptx"]
        assert ".ftz" not in binary.asm["ptx"]


def test_a_missing_triton_means_the_plain_backend(monkeypatch):
    monkeypatch.setattr(cuda, "find_spec", lambda name: None)
    assert not cuda._has_triton.__wrapped__(torch.device("cuda"))


@pytest.fixture
def kernel(monkeypatch):
    """Passes CPU tensors off as CUDA's, and stands in for the kernel."""
    find = Mock(side_effect=RuntimeError("ptxas failed"))
    monkeypatch.setattr(cuda, "find_with_kernel", find)
    monkeypatch.setattr(torch.Tensor, "is_cpu", False)
    monkeypatch.setattr(torch.Tensor, "is_cuda", True)
    monkeypatch.setattr(cuda, "_has_triton", lambda device: True)
    monkeypatch.setattr(cuda, "_kernel_failed", False)
    monkeypatch.delenv("JAGGRAPH_GPU_SEARCH", raising=False)
    return find


def nearest():
    return knn_graph(torch.tensor([0.0, 1.0, 3.0]), 1)[0].tolist()


@pytest.mark.parametrize("error", [RuntimeError("no C compiler"), ValueError("bad type"), ImportError("old")])
def test_a_kernel_that_fails_gives_way_to_the_portable_search_with_one_warning(kernel, error):
    kernel.side_effect = error
    with pytest.warns(UserWarning, match="Triton kernel failed.*JAGGRAPH_GPU_SEARCH") as warned:
        assert nearest() == nearest() == [1, 0, 1]
    assert len(warned) == kernel.call_count == 1


@pytest.mark.parametrize("error", [too_many_edges(2**40), torch.OutOfMemoryError()])
def test_a_search_that_is_too_large_is_not_blamed_on_the_kernel(kernel, error):
    kernel.side_effect = error
    for _ in range(2):
        with pytest.raises(type(error)):
            nearest()


def test_the_environment_chooses_the_search(kernel, monkeypatch):
    monkeypatch.setenv("JAGGRAPH_GPU_SEARCH", "portable")
    assert nearest() == [1, 0, 1] and not kernel.called
    for choice, message in [("triton", "ptxas failed"), ("fast", 'must be "triton", "portable" or unset')]:
        monkeypatch.setenv("JAGGRAPH_GPU_SEARCH", choice)
        with pytest.raises((RuntimeError, ValueError), match=message):
            nearest()


def test_the_gpu_check_fails_if_the_kernel_does(kernel, monkeypatch, tmp_path):
    monkeypatch.setattr(os, "environ", os.environ | {"JAGGRAPH_GPU_SEARCH": "portable"})
    monkeypatch.setattr(sys, "argv", ["gpu_check", "--logs", str(tmp_path)])
    monkeypatch.setattr(Check, "run", lambda self, folder: nearest())
    with pytest.raises(RuntimeError, match="ptxas failed"):
        main()


def test_no_device_is_asked_for_a_remainder_by_infinity(kernel, monkeypatch):
    fmod = Mock(wraps=torch.fmod)
    monkeypatch.setattr(torch, "fmod", fmod)
    monkeypatch.setenv("JAGGRAPH_GPU_SEARCH", "portable")
    pos = torch.tensor([[100.0, 3.0], [100.5, -3.0], [101.0, 3.0]])
    assert knn_graph(pos, 1, period=[None, 6.0])[0].tolist() == [1, 0, 1]
    assert fmod.called and all(call.args[1].isfinite().all() for call in fmod.call_args_list)


def test_plain_knn_reads_nothing_back_from_the_device():
    # A meta tensor has no values, so any operation that would synchronise raises.
    index = knn_graph(torch.empty(30, 2, device="meta"), 4, ptr=[0, 3, 30], period=[None, "2*pi"])
    assert (index.shape, index.is_meta) == ((2, 3 * 2 + 27 * 4), True)


@needs_gpu
@pytest.mark.parametrize("find", [connections.find, portable.find])
@pytest.mark.parametrize("seed", range(60))
def test_the_gpu_matches_brute_force(find, seed):
    check(find, device="cuda", **random_problem(seed, largest=150))


@needs_gpu
@pytest.mark.parametrize("width", [3, 64, 256])
def test_the_gpu_gives_the_cpus_connections_on_mixed_sizes(width):
    ptr = np.cumsum([0, 40, 0, 3000, 1, 200])
    pos = torch.randn(ptr[-1], width, generator=torch.Generator().manual_seed(0))
    settings = {
        "k": 16,
        "radius": None,
        "loop": True,
        "undirected": True,
        "period": None,
        "attr": ["distance"],
    }
    here, there = connect(pos, ptr, **settings), connect(pos.cuda(), ptr, **settings)
    assert there.index.cpu().equal(here.index)
    assert there.ptr.tolist() == here.ptr.tolist()
    torch.testing.assert_close(there.attr.cpu(), here.attr)


@needs_gpu
def test_knn_with_offsets_on_the_host_does_not_synchronise():
    x = torch.randn(100, 2, device="cuda")
    torch.cuda.set_sync_debug_mode("error")
    try:
        knn_graph(x, 8, ptr=[0, 30, 100], period=[None, "2*pi"])
    finally:
        torch.cuda.set_sync_debug_mode("default")
