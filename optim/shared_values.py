"""Keeps groups apart when they are given the same hyperparameter tensor.

A scheduler writes each group's `lr` in place, so groups that held one tensor would overwrite
each other. Each gets a copy instead. A write to the original still has to reach them all, so the
copies follow it.
"""

from __future__ import annotations

from collections import defaultdict

import torch
from torch import Tensor

from truefold.compat.torch_internals import optimizer as internals
from truefold.optim.options import Group
from truefold.optim.rules.rule import Rule


class SharedValue:
    """A user's tensor, and the copies of it that groups hold."""

    def __init__(self, original: Tensor) -> None:
        self.original = original
        self.copies: list[Tensor] = []
        self._seen = original.clone()
        self._version = internals.version(original)

    def __setstate__(self, state: dict[str, object]) -> None:
        # An unpickled tensor counts its versions afresh.
        vars(self).update(state)
        unchanged = torch.equal(self.original, self._seen)
        self._version = internals.version(self.original) if unchanged else -1

    def follow(self) -> None:
        """Passes on a change of the original. An unchanged one costs no launch."""
        version = internals.version(self.original)
        if version != self._version:
            self._version = version
            for copy in (*self.copies, self._seen):
                copy.copy_(self.original)
        elif version is None or self.original.is_cpu:
            self.follow_by_value()

    def follow_by_value(self) -> None:
        """`follow` as tensor operations alone, which a graph can repeat."""
        changed = self.original != self._seen
        for copy in self.copies:
            copy.copy_(torch.where(changed, self.original, copy))
        self._seen.copy_(self.original)


def separate(groups: list[Group], rules: list[Rule], shared: list[SharedValue]) -> None:
    """Replaces each tensor that `groups` hold more than once with copies, listed in `shared`."""
    holders = defaultdict(list)
    for group, rule in zip(groups, rules, strict=True):
        for scalar in rule.scalars:
            value = scalar.read(group)
            # A copy would cut a differentiable step off from the tensor being learned.
            if isinstance(value, Tensor) and not value.requires_grad:
                holders[value].append((group, scalar))
    known = {value.original: value for value in shared}
    for original, places in holders.items():
        if original not in known:
            if len(places) == 1:
                continue
            known[original] = SharedValue(original)
            shared.append(known[original])
        for group, scalar in places:
            known[original].copies.append(original.clone())
            scalar.write(group, known[original].copies[-1])
