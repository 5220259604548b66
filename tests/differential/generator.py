"""Random programs. A seed decides a program, and `seed // BATCH` what its batch shares.

A program grows from its outputs: to get a value of some shape, pick an operation that gives
that shape, and get its operands likewise. Each step is run at once, on the CPU, to learn its
type and whether torch takes it.
"""

import math
import random
import re
import warnings

import torch

from tests.differential import operations as ops
from tests.differential import views
from tests.differential.program import SCOPE, Batch, Program, Step
from tests.differential.tensors import FLOATS, LAYOUTS, ROWS, TYPES, Input

BATCH = 8
PATHS = {"fuse": 78, "lower": 12, "compile": 10}

# `fuse` makes one kernel of them, and Triton's coalescing takes time cubic in a kernel's length.
_FUSED_TOGETHER = 4
_SCHEDULES = {None: 2, "persistent": 3, "looped": 2, "split": 1, "column": 1}
_SHORT = (1, 2, 3, 4, 5, 6, 8, 12, 16, 17)
_LONG = (32, 33, 64, 100, 130, 256, 1100, 9000)
_VALUES = {"normal": 4, "ties": 3, "special": 2, "positive": 1}
_MAIN_TYPES = dict.fromkeys(TYPES, 1) | {"bfloat16": 9, "float16": 4, "float32": 7, "float64": 2}


def path_of(number):
    """The path of a batch."""
    return _weighted(random.Random(f"path {number}"), PATHS)


def batch_of(number, without_tl_reduce=0.5):
    """The programs of seeds `number * BATCH` and on."""
    rng, path = random.Random(f"batch {number}"), path_of(number)
    tl_reduce = rng.random() >= without_tl_reduce
    inner = [rng.choice(_SHORT[:6]) for _ in range(rng.choice((0, 0, 0, 1, 1, 2)))]
    last = rng.choice(_LONG[: 3 if inner else None] if rng.random() < 0.3 else _SHORT)
    shape = (ROWS, *inner, last)
    rank = len(shape)
    some = sorted(rng.sample(range(rank), rng.randint(1, rank)))
    dims = (rank - 1,) if rng.random() < 0.65 else tuple(some)
    rows = (rng.choice((1, 2, 3, 4, 7) if last > 256 else (1, 2, 3, 4, 7, 16, 37)),)
    if path != "fuse" and rng.random() < 0.3:
        rows = (rng.choice((7, 9)), rng.choice((1, 2, 4, 11)))
    modes = {"enable_grad": 8, "no_grad": 1, "inference_mode": 1}
    mode = "no_grad" if path == "lower" else _weighted(rng, modes)
    smooth, grads = rng.random() < 0.25, path != "lower" and rng.random() < 0.85
    programs = [
        _Builder(seed, path, shape, dims, rows[0], smooth, grads).program()
        for seed in range(number * BATCH, (number + 1) * BATCH)
    ]
    small = math.prod(inner) * rows[0] <= 16 and math.prod(inner) * rows[0] * last <= 300
    schedule = _weighted(rng, _SCHEDULES) if small and len(rows) == 1 else None
    traced = _FUSED_TOGETHER if path == "fuse" else None
    return Batch(tuple(programs), path, rows, mode, tl_reduce, schedule, traced=traced)


def _weighted(rng, weights):
    return rng.choices(list(weights), list(weights.values()))[0]


