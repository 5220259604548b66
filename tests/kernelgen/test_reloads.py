"""Work that cannot share a kernel with a store reads the stored value, and not its inputs."""

import pytest
import torch

from tests.reductions.checks import on_kernel
from truefold import reductions
from truefold.kernelgen.tiling import column_tiles


def batch_norm(x, weight):
    variance, mean = torch.var_mean(x, 0, correction=0)
    scale = (variance + 1e-5).rsqrt()
    return ((x - mean) * scale * weight).relu(), mean, scale


def masked_backward(x, y, grad, skip):
    masked = torch.where(y > 0, grad + skip, 0)
    total, pull = masked.sum(0), (masked * x).sum(0)
    return masked, masked - (total + x * pull) / x.shape[0], total


def summed_over_the_batch(x, grad):
    by_x = grad - x * (grad * x).mean(-1, keepdim=True)
    return by_x, (grad * x).sum((0, 1)), by_x.sum(0)


def arguments(device, *sizes, dtype=torch.float64):
    generator = torch.Generator().manual_seed(0)
    return [torch.randn(each, generator=generator).to(device, dtype) for each in sizes]


def inputs_read(function, args):
    """Checks the results, and returns how many inputs each kernel is given."""
    fused = reductions.fuse(function)
    torch.testing.assert_close(on_kernel(fused, *args), function(*args))
    kernels = reductions.explain(fused, *args).kernels
    return [
        sum(param.name.startswith("in") and "*" in param.type for param in each.params)
        for each in kernels
    ]


@pytest.fixture
def nothing_is_cached(monkeypatch):
    monkeypatch.setattr(column_tiles, "_CACHED_BYTES", 0)


@pytest.mark.parametrize("sizes", [(640, 32), (777, 72), (2500, 34)], ids=str)
def test_a_large_batch_norm_merges_its_splits_once(kernel_device, form, nothing_is_cached, sizes):
    assert inputs_read(batch_norm, arguments(kernel_device, sizes, sizes[1:])) == [1, 0, 2]


def test_a_small_batch_norm_takes_two_kernels(kernel_device, form):
    assert inputs_read(batch_norm, arguments(kernel_device, (700, 40), (40,))) == [1, 2]


def test_the_second_sweep_reads_the_masked_gradient(kernel_device, form, nothing_is_cached):
    assert inputs_read(masked_backward, arguments(kernel_device, *[(601, 40)] * 4)) == [4, 0, 1]


def test_ties_go_to_the_first_though_the_sweep_descends(kernel_device, nothing_is_cached):
    def from_the_peak(x, y):
        peak, index = (x + y).max(0)
        return x - peak, index

    x, y = (each.sign() for each in arguments(kernel_device, (1100, 32), (1100, 32)))
    assert inputs_read(from_the_peak, [x, y]) == [2, 0, 1]


@pytest.mark.gpu
@pytest.mark.parametrize("sizes", [(200704, 64), (50177, 264), (3136, 2048), (3136, 512)], ids=str)
def test_at_a_models_sizes(form, sizes):
    inputs_read(batch_norm, arguments("cuda", sizes, sizes[1:]))
    inputs_read(masked_backward, arguments("cuda", *[sizes] * 4))


def test_a_sum_over_other_axes_reads_the_stored_rows(kernel_device, form):
    args = arguments(kernel_device, (3, 5, 24), (3, 5, 24))
    assert inputs_read(summed_over_the_batch, args) == [2, 0, 0]


def test_a_value_that_its_store_rounds_is_not_read_back(kernel_device):
    def rounded(x):
        centred = x - x.mean(-1, keepdim=True)
        return centred.bfloat16(), centred.sum(0)

    assert inputs_read(rounded, arguments(kernel_device, (3, 5, 24), dtype=torch.float32))[-1] == 1
