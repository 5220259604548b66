"""Hands a kernel's dead output to a later kernel, which saves the allocator a call."""

from __future__ import annotations

from collections.abc import Hashable, Sequence
from dataclasses import dataclass
from typing import Generic, TypeVar

T = TypeVar("T", bound=Hashable)


@dataclass(frozen=True)
class Lifetime(Generic[T]):
    """The memory of `owner`, written at time `born` and read up to `last_read`.

    Attributes:
        kind: Equal for buffers that can stand in for each other. None for one that cannot be
            shared: ATen made it, or it may be returned.
    """

    owner: T
    born: int
    last_read: int
    size: int
    kind: Hashable | None


def reuse(lifetimes: Sequence[Lifetime[T]]) -> dict[T, T]:
    """For each owner that can do without memory of its own, the one whose memory it takes.

    A dead buffer is kept for its next owner only where that does not raise the peak.

    >>> a, b, c = (Lifetime(name, t, t + 1, 8, "row") for t, name in enumerate("abc"))
    >>> reuse([a, b, c])
    {'c': 'a'}
    >>> reuse([a, Lifetime("wide", 2, 2, 100, None), Lifetime("late", 3, 4, 8, "row")])
    {}
    """
    in_use = [0] * (max((each.last_read for each in lifetimes), default=0) + 1)
    for each in lifetimes:
        for time in range(each.born, each.last_read + 1):
            in_use[time] += each.size
    peak = max(in_use)
    taken: dict[T, T] = {}
    spare: dict[Hashable, list[Lifetime[T]]] = {}
    for each in sorted(lifetimes, key=lambda each: each.born):
        if each.kind is None:
            continue
        others = spare.setdefault(each.kind, [])
        if dead := [other for other in others if other.last_read < each.born]:
            latest = max(dead, key=lambda other: other.last_read)
            idle = range(latest.last_read + 1, each.born)
            if all(in_use[time] + each.size <= peak for time in idle):
                for time in idle:
                    in_use[time] += each.size
                taken[each.owner] = latest.owner
                others.remove(latest)
        others.append(each)
    return taken
