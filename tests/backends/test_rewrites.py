"""What torch.compile makes of joined tensors, sorted rows, sibling layers and images."""

import pytest
import torch
import torch.nn.functional as F
from torch.testing._internal.two_tensor import TwoTensor

from tests.backends.compiling import assert_same, compiled, fused, left
from truefold import backends
from truefold.backends.compiler.jit import kernels
from truefold.kernelgen.ir.computation import roots_of
from truefold.kernelgen.ir.expression import walk
from truefold.kernelgen.ir.opcodes import Op


@pytest.fixture(autouse=True)
def planned(monkeypatch):
    """Gets each computation that is planned."""
    found, plan_for = [], kernels.plan_for
    monkeypatch.setattr(kernels, "plan_for", lambda *a: found.append(a[0]) or plan_for(*a))
    torch.compiler.reset()
    torch.manual_seed(0)
    return found


def _gated(x, y):
    gate, up = (x * y).chunk(2, -1)
    return F.silu(gate) * up


JOINED = {
    "rotary": lambda x, y: x * y.cos() + torch.cat([-x[..., 12:], x[..., :12]], -1) * y.sin(),
    "gated": lambda x, y: _gated(x, y.detach()),
    "thirds": lambda x, y: torch.cat([a.sin() for a in x.chunk(3, -1)][::-1], -1) + y,
    "unequal": lambda x, y: torch.cat([x[..., 8:].exp(), x[..., :8]], -1) * y.detach(),
}


@pytest.mark.parametrize("name", JOINED)
def test_a_joined_tensor_is_stored_piece_by_piece(kernel_device, planned, name):
    x, y = torch.randn(2, 5, 24, device=kernel_device), torch.randn(24, device=kernel_device)
    assert not left(assert_same(JOINED[name], x, y))
    cut = [each for each in planned if len(each.stores) > len(each.outputs)]
    loads = [n for each in cut for n in walk(roots_of(each.stores)) if n.op is Op.LOAD]
    assert cut and not any(load.args for load in loads)


def test_a_joined_tensor_whose_rows_are_folded_stays_whole(kernel_device, planned):
    x = torch.randn(5, 16, device=kernel_device)
    assert_same(lambda x: torch.cat([x[:, 8:] * 2, x[:, :8]], 1).softmax(-1), x)
    assert planned and all(len(each.stores) == len(each.outputs) for each in planned)


def _put_back(rows, order):
    inverse = torch.empty_like(order)
    inverse[order] = torch.arange(len(order), device=order.device)
    return rows[inverse].view(-1, 2, rows.shape[1]).sum(1)


