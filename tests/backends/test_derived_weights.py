"""What the triton backend works out from a model's weights, and loading new ones after that."""

import copy

import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.utils._python_dispatch import TorchDispatchMode

from tests.backends.programs import BATCH, export, fused, kernels, lowered, report
from truefold import backends


class Residual(nn.Module):
    def __init__(self):
        super().__init__()
        self.stem = nn.Sequential(nn.Conv2d(3, 8, 3), nn.BatchNorm2d(8), nn.ReLU(), nn.MaxPool2d(2))
        self.early_norm = nn.BatchNorm2d(8, affine=False)
        self.depthwise = nn.Conv2d(8, 8, 3, padding="same", groups=8, bias=False)
        self.norm, self.last = nn.BatchNorm2d(8), nn.Conv2d(8, 4, 1)

    def forward(self, x):
        x = self.stem(x)
        x = (x + self.norm(self.depthwise(self.early_norm(x)))).relu()
        return self.last(x), x.flatten(1)


class Convolutions(TorchDispatchMode):
    def __init__(self):
        super().__init__()
        self.channel_strides = []

    def __torch_dispatch__(self, operator, types, args=(), kwargs=None):
        if "conv" in str(operator):
            self.channel_strides.append(args[0].stride(1))
        return operator(*args, **kwargs or {})


def trained():
    model = Residual()
    for _ in range(3):
        model(torch.randn(4, 3, 8, 8) * 3 + 1)
    for parameter in model.parameters():
        nn.init.normal_(parameter, std=0.5)
    return model.eval().requires_grad_(False)


def check(module, model, *inputs):
    got = module(*(x.to(module.device) for x in inputs))
    torch.testing.assert_close(
        got, model(*inputs), check_device=False, equal_nan=True, rtol=1e-2, atol=1e-2
    )
    return got


def left(module):
    return {each["op"].split(".")[1] for each in report(module)["left to ATen"]}


def test_batch_norms_fold_and_convolutions_are_channels_last(kernel_device):
    torch.manual_seed(0)
    model, x = trained(), torch.randn(2, 3, 8, 8)
    module = fused(model, x, dims=[{0: BATCH}])
    assert left(module) == {"conv2d"}
    assert sum(x.dim() == 4 for x in module.state_dict().values()) == 3
    with Convolutions() as seen:
        image, _ = module(x.to(module.device))
    assert seen.channel_strides == [1] * 3
    assert image.is_contiguous()
    check(module, model, torch.randn(1, 3, 8, 8))

    own, other = copy.deepcopy(module.state_dict()), trained()
    module.load_state_dict(other.state_dict())
    check(module, other, x)
    module.load_state_dict(own)
    check(module, model, x)


def test_a_small_pool_joins_the_work_before_it(kernel_device):
    model = nn.Sequential(nn.Conv2d(3, 4, 1), nn.ReLU(), nn.MaxPool2d(3, 2, 1))
    x = torch.randn(2, 3, 7, 9)
    x[0, 0, 2, 3] = torch.nan
    module = fused(model, x, dims=[{0: BATCH}])
    assert any({"add", "relu", "max_pool2d"} <= set(each) for each in kernels(module))
    check(module, model, x)


@pytest.mark.parametrize(
    "window, stride, padding, stored",
    [((4, 2), (4, 2), 0, [8, 1, 1, 24]), (7, 2, 3, [8, 4, 4, 16]), (3, 1, 1, [8, 3, 3, 3])],
)
def test_the_cells_of_a_stride_become_channels(kernel_device, window, stride, padding, stored):
    torch.manual_seed(0)
    model, other = (nn.Conv2d(3, 8, window, stride, padding).half() for _ in range(2))
    x = torch.randn(5, 3, 8, 6).half()
    module = fused(model, x, dims=[{0: BATCH}])
    assert left(module) == {"conv2d"} and len(kernels(module)) == 2
    assert list(module.state_dict()["weight (NHWC)"].shape) == stored
    assert check(module, model, x).is_contiguous()
    module.load_state_dict(other.state_dict())
    check(module, other, x[:1])


class Bottlenecks(nn.Module):
    def __init__(self):
        super().__init__()
        self.stem, self.shortcut = nn.Conv2d(8, 8, 1), nn.Conv2d(8, 16, 1, 2)
        self.a, self.b = nn.Conv2d(8, 8, 3, 2, 1), nn.Conv2d(8, 16, 1)
        self.c, self.last = nn.Conv2d(16, 16, 3, padding=2, dilation=2), nn.Conv2d(16, 8, 1)

    def forward(self, x):
        x = F.max_pool2d(self.stem(x).relu(), 3, 2, 1)
        x = (self.b(self.a(x).relu()) + self.shortcut(x)).relu()
        return self.last((x + self.c(x)).relu()).mean((2, 3))


