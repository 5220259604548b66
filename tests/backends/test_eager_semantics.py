"""Roundings, scalars and errors are eager's in `fuse`, in `lower` and under torch.compile."""

import operator

import pytest
import torch

from tests.backends.programs import fused
from tests.reductions.checks import assert_equal, on_kernel
from truefold import reductions
from truefold.backends.compiler import dynamo
from truefold.compat.bound_plan import BoundPlan
from truefold.compat.torch_internals.tracing import CLAMP_SHARES_TIES


@pytest.fixture(params=["fuse", "lower", "compile"])
def run(request, kernel_device, monkeypatch):
    """Runs a function in one of the three ways, and checks that a kernel was launched."""
    launches, run_at = [], BoundPlan.run_at
    monkeypatch.setattr(BoundPlan, "run_at", lambda *a: launches.append(a) or run_at(*a))

    def through(function, *args):
        placed = [each.to(kernel_device) for each in args]
        if request.param == "fuse":
            return on_kernel(reductions.fuse(function), *placed).cpu()
        torch._dynamo.reset()
        if request.param == "lower":
            found = fused(function, *placed)(*placed)
        else:
            found = torch.compile(function, backend=dynamo.backend, fullgraph=True)(*placed)
        assert launches
        return found.cpu()

    through.name = request.param
    return through


def bf16(values):
    return torch.tensor(values, dtype=torch.bfloat16)


def test_a_value_less_its_maximum_reaches_zero(run):
    def function(x):
        h = x * 3
        return (h.amax(1, True) - h).sqrt()

    x = bf16([[0.349609375, 0.30859375]])
    found = run(function, x)
    assert found[0, 0] == 0
    assert_equal(found, function(x))


def test_a_softmax_by_hand_of_a_masked_row_is_uniform(run):
    def function(x, mask):
        h = x.masked_fill(mask, -1e9)
        weights = (h - h.amax(-1, True)).exp()
        return weights / weights.sum(-1, True)

    assert run(function, bf16([[1, 2, 3, 4]]), torch.ones(1, 4).bool()).tolist() == [[0.25] * 4]


@pytest.mark.parametrize(
    ("function", "values", "expected"),
    [
        (lambda x: (x * 0.3).tanh().amax(1), [[-0.25, -0.43359375]], [[0.2988, 0]]),
        (lambda x: x.clamp(0.8, 1.2) * 1, [[1.2, 1.3]], [[not CLAMP_SHARES_TIES, 0]]),
    ],
)
def test_a_gradient_finds_the_element_that_was_chosen(run, function, values, expected):
    if run.name == "lower":
        pytest.skip("a lowered module has no gradients")
    x = bf16(values).requires_grad_()
    run(function, x).sum().backward()
    torch.testing.assert_close(x.grad, bf16(expected))


BYTES = torch.tensor([0, 7, 200, 255], dtype=torch.uint8)


