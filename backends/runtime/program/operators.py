"""From the name of a step's operation to something to call."""

from __future__ import annotations

import functools
import math
import operator
from collections.abc import Callable, Collection, Sequence
from typing import Any, NamedTuple

import torch

from truefold.backends.runtime.errors import BackendUnavailableError, FormatError, brief
from truefold.backends.runtime.program import allowlist
from truefold.compat.torch_internals.calls import aten_calls


class Operation(NamedTuple):
    """A function, and the keywords that it takes."""

    call: Callable[..., Any]
    keywords: Sequence[str] = ()


def _cond(
    choice: Any, if_true: Callable[..., Any], if_false: Callable[..., Any], operands: list[Any]
) -> Any:
    return (if_true if choice else if_false)(None, *operands)


def _while_loop(
    test: Callable[..., Any], body: Callable[..., Any], carried: list[Any], others: list[Any]
) -> Any:
    while test(None, *carried, *others)[0]:
        carried = body(None, *carried, *others)
    return carried


_ARITHMETIC = "abs add and_ eq floordiv ge gt le lshift lt mod mul ne neg or_ pos pow rshift sub"

# Arithmetic on sizes, picking among an operator's results, and control flow.
PYTHON: dict[str, Callable[..., Any]] = {
    **{name: getattr(operator, name) for name in _ARITHMETIC.split()},
    "truediv": operator.truediv,
    "getitem": operator.getitem,
    "ceil": math.ceil,
    "floor": math.floor,
    "trunc": math.trunc,
    "sqrt": math.sqrt,
    "round": round,
    "sym_float": torch.sym_float,
    "sym_int": torch.sym_int,
    # torch 2.0 lacks it, and must get as far as being told that it is too old.
    "sym_ite": getattr(torch, "sym_ite", lambda choice, a, b: a if choice else b),
    "sym_max": torch.sym_max,
    "sym_min": torch.sym_min,
    "sym_not": torch.sym_not,
    "sym_sum": sum,
    "cond": _cond,
    "while_loop": _while_loop,
}


@functools.lru_cache(maxsize=4096)
def resolve(name: str) -> Operation:
    """The operation called `aten.NAME.OVERLOAD` or `python.NAME`.

    Raises:
        FormatError: It is not on the allowlist, or this torch does not have it.
    """
    match name.split("."):
        case ["python", function] if function in PYTHON:
            return Operation(PYTHON[function])
        case ["aten", base, overload] if allowlist.allows(base):
            if (found := aten_calls.find(f"aten::{base}", overload)) is None:
                raise FormatError(f"torch {torch.__version__} has no operator {brief(name)}")
            return of(found)
    raise FormatError(f"the operator {brief(name)} is not on the allowlist")


def resolve_custom(name: str, allowed: Collection[str]) -> Operation | None:
    """The operation called `NAMESPACE.NAME.OVERLOAD`, if `NAMESPACE::NAME` is `allowed`.

    Raises:
        BackendUnavailableError: Nothing in this process has defined it.
    """
    parts = name.split(".")
    if len(parts) != 3 or parts[0] == "aten" or (qualified := "::".join(parts[:2])) not in allowed:
        return None
    if (found := aten_calls.find(qualified, parts[2])) is None:
        raise BackendUnavailableError(
            f"the custom operator {brief(name)} is not defined; import what defines it first"
        )
    return of(found)


def of(overload: aten_calls.Operator) -> Operation:
    """The operation that calls one of torch's operators."""
    return Operation(aten_calls.caller(overload), aten_calls.keywords(overload))
