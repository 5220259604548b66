"""The kernels of a fusion group, planned and compiled when a call first needs them."""

from __future__ import annotations

import dataclasses
import functools
import math
from collections.abc import Callable, Iterable, Mapping
from typing import Any

import torch

from truefold import symshape
from truefold.backends.compiler.fusion.fusion_group import Subgraph
from truefold.compat import compiler, launcher, routes
from truefold.compat.bound_plan import BoundPlan
from truefold.kernelgen.plan import Plan, plan_for

Values = Mapping[str, int]


class Kernels:
    """A group's plans. Each holds for all sizes that pass the guards made while planning it."""

    def __init__(self, subgraph: Subgraph, env: symshape.ShapeEnv, device: torch.device) -> None:
        self.subgraph, self._env, self._device = subgraph, env, device
        self._variants: list[_Variant] = []
        shapes = [spec.sizes for spec, _ in subgraph.inputs]
        shapes += [sizes for call in subgraph.calls for sizes, _ in call.results]
        self._counts = symshape.compile_expressions(map(math.prod, shapes))

    def plan(self, values: Values) -> Plan | None:
        """The plan at these sizes, or None if a tensor is empty."""
        if not all(self._counts(values)):
            return None
        variant = next((each for each in self._variants if each.env.holds(values)), None)
        if variant is None:
            env = self._env.with_hints(values)
            variant = _Variant(env, plan_for(self.subgraph.computation(env.adopt), self._device))
            self._variants.append(variant)
        return variant.at(values)

    def bind(self, plan: Plan | None, values: Values) -> Callable[..., None]:
        """A function of the group's inputs and outputs."""
        if plan is None:
            return functools.partial(
                self.subgraph.run_in_aten, lambda n: symshape.evaluate(n, values)
            )
        load = functools.partial(routes.load, device=self._device)
        return BoundPlan(plan.launches, load, plan.scratch_bytes, self._device).run


def bind_all(
    groups: Iterable[Kernels], values: Values, device: torch.device
) -> list[Callable[..., None]]:
    """`bind` of each group. The kernels that this process lacks are compiled side by side."""
    plans = [(group, group.plan(values)) for group in groups]
    sources = {launch.source for _, plan in plans if plan for launch in plan.launches}
    if device.type == "cuda":
        arch = launcher.device_arch(device.index)
        missing = [source for source in sources if (source, arch) not in _compiled]
        compiler.compile_kernels(missing, arch)
        _compiled.update((source, arch) for source in missing)
    return [group.bind(plan, values) for group, plan in plans]


_compiled: set[object] = set()


class _Variant:
    def __init__(self, env: symshape.ShapeEnv, plan: Plan) -> None:
        self.env, self._plan = env, plan
        numbers: list[Any] = [plan.scratch_bytes]
        for launch in plan.launches:
            numbers += [*launch.grid, *(offset for _, offset in launch.pointers), *launch.numbers]
        self._numbers = symshape.compile_expressions(numbers)

    def at(self, values: Values) -> Plan:
        numbers = iter(self._numbers(values))
        scratch_bytes = next(numbers)
        launches = tuple(
            dataclasses.replace(
                launch,
                grid=(next(numbers), next(numbers), next(numbers)),
                pointers=tuple((buffer, next(numbers)) for buffer, _ in launch.pointers),
                numbers=tuple(next(numbers) for _ in launch.numbers),
            )
            for launch in self._plan.launches
        )
        return dataclasses.replace(self._plan, scratch_bytes=scratch_bytes, launches=launches)
