"""`restoring`: the guard as a context manager."""

from __future__ import annotations

import dis
import functools
import inspect
import sys
from types import CodeType, FrameType, TracebackType
from typing import Any

from truefold.compat.torch_internals.state.dynamo import never_compile
from truefold.frameguard.plan import Plan
from truefold.frameguard.registry import EVERYTHING, PER_THREAD

_CAN_SUSPEND = inspect.CO_GENERATOR | inspect.CO_COROUTINE | inspect.CO_ASYNC_GENERATOR


class restoring:
    """A block that, if it raises, leaves torch's state as it found it.

    The same exception goes on, with its traceback. A block that ends normally is not undone.

    Args:
        process_wide: Also restore the states that all threads share.

    Raises:
        TypeError: The block contains `yield` or `await`. Other code would run meanwhile, and
            the guard would overwrite its state. The `yield` of a `contextlib.contextmanager`
            is allowed.

    >>> import torch
    >>> from truefold import frameguard
    >>> with frameguard.restoring():
    ...     _ = torch.set_grad_enabled(False)
    ...     raise KeyError("missing")
    Traceback (most recent call last):
    KeyError: 'missing'
    >>> torch.is_grad_enabled()
    True
    """

    __slots__ = ("_plan", "_values", "_watch")
    _plan: Plan

    def __init__(self, process_wide: bool = False) -> None:
        if process_wide and callable(process_wide):
            raise TypeError("restoring is a context manager; use guarded as a decorator")
        self._watch = EVERYTHING if process_wide else PER_THREAD
        self._values: tuple[Any, ...] | None = None

    def __enter__(self) -> None:
        if self._values is not None:
            raise RuntimeError("this restoring() is already in use; make one for each block")
        caller = sys._getframe(1)
        if caller.f_code.co_flags & _CAN_SUSPEND:
            _refuse_if_suspending(caller)
        self._plan = plan = self._watch.plan
        self._values = plan.read()

    def __exit__(
        self,
        kind: type[BaseException] | None,
        error: BaseException | None,
        traceback: TracebackType | None,
    ) -> None:
        values, self._values = self._values, None
        if error is not None and values is not None:
            self._plan.recover(values, error)


never_compile(restoring.__enter__, callees=True)
never_compile(restoring.__exit__, callees=True)


def _refuse_if_suspending(frame: FrameType) -> None:
    driver = frame.f_back
    if (
        driver is not None
        and driver.f_globals.get("__name__") == "contextlib"
        and driver.f_code.co_name == "__enter__"
    ):
        return
    if _block_suspends(frame.f_code, frame.f_lasti):
        raise TypeError(
            f"the restoring() block in {frame.f_code.co_name} contains yield or await, so other "
            "code would run inside it; guard the stretches between them"
        )


@functools.lru_cache(maxsize=256)
def _block_suspends(code: CodeType, start: int) -> bool:
    """Whether the `with` block that the instruction at `start` enters can yield or await."""
    bytecode = dis.Bytecode(code)
    rest = [instruction for instruction in bytecode if instruction.offset >= start]
    pauses = [each.offset for each in rest if each.opname in ("YIELD_VALUE", "YIELD_FROM")]
    if rest[0].opname == "SETUP_WITH":  # Python 3.10, where the handler follows the block.
        return any(offset < rest[0].argval for offset in pauses)

    def handlers(offset: int) -> list[int]:
        """Where an exception at `offset` goes, from the innermost handler outwards."""
        for entry in getattr(bytecode, "exception_entries", ()):
            if entry.start <= offset < entry.end:
                return [entry.target, *handlers(entry.target)]
        return []

    own = handlers(rest[1].offset)[:1]
    # With no handler this is a bare call of __enter__, and the block has no visible end.
    return any(not own or own[0] in handlers(offset) for offset in pauses)
