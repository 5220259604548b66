"""Muon gives torch's steps, in batches, and for tensors that torch's does not take."""

import copy
import inspect
import math

import pytest
import torch
from torch import nn

from tests.optim.reference import (
    as_floats,
    assert_same_bits,
    everything,
    give_gradients,
    optim_info,
    parameters,
    step_beside,
    twins,
    widened,
)
from truefold import optim
from truefold.optim.engine import matrix_batches
from truefold.optim.rules import newton_schulz

has_muon = pytest.mark.skipif(not hasattr(torch.optim, "Muon"), reason="this torch has no Muon")
# On the CPU, an old torch sums a small product in bf16.
SHARE = 0.06 if hasattr(torch.optim, "Muon") else 0.2
COEFFICIENTS = (3.4445, -4.775, 2.0315)


def by_svd(matrix, steps=5):
    """What the iteration does, as a polynomial of each singular value."""
    u, s, v = torch.linalg.svd(matrix.double(), full_matrices=False)
    s, (a, b, c) = s / s.norm(), COEFFICIENTS
    for _ in range(steps):
        s = a * s + b * s**3 + c * s**5
    return u * s @ v


def assert_near(found, expected, share=SHARE):
    """Five steps in bf16 magnify a rounding, so two right answers differ by a few percent."""
    assert (widened(found) - widened(expected)).norm() <= share * widened(expected).norm()


def zeros(route, *shapes, dtype=torch.float32):
    return [torch.zeros(shape, dtype=dtype, device=route.device) for shape in shapes]


@pytest.mark.parametrize("shape", [(3, 21, 40), (2, 40, 21), (1, 16, 16), (2, 1, 5), (2, 31, 9)])
@pytest.mark.parametrize("panel_rows", [4, 512])
def test_the_iteration_with_and_without_panels(monkeypatch, shape, panel_rows):
    monkeypatch.setattr(newton_schulz, "PANEL_ROWS", panel_rows)
    x = torch.randn(shape, dtype=torch.float64)
    found = newton_schulz.orthogonalize(x.clone(), COEFFICIENTS, 5, 1e-7)
    torch.testing.assert_close(found, torch.stack([by_svd(matrix) for matrix in x]))


@pytest.mark.parametrize("steps", [0, 1, 4, 5])
@pytest.mark.parametrize("decay", [0, 1])
def test_two_steps_in_one_product_stay_accurate_in_bf16(monkeypatch, steps, decay):
    monkeypatch.setattr(newton_schulz, "PANEL_ROWS", 16)
    x = torch.randn(48, 192) / torch.arange(1, 49)[:, None] ** decay
    x = (torch.linalg.qr(torch.randn(48, 48)).Q @ x).bfloat16()
    found = newton_schulz.orthogonalize(x[None].clone(), COEFFICIENTS, steps, 1e-7)
    assert_near(found[0], by_svd(x, steps))


@has_muon
def test_the_signature_begins_with_torchs():
    ours, theirs = (
        [(p.name, p.kind, p.default) for p in inspect.signature(kind).parameters.values()]
        for kind in (optim.Muon, torch.optim.Muon)
    )
    assert ours[: len(theirs)] == theirs


@has_muon
def test_torchs_own_inputs(route):
    samples = [s.kwargs for s in optim_info("Muon").optim_inputs_func("cuda", torch.float32)]
    samples += [{"nesterov": False, "adjust_lr_fn": "match_rms_adamw", "weight_decay": 50.0}]
    groups = [{"params": zeros(route, (6, 17), (17, 6)), **each} for each in samples]
    plain = [{**group, "params": [p.cpu().clone() for p in group["params"]]} for group in groups]
    plain = [{k: v if k == "params" else as_floats(v) for k, v in g.items()} for g in plain]
    ours, theirs = optim.Muon(groups), torch.optim.Muon(plain)
    step_beside(ours, theirs, 2)
    route.check(ours)
    found, expected, count = everything(ours), everything(theirs), 2 * len(groups)
    for param, twin in zip(found[:count], expected[:count], strict=True):
        assert_near(param, twin)
    torch.testing.assert_close(found[count:], expected[count:], check_device=False)


@has_muon
def test_torchs_own_errors_but_for_three_dimensions():
    for case in optim_info("Muon").optim_error_inputs_func(device="cpu", dtype=torch.float32):
        sample = case.optimizer_error_input
        params = [torch.zeros(3)] if "2D" in case.error_regex else sample.params
        expect = pytest.warns if issubclass(case.error_type, Warning) else pytest.raises
        with expect(case.error_type, match=case.error_regex):
            optim.Muon([torch.zeros(2, 2)] if params is None else params, **sample.kwargs).step()


@has_muon
@pytest.mark.parametrize("ours_first", [True, False])
def test_state_dicts_load_both_ways(cpu, ours_first):
    params = zeros(cpu, (6, 17))
    first, second = (optim, torch.optim) if ours_first else (torch.optim, optim)
    running = first.Muon(params, lr=0.1, momentum=0.8, ns_steps=4)
    give_gradients(params)
    running.step()
    resumed = second.Muon([params[0].clone()])
    resumed.load_state_dict(copy.deepcopy(running.state_dict()))
    step_beside(running, resumed)
    (param, buffer), (twin, other) = everything(running), everything(resumed)
    assert_near(param, twin)
    torch.testing.assert_close(buffer, other)


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16, torch.float64], ids=str)
@pytest.mark.parametrize(
    ("shape", "flatten", "matrices"),
    [
        ((3, 18, 6), None, (3, 18, 6)),
        ((6, 2, 3, 3), None, (1, 6, 18)),
        ((6, 6, 3), True, (1, 6, 18)),
        ((2, 2, 6, 18), False, (4, 6, 18)),
    ],
)
def test_stacks_and_convolutions(route, dtype, shape, flatten, matrices):
    (param,) = zeros(route, shape, dtype=dtype)
    give_gradients([param])
    if len(shape) == 4:
        param.data = param.to(memory_format=torch.channels_last)
    optimizer = optim.Muon([param], lr=0.5, flatten=flatten)
    optimizer.step()
    route.check(optimizer)
    expected = torch.stack([by_svd(each) for each in widened(param.grad).view(matrices)])
    scale = math.sqrt(max(1, matrices[1] / matrices[2]))
    assert_near(param, -0.5 * scale * expected.view(shape))


