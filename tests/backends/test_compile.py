"""torch.compile with the truefold backend, on small functions."""

import gc
import warnings
import weakref
from pathlib import Path

import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.nn.attention import SDPBackend, sdpa_kernel
from torch.utils.checkpoint import checkpoint

from tests.backends.compiling import assert_same, both_passes, compiled, fused, left, notes
from tests.harness.process import run_python
from truefold import backends, frameguard
from truefold.backends.compiler import dynamo
from truefold.backends.compiler.jit import kernels
from truefold.backends.compiler.jit.passes import cleanup, products
from truefold.compat.bound_plan import BoundPlan
from truefold.compat.torch_internals.calls import aten_calls

WIDTH = 8


@pytest.fixture(autouse=True)
def launched(monkeypatch):
    """Gets an item for each launch of our kernels."""
    calls, run = [], BoundPlan.run
    monkeypatch.setattr(BoundPlan, "run", lambda *args: calls.append(run(*args)))
    torch.compiler.reset()
    return calls


@pytest.fixture
def operands(monkeypatch):
    """Gives the tensors of each ATen call whose name holds a word, since it was last asked."""
    calls, caller = [], aten_calls.caller

    def spy(operator):
        def call(*args, **kwargs):
            tensors = [x for x in (*args, *kwargs.values()) if isinstance(x, torch.Tensor)]
            calls.append((str(operator), tensors))
            return caller(operator)(*args, **kwargs)

        return call

    def take(word, function, *args):
        calls.clear()
        both_passes(function, *args)
        return [tensors for name, tensors in calls if word in name]

    monkeypatch.setattr(aten_calls, "caller", spy)
    return take


class Block(nn.Module):
    def __init__(self):
        super().__init__()
        self.norm, self.linear = nn.LayerNorm(WIDTH), nn.Linear(WIDTH, WIDTH)
        self.register_buffer("seen", torch.zeros(WIDTH))

    def forward(self, x, counts):
        self.seen.add_(x.detach().sum(0))
        counts[0].mul_(2)
        hidden = F.gelu(self.linear(self.norm(x))) * torch.tensor(0.5) + x
        return hidden.softmax(-1).t() / x.shape[0]


def test_compile_forward_and_backward_with_dynamic_sizes_and_updates(kernel_device, launched):
    models = []
    for _ in range(2):
        torch.manual_seed(0)
        models.append(Block().to(kernel_device))
    compiled = torch.compile(models[0], backend=dynamo.backend, dynamic=True, fullgraph=True)
    for index, batch in enumerate((3, 5, 20)):
        x, results = torch.randn(batch, WIDTH, device=kernel_device), []
        for function, model in zip((compiled, models[1]), models, strict=True):
            leaf, counts = x.clone().requires_grad_(), torch.ones(2, 7, device=kernel_device)
            launched.clear()
            with torch.compiler.set_stance("fail_on_recompile" if index else "default"):
                y = function(leaf, counts)
            forward = len(launched)
            (y * x.t()).sum().backward()
            assert (0 < forward < len(launched)) == (function is compiled)
            gradients = [each.grad for each in (leaf, *model.parameters())]
            results.append([y, y.stride(), counts, model.seen, gradients])
        torch.testing.assert_close(*results)


@torch.library.custom_op("truefold_test::halve", mutates_args=())
def halve(x: torch.Tensor) -> torch.Tensor:
    return x / 2


halve.register_fake(torch.empty_like)


def _with_a_graph_break(x):
    y = (x.t() + 1).exp()
    torch._dynamo.graph_break()
    return (y.t().view(-1) * 2).relu()


def _under_autocast(x):
    with torch.autocast(x.device.type, torch.bfloat16):
        return ((x @ x.t()).relu() * 2).float().round()


