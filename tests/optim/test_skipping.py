"""With `skip_nonfinite`, a step on a NaN or an infinity changes nothing, and is counted."""

import copy
import math

import pytest
import torch

from tests.optim.reference import (
    assert_same_bits,
    everything,
    give_gradients,
    kinds,
    parameters,
    twins,
)
from truefold import optim


@kinds()
@pytest.mark.parametrize(
    "options", [{}, {"max_grad_norm": 1.0, "rounding": "kahan", "state_dtype": torch.int8}]
)
def test_a_run_is_as_if_the_bad_steps_never_came(route, make, options):
    params = parameters(route.device, (3, 4)) + parameters(
        route.device, (2, 5), dtype=torch.bfloat16
    )
    copies = twins(params)
    guarded, plain = (
        make([{"params": each[:1]}, {"params": each[1:], "max_grad_norm": None}], **options, **more)
        for each, more in ((params, {"skip_nonfinite": True}), (copies, {}))
    )
    for where, value in [(0, math.nan), (None, None), (1, -math.inf), (None, None)]:
        give_gradients(params)
        if where is None:
            for twin, param in zip(copies, params, strict=True):
                twin.grad = param.grad
            plain.step()
        else:
            params[where].grad[1, 2] = value
        guarded.step()
    route.check(guarded)
    assert_same_bits(everything(guarded), everything(plain))
    assert (guarded.skipped_steps, plain.skipped_steps) == (2, None)
    assert_same_bits(guarded.grad_norm, plain.grad_norm)


@pytest.mark.parametrize("differentiable", [False, True])
def test_the_count_is_a_snapshot_and_survives_a_copy(cpu, differentiable):
    param = torch.ones(3)
    param.grad = torch.tensor([0.0, math.inf, 1.0])
    optimizer = optim.Adam([param], skip_nonfinite=True, differentiable=differentiable)
    before = optimizer.skipped_steps
    optimizer.step()
    other = copy.deepcopy(optimizer)
    other.step()
    assert [before, optimizer.skipped_steps, other.skipped_steps] == [0, 1, 2]
    assert param.tolist() == [1, 1, 1]


def test_grad_scalers_verdict_still_holds(route):
    param = torch.ones(3, device=route.device)
    param.grad = torch.ones_like(param)
    optimizer = optim.SGD([param], lr=0.25, skip_nonfinite=True)
    for found in (1.0, 0.0):
        optimizer.found_inf = torch.tensor([found], device=route.device)
        optimizer.step()
    assert (param.tolist(), optimizer.skipped_steps) == ([0.75] * 3, 1)
