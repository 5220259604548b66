"""`topk` against a stable sort, alone and fused with its neighbours."""

import pytest
import torch

from tests.reductions.checks import assert_equal, on_kernel
from tests.reductions.selections import TOP_K, check_topk, stable_top, tied
from truefold import compat, reductions
from truefold.kernelgen.ir.selection import MAX_K
from truefold.kernelgen.tiling import selection as tiles

DTYPES = [torch.bfloat16, torch.float16, torch.float32, torch.float64, torch.int64, torch.uint8]


@pytest.mark.parametrize("name", TOP_K)
def test_every_way_through_the_family(kernel_device, form, name):
    shape, k, dim, kernels = TOP_K[name]
    x = tied(shape, torch.bfloat16, kernel_device)
    check_topk(x, k, dim)
    if compat.features().tl_scan:
        assert len(reductions.explain(reductions.topk, x, k, dim).kernels) == kernels


@pytest.mark.parametrize("largest", [True, False])
@pytest.mark.parametrize("dtype", DTYPES, ids=str)
def test_every_type_with_groups_of_groups(kernel_device, monkeypatch, dtype, largest):
    monkeypatch.setattr(tiles, "group_size", lambda rows, length, k: 2 if length > 50 else None)
    x = tied((2, 131), dtype, kernel_device, seed=int(largest))
    check_topk(x, 17, largest=largest)
    assert reductions.explain(reductions.topk, x, 17).source.count("_maxima_persistent(") == 2


@pytest.mark.parametrize("largest", [True, False])
@pytest.mark.parametrize("dtype", DTYPES, ids=str)
def test_every_type_one_by_one_down_to_its_extreme(kernel_device, dtype, largest):
    check_topk(tied((3, 13), dtype, kernel_device), 13, largest=largest)


def test_the_last_lane_does_not_spill_into_a_key(kernel_device):
    x = torch.ones(tiles.MAX_LANES, dtype=torch.float16, device=kernel_device)
    x[-1] += torch.finfo(x.dtype).eps
    check_topk(x, 2)


@pytest.mark.parametrize("value", [0.0, torch.nan, -torch.inf, torch.iinfo(torch.int32).min])
@pytest.mark.parametrize("k", [2, 19])
def test_a_constant_row_gives_its_first_indices(kernel_device, value, k):
    x = torch.full((8201,), value, device=kernel_device)
    x = x if x.is_floating_point() else x.int()
    assert on_kernel(reductions.topk, x, k).indices.tolist() == list(range(k))


def test_strides_and_sizes_of_one(kernel_device):
    x = tied((3, 4, 41), torch.float32, kernel_device)
    check_topk(x[:, 1:, 1::2], 20)
    check_topk(x.permute(2, 0, 1), 1, 0)
    check_topk(x[:1, :1].expand(3, 2, 41), 3, largest=False)
    check_topk(x[..., :1].expand(3, 4, 6), 2)
    assert_equal(on_kernel(reductions.topk, x[..., :1], 1), stable_top(x[..., :1], 1))


def test_what_is_left_to_torch_is_stable_too():
    x = tied((2, 700), torch.float32, "cpu")
    assert f"from 1 to {MAX_K}" in reductions.explain(reductions.topk, x, MAX_K + 1).reason
    for k, largest in ((0, True), (5, False), (MAX_K + 1, True)):
        assert_equal(reductions.topk(x, k, largest=largest), stable_top(x, k, largest=largest))
    assert_equal(torch.vmap(lambda row: reductions.topk(row, 9))(x), stable_top(x, 9))
    assert_equal(reductions.topk(x[0, 0], 1), torch.topk(x[0, 0], 1))
    assert reductions.topk(x[:0], 2).indices.shape == (0, 2)


@pytest.mark.parametrize("args", [(5,), (-1,), (1, 2), (1.0,), (1, 0, 1), (None,)])
def test_bad_arguments_get_torchs_error(args):
    x = torch.ones(2, 4)
    with pytest.raises((RuntimeError, IndexError, TypeError)) as theirs:
        torch.topk(x, *args)
    with pytest.raises(theirs.type):
        reductions.topk(x, *args)


def test_gradients(kernel_device):
    x = torch.randn(5, 3, dtype=torch.float64, device=kernel_device, requires_grad=True)
    top = lambda x: on_kernel(reductions.topk, x, 2, 0).values.square()  # noqa: E731
    assert torch.autograd.gradcheck(top, x, fast_mode=True)
    assert torch.autograd.gradgradcheck(top, x, fast_mode=True)
    ties = torch.ones(4, device=kernel_device, requires_grad=True)
    reductions.topk(ties, 2).values.sum().backward()
    assert ties.grad.tolist() == [1, 1, 0, 0]


