"""Small inputs that reductions get wrong, each on every schedule and in both forms."""

import pytest
import torch

from tests.harness.depth import DEEP
from tests.reductions.checks import SCHEDULES, assert_equal, check_against_torch, on_kernel
from truefold import reductions
from truefold.kernelgen.tiling import forcing

nan, inf = torch.nan, torch.inf
BLOCK = 16


@pytest.fixture(params=SCHEDULES)
def run(request, kernel_device, form):
    """Reduces two copies of a row, in the schedule that the test is named for."""

    def run(name, row, dtype=torch.float32, first=False):
        x = torch.as_tensor(row, dtype=dtype).to(kernel_device).repeat(2, 1)
        too_long = request.param == "unrolled" and len(row) > 8
        found = on_kernel(
            getattr(reductions, name), x, 1, schedule=None if too_long else request.param
        )
        copy = 0 if first else 1
        return found[copy] if isinstance(found, torch.Tensor) else [each[copy] for each in found]

    with forcing.forced(request.param, BLOCK):
        yield run


def test_the_first_of_the_tied_wins(run):
    assert run("argmax", [1, 5, 5, 0]) == 1
    assert run("argmax", [-0.0, 0.0]) == run("argmin", [0.0, -0.0]) == 0
    # In a loop, lane 0 holds the later of these two.
    assert run("argmax", [9 * (i in (5, BLOCK)) for i in range(5 * BLOCK)]) == 5


def test_the_first_nan_wins_in_both_directions(run):
    assert run("argmax", [nan, inf]) == 0
    assert run("argmin", [0, nan, nan]) == 1
    assert run("argmax", [nan if i in (7, 2 * BLOCK) else inf for i in range(3 * BLOCK)]) == 7
    assert run("amax", [1, nan, 3]).isnan()


def test_padding_never_wins(run):
    assert run("argmax", [-inf] * 7) == run("argmin", [inf] * 37) == 0
    # A row that starts aligned and ends ragged, whose last element is taken apart from the rest.
    assert run("argmax", [-inf] * 37, first=True) == 0
    assert run("max", [-128] * 37, torch.int8) == [-128, 0]
    assert run("min", [2**63 - 1] * 5, torch.int64) == [2**63 - 1, 0]


def test_a_value_comes_back_bit_for_bit(run):
    value, index = run("max", [-1, -0.0, 0.0])
    assert value.signbit() and index == 1
    assert run("max", [2**53, 2**53 + 1, 2**53], torch.int64) == [2**53 + 1, 1]
    assert run("max", [0, 1e-42, 0])[1] == 1


def test_bools(run):
    assert run("max", [False, True, True], torch.bool) == [True, 1]
    assert run("any", [False, True], torch.bool) and not run("all", [False, True], torch.bool)


def test_a_large_mean_does_not_swallow_the_variance(run):
    row = 1e6 + torch.randn(99, generator=torch.Generator().manual_seed(0))
    assert run("var", row).item() == pytest.approx(row.double().var().item(), rel=1e-6)
    for value in (0.1, -1e6 / 3, 3e20):
        assert run("var_mean", [value] * 37) == [0, torch.tensor(value)]


def test_logsumexp_and_softmax_of_infinities(run):
    assert run("logsumexp", [-inf] * 37) == -inf
    assert run("logsumexp", [1000, inf, -inf]) == inf
    assert run("softmax", [0, -inf, 0]).tolist() == [0.5, 0, 0.5]
    assert run("softmax", [0, inf]).isnan().all() and run("softmax", [-inf, -inf]).isnan().all()


def test_fp64_is_not_rounded_to_fp32(run):
    assert run("mean", [1 + 2**-40] * 3, torch.float64) == 1 + 2**-40


def test_an_index_is_logical(kernel_device, form):
    x = torch.tensor([[1, 0], [-1, 0.5]], device=kernel_device)
    assert on_kernel(reductions.argmin, x.t() + 0.5) == 1
    assert on_kernel(reductions.argmax, torch.eye(2, device=kernel_device).flip(0).t()) == 1


@pytest.mark.parametrize("forced", SCHEDULES)
@pytest.mark.parametrize("size", [8, 10, 144, 1028])
def test_squares_drawn_from_three_values(kernel_device, form, forced, size):
    if size > (144 if DEEP else 10) and kernel_device.type == "cpu":
        pytest.skip("too large for the interpreter")
    x = torch.randint(3, (size, size), device=kernel_device).float()
    x = x[:12] if kernel_device.type == "cpu" else x
    with forcing.forced(forced, 64):
        expected = None if forced == "unrolled" and size > 8 else forced
        check_against_torch("argmax", x, 1, schedule=expected)
        assert_equal(on_kernel(reductions.argmin, x.t(), 0), x.argmin(1))
