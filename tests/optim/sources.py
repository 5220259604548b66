"""Kernels that between them use every line of the generator."""

from truefold.optim.triton_step import kernels
from truefold.optim.triton_step.kernels import Variant

_FP16, _BF16, _FP32, _FP64 = kernels.TYPES

VARIANTS = [
    Variant(_FP32, _FP32, _FP32),
    Variant(_BF16, _BF16, _BF16, "stochastic", dither_moments=True),
    Variant(_FP16, _FP16, _FP16, "kahan", dither_moments=True, amsgrad=True),
    Variant(_FP64, _FP64, _FP64, amsgrad=True),
    Variant(_FP32, _FP32, _BF16, dither_moments=True),
]


def sources():
    """What `test_old_triton.py` launches, as it is generated for Triton 2.0.0."""
    for variant in VARIANTS:
        yield kernels.update_source(variant, kernels.UPDATE_GEOMETRY, True)
    for dtype in kernels.TYPES:
        yield kernels.norm_source(dtype, kernels.NORM_GEOMETRY, True)
