"""Scans among their neighbours in `fuse`, and scans of a user's own combine."""

import pytest
import torch
import torch.nn.functional as F

from tests.reductions.checks import assert_equal, on_kernel, tensors_of
from tests.reductions.scans import data, recurrence, recurrence_by_loop, tiled
from truefold import compat, reductions
from truefold.reductions.eager import gradients

# For each function of a matrix and a row: how many kernels it takes when no row is split.
FUNCTIONS = {
    "prologue and epilogue": (lambda x, w: (x * w).sigmoid().cumsum(1) * x, 1),
    "side by side": (lambda x, w: (x.cumsum(1) - x.cummax(1)[0], x.cummin(1)[1], x * w), 1),
    "one of another": (lambda x, w: (x.cumsum(1).cummax(1)[0] * w).logcumsumexp(1), 1),
    "columns": (lambda x, w: x.sigmoid().cumprod(0) + w, 1),
    "of a broadcast row": (lambda x, w: w.cumsum(0) * x, 1),
    "of a constant": (lambda x, w: x.cumsum(1) / torch.ones_like(x).cumsum(1), 1),
    "reversed": (lambda x, w: (x * w).flip(1).cummax(1)[0].flip(1), 1),
    "the first few": (lambda x, w: x.cumsum(1)[:, :9] + 1, 1),
    "flattened": (lambda x, w: (x * w).t().reshape(-1).cumsum(0), 1),
    "after a softmax": (lambda x, w: x.softmax(1).cumsum(1), 2),
    "of sums": (lambda x, w: (x * w).sum(0).cumsum(0), 2),
    "before a sum": (lambda x, w: (x.cumsum(1) * w).sum(1), 2),
    "along both dims": (lambda x, w: x.cumsum(0).cumsum(1), 2),
}
WITH_GRADIENTS_LEFT_TO_TORCH = {
    "exclusive": lambda x, w: F.pad(x.cumsum(1)[:, :-1], (1, 0)),
    "joined": lambda x, w: torch.cat([x[:, :3], x.cummax(1)[0][:, 2:], x[:, :2]], 1),
    "flipped": lambda x, w: (x * w).flip(0, 1).cumsum(1),
    "gathered by it": lambda x, w: x.gather(1, (x * w).cummax(1)[1]) + 0 * x.flip(0),
}


@pytest.fixture
def fused_backward(monkeypatch):
    def refuse(*args):
        raise AssertionError("the gradient was left to torch")

    monkeypatch.setattr(gradients, "through_torch", refuse)


def operands(device, *shapes):
    return [
        data("cumsum", shape, torch.float64, device, seed).requires_grad_()
        for seed, shape in enumerate(shapes)
    ]


def assert_same_with_gradients(ours, theirs, inputs):
    torch.testing.assert_close(ours, theirs)
    losses = (
        sum(y.sin().sum() for y in tensors_of(each) if y.requires_grad) for each in (ours, theirs)
    )
    # An input that is not used gets zeros from one side, and None from the other.
    unused = sum(0 * x.sum() for x in inputs)
    torch.testing.assert_close(
        *(torch.autograd.grad(y + unused, inputs, retain_graph=True) for y in losses)
    )


@pytest.mark.parametrize("tile", ["whole", "runs"])
@pytest.mark.parametrize("name", FUNCTIONS)
def test_fused_forward_and_backward(kernel_device, fused_backward, name, tile):
    (function, kernels), inputs = FUNCTIONS[name], operands(kernel_device, (3, 19), (19,))
    fused = reductions.fuse(function)
    with tiled(tile):
        assert tile != "whole" or len(reductions.explain(fused, *inputs).kernels) == kernels
        assert_same_with_gradients(on_kernel(fused, *inputs), function(*inputs), inputs)


@pytest.mark.parametrize("name", WITH_GRADIENTS_LEFT_TO_TORCH)
def test_shifted_and_flipped(kernel_device, name):
    function, inputs = WITH_GRADIENTS_LEFT_TO_TORCH[name], operands(kernel_device, (3, 19), (19,))
    with tiled("runs"):
        ours = on_kernel(reductions.fuse(function), *inputs)
        assert_same_with_gradients(ours, function(*inputs), inputs)


