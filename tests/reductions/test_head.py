"""`linear_cross_entropy` and `linear_log_probs`, against all the logits in float64."""

import gc

import pytest
import torch
import torch.nn.functional as F
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils.checkpoint import checkpoint

from tests.reductions.checks import assert_as_accurate, on_kernel
from tests.reductions.heads import cross_entropy, gradients, log_probs, problem
from truefold import compat, reductions
from truefold.compat.torch_internals import matmul
from truefold.kernelgen.tiling import forcing
from truefold.reductions import linear_cross_entropy, linear_log_probs
from truefold.reductions.losses.head import chunking, executors
from truefold.reductions.losses.head.sweeps import Sweeps

needs_operators = pytest.mark.skipif(
    not compat.features().custom_ops, reason="this torch has no custom operators"
)


@pytest.fixture(params=["kernels", "aten"])
def device(request, monkeypatch):
    """A device for each route, with the other route taken away."""
    if request.param == "aten":
        monkeypatch.delattr(executors, "by_kernel")
        monkeypatch.setattr(executors, "_ELEMENTS_IN_TORCH", 100)
        return torch.device("cpu")
    monkeypatch.delattr(executors, "by_torch")
    return request.getfixturevalue("kernel_device")


def compare(ours, theirs, x, w, target, scratch=2000, **options):
    leaves = [x, w, options.get("linear_bias")]
    found = ours(x, w, target, max_scratch_bytes=scratch, **options)
    expected = theirs(x, w, target, **options)
    torch.testing.assert_close(gradients(found, leaves), gradients(expected, leaves))


@pytest.mark.parametrize("reduction", ["mean", "sum", "none"])
@pytest.mark.parametrize("everything", [False, True])
def test_cross_entropy(device, reduction, everything):
    x, w, target, bias, weight = problem(device)
    more = {
        "linear_bias": bias,
        "weight": weight,
        "label_smoothing": 0.1,
        "softcap": 3.0,
        "z_loss": 0.02,
    }
    more = more if everything else {}
    compare(linear_cross_entropy, cross_entropy, x, w, target, reduction=reduction, **more)


@pytest.mark.parametrize("entropy", [False, True])
def test_log_probs(device, entropy):
    x, w, target, bias, _ = problem(device)
    options = {"linear_bias": bias, "temperature": 0.7, "softcap": 5.0, "entropy": entropy}
    compare(linear_log_probs, log_probs, x, w, target, **options)


def test_masked_classes_have_no_entropy(device):
    x, w, target, bias, _ = problem(device)
    target = target.clamp(max=29)
    masked = torch.cat([bias[:30], torch.full_like(bias[30:], -torch.inf)])
    ours = linear_log_probs(x, w, target, linear_bias=masked, entropy=True)
    theirs = log_probs(x, w[:30], target, linear_bias=bias[:30], entropy=True)
    torch.testing.assert_close(gradients(ours, [x, w, bias]), gradients(theirs, [x, w, bias]))


@pytest.mark.parametrize("schedule", ["persistent", "looped", "split"])
def test_every_schedule_overwrites_safely(kernel_device, form, schedule):
    x, w, target, *_ = problem(kernel_device, (3,))
    with forcing.forced(schedule):
        ours = on_kernel(linear_cross_entropy, x, w, target, reduction="sum", schedule=schedule)
        found = gradients(ours, [x, w])
    torch.testing.assert_close(found, gradients(cross_entropy(x, w, target, "sum"), [x, w]))


def test_strides_one_token_and_tied_weights():
    x, w, target, *_ = problem("cpu")
    transposed = w.detach().t().contiguous().t().requires_grad_()
    compare(linear_cross_entropy, cross_entropy, x[:, :-1], transposed, target[:, 1:])
    compare(linear_cross_entropy, cross_entropy, x[0, 0], w, target[0, 0], reduction="none")
    compare(linear_cross_entropy, cross_entropy, w[target.clamp(min=0)], w, target)
    compare(linear_cross_entropy, cross_entropy, x, w[:1], target.clamp(max=0), scratch=1)


def test_ignored_tokens_that_stay_in_the_products(device):
    """As they do when the targets are on a GPU."""
    from truefold.reductions.losses.head import passes
    from truefold.reductions.losses.head.problem import Head, Settings

    x, w, target, *_ = problem(device, (9,))
    settings = Settings(x.dtype, 2000, "mean", z_loss=0.1)
    ours = passes.run(Head(x, w, None, target, None), settings)
    theirs = cross_entropy(x, w, target, z_loss=0.1)
    torch.testing.assert_close(gradients(ours, [x, w]), gradients(theirs, [x, w]))


