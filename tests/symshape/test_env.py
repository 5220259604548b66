"""Symbols, guards, JSON and the limits."""

import copy
import itertools
import json
import math
import pickle
import random
import sys
from pathlib import Path

import pytest

from tests.harness.depth import examples
from truefold import symshape
from truefold.symshape import GuardError, LimitError, ShapeEnv, UndecidableError, errors

DATA = Path(__file__).parent / "data"


@pytest.fixture
def env():
    return ShapeEnv()


def texts(env):
    return [str(guard) for guard in env.guards]


@pytest.mark.parametrize(
    ("arguments", "error", "message"),
    [
        ({"name": "n"}, ValueError, "already a symbol named 'n'"),
        ({"name": 3}, TypeError, "non-empty str"),
        ({"hint": 1.5}, TypeError, "hint of 's1' must be an int, not float"),
        ({"hint": -1}, GuardError, "s1 is -1, but its range requires s1 >= 0"),
        ({"min": 5, "max": 4}, ValueError, "range of 's1' is empty"),
        ({"max": 2**5000}, LimitError, "5001 bits"),
    ],
)
def test_a_bad_symbol_is_refused_and_not_declared(env, arguments, error, message):
    env.symbol("n")
    with pytest.raises(error, match=message):
        env.symbol(**arguments)
    assert list(env.symbols) == ["n"]


def test_what_is_known_adds_no_guard(env):
    n, m = env.symbol("n", 48, min=1, max=512), env.symbol("m", 3, min=1)
    assert n > 0 and n * m >= n and n // 2 < 300 and 2 * n != 7
    assert not env.guards
    assert n % 16 == 0 and n > 20
    assert n % 8 == 0 and n * m % 4 == 0 and n >= 32 and n != 33 and n // 16 * 16 == n and n > 20
    assert texts(env) == ["n % 16 == 0", "n >= 21"]
    assert env.bounds(n) == (32, 512)


