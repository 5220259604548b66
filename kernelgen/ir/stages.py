"""The order of a row's folds. Those that need another's result make a later stage."""

from __future__ import annotations

from collections.abc import Iterable, Sequence

from truefold.kernelgen.ir.computation import Store, roots_of
from truefold.kernelgen.ir.expression import Node, walk
from truefold.kernelgen.ir.opcodes import Op


def is_serial(value: Node) -> bool:
    return value.op is Op.FOLD and value.detail.serial


def is_parallel(value: Node) -> bool:
    """Whether `value` is a fold whose elements are spread over lanes."""
    return value.op is Op.FOLD and not value.detail.serial


def stages(roots: Iterable[Node]) -> list[list[Node]]:
    """The folds under `roots`, grouped so that each needs only those of earlier groups."""
    depth: dict[Node, int] = {}
    for each in walk(roots):
        depth[each] = max((depth[arg] for arg in each.args), default=0) + is_parallel(each)
    folds = list(filter(is_parallel, depth))
    count = max(depth.values())
    return [[fold for fold in folds if depth[fold] == stage + 1] for stage in range(count)]


def need_no_fold(stores: Sequence[Store]) -> bool:
    return not any(each.op is Op.FOLD for each in walk(roots_of(stores)))


def partial_states(stores: Sequence[Store]) -> list[tuple[Node, int]]:
    """Each field of each fold, in the order in which a split plan keeps them."""
    folds = (fold for stage in stages(roots_of(stores)) for fold in stage)
    return [(fold, field) for fold in folds for field in range(len(fold.args))]


def is_lane_by_lane(stores: Sequence[Store], tl_reduce: bool) -> bool:
    """Whether some fold must meet a block's lanes one at a time."""
    folds = filter(is_parallel, walk(roots_of(stores)))
    return not tl_reduce and any(not fold.detail.reduction.fold for fold in folds)
