"""A long program makes source that grows linearly, in several kernels if need be."""

import pytest
import torch

from tests.reductions.checks import on_kernel
from truefold import reductions
from truefold.kernelgen.tiling import forcing

STEPS = {
    "concatenation": lambda x: torch.cat([-x[:, 4:], x[:, :4]], -1) + x,
    "dependent_folds": lambda x: x.softmax(-1) * 3,
    "transposition": lambda x: x.t() * 0.5 + x,
}


@pytest.mark.parametrize("name", STEPS)
def test_twice_the_steps_make_about_twice_the_source(kernel_device, name):
    def repeated(x, times):
        for _ in range(times):
            x = STEPS[name](x)
        return x

    x, fused = (
        torch.randn(8, 8, device=kernel_device, requires_grad=True),
        reductions.fuse(repeated),
    )
    with forcing.forced("looped"):
        short, long = (len(reductions.explain(fused, x, times).source) for times in (20, 40))
    assert long < 2.5 * short
    results = on_kernel(fused, x, 12), repeated(x, 12)
    torch.testing.assert_close(*((y, torch.autograd.grad(y, x, x)) for y in results))
