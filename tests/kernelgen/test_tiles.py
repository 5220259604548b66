"""Tiles that the rule keeps for particular work reach their kernel, and give torch's values."""

import re

import pytest
import torch

from tests.reductions.checks import check_against_torch, on_kernel
from truefold import reductions
from truefold.kernelgen.tiling import forcing, heuristics, workload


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


@pytest.fixture
def everything_is_large(monkeypatch):
    monkeypatch.setattr(workload, "_LARGE", 0)
    with forcing.using(heuristics.by_size):  # Plans made before and after are dropped.
        yield


@pytest.mark.parametrize("name", ["var_mean", "argmax", "softmax"])
@pytest.mark.parametrize(
    ("sizes", "dim"),
    [((9, 5), 1), ((9, 33), 1), ((9, 84), 1), ((9, 513), 1), ((9, 713), 1), ((21, 40), 0)],
    ids=str,
)
def test_a_large_narrow_tensor_masks_one_block_at_most(
    kernel_device, everything_is_large, name, sizes, dim
):
    x = randn(sizes, kernel_device, torch.bfloat16)
    source = reductions.explain(getattr(reductions, name), x, dim).source
    assert "rows of up to" in source
    assert len(re.findall(r"inside\w* =", source)) <= 1
    check_against_torch(name, x, dim)


@pytest.mark.parametrize(
    ("name", "words"), [("var_mean", "up to 21;"), ("argmax", "8 at a"), ("logsumexp", "8 at a")]
)
def test_only_a_heavy_state_unrolls_a_threads_own_row(
    kernel_device, everything_is_large, name, words
):
    x = randn((300, 21), kernel_device, torch.bfloat16)
    assert words in reductions.explain(getattr(reductions, name), x, 1).source
    check_against_torch(name, x, 1)


@pytest.mark.parametrize("name", ["softmax", "log_softmax"])
def test_large_unaligned_columns_are_folded_and_stored_apart(
    kernel_device, form, everything_is_large, name
):
    x = randn((2100, 67), kernel_device, torch.bfloat16)
    x[:300, 1], x[:, 2], x[5, 3] = -torch.inf, -torch.inf, torch.nan
    assert len(reductions.explain(getattr(reductions, name), x, 0).kernels) == 3
    check_against_torch(name, x, 0)


def test_a_large_narrow_variance_takes_long_steps_down_columns(kernel_device, everything_is_large):
    x = randn((2700, 40), kernel_device, torch.bfloat16)
    assert "128 at a time" in reductions.explain(reductions.var_mean, x, 0).source
    check_against_torch("var_mean", x, 0)


@pytest.mark.gpu
@pytest.mark.parametrize("name", ["sum", "var_mean", "argmax", "logsumexp", "softmax"])
@pytest.mark.parametrize(
    ("sizes", "dim"), [((1100001, 33), 1), ((66000, 521), 1), ((21, 1600008), 0)], ids=str
)
def test_fitted_tiles_at_their_own_sizes(name, sizes, dim):
    check_against_torch(name, randn(sizes, "cuda", torch.bfloat16), dim)


@pytest.mark.gpu
def test_unaligned_columns_at_their_own_size():
    x = randn((8200, 4097), "cuda", torch.bfloat16)
    assert len(reductions.explain(reductions.softmax, x, 0).kernels) == 3
    check_against_torch("softmax", x, 0)


@pytest.mark.parametrize(
    ("name", "sizes", "dim", "dtype", "tile"),
    [
        ("argmax", (70, 42), 1, torch.bfloat16, "up to 48; 64 to"),
        ("var_mean", (33, 162), 1, torch.float16, "up to 176; 32 to"),
        ("sum", (17, 250), 1, torch.bfloat16, "up to 256; 16 to"),
        ("softmax", (9, 162), 1, torch.bfloat16, "up to 192; 8 to"),
        ("var_mean", (5, 1283), 1, torch.float32, "up to 1280; 1 to"),
        ("argmax", (515, 66), 0, torch.bfloat16, "64 at a time; 64 to"),
        ("var_mean", (515, 130), 0, torch.bfloat16, "64 at a time; 128 to"),
        ("softmax", (515, 130), 0, torch.bfloat16, "16 at a time; 128 to"),
        ("softmax", (515, 67), 0, torch.float32, "16 at a time; 128 to"),
    ],
    ids=str,
)
def test_a_large_tensor_of_an_awkward_width(
    kernel_device, everything_is_large, form, name, sizes, dim, dtype, tile
):
    x = randn(sizes, kernel_device, dtype)
    assert tile in reductions.explain(getattr(reductions, name), x, dim).source
    check_against_torch(name, x, dim)
