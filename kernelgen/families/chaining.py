"""Several plans over the same buffers, as one."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import replace

from truefold.kernelgen.families.launches import Launch, Plan
from truefold.kernelgen.ir.computation import ITEM_BYTES, Computation
from truefold.kernelgen.tiling.sizing import ceil_div

_ALIGNMENT = 256


def chained(computation: Computation, plans: Sequence[Plan]) -> Plan:
    """`plans` in order. Outputs that they have beyond `computation`'s are kept in the scratch."""
    outputs = tuple(computation.outputs)
    temporaries = max((plan.outputs for plan in plans), key=len)[len(outputs) :]
    if len(plans) == 1 and not temporaries:
        return plans[0]
    scratch, starts = len(computation.inputs) + len(outputs), [0]
    for spec in temporaries:
        starts.append(starts[-1] + _padded((spec.last_offset + 1) * ITEM_BYTES[spec.dtype]))
    end, launches = starts.pop(), []
    for plan in plans:
        places = [*starts[: len(plan.outputs) - len(outputs)], end]
        end += _padded(plan.scratch_bytes)
        for launch in plan.launches:
            pointers = tuple(
                (buffer, at) if buffer < scratch else (scratch, places[buffer - scratch] + at)
                for buffer, at in launch.pointers
            )
            launches.append(replace(launch, pointers=pointers))
    return Plan(plans[len(computation.zeroed)].schedule, outputs, end, _overlapped(launches))


def _overlapped(launches: Sequence[Launch]) -> tuple[Launch, ...]:
    """Each is launched while the one before it runs, by programmatic dependent launch."""
    return tuple(
        replace(each, source=replace(each.source, leads=each is not launches[-1], follows=n > 0))
        for n, each in enumerate(launches)
    )


def _padded(size: int) -> int:
    return ceil_div(size, _ALIGNMENT) * _ALIGNMENT
