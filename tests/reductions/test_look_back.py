"""Scans whose programs hand on their states by look-back. Only a GPU can show a race."""

import functools

import pytest
import torch

from tests.reductions.checks import assert_equal, on_kernel
from tests.reductions.scans import check, data, gradient, looking_back, recurrence
from truefold import compat, reductions

pytestmark = pytest.mark.skipif(not compat.features().tl_scan, reason="needs tl.associative_scan")

SCHEDULE = "look_back_scan"


def walk(a, b, reverse=False):
    return recurrence.scan((a, b), -1, reverse=reverse)


def signed_walk(shape, device, seed=0):
    """Factors of 1 and -1, small terms, and their recurrence, which any other order would miss."""
    a = torch.where(data("cumsum", shape, torch.float32, device, seed) > -1, 1.0, -1.0)
    b = data("cummax", shape, torch.float32, device, seed + 1)
    signs = a.cumprod(-1)
    return a, b, signs * (signs * b).cumsum(-1)


@pytest.mark.parametrize(
    ("name", "dtype", "shape"),
    [
        ("cumsum", torch.float32, (133,)),  # Into a third window.
        ("cumprod", torch.int64, (68,)),
        ("cummax", torch.float64, (2, 9)),
        ("cummin", torch.bool, (9,)),
        ("logcumsumexp", torch.bfloat16, (2, 2, 6)),
    ],
    ids=str,
)
def test_states_of_each_type(kernel_device, name, dtype, shape):
    with looking_back(2):
        check(name, data(name, shape, dtype, kernel_device), -1, SCHEDULE)


@pytest.mark.parametrize("reverse", [False, True])
def test_the_order_is_kept_across_windows(kernel_device, reverse):
    a, b, expected = (
        each.flip(-1) if reverse else each for each in signed_walk((70,), kernel_device)
    )
    with looking_back(2):
        found = on_kernel(walk, a, b, reverse=reverse, schedule=SCHEDULE)
    assert_equal(found, expected)


def test_a_scan_of_a_scan_is_one_kernel(kernel_device):
    x, twice = (
        data("cummax", (2, 14), torch.float32, kernel_device),
        lambda x: x.cumsum(1).cumsum(1),
    )
    with looking_back(4):
        assert_equal(on_kernel(reductions.fuse(twice), x, schedule=SCHEDULE), twice(x))
        kernels = reductions.inspection.kernels_of(reductions.fuse(twice), x)
    assert [each.name for each in kernels[:-1]] == ["clear_slots"]


def test_a_gradient_of_several_scans(kernel_device):
    x = data("cumprod", (22,), torch.float32, kernel_device)
    with looking_back(4):
        ours = gradient(functools.partial(reductions.cumprod, dim=0), x, x)
    torch.testing.assert_close(ours, gradient(functools.partial(torch.cumprod, dim=0), x, x))


@pytest.mark.gpu
@pytest.mark.parametrize("shape", [(1 << 24,), (5, 3_000_001)], ids=str)
def test_no_state_is_stale_or_torn_while_other_streams_compete(shape):
    """The inputs take turns, so what the last call left in the scratch is always wrong."""
    walks = [signed_walk(shape, "cuda", seed) for seed in (0, 2)]
    # Both halves of these sums change from split to split.
    wide = [b.long() * (2**40 + 12345) for _, b, _ in walks]
    sums = [each.cumsum(-1) for each in wide]
    on_kernel(walk, *walks[0][:2], schedule=SCHEDULE)
    on_kernel(reductions.cumsum, wide[0], -1, schedule=SCHEDULE)
    streams, matrix = [torch.cuda.Stream() for _ in range(3)], torch.ones(2048, 2048, device="cuda")
    wrong = torch.zeros(2, dtype=torch.bool, device="cuda")
    torch.cuda.synchronize()
    for turn in range(100):
        a, b, expected = walks[turn % 2]
        with torch.cuda.stream(streams[0]):
            wrong[0] |= (walk(a, b) != expected).any()
        with torch.cuda.stream(streams[1]):
            wrong[1] |= (reductions.cumsum(wide[turn % 2], -1) != sums[turn % 2]).any()
        with torch.cuda.stream(streams[2]):
            matrix @ matrix
    torch.cuda.synchronize()
    assert wrong.tolist() == [False, False]


@pytest.mark.gpu
def test_far_more_programs_than_can_run_at_once():
    a, b, expected = signed_walk((1 << 22,), "cuda")
    with looking_back(32):
        assert_equal(on_kernel(walk, a, b, schedule=SCHEDULE), expected)


@pytest.mark.gpu
def test_a_cuda_graph_gives_the_same_bits_for_each_new_input():
    inputs = [data("cumsum", (1 << 24,), torch.float32, "cuda", seed) for seed in (0, 1)]
    firsts = [on_kernel(reductions.cumsum, each, 0, schedule=SCHEDULE) for each in inputs]
    x = torch.empty_like(inputs[0])
    with torch.cuda.graph(graph := torch.cuda.CUDAGraph()):
        replayed = reductions.cumsum(x, 0)
    for turn in range(50):
        x.copy_(inputs[turn % 2])
        graph.replay()
        assert torch.equal(replayed, firsts[turn % 2])
