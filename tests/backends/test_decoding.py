"""The kernels of a decode step against eager torch: on the GPU, or else in the interpreter."""

import copy
import itertools
import math

import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.export import Dim

from bench.decode_models import Decoder, Shape
from tests.backends.programs import export, fused, kernels, lowered, report
from truefold import backends, compat
from truefold.backends.runtime.fusion import kernel_record
from truefold.compat.kernel import WAIT_MARKER
from truefold.kernelgen.tiling import decoding

TINY = Shape(layers=1, width=64, heads=4, kv_heads=2, hidden=96, vocabulary=40)
CLOSE = {
    torch.float32: {"rtol": 1e-4, "atol": 1e-4},
    torch.float16: {"rtol": 4e-3, "atol": 4e-3},
    torch.bfloat16: {"rtol": 3e-2, "atol": 3e-2},
}
ATTENTION = "scaled_dot_product_attention"


@pytest.fixture(autouse=True)
def _few_programs():
    """The interpreter's time goes by the number of programs."""
    torch.manual_seed(0)
    with decoding.tuned(programs=0.001):
        yield


def check(module, model, *inputs):
    got = module(*(x.to(module.device) for x in inputs))
    with torch.no_grad():
        expected = model(*inputs)
    dtype = (expected[0] if isinstance(expected, tuple) else expected).dtype
    torch.testing.assert_close(got, expected, check_device=False, **CLOSE[dtype])


def schedules(module):
    return {v.partition(",")[0] for group in report(module)["kernels"] for v in group["variants"]}


def step(batch, position, vocabulary=TINY.vocabulary):
    return torch.randint(vocabulary, (batch, 1)), torch.tensor([position])


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
def test_a_decoder_layer_is_five_launches(kernel_device, dtype):
    model = Decoder(TINY, 3, 20).to(dtype)
    module = fused(model, *step(2, 0), dims=[{0: Dim("batch", min=1, max=3)}, None])
    anchored = [each for each in kernels(module) if {"linear", ATTENTION} & set(each)]
    assert [each.count("linear") for each in anchored] == [3, 0, 1, 2, 1, 1]
    assert {"rsqrt", "cat", "index_put_"} <= set(anchored[0])
    assert {"rsqrt", "silu"} <= set(anchored[3]) and anchored[4] == ["linear", "add"]
    assert [each["op"] for each in report(module)["left to ATen"]] == ["aten._assert_async.msg"]
    assert ("matvec by dot" in schedules(module)) == (dtype is torch.bfloat16)
    for batch, position in [(3, 0), (1, 1), (2, 19)]:
        check(module, model, *step(batch, position))
    state = module.state_dict()["layers.0.keys"]
    torch.testing.assert_close(state, model.layers[0].keys, check_device=False, **CLOSE[dtype])


def test_one_bounds_check_comes_first_and_the_mask_is_one_kernel(kernel_device):
    module = fused(Decoder(TINY, 2, 20), *step(2, 0))
    first, *others = kernels(module)
    assert first.count("all") == 2 and not any("all" in each for each in others)
    assert any({"arange", "le", "where"} <= set(each) for each in others)
    steps = module.processed_module["methods"]["forward"]["block"]["steps"]
    (message,) = (each["args"][-1] for each in steps if each["op"] == "aten._assert_async.msg")
    assert message.endswith("size 40 or 20")


class Products(nn.Module):
    """`form` of two linear layers and a matrix, whose sizes are no multiple of a tile."""

    def __init__(self, form, width=72):
        super().__init__()
        self.form, self.norm = form, nn.LayerNorm(width)
        self.a, self.b = nn.Linear(width, 24), nn.Linear(width, 24, bias=False)
        self.matrix = nn.Parameter(torch.randn(width, 24) / math.sqrt(width))
        nn.init.normal_(self.norm.bias)

    def forward(self, x):
        return self.form(self, x)


