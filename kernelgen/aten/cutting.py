"""Where a function that is not one kernel is cut: which operands of a call are stored first."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Protocol

from truefold.kernelgen.aten import pointwise_rules
from truefold.kernelgen.aten.lazy import Lazy

_KEEP_ORDER = ("_unsafe_view", "detach", "expand", "squeeze", "unsqueeze", "view")


class Policy(Protocol):
    def __call__(self, name: str, operands: Sequence[Lazy]) -> list[Lazy]: ...


def at_limits(name: str, operands: Sequence[Lazy]) -> list[Lazy]:
    """Only where the source would otherwise grow faster than the function."""
    if not any(each.must_be_stored for each in operands):
        return []
    # All of them, or one that stays just under a limit would grow with the function.
    return [each for each in operands if each.history.paths]


def at_reductions(name: str, operands: Sequence[Lazy]) -> list[Lazy]:
    """Also where a reduction's results are sliced, reduced again, or meet those of other rows.

    A scan's are stored before any such move too, since they come only in order.
    """
    rows = {(site.sizes, site.dims) for each in operands for site in each.history.sites}
    stays = len(rows) <= 1 and (name in pointwise_rules.RULES or name in _KEEP_ORDER)
    moved = [] if stays else [x for x in operands if x.is_reduced() or x.history.scanned]
    return at_limits(name, operands) or moved
