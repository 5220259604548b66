"""The kernels as written for Triton 2.0.0. tools/old_triton.py reruns this on its binaries."""

import pytest
import torch

from tests.optim.reference import Shadow, give_gradients, parameters, step_beside, widened
from tests.optim.sources import ADAM_VARIANTS, label, sources
from truefold import compat, optim


@pytest.fixture(autouse=True)
def _oldest():
    with compat.override(tl_reduce=False):
        yield


@pytest.mark.parametrize("variant", ADAM_VARIANTS, ids=label)
def test_dense_unaligned_and_strided_tensors(kernel, variant):
    def random(*shape):
        return torch.randn(shape, dtype=variant.param).to(kernel.device)

    long = 300_005 if kernel.name == "gpu" else 4101
    params = [random(long), random(77)[1:], random(5, 6, 7).permute(2, 0, 1), random(0), random(3)]
    optimizer = optim.AdamW(
        [{"params": params[:2]}, {"params": params[2:], "amsgrad": False, "maximize": True}],
        lr=torch.tensor(0.25, dtype=torch.float64, device=kernel.device),
        betas=(torch.tensor([[0.75]], device=kernel.device), 0.9),
        eps=1e-2,
        amsgrad="max_exp_avg_sq" in variant.moments,
        max_grad_norm=60.0 if kernel.name == "interpreter" else 500.0,
        rounding=variant.rounding,
        state_dtype=variant.state if variant.state != variant.param else None,
    )
    shadow = Shadow(optimizer)
    for _ in range(1 if variant.state != variant.param else 2):
        give_gradients(params)
        shadow.step()
        params.pop().grad = None
    shadow.check()
    kernel.check(optimizer)
    assert optim.explain(optimizer)[0].source in [source.text for source in sources()]
    assert optimizer.grad_norm.item() == pytest.approx(shadow.grad_norm.item(), rel=1e-6)


@pytest.mark.parametrize(
    ("kind", "dtype", "options", "error"),
    [
        (optim.Adam, torch.bfloat16, {"state_dtype": torch.int8}, 0.1),
        (optim.SGD, torch.float32, {"momentum": 0.9, "dampening": 0.5}, 1e-6),
        (optim.Lion, torch.float32, {}, 1e-6),
        (optim.Muon, torch.float32, {}, 0.06),
    ],
)
def test_the_other_kernels_follow_torchs_operations(kernel, kind, dtype, options, error):
    dense, turned = parameters(kernel.device, (35, 61), (19, 7), dtype=dtype)
    params = [dense.detach().zero_(), turned.detach().zero_().t()]
    copies = [param.cpu().clone() for param in params]
    ours, theirs = (kind(each, lr=0.125, **options) for each in (params, copies))
    theirs.step = compat.override(triton=False)(theirs.step)
    step_beside(ours, theirs, 2)
    kernel.check(ours)
    assert {part.route for part in optim.explain(theirs)} == {"aten"}
    assert {part.source for part in optim.explain(ours)} <= {source.text for source in sources()}
    for param, twin in zip(params, copies, strict=True):
        assert (widened(param) - widened(twin)).norm() <= error * widened(twin).norm()


def test_step_counts_norms_and_skips_over_many_programs(kernel):
    size, steps = (20_000_000, 100) if kernel.name == "gpu" else (20_000, 3)
    param = torch.ones(size, device=kernel.device)
    optimizer = optim.Adam([param], max_grad_norm=1e9)
    optimizer.grad_scale = torch.tensor(4.0, device=kernel.device)
    for index in range(steps):
        param.grad = torch.full_like(param, 4 + 4 * (index % 2))
        optimizer.found_inf = torch.tensor(float(index == 1), device=kernel.device)
        optimizer.step()
        assert optimizer.grad_norm.item() == pytest.approx((1 + index % 2) * size**0.5, rel=1e-7)
    kernel.check(optimizer)
    assert optimizer.state[param]["step"] == steps - 1
    assert param.unique().numel() == 1
    assert param.grad.unique().item() == 1 + index % 2