def _added_back(rows, order):
    return rows.new_ones(len(rows) // 2, rows.shape[1]).index_add(0, order // 2, rows)


@pytest.mark.parametrize("unsort", [_put_back, _added_back])
def test_rows_that_were_sorted_go_back_by_a_gather(kernel_device, unsort):
    def function(x):
        weights, experts = x[:, :4].softmax(-1).topk(2)
        order = experts.flatten().sort(stable=True).indices
        rows = (x[order // 2] @ x.new_ones(8, 8).tril()).sin() * weights.flatten()[order, None]
        return F.rms_norm(x + unsort(rows, order), [8])

    fast = compiled(function)
    for tokens in (6, 5):  # The second has symbolic sizes.
        x = torch.randn(tokens, 8, device=kernel_device)
        forward, backward = assert_same(function, x, fast=fast).graphs
        scatters = [row[:2] for row in (*forward.left, *backward.left) if "index" in row.operation]
        assert scatters == [("index_put", 1)]  # It makes the inverse.


def test_a_scatter_by_a_part_of_an_order_stays_one(kernel_device):
    def function(x, keys):
        return x.new_zeros(5, 4).index_add(0, keys.sort().indices // 2, x.sin())

    x, keys = torch.randn(6, 4, device=kernel_device), torch.randperm(6, device=kernel_device)
    assert "index_add" in left(assert_same(function, x, keys))


@pytest.mark.parametrize(
    ("window", "options"),
    [
        (3, {"stride": 2, "padding": 1}),
        (2, {}),
        ((2, 3), {"stride": (1, 2), "dilation": (2, 1), "ceil_mode": True}),
        (2, {"stride": 3, "padding": 1, "ceil_mode": True}),
    ],
)
def test_max_pooling_fuses_in_both_passes(kernel_device, window, options):
    def function(x):
        return F.max_pool2d(x.round() + x - x.detach(), window, **options, return_indices=True)

    x = torch.randn(2, 4, 7, 8, device=kernel_device).round()
    x = x.contiguous(memory_format=torch.channels_last if window == 3 else torch.contiguous_format)
    found = assert_same(function, x)
    assert not left(found) and sum("max_pool2d" in each for each in fused(found)) == 2


def test_max_pooling_keeps_nan_and_minus_infinity(kernel_device):
    def function(x):
        return F.max_pool2d(x + 1, 3, 2, 1, return_indices=True)

    x = torch.full((1, 1, 6, 6), -torch.inf, device=kernel_device)
    x[..., 3, 3:] = torch.tensor([torch.nan, 1, torch.nan])
    torch.testing.assert_close(compiled(function)(x), function(x), equal_nan=True)


@pytest.mark.parametrize(
    ("window", "options", "layout", "folded"),
    [
        ((2, 4), {"stride": (2, 4)}, torch.contiguous_format, [2, 24, 4, 2]),
        ((2, 4), {"stride": (2, 4)}, torch.channels_last, [2, 24, 4, 2]),
        ((7, 7), {"stride": 2, "padding": 3}, torch.contiguous_format, [2, 16, 8, 8]),
        ((3, 3), {"stride": 2, "padding": (0, 1)}, torch.channels_last, [2, 16, 5, 6]),
    ],
)
def test_an_images_strides_become_channels(kernel_device, window, options, layout, folded):
    def function(x, weight, bias):
        return F.conv2d(x, weight / 8, bias, **options).sin()

    sizes = ((2, 3, 9, 10), (8, 3, *window), (8,))
    x, weight, bias = (torch.randn(each, device=kernel_device) for each in sizes)
    with torch.backends.cudnn.flags(enabled=True, allow_tf32=False):
        found = assert_same(function, x.contiguous(memory_format=layout), weight, bias)
    shapes = [row.shape for row in found.graphs[0].kernels]
    assert f"float32{folded}" in shapes and any("add sin" in each for each in fused(found))


@pytest.mark.parametrize("has_bias", [False, True])
def test_sibling_layers_share_their_backward_products(kernel_device, has_bias):
    def function(x, *parameters):
        pairs = zip(parameters[:3], parameters[3:] or [None] * 3, strict=True)
        with torch.autocast(x.device.type, torch.bfloat16):
            a, b, c = (F.linear(x, weight, bias) for weight, bias in pairs)
        return a.sin(), b.detach().mean() * c

    sizes = [(2, 3, 8), (8, 8), (16, 8), (8, 8), *[(8,), (16,), (8,)] * has_bias]
    args = [torch.randn(each, device=kernel_device) / 4 for each in sizes]
    _, backward = assert_same(function, *args, tolerance=0.03).graphs
    assert [row.calls for row in backward.left if row.operation == "mm"] == [2]


@pytest.mark.parametrize("after", [torch.relu, torch.neg])
def test_batch_norm_is_one_group_each_way_which_never_reads_its_result(
    kernel_device, planned, after
):
    def function(x, weight, bias):
        return after(F.batch_norm(x, *running, weight, bias, training=True))

    running = [torch.ones(4, device=kernel_device) for _ in range(2)]
    args = [torch.randn(each, device=kernel_device) for each in ((3, 4, 5, 5), (4,), (4,))]
    found = assert_same(function, *args)
    assert len(fused(found)) == 2 and left(found) == {"update_all"}
    assert [len(spec.sizes) == 4 and spec.sizes[0] for spec in planned[1].inputs].count(3) == 2


def test_sibling_layers_of_a_tensor_subclass_stay_apart(kernel_device):
    def function(x, first, second):
        with torch.autocast(x.device.type, torch.bfloat16):
            return F.linear(x, first) * F.linear(x, second)

    pairs = torch.randn(3, 2, 8, 8, device=kernel_device)
    args = [TwoTensor(*map(torch.clone, pair)).requires_grad_() for pair in pairs]
    assert not any("cat" in each for each in fused(backends.explain(compiled(function), *args)))
