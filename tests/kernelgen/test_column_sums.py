"""A norm's backward pass reads its inputs once, for the rows and for the weight's column sums."""

import pytest
import torch
import torch.nn.functional as F

from tests.reductions.checks import on_kernel
from truefold import reductions
from truefold.kernelgen.emit import column_sums


def rms_backward(x, grad, weight):
    scale = (x.square().mean(-1, keepdim=True) + 1e-6).rsqrt()
    normal, pull = x * scale, grad * weight
    by_x = (pull - normal * (pull * normal).mean(-1, keepdim=True)) * scale
    rows = tuple(range(x.dim() - 1))
    return by_x, (grad * normal).sum(rows), grad.sum(rows) * 2


def arguments(sizes, device, dtype=torch.float64):
    generator = torch.Generator().manual_seed(0)
    made = [torch.randn(each, generator=generator) for each in (sizes, sizes, sizes[-1:])]
    return [each.to(device, dtype) for each in made]


def check(sizes, device):
    args, fused = arguments(sizes, device), reductions.fuse(rms_backward)
    first, *rest = reductions.explain(fused, *args).kernels
    assert "the sums of their columns" in first.text
    assert not any(param.name.startswith("in") for each in rest for param in each.params)
    torch.testing.assert_close(on_kernel(fused, *args), rms_backward(*args))


@pytest.mark.parametrize(
    "sizes", [(2, 5), (6, 6), (7, 3, 24), (300, 33), (5, 3000), (270, 2049)], ids=str
)
def test_rows_and_columns_are_one_pass(kernel_device, form, sizes):
    check(sizes, kernel_device)


@pytest.mark.gpu
@pytest.mark.parametrize(
    "sizes", [(8192, 768), (4, 1001, 2048), (3001, 8192), (70000, 64)], ids=str
)
def test_at_a_models_sizes(form, sizes):
    check(sizes, "cuda")


def test_a_fused_norms_own_backward_takes_it(kernel_device, monkeypatch):
    def norm(x, w, b):
        return F.layer_norm(x, x.shape[-1:], w, b)

    made, generate = [], column_sums.generate
    monkeypatch.setattr(column_sums, "generate", lambda *a: made.append(a) or generate(*a))
    x, grad, w = arguments((9, 40), kernel_device)
    args = [each.requires_grad_() for each in (x, w, w.flip(0))]
    results = on_kernel(reductions.fuse(norm), *args), norm(*args)
    torch.testing.assert_close(*(torch.autograd.grad(each, args, grad) for each in results))
    assert [sums for _, sums in made] == [2]


def test_a_row_too_long_to_hold_takes_two_passes(kernel_device):
    args, fused = arguments((2, 8200), kernel_device), reductions.fuse(rms_backward)
    assert "the sums of their columns" not in reductions.explain(fused, *args).source
    torch.testing.assert_close(on_kernel(fused, *args), rms_backward(*args))
