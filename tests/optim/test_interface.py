"""The classes behave as torch's do: options, groups, schedulers, state dicts and autograd."""

import copy
import doctest
import importlib
import inspect
import math
import pickle
import pkgutil
import weakref

import pytest
import torch
from torch.optim import lr_scheduler

from tests.harness.depth import DEEP
from tests.harness.process import run_python
from tests.optim.reference import (
    assert_same_bits,
    everything,
    follow,
    give_gradients,
    optim_info,
    parameters,
    twins,
)
from truefold import optim
from truefold.compat import versions

MODULES = [
    optim.__name__,
    *(m.name for m in pkgutil.walk_packages(optim.__path__, "truefold.optim.")),
]
BOTH = pytest.mark.parametrize("name", ["Adam", "AdamW"])
recent_torch = pytest.mark.skipif(not versions.torch_at_least("2.6"), reason="needs torch 2.6")


def step_both(ours, theirs):
    """One step of two optimizers on the same random gradients."""
    for group, other in zip(ours.param_groups, theirs.param_groups, strict=True):
        give_gradients(group["params"])
        for param, twin in zip(group["params"], other["params"], strict=True):
            twin.grad = param.grad.clone()
    ours.step()
    theirs.step()


def assert_alike(ours, theirs, **tolerances):
    torch.testing.assert_close(
        everything(ours), everything(theirs), check_device=False, **tolerances
    )


@pytest.mark.parametrize("module", MODULES)
def test_docstring_examples(cpu, module):
    loaded = importlib.import_module(module)
    results = doctest.testmod(loaded, extraglobs={"torch": torch})
    assert not results.failed
    assert bool(results.attempted) == (">>>" in inspect.getsource(loaded))


@pytest.mark.skipif(not DEEP, reason="one leg is enough")
def test_importing_loads_no_compiler():
    code = """
        import sys, torch
        before = set(sys.modules)
        import truefold.optim
        print(sorted({"triton", "sympy", "torch._dynamo"} & set(sys.modules) - before))
    """
    assert run_python(code) == "[]"


@recent_torch
@pytest.mark.parametrize("name", ["Adam", "AdamW", "SGD", "adam", "adamw"])
def test_signatures_begin_with_torchs(name):
    def outline(function):
        return [
            (p.name, p.kind, p.default) for p in inspect.signature(function).parameters.values()
        ]

    theirs = outline(getattr(importlib.import_module(f"torch.optim.{name.lower()}"), name))
    assert outline(getattr(optim, name))[: len(theirs)] == theirs


@recent_torch
@BOTH
@pytest.mark.parametrize("dtype", [torch.float32, torch.complex64], ids=str)
def test_torchs_own_inputs(route, name, dtype):
    # Asked for the GPU's list, which has the tensor hyperparameters, on every device.
    samples = optim_info(name).optim_inputs_func(device="cuda", dtype=dtype)
    assert any("Tensor betas" in sample.desc for sample in samples)
    flags = [{}, {"foreach": True}, {"fused": True}]
    for index, sample in enumerate(samples):
        params = parameters(route.device, (2, 3), dtype=dtype)
        follow(route, params, 2, getattr(optim, name), **sample.kwargs, **flags[index % 3])


@recent_torch
@pytest.mark.parametrize(
    ("device", "name"),
    [
        *(("cpu", name) for name in ("Adam", "AdamW", "SGD")),
        # torch lists none for SGD on a GPU.
        *(pytest.param("cuda", name, marks=pytest.mark.gpu) for name in ("Adam", "AdamW")),
    ],
)
def test_torchs_own_errors_but_for_the_limits_that_we_lift(name, device):
    lifted = ("not supported for capturable", "both floats", "`fused`")
    cases = optim_info(name).optim_error_inputs_func(device=device, dtype=torch.float32)
    assert cases
    for case in cases:
        sample = case.optimizer_error_input
        params = parameters(device, 1) if sample.params is None else sample.params
        if any(words in case.error_regex for words in lifted):
            getattr(optim, name)(params, **sample.kwargs)
            continue
        expect = pytest.warns if issubclass(case.error_type, Warning) else pytest.raises
        with expect(case.error_type, match=case.error_regex):
            getattr(optim, name)(params, **sample.kwargs)


