"""The step that autograd can differentiate: out-of-place operations, then one copy into place."""

from __future__ import annotations

from typing import Any

import torch
from torch import Tensor

from truefold.optim import options
from truefold.optim.aten_step import step as aten
from truefold.optim.engine.operands import Entry, Operands, check_gradient, problem_with
from truefold.optim.options import SCALARS, Hyperparameters, Scalar


def step(operands: Operands, differentiable: list[bool]) -> Tensor | None:
    """Steps `operands`, recording the groups that are `differentiable`. Returns the norm."""
    structure = operands.structure
    entries = [
        (structure.groups[number], _checked(operands.entry(slots), structure.name(number)))
        for number, slots in enumerate(structure.slots())
        if operands.grads[number] is not None
    ]
    for group, values in enumerate(operands.hyperparameters):
        options.settle(values, group)
    grad_scale, found_inf = operands.scaling
    if found_inf is not None and found_inf.item():
        return None

    with torch.enable_grad():
        grads: list[Any] = [entry.grad for _, entry in entries]
        if grad_scale is not None:
            grads = [grad / _beside(grad_scale, grad) for grad in grads]
        norms = [
            torch.linalg.vector_norm(grad)
            for (group, _), grad in zip(entries, grads, strict=True)
            if structure.rules[group].clips
        ]
        grad_norm = None
        if norms:
            grad_norm = torch.stack([norm.to(norms[0].device) for norm in norms]).norm()

    for (group, entry), grad in zip(entries, grads, strict=True):
        with torch.set_grad_enabled(differentiable[group]):
            given = operands.hyperparameters[group]
            scalars = [_beside(value, grad) for value in given[: len(SCALARS)]]
            values = Hyperparameters._make([*scalars, given.maximize, given.decoupled])
            if structure.rules[group].clips and grad_norm is not None:
                grad = grad * aten.clip_factor(values.max_grad_norm, _beside(grad_norm, grad))
            _update(entry, grad, values)
    return grad_norm


def _checked(entry: Entry, name: str) -> Entry:
    assert entry.grad is not None
    check_gradient(entry.grad)
    if problem := problem_with(entry):
        raise RuntimeError(f"cannot step {name}: {problem}")
    if entry.step.requires_grad:
        raise RuntimeError("`requires_grad` is not supported for `step` in differentiable mode")
    return entry


def _update(entry: Entry, grad: Tensor, values: Hyperparameters) -> None:
    lr, beta1, beta2, eps, weight_decay = values[:5]
    count = _beside(entry.step.to(aten.widest_float(entry.step.device)) + 1, grad)
    # Backward reads the values from before the step, which the copies below overwrite.
    p, m, v = (_real(tensor).clone() for tensor in (entry.param, entry.exp_avg, entry.exp_avg_sq))
    g = _real(-grad if values.maximize else grad.clone())
    if values.decoupled:
        p = p * (1 - lr * weight_decay)
    else:
        g = g + weight_decay * p
    m = m + (1 - beta1) * (g - m)
    second = v = beta2 * v + (1 - beta2) * g * g
    results = [(entry.exp_avg, m), (entry.exp_avg_sq, v)]
    if entry.max_exp_avg_sq is not None:
        second = torch.maximum(_real(entry.max_exp_avg_sq).clone(), v)
        results.append((entry.max_exp_avg_sq, second))
    p = p - lr / (1 - beta1**count) * m / (_root(second) / (1 - beta2**count) ** 0.5 + eps)
    # The parameter goes first: if it is a leaf, autograd refuses before its state has changed.
    for target, value in [(entry.param, p), *results]:
        target.copy_(torch.view_as_complex(value.contiguous()) if target.is_complex() else value)
    entry.step.add_(1)


def _root(x: Tensor) -> Tensor:
    # Where every gradient so far was zero, sqrt's infinite slope would make the derivative NaN.
    zero = x == 0
    return torch.where(zero, x.detach(), torch.where(zero, torch.ones_like(x), x).sqrt())


def _real(tensor: Tensor) -> Tensor:
    return torch.view_as_real(tensor.resolve_conj()) if tensor.is_complex() else tensor


def _beside(value: Scalar, tensor: Tensor) -> Any:
    """`value` with no dimensions on `tensor`'s device, safe from a scheduler's later writes."""
    return value.reshape(()).to(tensor.device, copy=True) if isinstance(value, Tensor) else value