def test_cudnn_applies_the_relus_that_would_be_passes_of_their_own(kernel_device):
    torch.manual_seed(0)
    model, x = Bottlenecks().half(), torch.randn(2, 8, 12, 12).half()
    x[1, 0, 0, 0] = torch.nan
    module = fused(model, x, dims=[{0: BATCH}])
    calls = {each["op"]: each["calls"] for each in report(module)["left to ATen"]}
    assert calls == {"aten.conv2d.default": 3, "truefold.convolution_relu": 3}
    assert [each for each in kernels(module) if "relu" in each] == [["add", "relu", "max_pool2d"]]
    with Convolutions() as seen:
        module(x.to(module.device))
    assert seen.channel_strides == [1] * 6
    check(module, model, x)


class Encoder(nn.Module):
    def __init__(self, bias):
        super().__init__()
        self.q, self.v, self.up, self.down = (nn.Linear(16, 16, bias) for _ in range(4))
        self.k = nn.Linear(16, 16, bias=False)

    def forward(self, x):
        q, k, v = (f(x).unflatten(-1, (2, 8)).transpose(1, 2) for f in (self.q, self.k, self.v))
        mixed = F.scaled_dot_product_attention(q, k, v).transpose(1, 2).flatten(2)
        return self.down(self.up(mixed).relu())


@pytest.mark.parametrize("bias", [False, True])
def test_projections_are_one_product_and_cublas_applies_a_relu(kernel_device, bias):
    torch.manual_seed(0)
    (model, other), x = (Encoder(bias).half() for _ in range(2)), torch.randn(3, 20, 16).half()
    module = fused(model, x, dims=[{0: BATCH}])
    calls = {each["op"].split(".")[1]: each["calls"] for each in report(module)["left to ATen"]}
    assert calls == {"linear": 2, "scaled_dot_product_attention": 1, "linear_relu": 1}
    assert not kernels(module) and "k.weight" not in module.state_dict()
    check(module, model, x)
    module.load_state_dict(other.state_dict())
    check(module, other, x[:1])


def test_convolutions_over_time_are_channels_last(kernel_device):
    layers = nn.Conv1d(4, 8, 3, padding=1), nn.GELU(), nn.Conv1d(8, 6, 3, stride=2, dilation=2)
    model, x = nn.Sequential(*layers).requires_grad_(False), torch.randn(2, 4, 11)
    module = fused(model, x, dims=[{0: BATCH}])
    with Convolutions() as seen:
        module(x.to(module.device))
    assert seen.channel_strides == [1, 1]
    assert check(module, model, x).is_contiguous()


@pytest.mark.parametrize("factor, launches", [(0.25, []), (0.3, [["mul"]])])
def test_attention_reads_its_operands_where_they_lie(kernel_device, factor, launches):
    def attend(*rows):
        q, k, v = (
            x.unflatten(-1, (2, 8)).transpose(1, 2).contiguous()
            for x in (rows[0] * factor, *rows[1:])
        )
        return F.scaled_dot_product_attention(q, k, v).transpose(1, 2).flatten(2).sort(-1)[0]

    inputs = [torch.randn(2, 12, 16) for _ in range(3)]
    module = fused(attend, *inputs)
    assert kernels(module) == launches
    check(module, attend, *inputs)


def test_attention_that_is_a_result_keeps_its_strides(kernel_device):
    def attend(x):
        return F.scaled_dot_product_attention(*[x.transpose(1, 2).contiguous()] * 3)

    x = torch.randn(2, 12, 2, 8, device=kernel_device)
    assert fused(attend, x)(x).stride() == attend(x).stride()


@pytest.mark.parametrize("rows", [1, 3])
def test_a_bias_is_not_made_for_each_row_of_the_batch(kernel_device, rows):
    def attend(x, bias, shown):
        masked = torch.where(shown.expand(3, 1, 12, 12), bias, -1e9)
        return F.scaled_dot_product_attention(x, x, x, masked)

    inputs = torch.randn(3, 2, 12, 8), torch.randn(1, 2, 12, 12), torch.rand(rows, 1, 1, 12) > 0.3
    module = fused(attend, *inputs)
    assert [each["shape"] for each in report(module)["kernels"]] == [f"float32[{rows}, 2, 12, 12]"]
    check(module, attend, *inputs)


