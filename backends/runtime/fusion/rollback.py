"""Takes back a fused block's writes, when a later step finds that it cannot go on."""

from __future__ import annotations

from collections.abc import Callable, Hashable, Mapping, Sequence
from typing import Any

import torch

from truefold.backends.runtime import state
from truefold.backends.runtime.fusion.steps import OffPlan
from truefold.backends.runtime.program import effects


class Rollback:
    """For a block that updates state in place, and checks an ATen result after that.

    Whether such a check fails depends on which sizes are 0 or 1, and on nothing else that can
    change. So only the first call with each such pattern needs a copy of the state, and that is
    kept on the CPU.
    """

    def __init__(self, weights: Sequence[torch.Tensor], updated: Sequence[int]) -> None:
        self._weights, self._updated = weights, updated
        self._passed: set[Hashable] = set()
        self._recent: object = None  # The last table that passed.

    def call(self, run: Callable[[], Any], table: Sequence[Any], inputs: Sequence[Any]) -> Any:
        """What `run` gives. If it raises OffPlan, the state is as it was."""
        pattern = None if table is self._recent else _pattern(table)
        backup = None
        if pattern is not None and pattern not in self._passed:
            tensors = [*self._weights, *(inputs[index] for index in self._updated)]
            if not (tensors[0].is_cuda and torch.cuda.is_current_stream_capturing()):
                backup = [(tensor, state.snapshot(tensor)) for tensor in tensors]
        try:
            results = run()
        except OffPlan:
            if backup is None:
                raise RuntimeError(
                    "an operator's result is not what export recorded for these sizes, and the "
                    "call has changed part of the module's state"
                ) from None
            for tensor, value in backup:
                state.restore(tensor, value)
            raise
        self._passed.add(pattern)
        self._recent = table
        return results


def for_method(method: Mapping[str, Any], weights: Mapping[str, torch.Tensor]) -> Rollback | None:
    """None if all of the method's checks come before its first write."""
    names, updated = sorted(effects.written_weights(method["plain"])), method["updated"]
    if not names and not updated:
        return None
    block = method["block"]
    later = block["steps"][effects.first_write(block, {*names, *updated}) :]
    if not any(step["op"] == "truefold.conform" for step in later):
        return None
    return Rollback([weights[name] for name in names], updated)


def _pattern(table: Sequence[Any]) -> Hashable:
    return tuple(min(n, 2) for slot in table if isinstance(slot, tuple) for n in slot)
