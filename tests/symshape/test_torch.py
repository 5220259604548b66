"""The shape rules and the bridge, against torch on real tensors."""

import doctest
import importlib
import io
import itertools
import math
import random

import pytest
import torch
from torch import nn
from torch.fx.experimental.proxy_tensor import make_fx
from torch.nn import functional

from tests.harness.depth import examples
from truefold import symshape
from truefold.compat import versions
from truefold.symshape import ShapeEnv, shapes, torch_bridge


def needs(release):
    return pytest.mark.skipif(not versions.torch_at_least(release), reason=f"needs torch {release}")


def some_shape(rng, ranks=(0, 1, 2, 3), sizes=(0, 1, 1, 2, 2, 3, 6)):
    return tuple(rng.choice(sizes) for _ in range(rng.choice(ranks)))


# Each of these returns input shapes, our rule on shapes, and torch's operation on tensors.


def broadcast(rng):
    return [some_shape(rng) for _ in range(3)], shapes.broadcast, lambda a, b, c: a + b + c


def reshape(rng):
    new = some_shape(rng, (1, 2, 3), (-1, -1, 0, 1, 2, 3))
    return [some_shape(rng)], lambda x: shapes.reshape(x, new), lambda x: x.reshape(new)


def slicing(rng):
    start, stop = (rng.choice((None, -9, -2, -1, 0, 1, 2, 9)) for _ in range(2))
    dim, step = rng.randint(-2, 1), rng.randint(0, 3)
    arguments = (dim, start, stop, step)
    return (
        [some_shape(rng)],
        lambda x: shapes.slice(x, *arguments),
        lambda x: torch.ops.aten.slice(x, *arguments),
    )


def cat(rng):
    dim = rng.randint(-1, 0)
    inputs = [some_shape(rng, (1, 2, 2, 2), (0, 2, 2, 2, 3)) for _ in range(3)]
    return inputs, lambda *xs: shapes.cat(xs, dim), lambda *xs: torch.cat(xs, dim)


def matmul(rng):
    inputs = [some_shape(rng, (0, 1, 2, 3, 4), (1, 2, 2, 3)) for _ in range(2)]
    return inputs, shapes.matmul, torch.matmul


def _image(rng):
    return (
        *some_shape(rng, (0, 1), (1, 2)),
        rng.choice((2, 4)),
        rng.randint(1, 9),
        rng.randint(1, 9),
    )


def _window(rng):
    stride = (rng.randint(1, 3), rng.randint(1, 2))
    return {"stride": stride, "padding": rng.randint(0, 2), "dilation": rng.randint(1, 2)}


def conv(rng):
    options = {**_window(rng), "groups": rng.randint(1, 2)}
    if rng.random() < 0.2:
        options |= {"padding": rng.choice(("same", "valid")), "stride": rng.randint(1, 2)}
    return (
        [_image(rng), (rng.choice((2, 3, 4)), 2, rng.choice((1, 3)), 3)],
        lambda x, w: shapes.conv(x, w, **options),
        lambda x, w: functional.conv2d(x, w, **options),
    )


def conv_transpose(rng):
    options = {**_window(rng), "groups": rng.randint(1, 2), "output_padding": rng.randint(0, 1)}
    return (
        [(2, *_image(rng)[-3:-2], rng.randint(4, 7), 5), (4, 3, rng.randint(2, 3), 3)],
        lambda x, w: shapes.conv_transpose(x, w, **options),
        lambda x, w: functional.conv_transpose2d(x.double(), w.double(), **options),
    )


def pool(rng):
    kernel, options = (rng.randint(1, 4), 4), {**_window(rng), "ceil_mode": rng.random() < 0.6}
    return (
        [_image(rng)],
        lambda x: shapes.pool(x, kernel, **options),
        lambda x: functional.max_pool2d(x, kernel, **options),
    )