class _Builder:
    """Makes one program, whose reductions mostly fold `dims` of `shape`."""

    def __init__(self, seed, path, shape, dims, rows, smooth, grads):
        self.rng, self.seed, self.path = random.Random(seed), seed, path
        self.shape, self.dims, self.rows, self.smooth, self.grads = shape, dims, rows, smooth, grads
        self.folded = tuple(1 if dim in dims else size for dim, size in enumerate(shape))
        self.dtype = _weighted(self.rng, _MAIN_TYPES)
        self.inputs, self.steps = [], []
        self.tensors, self.shapes, self.computed = {}, {}, set()
        # A step that torch rejects. A few programs end in one, and must raise too.
        self.rejected = None

    def program(self):
        with warnings.catch_warnings(), torch.no_grad():
            warnings.simplefilter("ignore")
            outputs = [self.output() for _ in range(self.rng.choice((1, 1, 1, 2)))]
        if self.rejected and self.chance(0.1):
            self.steps.append(self.rejected)
            outputs = [self.rejected.name]
        outputs = tuple(dict.fromkeys(outputs))
        return Program(f"seed {self.seed}", tuple(self.inputs), tuple(self.steps), outputs).pruned()

    def output(self):
        """A computed value. One that is a view has its base's strides, and may need no kernel."""
        depth, kind = self.rng.choice((2, 2, 3, 3, 4)), self.rng.random()
        if kind < 0.3:
            name = self.reduction(self.folded, depth, keep=self.chance(0.5))
        else:
            name = self.row_wise(self.shape, depth) if kind < 0.45 else None
        if name and kind < 0.02:
            name = self.apply(ops.TOTALS, [name], ()) or name
        while name is None:
            name = self.rng.choice((self.unary, self.binary, self.binary))(self.shape, depth)
        return name

    def value(self, shape, depth):
        """The name of a tensor of `shape`."""
        known = [name for name, each in self.shapes.items() if each == shape]
        if known and self.chance(0.6 if depth <= 0 else 0.2):
            return self.rng.choice(known[-3:])
        makers = {self.unary: 5, self.binary: 7, self.selection: 1.5, self.ternary: 0.5}
        makers |= {self.cast: 1.5, self.view: 3, self.update: 1, self.detached: 0.7}
        if shape == self.shape:
            makers[self.row_wise] = 2
        if shape == self.folded:
            makers[self.reduction] = 30
        return (depth > 0 and _weighted(self.rng, makers)(shape, depth)) or self.input(shape)

    def operand(self, shape, depth):
        """A tensor that broadcasts to `shape`."""
        kind = self.rng.random()
        if kind < 0.25 and shape == self.shape:
            return self.value(self.folded, max(depth, 1))
        if kind < 0.33:
            return self.input(())
        if kind < 0.45:
            return self.value(shape[self.rng.randint(0, len(shape)) :], depth - 1)
        return self.value(shape, depth)

    def input(self, shape, dtype=None, **details):
        rng = self.rng
        dtype = dtype or (self.dtype if self.chance(0.8) else rng.choice(list(TYPES)))
        details = {"values": _weighted(rng, _VALUES), "seed": rng.randrange(1000), **details}
        each = Input(
            f"x{self.seed}_{len(self.inputs)}",
            shape,
            dtype,
            layout=rng.choice(LAYOUTS) if self.chance(0.25) else "contiguous",
            requires_grad=self.grads and dtype in FLOATS and self.chance(0.8),
            **details,
        )
        self.inputs.append(each)
        self.tensors[each.name] = each.make(self.rows, "cpu").detach()
        if each.values not in ("indices", "divisors"):  # Or an update might change them.
            self.shapes[each.name] = shape
        return each.name

    def unary(self, shape, depth):
        choices = self.rng.choice((ops.COMMON_UNARY, ops.UNARY, ops.UNARY))
        return self.apply(choices, [self.value(shape, depth - 1)], shape)

    def binary(self, shape, depth, choices=None, first=None):
        operation = self.pick(choices or self.rng.choice((ops.COMMON_BINARY, ops.BINARY)))
        first = first or self.value(shape, depth - 1)
        if operation.arity == 1:
            return self.apply([operation], [first], shape)
        guarded = operation.divides and not self.tensors[first].is_floating_point()
        if operation.scalar and self.chance(0.4):
            scalar = self.rng.choice(ops.DIVISORS) if guarded else self.scalar()
            return self.apply([_with_last(operation, scalar)], [first], shape)
        second = self.input(shape, values="divisors") if guarded else self.operand(shape, depth - 1)
        swap = not choices and not operation.divides and self.chance(0.3)
        swap = swap and "type_as" not in operation.template
        return self.apply([operation], [second, first] if swap else [first, second], shape)

    def scalar(self):
        kind = self.rng.random()
        if kind < 0.1:
            return self.rng.choice(("{0}.numel()", "torch.tensor(0.3)", "torch.tensor(300)"))
        return self.rng.choice(ops.SCALARS if kind < 0.4 else ops.COMMON_SCALARS)

    def selection(self, shape, depth):
        compared = None if self.smooth else self.operand(shape, depth - 1)
        tests = [ops.Operation(f"{{0}} {test}", True) for test in ("> 0.3", "<= 0", "== 1")]
        mask = compared and self.apply(tests, [compared], self.shapes[compared])
        operands = [mask or self.input(shape, "boolean"), self.value(shape, depth - 1)]
        if self.chance(0.6):
            return self.apply(
                [_with_last(self.pick(ops.SELECTIONS), self.scalar())], operands, shape
            )
        return self.apply(ops.SELECTIONS[:1], [*operands, self.operand(shape, depth - 1)], shape)

    def ternary(self, shape, depth):
        others = [self.operand(shape, depth - 2) for _ in range(2)]
        return self.apply(ops.TERNARY, [self.value(shape, depth - 1), *others], shape)

    def cast(self, shape, depth):
        dtype = self.rng.choice(FLOATS if self.smooth or self.chance(0.6) else list(TYPES))
        name = self.value(shape, depth - 1)
        cuts = dtype not in FLOATS and self.tensors[name].is_floating_point()
        return self.apply([ops.Operation(f"{{0}}.to({dtype})", cuts)], [name], shape)

    def view(self, shape, depth):
        template, wanted = views.giving(shape, self.rng)
        operands = [
            self.input(each.shape, "int64", values="indices", bound=each.bound)
            if isinstance(each, views.Indices)
            else self.value(each, depth - 1)
            for each in wanted
        ]
        return self.apply([ops.Operation(template)], operands, shape)

    def update(self, shape, depth):
        """Only the backend may write to an input, or through a view."""
        target = self.value(shape, depth - 1)
        if self.path == "fuse" or self.chance(0.5) or self.must_not_change(target):
            target = self.apply([ops.Operation("{0}.clone()")], [target], shape)
        elif shape and shape[-1] != ROWS and self.chance(0.5):
            return self.apply([ops.Operation("({0}[..., ::2].mul_(2), {0})[1]")], [target], shape)
        return target and self.binary(shape, depth, ops.UPDATES, target)

    def must_not_change(self, name):
        """Whether it has overlapping elements, or the memory of an input that needs a gradient."""
        tensor = self.tensors[name]
        fixed = (each for each in self.inputs if each.requires_grad or each.layout == "expanded")
        memory = {self.tensors[each.name].untyped_storage().data_ptr() for each in fixed}
        return 0 in tensor.stride() or tensor.untyped_storage().data_ptr() in memory

    def detached(self, shape, depth):
        name, kind = self.value(shape, depth - 1), self.rng.random()
        if not self.grads:
            return name
        if kind < 0.4:
            return self.apply(ops.COMMON_UNARY, [name], shape, context="torch.no_grad()")
        return self.apply(ops.CUSTOM_GRADIENTS if kind < 0.45 else ops.DETACHING, [name], shape)

    def reduction(self, shape, depth, keep=True):
        choices = self.rng.choice((ops.COMMON_REDUCTIONS, ops.REDUCTIONS, ops.REDUCTIONS))
        length = self.rows if self.shape[self.dims[-1]] == ROWS else self.shape[self.dims[-1]]
        choices = [
            each._replace(template=ops.over(each.template, self.dims, keep))
            for each in choices
            if (len(self.dims) == 1 or ops.takes_several_dims(each))
            and ("KEEP" in each.template or not keep)
            # Whether a long product overflows on the way depends on its order.
            and ("prod" not in each.template or length <= _SHORT[-1])
        ]
        return self.apply(choices, [self.value(self.shape, depth - 1)], shape if keep else None)

    def row_wise(self, shape, depth):
        if len(self.dims) > 1 and self.path == "fuse":
            return None
        scans = self.chance(0.25) and shape[-1] < _LONG[-1]  # That takes the interpreter minutes.
        dim = self.dims[-1] if self.chance(0.97) else self.rng.randrange(len(shape))
        choices = [
            each._replace(template=ops.over(each.template, [dim]))
            for each in (ops.SCANS if scans else ops.ROW_WISE)
            if ("DIM" in each.template or dim == len(shape) - 1)
            and ("prod" not in each.template or shape[dim] in _SHORT)
        ]
        return self.apply(choices, [self.value(shape, depth - 1)], shape)

    def apply(self, choices, operands, shape, context=""):
        """The result of one of `choices`; None if torch rejects those that are tried."""
        for _ in range(min(len(choices), 3)):
            operation, name = self.pick(choices), f"v{self.seed}_{len(self.steps)}"
            if operation is None:
                return None
            jumps = operation.discontinuous and not self.computed.isdisjoint(operands)
            step = Step(name, operation.template, tuple(operands), jumps, context)
            try:
                result = eval(operation.template.format(*operands), SCOPE, self.tensors)
            except (RuntimeError, TypeError, OverflowError):
                self.rejected = Step(f"v{self.seed}_rejected", step.template, step.operands)
                continue
            self.steps.append(step)
            memory = {self.tensors[each].untyped_storage().data_ptr() for each in operands}
            fresh = result.untyped_storage().data_ptr() not in memory
            if len(operands) == 1 and re.search(r"\.(fill|zero)_\(", operation.template):
                self.computed.discard(operands[0])  # It now holds a constant.
            elif result.is_floating_point() and (fresh or operands[0] in self.computed):
                self.computed.add(name)
            self.tensors[name], self.shapes[name] = result, shape
            return name
        return None

    def pick(self, choices):
        allowed = [each for each in choices if not (self.smooth and each.discontinuous)]
        return self.rng.choice(allowed) if allowed else None

    def chance(self, probability):
        return self.rng.random() < probability


def _with_last(operation, scalar):
    last = f"{{{operation.arity - 1}}}"
    return operation._replace(template=operation.template.replace(last, scalar))