def _interleaved_rotary(m, x):
    even, odd = m.a(x).unflatten(-1, (-1, 2)).unbind(-1)
    cos, sin = m.norm.bias[:12], m.norm.bias[12:24]
    return torch.stack([even * cos - odd * sin, odd * cos + even * sin], -1).flatten(-2)


def _partial_rotary(m, x):
    y = m.a(x).unflatten(-1, (2, 12))
    turned = torch.cat([-y[..., 4:8], y[..., :4]], -1)
    return torch.cat([y[..., :8] * 0.6 + turned * 0.8, y[..., 8:]], -1)


def _one_weight_for_a_gate(m, x):
    gate, up = m.a(x).chunk(2, -1)
    return F.gelu(gate) * up


ONE_LAUNCH = {
    "layer norm, bias and activation": lambda m, x: F.gelu(m.a(m.norm(x))),
    "two results of one input": lambda m, x: (m.a(x).relu(), m.b(x)),
    "one weight for a gate": _one_weight_for_a_gate,
    "interleaved rotary": _interleaved_rotary,
    "partial rotary": _partial_rotary,
    "a matrix stored by columns": lambda m, x: torch.addmm(m.a.bias, x, m.matrix) + x[:, :24],
}


@pytest.mark.parametrize("rows, dtype", [(1, torch.float32), (5, torch.float16)])
@pytest.mark.parametrize("form", ONE_LAUNCH.values(), ids=ONE_LAUNCH)
def test_products_and_their_neighbours_are_one_group(kernel_device, form, rows, dtype):
    model, x = Products(form).to(dtype), torch.randn(rows, 72).to(dtype)
    with decoding.tuned(step_bytes=1024):  # Several steps, the last of them ragged.
        module = fused(model, x)
    assert len(kernels(module)) == 1 and not report(module)["left to ATen"]
    assert schedules(module) == {"matvec by fma" if rows == 1 else "matvec by dot"}
    check(module, model, x)


@pytest.mark.parametrize(
    "form",
    [
        lambda m, x: m.a(x).softmax(-1) + m.b(x),
        lambda m, x: (y := m.a(x))[:, :1] * y,
        lambda m, x: m.a(x)[:, None] * x[:, :5, None],
        lambda m, x: m.a(x).t() + m.b(x.flip(0)).t(),
        lambda m, x: m.a(y := m.norm(x)) + y[:, :24],
        lambda m, x: m.a(x.cumsum(-1)).flip(-1) + m.b(x.softmax(-1)),
    ],
)
def test_what_does_not_fit_in_a_product_runs_beside_it(kernel_device, form):
    model, x = Products(form), torch.randn(2, 72)
    module = fused(model, x)
    assert "matvec by fma" in schedules(module)
    check(module, model, x)


def test_several_rows_are_normed_once_ahead_of_their_products(kernel_device):
    def form(m, x):
        return m.a(y := m.norm(x)).permute(2, 1, 0) * 2, m.b(y).relu()

    model, x = Products(form).half(), torch.randn(2, 3, 72).half()
    module = fused(model, x, dims=[{0: Dim("batch", min=1, max=4)}])
    (group,) = report(module)["kernels"]
    (variant,) = group["variants"]
    norm, product = variant.rpartition(": ")[2].split(", ")
    assert norm.endswith("_norm") and product.endswith("_dot")
    for batch in (1, 4):
        check(module, model, torch.randn(batch, 3, 72).half())


def test_rows_past_the_limit_stay_with_the_library(kernel_device):
    model = Products(ONE_LAUNCH["two results of one input"]).bfloat16()
    for rows, tl_dot, ours in [(17, True, False), (5, False, False), (4, False, True)]:
        x = torch.randn(rows, 72).bfloat16()
        with compat.override(tl_dot=tl_dot):
            module = fused(model, x)
        assert (
            ("matvec by fma" in schedules(module)) == ours == (not report(module)["left to ATen"])
        )
        check(module, model, x)


def _repeated(x):
    return x[:, :, None].expand(-1, -1, 3, -1, -1).flatten(1, 2)


