"""Top-k and sampling fuse with the work before them, in torch.compile and in `lower`."""

import math

import pytest
import torch

from tests.reductions.selections import stable_top
from truefold import backends, compat, reductions
from truefold.backends.compiler.dynamo import backend

pytestmark = pytest.mark.skipif(
    not compat.features().custom_ops, reason="this torch has no custom operators"
)


def operations_beside(name, compiled, *args):
    """Those of the one fusion group that has `name`."""
    groups = [k.operations for g in backends.explain(compiled, *args).graphs for k in g.kernels]
    (found,) = [group for group in groups if any(each.endswith(name) for each in group)]
    return found


class Router(torch.nn.Module):
    def __init__(self, topk):
        super().__init__()
        self.topk = topk

    def forward(self, x):
        weights, experts = self.topk(x.softmax(-1), 3)
        return weights / weights.sum(-1, keepdim=True), experts


def scores(rows, device):
    """They tie, so that `torch.topk` itself would choose other experts."""
    return torch.randint(4, (rows, 24), generator=torch.Generator().manual_seed(0)).to(device) / 2


@pytest.mark.parametrize("topk", [torch.topk, reductions.topk], ids=["torch", "ours"])
def test_a_compiled_router(kernel_device, topk):
    torch._dynamo.reset()
    compiled = torch.compile(Router(topk), backend=backend, fullgraph=True)
    x = scores(5, kernel_device).requires_grad_()
    results = [each(x) for each in (compiled, Router(stable_top))]
    torch.testing.assert_close(*([*r, *torch.autograd.grad(r[0][:, 0].sum(), x)] for r in results))
    assert {"sum", "div"} <= set(operations_beside("topk", compiled, x))


def test_a_lowered_router_takes_any_batch(kernel_device):
    sizes = ({0: torch.export.Dim("rows", max=64)},)
    program = torch.export.export(
        Router(torch.topk), (scores(5, kernel_device),), dynamic_shapes=sizes
    )
    lowered = backends.lower(program, "triton")
    for rows in (2, 9):
        x = scores(rows, kernel_device)
        torch.testing.assert_close(lowered(x), Router(stable_top)(x))


def test_a_compiled_sample_draws_as_the_eager_one_does(kernel_device):
    def step(logits, allowed, top_p):
        masked = torch.where(allowed, logits.log_softmax(-1), -math.inf)
        return reductions.sample(masked, top_k=3, top_p=top_p)

    torch._dynamo.reset()
    compiled = torch.compile(step, backend=backend, fullgraph=True)
    logits = scores(4, kernel_device)
    args = logits, logits[0] != 1, torch.tensor([1, 0.9, 0.5, 1], device=kernel_device)
    found = []
    for each in (compiled, step):
        torch.manual_seed(0)
        found.append(each(*args))
    assert found[0].equal(found[1])
    assert "where" in operations_beside("sample", compiled, *args)
