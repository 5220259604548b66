"""Gathers in `fuse`, their gradients, and the losses that are made of them."""

import pytest
import torch
import torch.nn.functional as F

from tests.reductions.checks import SCHEDULES, on_kernel, tensors_of
from truefold import reductions
from truefold.kernelgen.tiling import forcing
from truefold.reductions.eager import gradients


def log_probs(logits, other, labels):
    return logits[:, :-1].log_softmax(-1).gather(-1, labels[:, 1:, None]).squeeze(-1)


def preference(logits, other, labels):
    margin = log_probs(logits, None, labels) - log_probs(other, None, labels)
    return -F.logsigmoid(0.1 * margin.sum(-1)).mean()


def concatenated_preference(logits, other, labels):
    """The chosen answers and the rejected ones are halves of one batch."""
    gains = log_probs(logits, None, labels).sum(-1) - log_probs(other, None, labels).sum(-1)
    return -F.logsigmoid(0.1 * (gains[:1] - gains[1:])).mean()


def with_z_loss(logits, other, labels):
    shifted = F.cross_entropy(logits[:, :-1].flatten(0, 1), labels[:, 1:].flatten(), ignore_index=2)
    return shifted + logits.logsumexp(-1).square().mean()


def distillation(logits, other, labels):
    return F.kl_div(logits.log_softmax(-1), other.softmax(-1), reduction="batchmean")


FUNCTIONS = {
    "gather": lambda x, y, i: (x * y).gather(2, i[..., None].expand(-1, -1, 3) % 5).sum(-1),
    "index": lambda x, y, i: x[0].t()[i - 3] * 2,
    "two_indices": lambda x, y, i: x[:, i[0] % 4, i[1]].exp(),
    "index_select": lambda x, y, i: x.index_select(2, i[0]) + 1,
    "embedding": lambda x, y, i: F.embedding(i, x[1].t(), padding_idx=2).softmax(-1),
    "log_probs": log_probs,
    "preference": preference,
    "concatenated_preference": concatenated_preference,
    "z_loss": with_z_loss,
    "regression": lambda x, y, i: F.mse_loss(F.mish(x), y) + F.smooth_l1_loss(x.tril(), y),
    "binary": lambda x, y, i: F.binary_cross_entropy_with_logits(x, y.sigmoid()),
    "distillation": distillation,
    "entropy": lambda x, y, i: torch.special.entr(x.softmax(-1)).sum(-1).mean(),
    "xlogy": lambda x, y, i: torch.xlogy(x.relu(), y.abs()).sum(-1),
}


def arguments(device, dtype=torch.float64):
    generator = torch.Generator().manual_seed(0)
    x, y = torch.randn(2, 3, 4, 37, generator=generator).to(device, dtype).unbind()
    labels = torch.randint(6, (3, 4), generator=generator).to(device)
    return x.clone().requires_grad_(), y.clone().requires_grad_(), labels


def check(function, args, **tolerances):
    ours, theirs = on_kernel(reductions.fuse(function), *args), function(*args)
    grad = torch.randn_like(theirs)
    torch.testing.assert_close(
        *(
            [*tensors_of(each), *torch.autograd.grad(each, args[:2], grad, allow_unused=True)]
            for each in (ours, theirs)
        ),
        **tolerances,
    )


@pytest.mark.parametrize("name", FUNCTIONS)
def test_values_and_fused_gradients(kernel_device, form, monkeypatch, name):
    monkeypatch.delattr(gradients, "through_torch")
    check(FUNCTIONS[name], arguments(kernel_device))


@pytest.mark.parametrize("forced", SCHEDULES[1:])
def test_a_preference_loss_on_every_schedule(kernel_device, monkeypatch, forced):
    monkeypatch.delattr(gradients, "through_torch")
    with forcing.forced(forced):
        check(preference, arguments(kernel_device))


def test_a_narrow_gradient_is_summed_before_it_is_rounded(kernel_device):
    table = torch.zeros(2, 3, device=kernel_device, dtype=torch.bfloat16, requires_grad=True)
    tokens = torch.ones(512, device=kernel_device, dtype=torch.int64)
    on_kernel(reductions.fuse(F.embedding), tokens, table).sum().backward()
    assert table.grad.tolist() == [[0] * 3, [512] * 3]  # One at a time, bf16 stops at 256.


def test_deterministic_mode_leaves_a_scatter_to_torch(kernel_device, monkeypatch):
    calls, through_torch = [], gradients.through_torch
    monkeypatch.setattr(gradients, "through_torch", lambda *a: calls.append(a) or through_torch(*a))
    torch.use_deterministic_algorithms(True)
    try:
        check(FUNCTIONS["index"], arguments(kernel_device))
        check(log_probs, arguments(kernel_device))  # One label a row needs no scatter.
    finally:
        torch.use_deterministic_algorithms(False)
    assert len(calls) == 1


@pytest.mark.parametrize("wild", [4, -5, 2**31, 2**32 + 1, -(2**62)])
@pytest.mark.parametrize(
    "function",
    [
        lambda table, i: F.embedding(i, table),
        lambda table, i: table[i],
        lambda table, i: (table * 1.5).gather(0, i[:, None].expand(2, 3)) / 1.5,
    ],
)
def test_an_index_out_of_range_touches_nothing(kernel_device, function, wild):
    whole = torch.arange(36.0, device=kernel_device).view(12, 3)
    table = whole[4:8].requires_grad_()
    found = on_kernel(
        reductions.fuse(function), table, torch.tensor([1, wild], device=kernel_device)
    )
    assert found[0].tolist() == [15, 16, 17] and found[1].isnan().all()
    found.backward(torch.ones_like(found))
    assert table.grad.round(decimals=4).tolist() == [[0] * 3, [1] * 3, [0] * 3, [0] * 3]


def test_as_strided_never_reads_outside_its_tensor(kernel_device):
    x = torch.arange(12.0, device=kernel_device)[4:]
    from_the_storage = reductions.fuse(lambda x: x.as_strided((3,), (1,), 1) + 0)
    assert from_the_storage(x).tolist() == [1, 2, 3]
    assert on_kernel(reductions.fuse(lambda x: x.as_strided((3,), (2,)) + 0), x).tolist() == [
        4,
        6,
        8,
    ]
    with pytest.raises(RuntimeError, match="out of bounds"):
        reductions.fuse(lambda x: x.as_strided((3,), (10**9,)) + 0)(x)
