"""The kernels of a decode step at real sizes, which test_cards.py compiles for every card."""

import torch

from truefold.kernelgen.aten import iteration_space, lazy, products
from truefold.kernelgen.families import attention, matvec
from truefold.kernelgen.ir.computation import TensorSpec, contiguous_strides


def inputs(*described):
    specs = [TensorSpec.contiguous(sizes, dtype) for *sizes, dtype in described]
    return specs, [lazy.source(number, spec) for number, spec in enumerate(specs)]


def product(rows, bits):
    half, groups = torch.bfloat16, (2048, 32)
    stored = [(2048, 2048, half)]
    if bits:
        stored = [(*groups, 2 * bits, torch.int32), (*groups, 1, half), (*groups, 1, half)]
    specs, (x, *weight) = inputs((rows, 2048, half), *stored)
    y = products.linear(x, products.Packed(*weight, bits) if bits else weight[0], None)
    computation = iteration_space.assemble("linear", specs, [y]).computation
    return matvec.plan(matvec.parts_of([computation]), range(1, len(specs)))


def attend(width, dtype):
    query, cache = (1, 32, 1, width), (1, 8, 2048, width, dtype)
    specs, tensors = inputs((*query, dtype), cache, cache, (1, 2048, torch.bool))
    args = dict(zip(("query", "key", "value", "attn_mask"), tensors, strict=True))
    args |= {"is_causal": False, "scale": None}
    return attention.plan(products.attention(specs, args, contiguous_strides(query), bool))


def sources():
    plans = [product(rows, bits) for rows in (1, 16) for bits in (None, 4)]
    for plan in (*plans, attend(64, torch.bfloat16), attend(256, torch.float32)):
        yield from (launch.source for launch in plan.launches)