@pytest.mark.filterwarnings("ignore:Using padding=.same.")
@pytest.mark.parametrize(
    "case", [broadcast, reshape, slicing, cat, matmul, conv, conv_transpose, pool]
)
def test_shape_rules_agree_with_torch_wherever_their_guards_hold(case):
    def by_torch(inputs):
        try:
            return tuple(operation(*map(torch.zeros, inputs)).shape)
        except (RuntimeError, IndexError):
            return None

    def by_rule(inputs):
        try:
            return rule(*inputs)
        except symshape.ShapeError:
            return None

    rng = random.Random(0)
    accepted = refused = elsewhere = 0
    for _ in range(examples(brief=80, deep=200)):
        inputs, rule, operation = case(rng)
        env = ShapeEnv()
        symbolic = [
            tuple(env.symbol(hint=n) if rng.random() < 0.7 else n for n in x) for x in inputs
        ]
        expected, result = by_torch(inputs), by_rule(symbolic)
        assert by_rule(inputs) == expected, inputs
        assert (result is None) == (expected is None), inputs
        refused += result is None
        accepted += result is not None
        moved = (
            {k: v + rng.choice((0, 0, 0, 1, -1)) for k, v in env.hints.items()} for _ in "1234"
        )
        for values in filter(env.holds, (env.hints, *moved)):
            elsewhere += values != env.hints
            there = [symshape.compile_expressions(x)(values) for x in symbolic]
            output = result and symshape.compile_expressions(result)(values)
            assert output == by_torch(there), (there, values)
    assert accepted > 5 and refused > 5 and elsewhere > 2


def test_shape_rules_need_no_hints():
    env = ShapeEnv()
    b, t, u = env.symbol("b", min=1), env.symbol("t", min=2), env.symbol("u", min=2)
    assert str(shapes.reshape((b, t, 768), (b, t, -1, 64))) == "(b, t, 12, 64)"
    assert str(shapes.slice((b, t), 1, 0, 512)) == "(b, min(t, 512))"
    assert str(shapes.cat([(b, t), (b, u)], 1)) == "(b, t + u)"
    assert shapes.is_contiguous((b, t), shapes.contiguous_strides((b, t))) is True
    assert not env.guards
    assert str(shapes.matmul((b, 3, t), (8, u, 5))) == "(8, 3, 5)"
    assert [str(guard) for guard in env.guards] == ["t == u", "b == 1 or b == 8"]
    with pytest.raises(symshape.ShapeError, match=r"cannot multiply \(3, t\) by \(t \+ 1, 2\)"):
        shapes.matmul((3, t), (t + 1, 2))


def test_symbolic_slice_ends():
    env = ShapeEnv()
    size, start, stop = env.symbol("n"), env.symbol("i", min=None), env.symbol("j", min=None)
    length = symshape.compile_expressions(shapes.slice((size,), 0, start, stop, 2))
    for n, i, j in itertools.product(range(5), range(-6, 7), range(-6, 7)):
        assert length({"n": n, "i": i, "j": j}) == (len(range(n)[i:j:2]),)
    assert not env.guards


def test_contiguity_agrees_with_torch():
    env, rng = ShapeEnv(), random.Random(0)
    sizes, strides = ([env.symbol() for _ in range(4)] for _ in range(2))
    tests = [
        shapes.is_contiguous(sizes, strides),
        shapes.is_contiguous(sizes, strides, (0, 2, 3, 1)),
    ]
    check, fresh = map(symshape.compile_expressions, (tests, shapes.contiguous_strides(sizes)))
    seen = set()
    for _ in range(400):
        x = torch.empty(some_shape(rng, (4,), (0, *(1, 2, 3) * 4))).permute(rng.sample(range(4), 4))
        values = dict(zip(env.symbols, (*x.shape, *x.stride()), strict=True))
        last = x.is_contiguous(memory_format=torch.channels_last) or not x.numel()
        assert check(values) == (x.is_contiguous(), last)
        assert fresh(values) == torch.empty(x.shape).stride()
        seen.add(check(values))
    assert len(seen) == 4 and not env.guards


@pytest.mark.parametrize("name", ["torch_fx", pytest.param("torch_meta", marks=needs("2.4"))])
def test_doctests(name):
    failed, attempted = doctest.testmod(importlib.import_module("truefold.symshape." + name))
    assert attempted and not failed


def test_a_recorded_graph_computes_what_was_traced():
    def sizes(n, m):
        rows = (n + 7) // 8 if n > 4 else n
        return rows * m, symshape.sym_max(math.ceil(m / 3), 2), round(n * 0.37, 1), 2**rows > m, 5

    env = ShapeEnv()
    n, m = env.symbol("n", 20), env.symbol("x):\n  1/0 #", 4)
    with torch_bridge.FxRecorder(n, m) as recorder:
        outputs = sizes(n, m)
    module = recorder.graph_module(outputs)
    for values in itertools.product((5, 16, 33), (0, 7, 40)):
        assert module(*values) == sizes(*values)
    assert repr(module(n, m)) == repr(outputs)
    stray = n + 100
    with recorder, pytest.raises(ValueError, match=r"n \+ 100 is neither an input"):
        stray * 2


