"""The right values for what the differential tester has found."""

import itertools
import re

import pytest
import torch

from tests.reductions.checks import assert_equal, on_kernel
from truefold import compat, reductions


def gradients(function, *inputs):
    leaves = [each.clone().requires_grad_() for each in inputs]
    return torch.autograd.grad(function(*leaves).sum(), leaves, allow_unused=True)


def fused_gradients(function, *inputs):
    return gradients(lambda *leaves: on_kernel(reductions.fuse(function), *leaves), *inputs)


@pytest.mark.parametrize(
    "function",
    [
        lambda x, low, high: x.clamp(low, high),
        lambda x, low, high: x.clamp(min=low) + x.clamp_max(high) * 4,
        lambda x, low, high: x.clamp(0, 2) + low.clamp_min(1) + high.clamp(max=1),
    ],
)
def test_clamp_has_this_torchs_gradient_at_its_bounds(kernel_device, function):
    triples = list(itertools.product([0, 1, 2, torch.nan], repeat=3))
    inputs = torch.tensor(triples, device=kernel_device).unbind(1)
    assert_equal(fused_gradients(function, *inputs), gradients(function, *inputs))


def test_the_mean_beside_a_variance_has_a_gradient_at_infinity(kernel_device):
    x = torch.tensor([1, torch.inf], device=kernel_device)
    assert fused_gradients(lambda x: torch.var_mean(x)[1], x)[0].tolist() == [0.5, 0.5]


def test_a_constant_on_the_host_is_a_number(kernel_device):
    x = torch.tensor([0.25, 0], dtype=torch.float16, device=kernel_device)
    scaled = reductions.fuse(lambda x: x * torch.tensor(1e10).sqrt())
    assert on_kernel(scaled, x).tolist() == [24992, 0]


@pytest.mark.parametrize(
    ("function", "dtype", "message"),
    [
        (lambda x: x.masked_fill(x > 0, torch.tensor(300)), torch.uint8, "overflow"),
        (lambda x: x.softmax(0), torch.int32, "not implemented"),
        (lambda x: x.argmin(0), torch.bool, "(?i)bool"),
        (lambda x: x & x, torch.bfloat16, "not implemented"),
    ],
)
def test_torchs_errors_are_raised(kernel_device, function, dtype, message):
    with pytest.raises(RuntimeError, match=message):
        reductions.fuse(function)(torch.ones(3, dtype=dtype, device=kernel_device))


def test_a_norm_of_order_zero_leaves_the_gradient_undefined(kernel_device):
    def count(x):
        return torch.linalg.vector_norm(x * 2, 0, -1)

    x = torch.arange(6.0, device=kernel_device).view(2, 3)
    assert gradients(count, x) == gradients(reductions.fuse(count), x) == (None,)
    assert gradients(lambda x: on_kernel(reductions.vector_norm, x, 0, -1), x) == (None,)
    assert on_kernel(reductions.fuse(count), x).tolist() == [2, 3]


def test_the_mean_of_one_infinity_beside_its_variance(kernel_device):
    x = torch.full((2, 1), torch.inf, device=kernel_device)
    mean = reductions.fuse(lambda x: torch.var_mean(x, 1, correction=0)[1])
    assert on_kernel(mean, x).tolist() == [torch.inf] * 2


def test_the_mean_of_a_negative_zero_beside_its_variance(kernel_device):
    x = torch.full((1, 2), -0.0, device=kernel_device)
    mean = on_kernel(reductions.fuse(lambda x: torch.var_mean(x, 0, correction=0)[1]), x)
    assert not mean.signbit().any()


def test_no_infinity_turns_the_gradient_of_sgn_into_nan(kernel_device):
    x = torch.tensor([0.0, 4], device=kernel_device)
    assert fused_gradients(lambda x: x.sqrt().sgn(), x)[0].tolist() == [0, 0]


def test_a_cumulative_sum_starts_from_positive_zero(kernel_device):
    x = torch.full((2, 3), -0.0, device=kernel_device)
    assert not on_kernel(reductions.fuse(lambda x: x.cumsum(1)), x).signbit().any()


def test_a_zero_in_a_cumulative_product_hides_a_later_infinity(kernel_device):
    x = torch.tensor([2, 3, 0, 5, torch.inf, 7], device=kernel_device)
    (found,) = fused_gradients(lambda x: x.cumprod(0), x)
    assert found.tolist() == [4, 2, torch.inf, 0, 0, 0]


