"""Lower a model once, and run it where no compiler is installed.

>>> import torch
>>> from truefold import backends
>>> program = torch.export.export(torch.nn.ReLU(), (torch.ones(2),))
>>> backends.lower(program, "reference")(torch.tensor([-1.0, 2.0]))
tensor([0., 2.])

Names load on first use, from `runtime` or from `compiler`. Loading and calling a module needs
only the first.
"""

import importlib
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from truefold.backends.compiler import (
        ConformanceReport,
        Explanation,
        FlatProgram,
        LoweringError,
        check_conformance,
        explain,
        export_sampler,
        flatten,
        get_preprocess,
        has_preprocess,
        lower,
        register_preprocess,
    )
    from truefold.backends.runtime import (
        Backend,
        BackendUnavailableError,
        FormatError,
        InputError,
        LoweredModule,
        MethodCompileSpec,
        load,
        register_backend,
    )
    from truefold.backends.runtime.generation import Generation, Token, generate

__all__ = [
    "Backend",
    "BackendUnavailableError",
    "ConformanceReport",
    "Explanation",
    "FlatProgram",
    "FormatError",
    "Generation",
    "InputError",
    "LoweredModule",
    "LoweringError",
    "MethodCompileSpec",
    "Token",
    "check_conformance",
    "explain",
    "export_sampler",
    "flatten",
    "generate",
    "get_preprocess",
    "has_preprocess",
    "load",
    "lower",
    "register_backend",
    "register_preprocess",
]

if not TYPE_CHECKING:

    def __getattr__(name):
        if name in __all__:
            # Under Bazel, a part that the name does not need may be absent.
            generation = name in ("Generation", "Token", "generate")
            for part in ["runtime.generation"] if generation else ["runtime", "compiler"]:
                module = importlib.import_module(f"{__name__}.{part}")
                if name in module.__all__:
                    return globals().setdefault(name, getattr(module, name))
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")

    def __dir__():
        return sorted({*globals(), *__all__})
