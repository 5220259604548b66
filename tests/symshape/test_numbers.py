"""The node, the wrappers, the free functions, printing and modes."""

import copy
import doctest
import importlib
import math
import operator
import threading
from fractions import Fraction

import pytest

from tests.harness.process import run_python
from truefold import symshape
from truefold.symshape import ShapeEnv, SymBool, SymFloat, SymInt, SymNode


@pytest.fixture
def env():
    return ShapeEnv()


@pytest.fixture
def n(env):
    return env.symbol("n", hint=7)


@pytest.mark.parametrize(
    "name", ["", ".dispatch", ".env", ".functions", ".node", ".shapes", ".wrappers"]
)
def test_doctests(name):
    failed, attempted = doctest.testmod(importlib.import_module("truefold.symshape" + name))
    assert attempted and not failed


def test_names_load_lazily_and_bring_in_no_dependency():
    code = """
        import sys
        before = set(sys.modules)
        import truefold.symshape
        print(sorted(name for name in sys.modules if name.startswith("truefold.")))
        from truefold.symshape import *
        print({name.split(".")[0] for name in set(sys.modules) - before} - sys.stdlib_module_names)
    """
    assert run_python(code).splitlines() == ["['truefold.symshape']", "{'truefold'}"]
    with pytest.raises(AttributeError, match="no attribute 'Pool'"):
        _ = symshape.Pool


def test_one_node_type_serves_every_kind(n):
    for value, wrapper in ((n + 1, SymInt), (n / 2, SymFloat), (n > 3, SymBool)):
        node = value.node
        assert type(value) is wrapper and type(node) is SymNode
        assert type(symshape.wrap_node(node)) is wrapper
        kinds = (node.is_int(), node.is_float(), node.is_bool())
        assert kinds == (wrapper is SymInt, wrapper is SymFloat, wrapper is SymBool)


def test_a_node_has_no_operators_and_takes_only_nodes(n):
    magic = {
        name for name in vars(SymNode) if name.startswith("__") and callable(vars(SymNode)[name])
    }
    assert magic == {"__init__"}
    for operand in (1, n):
        with pytest.raises(TypeError, match="takes a SymNode"):
            n.node.add(operand)
    with pytest.raises(TypeError, match="plain int, not float"):
        n.node.wrap_int(1.5)
    assert n.node.mul(n.node.wrap_int(2)).lt(n.node.wrap_float(14.5)).guard_bool() is True


def test_a_constant_comes_back_plain(n):
    results = [n - n, n * 0 + 3, n >= 0, symshape.wrap_node(n.node.wrap_float(0.5))]
    assert list(map(repr, results)) == ["0", "3", "True", "0.5"]