def test_autocast_keeps_fp32_gradients_and_the_loss_of_bf16_logits(device):
    x, w, target, *_ = problem(device, dtype=torch.float32)
    with torch.autocast(device.type, torch.bfloat16):
        ours = linear_cross_entropy(x, w, target, max_scratch_bytes=1000)
        theirs = cross_entropy(x, w, target)
    torch.testing.assert_close(ours, theirs)
    found = [gradients(loss, [x, w]) for loss in (ours, theirs)]
    assert_as_accurate(*found, exactly(cross_entropy, x, w, target, 0.75))


def test_nothing_counted(device):
    x, w, target, *_ = problem(device)
    loss, *found = gradients(linear_cross_entropy(x, w, torch.full_like(target, -100)), [x, w])
    assert loss.isnan()
    assert not any(each.any() for each in found)


class Products(TorchDispatchMode):
    """Counts multiplications in matrix products."""

    count = 0

    def __torch_dispatch__(self, operator, types, args=(), kwargs=None):
        if "mm" in operator.__name__:
            self.count += args[-2].numel() * args[-1].shape[1]
        return operator(*args, **(kwargs or {}))


@pytest.mark.parametrize(
    ("function", "trained", "products"),
    [
        (linear_cross_entropy, "", 1),
        (linear_cross_entropy, "x", 2),
        (linear_cross_entropy, "w", 2),
        (linear_cross_entropy, "xw", 3),
        (linear_log_probs, "x", 2),
        (linear_log_probs, "xw", 4),
    ],
)
def test_no_product_for_frozen_tensors_or_ignored_tokens(monkeypatch, function, trained, products):
    monkeypatch.setattr("truefold.compat.torch_internals.dispatch.is_intercepted", lambda: False)
    x, w, target, *_ = problem("cpu")
    x.requires_grad_("x" in trained), w.requires_grad_("w" in trained)
    with Products() as counter:
        loss = function(x, w, target, max_scratch_bytes=2000).sum()
        if trained:
            loss.backward()
    assert counter.count == products * (target >= 0).sum() * w.numel()


def exactly(function, x, w, target, scale, **options):
    x, w = (each.detach().double().requires_grad_() for each in (x, w))
    return gradients(function(x, w, target, **options), [x, w], scale)


def assert_weight_is_accurate(ours, theirs, exact):
    """An element is rounded three times at most: for two chunks, and for the upstream gradient."""
    assert_as_accurate(ours, theirs, exact, ulps=1.5)
    assert (ours - exact).norm() < 2 * (theirs - exact).norm()


@pytest.mark.parametrize(
    ("classes", "scratch"), [(256, 150_000), (4096, 4_200_000)], ids=["fp32 sums", "blocks"]
)
def test_an_upstream_gradient_that_only_we_round(classes, scratch):
    """Eager's error is then the least, since 0.75 / 1024 is exact."""
    x, w, target, *_ = problem("cpu", (1024,), classes, 32, torch.bfloat16, 0.3)
    target = target.clamp(min=0)
    ours = gradients(linear_cross_entropy(x, w, target, max_scratch_bytes=scratch), [w], 0.75)
    theirs = gradients(cross_entropy(x, w, target), [w], 0.75)
    assert_weight_is_accurate(ours[1], theirs[1], exactly(cross_entropy, x, w, target, 0.75)[2])


@pytest.mark.parametrize("fp32_output", [True, False])
@pytest.mark.parametrize("scratch", [16_000, 60_000, 600_000, 10**9])
def test_many_chunks_lose_no_bits(monkeypatch, scratch, fp32_output):
    """The limits leave some classes to be computed again, then none, then two chunks, then one."""
    monkeypatch.setattr(matmul, "has_fp32_output", lambda device: fp32_output)
    x, w, target, *_ = problem("cpu", (700,), 603, 16, torch.bfloat16, spread=0.3)
    ours = linear_cross_entropy(x, w, target, max_scratch_bytes=scratch)
    theirs, exact = cross_entropy(x, w, target), exactly(cross_entropy, x, w, target, 1 / 3)
    found = [gradients(loss, [x, w], 1 / 3) for loss in (ours, theirs)]
    assert_as_accurate(found[0], [found[1][0].to(x.dtype), *found[1][1:]], exact, ulps=0.5)
    errors = [(each[2].double() - exact[2]).norm() for each in found]
    assert errors[0] < 2 * errors[1]