@pytest.mark.parametrize(
    ("function", "args", "expected"),
    [
        (lambda u: (u == -1).float(), [BYTES], [0, 0, 0, 1]),
        (lambda u, n: torch.maximum(u, n).float(), [BYTES, torch.tensor(300)], [44, 44, 200, 255]),
        (lambda u: (u > 7).masked_fill(u == 0, 0.5).float(), [BYTES], [1, 0, 1, 1]),
        (
            lambda a, b: a.div(b, rounding_mode="trunc") * 1,
            [bf16([2, 2]), bf16([0.2, 0.2])],
            [10, 10],
        ),
        (lambda a, b: 1 / (a // b), [torch.tensor([-1.0]), torch.tensor([-3.0])], [torch.inf]),
    ],
)
def test_scalars_and_zeros(run, function, args, expected):
    assert run(function, *args).tolist() == expected == function(*args).tolist()


def test_a_norm_drops_a_dim_of_one(run):
    found = run(lambda x: torch.linalg.vector_norm(x * 2, dim=-1), torch.tensor([[-1.0], [2.0]]))
    assert found.tolist() == [2, 4]
    found = run(lambda x: x.norm(dim=-1) * 2 + x[:, 0], torch.tensor([[-1.0], [2.0]]))
    assert found.tolist() == [1, 6]


def _doubles_a_part(x):
    x[..., ::2].mul_(2)
    return x + 1


def _changes_two_parts(x):
    x[0][1].copy_(x[1][0] * 3)
    x[1, :, 2:].add_(x.sum())
    return x * 2


@pytest.mark.parametrize("function", [_doubles_a_part, _changes_two_parts])
def test_a_write_through_a_view_reaches_an_input_with_gaps(kernel_device, function):
    def strided():
        return torch.arange(48.0, device=kernel_device).view(2, 2, 12)[..., ::2]

    ours, theirs = strided(), strided()
    assert_equal(fused(function, strided())(ours), function(theirs))
    assert_equal(ours, theirs)


def test_a_number_that_overflows_its_type_is_torchs_error(run, kernel_device):
    def function(x):
        return x.masked_fill(x > 1, -1e9) + 1

    with pytest.raises(Exception, match="without overflow"):
        if run.name == "fuse":
            reductions.fuse(function)(torch.arange(4, device=kernel_device).half())
        else:
            run(function, torch.arange(4).half())


@pytest.mark.parametrize(
    "function", [lambda x: (x + 1).mul_(0.5), lambda x: operator.itruediv(x + 1, x + 2)]
)
def test_a_float_written_to_integers_is_torchs_error(run, kernel_device, function):
    with pytest.raises((RuntimeError, ValueError), match="can't be cast"):
        if run.name == "fuse":
            reductions.fuse(function)(torch.arange(4, device=kernel_device))
        else:
            run(function, torch.arange(4))


def test_a_gradient_of_zeros_with_no_storage(run):
    if run.name == "lower":
        pytest.skip("a lowered module has no gradients")
    x = torch.ones(4, requires_grad=True)
    run(lambda x: x * x + 1, x).sgn().sum().backward()
    assert (x.grad + torch.ones(4)).tolist() == [1] * 4


@pytest.mark.parametrize("spread", [lambda a, b: a, torch.Tensor.expand_as])
def test_a_symbolic_size_that_is_one_is_broadcast(kernel_device, spread):
    def function(a, b):
        return (spread(a[:, 1::2] * 2, b) + b) * 2

    torch._dynamo.reset()
    a, b = (
        torch.arange(12.0, device=kernel_device).view(4, 3),
        torch.ones(4, 5, device=kernel_device),
    )
    found = torch.compile(function, backend=dynamo.backend, dynamic=True)(a, b)
    assert found.tolist() == [[value] * 5 for value in (6, 18, 30, 42)]


@pytest.mark.parametrize(
    "function", [torch.floor_divide, torch.xlogy, torch.logical_and, lambda a, b: 2**b]
)
def test_strides_where_a_trace_has_others(run, function):
    plain, transposed = torch.arange(1.0, 13).view(3, 4), torch.arange(1.0, 13).view(4, 3).t()
    row = torch.arange(1.0, 5)
    for pair in ((plain, transposed), (transposed, plain), (transposed, row), (row, transposed)):
        found = run(lambda a, b: function(a, b), *pair)
        torch.testing.assert_close(found, function(*pair), check_stride=True)


def test_strides_of_a_tensor_that_is_zeroed(run):
    def function(a, b):
        return torch.maximum(b.clone().zero_(), a * 2)

    pair = torch.arange(12.0).view(3, 4), torch.arange(12.0).view(4, 3).t()
    torch.testing.assert_close(run(function, *pair), function(*pair), check_stride=True)


@pytest.mark.gpu
def test_strides_of_a_clamp_of_an_expanded_tensor(run):
    def function(row, high):
        return row.expand(3, 4).clamp(row.expand(3, 4), high) * 2

    pair = torch.arange(4.0), torch.arange(12.0).view(4, 3).t()
    torch.testing.assert_close(run(function, *pair), function(*pair), check_stride=True)
