"""Runs a function of symbolic sizes down every branch that their ranges allow."""

from __future__ import annotations

from collections.abc import Callable, Iterator
from typing import TypeVar

from truefold import symshape
from truefold.symshape import ShapeEnv

T = TypeVar("T")


def every_branch(env: ShapeEnv, function: Callable[[ShapeEnv], T]) -> Iterator[tuple[ShapeEnv, T]]:
    """Each outcome of `function`, with the environment whose guards lead to it.

    `env` has no hints, so a branch that it cannot decide raises, and both ways are then tried.
    Every size therefore passes the guards of exactly one outcome. No search for example sizes
    is involved, so none can be missed; at worst an outcome has no size at all.

    >>> env = ShapeEnv()
    >>> n = env.symbol("n", min=1, max=100)
    >>> def block(env):
    ...     n = env.symbols["n"]
    ...     return 16 if n <= 16 else 128 if n <= 128 else 1024
    >>> [(*map(str, env.guards), outcome) for env, outcome in every_branch(env, block)]
    [('n <= 16', 16), ('n >= 17', 128)]
    """
    waiting = [env.with_hints({}, keep_guards=True)]
    while waiting:
        env = waiting.pop()
        try:
            outcome = function(env)
        except symshape.UndecidableError as error:
            if error.condition is None:
                raise
            for condition in (symshape.sym_not(error.condition), error.condition):
                fork = env.with_hints({}, keep_guards=True)
                try:
                    fork.require(fork.adopt(condition))
                except symshape.GuardError:
                    continue
                waiting.append(fork)
        else:
            yield env, outcome
