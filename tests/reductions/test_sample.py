"""`sample` against the distribution that its settings define."""

import math

import pytest
import torch

from tests.reductions.checks import on_kernel
from tests.reductions.selections import FILTERS, assert_drawn_from, probabilities
from truefold import compat, reductions
from truefold.kernelgen.tiling import selection as tiles

SETTINGS = [
    {"temperature": 1.7},
    {"top_k": 7},
    {"top_p": 0.35},
    {"min_p": 0.2},
    {"temperature": 2.0, "top_k": 12, "top_p": 0.8, "min_p": 0.1},
]


def logits_of(length, dtype=torch.float32):
    """Every fifth is masked, and some tie."""
    row = (torch.randn(length, generator=torch.Generator().manual_seed(1)) * 30).round() / 20
    return row.index_fill(0, torch.arange(0, length, 5), -math.inf).to(dtype)


def seeded(device, seed=0):
    return torch.Generator(device).manual_seed(seed)


@pytest.fixture(params=["kernel", "aten"])
def draw(request):
    """`sample` on one route, from tensors on the CPU."""
    device = request.getfixturevalue("kernel_device") if request.param == "kernel" else "cpu"

    def call(logits, seed=0, **settings):
        settings = {name: v.to(device) if torch.is_tensor(v) else v for name, v in settings.items()}
        run = on_kernel if request.param == "kernel" else lambda f, *a, **k: f(*a, **k)
        generator = seeded(device, seed)
        return run(reductions.sample, logits.to(device), generator=generator, **settings).cpu()

    return call


@pytest.fixture
def few_lanes(monkeypatch):
    """So that a short row takes several steps of a sweep, and shares lanes among its largest."""
    monkeypatch.setattr(tiles, "DRAW_LANES", 8)


@pytest.mark.parametrize("settings", SETTINGS, ids=lambda each: "-".join(each))
def test_the_distribution_by_torch(settings):
    row = logits_of(60)
    tokens = reductions.sample(row.expand(20000, -1), generator=seeded("cpu"), **settings)
    assert_drawn_from(tokens, probabilities(row, **settings))


def test_the_distribution_by_the_kernel(kernel_device, few_lanes):
    """Briefly, since the interpreter is slow. Half of the first draws miss the nucleus."""
    row, settings = logits_of(23, torch.bfloat16), {"temperature": 1.5, "top_p": 0.55}
    logits = row.to(kernel_device).expand(60, -1)
    tokens = on_kernel(reductions.sample, logits, generator=seeded(kernel_device), **settings)
    assert_drawn_from(tokens, probabilities(row, **settings))
    assert len(tokens.unique()) == probabilities(row, **settings).count_nonzero()


def test_top_k_finds_the_kth_logit_exactly(draw, few_lanes):
    """The largest all meet in one lane, and at this temperature they weigh the same.

    So the nucleus is the single likeliest token if top-k leaves no more than k, and with a
    little more top-p it has a second token if top-k leaves no fewer.
    """
    row = torch.arange(50.0) % 8 * -10 + torch.arange(50) / 8
    k = torch.tensor([3, 9]).repeat_interleave(5)
    found = [draw(row.expand(10, -1), temperature=1e9, top_k=k, top_p=p / k) for p in (0.99, 1.01)]
    assert set(found[0].tolist()) == {48}
    assert [set(each) for each in found[1].view(2, 5).tolist()] == [{40, 48}] * 2


def test_each_row_has_its_own_settings(draw):
    logits = torch.tensor([1.0, 3.0, 2.0, 3.0, 2.9]).expand(6, 5, -1)
    settings = {
        "temperature": torch.tensor([0, 99, 99, 99, 99, math.nan])[:, None],
        "top_k": torch.tensor([0, 1, 0, 99, -1, 0], dtype=torch.int32)[:, None],
        "top_p": torch.tensor([1, 1, 0, 1, 1, 1], dtype=torch.float64)[:, None],
        "min_p": torch.tensor([0, 0, 0, 1, 0, 0])[:, None],
    }
    found = [set(row) for row in draw(logits, **settings).tolist()]
    assert found[0] == found[5] == {1} and set.union(*found[1:4]) == {1, 3}
    assert found[4] - {1, 3}


@pytest.mark.parametrize("settings", [{}, FILTERS], ids=["plain", "filtered"])
def test_a_row_with_no_distribution_gives_its_argmax(draw, form, settings):
    inf, nan, low = math.inf, math.nan, torch.finfo(torch.float32).min
    rows = [
        [1, nan, inf, nan],
        [1, 2, inf, inf],
        [-inf] * 4,
        [-inf, -inf, -inf, low],
        [low, 3e38, low, 0],
    ]
    assert draw(torch.tensor(rows), **settings).tolist() == [1, 2, 0, 3, 1]


