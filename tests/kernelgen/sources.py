"""Kernels that between them use every operation of the table, and every kind of load and store."""

import torch
import torch.nn.functional as F

from tests.kernelgen.operations import OPERATIONS, TENSORS, expression, types_of
from truefold.kernelgen.aten import functions
from truefold.kernelgen.ir import backward, random
from truefold.kernelgen.ir.computation import Computation, TensorSpec
from truefold.kernelgen.plan import make_plan


def every_operation(dtype):
    """Of scalars, since it is their types that an old Triton may refuse."""
    space = Computation("table", (), (), [TensorSpec((), (), dtype)] * 3)
    args = [space.load(buffer, ()) for buffer in range(3)]
    for op in (op for op in OPERATIONS if dtype in types_of(op)):
        value = expression(op, args[: TENSORS.get(op, 1)], lambda n: space.number(n, dtype))
        space.store_elements(value, value.dtype)
    return [space]


def draws():
    space = Computation("draw", (4096,), (), [TensorSpec((), (), torch.int64)])
    space.store_elements(random.uniform_at(space.load(0, (0,)), space.iota((1,))), torch.float32)
    return [space]


def traced(function, *shapes, gradient=True):
    """A function's computations. Its first argument is integers, and the others are bf16."""
    specs = [
        TensorSpec.contiguous(sizes, torch.bfloat16 if number else torch.int64)
        for number, sizes in enumerate(shapes)
    ]
    needed = [number > 0 for number in range(len(specs))]
    forward = functions.trace("fused", function, specs, needed, torch.device("cpu")).last
    if not gradient:
        return [forward.computation]
    reverse = backward.differentiate(forward, forward.computation.outputs, needed, atomics=True)
    return [forward.computation, reverse.computation]


def norm(_, x, weight):
    return F.layer_norm(x, weight.shape, weight, weight)


def batch_norm(_, x, weight):
    variance, mean = torch.var_mean(x, 0)
    return (x - mean) * variance.rsqrt() * weight


def log_probs(labels, logits):
    return logits[:, :-1].log_softmax(-1).gather(-1, labels[:, 1:, None]).mean()


def rotated(_, x):
    return torch.cat([-x[:, 32:], x[:, :32]], -1) * (x > 0.5)


COMPUTATIONS = {
    "fp32": lambda: every_operation(torch.float32),
    "fp64": lambda: every_operation(torch.float64),
    "int64": lambda: every_operation(torch.int64),
    "bool": lambda: every_operation(torch.bool),
    "random": draws,
    "embedding": lambda: traced(F.embedding, (8, 512), (1000, 768)),
    "log_probs": lambda: traced(log_probs, (4, 512), (4, 512, 1000)),
    "concatenation": lambda: traced(rotated, (), (4096, 64), gradient=False),
    "transposition": lambda: traced(
        lambda _, x: x.mT.contiguous(), (), (8, 96, 200), gradient=False
    ),
    "batch_norm": lambda: traced(batch_norm, (), (200704, 64), (64,), gradient=False),
    "narrow_norm": lambda: traced(norm, (), (8192, 768), (768,)),
    "wide_norm": lambda: traced(norm, (), (8192, 4096), (4096,)),
}


def kernels(name):
    return [launch.source for each in COMPUTATIONS[name]() for launch in make_plan(each).launches]


def sources():
    for name in COMPUTATIONS:
        yield from kernels(name)
