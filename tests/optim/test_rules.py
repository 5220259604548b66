"""SGD and Lion give their references' answers, and so does a rule that a user writes."""

import copy

import pytest
import torch

from tests.optim.reference import (
    TOLERANCES,
    PlainLion,
    as_floats,
    assert_same_bits,
    everything,
    give_gradients,
    kinds,
    optim_info,
    parameters,
    step_beside,
    twins,
    widened,
)
from truefold import optim
from truefold.compat import versions
from truefold.optim import ops

REFERENCES = {optim.SGD: torch.optim.SGD, optim.Lion: PlainLion}
recent_torch = pytest.mark.skipif(not versions.torch_at_least("2.6"), reason="needs torch 2.6")


def assert_follows(ours, theirs):
    for group, other in zip(ours.param_groups, theirs.param_groups, strict=True):
        for param, twin in zip(group["params"], other["params"], strict=True):
            close = dict.fromkeys(("rtol", "atol"), 2 * TOLERANCES[param.dtype])
            torch.testing.assert_close(widened(param), widened(twin), **close)
            for key, expected in theirs.state.get(twin, {}).items():
                if expected is not None and key != "step":
                    torch.testing.assert_close(
                        widened(ours.state[param][key]), widened(expected), **close
                    )


def follow(route, kind, groups, steps=3, limit=None):
    """Checks groups that differ in their options, each against the reference."""
    plain = [
        {k: [widened(p) for p in v] if k == "params" else as_floats(v) for k, v in group.items()}
        for group in groups
    ]
    ours, theirs = kind(groups, lr=0.125, max_grad_norm=limit), REFERENCES[kind](plain, lr=0.125)
    step_beside(ours, theirs, steps, limit)
    assert_follows(ours, theirs)
    route.check(ours)
    return ours


@pytest.mark.parametrize(
    "dtype", [torch.float32, torch.float64, torch.bfloat16, torch.complex64], ids=str
)
@pytest.mark.parametrize(
    ("kind", "options"),
    [
        (optim.SGD, {"momentum": 0.7, "weight_decay": 0.1, "nesterov": True}),
        (optim.Lion, {"betas": (0.3, 0.8), "weight_decay": 0.1}),
    ],
)
def test_each_dtype(route, kind, options, dtype):
    follow(route, kind, [{"params": parameters(route.device, (3, 7), dtype=dtype), **options}])


def test_sgd_with_and_without_momentum_shares_one_launch(route):
    options = [{}, {"momentum": 0.9, "maximize": True}, {"weight_decay": 0.5, "dampening": 0.5}]
    groups = [{"params": parameters(route.device, 19), **each} for each in options]
    optimizer = follow(route, optim.SGD, groups, limit=1.0)
    assert [set(state) for state in optimizer.state.values()] == [{"momentum_buffer"}]
    assert len(optim.explain(optimizer)) == (3 if route.name == "aten" else 1)


@pytest.mark.parametrize("momentum", [0.0, 0.9])
def test_tensor_hyperparameters_of_any_rank(route, momentum):
    def at(value):
        return torch.tensor([[value]], dtype=torch.float64, device=route.device)

    shared = {"lr": at(0.1), "weight_decay": at(0.2), "maximize": True}
    for kind, own in [
        (optim.SGD, {"momentum": at(momentum), "dampening": 0.3}),
        (optim.Lion, {"betas": (at(momentum), at(0.6))}),
    ]:
        params = parameters(route.device, (), 5, dtype=torch.float64)
        follow(route, kind, [{"params": params, **shared, **own}], limit=0.5)


@recent_torch
def test_torchs_own_inputs_to_sgd(route):
    samples = optim_info("SGD").optim_inputs_func(device="cuda", dtype=torch.float32)
    assert any(sample.kwargs.get("dampening") for sample in samples)
    follow(
        route,
        optim.SGD,
        [{"params": parameters(route.device, (2, 3)), **s.kwargs} for s in samples],
    )


@pytest.mark.parametrize("ours_first", [True, False])
@pytest.mark.parametrize("options", [{}, {"momentum": 0.9, "dampening": 0.5}])
def test_sgds_state_dicts_load_both_ways(cpu, ours_first, options):
    params = parameters("cpu", (2, 3), ())
    first, second = (optim, torch.optim) if ours_first else (torch.optim, optim)
    running = first.SGD(params, lr=0.1, **options)
    give_gradients(params)
    running.step()
    resumed = second.SGD(twins(params), lr=1.0)
    resumed.load_state_dict(copy.deepcopy(running.state_dict()))
    step_beside(running, resumed, 2)
    assert_follows(*((running, resumed) if ours_first else (resumed, running)))


def test_sgd_takes_sparse_gradients(route):
    tables = [torch.nn.Embedding(6, 3, sparse=True, device=route.device)]
    tables.append(copy.deepcopy(tables[0]))
    ours, theirs = (
        m.SGD(t.parameters(), lr=0.1, momentum=0.9)
        for m, t in zip((optim, torch.optim), tables, strict=True)
    )
    for rows in ([1, 1, 4], [0], [4, 5]):
        for table, optimizer in zip(tables, (ours, theirs), strict=True):
            optimizer.zero_grad()
            table(torch.tensor(rows, device=route.device)).square().sum().backward()
            optimizer.step()
        ours.load_state_dict(theirs.state_dict())
    torch.testing.assert_close(tables[0].weight, tables[1].weight)
    route.check(ours)


def test_sgd_without_state_notices_a_parameter_that_thaws(route):
    params = [torch.ones(3, device=route.device) for _ in range(2)]
    optimizer = optim.SGD(params, lr=0.25)
    for present in ([0], [0], [0], [0, 1], [1]):
        optimizer.zero_grad()
        for index in present:
            params[index].grad = torch.ones_like(params[index])
        optimizer.step()
    assert [param.tolist() for param in params] == [[0.0] * 3, [0.5] * 3]
    assert not optimizer.state


