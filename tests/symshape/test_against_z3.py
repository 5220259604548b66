"""z3 checks the rewrite rules and the range rules, for every value of the symbols.

The rules are not restated here. The library is run, and z3 is asked for values at which what it
produced differs from Python's meaning of what it was given.
"""

import functools
import itertools
import math
import operator
import random

import pytest

from tests.harness.depth import examples
from tests.symshape import programs
from truefold import symshape
from truefold.symshape import facts, intervals

try:
    import z3
except ImportError:
    z3 = None

# Test by test: pytest fails a run in which the whole file was skipped on import.
pytestmark = pytest.mark.skipif(z3 is None, reason="z3 is installed only beside the newest torch")


def floordiv(x, y):
    # z3 rounds so that the remainder is not negative, and Python rounds down.
    return z3.If(y > 0, x / y, -x / -y)


MEANINGS = {
    **{name: getattr(operator, name) for name in ("add", "sub", "mul", *programs.COMPARISONS)},
    "floordiv": floordiv,
    "mod": lambda x, y: z3.If(y > 0, x % y, -(-x % -y)),
    "min": lambda *xs: functools.reduce(lambda x, y: z3.If(x < y, x, y), xs),
    "max": lambda *xs: functools.reduce(lambda x, y: z3.If(x > y, x, y), xs),
    **dict.fromkeys(("and", "and_"), lambda *xs: z3.And(*xs)),
    **dict.fromkeys(("or", "or_"), lambda *xs: z3.Or(*xs)),
    "not": lambda x: z3.Not(x),
    "group": lambda x: x,
}


def constant(value):
    return z3.BoolVal(value) if isinstance(value, bool) else z3.IntVal(value)


def from_rows(rows):
    """The library's expressions, read from its JSON."""
    nodes = []
    for op, *rest in rows:
        if op in ("symbol", "const"):
            nodes.append(z3.Int(rest[0]) if op == "symbol" else constant(rest[0]))
        elif op == "sum":
            nodes.append(sum(math.prod((nodes[i] for i in t[1:]), start=t[0]) for t in rest))
        else:
            nodes.append(MEANINGS[op](*(nodes[i] for i in rest)))
    return nodes


def from_result(value):
    data = symshape.to_json(value)
    return from_rows(data["nodes"])[-1] if isinstance(data, dict) else constant(data)


def from_tree(tree):
    if isinstance(tree, tuple):
        return MEANINGS[tree[0]](*map(from_tree, tree[1:]))
    return z3.Int(tree) if isinstance(tree, str) else constant(tree)


def within(term, low, high):
    lower = [] if low in (None, -math.inf) else [term >= low]
    return z3.And(*lower, *([] if high in (None, math.inf) else [term <= high]))


def prove(claim, *premises, effort=3_000_000):
    """Fails on a counterexample. Returns whether z3 proved `claim`, rather than gave up."""
    solver = z3.Solver()
    solver.set("rlimit", effort)  # Unlike a time limit, this gives the same verdict every run.
    solver.add(*premises, z3.Not(claim))
    verdict = solver.check()
    assert verdict != z3.sat, f"{claim} is false at {solver.model()}"
    return verdict == z3.unsat


def premises_of(env):
    data = env.to_json()
    nodes = from_rows(data["nodes"])
    ranges = [within(z3.Int(name), *ends) for name, ends in env.ranges.items()]
    return [*ranges, *(nodes[position] for position, *_ in data["guards"])]


class Term:
    """Python's operators on z3's terms, so that one text can be run on both."""

    def __init__(self, value):
        self.z3 = value.z3 if isinstance(value, Term) else value
        if isinstance(value, int):
            self.z3 = constant(value)

    def __neg__(self):
        return 0 - self


def lifted(op):
    return lambda *operands: Term(MEANINGS[op](*(Term(x).z3 for x in operands)))


for _op in ("add", "sub", "mul", "floordiv", "mod", "and", "or", *programs.COMPARISONS):
    setattr(Term, f"__{_op}__", lifted(_op))
    setattr(Term, f"__r{_op}__", lambda x, y, op=_op: lifted(op)(y, x))

# x, y and z are any integers, n and m are at least 0, and p and q are at least 1.
RANGES = {**dict.fromkeys("xyz", None), **dict.fromkeys("nm", 0), **dict.fromkeys("pq", 1)}

