"""From a computation to its plan, by the first family of kernel that takes it."""

from __future__ import annotations

import dataclasses
from collections.abc import Callable

import torch

from truefold.kernelgen.emit.expanding import Expander, flags_in_force
from truefold.kernelgen.emit.packing import with_wide_operands
from truefold.kernelgen.families import column_sums, passes, reloads, rows, scans, selection
from truefold.kernelgen.families.chaining import chained
from truefold.kernelgen.families.launches import Launch, Plan
from truefold.kernelgen.ir.computation import Computation
from truefold.kernelgen.tiling.sizing import PROCESSORS

__all__ = ["Launch", "Plan", "make_plan", "plan_for"]

# From a computation and the GPU's multiprocessors to a plan, or None if it is not the family's.
Family = Callable[[Computation, int], Plan | None]

# What none of these takes is cut into passes of the row kernel.
FAMILIES: tuple[Family, ...] = (
    lambda computation, processors: scans.plan(computation, processors, make_plan),
    column_sums.plan,
    lambda computation, processors: reloads.plan(computation, processors, make_plan),
)


def make_plan(computation: Computation, processors: int = PROCESSORS) -> Plan:
    """The plan under the flags in force, for a GPU with that many multiprocessors.

    No size of the computation may be zero.
    """
    expand = Expander(flags_in_force())
    stores = [each.mapped(expand) for each in computation.stores]
    computation = with_wide_operands(dataclasses.replace(computation, stores=stores))
    # A selection may stand before or after the work of any family, so it is taken out first.
    if plan := selection.plan(computation, lambda part: make_plan(part, processors)):
        return plan
    for family in FAMILIES:
        if (plan := family(computation, processors)) is not None:
            return plan
    plans = [rows.plan(each, processors) for each in passes.split(computation)]
    return chained(computation, plans)


def plan_for(computation: Computation, device: torch.device) -> Plan:
    if device.type != "cuda":
        return make_plan(computation)
    return make_plan(computation, torch.cuda.get_device_properties(device).multi_processor_count)
