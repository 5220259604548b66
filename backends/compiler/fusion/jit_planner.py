"""Kernels run from their source, which only the process that generated them may do.

Source is Python, so none of this is in the runtime, and a loaded file never comes here.
"""

from __future__ import annotations

import functools
from collections.abc import Callable, Mapping
from typing import Any

import torch

from truefold import symshape
from truefold.backends.compiler.fusion.fusion_group import Subgraph
from truefold.backends.compiler.fusion.pipeline import Planner
from truefold.backends.runtime.backend import Backend
from truefold.backends.runtime.fusion import kernel_record, size_table
from truefold.backends.runtime.fusion.backend import TritonBackend
from truefold.backends.runtime.fusion.steps import OffPlan
from truefold.compat import routes
from truefold.compat.bound_plan import BoundPlan
from truefold.kernelgen.errors import NotFusable
from truefold.kernelgen.plan import plan_for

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


def planned_when_called(device: torch.device) -> Planner:
    """A planner that waits for real sizes, and compiles only what those need."""

    def bind(subgraph: Subgraph, values: size_table.Values, numbers: object) -> Callable[..., None]:
        try:
            computation = subgraph.computation(lambda size: symshape.evaluate(size, values), bool)
        except NotFusable:  # A size of 1 can make it another computation.
            raise OffPlan from None
        plan = plan_for(computation, device)
        load = functools.partial(routes.load, device=device)
        return BoundPlan(plan.launches, load, plan.scratch_bytes, device).run

    return lambda subgraph, env: {"call": functools.partial(bind, subgraph)}
