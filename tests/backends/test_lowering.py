"""The registries, `lower`, and the reference backend against eager torch."""

import doctest
import importlib
import pickle
import pkgutil
import uuid
import weakref

import pytest
import torch
from torch import nn
from torch.export import Dim
from torch.utils._python_dispatch import TorchDispatchMode

from tests.backends.programs import BATCH, SEQ, export, layouts, lowered, operations
from truefold import backends
from truefold.backends.runtime.program import allowlist, operators
from truefold.backends.runtime.program.linker import Scope, link_halves
from truefold.compat import versions
from truefold.compat.torch_internals.calls import aten_calls


class Scale(backends.Backend):
    def compile(self, processed, method_compile_spec):
        return dict.fromkeys(method_compile_spec, processed)

    def execute(self, handle, inputs):
        return [inputs[0] * handle["factor"]]


class ScaleWithPreprocess(Scale):
    def preprocess(self, programs, method_compile_spec):
        return {"factor": 7}


@pytest.fixture
def name():
    return f"backend_{uuid.uuid4().hex}"


@pytest.fixture(scope="module")
def program():
    return export(torch.sin, torch.ones(2))


def test_the_registered_functions_output_is_the_processed_module(name, program):
    output, seen = {"factor": 3}, []
    backends.register_backend(name, Scale)
    assert not backends.has_preprocess(name)
    backends.register_preprocess(name, lambda *args: seen.append(args) or output)
    module = backends.lower(program, name, {"level": 2})
    assert backends.has_preprocess(name)
    assert seen == [({"forward": program}, {"forward": {"level": 2}})]
    assert module.processed_module is output
    assert module.method_compile_spec == {"forward": {"level": 2}}
    # A lambda cannot be pickled, so it is not in the module.
    assert pickle.loads(pickle.dumps(module))(torch.ones(2)).tolist() == [3, 3]


def test_a_preprocess_method_serves_until_a_function_is_registered(name, program):
    backends.register_backend(name, ScaleWithPreprocess)
    assert backends.lower(program, name).processed_module == {"factor": 7}
    backends.register_preprocess(name, lambda *args: {"factor": 3})
    assert backends.lower(program, name).processed_module == {"factor": 3}


def test_a_second_registration_is_an_error(name):
    backends.register_backend(name, Scale)
    backends.register_preprocess(name, print)
    for taken in (name, "reference"):
        with pytest.raises(ValueError, match="already registered"):
            backends.register_backend(taken, Scale)
        with pytest.raises(ValueError, match="already registered"):
            backends.register_preprocess(taken, repr)
    assert backends.get_preprocess(name) is print


def test_an_unknown_name_lists_the_known_ones(name, program):
    with pytest.raises(LookupError, match=r"no backend is named 'tpu'.*reference, triton"):
        backends.lower(program, "tpu")
    backends.register_backend(name, Scale)
    with pytest.raises(LookupError, match=r"no preprocess function is named.*reference, triton"):
        backends.lower(program, name)


@pytest.mark.parametrize(
    ("call", "error", "words"),
    [
        (lambda p: backends.register_backend("x", object), TypeError, "subclass of"),
        (lambda p: backends.register_preprocess("x", 3), TypeError, "callable"),
        (lambda p: backends.lower(nn.ReLU(), "reference"), TypeError, "torch.export.export"),
        (lambda p: backends.lower({}, "reference"), ValueError, "no method"),
        (lambda p: backends.lower({"save": p}, "reference"), ValueError, "cannot be named 'save'"),
        (lambda p: backends.lower({"a b": p}, "reference"), ValueError, "identifier"),
        (lambda p: backends.lower(p, "reference", {"fast": 1}), ValueError, "no option 'fast'"),
        (lambda p: backends.lower(p, "reference", {"a": {1}}), TypeError, "JSON"),
        (lambda p: backends.lower(p, "reference", {"forward": {}, "f": {}}), ValueError, "'f'"),
    ],
)
def test_bad_arguments(program, call, error, words):
    with pytest.raises(error, match=words):
        call(program)


def test_an_old_torch_is_told_which_it_needs(program, monkeypatch):
    monkeypatch.setattr(versions, "torch_version", lambda: versions.parse("2.0.1"))
    with pytest.raises(RuntimeError, match=r"lowering a model needs torch 2\.\d+ or later"):
        backends.lower(program, "reference")


def test_each_method_has_its_own_spec(name, program):
    backends.register_backend(name, ScaleWithPreprocess)
    module = backends.lower({"a": program, "b": program}, name, {"b": {"level": 1}})
    assert module.method_compile_spec == {"a": {}, "b": {"level": 1}}
    assert module.b(torch.ones(2)).tolist() == [7, 7]
    with pytest.raises(NotImplementedError, match="no method 'forward'; it has a, b"):
        module(torch.ones(2))


