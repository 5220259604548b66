"""The order of a computation's folds. Those that need another's result make a later stage."""

from __future__ import annotations

from collections.abc import Sequence

from truefold.kernelgen.ir.expression import Node, walk


def stages(stores: Sequence[tuple[int, Node]]) -> list[list[Node]]:
    """The folds under `stores`, grouped so that each needs only those of earlier groups."""
    depth: dict[Node, int] = {}
    for each in walk(value for _, value in stores):
        depth[each] = max((depth[arg] for arg in each.args), default=0) + (each.op == "fold")
    folds = [each for each in depth if each.op == "fold"]
    count = max(depth.values())
    return [[fold for fold in folds if depth[fold] == stage + 1] for stage in range(count)]


def partial_states(stores: Sequence[tuple[int, Node]]) -> list[tuple[Node, int]]:
    """Each field of each fold, in the order in which a split plan keeps them."""
    return [(fold, i) for stage in stages(stores) for fold in stage for i in range(len(fold.args))]


def is_lane_by_lane(stores: Sequence[tuple[int, Node]], tl_reduce: bool) -> bool:
    """Whether some fold must meet a block's lanes one at a time."""
    return not tl_reduce and any(not fold.detail.fold for each in stages(stores) for fold in each)
