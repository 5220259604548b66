"""`fuse` honours what a function tells autograd, in a kernel or by leaving the call to torch."""

import pytest
import torch

from tests.reductions.checks import assert_equal, on_kernel, tensors_of
from truefold import reductions
from truefold.reductions.eager import gradients


def scaled_under_no_grad(x):
    with torch.no_grad():
        scale = x.abs().amax()
    return x / scale


def clamped_under_no_grad(x):
    y = x * 2
    with torch.no_grad():
        y.clamp_(max=3)
    return y * x


class StraightThrough(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x):
        return x.round()

    @staticmethod
    def backward(ctx, grad):
        return grad


def hooked(x):
    y = x * 2
    y.register_hook(lambda grad: grad * 10)
    return y * x


def with_data_assigned(x):
    y = x * 2
    y.data = x.detach() * 5
    return y * x


def leaf(device, values=(1.25, 4.0)):
    return torch.tensor(values, device=device, requires_grad=True)


@pytest.mark.parametrize(
    ("function", "expected"),
    [
        (scaled_under_no_grad, [0.25, 0.25]),
        (clamped_under_no_grad, [5, 11]),
        (lambda x: (x * 2).detach_() * x, [2.5, 8]),
        (lambda x: x.data * x, [1.25, 4]),
        (lambda x: x * (3 if x.requires_grad else 5), [3, 3]),
        (lambda x: x.round(), [0, 0]),
        (lambda x: torch.linalg.vector_norm(x * 0, 3), [0, 0]),
        (lambda x: (x + torch.nan).clamp(0, 1), [0, 0]),
    ],
)
def test_the_fused_gradient(kernel_device, monkeypatch, function, expected):
    monkeypatch.delattr(gradients, "through_torch")
    x = leaf(kernel_device)
    found = on_kernel(reductions.fuse(function), x)
    assert_equal(found, function(x))
    assert torch.autograd.grad(found.sum(), x)[0].tolist() == expected


@pytest.mark.parametrize(
    ("function", "reason", "expected"),
    [
        (lambda x: StraightThrough.apply(x) * x, "autograd.Function StraightThrough", [2.25, 8]),
        (hooked, "registers a hook", [27.5, 88]),
        (with_data_assigned, "assigns to .data", [8.75, 28]),
    ],
)
def test_what_a_kernel_would_ignore_is_run_by_torch(kernel_device, function, reason, expected):
    x, fused = leaf(kernel_device), reductions.fuse(function)
    explanation = reductions.explain(fused, x)
    assert explanation.route == "aten" and reason in explanation.reason
    assert torch.autograd.grad(fused(x).sum(), x)[0].tolist() == expected


def test_each_state_of_autograd_has_a_trace_of_its_own(kernel_device):
    fused = reductions.fuse(lambda x: x * (2 + x.requires_grad + 4 * torch.is_grad_enabled()))
    x = leaf(kernel_device, [1.0])
    assert [on_kernel(fused, each).item() for each in (x, x.detach())] == [7, 6]
    with torch.no_grad():
        assert [on_kernel(fused, each).item() for each in (x, x.detach())] == [3, 2]


def test_only_what_eager_would_track_requires_a_gradient(kernel_device):
    def function(x, y):
        return x * y, x.detach() * y, x > y, x

    args = leaf(kernel_device), leaf(kernel_device).detach()
    found = on_kernel(reductions.fuse(function), *args)
    assert [each.requires_grad for each in found] == [True, False, False, True]
    assert found[3] is args[0]


def test_a_defined_reduction_passes_its_gradient_on(kernel_device):
    squares = reductions.define(
        "squares", identity=(0.0,), lift=lambda x, _: (x * x,), combine=lambda a, b: (a[0] + b[0],)
    )
    x = leaf(kernel_device)
    on_kernel(reductions.fuse(lambda x: squares(x * 2, 0) + x.sum()), x).backward()
    assert x.grad.tolist() == [11, 33]


@pytest.mark.parametrize(
    "function",
    [
        lambda a, b: a.permute(0, 3, 1, 2) + b[:, None, None],
        lambda a, b: (a * b).transpose(0, 2),
        lambda a, b: (a * b).sum(-1, keepdim=True).expand(2, 3, 4, 5),
        lambda a, b: (a * b)[:, ::2],
    ],
)
def test_results_have_eagers_strides(kernel_device, function):
    args = [torch.randn(s, device=kernel_device, requires_grad=True) for s in ((2, 3, 4, 5), (5,))]
    ours, theirs = on_kernel(reductions.fuse(function), *args), function(*args)
    assert ours.stride() == theirs.stride()
    grad = torch.randn_like(theirs)
    torch.testing.assert_close(
        *([*tensors_of(each), *torch.autograd.grad(each, args, grad)] for each in (ours, theirs))
    )