@pytest.mark.parametrize(
    "function",
    [
        lambda x: halve(x + 1).sin() * 2,
        _with_a_graph_break,
        _under_autocast,
        lambda x: (x.flatten() + 1)[4:].as_strided((3,), (1,), 1) + 0,
        lambda x: torch.cond(x.sum() > 0, torch.sin, torch.cos, (x * 2,)) + 1,
        lambda x: (x * 2).unsqueeze(-1).expand(2, 3, 2).contiguous().view(torch.int64) // 3 + 1,
        lambda x: (x + 1).t().as_strided((2, 2), (1, 2)) * 2,
    ],
)
def test_compile_whatever_the_graph_holds(kernel_device, launched, function):
    x = torch.arange(6.0, device=kernel_device).view(2, 3)
    torch.testing.assert_close(torch.compile(function, backend=dynamo.backend)(x), function(x))
    assert launched


def test_a_compiled_graph_that_throws_leaves_no_state_behind(interpreter, launched):
    def function(table, index):
        with torch.no_grad(), torch.autocast("cpu", torch.bfloat16):
            return (table.sin() * 2)[index]

    before = frameguard.snapshot()
    with pytest.raises(IndexError):
        torch.compile(function, backend=dynamo.backend)(torch.ones(3), torch.tensor([7]))
    assert launched and not frameguard.diff(before, frameguard.snapshot())


def test_compile_finds_the_backend_with_no_import(kernel_device, tmp_path):
    tomllib = pytest.importorskip("tomllib", reason="it reads pyproject.toml, from Python 3.11")
    project = tomllib.loads((Path(__file__).parents[2] / "pyproject.toml").read_text())["project"]
    target = project["entry-points"]["torch_dynamo_backends"]["truefold"]
    (metadata := tmp_path / "truefold-0.dist-info").mkdir()
    (metadata / "METADATA").write_text("Name: truefold\nVersion: 0\n")
    (metadata / "entry_points.txt").write_text(f"[torch_dynamo_backends]\ntruefold = {target}\n")
    code = f"""
        import sys, torch
        x = torch.arange(4.0, device="{kernel_device}")
        print(torch.compile(lambda x: (x * 2).sum(), backend="truefold")(x).item())
        print(sys.modules["truefold.compat.routes"]._load.cache_info().currsize)
    """
    assert run_python(code, path=[tmp_path]).split() == ["12.0", "1"]


def test_a_graph_with_no_kernels_warns_once(launched, monkeypatch):
    monkeypatch.delenv("TRITON_INTERPRET", raising=False)
    monkeypatch.setattr(dynamo, "_warned", set())
    x = torch.randn(3, requires_grad=True)
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        compiled(lambda x: (x * 2).sum())(x).backward()
        found = backends.explain(compiled(torch.sin), x)
    assert (
        sum("whole graph to ATen: the tensor is on the CPU" in str(w.message) for w in caught) == 1
    )
    assert x.grad.tolist() == [2, 2, 2] and not launched
    assert "sin: the tensor is on the CPU" in str(found)


@pytest.mark.parametrize("function", [lambda x: x.log_softmax(1), torch.nn.functional.mish])
def test_an_operator_of_floats_refuses_integers_as_in_eager(kernel_device, function):
    with pytest.raises(RuntimeError, match="not implemented"):
        compiled(function)(torch.ones(2, 3, dtype=torch.int32, device=kernel_device))


@pytest.mark.gpu
def test_a_bound_on_the_host_is_refused_as_in_eager():
    with pytest.raises(RuntimeError, match="same device"):
        compiled(lambda x: x.clamp_min(torch.tensor(0.3)) * 2)(torch.ones(3, device="cuda"))


@pytest.mark.parametrize("given", [{"mode": "max-autotune"}, {"options": {"trace": True}}])
def test_unknown_modes_and_options_are_refused(given):
    with pytest.raises(Exception, match=r"the truefold backend .* but got"):
        compiled(torch.sin, **given)(torch.ones(1))


def test_explain_needs_a_compiled_call():
    with pytest.raises(ValueError, match="ran no graph"):
        backends.explain(torch.sin, torch.ones(1))