@pytest.mark.parametrize(
    ("ours", "theirs", "options", "scratch", "products"),
    [
        (linear_cross_entropy, cross_entropy, {}, 28_000, (3, 3)),
        (linear_cross_entropy, cross_entropy, {"label_smoothing": 0.1}, 23_400, (3.01, 3.5)),
        (linear_log_probs, log_probs, {"entropy": True}, 23_400, (4, 4)),
    ],
    ids=["held", "partly computed twice", "statistics known"],
)
def test_a_first_chunk_in_blocks(monkeypatch, device, ours, theirs, options, scratch, products):
    x, w, target, bias, weight = problem(device, (56,), 301, 16, torch.bfloat16)
    target, firsts, counted = target.clamp(min=0), [], []
    options = options | ({"weight": weight.float()} if "label_smoothing" in options else {})
    in_blocks, logits = Sweeps._in_blocks, Sweeps._logits
    monkeypatch.setattr(Sweeps, "_in_blocks", lambda *a: firsts.append(a[1]) or in_blocks(*a))
    monkeypatch.setattr(Sweeps, "_logits", lambda *a: counted.append(logits(*a)) or counted[-1])

    def results(function, x, w, bias, **more):
        return gradients(function(x, w, target, linear_bias=bias, **more), [x, w, bias], 1 / 3)

    found = results(ours, x, w, bias, max_scratch_bytes=scratch, **options)
    expected = results(theirs, x, w, bias, **options)
    wide = {name: v.double() if name == "weight" else v for name, v in options.items()}
    exact = results(theirs, *(t.detach().double().requires_grad_() for t in (x, w, bias)), **wide)
    assert len(firsts) == 1
    assert products[0] <= 2 + sum(map(torch.numel, counted)) / (56 * 301) <= products[1]
    expected[0] = expected[0].to(found[0].dtype)
    assert_as_accurate(found, expected, exact, ulps=1)


def test_blocks_that_are_masked_whole_merge_with_each_other():
    x, w, target, bias, _ = problem("cpu", (56,), 301, 16, torch.bfloat16)
    bias, target = bias.detach().index_fill(0, torch.arange(30, 301), -torch.inf), target % 30
    found = linear_cross_entropy(x, w, target, linear_bias=bias, max_scratch_bytes=23_400)
    assert torch.allclose(
        found.float(), cross_entropy(x, w, target, linear_bias=bias).float(), 0.01
    )


@pytest.mark.gpu
def test_the_statistics_of_many_blocks_stay_within_the_scratch():
    x, w = (torch.randn(n, 2048, device="cuda").bfloat16().requires_grad_() for n in (8192, 128256))
    target = torch.randint(128256, (8192,), device="cuda")
    for _ in range(2):  # The first call makes cuBLAS's workspace.
        gc.collect()
        torch.cuda.reset_peak_memory_stats()
        loss = linear_cross_entropy(x, w, target, max_scratch_bytes=10**8)
        found = torch.autograd.grad(loss, [x, w])
        extra = torch.cuda.max_memory_allocated() - torch.cuda.memory_allocated()
        del found
    assert extra <= 10**8 + (1 << 20)  # The allocator rounds a large block up.


@pytest.mark.parametrize("counted", [700, 724, 1000])
@pytest.mark.parametrize(("scratch", "most"), [(10**9, 1.3), (4_500_000, 2)], ids=["one", "two"])
def test_a_mean_is_not_rounded_twice(counted, scratch, most):
    """In one chunk or two. A count whose reciprocal rounds well makes eager's error the least."""
    x, w, target, *_ = problem("cpu", (1024,), 4096, 32, torch.bfloat16, spread=0.3)
    target = target.clamp(min=0).masked_fill(torch.arange(1024) >= counted, -100)
    losses = (
        linear_cross_entropy(x, w, target, max_scratch_bytes=scratch),
        cross_entropy(x, w, target),
    )
    exact = exactly(cross_entropy, x, w, target, 1.0)[2]
    ours, theirs = ((torch.autograd.grad(each, w)[0] - exact).abs().max() for each in losses)
    assert ours <= most * theirs


@pytest.mark.parametrize("master", [torch.float32, torch.float16])
def test_fp16_with_a_loss_scale(kernel_device, master):
    """Unscaled, a probability over the number of tokens would underflow."""
    x, w, target, *_ = problem(kernel_device, (12,), 2000, 8, torch.float16, spread=2.5)
    x, w = (each.detach().to(master).requires_grad_() for each in (x, w))
    with torch.autocast(kernel_device.type, torch.float16):
        ours, theirs = on_kernel(linear_cross_entropy, x, w, target), cross_entropy(x, w, target)
    found = [gradients(loss, [x, w], 1024.0) for loss in (ours, theirs)]
    exact = exactly(cross_entropy, x, w, target, 1024.0)
    assert_as_accurate(*found, exact, ulps=1)
    rare = exact[2].abs().amax(1).argsort()[100:600]
    errors = [(each[2][rare] - exact[2][rare]).norm() for each in found]
    assert errors[0] <= 2 * errors[1]


