"""What only a GPU can show: full sizes, repeatable bits, memory, streams and endurance."""

import random
import resource
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch

from tests.reductions import specimens
from tests.reductions.checks import assert_equal, check_against_torch, on_kernel, tricky
from truefold import reductions
from truefold.reductions.eager import plan_cache

pytestmark = pytest.mark.gpu

SPECIMENS = [each for each in specimens.every_specimen() if each.dtype is not torch.float64]


@pytest.mark.parametrize("specimen", SPECIMENS, ids=str)
def test_specimen(specimen):
    specimen.check()


@pytest.mark.parametrize(
    ("shape", "dim"),
    [
        ((2, 37), 1),
        ((300, 101), 1),
        ((300, 96), 1),
        ((64, 1001), 1),
        ((3, 70001), 1),
        ((9999, 3), 0),
        ((999, 64), 0),
    ],
)
def test_every_thread_measures_a_variance_from_one_anchor(shape, dim):
    x = 1e6 + torch.randn(shape, device="cuda")
    torch.testing.assert_close(on_kernel(reductions.var, x, dim), x.double().var(dim).float())
    constant = x.narrow(dim, 0, 1).div(3).expand(shape).contiguous()
    assert not on_kernel(reductions.var, constant, dim).any()


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float32], ids=str)
@pytest.mark.parametrize(
    ("shape", "dim"),
    [
        *(((9000, length), 1) for length in (31, 33, 77, 601, 1101, 2049)),
        *(((50, 300, width), 1) for width in (8, 21)),
        ((2, 70000, 16), 1),
        ((70000, 16), 0),
        ((1, 70001), 1),
        ((64, 1000), 0),
        ((200, 1000), 0),
        ((70, 40001), 1),
    ],
)
def test_the_tiles_for_odd_and_narrow_shapes(shape, dim, dtype):
    for name in ("argmax", "sum", "var_mean", "softmax"):
        check_against_torch(name, tricky(name, shape, dim, dtype, "cuda"), dim)


def test_more_than_2_31_elements(form):
    x = torch.zeros(2**31 + 2**20 + 5, dtype=torch.int8, device="cuda")
    x[-3] = x[-1] = 7
    assert on_kernel(reductions.argmax, x) == len(x) - 3
    assert on_kernel(reductions.count_nonzero, x.add_(1)) == len(x)
    matrix = x[5:].view(-1, 1024)
    assert on_kernel(reductions.argmax, matrix, 1)[-1] == 1021
    assert on_kernel(reductions.argmax, matrix, 0)[-1] == len(matrix) - 1


@pytest.mark.parametrize("name", ["sum", "var", "logsumexp"])
@pytest.mark.parametrize(
    ("shape", "dim"), [((1 << 24,), 0), ((1 << 16, 256), 0), ((2048, 8191), 1)]
)
def test_long_sums_are_accurate_and_give_the_same_bits(name, shape, dim):
    x = torch.randn(shape, device="cuda") + 1e3
    first = check_against_torch(name, x, dim)
    for _ in range(5):
        assert_equal(getattr(reductions, name)(x, dim), first)


def test_strided_inputs_are_not_copied():
    x = torch.randn(4096, 64, 65, device="cuda")[:, ::2, 1:].permute(2, 0, 1)
    torch.cuda.reset_peak_memory_stats()
    before = torch.cuda.memory_allocated()
    found = on_kernel(reductions.argmax, x)
    assert torch.cuda.max_memory_allocated() - before < x.numel() * 4 / 100
    assert found == x.argmax()


def test_a_call_works_after_running_out_of_memory():
    huge = torch.zeros(1, 64, device="cuda").expand(2**32, 64)
    with pytest.raises(torch.cuda.OutOfMemoryError):
        on_kernel(reductions.softmax, huge, 1)
    assert on_kernel(reductions.softmax, huge[:2], 1).sum() == 2


def test_endurance_from_threads_and_streams():
    """100,000 calls with changing shapes leave every answer right, and memory flat."""
    data = torch.randint(-50, 50, (1 << 18,), device="cuda").float()
    torch.cuda.synchronize()

    def work(seed, calls):
        choose = random.Random(seed)
        with torch.cuda.stream(streams[seed % len(streams)]):
            wrong = torch.zeros((), dtype=torch.bool, device="cuda")
            for _ in range(calls // 10):
                rows, length = choose.randrange(130, 140), choose.randrange(513, 1025)
                x = data[: rows * length].view(rows, length)
                name = choose.choice(["argmax", "sum"])
                found = torch.stack([getattr(reductions, name)(x, 1) for _ in range(10)])
                wrong |= (found != getattr(torch, name)(x, 1)).any()
            return wrong.item()

    def memory_after(calls, first_seed):
        with ThreadPoolExecutor(8) as pool:
            assert not any(pool.map(work, range(first_seed, first_seed + 8), [calls // 8] * 8))
        return torch.cuda.memory_allocated(), resource.getrusage(resource.RUSAGE_SELF).ru_maxrss

    streams = [torch.cuda.Stream() for _ in range(3)]
    device, host = memory_after(40_000, 0)
    assert len(plan_cache.plans) == plan_cache.MAX_PLANS
    device_later, host_later = memory_after(60_000, 8)
    assert device_later == device and host_later - host < 8 << 10  # In kilobytes.
