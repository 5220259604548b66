"""`fuse`, against the same function run by torch."""

import contextlib
import sys

import pytest
import torch
import torch.nn.functional as F

from tests.reductions.checks import SCHEDULES, assert_equal, on_kernel, tensors_of
from truefold import reductions
from truefold.kernelgen.tiling import forcing
from truefold.reductions.eager import gradients


def layer_norm(x, w, b):
    return (x - x.mean(-1, True)) * (x.var(-1, False, True) + 1e-5).rsqrt() * w + b


def rotary(x, w, b):
    a, c = (x * 2).chunk(2, -1)
    return torch.cat([-c, a], -1) * w + x * b


# Each takes a matrix and two vectors as long as its rows.
FUNCTIONS = {
    "layer_norm": layer_norm,
    "torch_layer_norm": lambda x, w, b: F.layer_norm(x, x.shape[-1:], w, b),
    "rms_norm": lambda x, w, b: x * (x.square().mean(-1, keepdim=True) + 1e-6).rsqrt() * w,
    "cosine": lambda x, w, b: (x * w).sum(-1) / (x.norm(dim=-1) * w.norm(dim=-1)),
    "torch_cosine": lambda x, w, b: F.cosine_similarity(x, w, dim=-1),
    "masked_mean": lambda x, w, b: torch.where(w > 0, x, 0).sum(-1) / (w > 0).sum(-1),
    "two_pass_variance": lambda x, w, b: ((x - x.mean(-1, True)) ** 2).mean(-1),
    "two_outputs": lambda x, w, b: ((x + b).softmax(-1), (x + b).logsumexp(-1)),
    "extrema": lambda x, w, b: (x * w).max(-1).values + (x + b).amin(-1),
    "columns": lambda x, w, b: x - (x * w).mean(0),
    "everything": lambda x, w, b: (x * w).std(),
    "no_reduction": lambda x, w, b: F.gelu(x * w + b),
    "mean_over_rows": lambda x, w, b: (x * w).logsumexp(-1).mean(),
    "rows_of_columns": lambda x, w, b: x.softmax(0).sum(1),
    "rows_and_columns": lambda x, w, b: x.sum(0, True) * x.amax(1, True),
    "flattened": lambda x, w, b: (x + b).flatten().amax(),
    "shifted": lambda x, w, b: (x[:, :-1] * w[1:]).log_softmax(-1),
    "detached": lambda x, w, b: (x - x.amax(-1, True).detach()).exp().sum(-1),
}
TORCH_BACKWARD = {"rotary": rotary, "product": lambda x, w, b: (x + w).prod(-1)}


def inputs(device, rows=5, width=38, dtype=torch.float32, grad=False):
    generator = torch.Generator().manual_seed(0)
    made = [torch.randn(s, generator=generator) for s in ((rows, width), (width,), (width,))]
    made[1][0] = 1
    return [each.to(device, dtype).requires_grad_(grad) for each in made]


@pytest.mark.parametrize("name", [*FUNCTIONS, *TORCH_BACKWARD])
def test_values_and_gradients_are_torchs(kernel_device, name, monkeypatch):
    function = {**FUNCTIONS, **TORCH_BACKWARD}[name]
    args = inputs(kernel_device, dtype=torch.float64, grad=True)
    if name in FUNCTIONS:
        monkeypatch.delattr(gradients, "through_torch")  # The backward must be fused too.
    ours, theirs = (
        tensors_of(on_kernel(reductions.fuse(function), *args)),
        tensors_of(function(*args)),
    )
    torch.testing.assert_close(ours, theirs)
    seeds = [torch.randn_like(each) for each in theirs]
    torch.testing.assert_close(
        *(torch.autograd.grad(out, args, seeds, allow_unused=True) for out in (ours, theirs))
    )


@pytest.mark.parametrize("name", ["layer_norm", "two_pass_variance", "two_outputs"])
@pytest.mark.parametrize("forced", SCHEDULES)
def test_every_schedule(kernel_device, form, forced, name):
    args = inputs(kernel_device, width=7 if forced == "unrolled" else 38)
    with forcing.forced(forced):
        ours = on_kernel(reductions.fuse(FUNCTIONS[name]), *args, schedule=forced)
    torch.testing.assert_close(ours, FUNCTIONS[name](*args))


def test_it_is_one_kernel_or_two_when_split(kernel_device):
    args, fused = inputs(kernel_device), reductions.fuse(layer_norm)
    assert len(reductions.explain(fused, *args).kernels) == 1
    with forcing.forced("split"):
        assert len(reductions.explain(fused, *args).kernels) == 2


@pytest.mark.parametrize(("points", "centroids", "width"), [(70, 40, 3), (5, 5, 5), (9, 4, 1)])
def test_nearest_centroid(kernel_device, form, points, centroids, width):
    def nearest(x, c):
        return (x[:, None] - c).square().sum(-1).argmin(-1)

    x, c = (torch.randint(4, (n, width), device=kernel_device).float() for n in (points, centroids))
    assert_equal(on_kernel(reductions.fuse(nearest), x, c), nearest(x, c))


def test_an_index_is_logical_and_sees_torchs_rounding(kernel_device):
    x = torch.tensor([[1, 0], [-1, 0.5]], device=kernel_device)
    assert on_kernel(reductions.fuse(lambda x: (x.t() + 0.5).argmin()), x) == 1
    # In bf16 both sums are 256, so they tie.
    x = torch.tensor([0.25, 0.5], device=kernel_device, dtype=torch.bfloat16)
    assert on_kernel(reductions.fuse(lambda x: (x + 256).argmax()), x) == 0


