"""A step gives the reference's answer, on every route, whatever the tensors are like."""

import math

import hypothesis
import pytest
import torch
from hypothesis import strategies as st

from tests.harness.depth import examples
from tests.optim.reference import (
    TOLERANCES,
    Shadow,
    assert_same_bits,
    everything,
    follow,
    give_gradients,
    parameters,
    twins,
    widened,
)
from truefold import optim
from truefold.compat import versions
from truefold.optim.aten_step import step as aten_step
from truefold.optim.triton_step import norm_kernel, skeleton, update_kernel

CHUNK = update_kernel.GEOMETRIES[False, False].chunk


@pytest.mark.parametrize("dtype", TOLERANCES, ids=str)
@pytest.mark.parametrize("kind", [optim.Adam, optim.AdamW])
def test_each_dtype(route, kind, dtype):
    # Steps large enough for bf16 to tell a wrong one from a right one.
    params = parameters(route.device, (5, 7), (), dtype=dtype)
    follow(route, params, kind=kind, lr=0.25, weight_decay=0.1, eps=1e-3, betas=(0.8, 0.9))


def test_sizes_around_a_vector_and_a_chunk(route):
    sizes = [0, 1, 7, 8, 9, CHUNK - 1, CHUNK, 2 * CHUNK + 13]
    optimizer = follow(route, parameters(route.device, *sizes, (3, 0, 2)), steps=2)
    assert len(optim.explain(optimizer)) == 1


def test_groups_with_every_option_share_one_launch(route):
    options = [
        {},
        {"amsgrad": True, "betas": (0.5, 0.3)},
        {"maximize": True, "weight_decay": 0.3},
        {"decoupled_weight_decay": True, "weight_decay": 0.5, "lr": 0.1},
        {"betas": (0.0, 0.0), "eps": 0.1},
    ]
    groups = [{"params": parameters(route.device, 19), **each} for each in options]
    optimizer = follow(route, groups, steps=4, kind=optim.Adam)
    assert len(optim.explain(optimizer)) == (len(options) if route.name == "aten" else 1)


def test_one_launch_for_each_dtype(kernel):
    dtypes = [torch.float32, torch.bfloat16, torch.float32, torch.float64, torch.complex64]
    params = [parameters(kernel.device, 9, dtype=dtype)[0] for dtype in dtypes]
    parts = optim.explain(follow(kernel, params, steps=2))
    assert [(part.dtype, part.tensors) for part in parts] == [
        (torch.float32, 3),
        (torch.bfloat16, 1),
        (torch.float64, 1),
    ]


@pytest.mark.parametrize("flags", [{"foreach": True, "fused": True}, {"capturable": True}])
def test_implementation_flags_never_make_a_case_fail(route, flags):
    params = parameters(route.device, 3, dtype=torch.complex64)
    follow(route, params, lr=torch.tensor(0.1), betas=(0.5, torch.tensor(0.75)), **flags)


@st.composite
def views(draw, shape):
    """A function that makes a tensor of `shape`: a permuted, gapped view at some offset."""
    order = draw(st.permutations(range(len(shape))))
    gaps = [draw(st.integers(1, 2)) for _ in shape]
    offset = draw(st.sampled_from([0, 0, 1, 3]))
    strides, span = [0] * len(shape), 1
    for dim in order:
        strides[dim] = span * gaps[dim]
        span = strides[dim] * shape[dim]

    def make(dtype, device):
        base = torch.randn(span + offset + 2, dtype=dtype).to(device)
        return base, base.as_strided(shape, strides, offset)

    return make


@hypothesis.settings(max_examples=examples(brief=6, deep=25))
@hypothesis.given(data=st.data(), shape=st.lists(st.integers(1, 6), max_size=4))
def test_any_strides_and_the_neighbours_are_untouched(route, monkeypatch, data, shape):
    monkeypatch.setattr(aten_step, "CPU_PIECE", 16)
    monkeypatch.setattr(aten_step, "ACCELERATOR_PIECE", 16)
    dtype = data.draw(st.sampled_from([torch.float32, torch.complex64]))
    base, param = data.draw(views(shape))(dtype, route.device)
    before = base.clone()
    shadow = Shadow(optim.AdamW([param], lr=0.1, amsgrad=True, max_grad_norm=0.5))
    for _ in range(2):
        _, param.grad = data.draw(views(shape))(dtype, route.device)
        shadow.step()
    shadow.check()
    route.check(shadow.optimizer)
    before.as_strided(shape, param.stride(), param.storage_offset()).copy_(param)
    assert_same_bits(base, before)