@pytest.mark.parametrize(
    "read",
    [
        lambda y: y[:, -1],
        lambda y: y[:, 1:],
        lambda y: y[:, ::2],
        lambda y: y.flip(1)[:, :2],
        lambda y: y.gather(1, y.long() * 0),
    ],
)
def test_a_result_that_is_not_read_from_its_start_is_stored(kernel_device, read):
    def function(x):
        return read(x.sin().cumsum(1) * 2) + 1

    inputs, fused = operands(kernel_device, (4, 6)), reductions.fuse(function)
    assert len(reductions.explain(fused, *inputs).kernels) >= 2
    assert_same_with_gradients(fused(*inputs), function(*inputs), inputs)


def test_the_last_state_of_a_recurrence(kernel_device, fused_backward):
    inputs = operands(kernel_device, (3, 9), (3, 9))
    ours = on_kernel(reductions.fuse(lambda a, b: recurrence.scan((a, b), 1)[:, -1] * 2), *inputs)
    assert_same_with_gradients(ours, recurrence_by_loop(*inputs, 1)[:, -1] * 2, inputs)


def test_a_long_chain_of_scans_is_cut(kernel_device):
    def function(x):
        for _ in range(20):
            x = x.cumsum(0).sin() / 4
        return x

    x = data("cumsum", (5,), torch.float64, kernel_device)
    assert 1 < len(reductions.explain(reductions.fuse(function), x).kernels) < 10
    torch.testing.assert_close(reductions.fuse(function)(x), function(x))


@pytest.mark.parametrize(
    ("tile", "dim", "reverse"),
    [
        ("whole", 1, False),
        ("looped", 0, True),
        ("split", 1, False),
        ("threads", 0, False),
        ("runs", 1, True),
    ],
)
def test_a_linear_recurrence(kernel_device, form, fused_backward, tile, dim, reverse):
    a, b = operands(kernel_device, *[(2, 14) if dim else (14, 2)] * 2)
    with tiled(tile):
        assert reductions.explain(recurrence.scan, (a, b), dim).kernels
        ours = recurrence.scan((a, b), dim, reverse=reverse)
        assert_same_with_gradients(ours, recurrence_by_loop(a, b, dim, reverse), (a, b))


def test_a_gated_recurrence_with_shared_weights_is_one_kernel(kernel_device, fused_backward):
    inputs = operands(kernel_device, (2, 11, 4), (4,))

    def layer(scan, x, w):
        gate = (x * w).sigmoid()
        return scan(gate, (1 - gate) * x, 1) * x

    fused = reductions.fuse(
        lambda x, w: layer(lambda a, b, dim: recurrence.scan((a, b), dim), x, w)
    )
    assert len(reductions.explain(fused, *inputs).kernels) == 1
    assert_same_with_gradients(fused(*inputs), layer(recurrence_by_loop, *inputs), inputs)


def test_a_gradient_that_mixes_the_fields(kernel_device, fused_backward):
    def times(p, q):
        return p[0] * q[0] - p[1] * q[1], p[0] * q[1] + p[1] * q[0]

    rotation = reductions.define(
        "rotation", identity=(1.0, 0.0), lift=lambda z, i: z, combine=times
    )
    inputs = operands(kernel_device, (2, 11), (11,))
    z = torch.complex(*torch.broadcast_tensors(*inputs)).cumprod(1)
    with tiled("runs"):
        assert_same_with_gradients(rotation.scan(inputs, 1), (z.real, z.imag), inputs)


