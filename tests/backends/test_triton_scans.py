"""Scans in the triton backend: fused with their neighbours, for sizes that are not yet known."""

import pytest
import torch
import torch.nn.functional as F
from torch.export import Dim

from tests.backends.programs import fused, report
from truefold import compat
from truefold.kernelgen.families import scans

FUNCTIONS = {
    "positions from a mask": lambda x: ((x > 0).long().cumsum(1) - 1).masked_fill(x <= 0, 1),
    "a nucleus": lambda x: x.masked_fill(x.softmax(1).cumsum(1) > 0.9, -1.0),
    "down the columns": lambda x: x - x.cummax(0).values,
    "reversed": lambda x: (x * 2).flip(1).logcumsumexp(1).flip(1),
    "offsets": lambda x: F.pad(x.sigmoid().cumprod(1), (1, 0)),
    "the last alone": lambda x: x.cumsum(1)[:, -1] * 2,
}


@pytest.mark.parametrize("name", FUNCTIONS)
def test_lowered_with_symbolic_sizes(kernel_device, name):
    dims = [{0: Dim("rows", min=2, max=40), 1: Dim("length", min=2, max=40)}]
    module = fused(FUNCTIONS[name], torch.ones(3, 5), dims=dims)
    assert not [
        row for row in report(module)["left to ATen"] if "cum" in row["op"] or "flip" in row["op"]
    ]
    for shape in [(2, 7), (37, 36)]:
        x = torch.randn(shape, generator=torch.Generator().manual_seed(0))
        torch.testing.assert_close(module(x.to(kernel_device)).cpu(), FUNCTIONS[name](x))


def test_one_program_takes_short_rows_and_split_ones(kernel_device):
    def function(x):
        return (x * 2).cumsum(0)

    module = fused(function, torch.ones(5).long(), dims=[{0: Dim("length", min=2, max=100_000)}])
    for length in (2, 3000, 70_001):
        x = torch.arange(length)
        assert torch.equal(module(x.to(kernel_device)).cpu(), function(x))


@pytest.mark.skipif(not compat.features().custom_ops, reason="needs a recent torch.compile")
def test_training_scans_forward_and_backward_by_kernels(kernel_device, monkeypatch):
    def function(x):
        return (x.sigmoid().cumsum(1) * x).tanh()

    titles, one_pass = [], scans._one_pass

    def spy(computation, processors):
        titles.append(computation.title)
        return one_pass(computation, processors)

    monkeypatch.setattr(scans, "_one_pass", spy)
    from truefold.backends.compiler.dynamo import backend

    compiled = torch.compile(function, backend=backend, fullgraph=True, dynamic=True)
    x = torch.randn(3, 9, device=kernel_device, requires_grad=True)
    ours, theirs = (torch.autograd.grad(each(x).sum(), x) for each in (compiled, function))
    torch.testing.assert_close(ours, theirs)
    assert any("flip" in title for title in titles) and any("flip" not in title for title in titles)
