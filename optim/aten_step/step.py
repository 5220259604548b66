"""The route without our kernels: torch's fused step where it is right, and else its operations.

The operations run on pieces of a tensor. No temporary is as large as a parameter, and on the CPU
a piece stays in the cache from one operation to the next.
"""

from __future__ import annotations

import functools
from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from truefold.compat.torch_internals import optimizer as internals
from truefold.optim.engine import capture, layout, rounding
from truefold.optim.engine.operands import Entry, Operands
from truefold.optim.engine.param_info import Member
from truefold.optim.options import SCALARS, Hyperparameters, Scalar

CPU_PIECE = 1 << 19
ACCELERATOR_PIECE = 1 << 22


class _Coefficients(NamedTuple):
    """A step, whose `step_size` is negative. None stands for an operation that changes nothing."""

    gain: Scalar | None
    l2: Scalar | None
    keep: Scalar | None
    rate1: Scalar
    beta2: Scalar
    rate2: Scalar
    eps: Scalar
    step_size: Scalar


def is_fusable(member: Member) -> bool:
    """Whether torch's fused step is right for `member`."""
    variant = member.variant
    return (
        internals.HAS_FUSED_ADAM
        and member.obstacle is None
        and layout.is_dense(member.dims)
        and variant.param == variant.grad == variant.state
        and not variant.random
    )


def is_host(device: torch.device) -> bool:
    """Whether reading a value on `device` costs no wait."""
    return device.type == "cpu"


def widest_float(device: torch.device) -> torch.dtype:
    """fp64, on a device that has it."""
    return torch.float32 if device.type == "mps" else torch.float64


def clip_factor(limit: Scalar, norm: Scalar) -> Scalar:
    """What `torch.nn.utils.clip_grad_norm_` multiplies gradients by. NaN stays NaN."""
    factor = limit / (norm + 1e-6)
    return factor.clamp(max=1.0) if isinstance(factor, Tensor) else min(factor, 1.0)


class AtenUpdate:
    """Steps members that share a group, a device and their dtypes, and are all fusable or not."""

    def __init__(self, members: Sequence[Member]) -> None:
        self.members = members
        self.fusable = is_fusable(members[0])
        self._device, variant = members[0].device, members[0].variant
        dtypes = {variant.param, variant.grad, variant.state}
        self._in_place = dtypes == {_math_dtype(variant.param)} and not members[0].obstacle
        self._on_host = is_host(self._device) and not any(m.obstacle for m in members)

    def unscale(self, operands: Operands, grad_scale: Tensor) -> None:
        """Divides the gradients by GradScaler's scale, in place, as torch's optimizers do."""
        inverse = capture.moved(grad_scale, self._device, widest_float(self._device)).reciprocal()
        for member in self.members:
            if (grad := operands.grads[member.number]) is not None:
                grad.mul_(inverse.reshape(()))

    def run(self, operands: Operands, grad_norm: Tensor | None) -> None:
        """Takes the step, on gradients that are already unscaled."""
        members = [member for member in self.members if operands.grads[member.number] is not None]
        found_inf = operands.scaling.found_inf
        skip = None if found_inf is None else self._scalar(found_inf)
        if not members or (isinstance(skip, float) and skip):
            return
        skipped = skip != 0 if isinstance(skip, Tensor) else None
        given = operands.hyperparameters[members[0].group]
        scalars: list[Any] = [self._scalar(value) for value in given[: len(SCALARS)]]
        values = Hyperparameters._make([*scalars, given.maximize, given.decoupled])
        clip: Scalar = 1.0
        if members[0].clips and grad_norm is not None:
            clip = clip_factor(values.max_grad_norm, self._scalar(grad_norm))

        if self.fusable and not any(isinstance(value, Tensor) for value in values[:5]):
            _fused(members, operands, values, clip, skipped)
            return
        entries = [operands.entry(member.slots) for member in members]
        steps = [entry.step for entry in entries]
        internals.count_step(steps, None if skipped is None else skipped.float())
        counts = torch.stack(steps).tolist() if self._on_host else map(self._scalar, steps)
        math = _math_dtype(members[0].variant.param)
        coefficients_at = functools.cache(lambda step: _coefficients(values, step, clip, math))
        for member, entry, count in zip(members, entries, counts, strict=True):
            coefficients = coefficients_at(count)
            if entry.param.is_complex():
                entry = Entry._make(map(_as_real, entry))
            for index in _cuts(entry.param, member):
                piece = entry if index is None else _piece(entry, index)
                if self._in_place and skipped is None:
                    _advance(piece, coefficients)
                else:
                    _advance_and_round(piece, index, member, coefficients, skipped)

    def _scalar(self, value: Scalar) -> Scalar:
        """A number where the host can read it for nothing, and else a tensor on the device."""
        if not isinstance(value, Tensor):
            return value
        if self._on_host:
            return float(value.item())
        return capture.moved(value, self._device, widest_float(self._device)).reshape(())