def test_an_operation_with_no_rule_costs_only_itself(kernel_device):
    x = torch.randn(4, 4, device=kernel_device)
    found = assert_same(lambda x: torch.lgamma(x.exp() + 1).sin() * 2, x)
    assert left(found) == {"lgamma", "digamma"} and fused(found)[:2] == ["exp add", "sin mul"]


def test_inputs_are_read_where_they_lie(kernel_device, launched):
    function = compiled(lambda x, y: (x.as_strided((3,), (1,), 1) + 0, x[:4] * y[1]))
    x = torch.arange(12.0, device=kernel_device)
    raw, product = function(x[5:], x[1:5].expand(2, 4))
    assert raw.tolist() == [1, 2, 3] and product.tolist() == [5, 12, 21, 32] and launched


@pytest.mark.parametrize(
    "function",
    [
        torch.add,
        lambda a, b: a // b,
        lambda a, b: a.div(b, rounding_mode="floor"),
        torch.xlogy,
        lambda a, b: torch.logical_xor(a, b).float(),
        lambda a, b: 2**a,
    ],
)
def test_results_have_eagers_strides(kernel_device, launched, function):
    a, b = torch.rand(2, 3, 4, device=kernel_device) + 1
    a = a.t().contiguous().t()
    got, expected = compiled(lambda a, b: function(a, b))(a, b), function(a, b)
    torch.testing.assert_close(got, expected, check_stride=True)
    assert launched


def test_sizes_that_change_are_not_planned_again(kernel_device, launched, monkeypatch):
    def function(x):
        return (x[:, 2:].sin() * 2).sum(1) + 1

    plans, plan_for = [], kernels.plan_for
    monkeypatch.setattr(kernels, "plan_for", lambda *args: plans.append(args) or plan_for(*args))
    fast = compiled(function, dynamic=True)
    for rows in (5, 6, 7):
        x = torch.randn(rows, 9, device=kernel_device)
        torch.testing.assert_close(fast(x), function(x))
    assert len(launched) == 3 and len(plans) < 3


def test_a_tensor_that_turns_out_empty_is_left_to_aten(kernel_device, launched):
    def function(x):
        return (x[x > 0].sin() * 2).sum()

    with torch._dynamo.config.patch(capture_dynamic_output_shape_ops=True):
        fast = compiled(function)
        for sign in (1, -1):
            launched.clear()
            assert_same(function, torch.arange(1.0, 5, device=kernel_device) * sign, fast=fast)
            assert bool(launched) == (sign == 1)


def test_a_saved_tensor_is_freed_at_its_last_use(kernel_device):
    alive, saved = [], []

    @torch.library.custom_op("truefold_test::probe", mutates_args=())
    def probe(x: torch.Tensor) -> torch.Tensor:
        alive.append(sum(each() is not None for each in saved))
        return x.clone()

    probe.register_fake(torch.empty_like)
    probe.register_autograd(lambda ctx, grad: probe(grad))

    def function(x, weight):
        for _ in range(3):
            x = (probe(x) @ weight).sin()
        return x.sum()

    x, weight = torch.randn(2, 4, 4, device=kernel_device)
    loss = compiled(function)(x.clone().requires_grad_(), weight)
    saved += [
        weakref.ref(x.untyped_storage())
        for x in loss.grad_fn.saved_tensors
        if x.data_ptr() != weight.data_ptr()
    ]
    alive.clear()
    loss.backward()
    assert len(saved) == 3 and alive == [2, 1, 0]


def test_compiling_keeps_no_tensor_of_the_first_step(kernel_device):
    def function(x, weight):
        y = (x @ weight).sin()  # The backward pass's slices cannot all share a kernel.
        return y[:3].exp().sum() * y[1:, :2].cos().softmax(0)

    x, weight = torch.randn(4, 6, device=kernel_device), torch.randn(6, 5, device=kernel_device)
    gc.disable()
    try:
        loss = compiled(function)(x, weight.requires_grad_()).sum()
        with torch.autograd.set_multithreading_enabled(False):  # A GPU's thread lets go later.
            (grad,) = torch.autograd.grad(loss, weight)
        storage = weakref.ref(grad.untyped_storage())
        del grad
        assert storage() is None
    finally:
        gc.enable()