@pytest.mark.parametrize(
    ("options", "error", "message"),
    [
        ({"betas": (0.9, torch.ones(2) / 2)}, ValueError, r"betas\[1\] must be 1-element.*0\.5"),
        ({"betas": (torch.tensor([[1.0]]), 0.9)}, ValueError, "beta parameter at index 0: 1.0"),
        ({"betas": (0.9, 1.0)}, ValueError, "beta parameter at index 1: 1.0"),
        ({"betas": (0.9,)}, ValueError, r"betas must be a pair, got \(0.9,\)"),
        ({"lr": math.nan}, ValueError, "learning rate: nan"),
        ({"lr": "1e-3"}, TypeError, "lr must be a float or a tensor, got '1e-3'"),
        ({"lr": torch.tensor(1j)}, TypeError, "lr must be real"),
        ({"eps": -1.0}, ValueError, "epsilon value: -1.0"),
        ({"weight_decay": torch.tensor(-1.0)}, ValueError, "weight_decay value: -1.0"),
        ({"max_grad_norm": -1}, ValueError, "max_grad_norm value: -1"),
        ({"max_grad_norm": 0}, ValueError, "would scale every gradient to zero"),
        ({"max_grad_norm": 2.0}, ValueError, "max_grad_norm is 2.0"),
        ({"rounding": "up"}, ValueError, "rounding must be .* got 'up'"),
        ({"state_dtype": torch.float16}, ValueError, "state_dtype must be .* got torch.float16"),
        ({"skip_nonfinite": True}, ValueError, "an option of the whole optimizer"),
        ({"seed": -1}, ValueError, "seed must be"),
        ({"differentiable": True, "rounding": "kahan"}, ValueError, "needs rounding='nearest'"),
    ],
)
def test_a_bad_group_is_named_and_not_added(options, error, message):
    first, second = parameters("cpu", 1, 1)
    optimizer = optim.Adam([first], max_grad_norm=1.0)
    with pytest.raises(error, match=f"(?s){message}.* in parameter group 1"):
        optimizer.add_param_group({"params": [second], **options})
    assert len(optimizer.param_groups) == 1
    with pytest.raises(error, match=message):
        optim.Adam([{"params": [first], "max_grad_norm": 1.0}, {"params": [second], **options}])


def test_a_group_added_between_steps(route):
    params = parameters(route.device, 3, 4)
    copies = twins(params)
    ours, theirs = optim.AdamW(params[:1]), torch.optim.AdamW(copies[:1], foreach=False)
    step_both(ours, theirs)
    ours.add_param_group({"params": params[1], "lr": 0.1})
    theirs.add_param_group({"params": copies[1], "lr": 0.1})
    step_both(ours, theirs)
    assert_alike(ours, theirs)


def test_closures_and_hooks(cpu):
    (param,) = parameters("cpu", 2)
    optimizer, calls = optim.AdamW([param]), []
    optimizer.register_step_pre_hook(lambda *_: calls.append("pre"))
    optimizer.register_step_post_hook(lambda *_: calls.append("post"))

    def closure():
        calls.append("closure")
        param.sum().backward()
        return 7

    with torch.no_grad():
        assert optimizer.step(closure) == 7
    assert calls == ["pre", "closure", "post"]
    assert optimizer.state[param]["step"] == 1


@recent_torch
def test_named_parameters_and_state_dict_hooks(cpu):
    model = torch.nn.Linear(2, 2)
    optimizer, seen = optim.AdamW(model.named_parameters(), lr=0.5), []
    optimizer.register_state_dict_post_hook(lambda _, saved: {"wrapped": saved})
    optimizer.register_load_state_dict_pre_hook(lambda _, saved: saved["wrapped"])
    optimizer.register_load_state_dict_post_hook(lambda o: seen.append(o.param_groups[0]["lr"]))
    saved = optimizer.state_dict()
    assert saved["wrapped"]["param_groups"][0]["param_names"] == ["weight", "bias"]
    optimizer.param_groups[0]["lr"] = 0.1
    optimizer.load_state_dict(saved)
    assert seen == [0.5]


