"""Kernels that between them use every line of the generator."""

import torch

from truefold import compat, optim
from truefold.optim.engine.param_info import KERNEL_DTYPES, Variant
from truefold.optim.triton_step import norm_kernel, update_kernel

_FP16, _BF16, _FP32, _FP64 = KERNEL_DTYPES
_TWO = ("exp_avg", "exp_avg_sq")
_THREE = (*_TWO, "max_exp_avg_sq")
_BUFFER = ("momentum_buffer",)

ADAM_VARIANTS = [
    Variant(optim.Adam.rule, _FP32, _FP32, _FP32, _TWO, True),
    Variant(optim.Adam.rule, _BF16, _BF16, _BF16, _TWO, True, "stochastic", dither_moments=True),
    Variant(optim.Adam.rule, _FP16, _FP16, _FP16, _THREE, True, "kahan", dither_moments=True),
    Variant(optim.Adam.rule, _FP64, _FP64, _FP64, _THREE, True),
    Variant(optim.Adam.rule, _FP32, _FP32, _BF16, _TWO, True, dither_moments=True),
]
VARIANTS = [
    *ADAM_VARIANTS,
    Variant(optim.Adam.rule, _BF16, _BF16, torch.int8, _TWO, True, dither_moments=True),
    Variant(optim.SGD.rule, _FP32, _FP32, _FP32, _BUFFER, True),
    Variant(optim.Lion.rule, _FP32, _FP32, _FP32, ("exp_avg",), False),
    Variant(optim.Muon.rule, _FP32, _FP32, _FP32, _BUFFER, False, phase="direction"),
    Variant(optim.Muon.rule, _FP32, _FP32, _FP32, (), False, phase="apply"),
]


def label(variant):
    fields = (variant.rule.name, variant.param, variant.state, variant.rounding, variant.phase)
    return "-".join(map(str, fields)).replace("torch.", "")


def source_of(variant, oldest):
    geometry, inline_asm = update_kernel.geometry_of(variant), compat.features().tl_inline_asm
    return update_kernel.update_source(variant, geometry, oldest, inline_asm and not oldest)


def sources():
    """What `test_old_triton.py` launches, as it is generated for Triton 2.0.0."""
    for variant in VARIANTS:
        yield source_of(variant, True)
    for dtype in KERNEL_DTYPES:
        yield norm_kernel.norm_source(dtype, norm_kernel.GEOMETRY, True)
