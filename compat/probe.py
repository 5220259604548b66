"""Confirms against the module itself what a Triton implements.

A vendored build can claim a version whose features it lacks. Looking means importing Triton,
so it happens in a child process, once for each installation, and the answer is kept on disk.
"""

from __future__ import annotations

import importlib
import json
import sys
from dataclasses import dataclass
from pathlib import Path

from truefold.compat import disk_cache, toolchain, worker

# For each feature, what must exist in the module.
_EVIDENCE = {
    "triton": ("triton:jit", "triton.language:load", "triton.language:sum"),
    "tl_reduce": ("triton.language:reduce",),
    "tl_propagate_nan": ("triton.language:PropagateNan",),
    "tl_scan": ("triton.language:associative_scan",),
    "tl_sort": ("triton.language:sort",),
    "tl_dot": ("triton.language:dot",),
    "tl_batched_dot": ("triton.language:dot",),
    "tl_inline_asm": ("triton.language:inline_asm_elementwise",),
    "dependent_launch": (
        "triton.language.extra.cuda:gdc_wait",
        "triton.language.extra.cuda:gdc_launch_dependents",
    ),
    "interpreter": (
        "triton.runtime.interpreter:InterpretedFunction",
        "triton.runtime.interpreter:interpreter_builder",
    ),
}


@dataclass(frozen=True)
class Findings:
    """The features that a Triton has, or why it cannot be imported."""

    present: frozenset[str] = frozenset()
    failure: str | None = None


def examine(folder: Path) -> Findings:
    """What the Triton in `folder`, the first on the import path, implements."""
    key = f"{toolchain.stamp(folder)} {sys.version} {_EVIDENCE}"
    if (cached := disk_cache.read("probes", key)) is not None:
        return Findings(frozenset(json.loads(cached)))
    try:
        present = worker.call(__name__, look.__name__)
    except (worker.WorkerError, OSError) as error:
        # Not cached: the cause may lie outside Triton's folder, and be mended tomorrow.
        return Findings(failure=str(error).splitlines()[0])
    disk_cache.write("probes", key, json.dumps(present).encode())
    return Findings(frozenset(present))


def look() -> list[str]:
    """Imports Triton, and lists the features whose evidence is all there."""
    importlib.import_module("triton")
    return [feature for feature, names in _EVIDENCE.items() if all(map(_exists, names))]


def _exists(name: str) -> bool:
    module, _, attribute = name.partition(":")
    try:
        return hasattr(importlib.import_module(module), attribute)
    except ImportError:
        return False
