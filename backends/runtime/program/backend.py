"""What the built-in backends share: weights by name, and methods that are blocks of ATen calls."""

from __future__ import annotations

import abc
from collections.abc import Iterable, Mapping
from typing import Any

import torch

from truefold.backends.runtime.backend import Backend
from truefold.backends.runtime.program import effects
from truefold.backends.runtime.program.linker import Block


class BlockBackend(Backend):
    """Its processed module has `weights` and `methods`, and may have `sources`."""

    @abc.abstractmethod
    def aten_block(self, method: Any) -> Block:
        """The block that does all that one of `methods` does, with no kernel of ours."""

    def state(self, processed: Any) -> Iterable[torch.Tensor]:
        blocks = map(self.aten_block, processed["methods"].values())
        names = {name for block in blocks for name in effects.written_weights(block)}
        return [processed["weights"][name] for name in names]

    def weight_sources(self, processed: Any) -> Mapping[str, Any]:
        sources: Mapping[str, Any] = processed.get("sources", {})
        return sources
