"""ATen operations on lazy tensors. `fuse`, `define` and the triton backend all come here."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from typing import Any, Literal

from truefold.compat.torch_internals.tracing import named_arguments, operator_name
from truefold.kernelgen.aten import (
    eager_errors,
    index_rules,
    pointwise_rules,
    pool_rules,
    reduction_rules,
    scan_rules,
    selection_rules,
    view_rules,
)
from truefold.kernelgen.aten.lazy import Lazy
from truefold.kernelgen.aten.rules import AtenCall, Result, Rules
from truefold.kernelgen.errors import TorchRejects
from truefold.kernelgen.ir.computation import Known
from truefold.kernelgen.ir.expression import COMPUTE_TYPES

Kind = Literal["pointwise", "reduction", "view"]

_RULES: tuple[tuple[Kind, Rules], ...] = (
    ("reduction", reduction_rules.RULES),
    ("reduction", selection_rules.RULES),
    ("reduction", scan_rules.RULES),
    ("reduction", pool_rules.RULES),
    ("pointwise", pool_rules.BACKWARD),
    ("pointwise", scan_rules.FLIP),
    ("view", view_rules.RULES),
    ("pointwise", pointwise_rules.RULES),
    ("pointwise", index_rules.RULES),
)
_NEVER_REJECTED = ("arange", "to", "_to_copy", "truefold::uniform")
# Other pointwise operators take a 0-dim tensor on the host for a number.
ON_ONE_DEVICE = ("clamp", "clamp_min", "clamp_max", "logaddexp")
RULES = {name: (kind, rule) for kind, rules in _RULES for name, rule in rules.items()}


def kind_of(name: str) -> Kind | None:
    """What the ATen operator of this name is; None if it cannot be fused."""
    return RULES[name][0] if name in RULES else None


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
        TorchRejects: Eager torch would raise on it.
    """
    call = AtenCall(
        name or operator_name(operator), named_arguments(operator, args, kwargs), results, known
    )
    if call.name not in RULES:
        raise call.refusal("it is not pointwise work, a reduction or a view that kernels can do")
    for dtype in [*(each.dtype for each in call.tensors), *(dtype for _, dtype in results)]:
        if dtype not in COMPUTE_TYPES:
            raise call.refusal(f"there is no kernel for {dtype}")
    if any(each.must_be_stored for each in call.tensors):
        raise call.refusal("its operand would be computed too many times over")
    if call.name in ON_ONE_DEVICE and len({each.on_host for each in call.tensors}) > 1:
        raise TorchRejects(f"on a GPU, torch's {call.name} takes no tensor from the host")
    checked = call.name in pointwise_rules.RULES and call.name not in _NEVER_REJECTED
    if checked and (error := eager_errors.error_of(operator, call.args)):
        raise TorchRejects(f"torch rejects {call.name}: {error}")
    return RULES[call.name][1](call)
