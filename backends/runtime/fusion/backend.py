"""The `triton` backend: compiled kernels beside ATen calls. It never imports Triton."""

from __future__ import annotations

import collections
import functools
import threading
from collections.abc import Mapping, Sequence
from typing import Any, ClassVar

import torch

from truefold.backends.runtime.backend import MethodCompileSpec
from truefold.backends.runtime.errors import BackendUnavailableError, natural, reading, text
from truefold.backends.runtime.fusion import kernel_record, rollback, size_table
from truefold.backends.runtime.fusion import steps as fused_steps
from truefold.backends.runtime.fusion.cuda_graphs import GraphCache
from truefold.backends.runtime.program import linker
from truefold.backends.runtime.program.backend import BlockBackend
from truefold.backends.runtime.program.operators import Operation
from truefold.backends.runtime.program.symbols import Symbols
from truefold.compat import driver, launcher
from truefold.compat.kernel import Binary, Kernel

DEFAULT_GRAPHS = 16
_REMEMBERED_SIZES = 1024
# Enough for a last product or kernel, with its allocation and its views.
_TAIL_STEPS = 4


class TritonBackend(BlockBackend):
    """docs/tfold-format.md describes its processed module."""

    device_types: ClassVar[tuple[str, ...]] = ("cuda",)

    def is_available(self) -> bool:
        return torch.version.cuda is not None and torch.cuda.is_available()

    def why_unavailable(self) -> str:
        if torch.version.cuda is None:
            return f"it needs an NVIDIA GPU, and torch {torch.__version__} is built without CUDA"
        return "it needs an NVIDIA GPU, and torch sees none"

    def compile(
        self, processed: Any, method_compile_spec: MethodCompileSpec
    ) -> Mapping[str, Method]:
        with reading("the program"):
            kernels = [functools.cache(self.loader(kernel)) for kernel in processed["kernels"]]
            return {
                name: Method(
                    processed,
                    name,
                    kernels,
                    self.device,
                    self.graphs(options),
                    None,
                    self.custom_operators,
                )
                for name, options in method_compile_spec.items()
            }

    def execute(self, handle: Method, inputs: Sequence[Any]) -> Sequence[Any]:
        return handle(inputs)

    def release(self, handle: Method) -> None:
        if handle.graphs is not None:
            handle.graphs.clear()

    def aten_block(self, method: dict[str, Any]) -> linker.Block:
        block: linker.Block = method["plain"]
        return block

    def graphs(self, options: Mapping[str, Any]) -> int:
        """How many CUDA graphs a method with these options keeps."""
        wanted = options.get("cuda_graphs", False)
        return DEFAULT_GRAPHS if wanted is True else natural(wanted or 0)

    def loader(self, kernel: dict[str, Any]) -> size_table.Loader:
        """What loads a kernel, when a call first needs it."""
        card = launcher.device_arch(self.device.index)
        builds = [kernel_record.decode_binary(kernel, arch) for arch in kernel["binaries"]]
        try:
            binary = launcher.best_binary(builds, card)
        except driver.DriverError as error:
            raise BackendUnavailableError(
                f"the module has kernels for {', '.join(kernel['binaries'])}, and this GPU is "
                f"{card}; lower it with {{'archs': ['{card}']}} ({error})"
            ) from None
        return functools.partial(_load, binary, self.device.index)

    def describe(self, processed: Any) -> Mapping[str, Any]:
        with reading("the program"):
            kernels = processed["kernels"]
            archs = sorted({arch for kernel in kernels for arch in kernel["binaries"]})
            methods = {name: _describe(m, kernels) for name, m in processed["methods"].items()}
            return {"architectures": archs, "compiled kernels": len(kernels), **methods}


class Method:
    """A method, ready to call. All that depends on sizes is worked out once for each."""

    def __init__(
        self,
        processed: dict[str, Any],
        name: str,
        kernels: Sequence[size_table.Loader],
        device: torch.device,
        graphs: int = 0,
        unlisted: Mapping[str, Operation] | None = None,
        custom_operators: Sequence[str] = (),
    ) -> None:
        data = processed["methods"][name]
        self._symbols = Symbols(data["symbols"])
        self._sources = list(self._symbols.sources.values())
        self._size_table = size_table.SizeTable(data, self._symbols, kernels, device)
        extra = {**fused_steps.operations(device), **(unlisted or {})}
        weights = processed["weights"]
        for weight in data["addressed"]:
            fused_steps.check_addressable(text(weight), weights[weight], device)
        scope = linker.Scope(weights, device, extra, len(data["slots"]), custom_operators)
        self._fused = linker.link(data["block"], scope)
        self._plain = linker.link(data["plain"], scope)
        self._tables: dict[tuple[int, ...], Sequence[Any] | None] = {}
        self._lock = threading.Lock()
        updated = [natural(index) for index in data["updated"]]
        self._rollback = rollback.for_method(data, weights)
        halves = functools.cache(functools.partial(_halves, data["block"], scope))
        self.graphs = GraphCache(device, graphs, updated, self._fused, halves) if graphs else None

    def __call__(self, inputs: Sequence[Any]) -> Sequence[Any]:
        key = tuple([source.read(inputs) for source in self._sources])
        try:
            table = self._tables[key]
        except KeyError:
            with self._lock:
                if len(self._tables) >= _REMEMBERED_SIZES:
                    self._tables.clear()
                table = self._tables[key] = self._size_table.at(self._symbols.values(inputs))
        if table is not None:
            try:
                if self._rollback is None:
                    return self._run(key, table, inputs)
                run = functools.partial(self._run, key, table, inputs)
                outputs: Sequence[Any] = self._rollback.call(run, table, inputs)
                return outputs
            except fused_steps.OffPlan:  # Nothing has changed.
                self._tables[key] = None
        return self._plain(None, *inputs)

    def _run(self, key: tuple[int, ...], table: object, inputs: Sequence[Any]) -> Sequence[Any]:
        if self.graphs is None:
            return self._fused(table, *inputs)
        return self.graphs.call(key, table, inputs)


def _halves(block: linker.Block, scope: linker.Scope) -> tuple[linker.Linked, linker.Linked] | None:
    long = len(block["steps"]) > 8 * _TAIL_STEPS
    return linker.link_halves(block, scope, _TAIL_STEPS) if long else None


def _load(binary: Binary, gpu: int) -> Kernel:
    return launcher.CudaKernel(binary, gpu)


def _describe(method: dict[str, Any], kernels: list[dict[str, Any]]) -> dict[str, Any]:
    steps = method["block"]["steps"]
    launches = collections.Counter(
        step["args"][0]["slot"] for step in steps if step["op"] == "truefold.launch"
    )
    groups = []
    for slot, count in launches.items():
        group = method["slots"][slot]["group"]
        variants = [
            f"{variant['schedule']}, when {variant['when'] or 'any size'}: "
            + ", ".join(kernels[launch["kernel"]]["name"] for launch in variant["launches"])
            for variant in group["variants"]
        ]
        summary = {"operations": group["operations"], "shape": group["shape"], "launches": count}
        groups.append(summary | {"variants": variants})
    left = collections.Counter((step["op"], step["why"]) for step in steps if "why" in step)
    return {
        "kernels": groups,
        "left to ATen": [{"op": op, "calls": n, "why": why} for (op, why), n in left.items()],
    }
