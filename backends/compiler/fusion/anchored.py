"""Plans a group that was formed around a product, an attention or a write, by its own family."""

from __future__ import annotations

import functools
from collections.abc import Callable
from typing import Any

import torch

from truefold import symshape
from truefold.backends.compiler.fusion.fusion_group import Subgraph
from truefold.backends.compiler.graph import markers
from truefold.compat.torch_internals.tracing import named_arguments
from truefold.kernelgen.aten import iteration_space, products, updates
from truefold.kernelgen.aten.lazy import Lazy
from truefold.kernelgen.errors import NotFusable
from truefold.kernelgen.families import attention, matvec
from truefold.kernelgen.ir.computation import Computation, contiguous_strides
from truefold.kernelgen.plan import Plan, make_plan

aten = torch.ops.aten

ATTENTION = aten.scaled_dot_product_attention.default
LINEAR = aten.linear.default
WRITES = (aten.copy_.default, aten.index_copy_.default, aten.index_put_.default)
_ANCHORS = (ATTENTION, LINEAR, markers.dequantized, *WRITES)


def is_anchored(subgraph: Subgraph) -> bool:
    return any(call.target in _ANCHORS for call in subgraph.calls)


def prepare(
    subgraph: Subgraph, convert: Callable[[Any], Any] = lambda number: number
) -> Callable[[], Plan]:
    """What plans `subgraph`. Only that branches on sizes, which go through `convert`.

    Raises:
        NotFusable: Its calls do not make one launch.
    """
    known, title = symshape.known_true, subgraph.title

    def linear(*args: Any, **kwargs: Any) -> Lazy:
        return products.linear(*named_arguments(LINEAR, args, kwargs).values())

    def unevaluated(target: Any) -> Callable[..., dict[str, Any]]:
        return lambda *args, **kwargs: named_arguments(target, args, kwargs)

    own = {target: unevaluated(target) for target in (ATTENTION, *WRITES)}
    specs, sources, outputs = subgraph.lowered(
        convert, known, {**own, LINEAR: linear, markers.dequantized: products.Packed}
    )

    def computation(value: Any, strides: Any) -> Computation:
        if isinstance(value, products.Packed):
            value = value.unpacked()
            strides = contiguous_strides(value.sizes)
        if isinstance(value, Lazy):
            return iteration_space.assemble(title, specs, [value], [strides], known).computation
        if value.get("accumulate") or value["self"] not in sources:
            raise NotFusable("cannot fuse a write that adds, or whose place is computed")
        indices = value.get("indices", [])
        if "index" in value:
            indices = [*[None] * (value["dim"] % len(value["self"].sizes)), value["index"]]
            if not value["index"].sizes:
                raise NotFusable("cannot fuse a write at an index with no dims")
        values = next(value[name] for name in ("values", "source", "src") if name in value)
        buffer = sources.index(value["self"])
        offset = subgraph.inputs[buffer][1]
        offset = offset if isinstance(offset, int) else convert(offset)
        return updates.assemble(
            title, specs, updates.Update(buffer, offset, indices, values), known
        )

    if subgraph.calls[-1].target is ATTENTION:
        ((args, strides),) = outputs
        found = products.attention(specs, args, strides, known)
        attention.axes_of(found)
        return functools.partial(attention.plan, found)
    computations = [computation(*output) for output in outputs]
    if all(call.target is not LINEAR for call in subgraph.calls):
        return functools.partial(make_plan, computations[0])
    return functools.partial(matvec.plan, matvec.parts_of(computations), subgraph.constant)
