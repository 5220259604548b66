"""The computations of cross entropy against class indices, forward and backward."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass

import torch

from truefold.kernelgen.ir import formulas
from truefold.kernelgen.ir.computation import Computation, TensorSpec, by_row
from truefold.kernelgen.ir.expression import Node, apply, cast, const, is_finite, where
from truefold.kernelgen.ir.formulas import Row
from truefold.kernelgen.ir.opcodes import Op


@dataclass(frozen=True)
class Settings:
    """All of a call but its tensors. `dtype` is the loss's."""

    ignore_index: int
    reduction: str
    smoothing: float
    dtype: torch.dtype


def class_dim(rank: int) -> int:
    """The dim of the classes: the second, or the only one."""
    return min(1, rank - 1)


class _Terms:
    """What both passes know of an element: its logit, its class's weight, and its row's target."""

    def __init__(
        self, title: str, specs: Sequence[TensorSpec], weighted: bool, settings: Settings
    ) -> None:
        logits = specs[0]
        self.axis = axis = class_dim(len(logits.sizes))
        self.space = space = Computation(title, logits.sizes, (axis,), specs)
        self.row, self.x = Row(space, (axis,)), space.load(0, logits.strides)
        self.dtype, self.target = self.x.dtype, self.per_row(1)
        self.counted = self.target.ne(space.number(settings.ignore_index, torch.int64))
        self.known = (self.target >= 0) & (self.target < self.row.count(torch.int64))
        self.weight = self.target_weight = const(1, self.dtype)
        self.all_weights = self.row.count(self.dtype)
        if weighted:
            strides = [specs[2].strides[0] * (dim == axis) for dim in range(len(logits.sizes))]
            self.weight = cast(space.load(2, strides), self.dtype)
            self.target_weight = self.at_target(2, strides)
            self.all_weights = formulas.total(self.row, self.weight)
        self.sharp = const(1, self.dtype)
        self.smooth = None
        if settings.smoothing:
            self.sharp = space.number(1 - settings.smoothing, self.dtype)
            self.smooth = space.number(settings.smoothing, self.dtype) / self.row.count(self.dtype)

    def per_row(self, buffer: int) -> Node:
        """An input with one element for each row, or one in all."""
        strides = self.space.inputs[buffer].strides or [0] * (len(self.space.sizes) - 1)
        return self.space.load(buffer, by_row(strides, (self.axis,)))

    def at_target(self, buffer: int, strides: Sequence[int]) -> Node:
        """An input's element at the target's class; NaN if there is no such class."""
        step = self.space.number(strides[self.axis], torch.int64)
        row_start = [0 if dim == self.axis else stride for dim, stride in enumerate(strides)]
        found = self.space.load(buffer, row_start, only_if=self.known, plus=self.target * step)
        return where(self.known, cast(found, self.dtype), torch.nan)


def describe_forward(specs: Sequence[TensorSpec], settings: Settings) -> list[Computation]:
    terms = _Terms("cross_entropy", specs, len(specs) == 3, settings)
    space, row = terms.space, terms.row
    shift, summed = formulas.softmax_terms(row, terms.x)
    log_sum, chosen = apply(Op.LOG, summed), terms.at_target(0, specs[0].strides)
    loss = terms.sharp * terms.target_weight * (log_sum - (chosen - shift))
    if terms.smooth is not None:
        # Measured from the target's logit, so that a large common offset does not cancel.
        pivot = where(is_finite(chosen), chosen, 0)
        spread = formulas.total(row, terms.weight * (terms.x - pivot))
        loss += terms.smooth * ((log_sum - (pivot - shift)) * terms.all_weights - spread)
    loss, wide = where(terms.counted, loss, 0), terms.dtype
    space.store_rows(shift, wide)
    space.store_rows(log_sum, wide)
    space.store_rows(loss, settings.dtype if settings.reduction == "none" else wide)
    if settings.reduction == "none":
        return [space]
    if settings.reduction == "mean":
        space.store_rows(where(terms.counted, terms.target_weight, 0), wide)

    parts = space.outputs[2:]
    final = Computation(
        "cross_entropy_total", parts[0].sizes, tuple(range(len(parts[0].sizes))), parts
    )
    loss, *divisor = (
        formulas.total(Row(final, final.reduced), final.load(buffer, spec.strides))
        for buffer, spec in enumerate(parts)
    )
    final.store_rows(loss / divisor[0] if divisor else loss, settings.dtype)
    if divisor:
        final.store_rows(divisor[0], wide)
    return [space, final]


def describe_backward(specs: Sequence[TensorSpec], settings: Settings) -> list[Computation]:
    space, gradient = _gradient(specs, settings)
    space.store_elements(gradient, specs[0].dtype)
    return [space]


def describe_backward_in_place(
    specs: Sequence[TensorSpec], settings: Settings
) -> list[Computation]:
    space, gradient = _gradient(specs, settings)
    space.store_over(0, gradient)
    return [space]


def _gradient(specs: Sequence[TensorSpec], settings: Settings) -> tuple[Computation, Node]:
    first = len(specs) - 3 - (settings.reduction == "mean")
    terms = _Terms("cross_entropy_backward", specs, first == 3, settings)
    grad, shift, log_sum, *divisor = (
        cast(terms.per_row(buffer), terms.dtype) for buffer in range(first, len(specs))
    )
    scale = where(terms.known, grad / divisor[0] if divisor else grad, torch.nan)
    at_target = where(terms.counted, scale * terms.sharp * terms.target_weight, 0)
    position = terms.row.position()
    pull = where(position.eq(cast(terms.target, position.dtype)), at_target, 0)
    push = at_target
    if terms.smooth is not None:
        each = where(terms.counted, scale * terms.smooth, 0)
        pull, push = pull + each * terms.weight, push + each * terms.all_weights
    probability = apply(Op.FAST_EXP, (terms.x - shift) - log_sum)
    return terms.space, probability * push - pull
