"""`cross_entropy`, against torch's."""

import contextlib
import itertools

import pytest
import torch
import torch.nn.functional as F

from tests.harness.depth import DEEP
from tests.reductions.checks import SCHEDULES, assert_as_accurate, on_kernel
from truefold import reductions
from truefold.kernelgen.tiling import forcing
from truefold.reductions import cross_entropy, cross_entropy_
from truefold.reductions.losses import cross_entropy_passes as losses


def problem(device, shape=(6, 37), dtype=torch.float64):
    generator, classes = torch.Generator().manual_seed(0), shape[min(1, len(shape) - 1)]
    x = 3 * torch.randn(shape, generator=generator)
    target = torch.randint(classes, shape[:1] + shape[2:] if shape[1:] else (), generator=generator)
    weight = torch.rand(classes, generator=generator)
    return x.to(device, dtype).requires_grad_(), target.to(device), weight.to(device, dtype)


def compare(x, *args, schedule=None, **kwargs):
    ours = on_kernel(cross_entropy, x, *args, schedule=schedule, **kwargs)
    theirs = F.cross_entropy(x, *args, **kwargs)
    seed = torch.randn_like(theirs)
    grads = [torch.autograd.grad(loss, x, seed) for loss in (ours, theirs)]
    torch.testing.assert_close((ours, grads[0]), (theirs, grads[1]), equal_nan=True)


OPTIONS = list(itertools.product(["mean", "sum", "none"], [0.0, 0.2], [False, True]))


@pytest.mark.parametrize(("reduction", "smoothing", "weighted"), OPTIONS if DEEP else OPTIONS[::3])
@pytest.mark.parametrize("shape", [(6, 37), (2, 5, 3, 2), (7,)])
def test_every_option(kernel_device, monkeypatch, shape, reduction, smoothing, weighted):
    monkeypatch.delattr(losses, "in_torch")  # The backward must be a kernel too.
    x, target, weight = problem(kernel_device, shape)
    if target.dim():
        target.view(-1)[1] = -100
    compare(x, target, weight if weighted else None, reduction=reduction, label_smoothing=smoothing)


@pytest.mark.parametrize("forced", SCHEDULES)
def test_every_schedule(kernel_device, form, forced):
    x, target, weight = problem(kernel_device, (6, 7 if forced == "unrolled" else 37))
    with forcing.forced(forced):
        compare(
            x, target, weight, ignore_index=int(target[0]), label_smoothing=0.1, schedule=forced
        )


@pytest.mark.parametrize("shape", [(6, 37), (2, 5, 3)])
def test_probabilities_as_targets(kernel_device, shape):
    x, _, weight = problem(kernel_device, shape)
    compare(x, torch.rand_like(x).softmax(1), weight, label_smoothing=0.1)


def test_masked_logits_strides_and_nothing_counted(kernel_device):
    x, target, _ = problem(kernel_device)
    masked = x.detach().t().contiguous().t().index_fill(1, target[:1], -torch.inf).requires_grad_()
    compare(masked, target.repeat_interleave(2)[::2], reduction="none")
    compare(x, torch.full_like(target, -100))


def test_a_large_offset_does_not_cancel(kernel_device):
    x, target, _ = problem(kernel_device, dtype=torch.float32)
    x, options = x.detach() + 1e5, {"reduction": "none", "label_smoothing": 0.3}
    theirs, exact = (F.cross_entropy(each, target, **options) for each in (x, x.double()))
    assert_as_accurate(on_kernel(cross_entropy, x, target, **options), theirs, exact)


def test_bf16_and_autocast(kernel_device):
    x, target, _ = problem(kernel_device, dtype=torch.bfloat16)
    exact = F.cross_entropy(x.double(), target)
    assert on_kernel(cross_entropy, x, target) == exact.bfloat16()
    with torch.autocast(kernel_device.type, torch.bfloat16):
        loss = on_kernel(cross_entropy, x, target)
        assert loss.dtype == F.cross_entropy(x, target).dtype
    torch.testing.assert_close(loss, exact.float())
    torch.testing.assert_close(*(torch.autograd.grad(each, x) for each in (loss, exact)))