# What is required first; an expression; and what it must become, which shows that the rule fired.
REWRITES = [
    ("", "x // -3", "-((x + 2) // 3)"),
    ("", "(8*x + y + 19) // 4", "2*x + (y + 3) // 4 + 4"),
    ("", "(6*x + 5) // 9", "(2*x + 1) // 3"),
    ("", "-(-x // 8)", "(x + 7) // 8"),
    ("", "x // 2 // 3", "x // 6"),
    ("", "(x // 2 + y) // 3", "(x + 2*y) // 6"),
    ("", "x // 2 // -3", "-((x + 4) // 6)"),
    ("", "(x % 4 + 9) // 16", "0"),
    ("", "(p*x + y) // p", "x + y // p"),
    ("", "(p*x) // (p*q)", "x // q"),
    ("", "(4*p*x) // (-6*p)", "-((2*x + 2) // 3)"),
    ("", "(x*p + x + p + 1) // (p + 1)", "x + 1"),
    ("", "n // (n + p)", "0"),
    ("", "(x % p) // p", "0"),
    ("x != 0", "x // x", "1"),
    ("", "x % -3", "-((-x) % 3)"),
    ("", "(8*x + 5*y + 19) % 4", "(y + 3) % 4"),
    ("", "(6*x + 5) % 9", "3*((2*x + 1) % 3) + 2"),
    ("", "(x % 8 + y) % 4", "(x + y) % 4"),
    ("", "(x % -6) % 3", "x % 3"),
    ("", "(8 * (x % 4)) % 64", "8*(x % 4)"),
    ("", "(p*x + y) % p", "y % p"),
    ("", "(p*x) % (p*q)", "p*(x % q)"),
    ("", "x % p % p", "x % p"),
    ("", "n % (n + p)", "n"),
    ("x % 8 == 0", "(x*y + 2) % 4", "2"),
    ("x % 4 == 1; x % 3 == 2", "x % 12", "5"),
    ("(3*x + 1) % 8 == 0", "x % 8", "5"),
    ("x % 8 == 3", "16 * (x // 8) + y", "2*x + y - 6"),
    ("x % p == 0", "x // p * p", "x"),
    ("x % p == 0", "(x*y) % p", "0"),
    ("p % 4 == 0", "(p*x) // (p // 4)", "4*x"),
    ("", "min(x, x + n, y)", "min(x, y)"),
    ("", "max(n // 2, n)", "n"),
    ("x <= y", "max(x, y)", "y"),
    ("x == 2*y + 1", "x - y", "y + 1"),
    ("n + m == 0", "n", "0"),
    ("n // 4 == 3; n % 4 == 1", "n", "13"),
    ("n != 0; n != 1; n < 3", "n", "2"),
    ("", "2*x - 4*y < 7", "x <= 2*y + 3"),
    ("", "-3*x >= 7", "x <= -3"),
    ("", "p*x == p*y", "x == y"),
    ("", "2*x == 2*y + 1", "False"),
    ("", "(x < y) | (x >= y)", "True"),
    ("x*y != 0", "x == 0", "False"),
    ("n*m > 0", "n > 0", "True"),
    ("p*q <= 10", "p <= 10", "True"),
    ("min(x, y) >= 3", "x >= 3", "True"),
    ("max(x, y) <= 3", "y <= 3", "True"),
    ("x < y; y == z", "x < z", "True"),
]

# What is required first, and a condition that then needs no guard.
THEOREMS = [
    ("", "n // 2 <= n"),
    ("", "x // 8 * 8 + x % 8 == x"),
    ("", "x // p * p + x % p == x"),
    ("", "(x + 7) // 8 * 8 >= x"),
    ("", "(x + 7) // 8 * 8 < x + 8"),
    ("", "x // -4 * -4 >= x"),
    ("", "n // p <= n"),
    ("", "x % p < p"),
    ("", "n % p <= n"),
    ("", "n * p >= n"),
    ("", "p * q + 1 >= p + q"),
    ("", "x * x >= 0"),
    ("", "min(x, 5) <= x"),
    ("", "max(x, y) >= min(x, z)"),
    ("", "n * min(p, 4) <= n * p"),
    ("x < y; y < z", "x + 2 <= z"),
    ("x <= y", "x // 2 <= y // 2"),
    ("x % 8 == 0", "(x*n) // 8 == x // 8 * n"),
]


