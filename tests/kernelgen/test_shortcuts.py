"""What saves instructions changes no value, or no more than an ulp of fp32 can."""

import itertools
import re

import pytest
import torch
import torch.nn.functional as F

from truefold import compat
from truefold.compat import compiler
from truefold.kernelgen.aten import functions
from truefold.kernelgen.emit import division
from truefold.kernelgen.ir.computation import TensorSpec
from truefold.kernelgen.plan import make_plan
from truefold.reductions.eager import plan_cache

aten = torch.ops.aten
sixteen_bits = pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16], ids=str)


def run(function, *tensors):
    """The result, from one kernel, and that kernel's source."""
    specs, device = list(map(TensorSpec.of, tensors)), tensors[0].device
    space = functions.trace("test", function, specs, [False] * len(specs), device).last.computation
    (runner,) = plan_cache.prepare([space], device)
    (launch,) = make_plan(space).launches
    return runner(*map(torch.Tensor.data_ptr, tensors))[0], launch.source.text


def every_value(dtype, device):
    return torch.arange(-(1 << 15), 1 << 15, dtype=torch.int16, device=device).view(dtype)


def assert_same_bits(found, expected):
    assert torch.equal(found.isnan(), expected.isnan())
    found, expected = (each[~each.isnan()].view(torch.int16) for each in (found, expected))
    assert torch.equal(found, expected)


def assert_rounds_from_near(found, exact, error):
    """`found` is a rounding of some number within `error` of `exact`."""
    low, high = ((exact + side * error).to(found.dtype) for side in (-1, 1))
    assert ((low <= found) & (found <= high)).all()


@sixteen_bits
@pytest.mark.parametrize("operation", [torch.add, torch.sub, torch.mul])
def test_packed_arithmetic_has_eagers_bits(kernel_device, dtype, operation):
    def function(a, b):  # The comparison makes each step round.
        return torch.where(operation(a, b) == 7, a, operation(a, b))

    a = every_value(dtype, kernel_device)
    shuffled = a[torch.randperm(len(a), generator=torch.Generator().manual_seed(0))]
    for b in (shuffled, a.roll(3), -a, torch.zeros_like(a)):
        found, text = run(function, a, b)
        assert ("f16x2 $0, $1, $2, $3" in text) == compat.features().tl_inline_asm
        assert_same_bits(found, function(a, b))


@sixteen_bits
@pytest.mark.parametrize("flags", [{}, {"tl_inline_asm": False}], ids=["as_it_is", "no_asm"])
def test_the_compiler_keeps_the_rounding_between_a_product_and_a_sum(dtype, flags):
    """The interpreter cannot show this. ptxas may contract whatever does not say `.rn`."""
    if not compat.features().triton:
        pytest.skip("there is no Triton to compile with")

    def function(a, b, c):  # `floor` makes each step round.
        return (a.square() - torch.min(b, c)).floor(), (a * b + c).floor()

    x = torch.zeros(3, 12, dtype=dtype)
    with compat.override(**flags):
        traced = functions.trace("test", function, [TensorSpec.of(x)] * 3, [False] * 3, x.device)
        (launch,) = make_plan(traced.last.computation).launches
    ptx = compiler.compile_kernel(launch.source, "sm_80").ptx
    assert not re.search(r"\bmul\.b?f16", ptx)
    if "fma.rn" in launch.source.text:
        assert re.search(r"\bfma\.rn\.b?f16x2", ptx) and not re.search(r"\b(add|sub)\.b?f16", ptx)
    else:
        assert re.search(r"\bmul\.rn(\.ftz)?\.f32", ptx)


@sixteen_bits
@pytest.mark.parametrize(
    "function",
    [F.gelu, lambda x: F.gelu(x, approximate="tanh"), F.silu, torch.sigmoid],
    ids=["gelu", "gelu_tanh", "silu", "sigmoid"],
)
def test_an_activation_of_every_value(kernel_device, dtype, function):
    x = every_value(dtype, kernel_device)
    x = x[x.abs() < 1e10]
    found, text = run(function, x)
    assert "erf" not in text and "div_rn" not in text
    wide = x.double()
    assert_rounds_from_near(found, function(wide), 2e-7 * (wide.abs() + function(wide).abs()))


def test_a_sigmoid_keeps_a_subnormal_result(kernel_device):
    x = torch.tensor([-87.5, -88, -88.5, -89], dtype=torch.bfloat16, device=kernel_device)
    for function in (torch.sigmoid, F.silu):
        assert_same_bits(run(function, x)[0], function(x))


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16, torch.float32], ids=str)
@pytest.mark.parametrize(
    "backward",
    [aten.silu_backward, aten.gelu_backward, lambda *a: aten.gelu_backward(*a, approximate="tanh")],
    ids=["silu", "gelu", "gelu_tanh"],
)
def test_an_activations_backward_operator(kernel_device, dtype, backward):
    x = torch.linspace(-12, 12, 8192, device=kernel_device).to(dtype)
    grad = x.roll(1000)
    found, _ = run(backward, grad, x)
    assert_rounds_from_near(found, backward(grad.double(), x.double()), 3e-6 * grad.double().abs())


def test_tanh_is_right_to_a_few_ulps(kernel_device):
    x = torch.cat([torch.linspace(-10, 10, 1 << 16), torch.logspace(-44, 38, 4096)])
    found, _ = run(torch.tanh, x.to(kernel_device))
    torch.testing.assert_close(found.cpu().double(), x.double().tanh(), rtol=4e-7, atol=0)


def test_a_reciprocal_gives_the_quotient_or_the_number_before():
    sizes = [1, 2, 3, 7, 641, 1 << 16, (1 << 16) + 1, (1 << 30) + 1, (1 << 31) - 1]
    for size, top in itertools.product(sizes, sizes):
        for index in (top, top // size * size, max(top // size * size - 1, 0)):
            assert index // size - (index * division.reciprocal(size) >> 32) in (0, 1)
    assert 0 < division.reciprocal(0) == division.reciprocal(1) < 1 << 32


@pytest.mark.parametrize("sizes", [(3, 5, 7, 11), (2, 3, 4, 16), (5, 2, 257, 8)])
def test_an_index_is_taken_apart_with_no_division(kernel_device, sizes):
    x = torch.arange(torch.Size(sizes).numel(), device=kernel_device).float().view(sizes)
    y = x[:, :1, :, :].contiguous()
    found, text = run(torch.add, x.transpose(0, 2), y.transpose(0, 2))
    assert ("umulhi" in text) == compat.features().tl_reduce
    assert torch.equal(found, (x + y).transpose(0, 2))
