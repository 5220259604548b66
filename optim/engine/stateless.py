"""A step for callers that keep no optimizer: the functional forms, and a compiled graph.

To torch.compile the whole step is one custom operation. It runs the eager code, so the result is
the same to the bit, and compiling takes no longer for a large model's kernels than for a small's.
"""

from __future__ import annotations

import functools
from collections.abc import Iterator
from itertools import islice
from typing import Any, get_args

import torch
from torch import Tensor

from truefold.compat.torch_internals import optimizer as internals
from truefold.optim.engine.operands import Operands, Scaling, Structure, columns_of
from truefold.optim.engine.stepper import Stepper
from truefold.optim.options import GroupConfig, GroupValues, Rounding
from truefold.optim.rules.rule import RULES

_ROUNDINGS = get_args(Rounding)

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
    grad_scale, found_inf, skipped = operands.scaling
    if grad_scale is not None:
        for grad in grads:
            grad.mul_(grad_scale.to(grad.device).reciprocal().reshape(()))

    scalars: list[Tensor] = []
    is_number: list[bool] = []
    settings: list[int] = []
    # A float argument would be a constant of the graph. A product with a tensor is an input.
    one = torch.ones((), dtype=torch.float64, device="cpu")
    for config, values in zip(structure.configs, operands.values, strict=True):
        for value in values.scalars:
            is_number.append(not isinstance(value, Tensor))
            scalars.append(value if isinstance(value, Tensor) else one * value)
        settings += _encode(config) + [int(switch) for switch in values.switches]

    pairs = zip(grads, structure.groups(), strict=True)
    clipped = [grad for grad, group in pairs if structure.configs[group].clips]
    grad_norm = None
    if clipped:
        wide = any(grad.dtype in (torch.float64, torch.complex128) for grad in clipped)
        home = ([grad for grad in clipped if not grad.is_cpu] or clipped)[0]
        grad_norm = home.new_zeros((), dtype=torch.float64 if wide else torch.float32)
    _OPERATION(
        operands.written,
        grad_norm,
        skipped,
        grads,
        found_inf,
        scalars,
        is_number,
        settings,
        structure.counts,
        list(structure.positions),
    )
    return grad_norm


def _encode(config: GroupConfig) -> list[int]:
    """`config` as ints, which an operation can take."""
    return [
        config.rule.number,
        *[int(moment.name in config.moments) for moment in config.rule.moments],
        *[int(x) for x in (config.counts, config.clips, config.dither_moments, config.quantized)],
        _ROUNDINGS.index(config.rounding),
        config.seed,
        len(config.settings),
        *config.settings,
    ]


def _decode(ints: Iterator[int]) -> GroupConfig:
    rule = RULES[next(ints)]
    moments = tuple([moment.name for moment in rule.moments if next(ints)])
    counts, clips, dither, quantized = map(bool, islice(ints, 4))
    rounding, seed = _ROUNDINGS[next(ints)], next(ints)
    settings = tuple(islice(ints, next(ints)))
    return GroupConfig(rule, moments, counts, clips, rounding, dither, quantized, seed, settings)


def _operation(
    written: list[Tensor],
    grad_norm: Tensor | None,
    skipped: Tensor | None,
    grads: list[Tensor | None],
    found_inf: Tensor | None,
    scalars: list[Tensor],
    is_number: list[bool],
    settings: list[int],
    counts: list[int],
    positions: list[int],
) -> None:
    numbers = (x.item() if number else x for x, number in zip(scalars, is_number, strict=True))
    ints, configs, values = iter(settings), [], []
    for _ in counts:
        configs.append(_decode(ints))
        rule = configs[-1].rule
        switches = list(map(bool, islice(ints, len(rule.switches))))
        values.append(GroupValues(list(islice(numbers, len(rule.scalars))), switches))
    structure = Structure(configs, counts, positions, columns_of(configs, counts, written))
    measured = step(Operands(structure, written, grads, values, Scaling(None, found_inf, skipped)))
    if grad_norm is not None and measured is not None:
        grad_norm.copy_(measured)


if internals.STEP_IS_TRACEABLE:
    _OPERATION = internals.define_mutating_op(
        "optimizer_step",
        "(Tensor(a!)[] written, Tensor(b!)? grad_norm, Tensor(c!)? skipped, Tensor[] grads, "
        "Tensor? found_inf, Tensor[] scalars, bool[] is_number, int[] settings, int[] counts, "
        "int[] positions) -> ()",
        _operation,
    )
