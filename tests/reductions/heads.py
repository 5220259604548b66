"""Inputs for a head, and its results as a user would write them, with all the logits."""

import torch
import torch.nn.functional as F

from truefold.reductions import linear_cross_entropy, linear_log_probs


def problem(device, leading=(2, 5), classes=37, width=6, dtype=torch.float64, spread=2.0):
    """The input, the weight, targets of which some are ignored, a bias, and class weights."""
    generator = torch.Generator().manual_seed(0)
    x = torch.randn(*leading, width, generator=generator)
    w = torch.randn(classes, width, generator=generator) * (spread / width**0.5)
    bias, weight = torch.rand(2, classes, generator=generator)
    target = torch.randint(classes, leading, generator=generator)
    target.view(-1)[0], target.view(-1)[1::7] = classes - 1, -100
    x, w, bias = (each.to(device, dtype).requires_grad_() for each in (x, w, bias))
    return x, w, target.to(device), bias, weight.to(device, dtype)


def _logits(x, w, bias, softcap):
    logits = F.linear(x, w, bias)
    logits = logits.to(torch.promote_types(logits.dtype, torch.float32))
    return softcap * torch.tanh(logits / softcap) if softcap else logits


def cross_entropy(x, w, target, reduction="mean", linear_bias=None, softcap=None, z_loss=0, **more):
    logits, flat = _logits(x, w, linear_bias, softcap).reshape(-1, len(w)), target.reshape(-1)
    loss = F.cross_entropy(logits, flat, reduction=reduction, **more)
    squares = z_loss * logits.logsumexp(1) ** 2 * (flat != -100)
    if reduction == "none":
        return (loss + squares).view(target.shape)
    return loss + squares.sum() / ((flat != -100).sum() if reduction == "mean" else 1)


def log_probs(x, w, target, linear_bias=None, softcap=None, temperature=1.0, entropy=False):
    every = (_logits(x, w, linear_bias, softcap) / temperature).log_softmax(-1)
    chosen = every.gather(-1, target.clamp(min=0)[..., None])[..., 0] * (target != -100)
    return (chosen, -(every.exp() * every).sum(-1) * (target != -100)) if entropy else chosen


def gradients(results, leaves, scale=0.75, retain=True):
    """The results, then the gradients of a fixed mixture of them."""
    results = [results] if isinstance(results, torch.Tensor) else list(results)
    mixed = sum(
        (each * (number + torch.arange(each.numel()).cos()).view(each.shape).to(each.device)).sum()
        for number, each in enumerate(each.double() for each in results)
    )
    leaves = [each for each in leaves if each is not None]
    found = torch.autograd.grad(mixed * scale, leaves, retain_graph=retain)
    return [*(each.detach() for each in results), *found]


def specimens(device):
    """Calls that reach each of the head's kernels: ours, the plain one, arguments and options."""
    x, w, target, bias, weight = problem(device, (600,), 20011, 16, torch.bfloat16)
    rich = {"linear_bias": bias, "softcap": 30.0}
    loss = {"weight": weight.float(), "label_smoothing": 0.1, "z_loss": 1e-4}
    return {
        "plain": (linear_cross_entropy, cross_entropy, (x, w, target), {}),
        "rich": (linear_cross_entropy, cross_entropy, (x, w, target), rich | loss),
        "entropy": (linear_log_probs, log_probs, (x, w, target), rich | {"entropy": True}),
    }
