"""Plans every variant that a range of sizes needs, and compiles each distinct kernel once."""

from __future__ import annotations

import dataclasses
import functools
import itertools
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import torch

from truefold import compat, symshape
from truefold.backends.compiler.errors import LoweringError
from truefold.backends.compiler.fusion import anchored, variants
from truefold.backends.compiler.fusion.fusion_group import Subgraph
from truefold.backends.runtime.fusion import kernel_record
from truefold.compat import compiler, launcher, routes
from truefold.compat.kernel import Binary, KernelSource, capability
from truefold.kernelgen.plan import Plan, make_plan

_DEFAULT_ARCHS = ("sm_80", "sm_90")
_MAX_VARIANTS = 256


def architectures(spec: Mapping[str, Any]) -> Sequence[str]:
    """What to compile for: the spec's, or this machine's GPU, or nothing in the interpreter."""
    if "archs" not in spec:
        if routes.choose(torch.device("cpu")).name == "interpreter":
            return ()
        gpus = range(torch.cuda.device_count() if torch.version.cuda else 0)
        archs: Any = sorted({launcher.device_arch(gpu) for gpu in gpus} or _DEFAULT_ARCHS)
    else:
        archs = spec["archs"]
    if not isinstance(archs, list) or not archs:
        raise ValueError(f"archs is a list such as ['sm_80', 'sm_90'], got {archs!r}")
    if old := [arch for arch in archs if capability(arch) < capability(_DEFAULT_ARCHS[0])]:
        raise ValueError(f"the kernels need {_DEFAULT_ARCHS[0]} or later, and not {old[0]}")
    if problem := compat.features().triton_problem:
        raise LoweringError([(None, f"the triton backend compiles with Triton, but {problem}")])
    return archs


class Library:
    """The kernels of one module, and the architectures that each is wanted for."""

    def __init__(self) -> None:
        self._archs: dict[KernelSource, set[str]] = {}

    def planner(self, archs: Sequence[str], overlap: bool) -> Callable[..., dict[str, Any] | str]:
        """With `overlap`, every kernel takes part in programmatic dependent launch."""
        return functools.partial(self._slot, archs, overlap)

    def compile(self) -> list[dict[str, Any]]:
        """The `kernels` of the processed module."""
        binaries: dict[KernelSource, list[Binary]] = {source: [] for source in self._archs}
        for arch in sorted({arch for archs in self._archs.values() for arch in archs}):
            sources = [source for source, archs in self._archs.items() if arch in archs]
            for source, binary in zip(
                sources, compiler.compile_kernels(sources, arch), strict=True
            ):
                binaries[source].append(binary)
        return [kernel_record.encode(source, built) for source, built in binaries.items()]

    def _slot(
        self, archs: Sequence[str], overlap: bool, subgraph: Subgraph, env: symshape.ShapeEnv
    ) -> dict[str, Any] | str:
        def prepare(fork: symshape.ShapeEnv) -> Callable[[], Plan]:
            if anchored.is_anchored(subgraph):
                return anchored.prepare(subgraph, fork.adopt)
            return functools.partial(make_plan, subgraph.computation(fork.adopt))

        plans = variants.every_branch(env, prepare, lambda plan: plan())
        found = list(itertools.islice(plans, _MAX_VARIANTS + 1))
        if len(found) > _MAX_VARIANTS:
            return f"the range of its sizes needs over {_MAX_VARIANTS} variants; narrow it"
        inherited = len(env.guards)
        group = {
            "operations": subgraph.operations,
            "shape": subgraph.shape,
            "variants": [
                self._variant(fork, plan, inherited, archs, overlap) for fork, plan in found
            ],
        }
        return {"group": group}

    def _variant(
        self,
        env: symshape.ShapeEnv,
        plan: Plan,
        inherited: int,
        archs: Sequence[str],
        overlap: bool,
    ) -> dict[str, Any]:
        launches = []
        for launch in plan.launches:
            source = launch.source
            if overlap:
                source = dataclasses.replace(source, leads=True, follows=True)
            self._archs.setdefault(source, set()).update(archs)
            launches.append(
                {
                    "kernel": list(self._archs).index(source),
                    "grid": [symshape.to_json(count) for count in launch.grid],
                    "pointers": [[buffer, symshape.to_json(at)] for buffer, at in launch.pointers],
                    "numbers": [symshape.to_json(number) for number in launch.numbers],
                }
            )
        return {
            "schedule": plan.schedule,
            "when": " and ".join(map(str, env.guards[inherited:])),
            "guards": env.to_json(locations=False),
            "scratch_bytes": symshape.to_json(plan.scratch_bytes),
            "launches": launches,
        }