class Attention(nn.Module):
    def __init__(self):
        super().__init__()
        self.norm, self.qkv, self.out = nn.LayerNorm(32), nn.Linear(32, 96), nn.Linear(32, 32)

    def forward(self, x):
        b, t, c = x.shape
        q, k, v = (y.view(b, t, 4, 8).transpose(1, 2) for y in self.qkv(self.norm(x)).split(c, -1))
        y = functional.scaled_dot_product_attention(q, k, v, is_causal=True)
        return x + self.out(y.transpose(1, 2).reshape(b, t, c))


def conv_net():
    # No stride along the symbolic height: torch 2.11's pooling would branch on the remainder.
    pooling = nn.MaxPool2d((1, 2))
    return nn.Sequential(nn.Conv2d(3, 8, 3, 2, 1), nn.BatchNorm2d(8), pooling, nn.Flatten())


def sequence(b, t):
    return b, t, 32


MODULES = {
    "linear": (lambda: nn.Linear(32, 4), sequence, "(b, t, 4)"),
    "attention": (Attention, sequence, "(b, t, 32)"),
    "encoder": (lambda: nn.TransformerEncoderLayer(32, 4, 64), sequence, "(b, t, 32)"),
    "conv": (conv_net, lambda b, t: (b, 3, t, 16), "(b, 32*((t + 1) // 2))"),
    "view": (lambda: lambda x: x.view(x.shape[0], -1, 64), sequence, "(b, t // 2, 64)"),
    "slice": (lambda: lambda x: torch.cat([x[:, 1::2], x], 1), sequence, "(b, t + t // 2, 32)"),
}


@needs("2.4")
@pytest.mark.parametrize("hinted", [True, False])
@pytest.mark.parametrize("name", MODULES)
def test_real_modules_run_on_our_symbols(name, hinted):
    make, shape, expected = MODULES[name]
    module, env = make(), ShapeEnv()
    b, t = env.symbol("b", 3 if hinted else None, 2), env.symbol("t", 20 if hinted else None, 8)
    sizes = torch_bridge.output_sizes(module, torch_bridge.meta_tensor(shape(b, t)))
    assert str(sizes) == expected
    assert [str(guard) for guard in env.guards] == (["t % 2 == 0"] if name == "view" else [])
    for values in ({"b": 2, "t": 8}, {"b": 5, "t": 14}):
        real = module(torch.ones(shape(**values)))
        assert symshape.compile_expressions(sizes)(values) == real.shape


@needs("2.4")
def test_a_models_own_branch_is_a_guard_at_its_line():
    def crop(x):
        return x[:, :16] if x.shape[1] > 16 else x

    env = ShapeEnv()
    sizes = torch_bridge.output_sizes(crop, torch_bridge.meta_tensor((4, env.symbol("t", 20, 2))))
    assert repr(sizes) == "(4, 16)"
    assert not env.holds({"t": 16}) and env.holds({"t": 17})
    line = crop.__code__.co_firstlineno + 1
    assert {(guard.filename, guard.lineno) for guard in env.guards} == {(__file__, line)}


@needs("2.4")
@pytest.mark.parametrize("read", [bool, int, float, torch.Tensor.item])
@pytest.mark.parametrize("dtype", [torch.bool, torch.int64, torch.float32])
def test_reading_a_tensors_data_is_an_error_that_says_so(read, dtype):
    x = torch_bridge.meta_tensor((ShapeEnv().symbol("n", hint=7, min=2),), dtype=dtype)
    with pytest.raises(RuntimeError, match="reads a tensor's data"):
        torch_bridge.output_sizes(lambda x: read(x[0]), x)


@needs("2.4")
def test_a_run_leaves_the_module_as_it_was():
    module = conv_net()
    before = {name: value.clone() for name, value in module.state_dict().items()}
    torch_bridge.output_sizes(module, torch.ones(2, 3, 8, 8))
    torch.testing.assert_close(module.state_dict(), before, rtol=0, atol=0)


@needs("2.4")
@pytest.mark.parametrize("order", [(0, 1, 2, 3), (0, 3, 1, 2), (3, 1, 0, 2)])
@pytest.mark.parametrize("step", [1, 2])
def test_layouts_that_torch_asks_about(order, step):
    real = torch.empty(2, 4, 5, 3 * step)[..., ::step].permute(order)
    env = ShapeEnv()
    x = torch_bridge.meta_tensor(*env.sizes_and_strides(real.shape, real.stride()))
    for layout in (torch.contiguous_format, torch.channels_last):
        assert x.is_contiguous(memory_format=layout) == real.is_contiguous(memory_format=layout)
    with torch_bridge.tracing():
        strides = torch_bridge.from_torch(torch.empty_like(x).stride())
    assert symshape.compile_expressions(strides)(env.hints) == torch.empty_like(real).stride()


