"""The name of every kind of node. `ops.TABLE` says what each operation means."""

from __future__ import annotations

import enum


class Op(enum.IntEnum):
    """What a node does."""

    # Leaves and structure, which the emitters handle themselves.
    CONST = enum.auto()  # Written into the source.
    NUMBER = enum.auto()  # Passed at launch.
    LOAD = enum.auto()
    IOTA = enum.auto()
    VARIABLE = enum.auto()  # One of the kernel's, while it is being written.
    PLACEHOLDER = enum.auto()  # To be substituted.
    GROUP = enum.auto()  # Several values at once. An operation on it applies to each.
    FOLD = enum.auto()
    SCAN = enum.auto()
    FIELD = enum.auto()  # One part of the state that a fold ends with, or that a scan has reached.

    # Types, and what autograd sees.
    CAST = enum.auto()
    BITCAST = enum.auto()
    NARROW = enum.auto()
    DETACH = enum.auto()
    OPAQUE = enum.auto()
    OVERWRITE = enum.auto()

    # Arithmetic.
    ADD = enum.auto()
    SUB = enum.auto()
    MUL = enum.auto()
    ROUNDED_MUL = enum.auto()
    FMA = enum.auto()
    PACKED_FMA = enum.auto()
    NEG = enum.auto()
    ABS = enum.auto()
    SIGN = enum.auto()
    DIV = enum.auto()
    FAST_DIV = enum.auto()
    RECIPROCAL = enum.auto()
    FLUSHED_RECIPROCAL = enum.auto()
    QUOTIENT = enum.auto()
    REST = enum.auto()
    TRUNC_DIV = enum.auto()
    FLOOR_DIV = enum.auto()
    FLOOR_DIVIDE = enum.auto()
    FMOD = enum.auto()
    REMAINDER = enum.auto()
    ADD_SCALED = enum.auto()
    ADDCMUL = enum.auto()
    ADDCDIV = enum.auto()
    LERP = enum.auto()
    CEIL = enum.auto()
    FLOOR = enum.auto()
    TRUNC = enum.auto()
    ROUND = enum.auto()

    # Comparisons and bits.
    LT = enum.auto()
    LE = enum.auto()
    GT = enum.auto()
    GE = enum.auto()
    EQ = enum.auto()
    NE = enum.auto()
    ISNAN = enum.auto()
    ISINF = enum.auto()
    AND = enum.auto()
    OR = enum.auto()
    XOR = enum.auto()
    NOT = enum.auto()
    LOGICAL_AND = enum.auto()
    LOGICAL_OR = enum.auto()
    LOGICAL_XOR = enum.auto()
    LOGICAL_NOT = enum.auto()
    SHIFT_LEFT = enum.auto()
    SHIFT_RIGHT = enum.auto()

    # Choices.
    WHERE = enum.auto()
    MAXIMUM = enum.auto()
    MINIMUM = enum.auto()
    FMAX = enum.auto()
    FMIN = enum.auto()
    CLAMP = enum.auto()
    CLAMP_MIN = enum.auto()
    CLAMP_MAX = enum.auto()
    NAN_TO_NUM = enum.auto()

    # Powers, exponentials and logarithms.
    SQRT = enum.auto()
    RSQRT = enum.auto()
    POW = enum.auto()
    POW_CONST = enum.auto()
    NORM_SQRT = enum.auto()
    NORM_POW = enum.auto()
    EXP = enum.auto()
    FAST_EXP = enum.auto()
    FLUSHED_EXP = enum.auto()
    EXP2 = enum.auto()
    FLUSHED_EXP2 = enum.auto()
    EXPM1 = enum.auto()
    LOG = enum.auto()
    LOG2 = enum.auto()
    LOG10 = enum.auto()
    LOG1P = enum.auto()
    LOGADDEXP = enum.auto()
    XLOGY = enum.auto()
    ENTR = enum.auto()
    ERF = enum.auto()
    ERFC = enum.auto()
    NORMAL_CDF = enum.auto()

    # Trigonometry.
    SIN = enum.auto()
    COS = enum.auto()
    TAN = enum.auto()
    ASIN = enum.auto()
    ACOS = enum.auto()
    ATAN = enum.auto()
    ATAN2 = enum.auto()
    SINH = enum.auto()
    COSH = enum.auto()
    TANH = enum.auto()
    ASINH = enum.auto()
    ACOSH = enum.auto()
    ATANH = enum.auto()

    # Activations.
    RELU = enum.auto()
    LEAKY_RELU = enum.auto()
    ELU = enum.auto()
    HARDTANH = enum.auto()
    HARDSIGMOID = enum.auto()
    HARDSWISH = enum.auto()
    SOFTPLUS = enum.auto()
    SIGMOID = enum.auto()
    LOG_SIGMOID = enum.auto()
    SILU = enum.auto()
    GELU = enum.auto()
    GELU_TANH = enum.auto()


STRUCTURAL = frozenset(op for op in Op if op < Op.CAST)
