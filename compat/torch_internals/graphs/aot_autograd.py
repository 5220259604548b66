"""AOTAutograd, which turns what torch.compile captures into functional graphs of ATen calls."""

from __future__ import annotations

from collections.abc import Callable, Sequence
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


def outside_tracing() -> Any:
    """A context in which tensors are real, though a fake mode may be active around it."""
    from torch._subclasses.fake_tensor import unset_fake_temporarily

    return unset_fake_temporarily()
