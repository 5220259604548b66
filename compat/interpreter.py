"""Runs a kernel's source on CPU memory, in Triton's interpreter.

The interpreter works by replacing the functions of `triton.language`. Here that lasts for one
launch, so the process's Triton stays a compiler for everyone else.
"""

from __future__ import annotations

import contextlib
import functools
import hashlib
import itertools
import linecache
import threading
import types
from collections.abc import Callable, Iterator
from typing import Any

import numpy as np
import triton
import triton.language as tl
from triton.runtime import interpreter as engine

from truefold.compat import interpreter_shims
from truefold.compat.kernel import Grid, KernelSource, Param

_SCALAR_TYPES = {"i32": np.int32, "i64": np.int64, "fp32": np.float32, "fp64": np.float64}
_ABSENT = object()

# The interpreter's state is global.
_lock = threading.RLock()


class InterpretedKernel:
    """A kernel that runs in the interpreter. Its pointers are addresses in CPU memory."""

    def __init__(self, source: KernelSource) -> None:
        self.source = source
        text = source.text_to_run(dependent_launch=False)
        path = f"<kernel {hashlib.sha256(text.encode()).hexdigest()[:16]}>"
        linecache.cache[path] = (len(text), None, text.splitlines(True), path)
        scope = {
            "__name__": "truefold_kernel",
            "triton": types.SimpleNamespace(**{**vars(triton), "jit": _DeviceFunction}),
            "tl": tl,
            "range": _counters,
            "libdevice": interpreter_shims.Libdevice(),
        }
        exec(compile(text, path, "exec"), scope)
        self._function: Any = scope[source.name]

    def launch(self, grid: Grid, *args: float) -> None:
        """Runs `grid` programs, one after another."""
        with _lock, _interpreting(), np.errstate(all="ignore"):
            values = [_argument(*pair) for pair in zip(self.source.params, args, strict=True)]
            engine.interpreter_builder.set_grid_dim(*grid)
            for index in itertools.product(*map(range, grid)):
                engine.interpreter_builder.set_grid_idx(*index)
                self._function(*values)

    def bind(self, grid: Grid, *last_args: float) -> Callable[..., None]:
        """`launch` for one grid and fixed last arguments."""
        return lambda *args: self.launch(grid, *args, *last_args)


class _DeviceFunction:
    """A `@triton.jit` function, called without the interpreter's patching on every call."""

    def __init__(self, fn: Callable[..., Any]) -> None:
        self.fn = fn

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        return _rewritten(self.fn)(*args, **kwargs)


@functools.cache
def _rewritten(function: Callable[..., Any]) -> Any:
    return engine.InterpretedFunction(function).rewrite()


def _counters(*bounds: Any) -> Iterator[Any]:
    """`range`, whose counter is a 32-bit value of the kernel, as it is when compiled."""
    return (_argument(Param("counter", "i32"), counter) for counter in range(*bounds))


def _argument(param: Param, value: float) -> Any:
    # On a GPU, a broken promise gives a fault or a wrong load. Here it would go unseen.
    if param.divisible_by_16 and value % 16:
        raise ValueError(f"{param.name} is declared divisible by 16, but is {value}")
    scalar = tl.dtype(interpreter_shims.TYPE_NAMES[param.type.removeprefix("*")])
    kind = tl.pointer_type(scalar) if param.type.startswith("*") else scalar
    data = np.array([value], _SCALAR_TYPES.get(param.type, np.uint64))
    return tl.tensor(engine.TensorHandle(data, kind), kind)


@contextlib.contextmanager
def _interpreting() -> Iterator[None]:
    patches = _patches()
    originals = [(owner, name, vars(owner).get(name, _ABSENT)) for owner, name, _ in patches]
    _apply(patches)
    try:
        yield
    finally:
        _apply(originals)


def _apply(patches: list[interpreter_shims.Patch]) -> None:
    for owner, name, value in patches:
        if value is not _ABSENT:
            setattr(owner, name, value)
        elif name in vars(owner):
            delattr(owner, name)


@functools.cache
def _patches() -> list[interpreter_shims.Patch]:
    """What Triton replaces to interpret, recorded once and undone; then our own changes."""
    classes = [value for value in vars(tl.core).values() if isinstance(value, type)]
    before = [(owner, dict(vars(owner))) for owner in (tl, tl.core, tl.math, *classes)]
    engine._patch_lang(types.SimpleNamespace(__globals__={"tl": tl, "core": tl.core}))
    changed = [
        (owner, name, value, old.get(name, _ABSENT))
        for owner, old in before
        for name, value in vars(owner).items()
        if value is not old.get(name, _ABSENT)
    ]
    _apply([(owner, name, old) for owner, name, _, old in changed])
    # Triton's own helpers, such as `tl.sum`, are of either class: it depends on whether
    # TRITON_INTERPRET was set when Triton was imported.
    callable_helpers = [
        (kind, "__call__", _DeviceFunction.__call__)
        for kind in (triton.JITFunction, engine.InterpretedFunction)
    ]
    theirs = [(owner, name, value) for owner, name, value, _ in changed]
    return [*theirs, *callable_helpers, *interpreter_shims.patches()]