@needs("2.1")
def test_torchs_arithmetic_on_our_numbers():
    def compute(n):
        scaled = torch.sym_int(torch.sym_float(n) * 1.5)
        return [3 - n, -n % 3, n / 2, 2**n, scaled, torch.sym_max(n, 5), math.ceil(n / 4), n > 4]

    env = ShapeEnv()
    n = torch_bridge.to_torch(env.symbol("n", 7, min=1))
    assert isinstance(n, torch.SymInt)
    results = symshape.compile_expressions(torch_bridge.from_torch(compute(n)))
    assert all(list(results({"n": k})) == compute(k) for k in range(1, 9)) and not env.guards


@pytest.mark.skipif(versions.torch_at_least("2.1"), reason="this torch has all that is needed")
def test_an_old_torch_is_told_what_is_needed():
    with pytest.raises(RuntimeError, match=r"to_torch needs torch 2\.1"):
        torch_bridge.to_torch(ShapeEnv().symbol())
    with pytest.raises(RuntimeError, match=r"from_exported needs torch 2\.9"):
        torch_bridge.from_exported(None)


class Exported(nn.Module):
    def forward(self, x, extras):
        pairs = x.view(x.shape[0], -1, 2) if x.shape[1] > x.shape[0] else x
        larger = functional.interpolate(x[None], scale_factor=1.5)
        return pairs, larger, extras["y"][1:], extras["y"].nonzero()


@pytest.fixture(scope="module")
def program():
    batch = torch.export.Dim("batch", min=2, max=64)
    dynamic = {"x": {0: batch, 1: torch.export.Dim.AUTO}, "extras": {"y": {0: 2 * batch + 1}}}
    inputs = (torch.ones(3, 8), {"y": torch.ones(7)})
    return torch.export.export(Exported(), inputs, dynamic_shapes=dynamic)


@needs("2.9")
@pytest.mark.parametrize("saved", [False, True])
@pytest.mark.parametrize("hints", [False, True])
def test_the_way_back_from_an_exported_program(program, saved, hints):
    if saved:
        file = io.BytesIO()
        torch.export.save(program, file)
        program = torch.export.load(io.BytesIO(file.getvalue()))
    sizes = torch_bridge.from_exported(program, hints=hints)
    env = sizes.env
    rows, columns = map(str, sizes.inputs["x"])
    assert str(sizes.inputs["extras_y"]) == f"(2*{rows} + 1,)"
    assert env.ranges[rows] == (2, 64) and env.ranges[columns][1] is None
    assert env.hints == ({rows: 3, columns: 8} if hints else {})

    *known, found = (node.meta["val"].shape for node in program.graph.output_node().args[0])
    outputs = [symshape.compile_expressions(map(sizes.convert, shape)) for shape in known]
    for b, c in itertools.product((2, 5, 9), range(4, 13)):
        values = {rows: b, columns: c}
        assert env.holds(values) == (c > b and c % 2 == 0), values
        if env.holds(values):
            real = Exported()(torch.ones(b, c), {"y": torch.ones(2 * b + 1)})
            assert [output(values) for output in outputs] == [x.shape for x in real[:3]]

    count = sizes.convert(found[0])
    assert count.node.hint is None and env.bounds(count) == (0, 129)


@needs("2.9")
def test_the_way_back_from_a_traced_graph():
    def function(x, y):
        return torch.cat([x, y])[::2] if x.shape[0] <= 9 else x

    graph = make_fx(function, tracing_mode="symbolic")(torch.ones(5), torch.ones(7)).graph
    x, y = (node.meta["val"] for node in graph.find_nodes(op="placeholder"))
    sizes = torch_bridge.from_traced([x, None, 3, y])
    a, b = str(x.shape[0]), str(y.shape[0])
    assert sizes.env.ranges == {a: (2, 9), b: (2, None)}
    assert not sizes.env.hints and not sizes.env.guards
    length = sizes.convert(graph.output_node().args[0].meta["val"].shape[0])
    for m, n in itertools.product((2, 9), (2, 3, 40)):
        real = function(torch.ones(m), torch.ones(n))
        assert symshape.evaluate(length, {a: m, b: n}) == len(real)
    assert not torch_bridge.from_traced([torch.ones(2)]).env.symbols
