"""ATen operations on lazy tensors. `fuse`, `define` and the triton backend all come here."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from typing import Any, Literal

from truefold.compat.torch_internals.pytree import flatten
from truefold.compat.torch_internals.tracing import named_arguments, operator_name
from truefold.kernelgen.aten import pointwise_rules, reduction_rules, view_rules
from truefold.kernelgen.aten.lazy import Lazy
from truefold.kernelgen.aten.rules import AtenCall, Result, Rules
from truefold.kernelgen.ir.computation import Known
from truefold.kernelgen.ir.expression import COMPUTE_TYPES

Kind = Literal["pointwise", "reduction", "view"]

_RULES: dict[Kind, Rules] = {
    "reduction": reduction_rules.RULES,
    "view": view_rules.RULES,
    "pointwise": pointwise_rules.RULES,
}


def kind_of(name: str) -> Kind | None:
    """What the ATen operator of this name is; None if it cannot be fused."""
    return next((kind for kind, rules in _RULES.items() if name in rules), None)


def lower(
    operator: Any,
    args: Sequence[Any],
    kwargs: Mapping[str, Any],
    results: Sequence[Result],
    known: Known = bool,
    name: str | None = None,
) -> list[Lazy]:
    """The results of an ATen call whose tensors are lazy. torch has found their sizes and types.

    Raises:
        NotFusable: There is no rule for it, or for these arguments.
    """
    call = AtenCall(
        name or operator_name(operator), named_arguments(operator, args, kwargs), results, known
    )
    if (kind := kind_of(call.name)) is None:
        raise call.refusal("it is not pointwise work, a reduction or a view that kernels can do")
    operands = [each.dtype for each in flatten(call.args)[0] if isinstance(each, Lazy)]
    for dtype in [*operands, *(dtype for _, dtype in results)]:
        if dtype not in COMPUTE_TYPES:
            raise call.refusal(f"there is no kernel for {dtype}")
    return _RULES[kind][call.name](call)
