"""Eager torch, with the errors that a right kernel is allowed to make, and no others.

A kernel may differ from eager in the last bits of a transcendental function or of a sum. What
that does to a program's result depends on the program, so it is measured: the program runs again
with each such operation computed in float64, disturbed in those last bits, and rounded. An
operation that IEEE 754 defines exactly is left alone, so a program made of those has no excuse.
"""

import random

import torch
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_map

from tests.differential import devices

_NARROW = (torch.float16, torch.bfloat16)
# A function's error, in units of the epsilon of the type that it is computed in.
_ULPS = 4


def _names(text):
    return frozenset(text.split())


_CORRECTLY_ROUNDED = _names("add sub rsub mul div sqrt reciprocal")
# Right to a few ulps of the result.
_FUNCTIONS = _names(
    """acos acosh asin asinh atan atan2 atanh cos cosh sin sinh tan tanh erf erfc exp exp2 expm1
    log log10 log1p log2 rsqrt pow sigmoid silu elu leaky_relu softplus log_sigmoid_forward xlogy
    special_entr hardswish"""
)
# Right for operands that are within a few ulps, which says less where terms cancel.
_SUMS = _names(
    """sum mean prod var std var_mean std_mean logsumexp linalg_vector_norm norm _softmax
    _log_softmax native_layer_norm _fused_rms_norm cumsum cumprod logcumsumexp addcmul addcdiv
    lerp logaddexp gelu hardsigmoid"""
)
_BACKWARD = _names(
    """tanh_backward sigmoid_backward silu_backward gelu_backward elu_backward log_sigmoid_backward
    _softmax_backward_data _log_softmax_backward_data native_layer_norm_backward
    _fused_rms_norm_backward embedding_dense_backward scatter_add index_add index_put
    _index_put_impl max_pool2d_with_indices_backward"""
)
# Smooth only piecewise, so their operands stay as they are.
_BACKWARD_WITH_STEPS = _names(
    "softplus_backward leaky_relu_backward hardswish_backward hardsigmoid_backward _to_copy"
)
# These take the logarithm of a sum near 1, or add 1 to nearly -1, so an ulp of 1 counts.
_BESIDE_ONE = _names(
    "_log_softmax logsumexp logcumsumexp logaddexp gelu gelu_backward hardswish_backward"
)
# With a 16-bit result, these too are right for operands within a few ulps of fp32.
_APPROXIMATE = _names("div exp sigmoid silu")
# Between 0.0 and -0.0, these may choose either.
_EITHER_ZERO = _names(
    "maximum minimum max min amax amin aminmax clamp clamp_min clamp_max relu hardtanh topk"
)


