"""Every operation over every pair of types, on each type's edge values.

A case is a program of one step, with inputs of its own, so that its gradient is its own too.
"""

import functools
import itertools
import random

from tests.differential import operations as ops
from tests.differential import views
from tests.differential.program import Batch, Program, Step
from tests.differential.tensors import EDGES, FLOATS, TYPES, Input

BATCH = 20
PATHS = ("fuse", "lower", "compile")

_SQUARE = (EDGES, EDGES)
# One of each kind: a bool; ints that wrap or do not; floats that round, overflow or are special.
_SCALARS = ("True", "-1", "300", "0.2", "-0.0", "-1e9", "nan")


@functools.cache
def cases():
    """Each as an operation and its operands, which are the arguments of `Input` but for a name."""
    return [*_pointwise(), *_reductions(), *_views()]


def shuffled(paths):
    """The numbers of those paths' batches, in an order of which any part is a fair sample."""
    count = -(-len(cases()) // BATCH) * len(PATHS)
    numbers = [each for each in range(count) if PATHS[each % len(PATHS)] in paths]
    return random.Random(0).sample(numbers, len(numbers))


def batch_of(number, without_tl_reduce=0.5):
    part, path = divmod(number, len(PATHS))
    path, numbers = PATHS[path], range(len(cases()))[part * BATCH : (part + 1) * BATCH]
    tl_reduce = random.Random(f"sweep {number}").random() >= without_tl_reduce
    mode = "no_grad" if path == "lower" else "enable_grad"
    programs = tuple(program(each, grads=path != "lower") for each in numbers)
    return Batch(
        programs, path, mode=mode, tl_reduce=tl_reduce, schedule="persistent", joined=path != "fuse"
    )


def program(number, grads=True):
    operation, operands = cases()[number]
    inputs = tuple(
        Input(f"x{number}_{at}", **each, requires_grad=grads and each["dtype"] in FLOATS)
        for at, each in enumerate(operands)
    )
    names = tuple(each.name for each in inputs)
    step = Step(f"v{number}", operation.template, names)
    return Program(f"case {number}", inputs, (step,), (step.name,))


def _tensor(dtype, values, shape=_SQUARE, **details):
    return {"shape": shape, "dtype": dtype, "values": values, **details}


def _pointwise():
    for operation, dtype in itertools.product(ops.UNARY, TYPES):
        yield operation, [_tensor(dtype, "rows")]
    for target, dtype in itertools.product(TYPES, TYPES):
        yield ops.Operation(f"{{0}}.to({target}, copy=True)"), [_tensor(dtype, "rows")]
    updates = [
        each._replace(template=each.template.replace("{0}", "{0}.clone()", 1))
        for each in ops.UPDATES
    ]
    for operation in (*ops.BINARY, *ops.SELECTIONS, *updates):
        for first in TYPES:
            yield from _with_each_second(operation, first)
    for operation, first, other in itertools.product(ops.TERNARY, TYPES, TYPES):
        others = [_tensor(other, "columns"), _tensor(other, "diagonals")]
        yield operation, [_tensor(first, "rows"), *others]


def _with_each_second(operation, first):
    leading = [_tensor("boolean", "diagonals")] * operation.condition + [_tensor(first, "rows")]
    if operation.arity == 1:
        yield operation, leading
        return
    guarded = operation.divides and first not in FLOATS
    for second in TYPES:
        values = "divisors" if guarded and second not in FLOATS else "columns"
        if "fill" not in operation.template:
            yield operation, [*leading, _tensor(second, values)]
        # A 0-dim tensor promotes by other rules. This edge is 300, which 8 bits cannot hold.
        if "fill" in operation.template or second in ("int64", "float64"):
            seed = 4 if second in FLOATS else 10
            yield operation, [*leading, _tensor(second, values, (), seed=seed)]
    for scalar in (ops.DIVISORS if guarded else _SCALARS) * operation.scalar:
        template = operation.template.replace(f"{{{operation.arity - 1}}}", scalar)
        yield operation._replace(template=template), leading


def _reductions():
    for operation in (*ops.REDUCTIONS, *ops.ROW_WISE, *ops.SCANS, *ops.TOTALS):
        over_rows = operation._replace(template=ops.over(operation.template, [1]))
        for dtype, values in itertools.product(TYPES, ("ties", "special")):
            yield over_rows, [_tensor(dtype, values)]


def _views():
    shapes = (_SQUARE, (2, 2), (4, 1))
    found = {}
    for shape, seed in itertools.product(shapes, range(4)):
        for template, wanted in views.every(shape, random.Random(seed)):
            found.setdefault("".join(filter(str.isalpha, template)), (template, wanted))
    for (template, wanted), dtype in itertools.product(found.values(), TYPES):
        operands = [
            _tensor("int64", "indices", each.shape, bound=each.bound)
            if isinstance(each, views.Indices)
            else _tensor(dtype, "special", each)
            for each in wanted
        ]
        # A view alone needs no kernel.
        yield ops.Operation(f"({template}) * 3"), operands
