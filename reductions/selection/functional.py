"""`topk` and `sample`: their arguments, and the way that a call takes."""

from __future__ import annotations

from numbers import Integral, Real
from typing import Any

import torch
from torch import Tensor

from truefold.compat.torch_internals import dispatch
from truefold.kernelgen.aten import tracing
from truefold.kernelgen.errors import NotFusable
from truefold.reductions import operations
from truefold.reductions.selection import sampling
from truefold.reductions.selection import top_k as top

# The least and the most that a number may be, and how to say so.
_RANGES = {
    "temperature": (0, torch.finfo(torch.float32).max, "0 or more, and finite"),
    "top_k": (1, 2**62, "a whole number from 1"),
    "top_p": (0, 1, "from 0 to 1"),
    "min_p": (0, 1, "from 0 to 1"),
}
_WHOLE = (int, torch.SymInt)


def topk(
    input: Tensor, k: int, dim: int = -1, largest: bool = True, sorted: bool = True
) -> torch.return_types.topk:
    """`torch.topk`, whose result is always the start of a stable sort.

    So among equal values the lowest index comes first, and NaN is larger than any number.

    >>> topk(torch.tensor([1.0, 3.0, 2.0, 3.0]), 3).indices
    tensor([1, 3, 2])
    """
    if not _is_plainly_valid(input, k, dim, largest, sorted):
        # torch raises its own error, or shows how it reads an odd argument.
        found = torch.topk(input, k, dim, largest, sorted)
        if not input.dim() or input.dtype is torch.bool:
            return found
        k, dim = found.indices.shape[dim], int(dim)
    dim %= input.dim()
    if dispatch.is_dynamo_tracing():
        # Dynamo runs an import for real, so this registers the operators on first use.
        from truefold.reductions.transforms import selection_ops

        return torch.return_types.topk(selection_ops.traced_topk(input, k, dim, largest))
    if tracing.current() is not None:
        return torch.topk(input, k, dim, largest)  # In `fuse`, whose rule for it is this one.
    return torch.return_types.topk(top.run(input, k, dim, largest))


def sample(
    logits: Tensor,
    *,
    temperature: float | Tensor = 1.0,
    top_k: int | Tensor | None = None,
    top_p: float | Tensor | None = None,
    min_p: float | Tensor | None = None,
    generator: torch.Generator | None = None,
) -> Tensor:
    """An index for each row, drawn from the softmax over the last dim. It never waits for the GPU.

    The settings apply in this order. Each is a number, or a tensor with a value for each row.
    Equal logits are kept or dropped together. A row with NaN, with +inf, or with nothing but
    -inf gives its argmax.

    Args:
        temperature: Divides the logits. 0 gives the argmax.
        top_k: Keeps the logits that are as large as the k-th largest.
        top_p: Keeps a token if the likelier ones have less than this share of the probability.
        min_p: Keeps a token if it is at least this many times as likely as the likeliest.

    >>> sample(torch.tensor([[0.0, 5.0, 1.0], [9.0, -torch.inf, 0.0]]), top_p=0.5)
    tensor([1, 0])
    """
    if not isinstance(logits, Tensor) or not logits.is_floating_point():
        raise TypeError(f"logits must be a floating-point tensor, got {_kind(logits)}")
    if not logits.dim() or not logits.shape[-1]:
        raise ValueError(f"logits need a last dim that is not empty, got {tuple(logits.shape)}")
    if generator is not None and not isinstance(generator, torch.Generator):
        raise TypeError(f"generator must be a torch.Generator, got {_kind(generator)}")
    settings = {"temperature": _checked("temperature", temperature, logits)}
    for name, value in (("top_k", top_k), ("top_p", top_p), ("min_p", min_p)):
        if value is not None:
            settings[name] = _checked(name, value, logits)
    if not isinstance(temperature, Tensor) and temperature == 0:
        return operations.argmax(logits, -1)
    if dispatch.is_dynamo_tracing():
        from truefold.reductions.transforms import selection_ops

        return selection_ops.traced_sample(logits, settings, generator)
    if tracing.current() is not None:
        raise NotFusable("cannot fuse sample: it draws a seed; torch.compile can fuse it")
    return sampling.run(logits, settings, generator)


def _is_plainly_valid(x: Any, k: Any, dim: Any, largest: Any, ordered: Any) -> bool:
    if not isinstance(x, Tensor):
        raise TypeError(f"topk takes a tensor, got {_kind(x)}")
    whole = type(k) in _WHOLE and type(dim) in _WHOLE
    flags = isinstance(largest, bool) and isinstance(ordered, bool)
    real = x.dtype is not torch.bool and not x.is_complex()
    return whole and flags and real and -x.dim() <= dim < x.dim() and 0 <= k <= x.shape[dim]


def _checked(name: str, value: Any, logits: Tensor) -> Tensor | float:
    least, most, words = _RANGES[name]
    plain, kind = (int, Integral) if name == "top_k" else (float, Real)
    if type(value) is not plain:  # The usual case skips checks that take microseconds.
        if isinstance(value, Tensor):
            return _checked_tensor(name, value, logits)
        if isinstance(value, bool) or not isinstance(value, kind):
            raise TypeError(f"{name} must be a tensor, or {words}; got {value!r}")
    number: Any = value
    if not least <= number <= most:
        raise ValueError(f"{name} must be {words}; got {value!r}")
    return int(number) if name == "top_k" else float(number)


def _checked_tensor(name: str, value: Tensor, logits: Tensor) -> Tensor:
    if (
        value.is_complex()
        or value.dtype is torch.bool
        or (name == "top_k" and value.is_floating_point())
    ):
        raise TypeError(f"{name} must be {_RANGES[name][2]}; got {_kind(value)}")
    if value.device != logits.device:
        raise RuntimeError(f"{name} is on {value.device}, but logits are on {logits.device}")
    rows = logits.shape[:-1]
    pairs = zip(reversed(value.shape), reversed(rows), strict=False)
    if value.dim() > len(rows) or not all(own == 1 or own == size for own, size in pairs):
        raise ValueError(
            f"{name} must have a value for each of {tuple(rows)} rows, got {tuple(value.shape)}"
        )
    return value


def _kind(value: object) -> str:
    return (
        f"a tensor of {value.dtype}" if isinstance(value, Tensor) else f"a {type(value).__name__}"
    )