def sum_of_squares(members: Sequence[Member], operands: Operands) -> Tensor:
    """The squared norm of the gradients of `members`, which share a device."""
    device = members[0].device
    sums = [torch.zeros((), dtype=widest_float(device), device=device)]
    for member in members:
        if (grad := operands.grads[member.number]) is not None:
            real = _as_real(grad)
            for index in _cuts(real, member):
                piece = (real if index is None else real[index]).to(_math_dtype(real.dtype))
                sums.append((piece * piece).sum())
    return torch.stack(sums).sum()


def _fused(
    members: list[Member],
    operands: Operands,
    values: Hyperparameters,
    clip: Scalar,
    skipped: Tensor | None,
) -> None:
    written: Any = operands.written
    fields = range(4 + members[0].variant.amsgrad)
    columns = [[written[member.slots[field]] for member in members] for field in fields]
    columns.insert(1, [operands.grads[member.number] for member in members])
    if any(map(Tensor.is_complex, columns[0])):
        columns = [list(map(_as_real, column)) for column in columns]
    found_inf = None if skipped is None else skipped.float()
    step = functools.partial(
        internals.fused_adam,
        lr=values.lr,
        beta1=values.beta1,
        beta2=values.beta2,
        weight_decay=values.weight_decay,
        eps=values.eps,
        maximize=values.maximize,
        decoupled=values.decoupled,
        found_inf=found_inf,
    )
    internals.count_step(columns[2], found_inf)
    if not isinstance(clip, Tensor) and clip == 1:
        step(columns)
        return
    factor = clip.to(_math_dtype(members[0].variant.grad)) if isinstance(clip, Tensor) else clip
    for params, grads, *state in _batches(columns, _piece_size(members[0].device)):
        step([params, internals.products(grads, factor), *state])


def _batches(columns: list[list[Tensor]], limit: int) -> Iterator[list[tuple[Tensor, ...]]]:
    """Columns of dense tensors, dealt out about `limit` elements at a time."""
    batch: list[Sequence[Tensor]] = []
    size = 0
    for row in zip(*columns, strict=True):
        numel = row[0].numel()
        for start in range(0, numel, limit):
            count = min(limit, numel - start)
            batch.append(row if count == numel else [_run_of(x, start, count) for x in row])
            size += count
            if size >= limit:
                yield list(zip(*batch, strict=True))
                batch, size = [], 0
    if batch:
        yield list(zip(*batch, strict=True))


def _run_of(tensor: Tensor, start: int, count: int) -> Tensor:
    """Some of a dense tensor's elements, in memory order. A step count stands for them all."""
    if not tensor.dim():
        return tensor
    return tensor.as_strided((count,), (1,), tensor.storage_offset() + start)


def _coefficients(
    values: Hyperparameters, step: Scalar, clip: Scalar, math: torch.dtype
) -> _Coefficients:
    gain = -clip if values.maximize else clip
    decay = values.weight_decay
    decays = isinstance(decay, Tensor) or decay != 0
    # The second bias correction is moved out of the denominator, which saves a pass.
    root2 = (1 - values.beta2**step) ** 0.5
    exact = _Coefficients(
        gain=gain if isinstance(gain, Tensor) or gain != 1 else None,
        l2=decay if decays and not values.decoupled else None,
        keep=1 - values.lr * decay if decays and values.decoupled else None,
        rate1=1 - values.beta1,
        beta2=values.beta2,
        rate2=1 - values.beta2,
        eps=values.eps * root2,
        step_size=-values.lr * root2 / (1 - values.beta1**step),
    )
    rounded = _Coefficients._make(x.to(math) if isinstance(x, Tensor) else x for x in exact)
    # torch would wrap each of these numbers in a new tensor at every use.
    operands = {name: getattr(rounded, name) for name in ("gain", "keep", "beta2", "eps")}
    wrap = functools.partial(torch.tensor, dtype=math, device="cpu")
    return rounded._replace(**{k: wrap(x) for k, x in operands.items() if isinstance(x, float)})


