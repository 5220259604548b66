"""Inside torch.compile, torch.export, vmap, autocast and CUDA graphs; and `enable`."""

import pytest
import torch
import torch.nn.functional as F

from tests.harness.depth import DEEP
from tests.reductions.checks import assert_equal, in_torch, on_kernel, tensors_of
from tests.reductions.examples import top2, welford
from truefold import compat, reductions
from truefold.compat import routes, versions
from truefold.reductions.eager import plan_cache

needs_custom_ops = pytest.mark.skipif(not versions.torch_at_least("2.9"), reason="needs torch 2.9")
needs_override = pytest.mark.skipif(not compat.features().aten_override, reason="needs torch 2.9")

rms = reductions.fuse(lambda x: x * x.square().mean(-1, keepdim=True).rsqrt())


@pytest.fixture
def loaded(monkeypatch):
    """The names of the kernels that the test has planned to launch."""
    names, load = [], routes.load
    plan_cache.forget()
    monkeypatch.setattr(routes, "load", lambda s, device: names.append(s.name) or load(s, device))
    return names


def ours(x, target):
    spread, mean = reductions.std_mean(x, 1)
    loss = reductions.cross_entropy(rms(x), target) + reductions.vector_norm(x, 3)
    rows = reductions.max(x, dim=1).values + reductions.prod(x, 1) + welford(x, 1) + spread * mean
    return loss + rows.sum() + reductions.softmax(x, 0)[0, 0], reductions.argmax(x, -1)


def theirs(x, target):
    spread, mean = torch.std_mean(x, 1)
    loss = F.cross_entropy(rms.__wrapped__(x), target) + torch.linalg.vector_norm(x, 3)
    rows = x.max(dim=1).values + x.prod(1) + x.var(1) + spread * mean
    return loss + rows.sum() + x.softmax(0)[0, 0], x.argmax(-1)


def example(device, rows, width):
    x = torch.randn(rows, width, device=device, dtype=torch.float64, requires_grad=True)
    return x, torch.randint(width, (rows,), device=device)


def check_compiled(device, backend):
    torch.compiler.reset()
    compiled = torch.compile(ours, backend=backend, fullgraph=True, dynamic=True)
    for number, sizes in enumerate([(3, 5), (4, 9)]):
        args = example(device, *sizes)
        with torch._dynamo.config.patch(error_on_recompile=number > 0):
            found, expected = compiled(*args), theirs(*args)
        grads = [torch.autograd.grad(each[0], args[0]) for each in (found, expected)]
        torch.testing.assert_close((found, grads[0]), (expected, grads[1]))


@needs_custom_ops
def test_compile_with_dynamic_shapes_reaches_the_kernels(kernel_device, loaded):
    check_compiled(kernel_device, "inductor" if kernel_device.type == "cuda" else "aot_eager")
    for kernel in ("std_mean", "argmax", "cross_entropy_backward", "welford", "softmax"):
        assert any(name.startswith(kernel) for name in loaded), loaded


@needs_custom_ops
def test_a_compiled_graph_runs_where_there_are_no_kernels(monkeypatch, loaded):
    monkeypatch.setenv("TRITON_INTERPRET", "1")  # So that the graph calls our operators.
    with compat.override(triton=False):
        check_compiled("cpu", "aot_eager")
    assert not loaded


@needs_custom_ops
@pytest.mark.parametrize("strict", [False, True])
def test_export_gives_torchs_operators(kernel_device, strict):
    class Model(torch.nn.Module):
        def forward(self, x, target):
            return ours(x, target)

    rows, width = torch.export.Dim.DYNAMIC, torch.export.Dim.DYNAMIC
    shapes = ({0: rows, 1: width}, {0: rows})
    args = example(kernel_device, 3, 5)
    program = torch.export.export(Model(), args, dynamic_shapes=shapes, strict=strict)
    called = {str(node.target) for node in program.graph.nodes}
    assert {name for name in called if "truefold" in name} == {"truefold.defined.default"}
    args = example(kernel_device, 4, 9)
    torch.testing.assert_close(program.module()(*args), theirs(*args))


@needs_custom_ops
def test_opcheck(kernel_device, loaded):
    from truefold.reductions.transforms import custom_ops

    assert custom_ops.AVAILABLE
    x, target = example(kernel_device, 3, 5)
    operators = torch.ops.truefold
    checks = [
        (operators.reduce, (x.t(), "var_mean", [0], True, None, 1)),
        (operators.cross_entropy, (x, target, None, -100, "mean", 0.1, x.dtype)),
        (operators.defined, (x, top2._definition.handle, [1], False)),
        (operators.reduce, (x, "max", [1], False, None, None)),
        (operators.reduce, (x.t(), "log_softmax", [1], False, None, None)),
    ]
    for operator, args in checks if DEEP else checks[:1]:
        assert set(torch.library.opcheck(operator.default, args).values()) == {"SUCCESS"}
    assert loaded


@pytest.mark.parametrize(
    ("name", "kwargs"),
    [
        ("argmax", {}),
        ("argmin", {"keepdim": True}),
        ("max", {}),
        ("min", {"dim": 0}),
        ("var_mean", {"dim": (0, -1), "keepdim": True}),
        ("softmax", {"dim": -2}),
    ],
)
def test_vmap_takes_the_kernels(kernel_device, loaded, name, kwargs):
    x = torch.randn(3, 2, 4, 5, device=kernel_device)
    found = torch.vmap(torch.vmap(lambda x: getattr(reductions, name)(x, **kwargs), 1))(x)
    each = [tensors_of(in_torch(name)(b, **kwargs)) for a in x for b in a.unbind(1)]
    expected = [torch.stack(column).unflatten(0, (3, 4)) for column in zip(*each, strict=True)]
    torch.testing.assert_close(tensors_of(found), expected)
    assert loaded