class RelativeBias(nn.Module):
    def __init__(self):
        super().__init__()
        self.table, self.gain = nn.Embedding(31, 2), nn.Parameter(torch.randn(8))
        self.register_buffer("offset", torch.randn(8), persistent=False)

    def forward(self, x):
        places = torch.arange(x.shape[2], device=x.device)
        bias = self.table(places[:, None] - places + 15).permute(2, 0, 1)[None]
        query = x * (self.gain.exp() + self.offset)
        return F.scaled_dot_product_attention(query, x, x, bias.expand(x.shape[0], -1, -1, -1))


@pytest.mark.parametrize("dynamic", [False, True])
def test_a_learned_bias_has_its_keys_innermost(kernel_device, monkeypatch, dynamic):
    model, x = RelativeBias().requires_grad_(False), torch.randn(3, 2, 12, 8)
    module = fused(model, x, dims=[{2: torch.export.Dim("length", max=16)} if dynamic else None])
    made = {name for each in kernels(module) for name in each}
    assert "exp" not in made and ("embedding" in made) == dynamic
    model.table.weight.normal_()
    model.gain.normal_()
    module.load_state_dict(model.state_dict())
    check(module, model, x)
    masks, attention = [], F.scaled_dot_product_attention
    monkeypatch.setattr(
        F, "scaled_dot_product_attention", lambda *a, **k: masks.append(a[3]) or attention(*a, **k)
    )
    module(x.to(module.device))
    assert [(each.shape, each.stride(-1)) for each in masks] == [((1, 2, 12, 12), 1)]


def test_a_narrow_weight_is_not_widened_and_a_result_is_not_a_weight(kernel_device):
    class Model(nn.Module):
        def __init__(self):
            super().__init__()
            self.register_buffer("levels", torch.randint(-8, 8, (6, 4), dtype=torch.int8))
            self.register_buffer("scale", torch.rand(4))

        def forward(self, x):
            return x * (self.levels * self.scale), self.scale.sqrt()

    model, x = Model(), torch.randn(6, 4)
    module = fused(model, x)
    assert set(module.state_dict()) == {"levels", "scale"}
    check(module, model, x)[1].zero_()
    check(module, model, x)


def test_methods_share_what_is_derived(kernel_device):
    class Model(nn.Module):
        def __init__(self):
            super().__init__()
            self.matrix = nn.Parameter(torch.randn(8, 4))

        def forward(self, x):
            return x @ self.matrix

    model = Model().requires_grad_(False)
    programs = {"many": export(model, torch.ones(30, 8)), "few": export(model, torch.ones(1, 8))}
    module = backends.lower(programs, "triton")
    assert list(module.state_dict()) == ["matrix (transposed)"]
    for method, rows in ((module.many, 30), (module.few, 1)):
        x = torch.randn(rows, 8)
        torch.testing.assert_close(method(x.to(module.device)).cpu(), model(x))


class Scaled(torch.Tensor):
    """A weight of integers and a scale, held as torchao holds its own."""

    def __new__(cls, levels, scale):
        return cls._make_wrapper_subclass(cls, levels.shape, dtype=scale.dtype)

    def __init__(self, levels, scale):
        self.levels, self.scale = levels, scale

    def __tensor_flatten__(self):
        return ["levels", "scale"], None

    @staticmethod
    def __tensor_unflatten__(inner, *_):
        return Scaled(**inner)

    @classmethod
    def __torch_dispatch__(cls, operator, types, args=(), kwargs=None):
        if operator is torch.ops.aten.detach.default:
            return Scaled(args[0].levels, args[0].scale)
        plain = (x.levels * x.scale if isinstance(x, Scaled) else x for x in args)
        return operator(*plain, **kwargs or {})


def test_a_weight_that_is_a_tensor_subclass_is_taken_apart():
    levels, x = torch.randint(-8, 8, (3, 4), dtype=torch.int8), torch.randn(2, 4)
    layer = nn.Linear(4, 3, bias=False)
    layer.weight = nn.Parameter(Scaled(levels, torch.tensor(0.5)), requires_grad=False)
    module = lowered(layer, x)
    assert torch.int8 in {each.dtype for each in module.state_dict().values()}
    torch.testing.assert_close(module(x), x @ levels.t().float() / 2)
