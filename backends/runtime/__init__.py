"""Loads and runs lowered models. It imports no compiler: no Triton, sympy, Dynamo or Inductor."""

from truefold.backends.runtime.backend import Backend, MethodCompileSpec, register_backend
from truefold.backends.runtime.errors import BackendUnavailableError, FormatError, InputError
from truefold.backends.runtime.loading import load
from truefold.backends.runtime.module import LoweredModule

__all__ = [
    "Backend",
    "BackendUnavailableError",
    "FormatError",
    "InputError",
    "LoweredModule",
    "MethodCompileSpec",
    "load",
    "register_backend",
]