def test_it_saves_no_probabilities(kernel_device):
    (x, target, _), saved = problem(kernel_device), []
    with torch.autograd.graph.saved_tensors_hooks(lambda t: saved.append(t) or t, lambda t: t):
        on_kernel(cross_entropy, x, target)
    assert [each.data_ptr() for each in saved if each.numel() > len(x)] == [x.data_ptr()]


@pytest.mark.parametrize("forced", SCHEDULES)
def test_the_gradient_can_take_the_logits_place(kernel_device, forced):
    x, target, weight = problem(kernel_device, (6, 7 if forced == "unrolled" else 37))
    options = {"ignore_index": int(target[0]), "label_smoothing": 0.1}
    logits, theirs = x * 1, F.cross_entropy(x, target, weight, **options)
    with forcing.forced(forced):
        ours = on_kernel(cross_entropy_, logits, target, weight, schedule=forced, **options)
        assert logits.equal(x)
        (gradient,) = torch.autograd.grad(3 * ours, logits)
    torch.testing.assert_close((ours, gradient), (theirs, *torch.autograd.grad(3 * theirs, x)))
    assert gradient.data_ptr() == logits.data_ptr()


def test_overwritten_logits_are_never_used_again(kernel_device):
    x, target, _ = problem(kernel_device)
    with pytest.raises(RuntimeError, match="modified by an inplace operation"):
        on_kernel(cross_entropy_, x.tanh(), target).backward()  # tanh saves its result.
    loss = on_kernel(cross_entropy_, x * 1, target)
    loss.backward(retain_graph=True)
    with pytest.raises(RuntimeError, match="modified by an inplace operation"):
        loss.backward()


@pytest.mark.parametrize("case", ["leaf", "view of a leaf", "expanded", "hooks", "create_graph"])
def test_logits_are_kept_where_overwriting_could_go_unseen(kernel_device, case):
    x, target, _ = problem(kernel_device)
    made = {"leaf": x, "view of a leaf": x[:], "expanded": (x[:1] * 1).expand_as(x)}
    logits = made.get(case, x * 1)
    before, expected = logits.clone(), F.cross_entropy(logits, target)
    hooks = torch.autograd.graph.saved_tensors_hooks(torch.Tensor.detach, lambda saved: saved)
    with hooks if case == "hooks" else contextlib.nullcontext():
        loss = on_kernel(cross_entropy_, logits, target)
    found = torch.autograd.grad(loss, logits, create_graph=case == "create_graph")
    torch.testing.assert_close(found, torch.autograd.grad(expected, logits))
    assert logits.equal(before)


def test_second_derivatives(kernel_device):
    x, target, weight = problem(kernel_device, (3, 4))
    on_kernel(cross_entropy, x, target, weight)
    for check in (torch.autograd.gradcheck, torch.autograd.gradgradcheck):
        assert check(lambda x: cross_entropy(x, target, weight), [x], fast_mode=True)


@pytest.mark.parametrize("bad", [37, -1, 2**32])
def test_a_class_out_of_range_is_never_a_plausible_number(kernel_device, bad):
    x, target, _ = problem(kernel_device)
    target[2] = bad
    if kernel_device.type == "cpu":
        with pytest.raises(IndexError, match=f"Target {bad} is out of bounds"):
            on_kernel(cross_entropy, x, target)
    else:
        loss = on_kernel(cross_entropy, x, target)
        assert loss.isnan() and torch.autograd.grad(loss, x)[0][2].isnan().all()


def test_errors_are_torchs(kernel_device):
    x, target, weight = problem(kernel_device)
    for args, kwargs in [
        ((x, target[1:]), {}),
        ((x, target.int()), {}),
        ((x, target, weight[1:]), {}),
        ((x, target), {"reduction": "average"}),
        ((x, target), {"label_smoothing": 1.5}),
    ]:
        with pytest.raises((RuntimeError, ValueError)) as theirs:
            F.cross_entropy(*args, **kwargs)
        with pytest.raises(theirs.type) as ours:
            cross_entropy(*args, **kwargs)
        assert str(ours.value) == str(theirs.value)


def test_the_cpu_route_says_why(monkeypatch):
    monkeypatch.delenv("TRITON_INTERPRET", raising=False)
    x, target, _ = problem("cpu")
    assert "on the CPU" in reductions.explain(cross_entropy, x, target).reason
    assert cross_entropy(torch.zeros(1, 1), torch.tensor([0])) == 0