def test_an_equality_substitutes(env):
    a, b, c = env.symbol("a", 4), env.symbol("b", 4), env.symbol("c", 9)
    before = a + b
    assert b > 2 and b % 2 == 0 and a == b and c == 2 * b + 1
    assert [str(x) for x in (before, env.simplify(before), b + c, c // 2)] == [
        "a + b",
        "2*a",
        "3*a + 1",
        "a",
    ]
    assert a >= 4 and a % 2 == 0 and len(env.guards) == 4
    assert symshape.guard_int(a) == 4
    assert repr(b + c) == "13"


def test_a_long_chain_of_equalities(env):
    sizes = [env.symbol(hint=k) for k in range(1500)]
    for low, high in reversed(list(itertools.pairwise(sizes))):
        assert high == low + 1
    assert repr(sizes[-1] - sizes[0]) == "1499"
    assert env.holds({name: hint + 5 for name, hint in env.hints.items()})


def test_a_branch_with_no_hint_names_the_expression(env):
    u, n = env.symbol("u", max=99), env.symbol("n", hint=5)
    assert u < 100 and u + n - u > 4
    with pytest.raises(UndecidableError, match=r"whether u < n: .* no hint for u in \[0, 99\]"):
        bool(u < n)
    with pytest.raises(UndecidableError, match=r"the value of 2\*u"):
        int(2 * u)
    env.require(u == 2 * n)
    assert int(u) == 10


def test_forking_on_each_undecidable_branch_covers_the_range(env):
    def block(n):
        return 1 if n % 4 else 8 if (n + 7) // 8 <= 2 else 64

    env.symbol("n", min=1, max=40)
    waiting, variants = [env], []
    while waiting:
        variant = waiting.pop()
        try:
            variants.append((variant, block(variant.symbols["n"])))
        except UndecidableError as error:
            for side in (error.condition, symshape.sym_not(error.condition)):
                waiting.append(variant.with_hints({}, keep_guards=True))
                waiting[-1].require(waiting[-1].adopt(side))
    assert len(variants) == 3
    for n in range(1, 41):
        assert [size for variant, size in variants if variant.holds({"n": n})] == [block(n)]


def test_a_requirement_that_the_facts_refute_says_so(env):
    n = env.symbol("n", hint=48, min=1)
    assert n % 16 == 0
    for condition in (n < 1, n % 16 == 1):
        with pytest.raises(GuardError, match=r"^why: the condition cannot hold, .*test_env.py"):
            env.require(condition, "why")


def test_requirements(env):
    u, n = env.symbol("u"), env.symbol("n", hint=5)
    env.require(u > 3, "u is too small")
    env.require(u > 2)
    assert texts(env) == ["u >= 4"]
    assert env.explain({"u": 1, "n": 0}).startswith("u is too small: u >= 4 is false for u = 1")
    with pytest.raises(GuardError, match="n >= 6 is false for n = 5"):
        env.require(n > 5)
    with pytest.raises(GuardError):
        env.require(u < 2)
    with pytest.raises(TypeError, match="expected a condition"):
        env.require(u)
    # The failure that was caught is a branch: where n > 5, the code would have gone on.
    assert texts(env) == ["u >= 4", "n <= 5"]


def test_a_failure_names_the_guard_the_values_and_the_line(env):
    a, b = env.symbol("a", 6, max=100), env.symbol("b", 3, min=1)
    line = sys._getframe().f_lineno + 1
    symshape.shapes.reshape((a,), (b, -1))
    assert (env.guards[0].filename, env.guards[0].lineno) == (__file__, line)
    with pytest.raises(GuardError) as failure:
        env.check({"a": 7, "b": 2})
    assert str(failure.value).endswith(
        f"a % b == 0 is false for a = 7, b = 2 (from {__file__}:{line})"
    )
    assert env.explain({"a": 102, "b": 2}) == "a is 102, but its range requires a <= 100"
    assert env.explain({"a": 8, "b": 2}) is None


def test_holds_follows_new_guards_and_symbols(env):
    n = env.symbol("n", 7)
    earlier = env.compile_guards()
    assert n > 3 and earlier({"n": 1}) and not env.holds({"n": 1})
    env.symbol("m", max=3)
    assert not env.holds({"n": 7, "m": 4})


def test_values_must_be_ints_in_range(env):
    class Index:
        def __index__(self):
            return 4

    n, m = env.symbol("n", 7, max=9), env.symbol("m", 7)
    compiled = symshape.compile_expressions([n * m])
    for check in (env.holds, env.explain, compiled, lambda v: symshape.evaluate(n * m, v)):
        for bad in (2.0, None, "2"):
            with pytest.raises(TypeError, match="the value of 'm' must be an int"):
                check({"n": 1, "m": bad})
        with pytest.raises(KeyError, match="'m'"):
            check({"n": 1})
    assert compiled({"n": Index(), "m": 2, "unused": None}) == (8,)
    for run in (compiled, lambda values: symshape.evaluate(n, values)):
        with pytest.raises(GuardError, match="n is 10"):
            run({"n": 10, "m": 1})


def test_environments_do_not_mix(env):
    n = env.symbol("n", 7, max=9)
    other = env.with_hints({"n": 8})
    n + n
    with pytest.raises(ValueError, match="different ShapeEnvs"):
        n + other.symbols["n"]
    with pytest.raises(ValueError, match="another ShapeEnv"):
        other.require(n > 2)
    assert other.adopt(2 * n).node.hint == 16
    wider = ShapeEnv()
    wider.symbol("n")
    with pytest.raises(ValueError, match="wider range"):
        wider.adopt(n % 16)


def test_variants_from_other_hints_divide_the_range(env):
    def block(n):
        return next((size for size in (8, 64) if n <= size), 512)

    env.symbol("n", min=1, max=100)
    variants = []
    for n in range(1, 101):
        if not any(variant.holds({"n": n}) for variant, _ in variants):
            variant = env.with_hints({"n": n})
            variants.append((variant, block(variant.symbols["n"])))
        assert [size for variant, size in variants if variant.holds({"n": n})] == [block(n)]
    assert [v.bounds(v.symbols["n"]) for v, _ in variants] == [(1, 8), (9, 64), (65, 100)]
    assert not env.guards
    middle = variants[1][0]
    assert texts(middle.with_hints({"n": 20}, keep_guards=True)) == ["n >= 9", "n <= 64"]
    with pytest.raises(GuardError, match="the hints break a guard"):
        middle.with_hints({"n": 2}, keep_guards=True)
    with pytest.raises(ValueError, match="no symbol named 'm'"):
        env.with_hints({"m": 2})


@pytest.mark.parametrize(
    ("shape", "strides", "expected"),
    [
        ((2, 3, 4), None, "(s1*s2, s2, 1)"),
        ((2, 1, 1, 4), None, "(s1*s2*s3, s2*s3, s3, 1)"),
        ((4, 3, 1), None, "(s1*s2, s2, 1)"),
        ((2, 0, 4), None, "(s2*max(s1, 1), s2, 1)"),
        ((2, 3, 4, 5), (60, 1, 15, 3), "(s1*s2*s3, 1, s1*s3, s1)"),
        ((2, 3, 4), (30, 10, 1), "(s1*s3, s3, 1)"),
        ((2, 3), (0, 1), "(0, 1)"),
        ((), None, "()"),
    ],
)
def test_sizes_and_strides(env, shape, strides, expected):
    sizes, steps = env.sizes_and_strides(shape, strides)
    assert tuple(size.node.hint for size in sizes) == shape
    assert str(steps) == expected and not env.guards


def test_symbolic_strides_are_the_examples_at_the_hints():
    rng = random.Random(0)
    for _ in range(300):
        shape, strides = ([rng.choice((0, 1, 1, 2, 3, 6)) for _ in range(3)] for _ in range(2))
        env = ShapeEnv()
        _, steps = env.sizes_and_strides(shape, strides, name="x", dynamic=[0, -1])
        assert [symshape.evaluate(step, env.hints) for step in steps] == strides


def traced():
    env = ShapeEnv()
    a, b = env.symbol("a", 12, max=64), env.symbol("b", 3)
    assert a % b == 0 and a / b > 1.5 and (a > 20) | (symshape.sym_min(a, 2 * b) == 6)
    return env


def test_an_environment_survives_json_pickle_and_copy():
    env = traced()
    data = json.loads(json.dumps(env.to_json(), allow_nan=False))
    grid = [{"a": a, "b": b} for a in range(70) for b in range(5)]
    for other in (ShapeEnv.from_json(data), pickle.loads(pickle.dumps(env)), copy.deepcopy(env)):
        assert other.to_json() == data and repr(other.guards) == repr(env.guards)
        assert list(map(other.holds, grid)) == list(map(env.holds, grid))
        assert (other.symbols["a"] % other.symbols["b"] == 0) is True
    other, half = pickle.loads(pickle.dumps((env, env.symbols["a"] // 2)))
    assert str(half) == "a // 2" and half.node.env is other
    assert __file__ not in json.dumps(env.to_json(locations=False))


def released_pickle():
    return pickle.loads((DATA / "version1.pickle").read_bytes())


def released_json():
    data = json.loads((DATA / "version1.json").read_text())
    env = ShapeEnv.from_json(data["env"])
    return env, [symshape.from_json(number, env) for number in data["numbers"]]


@pytest.mark.parametrize("load", [released_pickle, released_json])
def test_what_the_first_release_stored_still_loads(load):
    env, numbers = load()
    assert env.ranges == {"a": (0, 64), "b": (1, None)} and env.hints == {"a": 12, "b": 3}
    assert [type(x) for x in numbers] == [symshape.SymInt, symshape.SymFloat, symshape.SymBool]
    assert all(number.node.env is env for number in numbers)
    compute = symshape.compile_expressions(numbers)
    for a, b in itertools.product(range(70), range(1, 9)):
        assert env.holds({"a": a, "b": b}) == (a <= 64 and a % b == 0)
        if a <= 64 and a % b == 0:
            assert compute({"a": a, "b": b}) == (min(a // 2, 9) + b * b, a * 0.1, a > 2 * b)
    assert env.explain({"a": 7, "b": 2}).startswith("b must divide a")


@pytest.mark.parametrize("value", [3, True, -0.0, math.inf, math.nan])
def test_constants_survive_strict_json(env, value):
    text = json.dumps(symshape.to_json(value), allow_nan=False)
    assert repr(symshape.from_json(json.loads(text), env)) == repr(value)


@pytest.mark.parametrize("name", ["a b", "v0", "get", "lambda", "x]);1/0#", "'\"\n{0}", "数"])
def test_a_name_is_only_data(env, name):
    n = env.symbol(name, 7)
    assert n % 2 == 1
    loaded = ShapeEnv.from_json(json.loads(json.dumps(env.to_json())))
    assert loaded.holds({name: 9}) and not loaded.holds({name: 8})
    assert "is false for" in loaded.explain({name: 8})
    assert symshape.compile_expressions([n + 1])({name: 1}) == (2,)


@pytest.mark.parametrize(
    ("nodes", "message"),
    [
        ([["eval", "1 + 1"]], "not a known kind of node"),
        ([["const", "1 + 1"]], "hexadecimal"),
        ([["symbol", "m", 0, None]], "no such symbol"),
        ([["neg", 0]], "not the position of an earlier node"),
        ([["const", 1], ["floordiv", 0, -1]], "not the position of an earlier node"),
        ([["const", 1], ["floordiv", 0]], r"floordiv does not take \(int\)"),
        ([["const", 1], ["not", 0]], r"not does not take \(int\)"),
        ([["sum", ["1", 0]]], "integer coefficient"),
        ([["const", True], ["sum", [1, 0]]], "factors are integer symbols"),
        ("nodes", "expected a JSON list"),
    ],
)
def test_malformed_json_is_refused_with_its_cause(env, nodes, message):
    env.symbol("n")
    with pytest.raises(ValueError, match=message):
        symshape.from_json({"nodes": nodes}, env)


def test_a_newer_format_is_refused(env):
    with pytest.raises(ValueError, match="format 2, and this symshape reads 1"):
        ShapeEnv.from_json({**env.to_json(), "symshape": 2})


def test_altered_json_is_refused_or_checked_consistently():
    rng = random.Random(0)
    original = traced().with_hints({"a": None, "b": None}, keep_guards=True).to_json()
    junk = [None, True, -1, 0, 1, 2, 3, 4, 5, 2**2000, 0.5, "", "a", [], [1], {}]
    junk += ["mod", "pow", "floordiv", "le", "ge", "eq", "and", "truediv", "min", "sum", "round_to"]
    loaded = 0
    for _ in range(examples(brief=300, deep=2000)):
        data = copy.deepcopy(original)
        place = data[rng.choice(("symbols", "nodes", "nodes", "nodes", "guards"))]
        while isinstance(place[index := rng.randrange(len(place))], list) and rng.random() < 0.9:
            place = place[index]
        place[index] = rng.choice(junk)
        try:
            env = ShapeEnv.from_json(data)
        except ValueError:
            continue
        loaded += 1
        for values in ({name: rng.randrange(14) for name in env.symbols} for _ in range(5)):
            assert env.holds(values) is (env.explain(values) is None)
    assert loaded > 20


def test_a_product_of_thirty_sums(env):
    pairs = [(env.symbol(hint=k), env.symbol(hint=1)) for k in range(30)]
    product = math.prod(a + b for a, b in pairs)
    assert symshape.evaluate(product, env.hints) == math.factorial(30)
    assert product % 7 == 0 and product // (pairs[-1][0] + 1) > 5 and env.holds(env.hints)
    assert len(json.dumps(symshape.to_json(product))) < 20_000


def test_shared_parts_are_never_written_out(env):
    x, expected = env.symbol("x", 5), 5
    for _ in range(40):
        x, expected = x % 7 + x // 3 + 11, expected % 7 + expected // 3 + 11
    assert x == expected and env.holds({"x": 5})
    assert len(str(x)) < 2100 and len(json.dumps(env.to_json())) < 40_000


@pytest.mark.parametrize(
    ("step", "message"),
    [
        (lambda x: x * 1.5, "nests more than 128 deep"),
        (lambda x: (x * 3 + 1) // 2 % 1009, "nests more than 128 deep"),
        (lambda x: x * x, "degree 256, and the limit is 128"),
        (lambda x: x * x + x + 1, "the limit is"),
        (lambda x: x * 2**100, "the limit is 4096"),
        (lambda x: 2**x, "more than 4096 bits"),
    ],
)
def test_growth_ends_at_a_limit_and_the_last_value_still_works(env, step, message):
    x, expected = env.symbol("x", 1), 1
    with pytest.raises(LimitError, match=message):
        for _ in range(200):
            x, expected = step(x), step(expected)
    assert env.symbols["x"] < 50
    assert symshape.compile_expressions([x, env.adopt(x)])({"x": 1}) == (expected, expected)
    assert x.node.hint == expected <= env.bounds(x)[1] and str(x)


def test_the_longest_sum(env):
    total = sum(env.symbol(hint=1) for _ in range(errors.MAX_TERMS))
    assert total > 5 and env.holds(env.hints)
    with pytest.raises(LimitError, match="10001 terms"):
        total + env.symbol()


def test_json_past_the_limits_is_refused(env):
    n = env.symbol("n")
    with pytest.raises(LimitError, match="over 200000 items"):
        symshape.from_json({"nodes": [["const", 1]] * errors.MAX_JSON_ITEMS}, env)
    deep = [["const", "0x1p0"], *(["neg", position] for position in range(5000))]
    with pytest.raises(LimitError, match="nests"):
        symshape.from_json({"nodes": deep}, env)
    with pytest.raises(LimitError, match="4096 bits"):
        symshape.evaluate(2**n, {"n": 10**15})
