"""Moments in 8 bits: their format, their steps, and their way through a state dict."""

import copy
import math

import pytest
import torch

from tests.optim.reference import (
    assert_same_bits,
    give_gradients,
    kinds,
    parameters,
    step_beside,
    twins,
    widened,
)
from truefold import optim
from truefold.optim.aten_step import step as aten_step
from truefold.optim.engine import quantization

INT8 = {"state_dtype": torch.int8}


def moments(optimizer, index=0):
    state = optimizer.state_dict()["state"][index]
    return {key: value.cpu().float() for key, value in state.items() if key != "step"}


@pytest.mark.parametrize("squared", [False, True])
def test_the_format_keeps_four_bits_and_is_exact_the_second_time(squared):
    sizes = 2 ** (torch.rand(40, 33) * (28 if squared else 14) - 50)
    x = sizes if squared else sizes * torch.randn(40, 33).sign()
    x[0, : 32 if squared else 3] = 0
    noise = torch.randint(1 << 20, x.shape, dtype=torch.int32)
    for bits, error in [(None, 2**-4), (noise, 2**-3)]:
        once = quantization.decode(*quantization.encode(x, squared, bits), squared)
        torch.testing.assert_close(once, x, rtol=error, atol=0)
        again = quantization.encode(once.bfloat16(), squared, bits)
        assert_same_bits(quantization.decode(*again, squared), once)


def test_adams_state_takes_two_and_an_eighth_bytes(cpu):
    params = parameters("cpu", (64, 64))
    give_gradients(params)
    optimizer = optim.AdamW(params, **INT8)
    optimizer.step()
    state = optimizer.state[params[0]]
    assert sum(x.numel() * x.element_size() for x in state.values()) == 2.125 * 4096 + 4


def test_the_bits_are_the_same_on_every_route_and_in_every_layout(kernel, monkeypatch):
    # With these betas and gradients, the arithmetic is exact and only the rounding is left.
    grads = torch.randint(-60, 60, (2, 23, 27)) * 2.0 ** torch.randint(-2, 2, (23, 27))

    def run(route, layout):
        param = layout(torch.zeros(23, 27, device=route.device))
        optimizer = optim.Adam([param], betas=(0.5, 0.5), amsgrad=True, seed=9, **INT8)
        for grad in grads:
            param.grad = layout(grad.to(route.device))
            optimizer.step()
        route.check(optimizer)
        return optimizer.state[param]

    layouts = [lambda x: x, lambda x: x.t().contiguous().t()]
    results = [run(kernel, layout) for layout in layouts]
    monkeypatch.delenv("TRITON_INTERPRET", raising=False)
    monkeypatch.setattr(aten_step, "CPU_PIECE", 50)
    cpu = kernel._replace(name="aten", device=torch.device("cpu"))
    results += [run(cpu, layout) for layout in layouts]
    assert results[0]["exp_avg"].dtype == torch.int8
    assert_same_bits(results, [results[0]] * 4)


@kinds()
def test_steps_stay_near_those_of_full_precision(route, make):
    params = [torch.zeros(shape, device=route.device) for shape in [(9, 31), (2, 0), (5, 12)]]
    copies = [widened(param).float() for param in params]
    ours = make(params, **INT8)
    step_beside(ours, make(copies), 4)
    route.check(ours)
    found, expected = (torch.cat([widened(p).flatten() for p in ps]) for ps in (params, copies))
    assert torch.int8 in [x.dtype for x in ours.state[params[0]].values()]
    assert (found - expected).norm() < 0.15 * expected.norm()


def test_groups_with_and_without_amsgrad_share_a_launch(kernel):
    params = parameters(kernel.device, (), 70)
    give_gradients(params)
    groups = [{"params": params[:1], "amsgrad": True}, {"params": params[1:]}]
    optimizer = optim.Adam(groups, **INT8)
    optimizer.step()
    assert [(part.route, part.tensors) for part in optim.explain(optimizer)] == [(kernel.name, 2)]
    for index, key in [(0, "max_exp_avg_sq"), (1, "exp_avg_sq")]:
        expected = 1e-3 * params[index].grad.cpu() ** 2
        torch.testing.assert_close(moments(optimizer, index)[key], expected, rtol=0.125, atol=1e-11)


