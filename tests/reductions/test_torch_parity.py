"""torch's signatures, promotion, errors and gradients; and the samples of its own op_db."""

import functools

import pytest
import torch

from tests.harness.depth import DEEP
from tests.reductions.checks import assert_equal, in_torch, on_kernel, tensors_of
from truefold import reductions

NAMES = [
    "argmax",
    "argmin",
    "max",
    "min",
    "amax",
    "amin",
    "aminmax",
    "sum",
    "mean",
    "prod",
    "any",
    "all",
    "count_nonzero",
    "var",
    "std",
    "var_mean",
    "std_mean",
    "logsumexp",
    "vector_norm",
    "softmax",
    "log_softmax",
]
DIFFERENTIABLE = [
    n for n in NAMES if n not in ["argmax", "argmin", "any", "all", "count_nonzero", "aminmax"]
]


@pytest.fixture(params=["kernel", "aten"])
def device(request, monkeypatch):
    if request.param == "kernel":
        return request.getfixturevalue("kernel_device")
    monkeypatch.delenv("TRITON_INTERPRET", raising=False)
    return torch.device("cpu")


def outcome(function, *args, **kwargs):
    try:
        return function(*args, **kwargs)
    except (RuntimeError, TypeError, IndexError, ValueError) as error:
        return error


def check_same(name, x, *args, **kwargs):
    ours = outcome(getattr(reductions, name), x, *args, **kwargs)
    theirs = outcome(in_torch(name), x, *args, **kwargs)
    assert type(ours) is type(theirs), (name, args, kwargs, ours, theirs)
    if not isinstance(theirs, Exception):
        half = tensors_of(theirs)[0].element_size() == 2
        tolerance = {"rtol": 0.02, "atol": 0.02} if half else {}
        torch.testing.assert_close(
            tensors_of(ours), tensors_of(theirs), equal_nan=True, **tolerance
        )
    elif not isinstance(theirs, TypeError):
        assert str(ours) == str(theirs)


@pytest.mark.filterwarnings("ignore:.*degrees of freedom")
@pytest.mark.parametrize("name", NAMES)
def test_odd_tensors_and_bad_arguments(device, name):
    x = torch.arange(6.0, device=device).view(2, 3)
    check_same(name, x, dim=1)  # So that a plan exists, which the calls below must not take.
    for dim in (2, -3, (1, -1), 1.0):
        check_same(name, x, dim=dim)
    check_same(name, x, axis=0)
    check_same(name, x, dim=1, unknown=1)
    for odd in (x[:0], x[0, 0], x[:1], x.bool(), x.byte(), x.int(), x.to(torch.complex64)):
        check_same(name, odd, dim=0)
    if name not in ("softmax", "log_softmax", "logsumexp"):
        check_same(name, x[:, :0])
        check_same(name, x[0, 1])


def test_overloads_and_types(device):
    x = torch.randn(3, 5, device=device)
    for name, args, kwargs in [
        ("var", (False,), {}),
        ("var", (1,), {}),
        ("var", (True,), {}),
        ("std", (1, False, True), {}),
        ("var_mean", (), {"dim": [0, 1], "correction": 3, "keepdims": True}),
        ("max", (x.flip(0),), {}),
        ("amax", ((),), {}),
        ("argmax", (None, True), {}),
        ("sum", (), {"dtype": torch.float64}),
        ("sum", ([0],), {"dtype": torch.int8}),
        ("mean", (0,), {"dtype": torch.bfloat16}),
        ("mean", (0,), {"dtype": torch.int32}),
        ("softmax", (0, torch.float64), {}),
        ("vector_norm", (1.5, 0), {"dtype": torch.float64}),
        ("vector_norm", (), {"dtype": torch.float16}),
    ]:
        check_same(name, x, *args, **kwargs)
    out = torch.empty(3, device=device)
    assert reductions.sum(x, 1, out=out) is out
    assert_equal(out, x.sum(1))
    assert_equal(reductions.amax(x.to(torch.complex64).conj().imag, 1), torch.zeros_like(out))
    assert_equal(reductions.sum(x.to_sparse()), x.to_sparse().sum())


def test_a_negated_view_does_not_take_its_twins_plan(kernel_device):
    x = torch.randn(2, 4, dtype=torch.complex64, device=kernel_device)
    assert_equal(on_kernel(reductions.amax, x.imag, 1), x.imag.amax(1))
    assert_equal(reductions.amax(x.conj().imag, 1), -x.imag.amin(1))


@pytest.mark.parametrize("name", DIFFERENTIABLE)
def test_gradients_are_torchs_at_ties_and_zeros(kernel_device, name):
    x = torch.tensor([[1.0, 3, 3], [2, 2, 2], [0, 0, 0], [0, -1, 5]], device=kernel_device)
    x.requires_grad_()
    for options in [{"dim": 1}, *([] if "softmax" in name or name == "logsumexp" else [{}])]:
        ours = tensors_of(on_kernel(getattr(reductions, name), x, **options))
        theirs = tensors_of(in_torch(name)(x, **options))
        assert [each.requires_grad for each in ours] == [each.requires_grad for each in theirs]
        for mine, other in zip(ours, theirs, strict=True):
            if other.requires_grad:
                seed = torch.randn_like(other)
                grads = (torch.autograd.grad(y, x, seed, retain_graph=True) for y in (mine, other))
                torch.testing.assert_close(*grads)


@pytest.mark.parametrize("name", [*DIFFERENTIABLE, "aminmax"])
def test_gradcheck_and_gradgradcheck(kernel_device, name):
    x = torch.randn(2, 3, device=kernel_device, dtype=torch.float64, requires_grad=True)
    function = functools.partial(getattr(reductions, name), dim=1)
    on_kernel(function, x)
    forward = name != "aminmax"
    assert torch.autograd.gradcheck(function, [x], fast_mode=True, check_forward_ad=forward)
    assert torch.autograd.gradgradcheck(function, [x], fast_mode=True)


def test_only_what_torch_saves_is_saved(kernel_device):
    leaf = torch.randn(2, 3, device=kernel_device, requires_grad=True)
    x = leaf * 1
    total = on_kernel(reductions.sum, x) + on_kernel(reductions.softmax, x, 1).sum()
    x.zero_()
    total.backward()
    torch.testing.assert_close(leaf.grad, torch.ones_like(leaf))


def test_a_known_plan_does_not_skip_autograd(kernel_device):
    x = torch.randn(2, 3, device=kernel_device)
    for _ in range(2):
        assert not on_kernel(reductions.sum, x, 1).requires_grad
    x.requires_grad_()
    for _ in range(2):
        with torch.no_grad():
            assert not reductions.sum(x, 1).requires_grad
    assert reductions.sum(x, 1).requires_grad


@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize("name", NAMES)
def test_op_db_samples(kernel_device, form, name):
    if kernel_device.type == "cpu" and not DEEP:
        pytest.skip("runs on the GPU, and on the leg that tests in depth")
    from torch.testing._internal.common_methods_invocations import op_db

    theirs, reached = "linalg.vector_norm" if name == "vector_norm" else name, 0
    for info in op_db:
        if info.name == theirs and info.variant_test_name != "binary":
            samples = list(info.sample_inputs(kernel_device, torch.float32))
            for sample in samples[:: 1 + len(samples) // 40]:
                args, kwargs = (sample.input, *sample.args), sample.kwargs
                check_same(name, *args, **kwargs)
                route = reductions.explain(getattr(reductions, name), *args, **kwargs).route
                reached += route != "aten"
    assert reached >= 3
