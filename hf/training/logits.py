"""Logits that are not computed unless something other than a cross-entropy reads them.

Between its head and its loss, a model casts, reshapes, slices, scales and caps. Each such call
on `DeferredLogits` only changes a `Formula`. Any other call computes the logits after all, by
replaying those calls as they were made, so no model gets a wrong value.
"""

from __future__ import annotations

import dataclasses
import inspect
import math
from collections.abc import Callable
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from truefold.compat.torch_internals import pytree

_PROPERTIES = {getattr(Tensor, name).__get__ for name in ("device", "dtype", "ndim", "shape")}
_QUERIES = _PROPERTIES | {Tensor.dim, Tensor.size, Tensor.is_floating_point}
_CROSS_ENTROPY = inspect.signature(F.cross_entropy)


@dataclasses.dataclass(frozen=True)
class Formula:
    """`scale * head(hidden)`, or `cap * tanh(scale * head(hidden))`, as `dtype`."""

    hidden: Tensor
    classes: int
    dtype: torch.dtype
    scale: float = 1.0
    cap: float | None = None

    @property
    def shape(self) -> tuple[int, ...]:
        return (*self.hidden.shape[:-1], self.classes)


class Tape:
    """The calls that followed one call of a head.

    Args:
        logits: Runs the head as it is.
        loss: Runs the head and a cross-entropy as one, from a formula and torch's arguments.

    Attributes:
        fused: `loss` was called.
        read_by: The name of the first call that needed the logits' values.
    """

    def __init__(self, logits: Callable[[], Tensor], loss: Callable[..., Tensor]) -> None:
        self.fused = False
        self.read_by: str | None = None
        self._loss = loss
        self._calls: list[Callable[..., Tensor]] = [logits]
        self._values: list[Tensor] = []

    def defer(self, formula: Formula) -> DeferredLogits:
        """What stands for the result of the last recorded call."""
        # One element, so that shapes and types read true. What goes around us gets NaN.
        filler = torch.full((), math.nan, dtype=formula.dtype, device=formula.hidden.device)
        deferred: DeferredLogits = filler.expand(formula.shape).as_subclass(DeferredLogits)
        deferred.tape, deferred.step, deferred.formula = self, len(self._calls) - 1, formula
        return deferred

    def value(self, step: int, reader: str) -> Tensor:
        if self.read_by is None:
            self.read_by = reader
            self._values.append(self._calls[0]())
            for call in self._calls[1:]:
                self._values.append(call(self._values))
        return self._values[step]

    def follow(self, x: DeferredLogits, func: Any, args: Any, kwargs: Any) -> Tensor | None:
        """The result of `func(x, *args, **kwargs)`, or None if that takes the values."""
        if self.read_by is not None:
            return None
        if func is F.cross_entropy:
            return self._cross_entropy(x.formula, args, kwargs)
        rule = _RULES.get(func)
        if rule is None or (formula := rule(x.formula, func, args, kwargs)) is None:
            return None
        step = x.step
        self._calls.append(lambda values: func(values[step], *args, **kwargs))
        return self.defer(formula)

    def _cross_entropy(self, formula: Formula, args: Any, kwargs: Any) -> Tensor | None:
        options = _CROSS_ENTROPY.bind(None, *args, **kwargs).arguments
        del options["input"]
        target, legacy = (
            options.pop("target"),
            [options.pop(n, None) for n in ("size_average", "reduce")],
        )
        if len(formula.shape) != 2 or target.is_floating_point() or legacy != [None, None]:
            return None
        self.fused = True
        return self._loss(formula, target, **options)


class DeferredLogits(Tensor):
    """Has the logits' shape, type and device, and none of their memory."""

    tape: Tape
    step: int
    formula: Formula

    @classmethod
    def __torch_function__(cls, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        if func in _QUERIES:
            return super().__torch_function__(func, types, args, kwargs)  # type: ignore[no-untyped-call]
        deferred = [x for x in pytree.flatten((args, kwargs))[0] if isinstance(x, cls)]
        if len(deferred) == 1 and args and (x := deferred[0]) is args[0]:
            result = x.tape.follow(x, func, args[1:], kwargs)
            if result is not None:
                return result
        args, kwargs = computed((args, kwargs), getattr(func, "__name__", str(func)))
        return func(*args, **kwargs)


def computed(nest: Any, reader: str) -> Any:
    """`nest` with real logits in place of deferred ones."""
    return pytree.tree_map(
        lambda x: x.tape.value(x.step, reader) if isinstance(x, DeferredLogits) else x, nest
    )


# Each rule gives the formula after a call, or None if it has no such form.


def _converted(formula: Formula, func: Any, args: Any, kwargs: Any) -> Formula | None:
    like = func(formula.hidden.new_empty(0, dtype=formula.dtype), *args, **kwargs)
    if like.device != formula.hidden.device or like.dtype not in (formula.dtype, torch.float32):
        return None
    return dataclasses.replace(formula, dtype=like.dtype)


def _reshaped(formula: Formula, func: Any, args: Any, kwargs: Any) -> Formula | None:
    like = func(torch.empty(formula.shape, dtype=formula.dtype, device="meta"), *args, **kwargs)
    if like.shape[-1:] != (formula.classes,) or like.dtype != formula.dtype:
        return None
    hidden = formula.hidden.reshape(*like.shape[:-1], formula.hidden.shape[-1])
    return dataclasses.replace(formula, hidden=hidden)


def _sliced(formula: Formula, func: Any, args: Any, kwargs: Any) -> Formula | None:
    index = args[0] if isinstance(args[0], tuple) else args
    if not all(each is ... or isinstance(each, slice) for each in index):
        return None
    slices = [each for each in index if each is not ...]
    reaches_classes = len(slices) >= len(formula.shape) or ... in index[:-1]
    if reaches_classes and slices[-1] != slice(None):
        return None
    return dataclasses.replace(formula, hidden=formula.hidden[index])


def _scaled(formula: Formula, func: Any, args: Any, kwargs: Any) -> Formula | None:
    if kwargs or not isinstance(args[0], int | float) or not 0 < args[0] < math.inf:
        return None
    factor = 1 / args[0] if "div" in func.__name__ else args[0]
    if formula.cap is None:
        return dataclasses.replace(formula, scale=formula.scale * factor)
    return dataclasses.replace(formula, cap=formula.cap * factor)


def _capped(formula: Formula, func: Any, args: Any, kwargs: Any) -> Formula | None:
    return dataclasses.replace(formula, cap=1.0) if formula.cap is None and not kwargs else None


_RULES: dict[object, Callable[[Formula, Any, Any, Any], Formula | None]] = {
    **dict.fromkeys([Tensor.contiguous, Tensor.float, Tensor.to], _converted),
    **dict.fromkeys([Tensor.flatten, Tensor.reshape, Tensor.view], _reshaped),
    **dict.fromkeys([Tensor.div, Tensor.mul, torch.div, torch.mul], _scaled),
    **dict.fromkeys([Tensor.tanh, torch.tanh], _capped),
    Tensor.__getitem__: _sliced,
}
