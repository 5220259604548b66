"""The wrapper that runs a callable under a watch."""

from __future__ import annotations

import functools
from collections.abc import Callable
from typing import Any

from truefold.compat.torch_internals import state_dynamo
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
    state_dynamo.never_compile(guard, callees=False)
    vars(guard).update(state_dynamo.wrapper_attributes(function))
    return functools.update_wrapper(guard, function, updated=())