def test_a_seed_repeats_and_zero_temperature_is_argmax(draw):
    logits = logits_of(300).expand(4, -1)
    first = draw(logits, seed=1)
    assert first.equal(draw(logits, seed=1)) and not first.equal(draw(logits, seed=2))
    for temperature in (0, 1e-44):
        assert logits[0, draw(logits[0], temperature=temperature)] == logits.max()
    assert draw(logits[:, 1:2]).tolist() == [0] * 4


def test_explain_draws_nothing_and_gives_reasons():
    generator, logits = seeded("cpu"), logits_of(9, torch.float64)
    before = generator.get_state()
    assert "float64" in reductions.explain(reductions.sample, logits, generator=generator).reason
    assert generator.get_state().equal(before)
    assert reductions.sample(logits.expand(0, -1), top_p=0.5).shape == (0,)
    with pytest.raises(reductions.NotFusable, match="cannot fuse sample"):
        reductions.fuse(lambda x: reductions.sample(x))(logits)


@pytest.mark.parametrize(
    ("change", "error", "message"),
    [
        ({"temperature": -1}, ValueError, "temperature must be .*got -1"),
        ({"temperature": math.inf}, ValueError, "got inf"),
        ({"temperature": None}, TypeError, "got None"),
        ({"top_k": 0}, ValueError, "top_k must be .*got 0"),
        ({"top_k": 2.0}, TypeError, "got 2.0"),
        ({"top_k": torch.ones(2)}, TypeError, "float32"),
        ({"top_p": math.nan}, ValueError, "got nan"),
        ({"generator": 7}, TypeError, "must be a torch.Generator"),
        ({"min_p": 1.5}, ValueError, "got 1.5"),
        ({"top_p": torch.ones(3)}, ValueError, r"got \(3,\)"),
        ({"top_p": torch.ones(2, device="meta")}, RuntimeError, "on meta"),
        ({"logits": torch.ones(2, 0)}, ValueError, "not empty"),
        ({"logits": torch.arange(3)}, TypeError, "int64"),
    ],
)
def test_bad_arguments(change, error, message):
    with pytest.raises(error, match=message):
        reductions.sample(**{"logits": torch.ones(2, 4)} | change)


@pytest.mark.skipif(not compat.features().custom_ops, reason="this torch has no custom operators")
@pytest.mark.parametrize("route", ["aten", "operator"])
def test_what_a_compiled_graph_leaves_to_torch(request, route):
    """Beside kernels the graph holds our operator, which finds that float64 has none."""
    device = request.getfixturevalue("kernel_device") if route == "operator" else "cpu"
    row, settings = logits_of(60, torch.float64), SETTINGS[-1]
    torch._dynamo.reset()
    torch.manual_seed(0)
    compiled = torch.compile(
        lambda x: reductions.sample(x, **settings), backend="aot_eager", fullgraph=True
    )
    assert_drawn_from(compiled(row.to(device).expand(5000, -1)), probabilities(row, **settings))


@pytest.mark.gpu
@pytest.mark.parametrize("length", [10, 1000, 50257, 128256])
@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float32], ids=str)
@pytest.mark.parametrize("settings", [*SETTINGS, {"top_k": 6000, "top_p": 0.9}], ids=str)
def test_the_distribution_at_full_size(settings, dtype, length):
    row = (logits_of(length) + torch.rand(length, generator=seeded("cpu")) / 20).to(dtype)
    logits = row.cuda().expand(50_000, -1)
    tokens = on_kernel(reductions.sample, logits, generator=seeded("cuda"), **settings)
    assert_drawn_from(tokens, probabilities(row, **settings))


@pytest.mark.gpu
def test_nothing_waits_and_a_cuda_graph_draws_anew():
    logits, top_p = torch.randn(64, 32000, device="cuda"), torch.full((64,), 0.9, device="cuda")
    on_kernel(reductions.sample, logits, top_p=top_p, top_k=500)
    torch.cuda.set_sync_debug_mode("error")
    try:
        reductions.sample(logits, top_p=top_p, top_k=500)
    finally:
        torch.cuda.set_sync_debug_mode("default")
    with torch.cuda.graph(graph := torch.cuda.CUDAGraph()):
        tokens = reductions.sample(logits, top_p=top_p, top_k=500)
    first, second = (graph.replay() or tokens.clone() for _ in range(2))
    assert (first != second).sum() > 50
    top_p.zero_()
    graph.replay()
    assert tokens.equal(logits.argmax(-1))
