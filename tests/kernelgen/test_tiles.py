"""Tiles that the rule keeps for particular work reach their kernel, and give torch's values."""

import re

import pytest
import torch

from tests.reductions.checks import check_against_torch, on_kernel
from truefold import reductions
from truefold.kernelgen.tiling import forcing, heuristics


def randn(sizes, device, dtype):
    return torch.randn(sizes, generator=torch.Generator().manual_seed(0)).to(device, dtype)


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16], ids=str)
@pytest.mark.parametrize("sizes", [(72, 136), (2, 68, 40), (3, 33, 70), (2, 34, 65)], ids=str)
@pytest.mark.parametrize(
    "function",
    [lambda x, y: x.mT.contiguous(), lambda x, y: y + x.mT * y[..., :1]],
    ids=["store", "load"],
)
def test_a_transposition_takes_a_square_tile(kernel_device, form, function, sizes, dtype):
    x = randn(sizes, kernel_device, dtype)
    args, fused = (x, x.mT.contiguous().sign()), reductions.fuse(function)
    assert "64 at a time; 64 to a program" in reductions.explain(fused, *args).source
    torch.testing.assert_close(on_kernel(fused, *args), function(*args))


@pytest.mark.parametrize("name", ["var_mean", "logsumexp", "argmax"])
@pytest.mark.parametrize(("length", "held"), [(1531, 1536), (1288, 1536), (2049, 2560)])
def test_a_costly_narrow_row_has_little_padding(kernel_device, name, length, held):
    x = randn((9, length), kernel_device, torch.bfloat16)
    # With no multiprocessors to fill, a few rows count as many.
    with forcing.using(lambda layout, work, _: heuristics.by_size(layout, work, 0)):
        assert f"up to {held};" in reductions.explain(getattr(reductions, name), x, 1).source
        check_against_torch(name, x, 1)


def test_a_wide_store_narrows_the_vectors(kernel_device):
    x, fused = (
        randn((3, 768), kernel_device, torch.bfloat16),
        reductions.fuse(lambda x: x.float().softmax(1)),
    )
    assert re.search(r"length = .* \* 4\n", reductions.explain(fused, x).source)
    torch.testing.assert_close(on_kernel(fused, x), x.float().softmax(1))


def test_a_short_row_of_many_operands_is_split(kernel_device, form):
    def peaks(*operands):
        return *(each.amax() for each in operands), operands[0] * 2

    args = randn((6, 6000), kernel_device, torch.float32).unbind()
    fused = reductions.fuse(peaks)
    assert reductions.explain(fused, *args).schedule == "split"
    torch.testing.assert_close(on_kernel(fused, *args), peaks(*args))


@pytest.mark.parametrize("name", ["sum", "var_mean", "argmax"])
@pytest.mark.parametrize(("length", "held"), [(528, 768), (1056, 1280), (2112, 2560)])
def test_a_small_matrix_is_folded_down_its_columns_at_once(kernel_device, name, length, held):
    x = randn((length, 12), kernel_device, torch.float64)
    (kernel,) = reductions.explain(getattr(reductions, name), x, 0).kernels
    assert f"up to {held};" in kernel.text
    torch.testing.assert_close(
        on_kernel(getattr(reductions, name), x, 0), getattr(torch, name)(x, 0)
    )
