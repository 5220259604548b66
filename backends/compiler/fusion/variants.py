"""Runs a function of symbolic sizes down every branch that their ranges allow."""

from __future__ import annotations

from collections.abc import Callable, Iterator
from typing import Any, TypeVar

from truefold import symshape
from truefold.symshape import ShapeEnv

S = TypeVar("S")
T = TypeVar("T")


def every_branch(
    env: ShapeEnv, prepare: Callable[[ShapeEnv], S], function: Callable[[S], T]
) -> Iterator[tuple[ShapeEnv, T]]:
    """Each outcome of `function`, with the environment whose guards lead to it.

    `env` has no hints, so a branch that it cannot decide raises, and both ways are then tried.
    Every size therefore passes the guards of exactly one outcome. No search for example sizes
    is involved, so none can be missed; at worst an outcome has no size at all. `prepare` makes
    the function's argument before any branch is taken, and so makes it alike for all.

    >>> env = ShapeEnv()
    >>> n = env.symbol("n", min=1, max=100)
    >>> def block(n):
    ...     return 16 if n <= 16 else 128 if n <= 128 else 1024
    >>> found = every_branch(env, lambda fork: fork.adopt(n), block)
    >>> [(*map(str, env.guards), outcome) for env, outcome in found]
    [('n <= 16', 16), ('n >= 17', 128)]
    """
    waiting: list[tuple[Any, ...]] = [()]
    while waiting:
        taken, fork = waiting.pop(), env.with_hints({}, keep_guards=True)
        prepared = prepare(fork)
        try:
            for condition in taken:
                fork.require(fork.adopt(condition))
        except symshape.GuardError:
            continue
        try:
            outcome = function(prepared)
        except symshape.UndecidableError as error:
            if error.condition is None:
                raise
            waiting += [(*taken, symshape.sym_not(error.condition)), (*taken, error.condition)]
        else:
            yield fork, outcome
