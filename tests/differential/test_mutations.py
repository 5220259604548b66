"""The tester can fail: it finds small faults that are put into the compiler."""

import contextlib
import dataclasses
import functools
from unittest import mock

import pytest

from tests.differential import generator, sweep
from tests.differential.checking import check
from tests.differential.shrinking import shrink
from truefold.kernelgen.aten import functions
from truefold.kernelgen.emit import row_kernel
from truefold.kernelgen.ir.expression import apply, where
from truefold.kernelgen.ir.op_info import Typing
from truefold.kernelgen.ir.opcodes import Op
from truefold.kernelgen.ir.ops import TABLE


@contextlib.contextmanager
def mutated(op, **columns):
    with mock.patch.dict(TABLE, {op: dataclasses.replace(TABLE[op], **columns)}):
        row_kernel.generate.cache_clear()
        try:
            yield
        finally:
            row_kernel.generate.cache_clear()


def statuses(template, types, path, device):
    """Those of the sweep's cases of one operation, whose operands have these types."""
    numbers = [
        number
        for number, (operation, operands) in enumerate(sweep.cases())
        if operation.template == template and " ".join(x["dtype"] for x in operands) == types
    ]
    batch = sweep.batch_of(sweep.PATHS.index(path)).of(map(sweep.program, numbers))
    return {each.status for each in check(batch, device)}


FAULTS = {
    "the sign of a zero": ("{0}.neg()", "float32", Op.NEG, {"triton": "0 - {0}"}),
    "a lost NaN": (
        "torch.maximum({0}, {1})",
        "float16 float16",
        Op.MAXIMUM,
        {"triton": lambda a, b: where(a > b, a, b)},
    ),
    "the last bit of a quotient": (
        "{0} / {1}",
        "float32 float32",
        Op.DIV,
        {"triton": "{0} * (1 / {1})"},
    ),
    "an error of 1e-5": (
        "{0}.tanh()",
        "float32",
        Op.TANH,
        {"triton": "libdevice.tanh({0}) * 1.00001"},
    ),
    "cancellation": (
        "{0}.expm1()",
        "float64",
        Op.EXPM1,
        {"triton": lambda x: apply(Op.EXP, x) - 1},
    ),
    "a number that is not rounded": (
        "{0} == 0.2",
        "bfloat16",
        Op.EQ,
        {"typing": Typing("any", "promoted", "widened")},
    ),
    "the gradient at a kink": (
        "{0}.relu()",
        "bfloat16",
        Op.RELU,
        {"derivative": lambda g, y, x: [where(x < 0, 0, g)]},
    ),
}


@pytest.mark.parametrize("fault", FAULTS)
def test_the_sweep_finds_a_wrong_row_of_the_table(kernel_device, fault):
    template, types, op, columns = FAULTS[fault]
    assert statuses(template, types, "fuse", kernel_device) == {"agreed"}
    with mutated(op, **columns):
        assert "wrong" in statuses(template, types, "fuse", kernel_device)


@pytest.mark.parametrize("path", ["lower", "compile"])
def test_the_sweep_finds_it_through_the_backend(kernel_device, path):
    template, types, op, columns = FAULTS["an error of 1e-5"]
    with mutated(op, **columns):
        assert statuses(template, types, path, kernel_device) == {"wrong"}


def test_random_programs_find_steps_that_are_not_rounded_and_shrink(kernel_device):
    def never_exact(assemble, *args, exact=True):
        return assemble(*args, exact=False)

    fused = (each for each in range(40) if generator.path_of(each) == "fuse")
    verdicts = (v for each in fused for v in check(generator.batch_of(each), kernel_device))
    with mock.patch.object(
        functions, "assemble", functools.partial(never_exact, functions.assemble)
    ):
        found = next(each for each in verdicts if each.status == "wrong")
        smallest = shrink(found, kernel_device, seconds=300)
    assert sum(len(each.steps) for each in smallest.batch.programs) <= 6, str(smallest.batch)