SCHEDULERS = {
    "LambdaLR": lambda: ([lambda step: 0.5**step, lambda step: 1 + step],),
    "MultiplicativeLR": lambda: (lambda step: 0.5,),
    "StepLR": lambda: (2,),
    "MultiStepLR": lambda: ([1, 3],),
    "ConstantLR": lambda: (0.5, 2),
    "LinearLR": lambda: (),
    "ExponentialLR": lambda: (0.5,),
    "PolynomialLR": lambda: (),
    "CosineAnnealingLR": lambda: (5,),
    "CosineAnnealingWarmRestarts": lambda: (2,),
    "CyclicLR": lambda: (0.01, [0.1, 0.2], 2, None, "triangular", 1.0, None, "cycle", False),
    "OneCycleLR": lambda: ([0.1, 0.2], 10),
    "ReduceLROnPlateau": lambda: ("min", 0.5, 0),
}


def scheduler(name, optimizer):
    if name in SCHEDULERS:
        return getattr(lr_scheduler, name)(optimizer, *SCHEDULERS[name]())
    parts = [scheduler(part, optimizer) for part in ("ConstantLR", "ExponentialLR")]
    if name == "SequentialLR":
        return lr_scheduler.SequentialLR(optimizer, parts, [2])
    return lr_scheduler.ChainedScheduler(parts)


@pytest.mark.filterwarnings("error:.*optimizer.step")
@pytest.mark.parametrize("tensor", [False, pytest.param(True, marks=recent_torch)])
@pytest.mark.parametrize("name", [*SCHEDULERS, "SequentialLR", "ChainedScheduler"])
def test_every_scheduler_with_two_groups(cpu, name, tensor):
    params = parameters("cpu", 3, 3)
    ours = optim.AdamW([{"params": [p]} for p in params], torch.tensor([0.1]) if tensor else 0.1)
    theirs = torch.optim.AdamW([{"params": [p]} for p in twins(params)], 0.1, foreach=False)
    schedulers = [scheduler(name, optimizer) for optimizer in (ours, theirs)]
    for _ in range(5):
        step_both(ours, theirs)
        for each in schedulers:
            each.step(*[1.0] * (name == "ReduceLROnPlateau"))
    assert_alike(ours, theirs)


def test_groups_follow_a_shared_tensor_but_never_each_other(route):
    params = [torch.zeros(1, device=route.device) for _ in range(3)]
    lr = torch.tensor(1.0, device=route.device)
    optimizer = optim.Adam([{"params": [param]} for param in params[:2]], lr=lr)

    def distances():
        for param in params:
            param.zero_().grad = -torch.ones_like(param)
        optimizer.step()
        return pytest.approx([param.item() for param in params], rel=1e-5)

    optimizer.param_groups[0]["lr"].fill_(2)
    assert distances() == [2, 1, 0]
    optimizer.add_param_group({"params": params[2:]})
    assert distances() == [2, 1, 1]
    lr.fill_(3)
    assert distances() == [3, 3, 3]
    optimizer.param_groups[2]["lr"].fill_(4)
    assert distances() == [3, 3, 4]


@BOTH
@pytest.mark.parametrize("ours_first", [True, False])
def test_state_dicts_load_both_ways(route, name, ours_first):
    def make(module, params, **options):
        return getattr(module, name)(params, **options)

    params = parameters(route.device, (2, 3), ()) + parameters(route.device, 2, dtype=torch.double)
    first, second = (optim, torch.optim) if ours_first else (torch.optim, optim)
    running = make(first, params, lr=0.1, betas=(0.5, 0.6), weight_decay=0.3, amsgrad=True)
    give_gradients(params)
    running.step()
    resumed = make(second, twins(params))
    resumed.load_state_dict(copy.deepcopy(running.state_dict()))
    step_both(running, resumed)
    assert_alike(running, resumed)


def test_loading_torchs_state_keeps_our_options(cpu):
    params = parameters("cpu", 5, dtype=torch.bfloat16) + parameters("cpu", 5)
    theirs = torch.optim.Adam(params)
    give_gradients(params)
    theirs.step()
    saved = theirs.state_dict()
    saved["state"][1]["step"] = 1  # As torch wrote it before 1.12.
    ours = optim.AdamW(params, state_dtype=torch.bfloat16, rounding="kahan", max_grad_norm=1.0)
    ours.load_state_dict(saved)
    ours.step()
    assert [ours.state[param]["exp_avg"].dtype for param in params] == [torch.bfloat16] * 2
    assert [ours.state[param]["step"] for param in params] == [2, 2]
    assert theirs.state[params[0]]["step"] == 1
    assert "compensation" in ours.state[params[0]]
    assert ours.grad_norm > 0
    assert ours.param_groups[0]["decoupled_weight_decay"]


