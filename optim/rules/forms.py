"""The one table of operations: each in Triton, in plain Python, and as torch's fastest call."""

from __future__ import annotations

import operator
from collections.abc import Callable
from typing import Any, NamedTuple

import torch
from torch import Tensor


class Forms(NamedTuple):
    """The ways to compute one operation.

    Attributes:
        triton: A template, whose operands all have one type.
        plain: On numbers or tensors, in a way that autograd can differentiate.
        aten: On tensors, if `plain` will not do. It first takes whether to overwrite the first.
        number: The operand that torch takes as a Python number, if it is one.
        neutral: The last operand with which the result is the first.
        fast_approx: A template for fp32 that may take a subnormal for 0, if that is cheaper.
    """

    triton: str
    plain: Callable[..., Any]
    aten: Callable[..., Any] | None = None
    number: int | None = None
    neutral: float | None = None
    fast_approx: str | None = None


def _method(name: str) -> Callable[..., Any]:
    names = (name, f"{name}_")

    def call(in_place: bool, x: Tensor, *args: Any, **kwargs: Any) -> Any:
        return getattr(x, names[in_place])(*args, **kwargs)

    return call


_add, _div, _addcmul, _addcdiv = map(_method, ("add", "div", "addcmul", "addcdiv"))


def _add_scaled(in_place: bool, x: Tensor, y: Tensor, alpha: Any) -> Any:
    if isinstance(alpha, Tensor):
        return _add(in_place, x, alpha * y)
    return _add(in_place, x, y, alpha=alpha)


def _with_value(call: Callable[..., Any]) -> Callable[..., Any]:
    def scaled(in_place: bool, x: Tensor, y: Tensor, z: Tensor, value: Any) -> Any:
        if isinstance(value, Tensor):
            return call(in_place, x, y * value, z)
        return call(in_place, x, y, z, value=value)

    return scaled


def _div_add(in_place: bool, x: Tensor, divisor: Any, addend: Tensor) -> Any:
    if isinstance(divisor, Tensor) or divisor != 1:
        x, in_place = _div(in_place, x, divisor), True
    return _add(in_place, x, addend)


def _root(x: Any) -> Any:
    if not (isinstance(x, Tensor) and x.requires_grad):
        return x.sqrt() if isinstance(x, Tensor) else x**0.5
    # Where every gradient so far was zero, sqrt's infinite slope would make the derivative NaN.
    zero = x == 0
    return torch.where(zero, x.detach(), torch.where(zero, torch.ones_like(x), x).sqrt())


def _where(condition: Any, x: Any, y: Any) -> Any:
    if not isinstance(condition, Tensor):
        return x if condition else y
    widest = torch.float32 if condition.device.type == "mps" else torch.float64
    dtype = next((each.dtype for each in (x, y) if isinstance(each, Tensor)), widest)
    x, y = (e if isinstance(e, Tensor) else condition.new_full((), e, dtype=dtype) for e in (x, y))
    return torch.where(condition, x.to(condition.device), y.to(condition.device))


def _special(function: str, operand: str) -> str:
    """One instruction of the special function unit. Triton's own take five to ten."""
    asm = f"{function}.approx.ftz.f32 $0, $1;"
    return f'tl.inline_asm_elementwise("{asm}", "=f,f", [{operand}], tl.float32, True, 1)'


FORMS = {
    "plus": Forms("{0} + {1}", operator.add, _add),
    "minus": Forms("{0} - {1}", operator.sub, _method("sub")),
    "times": Forms("{0} * {1}", operator.mul, _method("mul"), neutral=1.0),
    "over": Forms("{0} / {1}", operator.truediv, _div),
    "negative": Forms("0 - {0}", operator.neg, _method("neg")),
    "abs": Forms("tl.where({0} < 0, 0 - {0}, {0})", abs, _method("abs")),
    "sqrt": Forms("tl.sqrt({0})", _root, _method("sqrt"), fast_approx=_special("sqrt", "{0}")),
    "sign": Forms(
        "tl.where({0} > 0, one, tl.where({0} < 0, 0 - one, one - one))", torch.sign, _method("sign")
    ),
    "less": Forms("{0} < {1}", operator.lt),
    "equal": Forms("{0} == {1}", operator.eq),
    "where": Forms("tl.where({0}, {1}, {2})", _where),
    "maximum": Forms(
        "tl.where(({0} > {1}) | ({0} != {0}), {0}, {1})",
        torch.maximum,
        lambda in_place, x, y: torch.maximum(x, y, out=x if in_place else None),
    ),
    "add": Forms(
        "tl.where({2} == 0, {0}, fma({2}, {1}, {0}))",
        lambda x, y, alpha: x + alpha * y,
        _add_scaled,
        number=2,
        neutral=0.0,
    ),
    "lerp": Forms(
        # From the nearer end, as torch does.
        "fma(tl.where({2} < 0.5, {2}, {2} - 1), {1} - {0}, tl.where({2} < 0.5, {0}, {1}))",
        lambda x, y, weight: x + weight * (y - x),
        _method("lerp"),
        number=2,
    ),
    "addcmul": Forms(
        "fma({3} * {1}, {2}, {0})",
        lambda x, y, z, value: x + value * y * z,
        _with_value(_addcmul),
        number=3,
    ),
    "addcdiv": Forms(
        "fma({3}, {1} / {2}, {0})",
        lambda x, y, z, value: x + value * y / z,
        _with_value(_addcdiv),
        number=3,
        fast_approx=f"fma({{3}}, {{1}} * {_special('rcp', '{2}')}, {{0}})",
    ),
    "div_add": Forms(
        "fma({0}, 1 / {1}, {2})",
        lambda x, divisor, addend: x / divisor + addend,
        _div_add,
        number=1,
    ),
    # A kernel computes all of these in one loop.
    "bias_correction": Forms("", lambda beta, step: 1 - beta**step),
}
