"""Launching: through the driver on a GPU, and in the interpreter without one."""

import ctypes
import dataclasses
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch

from truefold import compat
from truefold.compat import compiler, driver, launcher, routes
from truefold.compat.kernel import KernelSource, Param


def source(body, **params):
    lines = "".join(f"    {line}\n" for line in body.splitlines())
    text = f"@triton.jit\ndef kernel({', '.join(params)}):\n{lines}"
    return KernelSource("kernel", text, tuple(Param(*pair) for pair in params.items()))


ADD = source(
    "i = tl.program_id(0) * 8 + tl.arange(0, 8)\ntl.store(y + i, tl.load(x + i) + n)",
    x="*i64",
    y="*i64",
    n="i64",
)


def add(x, n, kernel=None):
    y = torch.empty_like(x)
    (kernel or routes.load(ADD, x.device)).launch(
        (len(x) // 8, 1, 1), x.data_ptr(), y.data_ptr(), n
    )
    return y


def test_every_type_of_argument_arrives_whole(kernel_device):
    stores = "\n".join(f"tl.store(y + {i}, {n}.to(tl.float64))" for i, n in enumerate("abcd"))
    kernel = routes.load(
        source(stores, a="i32", y="*fp64", b="fp32", c="i64", d="fp64"), kernel_device
    )
    first, second = torch.zeros(2, 4, dtype=torch.float64, device=kernel_device)
    kernel.launch((1, 1, 1), -7, first.data_ptr(), 0.5, 2**40, 0.1)
    kernel.bind((1, 1, 1), 0.5, 2**40, 0.1)(-7, second.data_ptr())
    assert first.tolist() == second.tolist() == [-7, 0.5, 2**40, 0.1]


def test_an_empty_grid_runs_nothing(kernel_device):
    assert add(torch.arange(0, device=kernel_device), 1).tolist() == []


def test_bf16_rounds_to_nearest_even(kernel_device):
    x = torch.tensor([0.9999, 1.00390625, 1.01171875, 3.4e38, 1e-40, -0.0, torch.nan, -1.7])
    x = x.to(kernel_device)
    y = torch.empty_like(x, dtype=torch.bfloat16)
    body = "i = tl.arange(0, 8)\ntl.store(y + i, tl.load(x + i).to(tl.bfloat16))"
    kernel = routes.load(source(body, x="*fp32", y="*bf16"), kernel_device)
    kernel.launch((1, 1, 1), x.data_ptr(), y.data_ptr())
    torch.testing.assert_close(y, x.bfloat16(), rtol=0, atol=0, equal_nan=True)


def test_max_passes_over_nan_and_libdevice_exists(kernel_device):
    x = torch.tensor([0.25, torch.nan, 0.5, -3], device=kernel_device)
    body = "tl.store(x, libdevice.tanh(tl.max(tl.load(x + tl.arange(0, 4)), 0)))"
    routes.load(source(body, x="*fp32"), kernel_device).launch((1, 1, 1), x.data_ptr())
    assert x[0].item() == pytest.approx(0.46211716)


def test_the_interpreter_checks_alignment_and_leaves_triton_as_it_was(interpreter):
    import triton.language as tl

    before, x = dict(vars(tl)), torch.arange(9)
    assert add(x[:8], 1).tolist() == list(range(1, 9))
    assert all(getattr(tl, name) is value for name, value in before.items())
    aligned = dataclasses.replace(ADD, params=(Param("x", "*i64", True), *ADD.params[1:]))
    with pytest.raises(ValueError, match="x is declared divisible by 16"):
        add(x[1:], 1, routes.load(aligned, x.device))


def test_routes_say_why(monkeypatch):
    monkeypatch.delenv("TRITON_INTERPRET", raising=False)
    assert routes.choose(torch.device("meta")) == ("aten", "there are no kernels for meta tensors")
    assert "TRITON_INTERPRET is not 1" in routes.choose(torch.device("cpu")).reason
    monkeypatch.setenv("TRITON_INTERPRET", "1")
    expected = "interpreter" if compat.features().interpreter else "aten"
    assert routes.choose(torch.device("cpu")).name == expected
    with compat.override(triton=False) as flags:
        assert routes.choose(torch.device("cuda", 0)) == ("aten", flags.triton_problem)


@pytest.mark.gpu
def test_ptx_for_an_older_card_runs():
    kernel = launcher.CudaKernel(compiler.compile_kernel(ADD, "sm_80"), 0)
    assert add(torch.arange(8, device="cuda"), 2, kernel).tolist() == list(range(2, 10))


@pytest.mark.gpu
def test_it_runs_on_the_current_stream():
    x = torch.zeros(8, dtype=torch.int64, device="cuda")
    add(x, 0)
    torch.cuda.synchronize()
    with torch.cuda.stream(torch.cuda.Stream()):
        torch.cuda._sleep(100_000_000)  # A launch on any other stream would come before the fill.
        assert add(x.fill_(5), 1).tolist() == [6] * 8


@pytest.mark.gpu
def test_the_driver_is_told_of_a_carveout():
    device, percent = torch.device("cuda"), ctypes.c_int()
    kernel = routes.load(dataclasses.replace(ADD, carveout=32), device)
    driver.call("cuFuncGetAttribute", ctypes.byref(percent), 9, kernel._function)
    total = torch.cuda.get_device_properties(device).shared_memory_per_multiprocessor
    assert percent.value == 100 * (32 << 10) // total


@pytest.mark.gpu
def test_a_kernel_that_follows_sees_all_that_a_slow_leader_wrote():
    body = "i = tl.arange(0, 8)\nfor _ in range(n):\n    i = tl.load(x + i).to(tl.int32)\n"
    slow = source(body + "tl.store(y + i, i + 1)", x="*i64", y="*i64", n="i32")
    x = torch.arange(8, device="cuda")
    leader = routes.load(dataclasses.replace(slow, leads=True), x.device)
    follower = routes.load(dataclasses.replace(ADD, follows=True), x.device)

    def both():
        y = torch.zeros_like(x)
        leader.launch((1, 1, 1), x.data_ptr(), y.data_ptr(), 100_000)
        return add(y, 1, follower)

    with torch.cuda.graph(graph := torch.cuda.CUDAGraph()):
        replayed = both()
    graph.replay()
    assert both().tolist() == replayed.tolist() == list(range(2, 10))


@pytest.mark.gpu
def test_threads_with_no_context_share_a_kernel():
    x = torch.zeros(8, dtype=torch.int64, device="cuda")
    y = torch.zeros(800, 8, dtype=torch.int64, device="cuda")
    bound = routes.load(ADD, x.device).bind((1, 1, 1))
    with ThreadPoolExecutor(8) as pool:
        list(pool.map(lambda n: bound(x.data_ptr(), y.data_ptr() + 64 * n, n), range(800)))
    assert y[:, 3].tolist() == list(range(800))


@pytest.mark.gpu
def test_it_runs_on_autograds_thread():
    x, seen = torch.arange(8, device="cuda"), []
    leaf = torch.ones(1, device="cuda", requires_grad=True)
    leaf.register_hook(lambda grad: seen.append(add(x, 3)))
    (leaf * 2).backward()
    assert seen[0].tolist() == list(range(3, 11))


@pytest.mark.gpu
def test_a_graph_captures_even_a_first_launch():
    x, graph = torch.arange(8, device="cuda"), torch.cuda.CUDAGraph()
    unseen = dataclasses.replace(ADD, text=ADD.text.replace("+ n", "- n"))
    with torch.cuda.graph(graph):
        y = add(x, 1, routes.load(unseen, x.device))
    x.fill_(10)
    graph.replay()
    assert y.tolist() == [9] * 8


@pytest.mark.gpu
def test_driver_failures_are_errors():
    x = torch.arange(8, device="cuda")
    with pytest.raises(driver.DriverError, match=r"launching kernel.*CUDA_ERROR_INVALID_VALUE"):
        routes.load(ADD, x.device).launch((1, 100_000, 1), x.data_ptr(), x.data_ptr(), 0)
    binary = compiler.compile_kernel(ADD, launcher.device_arch(0))
    with pytest.raises(driver.DriverError, match="cuModuleGetFunction"):
        launcher.CudaKernel(dataclasses.replace(binary, entry="absent"), 0)
    assert add(x, 1).tolist() == list(range(1, 9))


@pytest.mark.gpu
def test_it_runs_on_the_tensors_device():
    if torch.cuda.device_count() < 2:
        pytest.skip("needs two GPUs")
    assert add(torch.arange(8, device="cuda:1"), 1).tolist() == list(range(1, 9))
    assert torch.cuda.current_device() == 0