def _advance_and_round(
    piece: Entry,
    index: Sequence[slice] | None,
    member: Member,
    coefficients: _Coefficients,
    skipped: Tensor | None,
) -> None:
    """`_advance` on copies in the dtype of the arithmetic, which are then stored."""
    variant = member.variant
    math = _math_dtype(variant.param)
    wide = Entry._make(x if x is None or x is piece.step else x.to(math, copy=True) for x in piece)
    if wide.compensation is not None:
        wide.param.add_(wide.compensation)
    _advance(wide, coefficients)

    def store(target: Tensor, value: Tensor, noise: Tensor | None) -> None:
        if noise is not None:
            value = rounding.stochastic(value, target.dtype, noise)
        if skipped is not None:
            value = torch.where(skipped, target, value.to(target.dtype))
        target.copy_(value)

    p_noise = m_noise = v_noise = None
    if variant.random:
        index = index or [slice(0, size) for size in piece.param.shape]
        noise = rounding.draw(member.key, piece.step, member.numbering, index)
        p_noise = noise.param
        if variant.dither_moments:
            m_noise, v_noise = noise.exp_avg, noise.exp_avg_sq
    store(piece.exp_avg, wide.exp_avg, m_noise)
    store(piece.exp_avg_sq, wide.exp_avg_sq, v_noise)
    if piece.max_exp_avg_sq is not None and wide.max_exp_avg_sq is not None:
        store(piece.max_exp_avg_sq, wide.max_exp_avg_sq, v_noise)
    store(piece.param, wide.param, p_noise if variant.rounding == "stochastic" else None)
    if piece.compensation is not None:
        store(piece.compensation, (wide.param - piece.param).nan_to_num_(0.0, 0.0, 0.0), p_noise)


def _advance(entry: Entry, c: _Coefficients) -> None:
    """Adam, in place on tensors of one dtype. The gradient is only read."""
    p, _, m, v, peak, _, g = entry
    assert g is not None
    if c.gain is not None:
        g = g * c.gain
    if c.l2 is not None:
        g = g + c.l2 * p if isinstance(c.l2, Tensor) else g.add(p, alpha=c.l2)
    if c.keep is not None:
        p.mul_(c.keep)
    m.lerp_(g, c.rate1)
    v.mul_(c.beta2)
    if isinstance(c.rate2, Tensor):
        v.addcmul_(g * c.rate2, g)
    else:
        v.addcmul_(g, g, value=c.rate2)
    second = v if peak is None else torch.maximum(peak, v, out=peak)
    denominator = second.sqrt().add_(c.eps)
    if isinstance(c.step_size, Tensor):
        p.addcdiv_(m * c.step_size, denominator)
    else:
        p.addcdiv_(m, denominator, value=c.step_size)


def _math_dtype(dtype: torch.dtype) -> torch.dtype:
    return torch.float64 if dtype == torch.float64 else torch.float32


def _as_real(tensor: Any) -> Any:
    if tensor is None or not tensor.is_complex():
        return tensor
    return torch.view_as_real(tensor.resolve_conj())


def _piece_size(device: torch.device) -> int:
    return CPU_PIECE if device.type == "cpu" else ACCELERATOR_PIECE


def _cuts(tensor: Tensor, member: Member) -> Sequence[tuple[slice, ...] | None]:
    """The pieces of `tensor`, or None for the whole. Not every subclass can be sliced."""
    limit = _piece_size(member.device)
    if tensor.numel() <= limit or not internals.is_ordinary(tensor):
        return [None]
    return list(layout.pieces(tensor.shape, tensor.stride(), limit))


def _piece(entry: Entry, index: tuple[slice, ...]) -> Entry:
    return Entry._make(x if x is None or x is entry.step else x[index] for x in entry)