GROUPED = {
    "enable_gqa": lambda q, k, v, mask: F.scaled_dot_product_attention(
        q, k, v, mask, enable_gqa=True
    ),
    "expand": lambda q, k, v, mask: F.scaled_dot_product_attention(
        q, _repeated(k), _repeated(v), mask
    ),
    "repeat_interleave": lambda q, k, v, mask: F.scaled_dot_product_attention(
        q, k.repeat_interleave(3, 1), v.repeat_interleave(3, 1), mask, scale=0.3
    ),
}


def heads(queries, keys, dtype=torch.float32, value_width=24):
    shapes = [(2, 6, queries, 24), (2, 2, keys, 24), (2, 2, keys, value_width)]
    return [torch.randn(shape).to(dtype) for shape in shapes]


@pytest.mark.parametrize("function", GROUPED.values(), ids=GROUPED)
def test_grouped_heads_are_read_in_place(kernel_device, function):
    inputs = *heads(3, 70, torch.bfloat16, value_width=8), torch.randn(2, 6, 3, 70).bfloat16()
    module = fused(function, *inputs)
    assert len(kernels(module)) == 1 and schedules(module) == {"attention"}
    check(module, function, *inputs)


def test_a_long_cache_is_split_and_hidden_blocks_are_not_read(kernel_device):
    function, keys = GROUPED["enable_gqa"], Dim("keys", min=2, max=300)
    example = *heads(1, 9), torch.ones(2, 1, 1, 9, dtype=torch.bool)
    with decoding.tuned(key_bytes=8192):  # Blocks of 64 keys.
        module = fused(function, *example, dims=[None, {2: keys}, {2: keys}, {3: keys}])
    assert {"attention", "split attention"} <= schedules(module)
    for length in (200, 300):
        q, k, v = heads(1, length)
        mask = torch.zeros(2, 1, 1, length, dtype=torch.bool)
        mask[0, ..., 70:120] = True  # The second row sees nothing.
        expected = function(q, k, v, mask)
        for cache in (k, v):
            cache[:, :, :64] = cache[:, :, 128:] = cache[1] = math.nan
        check(module, lambda *_, expected=expected: expected, q, k, v, mask)


@pytest.mark.parametrize("length", [512, 700], ids=["a block to a program", "several"])
def test_a_cache_of_a_fixed_length_with_wide_ragged_values(kernel_device, length):
    function, (q, k, v) = GROUPED["enable_gqa"], heads(1, length, value_width=80)
    mask = torch.zeros(2, 1, 1, length, dtype=torch.bool)
    mask[0, ..., 130:250] = mask[1, ..., -3:] = True
    module = fused(function, q, k, v, mask)  # 16 programs to a cache, in blocks of 32 keys.
    assert "split attention" in schedules(module)
    check(module, function, q, k, v, mask)


@pytest.mark.skipif(not compat.features().tl_batched_dot, reason="needs the products by tl.dot")
@pytest.mark.parametrize(("batch", "carveout"), [(1, 32), (2, 132)])
def test_a_layer_asks_for_one_carveout_which_its_file_keeps(batch, carveout):
    program = export(Decoder(TINY, batch, 300).bfloat16(), *step(batch, 0))
    module = backends.lower(program, "triton", {"archs": ["sm_90"]})
    ending = ("_fma", "_dot", "_norm", "_attention", "_merge")
    records = [each for each in module.processed_module["kernels"] if each["name"].endswith(ending)]
    binaries = [kernel_record.decode_binary(each, "sm_90") for each in records]
    assert len(binaries) >= 7 and {each.carveout for each in binaries} == {carveout}