@pytest.mark.parametrize("tokens", [1, 4096, 8192, 10**5, 10**6])
@pytest.mark.parametrize(("width", "classes"), [(768, 50257), (2048, 128256), (8192, 262144)])
@pytest.mark.parametrize("scratch", [10**8, 10**9])
def test_chunks_fit_the_scratch(tokens, width, classes, scratch):
    plan = chunking.plan(tokens, width, classes, item_bytes=2, scratch=scratch, held=0, sums=True)
    logits, first = plan.tokens * chunking.padded(classes) * 2, plan.first
    has_sums = 2 * plan.tokens < tokens and not first
    assert logits + has_sums * (plan.summed - plan.borrowed) * width * 4 <= scratch
    if first:
        assert first.tokens + plan.tokens == tokens
        assert first.tokens * (first.classes * 2 + width * 4) <= logits
        assert first.tokens * first.lent <= (classes - first.lent) * width
    assert tokens * chunking.padded(plan.classes) * 2 <= scratch
    assert 2 * plan.borrowed <= classes


def test_backward_twice_second_derivatives_and_checkpoints():
    x, w, target, *_ = problem("cpu", (3,), 5, 2)
    loss = linear_cross_entropy(x, w, target)
    loss /= 2
    first = torch.autograd.grad(loss, [x, w], retain_graph=True)
    torch.testing.assert_close(torch.autograd.grad(loss, [x, w]), first)
    loss = checkpoint(linear_cross_entropy, x, w, target, use_reentrant=False) / 2
    torch.testing.assert_close(torch.autograd.grad(loss, [x, w]), first)
    assert torch.autograd.gradgradcheck(
        lambda x, w: linear_log_probs(x, w, target, entropy=True, softcap=2.0), (x, w)
    )
    assert torch.autograd.gradcheck(
        lambda x, w: linear_cross_entropy(x, w, target), (x, w), check_batched_grad=True
    )


def test_what_is_left_to_torch():
    x, w, target, *_ = problem("cpu", (4,))
    probabilities = torch.rand(4, len(w), dtype=x.dtype).softmax(1)
    assert "probabilities" in reductions.explain(linear_cross_entropy, x, w, probabilities).reason
    expected = F.cross_entropy(x @ w.t(), probabilities)
    torch.testing.assert_close(linear_cross_entropy(x, w, probabilities), expected)
    planes, labels = w[:36].view(12, 3, -1), target[:, None].expand(4, 3) % 12
    expected = F.cross_entropy(torch.einsum("nd,ckd->nck", x, planes), labels, reduction="none")
    torch.testing.assert_close(linear_cross_entropy(x, planes, labels, reduction="none"), expected)
    assert linear_log_probs(x[:0], w, target[:0]).shape == (0,)
    found = torch.func.grad(linear_cross_entropy)(x, w, target)
    torch.testing.assert_close(found, torch.autograd.grad(cross_entropy(x, w, target), x)[0])


@pytest.mark.parametrize(
    ("change", "error", "message"),
    [
        ({"reduction": "max"}, ValueError, "max is not a valid"),
        ({"label_smoothing": 1.5}, RuntimeError, "Got: 1.5"),
        ({"softcap": 0}, ValueError, "softcap must be positive"),
        ({"z_loss": -1.0}, ValueError, "got -1.0"),
        ({"max_scratch_bytes": 0}, ValueError, "max_scratch_bytes"),
        ({"linear_bias": torch.ones(3)}, RuntimeError, r"linear_bias shape \(5,\)"),
        ({"linear_weight": torch.ones(5, 3)}, RuntimeError, "got 4 and 3"),
        ({"linear_weight": torch.ones(5, 4).double()}, RuntimeError, "float64"),
        ({"target": torch.tensor([0, 5])}, IndexError, "Target 5 is out of bounds"),
        ({"target": torch.tensor([0])}, ValueError, r"shape \(2,\)"),
        ({"target": [0, 1]}, TypeError, "target must be a tensor"),
    ],
)
def test_bad_arguments(change, error, message):
    good = {
        "input": torch.ones(2, 4),
        "linear_weight": torch.ones(5, 4),
        "target": torch.tensor([0, 1]),
    }
    with pytest.raises(error, match=message):
        linear_cross_entropy(**good | change)


