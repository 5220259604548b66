"""Lowers exported programs. None of this is needed where a lowered model runs."""

# ruff: noqa: E402
from truefold.compat.torch_internals.graphs import export

export.require_export()  # An older torch would fail below, with an error that explains nothing.

from truefold.backends.compiler.conformance import ConformanceReport, check_conformance
from truefold.backends.compiler.errors import LoweringError
from truefold.backends.compiler.graph.flat import FlatProgram, flatten
from truefold.backends.compiler.jit.report import Explanation, explain
from truefold.backends.compiler.lowering import (
    get_preprocess,
    has_preprocess,
    lower,
    register_preprocess,
)
from truefold.backends.compiler.sampler import export_sampler

__all__ = [
    "ConformanceReport",
    "Explanation",
    "FlatProgram",
    "LoweringError",
    "check_conformance",
    "explain",
    "export_sampler",
    "flatten",
    "get_preprocess",
    "has_preprocess",
    "lower",
    "register_preprocess",
]