@pytest.mark.parametrize("rounding", ["stochastic", "kahan"])
@pytest.mark.parametrize("kind", [optim.SGD, optim.Lion, optim.Muon])
def test_each_rounding_keeps_a_decay_too_small_for_bf16(route, kind, rounding):
    param = torch.ones(32, 32, dtype=torch.bfloat16, device=route.device)
    param.grad = torch.zeros_like(param)
    optimizer = kind([param], lr=0.01, weight_decay=0.1, rounding=rounding)
    for _ in range(4):
        optimizer.step()
    route.check(optimizer)
    assert optimizer.state[param]["step"] == 4
    assert widened(param).mean() == pytest.approx(0.999**4, abs=5e-4)


@pytest.mark.parametrize(
    ("kind", "options"), [(optim.SGD, {"momentum": 0.9, "dampening": 0.2}), (optim.Lion, {})]
)
def test_differentiable_steps(kind, options):
    def final(start, lr, decay, differentiable=True):
        param = start.clone()
        optimizer = kind(
            [param], lr=lr, weight_decay=decay, differentiable=differentiable, **options
        )
        for _ in range(3):
            param.grad = param.clone().sin()
            optimizer.step()
        return param

    inputs = [torch.tensor(x, dtype=torch.float64) for x in ([1.0, -2.0], 0.1, 0.3)]
    expected = final(*inputs, differentiable=False)
    inputs = [each.requires_grad_() for each in inputs]
    torch.testing.assert_close(final(*inputs), expected)
    assert torch.autograd.gradcheck(final, inputs)


@kinds(max_grad_norm=1.0)
def test_grad_scaler_skips_and_unscales(route, make):
    params = parameters(route.device, (3, 4))
    copies = twins(params)
    scaled, plain = make(params), make(copies)
    scaled.grad_scale = torch.tensor(4.0, device=route.device)
    for overflow in (True, False, False):
        give_gradients(copies)
        params[0].grad = copies[0].grad * 4
        scaled.found_inf = torch.tensor(float(overflow), device=route.device)
        scaled.step()
        if not overflow:
            plain.step()
    route.check(scaled)
    assert_same_bits(params[0].grad, copies[0].grad)
    torch.testing.assert_close(everything(scaled), everything(plain))


def _every_operation(h, p, g, state):
    # The moments trade places, so that no route may store one before it has read the other.
    old = state["first"]
    state["first"], state["second"] = state["second"], ops.maximum(abs(old), g * g) + 0.1
    bounded = ops.where(abs(g) > h.bound, h.bound * ops.sign(g), g)
    gate = ops.where(g < 0, 0.3, 1) * ops.where(h.damped, 0.7, 1 / (1 + old))
    return p - h.lr / h.step * gate * -bounded / ops.bias_correction(h.bound, h.step)


class Odd(optim.Optimizer):
    rule = optim.Rule(
        "Odd",
        _every_operation,
        [optim.Hyperparameter("lr"), optim.Hyperparameter("bound", below=1.0)],
        [optim.Moment("first"), optim.Moment("second")],
        flags=["damped"],
        counts=True,
    )


@pytest.mark.parametrize("mode", ["plain", "damped", "differentiable"])
def test_a_users_rule_on_every_route(route, mode):
    (param,) = params = [torch.randn(21, dtype=torch.float64).to(route.device)]
    flags = {name: mode == name for name in ("damped", "differentiable")}
    optimizer = Odd(params, {"lr": 0.1, "bound": 0.6, **flags})
    p, first, second = widened(param), *torch.zeros(2, 21, dtype=torch.float64)
    for step in range(1, 5):
        give_gradients(params)
        optimizer.step()
        g = widened(param.grad)
        gate = (1 - 0.7 * (g < 0).double()) * (0.7 if flags["damped"] else 1 / (1 + first))
        first, second = second, torch.maximum(first.abs(), g * g) + 0.1
        p = p + 0.1 / step * gate * g.clamp(-0.6, 0.6) / (1 - 0.6**step)
    found = [widened(each) for each in everything(optimizer)[:3]]
    torch.testing.assert_close(found, [p, first, second], rtol=1e-13, atol=1e-13)
    if mode != "differentiable":
        route.check(optimizer)


@pytest.mark.parametrize(
    ("update", "message"),
    [
        (lambda h, p, g, state: p if h.lr > 0 else g, "choose with `ops.where`"),
        (lambda h, p, g, state: h.lr, "must be computed from tensors"),
        (lambda h, p, g, state: p * torch.ones(1), "its own values and numbers"),
        (lambda h, p, g, state: ops.lerp(p, g, g), "got a tensor where it takes a scalar"),
        (lambda h, p, g, state: state.setdefault("extra", g), "left the moments"),
        (lambda h, p, g, state: p / h.step, "needs counts=True"),
    ],
)
def test_a_faulty_rule_is_refused_before_anything_changes(cpu, update, message):
    class Faulty(optim.Optimizer):
        rule = optim.Rule("Faulty", update, [optim.Hyperparameter("lr")])

    param = torch.ones(2)
    param.grad = torch.ones(2)
    with pytest.raises((TypeError, ValueError), match=message):
        Faulty([param], {"lr": 0.1}).step()
    assert param.tolist() == [1, 1]


@pytest.mark.parametrize("name", ["x = 1", "größe", "maximize", "gain"])
def test_a_name_that_cannot_go_into_a_kernel_is_refused(name):
    with pytest.raises(ValueError, match=name):
        optim.Rule("Named", _every_operation, [optim.Hyperparameter(name)])