# What is required, an expression, and the range that the requirement leaves it.
NARROWINGS = [
    ("x // 4 == -3", "x", (-12, -9)),
    ("(n + 7) // 8 <= 2", "n", (0, 16)),
    ("5 - 3*x > 0; 2*x >= -7", "x", (-3, 1)),
    ("2*n + 3*p <= 20", "n", (0, 8)),
    ("2*n + 3*p <= 20", "p", (1, 6)),
    ("x - n >= 2; x <= 9", "x", (2, 9)),
    ("p*q + n <= 9", "q", (1, 9)),
    ("p >= 3; p*q <= 10", "q", (1, 3)),
    ("n % 8 == 3; n > 3; n < 40", "n", (11, 35)),
    ("x % -4 == -1; x > -9; x < 9", "x", (-5, 7)),
    ("n <= 5; n != 5; n != 0", "n", (1, 4)),
    ("max(x, y) <= 3; min(x, z) >= -2", "x", (-2, 3)),
    ("x + y <= 3; x + y >= 1", "5 - 2*x - 2*y", (-1, 3)),
    ("n <= 9; n == x + y", "x + y", (0, 9)),
]


def on_both(requirements, text):
    env = symshape.ShapeEnv()
    ours = {name: env.symbol(name, min=low) for name, low in RANGES.items()}
    ours |= {"min": symshape.sym_min, "max": symshape.sym_max}
    theirs = {name: Term(z3.Int(name)) for name in RANGES}
    theirs |= {"min": lifted("min"), "max": lifted("max")}
    premises = premises_of(env)
    for requirement in filter(None, requirements.split(";")):
        env.require(eval(requirement, ours))
        premises.append(eval(requirement, theirs).z3)
    made = len(env.guards)
    result = env.simplify(eval(text, ours))
    assert len(env.guards) == made
    return env, result, eval(text, theirs).z3, premises


def prove_for_divisors(claim, premises):
    """For all values; or, where dividing by a symbol defeats z3, for each divisor up to 12."""
    if prove(claim, *premises, effort=100_000):
        return
    for p, q in itertools.product(range(1, 13), (1, 2, 3, 7)):
        fixed = [(z3.Int("p"), z3.IntVal(p)), (z3.Int("q"), z3.IntVal(q))]
        assert prove(*(z3.substitute(each, *fixed) for each in (claim, *premises)))


@pytest.mark.parametrize(("requirements", "text", "simplified"), REWRITES)
def test_rewrite_rule(requirements, text, simplified):
    _, result, meaning, premises = on_both(requirements, text)
    assert str(result) == simplified
    prove_for_divisors(from_result(result) == meaning, premises)


@pytest.mark.parametrize(("requirements", "text"), THEOREMS)
def test_proof_rule(requirements, text):
    _, result, meaning, premises = on_both(requirements, text)
    assert symshape.known_true(result)
    prove_for_divisors(meaning, premises)


@pytest.mark.parametrize(("requirements", "text", "ends"), NARROWINGS)
def test_narrowing_rule(requirements, text, ends):
    env, result, meaning, premises = on_both(requirements, text)
    assert env.bounds(result) == ends
    prove_for_divisors(within(meaning, *ends), premises)


def test_the_prover_is_caught_when_it_is_wrong():
    with pytest.raises(AssertionError, match="is false at"):
        prove(floordiv(z3.Int("x"), z3.IntVal(2)) <= z3.Int("x"))


ENDS = (-math.inf, -5, -1, 0, 2, math.inf)
INTERVALS = [(a, b) for a in ENDS[:-1] for b in ENDS[1:] if a <= b]


@pytest.mark.parametrize("op", ["add", "mul", "floordiv", "mod", "min", "max"])
def test_range_rule(op):
    rule = intervals.INTEGER_RULES.get(op) or getattr(intervals, op)
    x, y = z3.Ints("x y")
    solver = z3.Solver()
    solver.add(
        z3.Int("result") == MEANINGS[op](x, y), y != 0 if op in ("floordiv", "mod") else True
    )
    inside = functools.cache(lambda name, ends: within(z3.Int(name), *ends))
    for a, b in itertools.product(INTERVALS, repeat=2):
        outside = z3.Not(inside("result", rule(a, b)))
        assert solver.check(inside("x", a), inside("y", b), outside) == z3.unsat, (a, b)


