"""A step for callers that keep no optimizer: the functional forms, and a compiled graph.

To torch.compile the whole step is one custom operation. It runs the eager code, so the result is
the same to the bit, and compiling takes no longer for a large model's kernels than for a small's.
"""

from __future__ import annotations

import functools
from typing import Any, get_args

import torch
from torch import Tensor

from truefold.compat.torch_internals import optimizer as internals
from truefold.optim.engine.operands import Operands, Scaling, Structure
from truefold.optim.engine.stepper import Stepper
from truefold.optim.options import SCALARS, Hyperparameters, Rounding, Rule

_ROUNDINGS = get_args(Rounding)
_SETTINGS = 7  # The ints that `_operation` gets for each group.

# The plans that CUDA graphs point into, which must outlive their stepper.
_captured: list[object] = []


@functools.lru_cache(maxsize=256)
def _stepper(count: int, first: int, last: int) -> Stepper:
    """A stepper for the parameters that this identifies. It checks that its plan fits them."""
    return Stepper()


def _identity(param: Tensor) -> int:
    # By address where there is one, since a caller may pass a new `detach()` each time.
    return (internals.is_ordinary(param) and param.data_ptr()) or id(param)


def step(operands: Operands) -> Tensor | None:
    """Steps `operands`, and returns the gradients' norm if it measured one."""
    count = len(operands.grads)
    if not count:
        return None
    stepper = _stepper(
        count, _identity(operands.written[0]), _identity(operands.written[count - 1])
    )
    stepper.step(operands, lambda: operands)
    while stepper.captured:
        _captured.append(stepper.captured.pop())
    return stepper.grad_norm


def traced_step(operands: Operands) -> Tensor | None:
    """`step`, as torch.compile traces it. Every parameter must have a gradient."""
    structure = operands.structure
    grads: list[Any] = operands.grads
    if not grads:
        return None
    grad_scale, found_inf = operands.scaling
    if grad_scale is not None:
        for grad in grads:
            grad.mul_(grad_scale.to(grad.device).reciprocal().reshape(()))

    scalars: list[Tensor] = []
    is_number: list[bool] = []
    settings: list[int] = []
    # A float argument would be a constant of the graph. A product with a tensor is an input.
    one = torch.ones((), dtype=torch.float64, device="cpu")
    for rule, values in zip(structure.rules, operands.hyperparameters, strict=True):
        for value in values[: len(SCALARS)]:
            is_number.append(not isinstance(value, Tensor))
            scalars.append(value if isinstance(value, Tensor) else one * value)
        settings += [int(rule.amsgrad), int(rule.clips), _ROUNDINGS.index(rule.rounding)]
        settings += [int(rule.dither_moments), rule.seed]
        settings += [int(values.maximize), int(values.decoupled)]

    clipped = [g for g, i in zip(grads, structure.groups, strict=True) if structure.rules[i].clips]
    grad_norm = None
    if clipped:
        wide = any(grad.dtype in (torch.float64, torch.complex128) for grad in clipped)
        home = ([grad for grad in clipped if not grad.is_cpu] or clipped)[0]
        grad_norm = home.new_zeros((), dtype=torch.float64 if wide else torch.float32)
    _OPERATION(
        operands.written,
        grad_norm,
        grads,
        found_inf,
        scalars,
        is_number,
        settings,
        structure.groups,
        list(structure.positions),
        structure.with_maximum,
        structure.with_compensation,
    )
    return grad_norm


def _operation(
    written: list[Tensor],
    grad_norm: Tensor | None,
    grads: list[Tensor | None],
    found_inf: Tensor | None,
    scalars: list[Tensor],
    is_number: list[bool],
    settings: list[int],
    *indices: list[int],
) -> None:
    values = [x.item() if number else x for x, number in zip(scalars, is_number, strict=True)]
    rules, hyperparameters = [], []
    for group in range(len(settings) // _SETTINGS):
        own = settings[group * _SETTINGS : (group + 1) * _SETTINGS]
        amsgrad, clips, rounding, dither, seed, maximize, decoupled = own
        rules.append(Rule(bool(amsgrad), bool(clips), _ROUNDINGS[rounding], bool(dither), seed))
        numbers = values[group * len(SCALARS) : (group + 1) * len(SCALARS)]
        hyperparameters.append(Hyperparameters._make([*numbers, bool(maximize), bool(decoupled)]))
    structure = Structure(rules, *indices)
    measured = step(Operands(structure, written, grads, hyperparameters, Scaling(None, found_inf)))
    if grad_norm is not None and measured is not None:
        grad_norm.copy_(measured)


if internals.STEP_IS_TRACEABLE:
    _OPERATION = internals.define_mutating_op(
        "adam_step",
        "(Tensor(a!)[] written, Tensor(b!)? grad_norm, Tensor[] grads, Tensor? found_inf, "
        "Tensor[] scalars, bool[] is_number, int[] settings, int[] groups, int[] positions, "
        "int[] with_maximum, int[] with_compensation) -> ()",
        _operation,
    )
