"""torch's five scans: values, ties, gradients and errors, on every tile and in both forms."""

import functools
import itertools

import pytest
import torch

from tests.reductions import scans
from tests.reductions.checks import assert_equal, on_kernel, tensors_of
from tests.reductions.scans import NAMES, TILES, check, data, gradient, tiled
from truefold import compat, reductions
from truefold.reductions import override
from truefold.reductions.scans import gradients

INF, NAN = torch.inf, torch.nan


@pytest.fixture
def backward_kernels(monkeypatch):
    """The names of the scans whose gradient a kernel has computed."""
    calls, by_kernel = [], gradients.by_kernel

    def spy(name, *args):
        found = by_kernel(name, *args)
        calls.append(name)
        return found

    monkeypatch.setattr(gradients, "by_kernel", spy)
    return calls


@pytest.mark.parametrize(("number", "tile"), list(enumerate(TILES)))
@pytest.mark.parametrize("name", ["cumsum", "cumprod", "cummax", "logcumsumexp"])
def test_every_tile_forward_and_backward(kernel_device, form, backward_kernels, name, number, tile):
    dim = (number + NAMES.index(name)) % 2
    length = 36 + number // 2  # Of whole vectors, then odd, then even.
    shape = (3, length) if dim else (length, 3)
    if form == "mask_and_sum" and tile == "whole":
        shape = (3, 5)
    x, grad = (data(each, shape, torch.float32, kernel_device) for each in (name, "cumsum"))
    with tiled(tile):
        check(name, x, dim)
        ours = gradient(functools.partial(getattr(reductions, name), dim=dim), x, grad)
    exact = gradient(functools.partial(getattr(torch, name), dim=dim), x.double(), grad.double())
    torch.testing.assert_close(ours, exact.float(), rtol=1e-4, atol=1e-4)
    assert backward_kernels == [name]


@pytest.mark.parametrize(
    ("name", "dtype"),
    [*zip(NAMES, itertools.cycle([torch.bfloat16, torch.float32])), ("cumsum", torch.bool)],
    ids=str,
)
@pytest.mark.parametrize(("peel", "dim"), [(8, 1), (0, 0)], ids=["peeled", "columns"])
def test_loading_a_step_ahead(kernel_device, name, dtype, peel, dim):
    x = data(name, (5, 43) if dim else (21, 5), dtype, kernel_device)
    with scans.streaming(peel):
        check(name, x, dim)


def test_a_peeled_row_whose_operands_are_out_of_phase(kernel_device):
    a, b = data("cumprod", (2, 4, 46), torch.float32, kernel_device)
    a, b = a[:, 3:], b[:, :-3]
    with scans.streaming(8):
        assert reductions.explain(scans.recurrence.scan, (a, b), 1).schedule == "looped_scan"
        found = scans.recurrence.scan((a, b), 1)
    torch.testing.assert_close(found, scans.recurrence_by_loop(a, b, 1))


@pytest.mark.parametrize("tile", ["whole", "runs"])
@pytest.mark.parametrize("name", NAMES)
def test_nan_infinities_and_zeros(kernel_device, name, tile):
    triples = torch.tensor(list(itertools.product([-INF, -0.0, 0.0, 2.0, INF, NAN], repeat=3)))
    x = triples[::5].repeat_interleave(4, 1).to(kernel_device)
    with tiled(tile):
        ours = on_kernel(getattr(reductions, name), x, 1)
    theirs = getattr(torch, name)(x.cpu(), 1)
    torch.testing.assert_close(
        tensors_of(ours), tensors_of(theirs), equal_nan=True, check_device=False
    )
    if name in ("cummax", "cummin"):
        zeros = theirs.values == 0
        assert_equal(ours.values.cpu()[zeros].signbit(), theirs.values[zeros].signbit())


@pytest.mark.parametrize(
    ("name", "dtype"),
    [
        *itertools.product(["cumsum", "cummin"], [torch.bool, torch.int8, torch.bfloat16]),
        *itertools.product(["cumprod", "cummax"], [torch.uint8, torch.int64, torch.float64]),
        ("logcumsumexp", torch.float64),
        ("logcumsumexp", torch.bfloat16),
    ],
    ids=str,
)
def test_types(kernel_device, name, dtype):
    check(name, data(name, (3, 70), dtype, kernel_device), 1)


def test_the_input_is_first_converted_to_dtype(kernel_device):
    x = torch.full((300,), 1.9, device=kernel_device)
    assert check("cumsum", x, 0, dtype=torch.int8)[-1] == 300 - 256
    check("cumprod", x.long() * 2, 0, dtype=torch.float64)