class Perturbed(TorchDispatchMode):
    """One trial. Trials come in pairs, with opposite errors.

    Equal values get equal errors in the forward pass, as in a kernel, so ties stay ties.

    Attributes:
        keeps_fp32: 16-bit results need not be rounded, so each may be off by its own last bit.
        backward: Set it for the backward pass, whose formulas a kernel may rearrange, and
            whose every step may therefore be off by its last bit.
    """

    def __init__(self, trial, keeps_fp32):
        super().__init__()
        self.trial, self.keeps_fp32, self.backward = trial, keeps_fp32, False
        self._calls = 0

    @classmethod
    def _should_skip_dynamo(cls):
        return False

    def __torch_dispatch__(self, func, types, args=(), kwargs=None):
        kwargs, name = kwargs or {}, func.overloadpacket.__name__.removesuffix("_")
        in_place = func._schema.is_mutable
        before = (args[0].clone(), *args[1:]) if in_place else args
        result = func(*args, **kwargs)
        if self.backward and name in ("mul", "neg", "sub") and _is_integer(result):
            # In the gradients of `atan2` and `pow`, torch lets an integer operand overflow.
            wide = func(*tree_map(lambda x: x.float() if _is_integer(x) else x, args))
            return result if torch.allclose(wide.float(), result.float()) else wide
        several = isinstance(result, tuple)
        results = list(result) if several else [result]
        if not any(isinstance(each, torch.Tensor) for each in results):
            return result
        self._calls += 1
        rng = random.Random(f"{self.trial // 2} {name} {self.backward and self._calls}")
        others = self._instead(func, name, before, kwargs, results, rng)
        for each, other in zip(results, others, strict=False):
            if each is not None and other is not None:
                each.copy_(other)
        return result

    def _instead(self, func, name, args, kwargs, results, rng):
        """What may stand in place of each result."""
        dtype = next(each for each in results if each is not None).dtype
        if self.trial == 2 and (other := devices.on_the_cpu(func, name, args, kwargs)) is not None:
            return [other]
        if not dtype.is_floating_point:
            source = args[name == "copy"] if name in ("_to_copy", "copy") else None
            return [] if source is None else [self._undefined_cast(source, results[0])]
        if name == "hardtanh" and self.keeps_fp32 and dtype in _NARROW and self.trial % 8 > 5:
            # Its bounds need not be rounded either.
            return [self._rounded(results[0].double(), dtype, torch.finfo(dtype).eps, True, rng)]
        if name in _EITHER_ZERO:
            zero = -0.0 if self.trial % 2 == (self.trial > 1 and rng.random() < 0.5) else 0.0
            return [
                each.masked_fill(each == 0, zero) for each in results if each.is_floating_point()
            ]
        unrounded = self.backward or (self.keeps_fp32 and dtype in _NARROW)
        ways = devices.other_ways(name, args, kwargs, results[0])
        if ways and (self.trial < len(ways) or rng.random() < 0.4):
            return [ways[self.trial % len(ways)]()]
        scaled = kwargs.get("alpha", 1) != 1
        stepped = self.backward and name in _BACKWARD_WITH_STEPS
        if not (name in _FUNCTIONS or name in _SUMS or name in _BACKWARD or scaled or stepped):
            exact_here = name not in _CORRECTLY_ROUNDED or kwargs.get("rounding_mode")
            if exact_here or not unrounded:
                return []
        if self.trial > 1 and not unrounded and rng.random() < 0.25:
            return []  # Eager's own way is right too.

        fine = _ULPS * torch.finfo(torch.float32 if dtype in _NARROW else dtype).eps
        if name.startswith(("hardsigmoid", "hardswish")):
            fine = _ULPS * torch.finfo(torch.float32).eps  # torch's 1/6 is always an fp32 number.
        if dtype is torch.float64 and name in _SUMS:  # The reference's own error grows so.
            fine *= max(1, max(args[0].shape, default=1) ** 0.5 / 8)
        error = max(fine, torch.finfo(dtype).eps) if unrounded else fine
        approximate = name in _APPROXIMATE and dtype in _NARROW
        cancels = name in _SUMS or scaled or approximate or (self.backward and not stepped)
        # Beside 16-bit tensors, a number may or may not be rounded in a function or a gradient.
        operand_error = error if self.backward else fine

        def is_exponent(value):
            return name == "pow" and value is args[1] and torch.is_tensor(args[0])

        def widened(value):
            if isinstance(value, torch.dtype) and value.is_floating_point:
                return torch.float64
            if isinstance(value, float) and name in ("pow", "xlogy"):
                if self.backward and name == "pow" and value % 0.5:
                    # The exponent may be rounded before or after 1 is subtracted.
                    return value + (abs(value) + 1) * torch.finfo(dtype).eps * rng.uniform(-1, 1)
                return torch.tensor(value, dtype=dtype).item() if rng.random() < 0.7 else value
            if not isinstance(value, torch.Tensor) or not value.numel():
                return value
            if name in _BACKWARD and not value.is_floating_point():
                return value  # Indices.
            if self.backward and is_exponent(value) and rng.random() < 0.5:
                # A whole exponent too may be rounded to the base's type before 1 is subtracted.
                base = args[0].dtype if args[0].is_floating_point() else dtype
                early = (value.double() + 1).to(base).double() - 1
                return early.where(value == value.long(), value)
            if self.backward and _is_integer(value) and rng.random() < 0.5:
                return value.double()  # An integer's square need not fit in the result's type.
            if name not in _BACKWARD and not stepped and value.device == results[0].device:
                value = value.to(dtype)
            value = value.to(torch.float64, copy=True)
            return self._disturbed(value, operand_error, rng) if cancels else value

        if name in ("_softmax", "_log_softmax"):
            args = (*args[:2], False)  # `half_to_float`, which float64 does not take.
        exact = func(*tree_map(widened, args), **tree_map(widened, kwargs))
        if name in _BESIDE_ONE:
            scales = name.startswith(("gelu", "hardswish"))
            size = args[0].double() if scales else torch.ones_like(exact)
            moved = exact + size * self._noise(exact + size, rng) * fine / _ULPS
            exact = moved.where(moved.isfinite() & (size != 0), exact)
        if name == "native_layer_norm":  # A row of equal values has a mean that is an ulp off.
            exact = (exact[0] + self._noise(exact[0] + 1, rng) * fine / _ULPS, *exact[1:])
        if name in ("var_mean", "std_mean") and exact[1].numel() < args[0].numel():
            # torch's running mean keeps an infinity only if it happens to come last.
            exact = (exact[0], exact[1].masked_fill(exact[1].isinf(), torch.nan))
        exact = exact if isinstance(exact, tuple) else (exact,)
        return [
            self._rounded(value, each.dtype, error, unrounded, rng)
            if each is not None and value is not None and each.shape == value.shape
            else None
            for each, value in zip(results, exact, strict=True)
        ]

    def _rounded(self, exact, dtype, error, unrounded, rng):
        value = self._disturbed(exact, error, rng)
        if unrounded or dtype not in _NARROW:  # Subnormal numbers have a fixed spacing.
            spacing = torch.finfo(dtype).tiny * torch.finfo(dtype).eps
            # A gradient's zero has a last bit too: it may come of a saved value that underflowed.
            away = torch.ones_like(exact).copysign(exact) if self.backward else exact.sign()
            share = {4: 1, 5: -1}.get(self.trial) or self._noise(exact, rng).abs()
            value = value + away * spacing * share
            value = value.copysign(exact)
        value = value.to(dtype)
        if not unrounded:
            return value
        # Where a type overflows on the way, a kernel that holds more need not, and eager is no
        # reference. NaN marks all that depends on it, and a finite number what is NaN in eager.
        mark = value.sign() * torch.finfo(dtype).max if self.trial % 4 == 3 else torch.nan
        return torch.where(value.isinf() & exact.isfinite(), mark, value)

    def _disturbed(self, value, error, rng):
        return value * (1 + self._noise(value, rng) * error)

    def _noise(self, value, rng):
        """From -1 to 1, by a hash of each value's bits."""
        bits = value.view(torch.int64)
        bits = (bits ^ (bits >> 32)) * (rng.getrandbits(62) | 1) + rng.getrandbits(63)
        return bits.double() * (2.0**-63 if self.trial % 2 else -(2.0**-63))

    def _undefined_cast(self, source, result):
        """A float that an integer type cannot hold may become anything."""
        if not source.is_floating_point() or result.dtype is torch.bool:
            return None
        info, source = torch.iinfo(result.dtype), source.to(result.device, torch.float64)
        fits = (source > info.min - 1.0) & (source < info.max + 1.0)
        return result.masked_fill(~fits, (info.max, info.min, 0, 1, 2, 44)[self.trial % 6])


def _is_integer(value):
    is_tensor = isinstance(value, torch.Tensor)
    return is_tensor and not value.is_floating_point() and value.dtype is not torch.bool
