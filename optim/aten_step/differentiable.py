"""The step that autograd can differentiate: out-of-place operations, then one copy into place."""

from __future__ import annotations

from typing import Any

import torch
from torch import Tensor

from truefold.optim import options
from truefold.optim.aten_step import step as aten
from truefold.optim.engine.operands import Entry, Operands, check_gradient, problem_with
from truefold.optim.options import GroupConfig
from truefold.optim.rules.program import evaluate, trace
from truefold.optim.rules.rule import Scalar


def step(operands: Operands, differentiable: list[bool]) -> Tensor | None:
    """Steps `operands`, recording the groups that are `differentiable`. Returns the norm."""
    structure, configs = operands.structure, operands.structure.configs
    entries = []
    for number, (group, slots) in enumerate(
        zip(structure.groups(), structure.slots(), strict=True)
    ):
        if "grad" in (entry := operands.entry(slots)):
            if problem := _problem_with(entry, configs[group]):
                raise RuntimeError(f"cannot step {structure.name(number)}: {problem}")
            entries.append((group, entry))
    for group, values in enumerate(operands.values):
        options.settle(values, configs[group].rule, group)
    grad_scale, found_inf, skipped = operands.scaling
    if skipped is not None and not all(entry["grad"].isfinite().all() for _, entry in entries):
        skipped.add_(1)
        return None
    if found_inf is not None and found_inf.item():
        return None

    with torch.enable_grad():
        grads = [entry["grad"] for _, entry in entries]
        if grad_scale is not None:
            grads = [grad / _beside(grad_scale, grad) for grad in grads]
        norms = [
            torch.linalg.vector_norm(grad)
            for (group, _), grad in zip(entries, grads, strict=True)
            if configs[group].clips
        ]
        grad_norm = None
        if norms:
            grad_norm = torch.stack([norm.to(norms[0].device) for norm in norms]).norm()

    for (group, entry), grad in zip(entries, grads, strict=True):
        with torch.set_grad_enabled(differentiable[group]):
            given = operands.values[group].by_name(configs[group].rule)
            inputs = {name: _beside(value, grad) for name, value in given.items()}
            if configs[group].clips and grad_norm is not None:
                grad = grad * aten.clip_factor(inputs["max_grad_norm"], _beside(grad_norm, grad))
            _update({**entry, "grad": grad}, configs[group], inputs)
    return grad_norm


def _problem_with(entry: Entry, config: GroupConfig) -> str | None:
    check_gradient(entry["grad"], config.rule)
    if "step" in entry and entry["step"].requires_grad:
        return "`requires_grad` is not supported for `step` in differentiable mode"
    if config.quantized:
        return "its 8-bit state cannot be stepped beside a differentiable group"
    if config.rule.matrix is not None:
        return f"{config.rule.name} has no differentiable step"
    return problem_with(entry, config)


def _update(entry: Entry, config: GroupConfig, inputs: dict[str, Any]) -> None:
    inputs |= {"gain": -1.0 if inputs["maximize"] else 1.0, "step": 1.0, "lr_scale": 1.0}
    if (step := entry.get("step")) is not None:
        inputs["step"] = _beside(step.to(aten.widest_float(step.device)) + 1, entry["grad"])
    # Backward reads the values from before the step, which the copies below overwrite.
    inputs |= {
        name: aten.as_real(entry[name]).clone() for name in ("param", "grad", *config.moments)
    }
    program = trace(config.rule, config.moments, "whole")
    known = evaluate((*program.scalars, *program.elements), inputs)
    # The parameter goes first: if it is a leaf, autograd refuses before its state has changed.
    for name in ("param", *config.moments):
        target, value = entry[name], known[program.outputs[name]]
        target.copy_(torch.view_as_complex(value.contiguous()) if target.is_complex() else value)
    if step is not None:
        step.add_(1)


def _beside(value: Scalar, tensor: Tensor) -> Any:
    """`value` with no dimensions on `tensor`'s device, safe from a scheduler's later writes."""
    return value.reshape(()).to(tensor.device, copy=True) if isinstance(value, Tensor) else value
