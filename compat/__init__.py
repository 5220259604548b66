"""What is installed, and the one way to reach it.

`features()` tells what the installed torch and Triton can do, and `override` turns a feature
off. The parts that compile and launch kernels are modules of their own: `compiler`,
`launcher`, `interpreter`, and `routes`, which chooses among them. `__version__` is truefold's.

>>> from truefold import compat
>>> with compat.override(tl_reduce=False):
...     compat.features().tl_reduce
False
"""

from __future__ import annotations

import importlib
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from truefold.compat.flags import Features, features, override

__all__ = ["Features", "features", "override"]

__version__ = "0.2.0"

if not TYPE_CHECKING:

    def __getattr__(name):
        # Every part of compat runs this file, and most must not pay for the flags.
        if name not in __all__:
            raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
        value = globals()[name] = getattr(importlib.import_module(f"{__name__}.flags"), name)
        return value