def test_reference_conforms():
    report = backends.check_conformance("reference")
    assert report and not report.declined, str(report)


@pytest.mark.parametrize("fault", ["strides", "reuse"])
def test_the_conformance_suite_catches_a_faulty_backend(name, fault):
    class Faulty(importlib.import_module("truefold.backends.runtime.reference").ReferenceBackend):
        def execute(self, handle, inputs):
            if fault == "strides" and not inputs[0].is_contiguous():
                inputs = [inputs[0].as_strided(inputs[0].shape, (inputs[0].shape[1], 1))]
            (result,) = super().execute(handle, inputs)
            if fault == "reuse":
                result = vars(self).setdefault(str(result.shape), result).copy_(result)
            return [result]

    backends.register_backend(name, Faulty)
    backends.register_preprocess(name, backends.get_preprocess("reference"))
    report = backends.check_conformance(name, models=["perceptron"])
    check = {"strides": "any strides", "reuse": "results outlive later calls"}[fault]
    assert not report and f"perceptron: {check}" in report.failed


def secret(x):
    return torch.ops.aten._unsafe_index(x, [torch.arange(len(x))])


def test_all_that_cannot_be_lowered_is_reported_with_its_lines():
    class Model(nn.Module):
        def forward(self, x):
            hidden = secret(x)
            raw = hidden.t().as_strided((2,), (1,))
            return raw + torch.cond(x.sum() > 0, secret, torch.cos, (raw.clone(),))

    with pytest.raises(backends.LoweringError) as caught:
        lowered(Model(), torch.ones(2, 3))
    message = str(caught.value)
    assert message.count("aten._unsafe_index.Tensor is not among the operators") == 2
    assert "as_strided.default reads the memory of a tensor that is not contiguous" in message
    line = Model.forward.__code__.co_firstlineno
    assert f"test_lowering.py:{line + 2}: raw = hidden.t()" in message


def _loop(x):
    def body(i, x):
        return i + 1, x * 2

    return torch.while_loop(lambda i, x: i < 3, body, (torch.tensor(0), x))[1]


def _in_place_through_a_view(x):
    y = x + 1
    y.view(-1)[::2] = 0
    y[0].mul_(3)
    return y


def _no_grad_and_autocast(x):
    with torch.no_grad():
        y = x.exp()
    with torch.autocast("cpu", torch.bfloat16):
        return y @ x.mT


def _operand_read_through_a_view(x):
    y = x.exp()
    view = y.mT
    return y.relu() * 2, view + 1, (y * 3).tanh()


