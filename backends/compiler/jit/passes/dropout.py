"""Dropout from counter-based random numbers, so that it fuses and saves no mask.

One draw from torch's generator gives a seed for each dropout of a graph. The masks therefore
follow `torch.manual_seed`, repeat under checkpointing, and are new in each replay of a CUDA graph.
"""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor
from torch.fx import Graph

from truefold.backends.compiler.jit.passes import editing
from truefold.kernelgen.ir import random

_LIMITS = torch.iinfo(torch.int64)


def draw_seeds(count: int, device: torch.device) -> Sequence[Tensor]:
    """Every other number of one draw, since kernels read aligned buffers."""
    return torch.randint(_LIMITS.min, _LIMITS.max, (count, 2), device=device)[:, 0].unbind()


_LIBRARY = torch.library.Library("truefold", "FRAGMENT")
_LIBRARY.define("seed(Device device) -> Tensor", tags=(torch.Tag.nondeterministic_seeded,))
_LIBRARY.define("uniform(Tensor seed, SymInt[] size) -> Tensor")
_LIBRARY.impl("seed", lambda device: draw_seeds(1, device)[0], "CompositeExplicitAutograd")
_LIBRARY.impl("uniform", random.uniform, "CompositeExplicitAutograd")
torch.library.register_fake(
    "truefold::seed", lambda device: torch.empty((), dtype=torch.int64, device=device), lib=_LIBRARY
)
torch.library.register_fake(
    "truefold::uniform", lambda seed, size: seed.new_empty(size, dtype=torch.float32), lib=_LIBRARY
)


def forward(x: Tensor, p: float, train: bool | None) -> Any:
    """`native_dropout`: the result, and the mask."""
    if train is False or not 0 < p < 1 or not x.is_floating_point():
        return NotImplemented
    kept = torch.ops.truefold.uniform(torch.ops.truefold.seed(x.device), x.shape) >= p
    return backward(x, kept, 1 / (1 - p)), kept


def backward(grad: Tensor, kept: Tensor, scale: float) -> Tensor:
    return grad * kept * scale


def draw_seeds_at_once(graph: Graph) -> None:
    """Draws all seeds in one launch, which is never recomputed."""
    seeds = editing.calls(graph, torch.ops.truefold.seed.default)
    by_device = {node.args[0]: [n for n in seeds if n.args == node.args] for node in seeds}
    for device, nodes in by_device.items():
        editing.replace_all(nodes, nodes[0], draw_seeds, len(nodes), device)