NEGATIONS = {"neg": torch.neg, "from zero": lambda x: 0 - x, "times -1": lambda x: x * -1}


def largest_negated(negate):
    return lambda a, b, c: torch.maximum(torch.maximum(negate(a), negate(b)), negate(c))


@pytest.mark.parametrize("name", NEGATIONS)
def test_a_maximum_of_negated_integers(kernel_device, name):
    triples = list(itertools.product([-(2**31), -7, 0, 3, 2**31 - 1], repeat=3))
    inputs = torch.tensor(triples, dtype=torch.int32, device=kernel_device).unbind(1)
    function = largest_negated(NEGATIONS[name])
    assert_equal(on_kernel(reductions.fuse(function), *inputs), function(*inputs))


def test_the_least_integer_stays_negative_under_abs(kernel_device):
    a, b = torch.tensor([[-(2**31), -9], [101, 7]], dtype=torch.int32, device=kernel_device)
    assert on_kernel(reductions.fuse(lambda a, b: a.abs().fmod(b)), a, b).tolist() == [-34, 2]


@pytest.mark.skipif(not compat.features().tl_inline_asm, reason="needs inline assembly")
@pytest.mark.parametrize("name", NEGATIONS)
def test_ptxas_is_given_no_negation_that_it_could_lose(name):
    inputs = torch.empty(3, 4096, dtype=torch.int32, device="meta").unbind(0)
    function = reductions.fuse(largest_negated(NEGATIONS[name]))
    (kernel,) = reductions.precompile(function, *inputs, arch="sm_90")
    assert "max.s32" in kernel.ptx and "neg.s32" not in kernel.ptx


@pytest.mark.gpu
@pytest.mark.parametrize(
    ("function", "message"),
    [
        (lambda x: x.clamp_min(torch.tensor(0.3)), "same device"),
        (lambda x: torch.logaddexp(x, torch.tensor(0.3)), "same device"),
        (lambda x: torch.where(x > 0, x, -1e9), "overflow"),
    ],
)
def test_errors_that_only_cuda_has_are_raised(function, message):
    for each in (function, reductions.fuse(function)):
        with pytest.raises(RuntimeError, match=message):
            each(torch.ones(3, dtype=torch.float16, device="cuda"))


@pytest.mark.parametrize(
    "function",
    [
        lambda x, y: x.add(y, alpha=3),
        lambda x, y: x.addcmul(y, y),
        lambda x, y: x.addcmul(y, y / y, value=2),
        lambda x, y: x.addcdiv(y, y / y, value=2),
    ],
)
def test_a_scaled_addend_does_not_overflow_on_its_own(kernel_device, function):
    x, y = torch.tensor([[-torch.inf], [3e38]], device=kernel_device)
    assert on_kernel(reductions.fuse(function), x, y).tolist() == [-torch.inf]


def test_bf16_quotients_are_rounded_where_cuda_rounds_them(kernel_device):
    a, b = torch.tensor([[127, 1], [0.2, 0.2]], dtype=torch.bfloat16, device=kernel_device)
    # They are 634.4 and 4.995.
    assert on_kernel(reductions.fuse(lambda a, b: a // b), a, b).tolist() == [632, 4]
    assert fused_gradients(torch.fmod, a, b)[1].tolist() == [-636, -5]


def sum_in_fp16(x, y):
    return (x + y).half()


def test_bf16_keeps_its_range_in_a_sum_that_is_rounded_to_fp16(kernel_device):
    x = torch.tensor([-torch.inf, -65504], dtype=torch.float16, device=kernel_device)
    y = torch.tensor([3e38, 65536], dtype=torch.bfloat16, device=kernel_device)
    assert on_kernel(reductions.fuse(sum_in_fp16), x, y).tolist() == [-torch.inf, 32]


@pytest.mark.skipif(not compat.features().triton, reason="needs Triton")
def test_llvm_is_given_no_sum_of_bf16_that_it_could_do_in_fp16():
    x, y = (torch.empty(4096, dtype=t, device="meta") for t in (torch.float16, torch.bfloat16))
    (kernel,) = reductions.precompile(reductions.fuse(sum_in_fp16), x, y, arch="sm_90")
    assert not re.search(r"add(\.rn)?\.f16", kernel.ptx) and "f32" in kernel.ptx