def test_batches_keep_to_their_bound_and_change_no_result(route, monkeypatch):
    shapes = [(4, 9), (9, 4), (4, 9), (5, 4, 9), (4, 9), (0, 3), (4, 9)]
    orthogonalize, seen = optim.Muon.rule.matrix.transform, []

    def spy(matrices, *args):
        seen.append(tuple(matrices.shape))
        return orthogonalize(matrices, *args)

    monkeypatch.setattr(optim.Muon.rule.matrix, "transform", spy)
    results = []
    for bound, expected in [(1000, [(9, 4, 9), (1, 9, 4)]), (72, None)]:
        monkeypatch.setattr(matrix_batches, "BATCH_ELEMENTS", bound)
        torch.manual_seed(0)
        params = zeros(route, *shapes)
        optimizer = optim.Muon(params)
        give_gradients(params)
        optimizer.step()
        params[2].grad, idle = None, params[2].clone()
        seen.clear()
        optimizer.step()
        assert_same_bits(params[2], idle)
        assert max(map(math.prod, seen)) <= bound
        assert expected in (None, seen)
        results.append(torch.cat([param.flatten() for param in params]))
    assert_near(*results, share=SHARE if route.device.type == "cuda" else 0.0)


def test_adamw_groups_share_the_clipping_norm(route):
    matrix, vector = params = zeros(route, (6, 17), 9)
    groups = [{"params": [matrix]}, {"params": [vector], "use_muon": False, "lr": 0.3}]
    lr, eps = (torch.tensor([[x]], device=route.device) for x in (0.5, 1e-7))
    optimizer = optim.Muon(groups, lr=lr, eps=eps, max_grad_norm=1.0)
    give_gradients(params)
    copies = twins(params)
    for twin, param in zip(copies, params, strict=True):
        twin.grad = param.grad.clone()
    norm = torch.nn.utils.clip_grad_norm_(copies, 1.0)
    adamw = torch.optim.AdamW(copies[1:], lr=0.3, weight_decay=0.1)
    for each in (optimizer, adamw):
        each.step()
    route.check(optimizer)
    torch.testing.assert_close(optimizer.grad_norm, norm)
    torch.testing.assert_close(vector, copies[1])
    torch.testing.assert_close(optimizer.state[vector], adamw.state[copies[1]], check_device=False)
    torch.testing.assert_close(optimizer.state[matrix]["momentum_buffer"], 0.05 * copies[0].grad)
    assert_near(matrix, -0.5 * by_svd(matrix.grad))


def test_muon_groups_splits_a_model(cpu):
    model = nn.ModuleDict(
        {
            "embed": nn.Embedding(9, 4),
            "conv": nn.Conv1d(4, 4, 3, bias=False),
            "frozen": nn.Linear(4, 4).requires_grad_(False),
            "hidden": nn.Linear(4, 4),
            "norm": nn.PReLU(4),
            "head": nn.Linear(4, 9, bias=False),
        }
    )
    model.experts, model.token = (
        nn.Parameter(torch.ones(2, 4, 4)),
        nn.Parameter(torch.ones(1, 1, 4)),
    )
    names = {param: name.removesuffix(".weight") for name, param in model.named_parameters()}

    def split(**options):
        return [
            {**g, "params": [names[p] for p in g["params"]]}
            for g in optim.muon_groups(model, **options)
        ]

    assert split(lr=0.5) == [
        {"params": ["experts", "hidden"], "use_muon": True},
        {"params": ["conv"], "use_muon": True, "flatten": True},
        {"params": ["token", "embed", "hidden.bias", "norm", "head"], "use_muon": False, "lr": 0.5},
    ]
    assert split(heads=[model.hidden, model.experts])[0]["params"] == ["head"]


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"params": [torch.ones(3)]}, "use_muon=False"),
        ({"ns_steps": 100}, "ns_steps must be an int from 0 to 99"),
        ({"ns_coefficients": (1.0, 2.0)}, "ns_coefficients must be 3 values"),
        ({"flatten": "yes"}, "flatten must be"),
        ({"differentiable": True}, "no differentiable step"),
    ],
)
def test_a_bad_group_is_not_added(options, message):
    optimizer = optim.Muon([torch.ones(2, 2)])
    with pytest.raises(ValueError, match=message):
        optimizer.add_param_group({"params": [torch.ones(2, 2)], **options})
    assert len(optimizer.param_groups) == 1


def test_a_state_dict_for_another_split_is_refused():
    saved = optim.Muon([{"params": parameters("cpu", (2, 2)), "use_muon": False}]).state_dict()
    with pytest.raises(ValueError, match="is for Adam, but the optimizer's is for Muon"):
        optim.Muon(parameters("cpu", (2, 2))).load_state_dict(saved)
