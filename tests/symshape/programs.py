"""Random programs on numbers, which run alike on plain and on symbolic ones."""

import math
import operator

from hypothesis import strategies as st

from truefold import symshape

NAMES = ("a", "b", "c")

INTEGER = {
    **{name: getattr(operator, name) for name in ("add", "sub", "mul", "floordiv", "mod")},
    "min": symshape.sym_min,
    "max": symshape.sym_max,
}
COMPARISONS = {name: getattr(operator, name) for name in ("lt", "le", "gt", "ge", "eq", "ne")}
BINARY = {
    **INTEGER,
    **COMPARISONS,
    **{name: getattr(operator, name) for name in ("truediv", "and_", "or_", "xor")},
    # Taken modulo something small, or the results would be astronomical.
    "pow": lambda x, y: _real(x ** (y % 7 - 3)),
    "lshift": lambda x, y: x << (y % 9 - 1),
    "rshift": lambda x, y: x >> (y % 9 - 1),
}
UNARY = {
    "neg": operator.neg,
    "pos": operator.pos,
    "abs": abs,
    "invert": lambda x: ~(x + 0),
    "floor": math.floor,
    "ceil": math.ceil,
    "trunc": math.trunc,
    "round": round,
    "round1": lambda x: round(x, 1),
    "round-1": lambda x: round(x, -1),
    "square": lambda x: x**2,
    "int": symshape.sym_int,
    "float": symshape.sym_float,
    "sqrt": symshape.sym_sqrt,
    "not": symshape.sym_not,
}
ERRORS = (ZeroDivisionError, ValueError, TypeError)


def _real(value):
    if isinstance(value, complex):
        raise ValueError("complex")
    return value


def run(tree, values, path=None):
    """The value of `tree`. Each branch that it takes is appended to `path`."""
    if not isinstance(tree, tuple):
        return values[tree] if isinstance(tree, str) else tree
    op, *operands = tree
    if op == "if":
        taken = bool(run(operands[0], values, path))
        if path is not None:
            path.append(taken)
        return run(operands[1 if taken else 2], values, path)
    return (BINARY if len(operands) == 2 else UNARY)[op](*(run(x, values, path) for x in operands))


def outcome(tree, values):
    """The branches taken, and the result or else the type of the error."""
    path = []
    try:
        return path, run(tree, values, path)
    except ERRORS as error:
        return path, next(kind for kind in ERRORS if isinstance(error, kind))


_CONSTANTS = (-8, -4, -3, -2, -1, 0, 1, 1, 2, 2, 3, 4, 4, 6, 8, 16, 64)


def integer_tree(rng, depth, seen):
    """Subtrees are reused often, since rules fire only where parts recur."""
    if depth <= 0 or rng.random() < 0.1:
        return rng.choice(seen if rng.random() < 0.75 else _CONSTANTS)
    op = rng.choice((*INTEGER, "add", "sub", "mul", "floordiv", "mod"))
    by_constant = op in ("mul", "floordiv", "mod") and rng.random() < 0.65
    left = integer_tree(rng, depth - 1, seen)
    right = (rng.choice(_CONSTANTS) or 5) if by_constant else integer_tree(rng, depth - 1, seen)
    if depth <= 2:
        seen.append((op, left, right))
    return op, left, right


def condition_tree(rng, depth, seen):
    roll = rng.random()
    if roll < 0.1:
        parts = (condition_tree(rng, depth - 1, seen) for _ in range(2))
        return rng.choice(("and_", "or_")), *parts
    if roll < 0.3:
        divisor = rng.choice((2, 3, 4, 8, -4, *NAMES))
        return "eq", ("mod", integer_tree(rng, depth - 1, seen), divisor), rng.choice((0, 0, 0, 1))
    sides = (integer_tree(rng, rng.randint(0, max(depth, 0)), seen) for _ in range(2))
    return rng.choice((*COMPARISONS, "eq")), *sides


def branching_tree(rng, branches):
    """A run of branches, all of which are reached, and then one result."""
    seen = list(NAMES)
    conditions = [condition_tree(rng, 2, seen) for _ in range(branches)]
    total = 0
    for condition in conditions:
        total = ("add", total, ("if", condition, 0, 0))
    return "add", total, integer_tree(rng, 3, seen)


def random_ranges(rng):
    choices = ((None, None), (0, None), (1, None), (2, None), (None, -1), (-6, 9), (0, 7), (1, 16))
    return {name: rng.choice(choices) for name in NAMES}


def random_values(rng, ranges):
    reach = rng.choice((2, 4, 9, 40))
    return {
        name: rng.randint(-reach if low is None else low, reach if high is None else high)
        for name, (low, high) in ranges.items()
    }


def declare(ranges, hints):
    env = symshape.ShapeEnv()
    for name, (low, high) in ranges.items():
        env.symbol(name, hints.get(name), low, high)
    return env


_LEAVES = st.one_of(
    st.sampled_from(NAMES),
    st.sampled_from(NAMES),
    st.integers(-9, 9),
    st.sampled_from((0.5, -1.5, 2.0, 0.1, 0.0, -0.0, 1e-3, True, False, 2**53 + 1)),
)
mixed_trees = st.recursive(
    _LEAVES,
    lambda parts: st.one_of(
        st.tuples(st.sampled_from(sorted(BINARY)), parts, parts),
        st.tuples(st.sampled_from(sorted(INTEGER)), parts, parts),
        st.tuples(st.sampled_from(sorted(UNARY)), parts),
        st.tuples(st.just("if"), parts, parts, parts),
    ),
    max_leaves=12,
)
points = st.fixed_dictionaries({name: st.integers(-12, 12) for name in NAMES})