@needs_operators
@pytest.mark.parametrize("dynamic", [False, True])
def test_compiled(dynamic):
    def step(x, w, target, bias):
        loss = linear_cross_entropy(x, w, target, linear_bias=bias, z_loss=0.1)
        chosen, entropy = linear_log_probs(x, w, target, temperature=2.0, entropy=True)
        return loss, chosen + entropy, linear_log_probs(x, w, target)

    graphs = []

    def backend(graph, inputs):
        graphs.append(str(graph.graph))
        return torch._dynamo.lookup_backend("aot_eager")(graph, inputs)

    torch._dynamo.reset()
    compiled = torch.compile(step, backend=backend, fullgraph=True, dynamic=dynamic)
    for leading in [(2, 5), (3, 7)][: 1 + dynamic]:
        x, w, target, bias, _ = problem("cpu", leading)
        found, expected = (
            gradients(f(x, w, target, bias), [x, w, bias], retain=False) for f in (compiled, step)
        )
        torch.testing.assert_close(found, expected)
        # Dynamo may trace twice for the first call, and must not for another size.
        assert {graph.count("truefold.head") for graph in graphs} == (
            {3} if leading == (2, 5) else set()
        )
        graphs.clear()


@needs_operators
def test_a_graph_pass_may_insert_the_public_function():
    from functorch.compile import aot_function, nop

    x, w, target, *_ = problem("cpu")
    graphs = []
    keep = lambda graph, inputs: graphs.append(graph) or nop(graph, inputs)  # noqa: E731
    loss = aot_function(linear_cross_entropy, keep)(x, w, target)
    expected = cross_entropy(x, w, target)
    torch.testing.assert_close(gradients(loss, [x, w]), gradients(expected, [x, w]))
    assert "truefold.head" in graphs[0].code
    assert not any("mm" in graph.code for graph in graphs)


@pytest.mark.gpu
@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16])
@pytest.mark.parametrize("autocast", [False, True])
@pytest.mark.parametrize(
    ("ours", "theirs"), [(linear_cross_entropy, cross_entropy), (linear_log_probs, log_probs)]
)
def test_at_full_size(ours, theirs, autocast, dtype):
    x, w, target, *_ = problem("cuda", (3000,), 50257, 512, dtype)
    if autocast:
        x, w = (each.detach().float().requires_grad_() for each in (x, w))
    scale, scratch = 1000.0 if ours is linear_cross_entropy else 1.0, 80_000_000 * (1 + autocast)
    # The cache would keep the plain layer's copy of the weight, which would count as scratch.
    with torch.autocast("cuda", dtype, enabled=autocast, cache_enabled=False):
        expected = gradients(theirs(x, w, target), [x, w], scale)
        gc.collect()  # Another test's garbage, freed meanwhile, would count as scratch too.
        torch.cuda.reset_peak_memory_stats()
        found = gradients(on_kernel(ours, x, w, target, max_scratch_bytes=scratch), [x, w], scale)
    assert torch.cuda.max_memory_allocated() - torch.cuda.memory_allocated() < 1.05 * scratch
    expected[0] = expected[0].to(found[0].dtype)
    exact = exactly(theirs, x, w, target, scale)
    assert_as_accurate(found[:2], expected[:2], exact[:2], ulps=0.5)
    assert_weight_is_accurate(found[2], expected[2], exact[2])


@pytest.mark.gpu
def test_a_cuda_graph_sees_new_targets_and_nothing_waits():
    x, w, target, *_ = problem("cuda", (300,), 1001, 64, torch.float32)
    step = lambda target: linear_cross_entropy(x, w, target, max_scratch_bytes=10**6)  # noqa: E731
    side, on_host = torch.cuda.Stream(), target.cpu()
    side.wait_stream(torch.cuda.current_stream())
    torch.cuda.set_sync_debug_mode("error")
    try:
        with torch.cuda.stream(side):
            skipping = torch.autograd.grad(step(on_host), [x, w])
            whole = torch.autograd.grad(step(target), [x, w])
    finally:
        torch.cuda.set_sync_debug_mode("default")
    torch.cuda.synchronize()
    torch.testing.assert_close(skipping, whole)
    with torch.cuda.graph(graph := torch.cuda.CUDAGraph()):
        found = torch.autograd.grad(step(target), [x, w])
    target.copy_(target.roll(1))
    graph.replay()
    torch.testing.assert_close(found, torch.autograd.grad(cross_entropy(x, w, target), [x, w]))
    target[0] = len(w)
    assert step(target).isnan()
