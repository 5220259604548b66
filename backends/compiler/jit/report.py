"""What became of the graphs that a compiled call runs."""

from __future__ import annotations

import collections
import operator
from collections.abc import Callable, Iterable
from dataclasses import dataclass
from typing import Any, NamedTuple

from torch.fx import Node

from truefold.backends.compiler.fusion.fusion_group import rule_name
from truefold.backends.compiler.jit.passes import editing


class Kernel(NamedTuple):
    """The operations of a fusion group, its first result's type and shape, and its launches."""

    operations: tuple[str, ...]
    shape: str
    calls: int


class Left(NamedTuple):
    """An operation that is not fused, how often it runs, and why."""

    operation: str
    calls: int
    why: str


@dataclass(frozen=True)
class GraphReport:
    """One pass of one graph.

    Attributes:
        name: "forward", "backward" or "inference".
        kernels: Its fusion groups.
        left: What stays with ATen or with another library.
        notes: The rewrites that were made, and why others were not.
    """

    name: str
    kernels: list[Kernel]
    left: list[Left]
    notes: list[str]

    def __str__(self) -> str:
        fused, left = (sum(row.calls for row in rows) for rows in (self.kernels, self.left))
        lines = [f"{self.name}: {fused} fused, {left} left to ATen", *self.notes]
        lines += [
            f"{row.calls:4} x {row.shape}: {' '.join(row.operations)}" for row in self.kernels
        ]
        lines += [f"{row.calls:4} x {row.operation}: {row.why}" for row in self.left]
        return "\n  ".join(lines)


@dataclass(frozen=True)
class Explanation:
    """What `explain` found. Printing it gives a table.

    Attributes:
        graphs: In the order of their first calls, each backward pass after its forward pass.
    """

    graphs: list[GraphReport]

    def __str__(self) -> str:
        return "\n".join(map(str, self.graphs))


Describe = Callable[[], list[GraphReport]]

# For each `explain` that is running, the graphs that have been called.
watchers: list[dict[Describe, None]] = []


def explain(compiled: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Explanation:
    """Calls `compiled` once, and says what each of its graphs fused, and why the rest did not.

    It covers the backward passes too, though it does not run them.

    Raises:
        ValueError: The call ran no graph of this backend.
    """
    called: dict[Describe, None] = {}
    watchers.append(called)
    try:
        compiled(*args, **kwargs)
    finally:
        watchers[:] = [each for each in watchers if each is not called]
    if not called:
        raise ValueError(
            "the call ran no graph of the truefold backend; "
            'pass what torch.compile(model, backend="truefold") returns'
        )
    return Explanation([graph for describe in called for graph in describe()])


def name_of(node: Node) -> str:
    return rule_name(node.target) or getattr(node.target, "__name__", str(node.target))


def left_to_aten(calls: Iterable[Node], why: Callable[[Node], str]) -> list[Left]:
    work = (n for n in calls if n.target is not operator.getitem and not editing.is_view(n))
    counts = collections.Counter(
        (name_of(node), _OWN_STEPS.get(name_of(node)) or why(node)) for node in work
    )
    return [Left(name, count, reason) for (name, reason), count in counts.items()]


_OWN_STEPS = {
    "cast_all": "it makes many casts in one launch",
    "update_all": "it updates many buffers in one launch",
    "draw_seeds": "it draws dropout's seeds from torch's generator",
    "increment_all": "it counts up many buffers in one launch",
    "require_in_range": "it raises torch's error for an index out of range",
    "scalar_on_device": "it brings a Python float to the GPU",
    "truefold::head": "it is the fused head, which has kernels of its own",
    "truefold::head_backward": "it is the fused head, which has kernels of its own",
    **dict.fromkeys(
        ("mask_kind", "mask_if_needed", "is_causal"), "it decides whether attention needs its mask"
    ),
}