def test_the_lowest_integer_is_a_record_too(kernel_device):
    with tiled("runs"):
        check("cummax", torch.full((30,), -(2**63), device=kernel_device), 0)


def test_16_bit_sums_are_carried_in_float32(kernel_device):
    x = torch.ones(600, dtype=torch.bfloat16, device=kernel_device)
    assert on_kernel(reductions.cumsum, x, 0)[-1] == 600


def test_a_product_keeps_its_order_across_splits(kernel_device):
    x = torch.tensor([2.0**100, 2.0**-100], device=kernel_device).repeat(30)
    with tiled("runs"):
        assert_equal(on_kernel(reductions.cumprod, x, 0), x.cumprod(0))


def test_a_tiny_term_is_not_lost_in_logcumsumexp(kernel_device):
    x = torch.tensor([0.0, -30.0], device=kernel_device)
    torch.testing.assert_close(
        on_kernel(reductions.logcumsumexp, x, 0), x.logcumsumexp(0), rtol=1e-5, atol=0
    )


def test_logcumsumexp_drops_a_gradient_that_is_nan(kernel_device):
    x = torch.tensor([0.0, 1.0, 2.0], device=kernel_device, requires_grad=True)
    grad = torch.tensor([1.0, -2.0, torch.nan], device=kernel_device)
    (found,) = torch.autograd.grad(on_kernel(reductions.logcumsumexp, x, 0), x, grad)
    torch.testing.assert_close(found, torch.autograd.grad(x.logcumsumexp(0), x, grad)[0])
    assert found[2] == 0


def test_logcumsumexp_of_equal_terms_is_the_log_of_their_count(kernel_device):
    found = on_kernel(reductions.logcumsumexp, torch.zeros(1000, device=kernel_device), 0)
    exact = torch.arange(1, 1001, dtype=torch.float64).log()
    torch.testing.assert_close(found.cpu().double(), exact, rtol=2e-7, atol=0)


VIEWS = {
    "transposed": lambda x: x.permute(2, 0, 1),
    "strided": lambda x: x[::2, 1:, ::3],
    "expanded": lambda x: x[:, :1].expand(4, 6, 7),
    "ones": lambda x: x[:1, :, :1],
    "no dims": lambda x: x[1, 2, 3],
}


@pytest.mark.parametrize("view", VIEWS)
def test_any_dim_and_strides(kernel_device, view):
    x = VIEWS[view](data("cummax", (4, 5, 7), torch.float32, kernel_device))
    for dim, name in zip(
        range(-1, x.dim() - 1) or [0], ("cummin", "cumsum", "cummax"), strict=False
    ):
        check(name, x, dim)


@pytest.mark.parametrize("name", NAMES)
@pytest.mark.parametrize("shape", [(), (2, 1)])
def test_the_gradient_over_one_element(kernel_device, backward_kernels, name, shape):
    x = data(name, shape, torch.float32, kernel_device)
    assert_equal(gradient(lambda x: getattr(reductions, name)(x, -1), x, x + 1), x + 1)
    assert backward_kernels == [name]


def test_the_gradient_of_a_product_with_zeros(kernel_device, backward_kernels):
    x = torch.tensor([[2.0, 0, 3, 0, 5], [0, 2, 3, 4, 5], [2, 3, 4, 5, 0]], device=kernel_device)
    ours, theirs = (gradient(lambda x, m=m: m.cumprod(x, 1), x, x + 1) for m in (reductions, torch))
    assert_equal(ours, theirs)
    assert backward_kernels


def test_the_gradient_where_logits_are_masked(kernel_device, backward_kernels):
    x = torch.tensor([[900.0, -INF, 901, -900, -INF], [1, 2, -INF, -INF, 3]], device=kernel_device)
    grad = data("cumsum", x.shape, x.dtype, kernel_device)
    ours = gradient(lambda x: reductions.logcumsumexp(x, 1), x, grad)
    exact = gradient(lambda x: x.logcumsumexp(1), x.double(), grad.double())
    torch.testing.assert_close(ours, exact.float(), rtol=1e-3, atol=1e-4)
    assert backward_kernels


@pytest.mark.parametrize("name", NAMES)
def test_gradients_of_gradients(kernel_device, name):
    x, found = data("cumsum", (6,), torch.float64, kernel_device).requires_grad_(), []
    for module in (reductions, torch):
        y = tensors_of(getattr(module, name)(x, 0))[0]
        (first,) = torch.autograd.grad(y.sin().sum(), x, create_graph=True)
        found.append((first, *torch.autograd.grad(first.square().sum(), x)))
    torch.testing.assert_close(*found)