@pytest.mark.parametrize("reverse", [False, True])
@pytest.mark.parametrize("route", ["kernel", "torch"])
def test_indices_are_logical_and_inputs_keep_their_types(request, monkeypatch, route, reverse):
    monkeypatch.delenv("TRITON_INTERPRET", raising=False)
    device = request.getfixturevalue("kernel_device") if route == "kernel" else "cpu"
    last_seen = reductions.define(
        "last_seen",
        identity=(False, 0.0, 0),
        lift=lambda pair, index: (pair[0], pair[1], index),
        combine=lambda a, b: (
            a[0] | b[0],
            *(torch.where(b[0], q, p) for p, q in zip(a[1:], b[1:], strict=True)),
        ),
        finalize=lambda state: state[1:],
    )
    seen = torch.tensor([1, 0, 0, 1, 0, 1], device=device).bool()
    x = torch.arange(6, device=device).bfloat16() / 2
    assert (reductions.explain(last_seen.scan, (seen, x), 0).route == "aten") == (route == "torch")
    index = torch.tensor([0, 3, 3, 3, 5, 5] if reverse else [0, 0, 0, 3, 3, 5], device=device)
    assert_equal(last_seen.scan((seen, x), 0, reverse=reverse), (x[index], index))


@pytest.mark.parametrize("length", [1, 2, 3, 6, 13])
def test_a_recurrence_in_torch(monkeypatch, length):
    monkeypatch.delenv("TRITON_INTERPRET", raising=False)
    inputs = operands("cpu", (2,), (length, 2))
    for reverse in (False, True):
        ours = recurrence.scan(inputs, 0, reverse=reverse)
        assert_same_with_gradients(ours, recurrence_by_loop(*inputs, 0, reverse), inputs)


def test_one_tensor_of_no_dims_or_no_elements_or_under_vmap(kernel_device):
    total = reductions.define(
        "total", identity=(0,), lift=lambda x, i: x, combine=lambda a, b: a[0] + b[0]
    )
    x = torch.arange(6.0, device=kernel_device).view(2, 3)
    assert_equal(on_kernel(total.scan, x, -1), x.cumsum(1))
    assert_equal(on_kernel(total.scan, x[1, 1], 0, reverse=True), x[1, 1])
    assert total.scan(x[:, :0], 1).shape == (2, 0)
    assert_equal(torch.vmap(lambda row: total.scan(row, 0))(x), x.cumsum(1))


@pytest.mark.skipif(not compat.features().custom_ops, reason="needs torch.library.custom_op")
def test_a_recurrence_under_torch_compile(kernel_device):
    graphs = []

    def backend(graph, examples):
        graphs.append(graph.code)
        return torch._dynamo.lookup_backend("aot_eager")(graph, examples)

    compiled = torch.compile(
        lambda a, b: recurrence.scan((a, b), 1) * 2, backend=backend, fullgraph=True, dynamic=True
    )
    for length in (5, 9):
        a, b = operands(kernel_device, (3, 1), (3, length))
        assert_same_with_gradients(compiled(a, b), recurrence_by_loop(a, b, 1) * 2, (a, b))
    assert len(graphs) == 1 and "truefold.defined_scan" in graphs[0]


def test_the_laws_of_a_scan():
    reductions.check_laws(recurrence, commutative=False, inputs=2)
    with pytest.raises(AssertionError, match="not commutative"):
        reductions.check_laws(recurrence, inputs=2)
    first = reductions.define("first", identity=(0.0,), lift=lambda x, i: x, combine=lambda a, b: a)
    with pytest.raises(AssertionError, match="identity changes"):
        reductions.check_laws(first, commutative=False)


def test_bad_arguments_are_named():
    x = torch.ones(2, 3)
    with pytest.raises(
        TypeError, match=r"takes a tensor or a tuple of them, got \(float, Tensor\)"
    ):
        recurrence.scan((0.5, x), 0)
    with pytest.raises(IndexError, match="dim is 2, not one of -2 to 1"):
        recurrence.scan((x, x), 2)
    with pytest.raises(TypeError, match="reverse must be a bool"):
        recurrence.scan((x, x), 0, reverse=1)
    with pytest.raises(ValueError, match="lift gave 1 fields, but the identity has 2"):
        recurrence.scan(x, 0)
    with pytest.raises(RuntimeError, match="broadcast"):
        recurrence.scan((x, x.t()), 0)
