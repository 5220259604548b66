"""Rewrites expressions until each operation has a template of Triton."""

from __future__ import annotations

import torch

from truefold import compat
from truefold.kernelgen.ir import ops
from truefold.kernelgen.ir.expression import Node, rebuild, settled, walk
from truefold.kernelgen.ir.op_info import APPROXIMATE, Either, Form
from truefold.kernelgen.ir.opcodes import STRUCTURAL

# The names of the feature flags that are on, of those that a kernel's source depends on.
Flags = frozenset[str]

_FLAGS = ("tl_reduce", "tl_propagate_nan", "tl_inline_asm", "tl_scan")


def flags_in_force() -> Flags:
    features = compat.features()
    return frozenset(name for name in _FLAGS if getattr(features, name))


class Expander:
    """Remembers what it has rewritten, so that its work is linear in the size of a kernel."""

    def __init__(self, flags: Flags) -> None:
        self._flags = flags
        self._done: dict[Node, Node] = {}

    def __call__(self, root: Node) -> Node:
        for each in walk([root], lambda each: each not in self._done):
            if each not in self._done:
                found = self._done[each] = self._expanded(each)
                self._done[found] = found
        return self._done[root]

    def form(self, value: Node) -> Form:
        """How `value`'s operation is written, for its types and under the flags."""
        row, operand = ops.TABLE[value.op], value.args[-1]
        form = row.fast_approx if row.fast_approx and value.detail is APPROXIMATE else row.triton
        while isinstance(form, Either):
            holds = {
                "bool": operand.dtype is torch.bool,
                "float": operand.is_float,
                "fp32": operand.dtype is torch.float32,
                "int32": operand.dtype is torch.int32,
                "bf16": value.detail is torch.bfloat16,
            }.get(form.when, form.when in self._flags)
            form = form.then if holds else form.otherwise
        return form

    def _expanded(self, value: Node) -> Node:
        args = [self._done[arg] for arg in value.args]
        if value.op not in STRUCTURAL and callable(form := self.form(value)):
            found = form(*ops.with_detail(value, args))
            return found if found in args else self(settled(found))
        return rebuild(value.op, args, value.dtype, value.detail)