def test_loading_fills_the_tensors_that_exist(cpu):
    params = parameters("cpu", 3, 3)
    lr = torch.tensor([0.5])
    optimizer = optim.AdamW(params, lr=lr)
    give_gradients(params)
    optimizer.step()
    held = [optimizer.state[param]["exp_avg"] for param in params]
    expected = [moment.clone() for moment in reversed(held)]
    saved = optimizer.state_dict()
    saved["state"] = {0: saved["state"][1], 1: saved["state"][0]}
    saved["param_groups"][0]["lr"] = 0.25
    optimizer.load_state_dict(saved)
    assert all(optimizer.state[p]["exp_avg"] is old for p, old in zip(params, held, strict=True))
    assert_same_bits(held, expected)
    assert optimizer.param_groups[0]["lr"] is lr
    assert lr == 0.25


def test_loading_a_state_dict_from_before_any_step_starts_again(cpu):
    params = parameters("cpu", 3)
    optimizer = optim.AdamW(params)
    fresh = optimizer.state_dict()
    give_gradients(params)
    optimizer.step()
    optimizer.load_state_dict(fresh)
    optimizer.step()
    assert optimizer.state[params[0]]["step"] == 1


@pytest.mark.parametrize(
    ("spoil", "message"),
    [
        (lambda saved: saved["param_groups"].pop(), "different number of parameter groups"),
        (lambda saved: saved["param_groups"][1]["params"].pop(), "doesn't match the size"),
        (lambda saved: saved["param_groups"][1].update(lr=-1), "in loaded parameter group 1"),
        (lambda saved: saved["state"][1].update(exp_avg=torch.ones(1)), r"exp_avg .* shape \[1\]"),
        (lambda saved: saved["state"][1].update(exp_avg=None), "is a NoneType, not a tensor"),
        (lambda saved: saved["state"][1].update(step=torch.ones(2)), "step of parameter 1"),
        (lambda saved: saved["state"][1].pop("exp_avg"), "parameter 1 has no exp_avg"),
    ],
)
def test_a_refused_state_dict_changes_nothing(cpu, spoil, message):
    params = parameters("cpu", 3, 3)
    optimizer = optim.AdamW([{"params": [param]} for param in params])
    give_gradients(params)
    optimizer.step()
    saved = copy.deepcopy(optimizer.state_dict())
    optimizer.step()
    before = everything(optimizer)
    spoil(saved)
    with pytest.raises(ValueError, match=message):
        optimizer.load_state_dict(saved)
    assert_same_bits(everything(optimizer), before)


@pytest.mark.parametrize("clone", [copy.deepcopy, lambda x: pickle.loads(pickle.dumps(x))])
def test_a_copied_optimizer_goes_its_own_way(route, clone):
    params = parameters(route.device, 3, 3)
    optimizer = optim.AdamW([{"params": [param]} for param in params], lr=torch.tensor(0.1))
    give_gradients(params)
    optimizer.step()
    optimizer.param_groups[0]["lr"].fill_(0.5)
    other = clone(optimizer)
    step_both(optimizer, other)
    assert_same_bits(everything(optimizer), everything(other))
    assert optimizer.state[params[0]]["step"] == 2


def test_state_that_is_dropped_is_freed_and_made_again(route):
    params = parameters(route.device, 3)
    optimizer = optim.AdamW(params)
    give_gradients(params)
    optimizer.step()
    optimizer.step()
    moment = weakref.ref(optimizer.state[params[0]]["exp_avg"])
    optimizer.state.clear()
    assert moment() is None
    optimizer.step()
    assert optimizer.state[params[0]]["step"] == 1


def test_meta_tensors_take_torchs_operations():
    param = torch.empty(3, device="meta")
    param.grad = torch.empty_like(param)
    optimizer = optim.AdamW([param], max_grad_norm=1.0)
    optimizer.step()
    assert optim.explain(optimizer)[0].route == "aten"
    assert optimizer.grad_norm.is_meta


