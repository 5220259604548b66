"""Wherever `holds` is true, a trace takes Python's branches and gives Python's result."""

import itertools
import json
import math
import random

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from tests.harness.depth import examples
from tests.symshape import programs
from truefold import symshape

UNBOUNDED = dict.fromkeys(programs.NAMES, (None, None))
PLAIN = {symshape.SymInt: int, symshape.SymFloat: float, symshape.SymBool: bool}


def check_trace(tree, ranges, hints, others):
    """Traces `tree` at `hints`. Returns at how many of `others` the trace held, and was right."""
    env = programs.declare(ranges, hints)
    path, result = programs.outcome(tree, env.symbols)
    assert env.holds(hints)
    loaded = symshape.ShapeEnv.from_json(json.loads(json.dumps(env.to_json())))
    raised = isinstance(result, type)
    if not raised:
        reloaded = symshape.from_json(json.loads(json.dumps(symshape.to_json(result))), loaded)
        compiled = symshape.compile_expressions([result, reloaded, env.simplify(result)])
        low, high = env.bounds(result)
    held = -1
    for values in (hints, *others):
        holds = env.holds(values)
        assert holds is loaded.holds(values) is (env.explain(values) is None)
        if not holds:
            continue
        held += 1
        expected_path, expected = programs.outcome(tree, values)
        assert path == expected_path, values
        if raised:
            assert result is expected, values
            continue
        assert PLAIN.get(type(result), type(result)) is type(expected), values
        # By repr, which tells 1 from 1.0 and True, and -0.0 from 0.0.
        for got in (symshape.evaluate(result, values), *compiled(values)):
            assert repr(got) == repr(expected), values
        assert low <= expected <= high or (low, high) == (-math.inf, math.inf), values
    return held


@settings(max_examples=examples(brief=100, deep=500))
@given(programs.mixed_trees, programs.points, st.lists(programs.points, max_size=3))
def test_any_mix_of_ints_floats_and_bools(tree, hints, others):
    nearby = [{**hints, name: hints[name] + step} for name in hints for step in (-1, 1, 8)]
    check_trace(tree, UNBOUNDED, hints, others + nearby)


@pytest.mark.parametrize("op", sorted(programs.BINARY))
def test_each_operator_on_each_pair_of_kinds(op):
    symbolic = ("a", ("truediv", "a", 2), ("gt", "a", 0))
    others = ("b", ("mul", "b", 0.5), ("lt", "b", 0), 3, -2, 0, 2.5, -0.0, True)
    grid = [{"a": a, "b": b, "c": 0} for a in (-7, 0, 4) for b in (-3, 0, 2)]
    for x, y, hints in itertools.product(symbolic, others, grid[:: examples(brief=8, deep=4)]):
        check_trace((op, x, y), UNBOUNDED, hints, grid)
        check_trace((op, y, x), UNBOUNDED, hints, grid)


@pytest.mark.parametrize("branches", [0, 2, 5])
def test_integer_programs_with_branches(branches):
    rng = random.Random(branches)
    count, held = examples(brief=60, deep=300), 0
    for _ in range(count):
        ranges = programs.random_ranges(rng)
        hints, *others = (programs.random_values(rng, ranges) for _ in range(25))
        held += check_trace(programs.branching_tree(rng, branches), ranges, hints, others)
    assert held > 2 * count, "the guards passed too rarely for this to show much"


def test_printed_text_means_what_the_expression_does():
    rng = random.Random(0)
    for _ in range(examples(brief=200, deep=1000)):
        ranges = programs.random_ranges(rng)
        values = programs.random_values(rng, ranges)
        make = rng.choice((programs.integer_tree, programs.condition_tree))
        tree = make(rng, 3, [*programs.NAMES, ("truediv", "a", 4), ("neg", ("mul", "b", 0.5))])
        _, result = programs.outcome(tree, programs.declare(ranges, values).symbols)
        if not isinstance(result, type):
            assert eval(str(result), dict(values)) == programs.run(tree, values), str(result)


def test_a_branch_with_no_hint_is_decided_rightly_or_refused():
    rng = random.Random(1)
    decided = 0
    for _ in range(examples(brief=200, deep=1000)):
        ranges = programs.random_ranges(rng)
        env = programs.declare(ranges, {})
        tree = programs.condition_tree(rng, 2, list(programs.NAMES))
        try:
            answer = bool(programs.run(tree, env.symbols))
        except (symshape.UndecidableError, ZeroDivisionError):
            continue
        decided += 1
        for values in (programs.random_values(rng, ranges) for _ in range(10)):
            assert not env.holds(values) or programs.run(tree, values) is answer
    assert decided > 20


@given(st.lists(st.tuples(st.integers(0, 59), st.sampled_from((1, -1))), max_size=80))
def test_long_running_totals(steps):
    env = symshape.ShapeEnv()
    sizes = [env.symbol(hint=3**k) for k in range(60)]
    total, counts = sum(sizes), [1] * 60
    for index, sign in steps:
        total = total + sizes[index] if sign > 0 else total - sizes[index]
        counts[index] += sign
    assert symshape.evaluate(total, env.hints) == sum(c * 3**k for k, c in enumerate(counts))
    for size, count in zip(sizes, counts, strict=True):
        total -= count * size
    assert type(total) is int and total == 0
