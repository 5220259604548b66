"""Sixteen-bit parameters and moments keep the small updates that nearest rounding loses."""

import math

import pytest
import torch

from tests.optim.reference import (
    Shadow,
    assert_same_bits,
    everything,
    follow,
    give_gradients,
    parameters,
    widened,
)
from truefold import optim
from truefold.optim.aten_step import step as aten_step

NARROW = pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16], ids=str)


def decayed_once(route, values, fraction, **options):
    """`values` after a step that takes `fraction` off each, and does nothing else."""
    param = values.to(route.device, copy=True)
    param.grad = torch.zeros_like(param)
    optimizer = optim.AdamW([param], lr=1.0, weight_decay=fraction, eps=1.0, **options)
    optimizer.step()
    route.check(optimizer)
    return param.cpu()


@pytest.mark.parametrize("rounding", ["nearest", "stochastic", "kahan"])
def test_weight_decay_too_small_for_bf16(route, rounding):
    param = torch.ones(1024, dtype=torch.bfloat16, device=route.device)
    param.grad = torch.zeros_like(param)
    optimizer = optim.AdamW([param], lr=1e-3, weight_decay=0.1, rounding=rounding)
    for _ in range(route.long_run):
        optimizer.step()
    route.check(optimizer)
    exact, value = (1 - 1e-4) ** route.long_run, widened(param)
    if rounding == "nearest":
        assert (value == 1).all()
    elif rounding == "stochastic":
        assert value.mean() == pytest.approx(exact, abs=4 * value.std().item() / 32)
    else:
        assert (value - exact).abs().max() < 2**-8
        value += widened(optimizer.state[param]["compensation"])
        assert value.mean() == pytest.approx(exact, abs=2e-5)


def test_bf16_moments_take_half_the_memory_and_still_decay(route):
    param = torch.ones(1024, device=route.device)
    param.grad = torch.ones_like(param)
    optimizer = optim.Adam([param], betas=(0.999, 0.999), state_dtype=torch.bfloat16)
    optimizer.step()
    param.grad.zero_()
    for _ in range(route.long_run):
        optimizer.step()
    route.check(optimizer)
    for key in ("exp_avg", "exp_avg_sq"):
        moment = optimizer.state[param][key]
        assert moment.dtype == torch.bfloat16
        assert widened(moment).mean() == pytest.approx(1e-3 * 0.999**route.long_run, rel=0.01)


@NARROW
@pytest.mark.parametrize("value", [1.0, -1.5, 3 * 2.0**-24, -(2.0**-14)])
def test_stochastic_rounding_picks_a_neighbour_without_bias(route, dtype, value):
    start = torch.full((4096,), value, dtype=dtype)
    below = (start[:1].view(torch.int16) - 1).view(dtype).item()
    fraction = 0.25 * (value - below) / value
    result = decayed_once(route, start, fraction, rounding="stochastic")
    assert set(result.tolist()) == {value, below}
    assert (result == below).float().mean() == pytest.approx(0.25, abs=0.025)


@NARROW
@pytest.mark.parametrize("rounding", ["stochastic", "kahan"])
def test_a_value_that_fits_is_never_disturbed(route, dtype, rounding):
    info = torch.finfo(dtype)
    values = [0.0, 1.0, -info.max, info.tiny, info.tiny / 4, math.inf, -math.inf, math.nan]
    values = torch.tensor(values * 32, dtype=dtype)
    assert_same_bits(decayed_once(route, values, 0.0, rounding=rounding), values)


@NARROW
@pytest.mark.parametrize("rounding", ["stochastic", "kahan"])
@pytest.mark.parametrize("state_dtype", [None, torch.float32], ids=str)
def test_each_rounding_follows_the_reference(route, dtype, rounding, state_dtype):
    params = parameters(route.device, (3, 7), (), dtype=dtype)
    options = {"rounding": rounding, "state_dtype": state_dtype, "betas": (0.8, 0.9), "eps": 1e-3}
    follow(route, params, steps=2, lr=0.25, amsgrad=True, **options)