@recent_torch
def test_fake_tensors_send_nothing_to_the_device(kernel):
    from torch._subclasses.fake_tensor import FakeTensorMode

    with FakeTensorMode():
        param = torch.ones(3, device=kernel.device)
        param.grad = torch.ones_like(param)
        optimizer = optim.AdamW([param], max_grad_norm=1.0)
        optimizer.step()
    assert optim.explain(optimizer)[0].route == "aten"


@recent_torch
def test_a_wrapper_subclass_beside_a_kernels_parameter(kernel):
    from torch.testing._internal.two_tensor import TwoTensor

    plain, first, second = (torch.zeros(8, device=kernel.device) for _ in range(3))
    params = [plain, TwoTensor(first, second)]
    for param in params:
        param.grad = torch.ones_like(param)
    optimizer = optim.Adam(params, max_grad_norm=2.0)
    optimizer.step()
    assert [part.route for part in optim.explain(optimizer)] == [kernel.name, "aten"]
    assert optimizer.state[plain]["exp_avg"].tolist() == pytest.approx([0.05] * 8)
    torch.testing.assert_close(first, plain)


def test_no_temporary_of_a_parameters_size_on_the_cpu(cpu):
    param = torch.ones(2048, 2048, dtype=torch.bfloat16)
    param.grad = torch.ones_like(param).t()
    optimizer = optim.Adam([param], weight_decay=0.1, max_grad_norm=1.0, rounding="stochastic")
    optimizer.step()
    activities = [torch.profiler.ProfilerActivity.CPU]
    with torch.profiler.profile(activities=activities, profile_memory=True) as profile:
        optimizer.step()
    largest = max(event.self_cpu_memory_usage for event in profile.events())
    assert 0 < largest <= param.numel()


def differentiable_step(module, name, options, param, grad, exp_avg, exp_avg_sq, *scalars):
    param = param.clone()
    param.grad = grad
    if scalars:
        lr, beta1, beta2, eps, decay = scalars
        options = {**options, "lr": lr, "betas": (beta1, beta2), "eps": eps, "weight_decay": decay}
    optimizer = getattr(module, name)([param], differentiable=True, **options)
    moments = {"exp_avg": exp_avg, "exp_avg_sq": exp_avg_sq, "max_exp_avg_sq": exp_avg_sq.flip(0)}
    state = {key: moment.clone() for key, moment in moments.items()}
    optimizer.state[param] = {"step": torch.tensor(3.0, dtype=torch.float64), **state}
    optimizer.step()
    return param, *state.values(), optimizer.state[param]["step"]


@BOTH
@pytest.mark.parametrize("options", [{}, {"amsgrad": True, "maximize": True}])
def test_a_differentiable_step_has_torchs_values_and_right_derivatives(name, options):
    tensors = [torch.rand(4, dtype=torch.float64, requires_grad=True) for _ in range(4)]
    options = {**options, "lr": 0.1, "weight_decay": 0.1}
    torch.testing.assert_close(
        differentiable_step(optim, name, options, *tensors),
        differentiable_step(torch.optim, name, options, *tensors),
        rtol=1e-12,
        atol=1e-12,
    )
    scalars = [torch.tensor([x], dtype=torch.float64) for x in (0.1, 0.8, 0.9, 0.01, 0.1)]
    inputs = [*tensors, *(scalar.requires_grad_() for scalar in scalars)]
    options["max_grad_norm"] = 0.5
    assert torch.autograd.gradcheck(
        lambda *inputs: differentiable_step(optim, name, options, *inputs)[:4], inputs
    )


def test_learning_a_rate_through_several_steps_and_zero_gradients():
    def final_loss(lr):
        param = torch.tensor([1.0, -2.0, 0.0], dtype=torch.float64, requires_grad=True).clone()
        optimizer = optim.Adam([param], lr=lr, differentiable=True)
        for _ in range(3):
            param.grad = 2 * param
            optimizer.step()
        return param.square().sum()

    lr = torch.tensor(0.1, dtype=torch.float64, requires_grad=True)
    assert torch.autograd.gradcheck(final_loss, [lr])