def test_attention_whose_batch_and_cache_are_both_dynamic(kernel_device):
    function, batch, keys = GROUPED["enable_gqa"], Dim("batch", min=1, max=4), Dim("keys", max=400)
    example = *heads(1, 9, torch.bfloat16), torch.ones(2, 1, 1, 9, dtype=torch.bool)
    dims = [{0: batch}, {0: batch, 2: keys}, {0: batch, 2: keys}, {0: batch, 3: keys}]
    module = fused(function, *example, dims=dims)
    assert {"attention", "split attention"} <= schedules(module)
    for rows, length in ((1, 300), (2, 40)):
        inputs = *heads(1, length, torch.bfloat16), torch.rand(2, 1, 1, length) > 0.3
        check(module, function, *(each[:rows] for each in inputs))


def test_causal_attention_and_the_reason_for_leaving_it(kernel_device):
    def function(q, k, v):
        return F.scaled_dot_product_attention(q, k, v, is_causal=True, enable_gqa=True)

    module = fused(function, *heads(4, 7))
    assert schedules(module) == {"attention"}
    check(module, function, *heads(4, 7))
    with compat.override(tl_dot=False):
        (left,) = report(fused(function, *heads(4, 7)))["left to ATen"]
    assert "needs tl.dot" in left["why"]


def _on_the_grid(layer, bits):
    """Gives `layer` weights that quantization keeps exactly: every group spans all the levels."""
    levels = torch.randint(2**bits, layer.weight.shape)
    levels[:, ::32], levels[:, 1::32] = 0, 2**bits - 1
    zeros = torch.randint(2**bits, (len(levels), 1))
    layer.weight.data = (levels - zeros) * 2.0 ** -torch.randint(bits + 2, bits + 5, zeros.shape)


def _quantizable(bits, dtype):
    model = Products(lambda m, x: F.silu(m.a(y := m.norm(x))) * m.b(y), width=192)
    for layer in (model.a, model.b):
        _on_the_grid(layer, bits)
    return model.to(dtype)


@pytest.mark.parametrize("bits", [8, 4])
@pytest.mark.parametrize(
    "rows, dtype, schedule",
    [
        (1, torch.float32, "matvec by fma"),
        (3, torch.float16, "matvec by dot"),
        (20, torch.float32, ""),
    ],
)
def test_packed_weights(kernel_device, bits, rows, dtype, schedule):
    model, x = _quantizable(bits, dtype), torch.randn(rows, 192).to(dtype)
    with decoding.tuned(step_bytes=4096):
        module = fused(model, x, spec={"weights": f"int{bits}"})
    assert schedules(module) == {schedule} if schedule else ["dequantized"] in kernels(module)
    assert "a.weight" not in module.state_dict()
    assert module.state_dict()[f"a.weight (int{bits})"].nbytes == 24 * 192 * bits // 8
    check(module, model, x)


@pytest.mark.parametrize("bits", [8, 4])
def test_quantization_rounds_to_the_nearest_level_and_loads_new_weights(tmp_path, bits):
    eye, spec = torch.eye(64), {"weights": f"int{bits}"}
    lowered(nn.Linear(64, 5, bias=False), eye, spec=spec).save(tmp_path / "m.tfold")
    module, layer = backends.load(tmp_path / "m.tfold"), nn.Linear(64, 5, bias=False)
    layer.weight.data[0], layer.weight.data[1] = 0, layer.weight.data[1].abs() + 1
    module.load_state_dict(layer.state_dict())
    span = layer.weight.amax(1).clamp(min=0) - layer.weight.amin(1).clamp(max=0)
    errors = (module(eye).cpu() - layer.weight.t()).abs().amax(0)
    assert (errors <= 0.501 * span / (2**bits - 1)).all() and errors[1:].all()


@pytest.mark.parametrize("bits", [8, 4])
@pytest.mark.parametrize("size", [2.0**-36, 2.0**60])
def test_packed_weights_take_tiny_and_huge_activations(kernel_device, bits, size):
    layer, x = nn.Linear(128, 8, bias=False), torch.randn(1, 128)
    _on_the_grid(layer, bits)
    module = fused(layer, x, spec={"weights": f"int{bits}"})
    assert schedules(module) == {"matvec by fma"}
    got = module((x * size).to(module.device)).cpu() / size
    torch.testing.assert_close(got, layer(x), **CLOSE[torch.float32])