@pytest.mark.parametrize("outlier", [1e3, 1e9, 1e30])
def test_an_outlier_never_lengthens_its_neighbours_steps(route, outlier):
    param = torch.zeros(32, device=route.device)
    optimizer = optim.Adam([param], lr=1.0, **INT8)
    # After a first gradient of 1, tiny ones leave a step that rests on the stored moments alone.
    for size in (1.0, 1e-6, 1e-6):
        param.zero_().grad = torch.full_like(param, size)
        param.grad[5] *= outlier
        optimizer.step()
        neighbours = param[6:].abs()
        assert neighbours.max() <= (1.001 if size == 1 else 0.85)
        assert outlier > 1e3 or neighbours.min() > 0.35
    route.check(optimizer)


def test_a_small_second_moment_decays_beside_a_large_one(route):
    param = torch.zeros(64, 32, device=route.device)
    param.grad = torch.ones_like(param)
    optimizer = optim.Adam([param], betas=(0.9, 0.99), **INT8)
    optimizer.step()
    param.grad.zero_()[:, 0] = 1000
    for _ in range(12):
        optimizer.step()
    route.check(optimizer)
    small = moments(optimizer)["exp_avg_sq"][:, 1:]
    assert small.mean() == pytest.approx(0.01 * 0.99**12, rel=0.015)


def test_a_nan_stays_a_nan(route):
    param = torch.zeros(40, device=route.device)
    param.grad = torch.ones_like(param)
    param.grad[3] = -math.nan
    optimizer = optim.Adam([param], **INT8)
    optimizer.step()
    for moment in moments(optimizer).values():
        assert moment.isnan().nonzero().tolist() == [[3]]


@kinds()
def test_a_resumed_run_continues_bit_for_bit(route, make, tmp_path):
    params = parameters(route.device, (5, 13))
    running = make(params, seed=3, **INT8)
    give_gradients(params)
    running.step()
    torch.save(running.state_dict(), tmp_path / "state.pt")
    copies = twins(params)
    resumed = make(copies)
    for _ in range(2):  # The second time, into tensors that exist.
        resumed.load_state_dict(torch.load(tmp_path / "state.pt", map_location="cpu"))
    give_gradients(params)
    copies[0].grad = params[0].grad
    running.step()
    resumed.step()
    assert torch.int8 in [x.dtype for x in resumed.state[copies[0]].values()]
    assert_same_bits([copies, moments(resumed)], [params, moments(running)])


def test_loading_to_and_from_full_precision(cpu):
    params = parameters("cpu", (5, 13))
    give_gradients(params)
    params[0].grad += params[0].grad.sign()
    theirs = torch.optim.AdamW(params)
    theirs.step()
    ours = optim.AdamW(params, **INT8)
    ours.load_state_dict(theirs.state_dict())
    assert ours.state[params[0]]["exp_avg"].dtype == torch.int8
    torch.testing.assert_close(moments(ours), moments(theirs), rtol=2**-4, atol=0)
    for wide in (torch.optim.AdamW(params), optim.AdamW(params, state_dtype=torch.float32)):
        wide.load_state_dict(copy.deepcopy(ours.state_dict()))
        assert wide.state[params[0]]["exp_avg"].dtype == torch.float32
        assert_same_bits(moments(wide), moments(ours))
        wide.step()


def test_changing_state_dtype_converts_the_moments(cpu):
    param = torch.zeros(40)
    param.grad = torch.ones(40)
    optimizer = optim.SGD([param], momentum=1.0)
    for dtype in (torch.float32, torch.int8, torch.float32):
        optimizer.param_groups[0]["state_dtype"] = dtype
        optimizer.step()
        assert optimizer.state[param]["momentum_buffer"].dtype == dtype
    assert set(optimizer.state[param]) == {"step", "momentum_buffer"}
    assert optimizer.state[param]["momentum_buffer"].tolist() == [3] * 40


def test_another_librarys_codes_are_refused(cpu):
    params = parameters("cpu", 4)
    give_gradients(params)
    optimizer = optim.Lion(params, **INT8)
    optimizer.step()
    saved = optimizer.state_dict()
    saved["state"][0]["exp_avg"] = torch.ones(4, dtype=torch.uint8)
    with pytest.raises(ValueError, match=r"exp_avg of parameter 0 is torch\.uint8"):
        optimizer.load_state_dict(saved)