def test_other_transforms_are_right(kernel_device):
    x, target = (each.detach() for each in example(kernel_device, 3, 5))
    batch = torch.stack([x, 2 * x])
    for transform, value in [
        (torch.func.grad, x),
        (torch.func.jacfwd, x),
        (lambda f: torch.vmap(torch.func.grad(f)), batch),
        (lambda f: torch.func.grad(lambda b: torch.vmap(f)(b).sum()), batch),
    ]:
        found, expected = (transform(lambda x, f=f: f(x, target)[0])(value) for f in (ours, theirs))
        torch.testing.assert_close(found, expected)


def test_tracers_see_torchs_operations(kernel_device):
    from torch.fx.experimental.proxy_tensor import make_fx

    x, y = torch.randn(2, 3, 5, device=kernel_device)
    on_kernel(reductions.sum, x, 1)  # So that a plan is waiting to be taken by mistake.
    assert_equal(make_fx(lambda x: reductions.sum(x, 1))(x)(y), y.sum(1))
    assert_equal(torch.jit.trace(lambda x: reductions.sum(x, 1), x)(y), y.sum(1))


@pytest.mark.parametrize(
    "name", ["sum", "prod", "softmax", "logsumexp", "var", "max", "vector_norm"]
)
def test_autocast_and_inference_mode_give_torchs_types(kernel_device, name):
    x = torch.randn(3, 5, device=kernel_device, dtype=torch.bfloat16)
    for context in (torch.inference_mode(), torch.autocast(kernel_device.type, torch.bfloat16)):
        with context:
            found, expected = (
                on_kernel(getattr(reductions, name), x, dim=1),
                in_torch(name)(x, dim=1),
            )
        torch.testing.assert_close(found, expected, rtol=0.03, atol=1e-3)


@pytest.mark.gpu
def test_a_cuda_graph_replays_on_new_values():
    x, target = (each.detach() for each in example("cuda", 3, 50))
    long = torch.randn(1 << 20, device="cuda")
    assert reductions.explain(reductions.argmax, long).schedule == "split"
    ours(x, target)
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        found = ours(x, target), reductions.argmax(long)
    x.normal_(), long.normal_()
    graph.replay()
    torch.testing.assert_close(found, (theirs(x, target), long.argmax()))


def program(x):
    return [
        *(x.argmax(), x.argmin(1), *x.max(0), x.min(), x.amax((0, 1)), *x.aminmax(dim=1)),
        *(x.sum(1), x.sum(), x.mean(0, True), x.var(1), *torch.std_mean(x, 0), x.norm(dim=1)),
        *(x.softmax(1), x.log_softmax(0), x.logsumexp(1), (x > 0).any(1), x.count_nonzero()),
    ]


@needs_override
def test_enable_takes_torchs_own_calls_and_gives_them_back(kernel_device):
    x = torch.randn(3, 5, device=kernel_device, requires_grad=True)
    expected = program(x.detach())
    with reductions.enable(min_elements=15) as enabled:
        found = program(x.detach())
        assert enabled.calls == 17
        x[:2].sum(1), x.detach().to(torch.complex64).sum(1)
        with pytest.raises(IndexError):
            x.argmax(2)
        assert enabled.calls == 17
        x.max(1).values.sum().backward()
    torch.testing.assert_close(found, expected)
    assert_equal(x.grad, F.one_hot(x.argmax(1), 5).float())
    assert enabled.calls == 18


@needs_override
def test_enables_nest_and_disable_ends_them_all(kernel_device):
    x = torch.randn(3, 5, device=kernel_device)
    outer = reductions.enable(min_elements=0)
    try:
        with reductions.enable() as inner:
            x.argmax()
        x.argmax()
    finally:
        reductions.disable()
    x.argmax()
    assert (inner.calls, outer.calls) == (0, 1)


def test_enable_on_an_old_torch_says_so():
    with (
        compat.override(aten_override=False),
        pytest.raises(RuntimeError, match=r"needs torch 2\.9"),
    ):
        reductions.enable()


@needs_override
def test_gpt2_generates_the_same_tokens(kernel_device):
    transformers = pytest.importorskip("transformers", reason="needs transformers")
    torch.manual_seed(0)
    large = kernel_device.type == "cuda"
    sizes = {} if large else {"n_layer": 2, "n_embd": 32, "n_head": 2, "vocab_size": 300}
    config = transformers.GPT2Config(**sizes, initializer_range=0.2, attn_implementation="eager")
    model = transformers.GPT2LMHeadModel(config).to(kernel_device).eval()
    prompt = torch.tensor([[5, 17, 200]], device=kernel_device)
    options = {"max_new_tokens": 8, "do_sample": False, "pad_token_id": 0}
    expected = model.generate(prompt, **options)
    with reductions.enable(min_elements=0) as enabled:
        assert_equal(model.generate(prompt, **options), expected)
    assert enabled.calls >= 8 * (config.n_layer + 1) and len(expected.unique()) > 4