@pytest.mark.parametrize("outputs, kept", [(160, "int8"), (64, "int4")])
def test_a_vocabulary_keeps_eight_bits(outputs, kept):
    model = nn.Sequential(nn.Linear(32, 160), nn.Linear(160, 32), nn.Linear(32, outputs))
    names = lowered(model, torch.ones(32), spec={"weights": "int4"}).state_dict()
    packed = {name for name in names if "int" in name}
    assert packed == {"0.weight (int4)", "1.weight (int4)", f"2.weight ({kept})"}


def test_what_cannot_be_quantized_is_said():
    with pytest.warns(UserWarning, match="1 linear weights, such as weight, stay as they are"):
        lowered(nn.Linear(24, 4), torch.ones(24), spec={"weights": "int8"})
    with pytest.raises(ValueError, match="weights is 'int8' or 'int4', got 'fp8'"):
        lowered(nn.Linear(32, 4), torch.ones(32), spec={"weights": "fp8"})


@pytest.mark.skipif(not compat.features().dependent_launch, reason="needs Triton 3.4 or later")
def test_weights_are_loaded_before_the_wait():
    model = Products(ONE_LAUNCH["two results of one input"]).bfloat16()
    module = lowered(
        model, torch.ones(1, 72).bfloat16(), backend="triton", spec={"archs": ["sm_90"]}
    )
    (kernel,) = module.processed_module["kernels"]
    ptx = kernel["binaries"]["sm_90"]["ptx"].decode()
    before, *after = ptx.split("griddepcontrol.wait")
    assert len(after) == 2 and "griddepcontrol.launch_dependents" in before
    early = [line for line in before.splitlines() if "ld.global" in line or "st.global" in line]
    assert early and all("evict_first" in line for line in early)


class Twins(nn.Module):
    """Two layers that differ only in whether the gain of their input is a weight."""

    def __init__(self):
        super().__init__()
        self.a, self.b, self.gain = nn.Linear(8, 8), nn.Linear(8, 8), nn.Parameter(torch.randn(8))

    def forward(self, x, y, gain):
        return self.a(F.rms_norm(x, [8], self.gain)), self.b(F.rms_norm(y, [8], gain))


def test_only_what_no_call_changes_is_loaded_before_the_wait(kernel_device):
    model, inputs = Twins(), (torch.randn(1, 8), torch.randn(1, 8), torch.randn(8))
    module = fused(model, *inputs)
    texts = (each["text"] for each in module.processed_module["kernels"])
    assert sorted(text.partition(WAIT_MARKER)[0].count("tl.load") for text in texts) == [2, 3]
    check(module, model, *inputs)


@pytest.mark.gpu
@pytest.mark.parametrize("weights", [None, "int8", "int4"])
def test_many_steps_at_real_widths(weights):
    shape = Shape(layers=2, width=896, heads=14, kv_heads=2, hidden=4864, vocabulary=5003)
    model = Decoder(shape, 16, 1100).to("cuda", torch.bfloat16)
    for cache in (each for layer in model.layers for each in (layer.keys, layer.values)):
        cache.normal_()
    example = [x.cuda() for x in step(2, 0)]
    program = export(copy.deepcopy(model), *example, dims=[{0: Dim("batch", min=1, max=16)}, None])
    with decoding.tuned(programs=decoding.Tuning.programs):
        module = backends.lower(program, "triton", {"weights": weights, "cuda_graphs": True})
    expected = backends.lower(program, "reference", {"weights": weights}) if weights else model
    assert {"matvec by fma", "matvec by dot", "split attention"} <= schedules(module)
    for batch, position in itertools.product((1, 5, 16), (0, 1, 63, 64, 700, 1099)):
        inputs = [x.cuda() for x in step(batch, position, shape.vocabulary)]
        got = module(*inputs)
        torch.testing.assert_close(got, expected(*inputs), rtol=0.05, atol=0.05)
        assert torch.equal(got, module(*inputs))
