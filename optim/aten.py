"""The route without our kernels: torch's fused step where it is right, and else its operations.

The operations run on pieces of a tensor. No temporary is as large as a parameter, and on the CPU
a piece stays in the cache from one operation to the next.
"""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from truefold.compat.torch_internals import optimizer as internals
from truefold.optim import capture, layout, rounding
from truefold.optim.member import Member
from truefold.optim.operands import Entry, Operands
from truefold.optim.options import SCALARS, Hyperparameters, Scalar

CPU_PIECE = 1 << 19
ACCELERATOR_PIECE = 1 << 22


class _Coefficients(NamedTuple):
    """One parameter's step. None stands for an operation that would change nothing."""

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
        self._device = members[0].device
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

        if self.fusable and not any(isinstance(x, Tensor) for x in (clip, *values)) and clip == 1:
            _fused(members, operands, values, skipped)
            return
        for member in members:
            entry = operands.entry(member.slots)
            entry.step.add_(1 if skipped is None else ~skipped)
            coefficients = _coefficients(values, self._scalar(entry.step), clip)
            if entry.param.is_complex():
                entry = Entry._make(map(_as_real, entry))
            for index, piece in _pieces(entry, member):
                _update_piece(piece, index, member, coefficients, skipped)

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
    members: list[Member], operands: Operands, values: Hyperparameters, skipped: Tensor | None
) -> None:
    amsgrad = members[0].variant.amsgrad
    written: Any = operands.written
    params, steps, *moments = (
        [written[member.slots[field]] for member in members] for field in range(4 + amsgrad)
    )
    grads = [operands.grads[member.number] for member in members]
    columns = [params, grads, *moments, *[[]] * (not amsgrad)]
    if any(map(Tensor.is_complex, params)):
        columns = [list(map(_as_real, column)) for column in columns]
    internals.fused_adam(
        columns,
        steps,
        decoupled=values.decoupled,
        found_inf=None if skipped is None else skipped.float(),
        lr=values.lr,
        beta1=values.beta1,
        beta2=values.beta2,
        weight_decay=values.weight_decay,
        eps=values.eps,
        amsgrad=amsgrad,
        maximize=values.maximize,
    )


def _coefficients(values: Hyperparameters, step: Scalar, clip: Scalar) -> _Coefficients:
    gain = -clip if values.maximize else clip
    decay = values.weight_decay
    decays = isinstance(decay, Tensor) or decay != 0
    # The second bias correction is moved out of the denominator, which saves a pass.
    root2 = (1 - values.beta2**step) ** 0.5
    return _Coefficients(
        gain=gain if isinstance(gain, Tensor) or gain != 1 else None,
        l2=decay if decays and not values.decoupled else None,
        keep=1 - values.lr * decay if decays and values.decoupled else None,
        rate1=1 - values.beta1,
        beta2=values.beta2,
        rate2=1 - values.beta2,
        eps=values.eps * root2,
        step_size=values.lr * root2 / (1 - values.beta1**step),
    )


def _update_piece(
    piece: Entry,
    index: Sequence[slice] | None,
    member: Member,
    coefficients: _Coefficients,
    skipped: Tensor | None,
) -> None:
    variant = member.variant
    math = _math_dtype(variant.param)

    def load(tensor: Any) -> Any:
        # Where no conversion or undoing is needed, the work is done on the tensor itself.
        if tensor is None or (tensor.dtype == math and skipped is None):
            return tensor
        return tensor.to(math, copy=True)

    def store(target: Tensor, value: Tensor, noise: Tensor | None) -> None:
        if noise is not None:
            value = rounding.stochastic(value, target.dtype, noise)
        if skipped is not None:
            value = torch.where(skipped, target, value.to(target.dtype))
        if value is not target:
            target.copy_(value)

    p, m, v, peak = map(load, (piece.param, piece.exp_avg, piece.exp_avg_sq, piece.max_exp_avg_sq))
    if piece.compensation is not None:
        p.add_(piece.compensation)
    _advance(p, load(piece.grad), m, v, peak, coefficients)

    p_noise = m_noise = v_noise = None
    if variant.random:
        index = index or [slice(0, size) for size in p.shape]
        noise = rounding.draw(member.key, piece.step, member.numbering, index)
        p_noise = noise.param
        if variant.dither_moments:
            m_noise, v_noise = noise.exp_avg, noise.exp_avg_sq
    store(piece.exp_avg, m, m_noise)
    store(piece.exp_avg_sq, v, v_noise)
    if piece.max_exp_avg_sq is not None:
        store(piece.max_exp_avg_sq, peak, v_noise)
    store(piece.param, p, p_noise if variant.rounding == "stochastic" else None)
    if piece.compensation is not None:
        store(piece.compensation, (p - piece.param).nan_to_num_(0.0, 0.0, 0.0), p_noise)


def _advance(
    p: Tensor, g: Tensor, m: Tensor, v: Tensor, peak: Tensor | None, c: _Coefficients
) -> None:
    """Adam, in place on all but `g`."""
    if c.gain is not None:
        g = g * _like(c.gain, p)
    if c.l2 is not None:
        g = g + c.l2 * p if isinstance(c.l2, Tensor) else g.add(p, alpha=c.l2)
    if c.keep is not None:
        p.mul_(_like(c.keep, p))
    g = g.to(p.dtype)
    m.lerp_(g, _like(c.rate1, p))
    v.mul_(_like(c.beta2, p))
    if isinstance(c.rate2, Tensor):
        v.addcmul_(g * _like(c.rate2, p), g)
    else:
        v.addcmul_(g, g, value=c.rate2)
    second = v if peak is None else torch.maximum(peak, v, out=peak)
    denominator = second.sqrt().add_(_like(c.eps, p))
    if isinstance(c.step_size, Tensor):
        p.addcdiv_(m * _like(-c.step_size, p), denominator)
    else:
        p.addcdiv_(m, denominator, value=-c.step_size)


def _like(value: Scalar, tensor: Tensor) -> Any:
    return value.to(tensor.dtype) if isinstance(value, Tensor) else value


def _math_dtype(dtype: torch.dtype) -> torch.dtype:
    return torch.float64 if dtype == torch.float64 else torch.float32


def _as_real(tensor: Any) -> Any:
    if tensor is None or not tensor.is_complex():
        return tensor
    return torch.view_as_real(tensor.resolve_conj())


def _cuts(tensor: Tensor, member: Member) -> Sequence[tuple[slice, ...] | None]:
    """The pieces of `tensor`, or None for the whole. Not every subclass can be sliced."""
    limit = CPU_PIECE if member.device.type == "cpu" else ACCELERATOR_PIECE
    if tensor.numel() <= limit or not internals.is_ordinary(tensor):
        return [None]
    return list(layout.pieces(tensor.shape, tensor.stride(), limit))


def _pieces(entry: Entry, member: Member) -> Iterator[tuple[tuple[slice, ...] | None, Entry]]:
    for index in _cuts(entry.param, member):
        if index is None:
            yield None, entry
        else:
            views = (x if x is None or x is entry.step else x[index] for x in entry)
            yield index, Entry._make(views)
