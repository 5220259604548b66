"""A node for each operation of the table, and the types that it takes."""

import torch

from truefold.kernelgen.ir import ops
from truefold.kernelgen.ir.expression import apply, node, where
from truefold.kernelgen.ir.opcodes import STRUCTURAL, Op

BINARY = """ADD SUB MUL ROUNDED_MUL DIV FAST_DIV QUOTIENT REST TRUNC_DIV FLOOR_DIV FLOOR_DIVIDE FMOD
    REMAINDER LT LE GT GE EQ NE AND OR XOR LOGICAL_AND LOGICAL_OR LOGICAL_XOR SHIFT_LEFT SHIFT_RIGHT
    MAXIMUM MINIMUM FMAX FMIN CLAMP_MIN CLAMP_MAX POW NORM_POW LOGADDEXP XLOGY ATAN2 ADD_SCALED
    OVERWRITE"""
TERNARY = "FMA ADDCMUL ADDCDIV LERP WHERE CLAMP PACKED_FMA"
TENSORS = {Op[name]: n for n, names in ((2, BINARY), (3, TERNARY)) for name in names.split()}
NUMBERS = {
    Op.ADD_SCALED: [3],
    Op.ADDCMUL: [3],
    Op.ADDCDIV: [3],
    Op.NAN_TO_NUM: [7, 9, -9],
    Op.LEAKY_RELU: [0.25],
    Op.ELU: [1.5, 2, 0.5],
    Op.HARDTANH: [-1, 2],
    Op.SOFTPLUS: [2, 5],
}
OPERATIONS = [op for op in Op if op not in STRUCTURAL]


def types_of(op):
    typing = ops.TABLE[op].typing
    if typing.operands == "bool":
        return [torch.bool]
    floats = [] if typing.takes == "integers" else [torch.float64, torch.float32]
    # These are made only of floats.
    plain = typing.takes == "floats" or op in (Op.BITCAST, Op.NARROW, Op.NAN_TO_NUM)
    return floats + ([] if plain else [torch.int64])


def expression(op, args, number, detail=None):
    dtype = args[0].dtype
    if op is Op.WHERE:
        return where(args[0] > 0, *args[1:])
    if op in (Op.CAST, Op.BITCAST):
        bits = torch.int32 if dtype is torch.float32 else torch.int64
        other = torch.float32 if dtype is torch.float64 else torch.float64
        return node(op, args, *[bits if op is Op.BITCAST else other] * 2)
    narrower = torch.bfloat16 if dtype is torch.float32 else torch.float32
    details = {Op.NARROW: narrower, Op.PACKED_FMA: narrower, Op.POW_CONST: 3.0}
    details |= dict.fromkeys([Op.TRUNC_DIV, Op.FLOOR_DIV, Op.FLOOR_DIVIDE], dtype)
    numbers = [number(each) for each in NUMBERS.get(op, [])]
    return apply(op, *args, *numbers, detail=details.get(op, detail))
