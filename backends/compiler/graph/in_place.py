"""Finds in-place calls that eager torch refuses, as `mul_(0.5)` of integers.

Tracing lets them pass, and then makes each a call and a cast, which would give a number.
"""

from __future__ import annotations

import operator
from collections.abc import Iterable, Iterator
from typing import Any

import torch
from torch.fx import Node

from truefold.compat.torch_internals.graphs import aot_autograd, export

_SIGNS = ("add", "and", "floordiv", "mod", "mul", "or", "pow", "sub", "truediv", "xor")
_OPERATORS = [getattr(operator, f"i{name}") for name in _SIGNS]


def refused_casts(nodes: Iterable[Node]) -> Iterator[tuple[Node, str]]:
    """Each such call of an exported graph or of Dynamo's, with torch's own message."""
    for node in nodes:
        name = node.target if node.op == "call_method" else export.base_name(node.target)
        in_place = node.target in _OPERATORS or str(name).endswith("_")
        changed = _example(node.args[0]) if in_place and node.args else None
        if not isinstance(changed, torch.Tensor) or changed.is_floating_point():
            continue
        if "can't be cast" in (error := _error(node)):
            yield node, error


def _example(node: Any) -> Any:
    return node.meta.get("val", node.meta.get("example_value")) if isinstance(node, Node) else None


def _error(node: Node) -> str:
    """What the call raises on empty tensors of the same types, if anything."""

    def stand_in(operand: Node) -> Any:
        value = _example(operand)
        if isinstance(value, torch.Tensor):
            return torch.ones((0,) * bool(value.dim()), dtype=value.dtype, device="cpu")
        return 1.0 if isinstance(value, float | torch.SymFloat) else 1

    with aot_autograd.outside_tracing(), torch.random.fork_rng(devices=[]):
        args, kwargs = torch.fx.map_arg((node.args, node.kwargs), stand_in)
        call = getattr(torch.Tensor, node.target) if isinstance(node.target, str) else node.target
        try:
            call(*args, **kwargs)
        except (RuntimeError, TypeError, IndexError, ValueError) as error:
            return str(error).partition("\n")[0]
    return ""
