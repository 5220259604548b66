"""The wrapper that runs a callable under a watch."""

from __future__ import annotations

import functools
from collections.abc import Callable
from typing import Any

from truefold.compat.torch_internals.state import dynamo
from truefold.frameguard.codegen import Source
from truefold.frameguard.registry import Watch


def guard_function(function: Callable[..., Any], watch: Watch) -> Callable[..., Any]:
    def guard(*args: Any, **kwargs: Any) -> Any:
        plan = watch.plan
        values = plan.read()
        try:
            return function(*args, **kwargs)
        except BaseException as error:
            plan.recover(values, error)
            raise

    # torch.compile(guarded(f)) then compiles f, and leaves the guard outside the graph.
    dynamo.never_compile(guard, callees=False)
    return _dressed_as(function, guard)


# Any other call, or a change to the watched states, takes the general path.
_FIXED_ARITY = """
def guard({parameters}, /, *more, **kwargs):
    if {last} is absent or more or kwargs or watch.plan is not plan:
        return general(*given({arguments}), *more, **kwargs)
    values = {values}
    try:
        return function({arguments})
    except BaseException as error:
        plan.recover(values, error)
        raise
"""
_ABSENT = object()


def _given(*args: object) -> list[object]:
    return [arg for arg in args if arg is not _ABSENT]


def guard_compiled(function: Callable[..., Any], watch: Watch, arity: int) -> Callable[..., Any]:
    """As `guard_function`, but quicker when it is called with `arity` positional arguments.

    Passing `*args` on makes CPython enter its interpreter anew, which is most of what a narrow
    guard costs. Dynamo must not trace the result, and never traces a backend's.
    """
    general, plan = guard_function(function, watch), watch.plan
    if not arity:
        return general
    names = [f"arg{index}" for index in range(arity)]
    source = Source(
        function=function, general=general, watch=watch, plan=plan, absent=_ABSENT, given=_given
    )
    text = _FIXED_ARITY.format(
        parameters=", ".join(f"{name}=absent" for name in names),
        arguments=", ".join(names),
        last=names[-1],
        values=source.values_of(plan.states),
    )
    return _dressed_as(function, source.define(text, "guard", opaque=False))


def _dressed_as(function: Callable[..., Any], guard: Callable[..., Any]) -> Callable[..., Any]:
    vars(guard).update(dynamo.wrapper_attributes(function))
    return functools.update_wrapper(guard, function, updated=())