def test_strided_tensors_of_several_chunks(route, monkeypatch):
    monkeypatch.setattr(aten_step, "CPU_PIECE", 1000)
    channels_last = torch.randn(9, 16, 6, 6).to(route.device, memory_format=torch.channels_last)
    transposed = torch.randn(67, 71).to(route.device).t()
    shadow = Shadow(optim.AdamW([channels_last, transposed], lr=0.1, max_grad_norm=50.0))
    for layout in (torch.contiguous_format, torch.preserve_format):
        for param in (channels_last, transposed):
            param.grad = torch.randn_like(param, memory_format=layout)
        shadow.step()
    shadow.check()
    route.check(shadow.optimizer)


def test_expanded_and_conjugated_gradients(route):
    real, complex_ = parameters(route.device, (3, 4)) + parameters(
        route.device, 5, dtype=torch.complex64
    )
    shadow = Shadow(optim.Adam([real, complex_], lr=0.1, max_grad_norm=1.0))
    real.grad = torch.randn(4).to(route.device).expand(3, 4)
    complex_.grad = torch.randn_like(complex_).conj()
    shadow.step()
    shadow.check()


@pytest.mark.parametrize("state_dtype", [None, torch.int8], ids=str)
def test_a_loop_that_prefetches_gives_the_bits_of_one_that_does_not(kernel, state_dtype):
    geometry = update_kernel.GEOMETRIES[True, state_dtype is not None]
    assert geometry.prefetch
    values, grads = torch.randn(2, geometry.chunk + geometry.block + 45).bfloat16()
    results = []
    for prefetch in (True, False):
        param = values.to(kernel.device, copy=True)
        param.grad = grads.to(kernel.device)
        optimizer = optim.AdamW([param], lr=0.1, state_dtype=state_dtype)
        with pytest.MonkeyPatch.context() as patch:
            chosen = geometry._replace(prefetch=prefetch)
            patch.setitem(update_kernel.GEOMETRIES, (True, state_dtype is not None), chosen)
            optimizer.step()
            optimizer.step()
        kernel.check(optimizer)
        results.append((param, optimizer.state[param]))
    assert_same_bits(*results)


def test_the_result_does_not_depend_on_alignment(kernel):
    values, grads = torch.randn(2, CHUNK + 500).to(kernel.device)
    results = []
    for offset in (0, 1):
        param, grad = (torch.cat([x[:offset], x])[offset:] for x in (values, grads))
        param.grad = grad
        optimizer = optim.Adam([param], weight_decay=0.1, max_grad_norm=1.0)
        optimizer.step()
        optimizer.step()
        kernel.check(optimizer)
        results.append([*everything(optimizer), optimizer.grad_norm])
    assert_same_bits(*results)


def test_a_gradient_of_another_dtype(route):
    (param,) = parameters(route.device, 21, dtype=torch.bfloat16)
    if not hasattr(param, "grad_dtype"):
        pytest.skip("this torch has no Tensor.grad_dtype")
    param.grad_dtype = torch.float32
    param.grad = torch.randn(21).to(route.device)
    shadow = Shadow(optim.AdamW([param], lr=0.25, max_grad_norm=1.0))
    shadow.step()
    shadow.check()
    route.check(shadow.optimizer)


def test_missing_gradients_leave_step_counts_that_differ(route):
    params = parameters(route.device, 5, 9, 0, 4)
    shadow = Shadow(optim.AdamW(params, lr=0.1, max_grad_norm=1.0))
    for present in ([], [], [1], [0, 1, 2], [0], [], [1, 2], [0, 1, 2]):
        shadow.optimizer.zero_grad(set_to_none=True)
        give_gradients([params[index] for index in present])
        shadow.step()
        shadow.check()
    route.check(shadow.optimizer)
    assert params[3] not in shadow.optimizer.state


def test_a_plan_outlives_moving_storage_and_missing_gradients(route):
    params = parameters(route.device, 8, (4, 4))
    optimizer = optim.AdamW(params, lr=0.1)
    shadow, abandoned, parts = Shadow(optimizer), [], []
    for turn in range(6):
        give_gradients(params)
        if turn:
            state = optimizer.state[params[1]]
            moved = [params[1], state["exp_avg"], state["step"], params[0], params[0]][turn - 1]
            abandoned.append((moved.data, moved.data.clone()))
            moved.data = moved.data.clone()
            state["exp_avg_sq"] = state["exp_avg_sq"].clone()
        if turn == 4:
            params[0].grad = None
        shadow.step()
        parts.append(optim.explain(optimizer))
    shadow.check()
    assert all(each is parts[0] for each in parts)
    for memory, contents in abandoned:
        assert_same_bits(memory, contents)


