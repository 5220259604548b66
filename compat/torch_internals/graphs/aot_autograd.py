"""AOTAutograd, which turns what torch.compile captures into functional graphs of ATen calls."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from types import SimpleNamespace
from typing import Any

import torch

from truefold.compat import versions

Compiler = Callable[..., Callable[..., Any]]


def backend(compiler: Compiler, decompose: Sequence[str]) -> Compiler:
    """A torch.compile backend that gives `compiler` each forward and each backward graph.

    The ATen operators named in `decompose` reach it as simpler ones.
    """
    versions.require_torch("2.9", "torch.compile(backend='truefold')")
    from torch._decomp import get_decompositions
    from torch._dynamo.backends.common import aot_autograd
    from torch._functorch.partitioners import min_cut_rematerialization_partition

    return aot_autograd(
        fw_compiler=compiler,
        partition_fn=min_cut_rematerialization_partition,
        decompositions=get_decompositions([getattr(torch.ops.aten, name) for name in decompose]),
    )


def boxed(function: Callable[[list[Any]], Any]) -> Callable[[list[Any]], Any]:
    """Marks `function` as one that takes its inputs in a list, which it is free to empty."""
    function._boxed_call = True  # type: ignore[attr-defined]
    return function


def like_exported(module: torch.fx.GraphModule) -> Any:
    """Enough of an exported program to read the sizes of one of those graphs."""
    placeholders = module.graph.find_nodes(op="placeholder")
    kind = SimpleNamespace(name="USER_INPUT")
    specs = [SimpleNamespace(kind=kind, arg=SimpleNamespace(name=n.name)) for n in placeholders]
    values = [node.meta.get("val") for node in placeholders]
    numbers = [n for x in values for n in (x.shape if isinstance(x, torch.Tensor) else (x,))]
    ranges = {
        symbol: number.node.shape_env.var_to_range[symbol]
        for number in numbers
        if isinstance(number, torch.SymInt)
        for symbol in number.node.expr.free_symbols
    }
    signature = SimpleNamespace(input_specs=specs)
    return SimpleNamespace(graph=module.graph, graph_signature=signature, range_constraints=ranges)


def outside_tracing() -> Any:
    """A context in which tensors are real, though a fake mode may be active around it."""
    from torch._subclasses.fake_tensor import unset_fake_temporarily

    return unset_fake_temporarily()
