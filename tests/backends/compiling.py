"""Compiling with the truefold backend, and comparing what that runs with eager torch."""

import torch
from torch.utils import _pytree as pytree

from truefold import backends
from truefold.backends.compiler import dynamo


def compiled(function, **options):
    return torch.compile(function, backend=dynamo.backend, **options)


def both_passes(function, *args):
    """The results, and the gradients of the floating-point arguments."""
    args = [x.clone().requires_grad_(x.is_floating_point()) for x in args]
    results = pytree.tree_leaves(function(*args))
    sum((y * torch.arange(y.numel()).to(y).view(y.shape).cos()).sum() for y in results).backward()
    return results, [x.grad for x in args]


def assert_same(function, *args, fast=None, tolerance=1e-4):
    """Checks values, strides and gradients against eager's, and returns the explanation."""
    fast = compiled(function) if fast is None else fast
    got, expected = both_passes(fast, *args), both_passes(function, *args)
    torch.testing.assert_close(got, expected, rtol=tolerance, atol=tolerance)
    assert [y.stride() for y in got[0]] == [y.stride() for y in expected[0]]
    return backends.explain(fast, *(x.clone().requires_grad_(x.is_floating_point()) for x in args))


def left(explanation):
    return {row.operation for graph in explanation.graphs for row in graph.left}


def fused(explanation):
    return [" ".join(row.operations) for graph in explanation.graphs for row in graph.kernels]


def notes(explanation):
    return "\n".join(note for graph in explanation.graphs for note in graph.notes)
