"""Where torch has more than one right answer.

Its CPU and CUDA kernels differ for a few operators, and ours follow CUDA's. So a reference on the
CPU may take CUDA's way, which is restated here. On CUDA, only a division by a number has two ways:
torch multiplies by the reciprocal or divides, according to its version. And where CUDA's kernel is
the odd one out, we follow the CPU's.
"""

import functools

import numpy as np
import torch
from torch.utils._pytree import tree_map_only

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
            return value if on_host and name == "trunc_div" else value.to(result.dtype).to(wide)

        options = {key: value for key, value in kwargs.items() if key != "rounding_mode"}
        options |= {"rounded": rounded} if name.endswith("_div") else {}
        return function(*map(operand, args), **options).to(result.dtype)

    functions = [_ON_CUDA[name], *[_BY_RECIPROCAL.get(name)] * divides]
    # A 0-dim tensor on the host counts as a number, and one on the GPU as a tensor.
    return [functools.partial(way, f, keeps) for keeps in (False, True) for f in functions if f]


def on_the_cpu(operator, name, args, kwargs):
    """The CPU's result, for the calls on a GPU in which that is the one to follow, or None."""
    # In place, CUDA wraps an integer bound to the result's type before it compares.
    wraps = name in ("clamp_min", "clamp_max") and not args[0].is_floating_point()
    if wraps and args[0].is_cuda and operator._schema.is_mutable:
        return operator(*tree_map_only(torch.Tensor, torch.Tensor.cpu, args), **kwargs)
    # For some widths and types CUDA takes a running mean, so an infinity makes its whole row NaN.
    if name == "_fused_rms_norm" and args[0].is_cuda:
        x, shape, weight, eps = args
        return torch.rms_norm(x.cpu(), shape, None if weight is None else weight.cpu(), eps)
    return None


def _is_scalar(value):
    return not isinstance(value, torch.Tensor) or not (value.dim() or value.is_cuda)


def _fmod(a, b):
    """torch's vectorized one on the CPU gives NaN where the quotient overflows."""
    with np.errstate(all="ignore"):
        return torch.as_tensor(np.fmod(a.numpy(), b.numpy()))


def _fma(a, b, c):
    a, b = (torch.as_tensor(x, dtype=c.dtype).numpy().astype(np.longdouble) for x in (a, b))
    with np.errstate(all="ignore"):
        return torch.as_tensor((a * b + c.numpy()).astype(c.numpy().dtype))


def _differ_in_sign(rest, b):
    return (rest != 0) & ((rest < 0) != (b < 0))


def _remainder(a, b):
    rest = _fmod(a, b)
    return torch.where(_differ_in_sign(rest, b), rest + b, rest)


def _floor_div(a, b, rounded, divide=torch.div):
    rest = _fmod(a, b)
    nearly = divide(a - rest, b) - _differ_in_sign(rest, b).to(a.dtype)
    below = rounded(nearly.floor())
    whole = torch.where(nearly - below > 0.5, below + 1, below)
    return torch.where(b == 0, a / b, torch.where(nearly == 0, whole.copysign(a / b), whole))


def _times_reciprocal(a, b):
    return a * (1 / b)


_ROUNDS_NUMBERS = ("fmod", "remainder")
_ON_CUDA = {
    "add": lambda a, b, alpha=1: _fma(b, alpha, a),
    "sub": lambda a, b, alpha=1: _fma(b, -alpha, a),
    "rsub": lambda a, b, alpha=1: _fma(a, -alpha, b),
    "mul": torch.mul,
    "div": torch.div,
    "trunc_div": lambda a, b, rounded: rounded(a / b).trunc(),
    "floor_div": _floor_div,
    "fmod": _fmod,
    "remainder": _remainder,
    "addcmul": lambda x, a, b, value=1: _fma(a, b, x) if value == 1 else _fma(value, a * b, x),
    "addcdiv": lambda x, a, b, value=1: _fma(value, a / b, x),
    "lerp": lambda a, b, w: torch.where(w.abs() < 0.5, a + w * (b - a), b - (b - a) * (1 - w)),
    "hardtanh_backward": lambda g, x, low, high: g.masked_fill((x <= low) | (x >= high), 0),
}
_BY_RECIPROCAL = {
    "div": _times_reciprocal,
    "trunc_div": lambda a, b, rounded: rounded(_times_reciprocal(a, b)).trunc(),
    "floor_div": functools.partial(_floor_div, divide=_times_reciprocal),
}