def test_wide_parameters_ignore_the_rounding(route):
    dtypes = [torch.float32, torch.float64, torch.complex64]
    params = [parameters(route.device, 9, dtype=dtype)[0] for dtype in dtypes]
    optimizer = follow(route, params, steps=1, rounding="kahan", state_dtype=torch.bfloat16)
    states = [optimizer.state[param] for param in params]
    assert [state["exp_avg"].dtype for state in states] == [*[torch.bfloat16] * 2, torch.complex64]
    assert not any("compensation" in state for state in states)


def test_kahan_tracks_float64_far_more_closely_than_nearest(route):
    errors = {}
    for rounding in ("nearest", "kahan"):
        torch.manual_seed(0)
        params = parameters(route.device, 256, dtype=torch.bfloat16)
        shadow = Shadow(optim.AdamW(params, rounding=rounding))
        for _ in range(20):
            give_gradients(params)
            shadow.step()
        value = widened(params[0]) + widened(
            shadow.optimizer.state[params[0]].get("compensation", torch.zeros(()))
        )
        errors[rounding] = (value - shadow.pairs[params[0]][0]).norm()
    assert errors["kahan"] < errors["nearest"] / 20


@NARROW
def test_the_bits_are_the_same_on_every_route_and_in_every_layout(kernel, monkeypatch, dtype):
    values = torch.randn(70, 90).to(dtype)
    layouts = [values, values.t().contiguous().t()]
    options = {"rounding": "stochastic", "seed": 2**40 + 1}
    results = [decayed_once(kernel, each, 2**-10, **options) for each in layouts]
    monkeypatch.delenv("TRITON_INTERPRET", raising=False)
    monkeypatch.setattr(aten_step, "CPU_PIECE", 50)
    cpu = kernel._replace(name="aten", device=torch.device("cpu"))
    results += [decayed_once(cpu, each, 2**-10, **options) for each in layouts]
    assert not torch.equal(results[0], (values.float() * (1 - 2**-10)).to(dtype))
    assert_same_bits(results, [results[0]] * 4)


def test_the_bits_differ_by_seed_step_and_parameter_and_by_nothing_else(route):
    def coins(seed, steps):
        params = [torch.ones(2048, dtype=torch.bfloat16, device=route.device) for _ in range(2)]
        optimizer = optim.AdamW(params, lr=1, weight_decay=2**-9, rounding="stochastic", seed=seed)
        for _ in range(steps):
            for param in params:
                param.fill_(1).grad = torch.zeros_like(param)
            optimizer.step()
        return [(param == 1).cpu().float() for param in params]

    generator = torch.get_rng_state()
    first, second = coins(seed=0, steps=1)
    assert torch.equal(torch.get_rng_state(), generator)
    torch.manual_seed(1)
    assert torch.equal(coins(seed=0, steps=1)[0], first)
    others = [second, coins(seed=1, steps=1)[0], coins(seed=0, steps=2)[0], first.roll(1)]
    correlations = torch.corrcoef(torch.stack([first, *others]))[0, 1:]
    assert correlations.abs().max() < 0.08


@pytest.mark.parametrize("rounding", ["nearest", "stochastic", "kahan"])
@pytest.mark.parametrize("state_dtype", [torch.bfloat16, torch.float32], ids=str)
def test_a_resumed_run_continues_bit_for_bit(route, tmp_path, rounding, state_dtype):
    params = parameters(route.device, 40, dtype=torch.bfloat16) + parameters(route.device, 9)
    options = {"rounding": rounding, "state_dtype": state_dtype, "seed": 7, "max_grad_norm": 1.0}
    running = optim.AdamW(params, lr=0.01, **options)
    give_gradients(params)
    running.step()
    torch.save((params, running.state_dict()), tmp_path / "run.pt")

    copies, saved = torch.load(tmp_path / "run.pt", map_location="cpu")
    copies = [copy.detach().to(route.device) for copy in copies]
    resumed = optim.AdamW(copies)
    resumed.load_state_dict(saved)
    give_gradients(params)
    for copy, param in zip(copies, params, strict=True):
        copy.grad = param.grad
    running.step()
    resumed.step()
    route.check(resumed)
    assert_same_bits(everything(resumed), everything(running))