def test_range_rule_for_squares_and_for_scaling():
    x = z3.Int("x")
    for a in INTERVALS:
        assert prove(within(x * x, *intervals.square(a)), within(x, *a))
        for scale, offset in ((3, 1), (-2, 5)):
            assert prove(
                within(scale * x + offset, *a) == within(x, *intervals.unscale(a, scale, offset))
            )


@pytest.mark.parametrize(
    ("op", "function"),
    [("bitand", operator.and_), ("bitor", operator.or_), ("bitxor", operator.xor)],
)
def test_bitwise_range_rule(op, function):
    x, y = z3.BitVecs("x y", 64)
    for a, b in itertools.product([(-5, 2), (0, 5), (2, 12), (0, math.inf)], repeat=2):
        result = within(function(x, y), *intervals.INTEGER_RULES[op](a, b))
        assert prove(result, within(x, *a), within(y, *b))


def test_masks_become_division():
    x, bits = symshape.ShapeEnv().symbol("x", min=None), z3.BitVec("x", 64)
    assert [str(x & 7), str(x & -8), str(x & 6)] == ["x % 8", "8*(x // 8)", "x & 6"]
    # On bit-vectors, z3's % takes the divisor's sign, as Python's does.
    assert prove(z3.And(bits & 7 == bits % 8, bits & -8 == bits - bits % 8))


def test_power_range_rule():
    x, y = z3.Ints("x y")
    for a, b in itertools.product(INTERVALS, [(-1, 0), (0, 3), (2, 2), (1, math.inf)]):
        # z3 has no theory of exponents, so they go one at a time.
        powers = (
            z3.Implies(
                y == k, within(math.prod([x] * k, start=constant(1)), *intervals.power(a, b))
            )
            for k in range(5)
        )
        assert prove(z3.And(*powers), within(x, *a), within(y, *b))


@pytest.mark.parametrize("op", ["add", "sub", "mul", "truediv"])
def test_float_range_rule(op):
    # Half precision keeps this quick, and every end here, and every corner, is exact in it.
    x, y = z3.FPs("x y", z3.Float16())
    result = getattr(operator, op)(x, y)
    ranges = [(-4.0, -0.5), (-1.0, 2.0), (0.0, math.inf), (0.25, math.inf)]
    for a, b in itertools.product(ranges, repeat=2):
        low, high = intervals.inexact(op, [a, b])
        if (low, high) != intervals.EVERYTHING:
            premises = (x >= a[0], x <= a[1], y >= b[0], y <= b[1])
            assert prove(z3.And(result >= low, result <= high), *premises), (a, b)


def test_remainders_combine():
    x = z3.Int("x")
    for m, n, value in itertools.product((1, 4, 6), (2, 9, 10), (-7, 5)):
        modulus, residue = facts.combine((m, value % m), (n, value % n))
        assert prove((x % modulus == residue) == z3.And(x % m == value % m, x % n == value % n))


@pytest.mark.parametrize("branches", [0, 3])
def test_random_traces_hold_for_every_value_that_passes_the_guards(branches):
    rng = random.Random(branches)
    tried = proved = 0
    while tried < examples(brief=30, deep=100):
        ranges, seen = programs.random_ranges(rng), list(programs.NAMES)
        env = programs.declare(ranges, programs.random_values(rng, ranges))
        conditions = [programs.condition_tree(rng, 2, seen) for _ in range(branches)]
        tree = programs.integer_tree(rng, 3, seen)
        try:
            claims = [from_tree(c) == bool(programs.run(c, env.symbols)) for c in conditions]
            result = programs.run(tree, env.symbols)
        except ZeroDivisionError:
            continue
        meaning = from_tree(tree)
        claims += [from_result(result) == meaning, within(meaning, *env.bounds(result))]
        claims += [within(z3.Int(name), *env.bounds(x)) for name, x in env.symbols.items()]
        tried += 1
        proved += prove(z3.And(claims), *premises_of(env), effort=30_000)
    assert proved > 0.75 * tried