@pytest.mark.parametrize(
    ("function", "at", "expected"),
    [
        (lambda x: (8 * (x % 4)) % 64, 2, 16),
        (lambda n: (n // 2) // -3, 7, -1),
        (lambda n: n * 0.5 + 1, 7, 4.5),
        (lambda n: n / 2, 8, 4.0),
        (lambda n: 2**n, 70, 2**70),
        (lambda n: 2**n, -2, 0.25),
        (lambda n: -n % 3, 7, 2),
        (lambda n: n**20, 3, 3**20),
        (lambda n: round(n / 2), 5, 2),
        (lambda n: n * 0.1 + 0.2, 1, 0.30000000000000004),
        (lambda n: n == float(2**53), 2**53 + 1, False),
        (lambda n: math.floor(n / 1), 2**53 + 1, 2**53),
        (lambda n: n * 10**400 + n // 3 > 0, 1, True),
        (lambda n: (n > 0) + (n > 1), 5, 2),
        (lambda n: divmod(-20, n)[1], 7, 1),
        (lambda n: n & -8, -3, -8),
        (lambda n: n & 7, -3, 5),
        (lambda n: symshape.sym_not(n * math.nan < 1), 3, True),
        (lambda n: symshape.sym_max(n, 2.5), 7, 7),
        (lambda n: symshape.sym_max(n, 2.5), 1, 2.5),
    ],
)
def test_values_that_are_easy_to_get_wrong(env, function, at, expected):
    result = function(env.symbol("n", hint=at, min=None))
    assert repr(symshape.evaluate(result, {"n": at})) == repr(expected)
    assert repr(symshape.compile_expressions([result])({"n": at})[0]) == repr(expected)


def test_division_by_what_may_be_zero_is_guarded(env, n):
    assert n // n == 1
    assert [str(guard) for guard in env.guards] == ["n != 0"]
    assert not env.holds({"n": 0})
    with pytest.raises(ZeroDivisionError, match="by z, which is zero"):
        n % env.symbol("z", hint=0)


def test_what_python_refuses_is_refused(n):
    with pytest.raises(TypeError):
        n + "1"
    with pytest.raises(TypeError, match="unhashable"):
        hash(n)
    with pytest.raises(TypeError):
        range(n / 2)
    with pytest.raises(ValueError, match="complex"):
        (-n) ** 0.5
    with pytest.raises(OverflowError):
        math.floor(n * math.inf)
    with pytest.raises(TypeError, match="not str"):
        symshape.sym_max(n, "3")
    with pytest.raises(TypeError, match="n / 2 is a float"):
        symshape.guard_int(n / 2)
    with pytest.raises(TypeError, match="cannot compare n with"):
        _ = n == Fraction(7)
    assert (n == "7") is False


@pytest.mark.parametrize(
    ("convert", "expected", "passing"),
    [
        (int, 7, [7]),
        (lambda n: "abcdefghij"[n], "h", [7]),
        (float, 7.0, [7]),
        (lambda n: int(n / 2), 3, [6, 7]),
        (lambda n: symshape.guard_float(n // 4 * 0.5), 0.5, [4, 5, 6, 7]),
        (lambda n: symshape.guard_float((n - 5) * 0.0), 0.0, [5, 6, 7, 8, 9]),
        (lambda n: symshape.guard_float(n * math.nan), math.nan, list(range(10))),
        (lambda n: symshape.guard_bool(n % 3), True, [1, 2, 4, 5, 7, 8]),
        (lambda n: n.bit_length(), 3, [4, 5, 6, 7]),
        (lambda n: (n - 9).bit_length(), 2, [6, 7]),
        (lambda n: max(n, 5).node.hint, 7, [5, 6, 7, 8, 9]),
    ],
)
def test_conversions_guard_no_more_than_they_must(env, n, convert, expected, passing):
    assert repr(convert(n)) == repr(expected)
    assert [value for value in range(10) if env.holds({"n": value})] == passing


def test_rounding_stays_symbolic(env, n):
    results = [math.floor(n / 2), math.ceil(n / 2), round(n / 2), symshape.sym_int(n / -2)]
    assert all(type(result) is SymInt for result in results) and not env.guards
    assert symshape.compile_expressions(results)({"n": 5}) == (2, 3, 2, -2)


def test_free_functions_take_plain_numbers():
    results = [
        *(symshape.guard_int(3), symshape.guard_float(3), symshape.guard_bool(3)),
        *(symshape.sym_int(-2.5), symshape.sym_float(2), symshape.sym_sqrt(4), symshape.sym_not(0)),
        *(symshape.sym_min(3, 2.0, 4), symshape.sym_max(3, 2.0), symshape.evaluate(4, {})),
    ]
    assert repr(results) == "[3, 3.0, True, -2, 2.0, 2.0, True, 2.0, 3, 4]"


@pytest.mark.parametrize(
    "text",
    [
        "s0 + s1",
        "2*s0 + 1",
        "s0*s1 - 3",
        "5 - s0",
        "s1 - s0",
        "-s0 - 1",
        "s0**2 + 2*s0*s1 + s1**2",
        "8*((s0 + 7) // 8)",
        "(s0*s1) % 4 == 0",
        "min(s0, 512)",
        "s0 < s1",
        "s0 + s1 <= 1024",
        "s0 * 0.5 + 1",
        "2 ** s0",
    ],
)
def test_expressions_print_as_written(env, text):
    env.symbol(), env.symbol()
    assert str(eval(text, {**env.symbols, "min": symshape.sym_min})) == text


def test_equal_polynomials_are_equal_with_no_guard(env):
    a, b, c = (env.symbol(min=None) for _ in range(3))
    assert ((a + b) * (a - b) * c == c * a * a - b * c * b) is True
    assert (a < b).node is symshape.sym_not(2 * a >= 2 * b).node
    assert not env.guards


def test_a_copy_still_guards_its_own_environment(env, n):
    assert copy.deepcopy({"size": n})["size"] > 3
    assert len(env.guards) == 1


class Log(symshape.SymDispatchMode):
    def __init__(self, name, entries):
        self.name, self.entries = name, entries

    def __sym_dispatch__(self, func, types, args, kwargs):
        self.entries.append((self.name, func, types, tuple(map(repr, args))))
        return func(*args, **kwargs)


def test_a_mode_sees_every_operation_even_one_done_before(n):
    half, entries = n / 2, []
    _ = 3 - n
    with Log("", entries):
        _ = 3 - n, n + half, n.node.neg(), math.ceil(half), round(half, 1), symshape.sym_min(9, n)
    assert [entry[1:] for entry in entries] == [
        (operator.sub, (SymInt,), ("3", "n")),
        (operator.add, (SymInt, SymFloat), ("n", "n / 2")),
        (operator.neg, (SymInt,), ("n",)),
        (math.ceil, (SymFloat,), ("n / 2",)),
        (round, (SymFloat,), ("n / 2", "1")),
        (symshape.sym_min, (SymInt,), ("9", "n")),
    ]


def test_modes_nest_and_unwind_on_an_exception(n):
    entries = []
    with Log("outer", entries):
        with pytest.raises(ZeroDivisionError), Log("inner", entries):
            n // 0
        n + 1
    n + 2
    assert [entry[0] for entry in entries] == ["inner", "outer", "outer"]


def test_modes_are_per_thread(n):
    entries, results = [], []
    with Log("", entries):
        thread = threading.Thread(target=lambda: results.append(n + 1))
        thread.start()
        thread.join()
    assert repr(results) == "[n + 1]" and not entries


def test_a_mode_chooses_the_result_and_leaves_no_trace(n):
    class Fixed(symshape.SymDispatchMode):
        result = 42

        def __sym_dispatch__(self, func, types, args, kwargs):
            return self.result

    with Fixed() as mode:
        assert n + 1 == 42
        mode.result = None
        with pytest.raises(TypeError, match="returned NoneType for add"):
            n + 1
    assert str(n + 1) == "n + 1"
