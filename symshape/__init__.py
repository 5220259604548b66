"""Symbolic sizes that behave as Python's numbers do, and guards that say when a trace holds.

>>> from truefold import symshape
>>> env = symshape.ShapeEnv()
>>> n = env.symbol("n", hint=7)
>>> symshape.evaluate(n // 2 + 1, {"n": 9})
5

Names load on first use. Only `torch_bridge` needs torch.
"""

import importlib

TYPE_CHECKING = False  # Type checkers take this for typing's own, which is slow to import.
if TYPE_CHECKING:
    from typing import Any

    from truefold.symshape import shapes
    from truefold.symshape import torch_bridge as torch_bridge
    from truefold.symshape.dispatch import SymDispatchMode
    from truefold.symshape.env import ShapeEnv
    from truefold.symshape.errors import GuardError, LimitError, ShapeError, UndecidableError
    from truefold.symshape.functions import (
        compile_expressions,
        evaluate,
        free_symbols,
        guard_bool,
        guard_float,
        guard_int,
        known_true,
        sym_float,
        sym_int,
        sym_max,
        sym_min,
        sym_not,
        sym_sqrt,
    )
    from truefold.symshape.guards import Guard
    from truefold.symshape.node import SymNode
    from truefold.symshape.wrappers import SymBool, SymFloat, SymInt, from_json, to_json, wrap_node

# `torch_bridge` is public too. It is left out so that `import *` works with no torch.
__all__ = [
    "Guard",
    "GuardError",
    "LimitError",
    "ShapeEnv",
    "ShapeError",
    "SymBool",
    "SymDispatchMode",
    "SymFloat",
    "SymInt",
    "SymNode",
    "UndecidableError",
    "compile_expressions",
    "evaluate",
    "free_symbols",
    "from_json",
    "guard_bool",
    "guard_float",
    "guard_int",
    "known_true",
    "shapes",
    "sym_float",
    "sym_int",
    "sym_max",
    "sym_min",
    "sym_not",
    "sym_sqrt",
    "to_json",
    "wrap_node",
]

_SUBMODULES = ("shapes", "torch_bridge")
# Searched in this order, which is that of their own imports.
_HOMES = ("errors", "guards", "node", "wrappers", "functions", "env", "dispatch")


def __getattr__(name: str) -> "Any":
    if name in _SUBMODULES:
        return importlib.import_module(f"{__name__}.{name}")
    if name in __all__:
        for home in _HOMES:
            names = vars(importlib.import_module(f"{__name__}.{home}"))
            if name in names:
                return globals().setdefault(name, names[name])
    raise AttributeError(f"module {__name__!r} has no attribute {name!r}")


def __dir__() -> list[str]:
    return sorted({*__all__, *_SUBMODULES})
