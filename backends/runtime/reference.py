"""The `reference` backend: the exported program as a flat list of ATen calls."""

from __future__ import annotations

import collections
from collections.abc import Mapping, Sequence
from typing import Any

from truefold.backends.runtime.backend import MethodCompileSpec
from truefold.backends.runtime.errors import reading
from truefold.backends.runtime.program import linker
from truefold.backends.runtime.program.backend import BlockBackend


class ReferenceBackend(BlockBackend):
    """Its processed module is `{"weights": {name: tensor}, "methods": {name: block}}`."""

    device_types = ("cpu", "cuda")

    def compile(
        self, processed: Any, method_compile_spec: MethodCompileSpec
    ) -> Mapping[str, linker.Linked]:
        with reading("the program"):
            scope = linker.Scope(processed["weights"], self.device, {}, 0, self.custom_operators)
            methods = processed["methods"]
            return {name: linker.link(methods[name], scope) for name in method_compile_spec}

    def execute(self, handle: linker.Linked, inputs: Sequence[Any]) -> Sequence[Any]:
        return handle(None, *inputs)

    def aten_block(self, method: linker.Block) -> linker.Block:
        return method

    def describe(self, processed: Any) -> Mapping[str, Any]:
        with reading("the program"):
            return {
                f"calls of {name}": dict(
                    collections.Counter(step["op"] for step in block["steps"]).most_common()
                )
                for name, block in processed["methods"].items()
            }