def router(x, bias):
    weights, experts = reductions.topk((x + bias).softmax(-1), 3)
    return weights / weights.sum(-1, keepdim=True), experts


def biased_router(x, bias):
    scores = x.sigmoid()
    experts = reductions.topk(scores + bias, 3).indices
    return (scores * bias).gather(1, experts), experts.int()


def softmax_of_the_top(x, bias):
    return reductions.topk(x * bias, 18).values.softmax(-1)


def top_k_filter(x, bias):
    p = (x + bias).softmax(-1)
    return p * (p >= reductions.topk(p, 4).values[:, -1:])


def margin(x, bias):
    best = reductions.topk(x - bias, 2).values
    return best[:, 0] - best[:, 1]


def mass_of_the_top(x, bias):
    return reductions.topk(x + bias, 6).values.softmax(-1).cumsum(-1)


def down_the_columns(x, bias):
    return reductions.topk(x - x.mean(0) + bias, 2, 0)


FUSED = {
    router: 2,
    biased_router: 2,
    softmax_of_the_top: 3,
    top_k_filter: 3,
    margin: 2,
    mass_of_the_top: 3,
    down_the_columns: 1,
}


@pytest.mark.parametrize("function", FUSED, ids=lambda each: each.__name__)
def test_fused_with_its_neighbours(kernel_device, monkeypatch, function):
    generator = torch.Generator().manual_seed(0)
    on_cpu = [torch.randn(n, generator=generator).requires_grad_() for n in ((5, 24), 24)]
    leaves = [each.detach().to(kernel_device).requires_grad_() for each in on_cpu]
    fused = reductions.fuse(function)
    found = on_kernel(fused, *leaves, schedule="top_k")
    assert len(reductions.explain(fused, *leaves).kernels) <= FUSED[function]

    def with_gradients(results, leaves):
        results = [results] if isinstance(results, torch.Tensor) else list(results)
        return [*results, *torch.autograd.grad(results[0].sin().sum(), leaves)]

    monkeypatch.setattr(reductions, "topk", None)  # The backward pass must not run it again.
    found = with_gradients(found, leaves)
    monkeypatch.setattr(reductions, "topk", stable_top)
    expected = with_gradients(function(*on_cpu), on_cpu)
    torch.testing.assert_close(found, expected, check_device=False)


def test_fuse_names_a_top_k_that_it_cannot_take():
    with pytest.raises(reductions.NotFusable, match="cannot fuse topk"):
        reductions.fuse(lambda x: x.topk(MAX_K + 1))(torch.randn(2, 600))


def test_what_one_kernel_stores_for_the_next_outlives_it(kernel_device):
    def twice(x):
        return tuple(x.topk(6).values.sin().topk(2))

    x = torch.randn(2, 600, generator=torch.Generator().manual_seed(0)).to(kernel_device)
    torch.testing.assert_close(on_kernel(reductions.fuse(twice), x), twice(x))


def test_a_fused_long_row_ranks_the_rounded_values(kernel_device):
    x = tied((2, 8300), torch.bfloat16, kernel_device).nan_to_num(0, 0, 0)
    squashed = lambda x: (x - x.amax(-1, keepdim=True) + 40) * 0.0123  # noqa: E731
    found = on_kernel(reductions.fuse(lambda x: torch.topk(squashed(x), 5)), x)
    assert_equal(found, stable_top(squashed(x), 5))


@pytest.mark.skipif(not compat.features().custom_ops, reason="this torch has no custom operators")
def test_compiled(kernel_device):
    torch._dynamo.reset()
    compiled = torch.compile(router, backend="aot_eager", fullgraph=True, dynamic=True)
    for rows in (5, 7):
        x = tied((rows, 24), torch.float32, kernel_device).nan_to_num(0, 0, 0).round() / 8
        bias = torch.zeros(24, device=kernel_device, requires_grad=True)
        results = [each(x, bias) for each in (compiled, router)]
        torch.testing.assert_close(
            *([*r, *torch.autograd.grad(r[0][:, 0].sum(), bias)] for r in results)
        )


@pytest.mark.gpu
@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float32, torch.int64], ids=str)
@pytest.mark.parametrize(
    ("shape", "k", "dim"),
    [
        ((65536, 128), 8, 1),
        ((2048, 4096), 2, 1),
        ((300, 1000), 256, 1),
        ((40, 8192), MAX_K, 1),
        ((64, 151936), 50, 1),
        ((33, 50257), 256, 1),
        ((5_000_001,), 256, 0),
        ((20000, 300), 20, 0),
    ],
)
def test_at_full_size(shape, k, dim, dtype):
    x = tied(shape, dtype, "cuda")
    check_topk(x, k, dim)
    check_topk(x, k, dim, largest=False)