@pytest.mark.parametrize("name", NAMES)
@pytest.mark.parametrize(
    ("args", "kwargs"),
    [((2,), {}), ((), {}), ((True,), {}), (((0,),), {}), ((0,), {"keepdim": True})],
    ids=str,
)
def test_bad_arguments_get_the_kind_of_error_that_torch_raises(kernel_device, name, args, kwargs):
    x = torch.ones(2, 3, device=kernel_device)
    with pytest.raises((IndexError, TypeError, RuntimeError)) as theirs:
        getattr(torch, name)(x, *args, **kwargs)
    with pytest.raises(theirs.type):
        getattr(reductions, name)(x, *args, **kwargs)


def test_what_is_left_to_torch(kernel_device):
    x, out = torch.ones(2, 3, device=kernel_device), torch.empty(2, 3, device=kernel_device)
    assert reductions.cumsum(x, 1, out=out) is out and out[0, 2] == 3
    assert "passes out" in reductions.explain(reductions.cumsum, x, 1, out=out).reason
    assert "empty" in reductions.explain(reductions.cummax, x[:0], 1).reason
    assert reductions.cummax(x[:0], 1).indices.shape == (0, 3)
    assert_equal(on_kernel(reductions.cumsum, x, axis=1, out=None), out)
    with pytest.raises(RuntimeError, match="not implemented"):
        reductions.logcumsumexp(x.long(), 1)


def test_the_cpu_route(monkeypatch):
    monkeypatch.delenv("TRITON_INTERPRET", raising=False)
    x = torch.tensor([1.0, 3.0, 2.0])
    assert reductions.explain(reductions.cummax, x, 0).route == "aten"
    assert reductions.cummax(x, 0).indices.tolist() == [0, 1, 1]


def test_vmap(kernel_device, backward_kernels):
    x = data("cummax", (3, 4, 5), torch.float32, kernel_device).requires_grad_()
    ours = torch.vmap(lambda x: tuple(reductions.cummax(x, 0)), in_dims=1)(x)
    assert_equal(ours, x.movedim(1, 0).cummax(1))
    ours[0].sum().backward()
    assert backward_kernels == ["cummax"]


@pytest.mark.skipif(not compat.features().custom_ops, reason="needs torch.library.custom_op")
def test_torch_compile_calls_our_kernels_forward_and_backward(kernel_device, backward_kernels):
    def function(module, x):
        return module.cummin(module.cumprod(module.cumsum(x, 0), 1), 1)[0].sin()

    compiled = torch.compile(
        lambda x: function(reductions, x), backend="aot_eager", fullgraph=True, dynamic=True
    )
    # In fp32, the cosine of a product near 30 turns its last bit into an error of 1e-4.
    x = data("cumsum", (3, 4), torch.float64, kernel_device)
    theirs = gradient(functools.partial(function, torch), x, x)
    torch.testing.assert_close(gradient(compiled, x, x), theirs)
    assert backward_kernels == ["cummin", "cumprod", "cumsum"]


@pytest.mark.skipif(not compat.features().aten_override, reason="needs a way to replace a kernel")
@pytest.mark.parametrize("name", NAMES)
def test_enable_takes_over_the_calls_of_torch(kernel_device, name):
    x = data(name, (3, 9), torch.float32, kernel_device)
    function = functools.partial(getattr(torch, name), dim=-1)
    theirs = function(x), gradient(function, x, x)
    with reductions.enable(min_elements=0) as enabled:
        ours = function(x)
        assert enabled.calls == 1
        torch.testing.assert_close((ours, gradient(function, x, x)), theirs)


@pytest.mark.skipif(not compat.features().tl_scan, reason="needs tl.associative_scan")
@pytest.mark.parametrize("regime", scans.REGIMES)
def test_the_rule_reaches_each_schedule_and_holds_no_sizes(regime):
    schedule, shape, dim = scans.REGIMES[regime]
    longer = [n + 16 * (d == dim and n > 200) for d, n in enumerate(shape)]
    one, other = (
        reductions.inspection.kernels_of(reductions.cumsum, torch.empty(each, device="meta"), dim)
        for each in (shape, longer)
    )
    assert one == other and one[-1].name == f"cumsum_{schedule}"


@pytest.mark.skipif(not compat.features().aten_override, reason="needs a way to replace a kernel")
def test_enable_leaves_a_single_row_to_torch(kernel_device, monkeypatch):
    monkeypatch.setattr(override, "_USUALLY_WORTHWHILE", 0)
    x = torch.ones(2, 5, device=kernel_device)
    with reductions.enable() as enabled:
        assert x[:1].cumsum(1)[0, -1] == 5 and enabled.calls == 0
        assert x.cumsum(1)[1, -1] == 5 and enabled.calls == 1
