"""`define` and `check_laws`."""

import pytest
import torch

from tests.reductions.checks import SCHEDULES, assert_equal, on_kernel
from tests.reductions.examples import last_positive, top2, welford
from truefold import reductions
from truefold.kernelgen.tiling import forcing


def check_all(call, x, dim):
    assert_equal(call(top2, x, dim), x.topk(2, dim).values.unbind(dim))
    torch.testing.assert_close(call(welford, x, dim), x.var(dim))
    index = torch.arange(x.shape[dim], device=x.device)
    expected = torch.where(x.movedim(dim, -1) > 0, index, -1).amax(-1)
    assert_equal(call(last_positive, x, dim), (expected >= 0, expected))


@pytest.mark.parametrize("forced", SCHEDULES)
def test_every_schedule(kernel_device, form, forced):
    x = torch.randn(3, 7 if forced == "unrolled" else 37, device=kernel_device)
    x[0] = -1
    with forcing.forced(forced):
        check_all(lambda *args: on_kernel(*args, schedule=forced), x, 1)


@pytest.mark.parametrize("length", [2, 3, 8, 37])
def test_the_cpu_route(monkeypatch, length):
    monkeypatch.delenv("TRITON_INTERPRET", raising=False)
    x = torch.randn(length, 5)
    assert reductions.explain(top2, x, 0).route == "aten"
    check_all(lambda reduction, *args: reduction(*args), x, 0)
    assert_equal(top2(x[:0], 0), torch.full((2, 5), -torch.inf).unbind())


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.int8, torch.int64])
def test_results_have_the_inputs_type(kernel_device, dtype):
    x = torch.randint(-99, -1, (4, 11), device=kernel_device).to(dtype)
    assert_equal(on_kernel(top2, x, 1), x.double().topk(2).values.to(dtype).unbind(1))


def test_the_index_is_logical_over_several_dims(kernel_device):
    x = torch.zeros(4, 3, 5, device=kernel_device).permute(2, 1, 0)
    x[3, 1, 0] = x[2, 1, 3] = 1
    found = on_kernel(last_positive, x, (0, 2), keepdim=True)[1]
    assert found.tolist() == [[[-1], [12], [-1]]]


def test_gradients(kernel_device):
    x = torch.randn(2, 5, device=kernel_device, dtype=torch.float64, requires_grad=True)
    (found,) = torch.autograd.grad(on_kernel(welford, x, 1).sum(), x)
    torch.testing.assert_close(found, *torch.autograd.grad(x.var(1).sum(), x))
    assert torch.autograd.gradgradcheck(lambda x: welford(x, 1), [x], fast_mode=True)


def test_it_fuses(kernel_device):
    @reductions.fuse
    def margin(x):
        first, second = top2(x.softmax(-1), -1)
        return first - second

    x = torch.randn(3, 9, device=kernel_device)
    best = x.softmax(-1).topk(2).values
    torch.testing.assert_close(on_kernel(margin, x), best[:, 0] - best[:, 1])


def scalar(combine, identity=0.0, lift=lambda x, index: (x,)):
    return reductions.define(
        "mine", identity=(identity,), lift=lift, combine=lambda a, b: (combine(a[0], b[0]),)
    )


@pytest.mark.parametrize("reduction", [top2, welford, last_positive])
def test_lawful_reductions_pass(reduction):
    assert reductions.check_laws(reduction) is None


@pytest.mark.parametrize(
    ("reduction", "law"),
    [
        (scalar(lambda a, b: a - b), "not commutative"),
        (scalar(torch.maximum), "identity changes a state"),
        (scalar(lambda a, b: a + b + (a * b) ** 2), "not associative"),
        (
            reductions.define(
                "mine",
                identity=(-torch.inf, -1),
                lift=lambda x, index: (x, index),
                combine=lambda a, b: (a[0].maximum(b[0]), torch.where(a[0] > b[0], a[1], b[1])),
            ),
            "not commutative",  # Only on a tie.
        ),
    ],
)
def test_a_broken_law_is_named(reduction, law):
    with pytest.raises(AssertionError, match=f"mine: .*{law}.*one side is"):
        reductions.check_laws(reduction)


def test_only_a_defined_reduction_has_laws_to_check():
    with pytest.raises(TypeError, match="takes what define returns"):
        reductions.check_laws(reductions.sum)


@pytest.mark.parametrize(
    ("reduction", "message"),
    [
        (scalar(lambda a, b: (a + b).cumsum(0)), "mine's combine: only pointwise"),
        (scalar(lambda a, b: a + b - a.mean()), "mine's combine: only pointwise"),
        (scalar(lambda a, b: a > b), r"combine gave a state of \[torch.bool\]"),
        (scalar(torch.add, lift=lambda x, index: (x, x)), "lift gave 2 fields, but the identity"),
    ],
)
def test_a_bad_definition_says_what_is_wrong(reduction, message):
    with pytest.raises(ValueError, match=message):
        reduction(torch.ones(4))


def test_a_bad_dim_is_an_error():
    with pytest.raises(IndexError, match="top2: dim is 2, for a tensor of 1 dims"):
        top2(torch.ones(4), 2)