def test_integers_wrap_and_promote_as_in_torch(kernel_device):
    def function(a, b):
        return (a * a + 100) // b, (a % b) ** 2 > 2.5, ~a & b, a / 2

    a = torch.arange(-128, 127, 5, device=kernel_device, dtype=torch.int8)
    b = torch.tensor([[-7], [3]], device=kernel_device, dtype=torch.int8)
    a = a.expand(2, -1)
    assert_equal(on_kernel(reductions.fuse(function), a, b), function(a, b))


def test_views_of_inputs_and_of_computed_values(kernel_device):
    def function(x):
        grouped = (x.flatten(1)[:, 2:] * 2).view(3, 2, 11).transpose(1, 2)
        return (grouped[:, ::2, 1] + torch.arange(6, device=x.device)).sum(1) * torch.tensor(2.0)

    x = torch.randn(3, 4, 6, device=kernel_device)
    torch.testing.assert_close(on_kernel(reductions.fuse(function), x), function(x))


def test_an_expanded_input_gets_a_gradient_for_each_copy(kernel_device):
    x = torch.randn(3, 1, device=kernel_device).expand(3, 4).requires_grad_()
    y = torch.randn(3, 4, device=kernel_device)
    on_kernel(reductions.fuse(lambda x, y: (x * y).sum(1)), x, y).sum().backward()
    assert_equal(x.grad, y)


def test_another_scalar_gives_its_own_result_from_the_same_kernel(kernel_device):
    fused = reductions.fuse(lambda x, *, heat: (x / heat).softmax(-1))
    x = inputs(kernel_device)[0]
    for heat in (0.7, 1.3):
        torch.testing.assert_close(on_kernel(fused, x, heat=heat), (x / heat).softmax(-1))
    assert len({reductions.explain(fused, x, heat=heat).source for heat in (0.7, 1.3)}) == 1


def test_second_derivatives(kernel_device):
    args = inputs(kernel_device, 2, 3, torch.float64, grad=True)
    fused = reductions.fuse(layer_norm)
    on_kernel(fused, *args)
    assert torch.autograd.gradcheck(fused, args, fast_mode=True)
    assert torch.autograd.gradgradcheck(fused, args, fast_mode=True)


def test_it_follows_autocast_and_inference_mode(kernel_device):
    def function(x):
        return (x + 1).prod(-1)

    x, fused = inputs(kernel_device, width=4, dtype=torch.bfloat16)[0], reductions.fuse(function)
    autocast = torch.autocast(kernel_device.type, torch.bfloat16)
    for context in (contextlib.nullcontext(), autocast, torch.inference_mode()):
        with context:
            torch.testing.assert_close(on_kernel(fused, x), function(x), rtol=0.03, atol=1e-3)


WEIGHT = torch.ones(4)


@pytest.mark.parametrize(
    ("function", "message"),
    [
        (lambda x: x @ x.t(), "cannot fuse mm"),
        (lambda x: x.lgamma().sum(1), "cannot fuse lgamma"),
        (lambda x: x.softmax(0) + x.softmax(1), "cannot fuse _softmax over dims"),
        (lambda x: x.add_(1), "cannot fuse add_: it writes to an input"),
        (lambda x: x if x.sum() > 0 else -x, "cannot fuse _local_scalar_dense"),
        (lambda x: (x * WEIGHT).sum(1), "cannot fuse mul: it uses a tensor from outside"),
        (lambda x: (x + 1).flatten()[1:].sum(), "merges dims"),
        (lambda x: torch.rand_like(x).sum(), "cannot fuse rand_like"),
        (lambda x: (x + 1, x[0] + 1), "outputs of shapes"),
        (lambda x: 3, "must return a tensor"),
    ],
)
def test_what_cannot_be_fused_is_named_on_any_route(function, message):
    x = torch.ones(3, 4)
    with pytest.raises(reductions.NotFusable, match=message):
        reductions.fuse(function)(x)
    assert_equal(x, torch.ones(3, 4))


def test_a_name_cannot_inject_code(kernel_device):
    def function(x):
        return x.sum(-1)

    function.__name__ = "x():\n    raise SystemExit  # é"
    x = torch.ones(2, 3, device=kernel_device)
    assert on_kernel(reductions.fuse(function), x).tolist() == [3, 3]


def test_the_cpu_route_is_the_function_itself(monkeypatch):
    monkeypatch.delenv("TRITON_INTERPRET", raising=False)
    fused, args = reductions.fuse(layer_norm), inputs("cpu")
    assert reductions.explain(fused, *args).route == "aten"
    assert_equal(fused(*args), layer_norm(*args))
    with pytest.raises(TypeError, match="takes tensors and scalars, got a dict"):
        fused({}, 1, 2)


def test_a_scaled_softmax_survives_large_logits(kernel_device):
    x = torch.tensor([[3e12, 1e12, -7e11], [-1e30, -1e30, -1e30]], device=kernel_device)
    found = on_kernel(reductions.fuse(lambda x: (x * 0.3).softmax(-1)), x)
    torch.testing.assert_close(found, (x * 0.3).softmax(-1))


def test_a_chain_may_be_longer_than_pythons_stack(kernel_device):
    def counted(x, times):
        for _ in range(times):
            x = x + 1
        return x.amax(-1)

    x, times = torch.zeros(2, 3, device=kernel_device), sys.getrecursionlimit()
    assert on_kernel(reductions.fuse(counted), x, times).tolist() == [times] * 2
