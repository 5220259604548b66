"""Lets tests and tuning put another heuristic in place of ours."""

from __future__ import annotations

import contextlib
from collections.abc import Callable, Iterator
from typing import TypeVar

from truefold.kernelgen.tiling.heuristics import by_size
from truefold.kernelgen.tiling.kernel_spec import ScheduleName, Tile
from truefold.kernelgen.tiling.layout import Layout
from truefold.kernelgen.tiling.sizing import Choice, power_of_two, row_block, vector_width
from truefold.kernelgen.tiling.workload import UNROLLED, Workload

T = TypeVar("T")
Heuristic = Callable[[Layout, Workload, int], Choice]

_in_force: list[Heuristic] = [by_size]
# Called when the heuristic changes, so that plans made by the last one are dropped.
listeners: list[Callable[[], None]] = []


def choose(layout: Layout, work: Workload, processors: int) -> Choice:
    """The choice of the heuristic in force."""
    return _in_force[-1](layout, work, processors)


def using(heuristic: Heuristic) -> contextlib.AbstractContextManager[None]:
    """Puts `heuristic` in place of ours, in the whole process."""
    return replacing(_in_force, heuristic)


@contextlib.contextmanager
def replacing(in_force: list[T], heuristic: T) -> Iterator[None]:
    """Puts `heuristic` last in a family's list of them, for a while."""
    in_force.append(heuristic)
    try:
        for listener in listeners:
            listener()
        yield
    finally:
        in_force.pop()
        for listener in listeners:
            listener()


def forced(name: ScheduleName, block: int = 16) -> contextlib.AbstractContextManager[None]:
    """Forces a schedule, with `block` elements to a step, so that small tests reach all of it.

    Where the schedule cannot apply (a long row unrolled, or no row at all), ours is used.
    """

    def heuristic(layout: Layout, work: Workload, processors: int) -> Choice:
        if not layout.reduced or (name == "unrolled" and layout.length > UNROLLED):
            return by_size(layout, work, processors)
        across_rows = name == "column" or (name == "unrolled" and layout.across_rows(layout.leader))
        vector = vector_width(layout, across_rows, (4,))
        if name == "unrolled":
            return Tile(row_block(layout, 8), 1, UNROLLED, 1, vector, across_rows), 1
        contiguous = len(layout.reduced) == 1 and layout.reduced[0].strides[layout.leader] == 1
        peel = contiguous and vector == 1 and not across_rows and layout.length >= 8
        lanes = (power_of_two(layout.length, 8) if name == "persistent" else block) // 2
        split = name == "split" or (name == "column" and layout.length > 2 * block)
        rows, looped = 1 if peel else row_block(layout, 4), name != "persistent"
        vector = 4 if peel else vector
        return Tile(rows, lanes, 2, 1, vector, across_rows, looped, split, 8 * peel), 3

    return using(heuristic)