@pytest.mark.parametrize("which", ["param", "grad", "exp_avg"])
def test_a_layout_that_changes_at_the_same_address(route, which):
    (param,) = parameters(route.device, (4, 4))
    shadow = Shadow(optim.AdamW([param], lr=0.1))
    give_gradients([param])
    shadow.step()
    tensor = {"param": param, "grad": param.grad, **shadow.optimizer.state[param]}[which]
    values = tensor.detach().clone()
    tensor.data = tensor.data.t().copy_(values)
    shadow.step()
    shadow.check()


def test_a_parameter_listed_twice_steps_twice(route):
    (param,) = parameters(route.device, 20)
    (twin,) = twins([param])
    give_gradients([param])
    twin.grad = param.grad
    with pytest.warns(UserWarning, match="duplicate"):
        optim.AdamW([param, param], lr=0.1).step()
    once = optim.AdamW([twin], lr=0.1)
    once.step()
    once.step()
    assert_same_bits(param, twin)


def test_infinities_and_nans_spread_as_in_torch(route):
    special = [0.0, math.inf, -math.inf, math.nan, 1.0]
    pairs = torch.cartesian_prod(torch.tensor(special), torch.tensor(special)).to(route.device)
    for kind in (optim.Adam, optim.AdamW):
        param = pairs[:, 0].clone()
        param.grad = pairs[:, 1].clone()
        shadow = Shadow(kind([param], amsgrad=True))
        shadow.step()
        torch.testing.assert_close(widened(param), shadow.pairs[param][0], equal_nan=True)


def test_amsgrad_keeps_the_nan_that_an_overflow_leaves(route):
    param = torch.ones(20, device=route.device)
    twin = param.clone()
    options = {"betas": (0.0, 0.0), "amsgrad": True}
    for optimizer in (optim.Adam([param], **options), torch.optim.Adam([twin], **options)):
        param.grad = twin.grad = torch.full_like(param, 1e30)
        optimizer.step()
        optimizer.step()
    assert twin.isnan().all()
    assert param.isnan().all()


@pytest.mark.parametrize("count", [1, 1000, 1_000_000])
def test_bias_correction_late_in_a_run(route, count):
    (param,) = parameters(route.device, 8)
    shadow = Shadow(optim.Adam([param], lr=1.0, betas=(0.999, 0.999999)))
    give_gradients([param])
    shadow.step()
    twin, reference = shadow.pairs[param]
    shadow.optimizer.state[param]["step"].fill_(count)
    reference.state[twin]["step"].fill_(count)
    shadow.step()
    torch.testing.assert_close(widened(param), twin.detach(), rtol=2e-6, atol=2e-6)


def test_a_thousand_steps_track_float64_as_closely_as_torch(route):
    (ours,) = parameters(route.device, 1024)
    (theirs,) = twins([ours])
    shadow = Shadow(optim.AdamW([ours], weight_decay=0.1))
    plain = torch.optim.AdamW([theirs], weight_decay=0.1, foreach=False)
    scales = torch.logspace(-6, 2, 1024)
    for _ in range(route.long_run):
        ours.grad = theirs.grad = ((torch.randn(1024) + 0.3) * scales).to(route.device)
        shadow.step()
        plain.step()
    route.check(shadow.optimizer)
    exact = shadow.pairs[ours][0].detach()
    assert (widened(ours) - exact).norm() <= 1.05 * (widened(theirs) - exact).norm()


@pytest.mark.skipif(not versions.torch_at_least("2.1"), reason="torch 2.0 offers no way")
def test_version_counters_advance_for_what_was_stepped(route):
    stepped, idle = params = parameters(route.device, 4, 4)
    optimizer = optim.AdamW(params, amsgrad=True)
    give_gradients(params)
    for _ in range(2):
        optimizer.step()
        tensors = [stepped, *optimizer.state[stepped].values()]
        before = [tensor._version for tensor in tensors]
        stale, fresh = (stepped * stepped).sum(), (idle * idle).sum()
        idle.grad = None
    optimizer.step()
    assert all(tensor._version > old for tensor, old in zip(tensors, before, strict=True))
    with pytest.raises(RuntimeError, match="modified by an inplace operation"):
        stale.backward()
    fresh.backward()


