"""The table of operations is complete, and its columns agree with each other."""

import dataclasses
import itertools
import math

import pytest
import torch

from tests.kernelgen.operations import OPERATIONS, TENSORS, expression, types_of
from truefold import compat
from truefold.kernelgen.aten import lowering
from truefold.kernelgen.errors import NoGradient
from truefold.kernelgen.ir import ops, torch_eval
from truefold.kernelgen.ir.computation import Computation, TensorSpec
from truefold.kernelgen.ir.expression import apply, node, placeholder
from truefold.kernelgen.ir.op_info import APPROXIMATE, Either, OpInfo, Typing
from truefold.kernelgen.ir.opcodes import Op
from truefold.reductions.eager import plan_cache

FLOATS = [-math.inf, -100, -3, -2.5, -1, -0.0, 0.0, 0.3, 0.5, 1, 2, 3, 100, math.inf, math.nan]
INTEGERS = [-7, -2, -1, 1, 2, 3, 30]

# The operands for which an operation is defined, where that is not all of them.
DOMAINS = {
    Op.SHIFT_LEFT: lambda a, b: b >= 0,
    Op.SHIFT_RIGHT: lambda a, b: (a >= 0) & (b >= 0),
    Op.FMAX: lambda a, b: ~(a + b).isnan(),
    Op.FMIN: lambda a, b: ~(a + b).isnan(),
    Op.NORM_SQRT: lambda x: x != 0,
    Op.NORM_POW: lambda a, b: a > 0,
    # torch's own kernels for the CPU and the GPU differ at infinity.
    Op.GELU: torch.isfinite,
    Op.GELU_TANH: torch.isfinite,
    Op.FLOOR_DIV: lambda a, b: a.isfinite() & b.isfinite(),
    Op.FLOOR_DIVIDE: lambda a, b: a.isfinite() & b.isfinite(),
}


def test_every_operation_has_a_whole_row():
    assert set(ops.TABLE) == set(OPERATIONS)
    required = {
        each.name for each in dataclasses.fields(OpInfo) if each.default is dataclasses.MISSING
    }
    assert required == {"triton", "torch", "derivative", "typing"}
    for op, row in ops.TABLE.items():
        assert isinstance(row.triton, str | Either) or callable(row.triton), op
        assert callable(row.torch) and callable(row.derivative), op
        assert isinstance(row.typing, Typing), op
        assert all(lowering.kind_of(name) == "pointwise" for name in row.aten), op


def operands(op, dtype):
    """Every combination of the special values."""
    values = FLOATS if dtype.is_floating_point else [0, 1] if dtype is torch.bool else INTEGERS
    values = values[::2] if TENSORS.get(op) == 3 else values
    columns = torch.tensor([*itertools.product(values, repeat=TENSORS.get(op, 1))], dtype=dtype).t()
    return list(columns[:, DOMAINS[op](*columns)] if op in DOMAINS else columns.contiguous())


def in_torch(op, tensors, then=lambda value, args: [value]):
    """`then` of the operation's node and its operands, by the torch forms."""
    dtype = tensors[0].dtype
    known = {placeholder(dtype, n): each for n, each in enumerate(tensors)}
    args = list(known)

    def number(value):
        known[hole := placeholder(dtype, len(known))] = torch.tensor(value, dtype=dtype)
        return hole

    return torch_eval.compute(then(expression(op, args, number), args), known, torch.device("cpu"))


def in_a_kernel(op, tensors, device, detail=None):
    tensors = [each.contiguous().to(device) for each in tensors]
    specs = list(map(TensorSpec.of, tensors))
    space = Computation("table", specs[0].sizes, (), specs)
    args = [space.load(buffer, (1,)) for buffer in range(len(specs))]
    value = expression(op, args, lambda number: space.number(number, specs[0].dtype), detail)
    space.store_elements(value, value.dtype)
    (runner,) = plan_cache.prepare([space], device)
    return runner(*map(torch.Tensor.data_ptr, tensors))[0].cpu()


@pytest.mark.parametrize("op", OPERATIONS, ids=lambda op: op.name)
def test_the_triton_form_is_the_torch_form(kernel_device, op):
    for dtype in types_of(op):
        tensors = operands(op, dtype)
        (expected,) = in_torch(op, tensors)
        found = [in_a_kernel(op, tensors, kernel_device)]
        if ops.TABLE[op].fast_approx and dtype is torch.float32:
            found.append(in_a_kernel(op, tensors, kernel_device, APPROXIMATE))
        if isinstance(ops.TABLE[op].triton, Either):
            with compat.override(tl_propagate_nan=False, tl_inline_asm=False):
                found.append(in_a_kernel(op, tensors, kernel_device))
        for each in found:
            torch.testing.assert_close(
                each, expected, equal_nan=True, msg=lambda m, t=dtype: f"{t}: {m}"
            )


@pytest.mark.parametrize(
    "op", [op for op in OPERATIONS if torch.float64 in types_of(op)], ids=lambda op: op.name
)
def test_the_derivative_is_autograds(op):
    tensors = operands(op, torch.float64)
    usual = torch.stack(tensors).isfinite().all(0)
    tensors = [each[usual].requires_grad_() for each in tensors]
    (result,) = in_torch(op, tensors)
    if ops.TABLE[op].derivative is ops.no_gradient:
        assert not result.requires_grad
        return
    if ops.TABLE[op].derivative is ops.left_to_torch:
        with pytest.raises(NoGradient):
            in_torch(op, tensors, derivatives)
        return
    expected = torch.autograd.grad(result.sum() * 2, tensors, allow_unused=True)
    for number, (mine, theirs) in enumerate(
        zip(in_torch(op, tensors, derivatives), expected, strict=True)
    ):
        if theirs is not None and (op, number) != (Op.NORM_POW, 1):  # The order is a constant.
            finite = theirs.isfinite() & result.isfinite()
            torch.testing.assert_close(mine.expand_as(theirs)[finite], theirs[finite])


def derivatives(value, args):
    zero = apply(Op.SIGN, args[0]) * 0
    grad = node(Op.CAST, [zero + 2], value.dtype, value.dtype)
    found = ops.TABLE[value.op].derivative(grad, value, *ops.with_detail(value, value.args))
    return [each or zero for each in found[: len(args)]]
