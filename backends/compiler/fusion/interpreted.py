"""Kernels interpreted from their source, which only the process that generated them may do.

Source is Python, so none of this is in the runtime, and a loaded file never comes here.
"""

from __future__ import annotations

import functools
from collections.abc import Mapping
from typing import Any

import torch

from truefold.backends.runtime.backend import Backend
from truefold.backends.runtime.fusion import kernel_record, size_table
from truefold.backends.runtime.fusion.backend import TritonBackend
from truefold.compat import routes

_CPU = torch.device("cpu")


class InterpretedBackend(TritonBackend):
    """Runs a module's kernels on CPU tensors, in Triton's interpreter."""

    device_types = ("cpu",)

    def is_available(self) -> bool:
        return routes.choose(_CPU).name == "interpreter"

    def why_unavailable(self) -> str:
        return f"the module was lowered for Triton's interpreter, and {routes.choose(_CPU).reason}"

    def graphs(self, options: Mapping[str, Any]) -> int:
        return 0

    def loader(self, kernel: dict[str, Any]) -> size_table.Loader:
        return functools.partial(routes.load, kernel_record.decode_source(kernel), _CPU)

    @staticmethod
    def check_savable(processed: dict[str, Any]) -> None:
        if not all(kernel["binaries"] for kernel in processed["kernels"]):
            raise ValueError(
                "the module was lowered for the interpreter alone, which a file never uses; "
                "to save it, name the GPUs in its spec, as {'archs': ['sm_90']}"
            )


def stand_in() -> type[Backend] | None:
    """What runs a module that has just been lowered to `triton`, if not the backend itself."""
    return InterpretedBackend if routes.choose(_CPU).name == "interpreter" else None
