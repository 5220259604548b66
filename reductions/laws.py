"""Tests a user's reduction for the laws that let kernels reorder its elements."""

from __future__ import annotations

import torch
from torch import Tensor

from truefold.kernelgen.ir.torch_eval import Tensors
from truefold.reductions.define_api import Defined

_LONGEST_RUN = 3


def check_laws(
    reduction: Defined,
    dtype: torch.dtype = torch.float64,
    *,
    samples: int = 1000,
    seed: int = 0,
    rtol: float = 1e-4,
    atol: float = 1e-4,
    commutative: bool = True,
    inputs: int | None = None,
) -> None:
    """Checks on random data that `combine` is commutative and associative, with its identity.

    The states are those that a kernel can meet: of no element, of one, and of several, with
    distinct indices in any order. Half the samples are drawn from a few values, so that they tie.
    A scan need not be `commutative`. If it takes a tuple, `inputs` says of how many tensors.

    >>> difference = reductions.define(
    ...     "difference", identity=(0.0,), lift=lambda x, i: x, combine=lambda a, b: a[0] - b[0]
    ... )
    >>> check_laws(difference)  # doctest: +ELLIPSIS
    Traceback (most recent call last):
    AssertionError: difference: combine is not commutative: ...

    Raises:
        AssertionError: A law fails. The message names it, and gives states that show it.
    """
    if not isinstance(reduction, Defined):
        raise TypeError(f"check_laws takes what define returns, got {reduction!r}")
    if samples < 1:
        raise ValueError(f"check_laws needs at least one sample, got {samples}")
    if inputs is not None and inputs < 1:
        raise ValueError(f"check_laws needs at least one input, got {inputs}")
    definition = reduction._definition
    generator = torch.Generator().manual_seed(seed)
    shape = (samples, 3 * _LONGEST_RUN)

    def draw() -> Tensor:
        spread = torch.randn(shape, generator=generator, dtype=torch.float64, device="cpu") * 3
        spread[::2] = (spread[::2] / 3).round()
        return (spread if dtype.is_signed else spread.abs().floor()).to(dtype)

    x = draw() if inputs is None else tuple(draw() for _ in range(inputs))
    lifted = definition.lift(x, torch.rand(shape, generator=generator, device="cpu").argsort())
    empty = definition.identity(dtype, tuple(field[:, 0] for field in lifted))

    def state(start: int) -> Tensors:
        counts = torch.randint(_LONGEST_RUN + 1, (samples,), generator=generator, device="cpu")
        found = empty
        for count in range(1, _LONGEST_RUN + 1):
            run = definition.fold(tuple(f[:, start : start + count] for f in lifted), dtype)
            found = tuple(
                torch.where(counts == count, *pair) for pair in zip(run, found, strict=True)
            )
        return found

    a, b, c = (state(number * _LONGEST_RUN) for number in range(3))
    join = definition.combine
    laws = [
        ("combine is not commutative", join(a, b), join(b, a), (a, b))
        if commutative
        else ("the identity changes a state", join(empty, a), a, (a,)),
        ("the identity changes a state", join(a, empty), a, (a,)),
        ("combine is not associative", join(join(a, b), c), join(a, join(b, c)), (a, b, c)),
    ]
    for law, left, right, states in laws:
        pairs = zip(left, right, strict=True)
        wrong = torch.stack([~_agree(*pair, rtol, atol) for pair in pairs]).any(0).nonzero()
        if len(wrong):
            *given, one, other = (
                [f[wrong[0, 0]].item() for f in s] for s in (*states, left, right)
            )
            raise AssertionError(
                f"{reduction.name}: {law}: from {' and '.join(map(str, given))}, "
                f"one side is {one} and the other {other}"
            )


def _agree(a: Tensor, b: Tensor, rtol: float, atol: float) -> Tensor:
    # The inputs hold no NaN, so one that appears is a fault, such as 0 / 0 between empty states.
    return torch.isclose(a, b, rtol, atol) if a.is_floating_point() else a == b