def test_dropout_saves_no_mask_and_follows_the_seed(kernel_device, launched):
    function = compiled(lambda x: (F.dropout(x, 0.25), F.dropout(x, 0.25)))
    x = torch.ones(64, 64, device=kernel_device, requires_grad=True)
    torch.manual_seed(0)
    first, second = function(x)
    assert [each.numel() for each in first.grad_fn.saved_tensors] == [1, 1] and len(launched) == 1
    assert first.unique().tolist() == pytest.approx([0, 4 / 3])
    assert (first == 0).float().mean().item() == pytest.approx(1 / 4, abs=0.03)
    assert (first + second == 0).float().mean().item() == pytest.approx(1 / 16, abs=0.02)
    assert torch.equal(torch.autograd.grad(first.sum(), x)[0], first)
    assert not torch.equal(function(x)[0], first)
    torch.manual_seed(0)
    with torch.no_grad():
        assert torch.equal(function(x)[1], second)


@pytest.mark.parametrize("where", ["inside", "around", "around, reentrant"])
def test_dropout_repeats_under_checkpointing(kernel_device, launched, where):
    def block(x):
        return F.dropout(x @ torch.eye(WIDTH, device=x.device), 0.5).square()

    x = torch.ones(WIDTH, WIDTH, device=kernel_device, requires_grad=True)
    if where == "inside":
        y = compiled(lambda x: checkpoint(block, x, use_reentrant=False))(x)
    else:
        y = checkpoint(compiled(block), x, use_reentrant="reentrant" in where)
    y.sum().backward()
    assert torch.equal(x.grad, 2 * y) and 0 < y.count_nonzero() < y.numel() and len(launched) > 1


def _loss(logits, target, **options):
    return F.cross_entropy(logits.reshape(-1, logits.shape[-1]), target.flatten(), **options)


HEADS = {
    "shifted": lambda z, t: _loss(z.double()[..., :-1, :].contiguous(), t[:, 1:], reduction="none"),
    "capped": lambda z, t: _loss(torch.tanh(z / 3) * 3, t, label_smoothing=0.1, ignore_index=2),
    "scaled": lambda z, t: F.cross_entropy((0.5 * z).transpose(1, 2), t, reduction="sum"),
    "returned": lambda z, t: (_loss(z, t), z),
    "read": lambda z, t: _loss(z, t) + z.logsumexp(-1).mean(),
    "changed": lambda z, t: _loss(z.add_(z[..., :1].clone()), t, weight=z.new_ones(20).cumsum(0)),
    "cut": lambda z, t: _loss(z[..., 1:], t),
}


@pytest.mark.parametrize("name", HEADS)
def test_a_head_fuses_unless_its_logits_are_needed(kernel_device, name):
    x, weight, bias = (torch.randn(s, device=kernel_device) for s in ((2, 3, 4), (20, 4), (20,)))
    target = torch.tensor([[2, 0, 18], [5, 2, 7]], device=kernel_device)
    found = assert_same(lambda *args: HEADS[name](F.linear(*args), target), x, weight, bias)
    assert ("truefold::head" in left(found)) == (name in ("shifted", "capped", "scaled"))
    reasons = {"returned": "returns them", "read": "logsumexp reads them too"}
    assert reasons.get(name, "") in notes(found)


def test_a_head_keeps_the_types_and_values_that_its_linear_layer_saw(kernel_device):
    def function(x, weight, target):
        hidden = x * 2
        with torch.autocast(x.device.type, torch.bfloat16):
            logits = hidden @ weight
        if not torch.is_grad_enabled():
            hidden.zero_()
        return F.cross_entropy(logits.float(), target)

    x, weight = torch.randn(6, 4, device=kernel_device), torch.randn(4, 20, device=kernel_device)
    target = torch.arange(6, device=kernel_device)
    assert "truefold::head" in left(assert_same(function, x, weight, target, tolerance=0.03))
    with torch.no_grad():
        got = compiled(function)(x, weight, target)
        torch.testing.assert_close(got, function(x, weight, target), rtol=0.01, atol=0)