def test_tensor_hyperparameters_of_any_rank_and_place(route):
    here = route.device
    params = parameters(here, (), (2, 3))
    follow(
        route,
        params,
        lr=torch.tensor([1e-2], device=here),
        betas=(torch.tensor([[[0.9]]], device=here), torch.tensor([[0.99]])),
        eps=torch.tensor(1e-3, dtype=torch.float64, device=here),
        weight_decay=torch.tensor([0.5], dtype=torch.bfloat16, device=here),
        max_grad_norm=torch.tensor([1], device=here),
    )
    assert params[0].shape == ()


def test_changed_hyperparameters_take_effect_with_no_new_plan(route):
    lr, beta2 = torch.tensor(0.1, device=route.device), torch.tensor(0.9)
    params = parameters(route.device, 6)
    optimizer = optim.AdamW(params, lr=lr, betas=(0.9, beta2))
    shadow, group = Shadow(optimizer), optimizer.param_groups[0]
    changes = [
        lambda: lr.mul_(3),
        lambda: beta2.fill_(0.5),
        lambda: group.update(eps=torch.tensor(0.1, device=route.device), maximize=True),
        lambda: group.update(lr=0.05, betas=(torch.tensor(0.2, device=route.device), 0.7)),
    ]
    give_gradients(params)
    shadow.step()
    parts = optim.explain(optimizer)
    for change in changes:
        change()
        give_gradients(params)
        shadow.step()
        shadow.check()
    assert optim.explain(optimizer) is parts


@pytest.mark.parametrize("limit", [0.5, 1e3, math.inf])
def test_clipping_is_global_and_leaves_the_gradients(route, limit):
    dtypes = [torch.float32, torch.bfloat16, torch.complex64]
    clipped = [parameters(route.device, 37, dtype=dtype)[0] for dtype in dtypes]
    free = parameters(route.device, 5)
    groups = [{"params": clipped[:1]}, {"params": clipped[1:]}]
    groups.append({"params": free, "max_grad_norm": None})
    shadow = Shadow(optim.Adam(groups, lr=0.1, max_grad_norm=limit, weight_decay=0.1))
    norms = []
    for _ in range(2):
        give_gradients(clipped + free)
        grads = [param.grad.clone() for param in clipped]
        shadow.step()
        norms.append((shadow.optimizer.grad_norm, shadow.grad_norm.float()))
        assert_same_bits([param.grad for param in clipped], grads)
    shadow.check()
    route.check(shadow.optimizer)
    for ours, expected in norms:
        torch.testing.assert_close(ours, expected.to(route.device))


def test_the_norm_of_many_chunks_is_right_and_repeats(route, monkeypatch):
    monkeypatch.setattr(norm_kernel, "GEOMETRY", skeleton.Geometry(16, 8, 8, 1))
    monkeypatch.setattr(aten_step, "CPU_PIECE", 16)
    params = parameters(route.device, 100, (9, 7), 0, dtype=torch.float64)
    give_gradients(params)
    params[1].grad = params[1].grad.t().contiguous().t()
    optimizer = optim.AdamW(params, max_grad_norm=1.0)
    optimizer.step()
    first = optimizer.grad_norm
    optimizer.step()
    route.check(optimizer)
    expected = torch.cat([param.grad.flatten() for param in params]).norm()
    torch.testing.assert_close(first, expected, rtol=1e-14, atol=0)
    assert_same_bits(optimizer.grad_norm, first)


def test_a_nan_gradient_shows_in_the_norm(route):
    params = parameters(route.device, 3, 3)
    give_gradients(params)
    params[0].grad[1] = math.nan
    optimizer = optim.AdamW(params, max_grad_norm=1.0)
    optimizer.step()
    assert optimizer.grad_norm.isnan()
    assert params[1].isnan().all()


