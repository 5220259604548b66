"""Where torch has more than one right answer.

Its CPU and CUDA kernels differ for a few operators, and ours follow CUDA's. So a reference on the
CPU may take CUDA's way, which is restated here. On CUDA, only a division by a number has two ways:
torch multiplies by the reciprocal or divides, according to its version.
"""

import functools

import numpy as np
import torch

_NARROW = (torch.float16, torch.bfloat16)


def other_ways(name, args, kwargs, result):
    """Functions that give another right result for this call of a floating-point operator."""
    mode = "floor" if name == "floor_divide" else kwargs.get("rounding_mode")
    name = {"floor": "floor_div", "trunc": "trunc_div"}.get(mode, name)
    scalars = [_is_scalar(each) for each in args[:2]]
    divides = name in ("div", "trunc_div", "floor_div") and scalars[1]
    if name not in _ON_CUDA or (result.is_cuda and not divides):
        return []
    if name in ("add", "sub", "mul", "div", "rsub") and not (any(scalars) or "alpha" in kwargs):
        return []
    wide = torch.float32 if result.dtype in _NARROW else result.dtype

    def way(function, keeps_scalars):
        def operand(value):
            kept = keeps_scalars and name not in _ROUNDS_NUMBERS and _is_scalar(value)
            if not isinstance(value, torch.Tensor):
                value, kept = torch.tensor(value, dtype=torch.float64), name not in _ROUNDS_NUMBERS
            return value.detach().cpu().to(wide if kept else result.dtype).to(wide)

        def rounded(value):
            on_host = not isinstance(args[1], torch.Tensor) or (keeps_scalars and scalars[1])
            return value if on_host else value.to(result.dtype).to(wide)

        options = {key: value for key, value in kwargs.items() if key != "rounding_mode"}
        options |= {"rounded": rounded} if name.endswith("_div") else {}
        return function(*map(operand, args), **options).to(result.dtype)

    functions = [_ON_CUDA[name], *[_BY_RECIPROCAL.get(name)] * divides]
    # A 0-dim tensor on the host counts as a number, and one on the GPU as a tensor.
    return [functools.partial(way, f, keeps) for keeps in (False, True) for f in functions if f]


def _is_scalar(value):
    return not isinstance(value, torch.Tensor) or not (value.dim() or value.is_cuda)


def _fmod(a, b):
    """torch's vectorized one on the CPU gives NaN where the quotient overflows."""
    with np.errstate(all="ignore"):
        return torch.as_tensor(np.fmod(a.numpy(), b.numpy()))


def _differ_in_sign(rest, b):
    return (rest != 0) & ((rest < 0) != (b < 0))


def _remainder(a, b):
    rest = _fmod(a, b)
    return torch.where(_differ_in_sign(rest, b), rest + b, rest)


def _floor_div(a, b, rounded, divide=torch.div):
    rest = _fmod(a, b)
    nearly = rounded(rounded(divide(rounded(a - rest), b)) - _differ_in_sign(rest, b).to(a.dtype))
    whole = torch.where(nearly - nearly.floor() > 0.5, nearly.floor() + 1, nearly.floor())
    return torch.where(b == 0, a / b, torch.where(nearly == 0, whole.copysign(a / b), whole))


def _times_reciprocal(a, b):
    return a * (1 / b)


_ROUNDS_NUMBERS = ("fmod", "remainder")
_ON_CUDA = {
    # Not contracted, as in the interpreter.
    "add": lambda a, b, alpha=1: a + b * alpha,
    "sub": lambda a, b, alpha=1: a - b * alpha,
    "rsub": lambda a, b, alpha=1: b - a * alpha,
    "mul": torch.mul,
    "div": torch.div,
    "trunc_div": lambda a, b, rounded: rounded(a / b).trunc(),
    "floor_div": _floor_div,
    "fmod": _fmod,
    "remainder": _remainder,
    "addcmul": lambda x, a, b, value=1: x + value * (a * b),
    "addcdiv": lambda x, a, b, value=1: x + value * (a / b),
    "lerp": lambda a, b, w: torch.where(w.abs() < 0.5, a + w * (b - a), b - (b - a) * (1 - w)),
    "hardtanh_backward": lambda g, x, low, high: g.masked_fill((x <= low) | (x >= high), 0),
}
_BY_RECIPROCAL = {
    "div": _times_reciprocal,
    "trunc_div": lambda a, b, rounded: rounded(_times_reciprocal(a, b)).trunc(),
    "floor_div": functools.partial(_floor_div, divide=_times_reciprocal),
}
