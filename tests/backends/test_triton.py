"""The triton backend against eager torch: on the GPU, or else in Triton's interpreter."""

import copy
import pickle
import random

import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.export import Dim

from tests.backends import programs
from tests.backends.programs import BATCH, SEQ, export, fused, kernels, layouts, lowered, report
from tests.harness.process import run_python
from truefold import backends, compat, symshape
from truefold.backends.runtime.format import tfold
from truefold.backends.runtime.fusion import attention
from truefold.backends.runtime.fusion import backend as runtime_half

WIDTH = 16
TEXT = {0: BATCH, 1: SEQ}


def check(module, function, *inputs, **limits):
    got = module(*(x.to(module.device) for x in inputs))
    with torch.no_grad():
        limits = limits or {"rtol": 1e-4, "atol": 1e-4}
        torch.testing.assert_close(got, function(*inputs), check_device=False, **limits)


def steps(module):
    return [s["op"] for s in module.processed_module["methods"]["forward"]["block"]["steps"]]


def _residual(x, y):
    total = x + y
    return total, F.layer_norm(total, [WIDTH], y[0, 0], x[0, 0])


def _rms(x, y):
    total = x + y
    return F.silu(total * torch.rsqrt(total.square().mean(-1, keepdim=True) + 1e-6))


def _rotary(x, y):
    return x * y.cos() + torch.cat([-x[..., WIDTH // 2 :], x[..., : WIDTH // 2]], -1) * y.sin()


def _views(x, y):
    left, right = x.unflatten(-1, (2, -1)).unbind(2)
    return (left.transpose(0, 1) * right[-1:].permute(1, 0, 2) + y[0, :, None, 1::2]).relu()


ONE_KERNEL = {
    "residual and layer norm": _residual,
    "rms norm by hand": _rms,
    "rms norm": lambda x, y: F.rms_norm(x * y, [WIDTH]) + 1,
    "masked softmax": lambda x, y: (x * 0.25).masked_fill(y > 3, -torch.inf).softmax(-1) * y,
    "softmax over the sequence": lambda x, y: (x + y).log_softmax(1),
    "final argmax": lambda x, y: (x[:, -1] / 0.7 + y[:, 0]).argmax(-1),
    "activations": lambda x, y: F.gelu(x) * F.silu(y) + F.gelu(y, approximate="tanh").sigmoid(),
    "several results": lambda x, y: (*(z := x - y).max(-1), *torch.var_mean(z, -1)),
    "rotary embedding": _rotary,
    "an outer product": lambda x, y: (x[:, 0, :, None] @ y[:1, :1]).cos(),
    "views": _views,
    "sizes as numbers": lambda x, y: (x + y).sum(1) / x.shape[1] + x.shape[0] ** 0.5,
    "a reshape that must copy": lambda x, y: (x + y).transpose(1, 2).reshape(x.shape[0], -1),
}


@pytest.mark.parametrize("tl_reduce", [True, False])
@pytest.mark.parametrize("function", ONE_KERNEL.values(), ids=ONE_KERNEL)
def test_neighbours_fuse_into_one_kernel(kernel_device, function, tl_reduce):
    torch.manual_seed(0)
    dims = [{0: BATCH, 1: Dim("seq", min=1, max=8)}] * 2
    with compat.override(tl_reduce=tl_reduce):
        module = fused(function, torch.ones(3, 5, WIDTH), torch.ones(3, 5, WIDTH), dims=dims)
        assert len(kernels(module)) == 1 and not report(module)["left to ATen"]
        for shape in [(1, 1, WIDTH), (2, 7, WIDTH)]:
            check(module, function, torch.randn(shape), torch.randn(shape))
    sources = "".join(kernel["text"] for kernel in module.processed_module["kernels"])
    assert tl_reduce or "tl.reduce(" not in sources


def test_any_strides_and_alignment(kernel_device):
    module = fused(_residual, torch.ones(3, 5, WIDTH), torch.ones(3, 5, WIDTH), dims=[TEXT] * 2)
    x = torch.randn(2, 3, WIDTH, device=kernel_device)
    negated = torch.complex(x, -x).conj().imag
    for strided in (*layouts(x), negated, x[:1, :1].expand_as(x), torch.cat([x, x])[2:]):
        check(module, _residual, strided, x)


@pytest.mark.gpu
@pytest.mark.parametrize("cuda_graphs", [False, True])
def test_conforms(cuda_graphs):
    report = backends.check_conformance("triton", {"cuda_graphs": cuda_graphs})
    assert report, str(report)
    assert report.declined == ["torch.cond", "sizes from data"] * cuda_graphs


def test_updates_and_copies(kernel_device):
    class Model(nn.Module):
        def __init__(self):
            super().__init__()
            self.register_buffer("total", torch.zeros(4, 2).t())

        def forward(self, x):
            self.total.add_(x.mul_(2) + 1)
            return (self.total * x).relu()

    model = Model()
    module = fused(model, torch.ones(2, 4))
    for _ in range(2):
        theirs = torch.randn(2, 4)
        ours = theirs.to(kernel_device, copy=True)
        torch.testing.assert_close(
            [module(ours), ours], [model(theirs), theirs], check_device=False
        )
        module = pickle.loads(pickle.dumps(module))
    assert kernels(module)


def _variants(module):
    (slot,) = (s for s in module.processed_module["methods"]["forward"]["slots"] if "group" in s)
    return [
        (v["schedule"], symshape.ShapeEnv.from_json(v["guards"])) for v in slot["group"]["variants"]
    ]


@pytest.mark.parametrize(
    "function",
    [
        pytest.param(lambda x: (x * 2).sum(1), id="sum of rows"),
        pytest.param(lambda x: (x * 2).sum(0), id="sum of columns"),
        pytest.param(lambda x: (x * 2).argmax(1), id="argmax", marks=pytest.mark.gpu),
        pytest.param(lambda x: (x * 2).softmax(1), id="softmax", marks=pytest.mark.gpu),
    ],
)
def test_both_sides_of_every_boundary_between_variants(kernel_device, function):
    along = 0 if function(torch.ones(3, 5)).shape == (5,) else 1
    shape = lambda n: (n, 3) if along == 0 else (3, n)  # noqa: E731
    dims = [{along: Dim("n", min=1, max=300_000)}]
    module = fused(function, torch.ones(shape(5)), dims=dims)
    variants = _variants(module)

    def chosen(n):
        (index,) = (i for i, (_, env) in enumerate(variants) if env.holds({"n": n}))
        return index

    sizes, waiting = {1, 300_000}, [(1, 300_000)]
    while waiting:
        low, high = waiting.pop()
        if chosen(low) != chosen(high) and high == low + 1:
            sizes |= {low, high}
        elif chosen(low) != chosen(high):
            waiting += [(low, (low + high) // 2), ((low + high) // 2, high)]
    expected = {"unrolled", "column"} if along == 0 else {"persistent", "looped", "split"}
    assert {variants[chosen(n)][0] for n in sizes} >= expected
    for n in sorted(sizes):
        # Small whole numbers sum exactly in any order, and tie often.
        check(module, function, torch.randint(-2, 3, shape(n)).float())


def test_exactly_one_variant_holds_at_any_size(interpreter):
    dims = [{0: Dim("rows", min=1), 1: Dim("n", min=1)}]
    variants = _variants(fused(lambda x: (x + 1).softmax(1), torch.ones(3, 5), dims=dims))
    rng = random.Random(0)
    for _ in range(3000):
        sizes = {name: int(2 ** rng.uniform(0, 33)) for name in ("rows", "n")}
        assert sum(env.holds(sizes) for _, env in variants) == 1, sizes


SMALL_SIZES = {
    "an empty batch": lambda x: ((x + 1).sum(0), (x * 2).softmax(-1)),
    "a slice longer than the tensor": lambda x: (x[:2] * 2).exp() + 1,
    "a slice from the end": lambda x: (x[-2:] * 2).exp() + 1,
    "a squeeze": lambda x: ((x + 1).squeeze(0) * 2).relu(),
    "an operator with no rule": lambda x: (x[:2].tril() * 2).relu(),
}


@pytest.mark.parametrize("function", SMALL_SIZES.values(), ids=SMALL_SIZES)
def test_sizes_that_export_does_not_reason_about(kernel_device, function):
    module = lowered(function, torch.ones(5, 4), backend="triton", dims=[{0: Dim("n", max=9)}])
    assert kernels(module)
    for n in range(4):
        try:
            check(module, function, torch.randn(n, 4))
        except backends.InputError:
            assert n < 3  # Export itself recorded that it does not hold there.
            with pytest.raises((AssertionError, RuntimeError)):
                program = export(function, torch.ones(5, 4), dims=[{0: Dim("n", max=9)}])
                program.module()(torch.randn(n, 4))


def test_what_is_left_to_aten_says_why(kernel_device):
    def function(x):
        kept = x[(x @ x.t()).diag() > 0]
        branch = torch.cond(x.sum() > 0, torch.sin, torch.cos, (x,))
        return (
            (kept * 2).sum(0) + branch.tril().sum(0).double().exp(),
            x.long() + 1,
            x * x.max().item(),
        )

    module = fused(function, torch.ones(3, 4), dims=[{0: BATCH}])
    check(module, function, torch.randn(5, 4))
    reasons = {row["op"]: row["why"] for row in report(module)["left to ATen"]}
    assert "a matrix product" in reasons["aten.matmul.default"]
    assert "no rule" in reasons["aten.tril.default"]
    assert "depends on data" in reasons["aten.mul.Tensor"]
    assert "python.cond" in reasons


def test_views_make_no_copies_and_dead_buffers_are_used_again(kernel_device):
    class Stack(nn.ModuleList):
        def forward(self, x):
            for layer in self:
                gate, value = layer(x).chunk(2, -1)
                x = F.gelu(gate) * value
            return x

    model = Stack(nn.Linear(WIDTH, 2 * WIDTH) for _ in range(6))
    module = fused(model, torch.ones(2, 3, WIDTH), dims=[TEXT])
    assert kernels(module) == [["gelu", "mul"]] * 6
    assert steps(module).count("aten.empty_strided.default") == 2
    assert {row["op"] for row in report(module)["left to ATen"]} == {"aten.linear.default"}
    x = torch.randn(2, 2, WIDTH, device=kernel_device)
    with torch.profiler.profile(activities=[torch.profiler.ProfilerActivity.CPU]) as profile:
        module(x)
    assert not [e for e in profile.events() if e.name == "aten::copy_" and e.cpu_parent is None]
    check(module, model, x.cpu())


def test_a_buffer_that_an_aten_view_may_hold_is_not_used_again(kernel_device):
    def function(x):
        held = torch.einsum("ij->ji", x * 2 + 1)
        for _ in range(3):
            x = (x @ x).tanh() * 2
        return held @ x

    check(fused(function, torch.ones(4, 4)), function, torch.randn(4, 4))


MASKS = {
    "causal": (lambda i, j, x: j <= i, True),
    "open": (lambda i, j, x: (i >= 0) & (j >= 0), False),
    "window": (lambda i, j, x: (j <= i) & (i - j < 3), None),
    "first key only": (lambda i, j, x: j < 1, "not inspected"),
    "from data": (lambda i, j, x: (j <= i) & (x[0, 0, :, 0] > -9), "not inspected"),
}


@pytest.mark.parametrize(("mask", "flag"), MASKS.values(), ids=MASKS)
def test_attention_masks(kernel_device, monkeypatch, mask, flag):
    def function(x):
        positions = torch.arange(x.shape[2])
        allowed = mask(positions[:, None], positions[None], x)
        for _ in range(2):
            x = F.scaled_dot_product_attention(x, x, x, allowed, scale=0.5) * 2
        return x

    module = fused(function, torch.ones(2, 2, 5, 8), dims=[{2: SEQ}])
    monkeypatch.setattr(attention, "_SMALL_MASK", 6 * 6)  # The CPU looks at those up to this.
    for seq in (1, 2, 6, 6, 7):
        check(module, function, torch.randn(2, 2, seq, 8), rtol=1e-3, atol=1e-3)
    for seq in (6, 7):
        memos = [slot for slot in programs.handle(module)._tables[(seq,)] if isinstance(slot, list)]
        assert memos == ([] if flag == "not inspected" else [[flag]])


@pytest.mark.gpu
@pytest.mark.parametrize(
    ("width", "queries", "key_heads", "flash"),
    # With up to 8 queries, the kernel is our own.
    [(16, 11, 4, True), (16, 11, 2, True), (12, 11, 4, False), (16, 9, 4, False)],
    ids=["plain", "grouped", "ragged width", "causal and oblong"],
)
def test_small_attention_takes_the_flash_kernel(width, queries, key_heads, flash):
    def function(q, k):
        options = {"is_causal": True, "scale": 0.3, "enable_gqa": key_heads != 4}
        return F.scaled_dot_product_attention(q, k, k, **options) * 2 + q

    shapes = [(2, 4, queries, width), (2, key_heads, 11, width)]
    args = [torch.randn(shape, device="cuda", dtype=torch.half) for shape in shapes]
    module = fused(function, *args)
    with torch.profiler.profile(activities=[torch.profiler.ProfilerActivity.CPU]) as trace:
        found = module(*args)
    chosen_by_torch = "aten::scaled_dot_product_attention" in {e.name for e in trace.events()}
    assert chosen_by_torch != flash
    torch.testing.assert_close(found, function(*args), rtol=1e-2, atol=1e-2)
    for pair in zip(*map(layouts, args), strict=True):
        torch.testing.assert_close(module(*pair), found, rtol=1e-2, atol=1e-2)


@pytest.mark.gpu
def test_starting_the_gpu_while_loading_leaves_only_the_weights(tmp_path):
    model = nn.Linear(2048, 2049, bias=False)
    lowered(model, torch.ones(1, 2048), backend="triton").save(tmp_path / "m.tfold")
    code = f"""
        import torch
        from truefold.backends import runtime
        module = runtime.load({str(tmp_path / "m.tfold")!r})
        print(torch.cuda.memory_allocated(), module(torch.ones(1, 2048).cuda()).sum().item())
    """
    allocated, total = map(float, run_python(code).split())
    assert allocated < model.weight.nbytes + (1 << 20)
    assert total == pytest.approx(model.weight.sum().item(), abs=0.01)


def test_merging_attentions_heads_makes_no_copy(kernel_device):
    def function(x):
        heads = x.unflatten(-1, (2, -1)).transpose(1, 2)
        with torch.nn.attention.sdpa_kernel(torch.nn.attention.SDPBackend.MATH):
            attended = F.scaled_dot_product_attention(heads, heads, heads)
        return attended.transpose(1, 2).contiguous().flatten(2) @ x.mT

    # The kernel that export sees writes each head whole, and the one that runs does not.
    module = lowered(function, torch.ones(2, 3, WIDTH), backend="triton", dims=[TEXT])
    assert not kernels(module) and "truefold.conform" not in steps(module)
    check(module, function, torch.randn(3, 4, WIDTH), rtol=1e-3, atol=1e-3)


def test_a_ragged_vocabulary_is_padded_and_still_stored_once(kernel_device, tmp_path):
    model = nn.Sequential(nn.Embedding(4099, WIDTH), nn.Linear(WIDTH, 4099)).half()
    model[1].weight = model[0].weight
    module = fused(model, torch.ones(2, 3).long(), spec={"archs": ["sm_90"]}, dims=[TEXT])
    ids = torch.randint(4099, (3, 2))
    check(module, model, ids, rtol=1e-2, atol=1e-2)
    assert module(ids.to(kernel_device)).stride() == (2 * 4104, 4104, 1)
    module.load_state_dict({"0.weight": torch.zeros(4099, WIDTH)}, strict=False)
    assert torch.equal(module(ids.to(kernel_device))[0, 0].cpu(), model[1].bias)
    module.save(tmp_path / "m.tfold")
    assert (tmp_path / "m.tfold").stat().st_size < 1.4 * model[0].weight.nbytes


def test_lowering_for_the_gpu_needs_none(tmp_path, monkeypatch):
    monkeypatch.delenv("TRITON_INTERPRET", raising=False)
    monkeypatch.setattr(torch.cuda, "is_available", lambda: False)
    program = export(_rms, torch.ones(2, 3, WIDTH), torch.ones(2, 3, WIDTH), dims=[TEXT] * 2)
    for name in ("a", "b"):
        module = backends.lower(program, "triton", {"archs": ["sm_80", "sm_90"]})
        copy.deepcopy(module).save(tmp_path / name)
    assert (tmp_path / "a").read_bytes() == (tmp_path / "b").read_bytes()
    with tfold.opened(tmp_path / "a") as file:
        assert file.header.device == "cuda"
    (kernel,) = module.processed_module["kernels"]
    for arch, built in kernel["binaries"].items():
        assert (
            built["cubin"].startswith(b"\x7fELF") and f".target {arch}\n" in built["ptx"].decode()
        )
    with pytest.raises(backends.BackendUnavailableError, match="it needs an NVIDIA GPU"):
        module(torch.ones(2, 3, WIDTH), torch.ones(2, 3, WIDTH))

    backend = runtime_half.TritonBackend()
    backend.device = torch.device("cuda", 0)
    monkeypatch.setattr(runtime_half.driver, "version", lambda: 14000)
    for card, built_for in [("sm_80", "sm_80"), ("sm_89", "sm_80"), ("sm_120", "sm_90")]:
        monkeypatch.setattr(runtime_half.launcher, "device_arch", lambda _, card=card: card)
        assert backend.loader(kernel).args[0].arch == built_for
    monkeypatch.setattr(runtime_half.launcher, "device_arch", lambda _: "sm_75")
    with pytest.raises(
        backends.BackendUnavailableError, match="sm_80, sm_90, and this GPU is sm_75"
    ):
        backend.loader(kernel)


def test_an_interpreted_module_with_no_binaries_cannot_be_saved(interpreter, tmp_path):
    with pytest.raises(ValueError, match="name the GPUs in its spec"):
        fused(torch.sin, torch.ones(3)).save(tmp_path / "m.tfold")
    assert not list(tmp_path.iterdir())


@pytest.mark.parametrize(
    ("spec", "words"),
    [
        ({"arch": ["sm_90"]}, r"no option 'arch' \(did you mean 'archs'\?\)"),
        ({"archs": "sm_90"}, "archs is a list"),
        ({"archs": []}, "archs is a list"),
        ({"archs": ["hopper"]}, "such as 'sm_80'"),
        ({"archs": ["sm_70"]}, "sm_80 or later"),
        ({"cuda_graphs": "yes"}, "true, false or how many"),
        ({"cuda_graphs": True}, r"nonzero makes the host wait.*\n.*programs.py"),
    ],
)
def test_a_bad_spec(spec, words):
    with pytest.raises(ValueError, match=words):
        lowered(lambda x: x.nonzero(), torch.ones(3), backend="triton", spec=spec)


def test_lowering_with_no_triton_says_so():
    with compat.override(triton=False), pytest.raises(backends.LoweringError, match="turned off"):
        lowered(torch.sin, torch.ones(3), backend="triton")


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16, torch.float64, torch.int64])
def test_dtypes(kernel_device, dtype):
    def function(x, y):
        return (x * y + x).amax(-1), (x * y + x).sum(-1)

    x, y = (torch.randint(-3, 4, (3, 8)).to(dtype) for _ in range(2))
    module = fused(function, x, y)
    assert kernels(module)
    check(module, function, x, y, rtol=0, atol=0)


@pytest.mark.gpu
def test_more_than_2_31_elements():
    dims = [{0: Dim("rows", min=1)}]
    module = fused(lambda x: (x + 1).amax(1), torch.ones(3, 1024, dtype=torch.int8), dims=dims)
    x = torch.zeros(2**21 + 3, 1024, dtype=torch.int8, device="cuda")
    x[-1, -1] = 5
    assert module(x)[-2:].tolist() == [1, 6]