def _attention(x, mask):
    for _ in range(2):
        x = F.scaled_dot_product_attention(x, x, x, mask)
    return x.sin()


@pytest.mark.parametrize(
    ("make", "note"),
    [
        (lambda at: at[:, None] >= at, "a causal mask is dropped"),
        (lambda at: (at[:, None] >= 0).expand(4, 4), "an empty mask is dropped"),
        (lambda at: at[:, None] + 1 >= at, ""),
    ],
)
def test_a_constant_mask_is_dropped_only_if_a_flag_says_the_same(kernel_device, make, note):
    x = torch.randn(2, 2, 4, 8, device=kernel_device)
    found = assert_same(lambda x: _attention(x, make(torch.arange(4, device=x.device))), x)
    assert notes(found) == note and "bmm" not in left(found)


def test_attention_on_another_kernel_than_eagers_has_its_strides(kernel_device):
    def function(x):
        query, key = x.transpose(1, 2), x.permute(0, 3, 1, 2)  # Eager takes the math path.
        return F.scaled_dot_product_attention(query, key, key).view(16, 4, 8).sin()

    found = assert_same(function, torch.randn(2, 4, 8, 8, device=kernel_device))
    assert "bmm" not in left(found)


def test_a_mask_from_the_inputs_is_looked_at_in_each_call(kernel_device, operands):
    x = torch.randn(2, 2, 4, 8, device=kernel_device)
    full, fast = torch.ones(4, 4, dtype=torch.bool, device=kernel_device), compiled(_attention)
    for mask, is_needed in ((full.tril(), False), (full, False), (full.triu(), True)):
        assert_same(_attention, x, mask, fast=fast)
        calls = operands("attention", fast, x, mask)
        assert [any(y.shape[-2:] == (4, 4) for y in call) for call in calls] == [is_needed] * 4


@pytest.mark.gpu
@pytest.mark.parametrize("kernel", ["CUDNN_ATTENTION", "EFFICIENT_ATTENTION"])
def test_each_attention_kernel_does_without_its_mask(kernel_device, operands, kernel):
    x = torch.randn(2, 4, 100, 64, device=kernel_device, dtype=torch.bfloat16) / 4
    full, fast = torch.ones(100, 100, dtype=torch.bool, device=kernel_device), compiled(_attention)
    with sdpa_kernel(getattr(SDPBackend, kernel)):
        for mask, is_needed in ((full.tril(), False), (full, False), (full.triu(), True)):
            assert_same(_attention, x, mask, fast=fast, tolerance=0.05)
            calls = operands("attention", fast, x, mask)
            given = [any(y.shape[-2:] == (100, 100) for y in call) for call in calls]
            assert given == [is_needed] * 4


def test_odd_products_are_padded(kernel_device, monkeypatch, operands):
    monkeypatch.setattr(products, "MIN_MULTIPLICATIONS", 1)
    shapes = ((16, 12), (21, 12), (21,))
    args = [torch.randn(s, device=kernel_device).bfloat16() for s in shapes]
    calls = operands("mm", compiled(F.linear), *args)
    assert len(calls) == 3 and {n for call in calls for x in call for n in x.shape} == {16, 24}
    assert_same(F.linear, *args, tolerance=0.02)


@pytest.mark.parametrize(
    ("layout", "sizes"), [(torch.contiguous_format, [4]), (torch.channels_last, [4, 6])]
)
def test_convolutions_are_channels_last_and_nobody_can_tell(kernel_device, operands, layout, sizes):
    def function(x, weight):
        hidden = F.conv2d(F.conv2d(x, weight, padding=1).relu() + x, weight)
        return hidden, hidden[:, 1:], hidden.flatten(1).cumsum(1)

    fast, weight = compiled(function), torch.randn(4, 4, 3, 3, device=kernel_device)
    for size in sizes:  # The second has symbolic sizes.
        x = torch.randn(2, 4, size, size, device=kernel_device).contiguous(memory_format=layout)
        with torch.backends.cudnn.flags(enabled=True, allow_tf32=False):
            found = assert_same(function, x, weight, fast=fast, tolerance=1e-2)
        assert any("relu add" in each for each in fused(found))
        calls = operands("convolution", fast, x, weight)
        assert len(calls) == 4 and {y.stride(1) for call in calls for y in call} == {1}