FUNCTIONS = {
    "contiguous then view": lambda x: x.contiguous().view(-1) * 2,
    "bitcast": lambda x: x.contiguous().view(torch.int16),
    "complex": lambda x: (torch.view_as_complex(x[..., :2].contiguous()) * 1j).real,
    "as_strided": lambda x: x.contiguous().as_strided((x.shape[0], 2), (2, 1), 1),
    "sizes as numbers": lambda x: (x / x.shape[1] ** 0.5, x.shape[0] * x.shape[1] // 2),
    "sizes from data": lambda x: (x[x > 0].sum(), x.nonzero(), x.max().item()),
    "cond on data": lambda x: torch.cond(x.mean() > 0, torch.sin, torch.cos, (x,)),
    "cond on a size": lambda x: torch.cond(x.shape[0] > 2, torch.sin, torch.cos, (x,)),
    "while_loop": _loop,
    "in place": _in_place_through_a_view,
    "grad mode and autocast": _no_grad_and_autocast,
    "live operand": _operand_read_through_a_view,
    "promotion": lambda x: (x.long() + 1) / 2 + (x[:1, :1].exp() + x),
    "infinities": lambda x: x.masked_fill(x < 0, -torch.inf).nan_to_num(neginf=-1.0),
    "several results": lambda x: (*x.sort(-1), *x.max(1), *x.split(2, -1)),
    "einsum and indexing": lambda x: torch.einsum("bsd,btd->bst", x, x)[:, -1, None],
    "factories": lambda x: torch.arange(x.shape[1])[:, None] + torch.full((4,), 0.5) + x,
}


@pytest.mark.parametrize("function", FUNCTIONS.values(), ids=FUNCTIONS)
def test_equals_eager_at_other_sizes_and_strides(function, tmp_path):
    torch.manual_seed(0)
    lowered(function, torch.randn(3, 5, 4), dims=[{0: BATCH, 1: SEQ}]).save(tmp_path / "f.tfold")
    module = backends.load(tmp_path / "f.tfold")
    for shape in [(1, 1, 4), (2, 7, 4), (6, 2, 4)]:
        x = torch.randn(shape)
        for strided in (x, *layouts(x)):
            # An offset for `as_strided` counts from the start of the storage.
            expected = function(strided if function is FUNCTIONS["as_strided"] else x)
            torch.testing.assert_close(module(strided), expected)
            assert torch.equal(strided, x)


def test_a_channels_last_input_to_a_model_that_flattens():
    class Model(nn.Sequential):
        def forward(self, x):
            return super().forward(x).contiguous().view(x.shape[0], -1)

    model = Model(nn.Conv2d(3, 4, 3), nn.BatchNorm2d(4), nn.ReLU(inplace=True)).eval()
    module = lowered(model, torch.randn(2, 3, 6, 6), dims=[{0: BATCH}])
    x = torch.randn(3, 3, 6, 6).to(memory_format=torch.channels_last)
    torch.testing.assert_close(module(x), model(x).detach())


@pytest.mark.filterwarnings("ignore:The tensor attributes")
@pytest.mark.parametrize(
    "build",
    [
        lambda: nn.TransformerEncoderLayer(8, 2, 16, batch_first=True),
        pytest.param(
            lambda: nn.LSTM(8, 4, batch_first=True),
            marks=pytest.mark.skipif(
                not versions.torch_at_least("2.11"), reason="this torch cannot export an LSTM"
            ),
        ),
        lambda: nn.Sequential(nn.GroupNorm(1, 5), nn.Upsample(scale_factor=2), nn.AvgPool1d(3)),
        lambda: nn.utils.parametrizations.weight_norm(nn.ConvTranspose1d(5, 2, 3)),
    ],
)
def test_torchs_own_layers(build):
    model, x = build().eval().requires_grad_(False), torch.randn(2, 5, 8)
    torch.testing.assert_close(lowered(model, torch.randn_like(x))(x), model(x))


def test_batch_norm_in_training_updates_its_statistics():
    model = nn.BatchNorm1d(3)
    module = lowered(model, torch.randn(4, 3))
    for _ in range(2):
        x = torch.randn(4, 3)
        torch.testing.assert_close(module(x), model(x).detach())
    torch.testing.assert_close(dict(module.state_dict()), dict(model.state_dict()))


def test_dropout_draws_what_eager_draws():
    model, x = nn.Dropout(0.5), torch.ones(64)
    module = lowered(model, x)
    results = []
    for function in (module, model):
        torch.manual_seed(1)
        results.append(function(x))
    assert torch.equal(*results) and 0 < results[0].count_nonzero() < 64


def test_results_share_no_memory_that_eager_ones_do_not():
    class Model(nn.Module):
        def __init__(self):
            super().__init__()
            self.register_buffer("a", torch.zeros(2))
            self.register_buffer("b", torch.ones(2))
            self.weight = nn.Parameter(torch.full((2,), 5.0))

        def forward(self, x):
            old = self.a.clone()
            self.a.copy_(self.b)
            self.b.copy_(old)
            y = x + 1
            return old, self.weight[:1], x.clone(), y, y.clone()

    module, x = lowered(Model(), torch.zeros(2)), torch.zeros(2)
    first = module(x)
    assert first[0].tolist() == [0, 0]
    for result in first:
        result.add_(100)
    assert [r.tolist() for r in first[3:]] == [[101, 101]] * 2
    assert [r.tolist() for r in module(x)] == [[1, 1], [5], [0, 0], [1, 1], [1, 1]]
    assert module(x)[0].tolist() == [0, 0]


def test_lowering_copies_the_weights_and_leaves_the_program_alone():
    model, x = nn.Sequential(nn.Linear(2, 2), nn.Dropout(), nn.ReLU()).eval(), torch.ones(1, 2)
    program = export(model, x)
    before, expected = str(program), model(x).detach()
    module = backends.lower(program, "reference")
    model[0].bias.data += 9
    assert str(program) == before
    assert torch.equal(module(x), expected)
    assert operations(module) == ["aten.linear.default", "aten.relu_.default"]


def test_each_intermediate_is_freed_after_its_last_use():
    made, most_alive = [], []

    class Watch(TorchDispatchMode):
        def __torch_dispatch__(self, func, types, args=(), kwargs=None):
            most_alive.append(sum(ref() is not None for ref in made))
            made.append(weakref.ref(result := func(*args, **kwargs or {})))
            return result

    module = lowered(lambda x: x.sin().cos().sin().cos().sin().cos(), x := torch.ones(3))
    with Watch():
        module(x)
    assert most_alive == [0, 1, 1, 1, 1, 1]


def test_a_block_can_be_cut_before_any_step():
    def function(x, y):
        low, high = (x @ y).aminmax(dim=0)
        return low.sin() * y, x + high, low

    args = torch.randn(2, 3, 3).unbind()
    block = lowered(function, *args).processed_module["methods"]["forward"]
    for last_steps in range(len(block["steps"]) + 1):
        head, tail = link_halves(block, Scope({}, torch.device("cpu"), {}), last_steps)
        torch.testing.assert_close(tail(None, *head(None, *args)), function(*args))


def test_the_default_dtype_of_the_caller_does_not_reach_factories():
    module = lowered(lambda x: x + torch.ones(2), x := torch.ones(2))
    torch.set_default_dtype(torch.float64)
    try:
        assert module(x).dtype == torch.float32
    finally:
        torch.set_default_dtype(torch.float32)


@pytest.mark.parametrize("saved", [False, True])
@pytest.mark.parametrize("strict", [False, True])
def test_what_export_assumed_of_sizes_is_checked(saved, strict, tmp_path):
    class Model(nn.Module):
        def forward(self, x, *rest):
            assert x.shape[0] % 2 == 0 and x.shape[0] < rest[0]["y"].shape[0]
            return x.view(2, -1), rest[0]["y"] + 1

    args = (torch.ones(4), {"y": torch.ones(7)})
    dims = ({0: Dim.AUTO}, ({"y": {0: Dim.AUTO}},))
    program = torch.export.export(Model(), args, dynamic_shapes=dims, strict=strict)
    if saved:
        torch.export.save(program, tmp_path / "m.pt2")
        program = torch.export.load(tmp_path / "m.pt2")
    module = backends.lower(program, "reference")
    assert module(torch.ones(6), {"y": torch.ones(9)})[0].shape == (2, 3)
    for x, y in [(7, 9), (6, 6)]:
        with pytest.raises(backends.InputError, match=r"do not fit together.*dim 0 of 'x'"):
            module(torch.ones(x), {"y": torch.ones(y)})


def test_every_name_on_the_allowlist_is_an_operator():
    known = {name.split("::")[1].split(".")[0] for name in torch._C._dispatch_get_all_op_names()}
    known |= {"cholesky", "qr"}  # Gone in torch 2.14, and still wanted beside an earlier one.
    assert not [name for name in allowlist.NAMES if name not in known and f"{name}_" not in known]


def test_quick_bindings_take_the_schemas_arguments():
    x, image = torch.randn(2, 4), torch.randn(1, 2, 4, 4)
    cube, kernel, two = torch.randn(2, 4, 4), torch.randn(2, 2, 3, 3), torch.rand(2) + 1
    conv = ([1, 1], [1, 1], [1, 1])
    arguments = {
        "addmm": (two, x, x.t()),
        "as_strided": (x, [2, 2], [1, 2], 1),
        "baddbmm": (cube, cube, cube),
        "batch_norm": (image, two, two, two, two, False, 0.1, 1e-3, False),
        "bmm": (cube, cube),
        "cat": ([x, x], 1),
        "conv1d": (image[..., 0], kernel[..., 0], two, [2], [1], [1], 1),
        "conv2d": (image, kernel, two, *conv, 1),
        "conv3d": (image[..., None], kernel[..., None], two, [1] * 3, [1] * 3, [1] * 3, 1),
        "convolution": (image, kernel, two, *conv, True, [0, 0], 1),
        "embedding": (x, torch.tensor([1, 0]), 0, False, False),
        "empty_strided": ([0, 2], [2, 1]),
        "expand": (x, [3, 2, 4]),
        "group_norm": (image, 2, two, two, 1e-3, False),
        "layer_norm": (x, [4], x[0], x[1], 1e-3, False),
        "linear": (x, x, two),
        "max_pool2d": (image, [2, 2], [], [1, 1], [1, 1], True),
        "mean": (x, [1], True),
        "permute": (cube, [2, 0, 1]),
        "reshape": (x, [-1, 2]),
        "scaled_dot_product_attention": (cube, cube, cube, None, 0.0, True),
        "select": (x, 1, 2),
        "split": (x, 3, 1),
        "transpose": (cube, 0, 2),
        **dict.fromkeys(["matmul", "mm"], (x, x.t())),
        **dict.fromkeys(["add", "sub", "mul", "div"], (x, x[0])),
        **dict.fromkeys(["log_softmax", "softmax", "pow", "sym_size", "unsqueeze"], (x, 1)),
    }
    for name in aten_calls.QUICK:
        base, overload = name.split(".")
        first, *rest = arguments.get(base.rstrip("_"), (x.abs(),))
        quick = operators.resolve(f"aten.{name}").call
        boxed = getattr(getattr(torch.ops.aten, base), overload)
        results = [f(first.clone() if base.endswith("_") else first, *rest) for f in (quick, boxed)]
        assert quick is aten_calls.QUICK[name]
        torch.testing.assert_close(*results, rtol=0, atol=0, msg=name)


def test_doctests():
    names = [m.name for m in pkgutil.walk_packages(backends.__path__, "truefold.backends.")]
    results = [doctest.testmod(importlib.import_module(n)) for n in ["truefold.backends", *names]]
    assert sum(r.failed for r in results) == 0 < sum(r.attempted for r in results)