@pytest.mark.parametrize("unscale_first", [False, True])
@pytest.mark.parametrize("limit", [None, 0.5])
def test_grad_scaler_skips_overflows_and_unscales(route, unscale_first, limit):
    if not hasattr(torch.amp, "GradScaler"):
        pytest.skip("this torch's GradScaler needs CUDA")
    (param,) = parameters(route.device, 11)
    shadow = Shadow(optim.AdamW([param], lr=0.1, max_grad_norm=limit))
    scaler = torch.amp.GradScaler(route.device.type, init_scale=1024.0)
    for overflow in (True, False, True, False):
        grad = torch.randn(11).to(route.device)
        if not overflow:
            param.grad = grad
            shadow.step_reference()
        param.grad = None
        scaler.scale((param * grad).sum() * (math.inf if overflow else 1)).backward()
        if unscale_first:
            scaler.unscale_(shadow.optimizer)
        scaler.step(shadow.optimizer)
        scaler.update()
    shadow.check()
    route.check(shadow.optimizer)
    assert_same_bits(param.grad, grad)
    assert scaler.get_scale() == 256
    if limit:
        torch.testing.assert_close(shadow.optimizer.grad_norm, grad.norm())


def _sparse(param, optimizer):
    param.grad = param.grad.to_sparse()


def _reshaped(param, optimizer):
    param.data = param.data.new_ones(9)


def _expanded(param, optimizer):
    param.data = param.data[:1].expand(4)


def _short_state(param, optimizer):
    optimizer.state[param]["exp_avg"] = param.new_ones(3)


def _beta_of_one(param, optimizer):
    optimizer.param_groups[1]["betas"] = (0.9, 1.0)


def _two_rates(param, optimizer):
    optimizer.param_groups[1]["lr"] = param.new_ones(2)


@pytest.mark.parametrize("warm", [False, True])
@pytest.mark.parametrize(
    ("spoil", "message"),
    [
        (_sparse, "Adam does not support sparse gradients, please consider SparseAdam instead"),
        (_reshaped, r"parameter 1 \(in group 1\): its \w+ has the shape \[4\], not \[9\]"),
        (_expanded, "share one memory location"),
        (_short_state, r"its exp_avg has the shape \[3\]"),
        (_beta_of_one, "index 1: 1.0 in parameter group 1"),
        (_two_rates, "Tensor lr must be 1-element.* in parameter group 1"),
    ],
)
def test_an_error_leaves_everything_untouched(route, spoil, message, warm):
    params = parameters(route.device, 4, 4)
    optimizer = optim.AdamW([{"params": [param]} for param in params])
    give_gradients(params)
    if warm:
        optimizer.step()
    spoil(params[1], optimizer)
    before = everything(optimizer)
    with pytest.raises((RuntimeError, ValueError), match=message):
        optimizer.step()
    assert_same_bits(everything(optimizer), before)


@pytest.mark.parametrize("which", ["param", "grad", "exp_avg"])
def test_freed_storage_is_an_error_unless_the_parameter_is_idle(route, which):
    kept, freed = params = parameters(route.device, 4, 4)
    optimizer = optim.AdamW(params)
    give_gradients(params)
    optimizer.step()
    tensor = {"param": freed, "grad": freed.grad, **optimizer.state[freed]}[which]
    tensor.untyped_storage().resize_(0)
    with pytest.raises(RuntimeError, match=f"the storage of its {which} was freed"):
        optimizer.step()
    freed.grad = None
    optimizer.step()
    assert [optimizer.state[param]["step"] for param in (kept, freed)] == [2, 1]


@pytest.mark.parametrize("step_dtype", [torch.float32, torch.float64])
@pytest.mark.parametrize("name", ["adam", "adamw"])
def test_functional_forms(route, name, step_dtype):
    options = {"lr": 0.1, "weight_decay": 0.2, "eps": 1e-3, "amsgrad": True, "maximize": True}
    params = parameters(route.device, 5, (2, 3))
    kind = optim.Adam if name == "adam" else optim.AdamW
    shadow = Shadow(kind(params, betas=(0.5, 0.75), **options))
    moments = [[torch.zeros_like(param) for param in params] for _ in range(3)]
    steps = [torch.zeros((), dtype=step_dtype) for _ in params]
    for _ in range(3):
        give_gradients(params)
        shadow.step_reference()
        grads, beta1 = [param.grad for param in params], torch.tensor([[0.5]])
        getattr(optim, name)(params, grads, *moments, steps, beta1=beta1, beta2=0.75, **options)
    for param, *state in zip(params, *moments, steps, strict=True):
        keys = ("exp_avg", "exp_avg_sq", "max_exp_avg_sq", "step")
        shadow.optimizer.state[param] = dict(zip(keys, state, strict=True))
    shadow.check()