def test_a_float_on_the_cpu_is_brought_to_the_kernels():
    with torch._subclasses.FakeTensorMode():
        x, eps = torch.empty(3, device="meta"), torch.empty((), dtype=torch.float64)
        graph = torch.fx.experimental.proxy_tensor.make_fx(lambda x, e: (x + e) * e)(x, eps).graph
    cleanup.move_scalars(graph, x.device)
    (reader,) = graph.find_nodes(op="placeholder")[1].users
    assert reader.target is cleanup.scalar_on_device and len(reader.users) == 2


@pytest.mark.parametrize("length", [32, 48])
def test_a_norms_backward_pass_reads_its_rows_once(kernel_device, monkeypatch, length):
    def function(x, weight):
        return weight * (x * torch.rsqrt(x.pow(2).mean(-1, keepdim=True) + 1e-6))

    plans, plan_for = [], kernels.plan_for
    monkeypatch.setattr(kernels, "plan_for", lambda *a: plans.append(plan_for(*a)) or plans[-1])
    x, weight = (
        torch.randn(2, length, 32, device=kernel_device),
        torch.randn(32, device=kernel_device),
    )
    assert_same(function, x, weight)
    # The last launch adds up the partial sums of the weight's gradient.
    assert [len(plan.launches) for plan in plans] == [1, 2]


NORMS = {
    "frozen batch": lambda x, w: F.batch_norm(x, w.detach(), w.detach().exp(), w, w),
    "group": lambda x, w: F.group_norm(x, 2, w, w),
    "instance": lambda x, w: F.instance_norm(x, weight=w),
    "rms": lambda x, w: F.rms_norm(x, [4], w),
}


@pytest.mark.parametrize("name", NORMS)
def test_a_norm_fuses_in_both_passes(kernel_device, name):
    x, weight = torch.randn(2, 4, 4, device=kernel_device), torch.randn(4, device=kernel_device)
    assert not left(assert_same(NORMS[name], x, weight))


@pytest.mark.parametrize("has_gradient", [False, True])
def test_an_input_that_is_changed_is_not_saved(kernel_device, has_gradient):
    def function(x, weight):
        result = (x.clone() * weight).sin()
        x.mul_(2)
        return result

    def through(inner):
        return lambda x, weight: inner(x * 1 if has_gradient else x.detach() * 1, weight)

    args = torch.randn(2, 3, device=kernel_device)
    assert_same(through(function), *args, fast=through(compiled(function)))


def test_a_cross_entropys_backward_pass_is_pointwise(kernel_device):
    target = torch.tensor([1, -100, 4], device=kernel_device)
    weight, x = torch.rand(5, device=kernel_device), torch.randn(3, 5, device=kernel_device)
    found = assert_same(lambda x: F.cross_entropy(x, target, weight), x)
    assert not [row for row in found.graphs[1].kernels if "sum" in row.operations]


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float32])
def test_repeated_keys_and_values_are_not_copied_where_a_kernel_takes_groups(
    kernel_device, operands, dtype
):
    def function(query, key, value):
        key, value = (
            x[:, :, None].expand(2, 2, 3, 16, 8).reshape(query.shape) for x in (key, value)
        )
        return F.scaled_dot_product_attention(query, key, value, is_causal=True)

    args = [torch.randn(2, heads, 16, 8, device=kernel_device).to(dtype) for heads in (6, 2, 2)]
    assert "bmm" not in left(assert_same(function, *args, tolerance=0.05))
    # On a GPU, no kernel for fp32 takes groups.
    heads = 6 if kernel_device.type == "cuda" and dtype is torch.float32 else 2
    assert operands("attention", compiled(function), *args)[0][1].shape[1] == heads
