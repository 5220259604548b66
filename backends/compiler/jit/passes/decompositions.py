"""The operators of a training graph that are no more than pointwise work and sums."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from truefold.backends.compiler.jit.passes import dropout
from truefold.compat.torch_internals.graphs import aot_autograd
from truefold.kernelgen.aten import eager_strides

aten = torch.ops.aten

_BY_TORCH = """
    _fused_rms_norm_backward _log_softmax_backward_data _native_batch_norm_legit
    _native_batch_norm_legit_functional _native_batch_norm_legit_no_training _safe_softmax
    _softmax_backward_data binary_cross_entropy_with_logits elu_backward
    hardsigmoid_backward hardswish_backward hardtanh_backward huber_loss huber_loss_backward
    leaky_relu_backward log_sigmoid_backward mish mish_backward mse_loss mse_loss_backward
    native_batch_norm_backward native_group_norm_backward native_layer_norm_backward
    sigmoid_backward smooth_l1_loss smooth_l1_loss_backward softplus_backward
    tanh_backward threshold_backward
""".split()  # noqa: SIM905

_NONE, _MEAN = 0, 1  # at::Reduction


def table() -> aot_autograd.Decompositions:
    of_floats: aot_autograd.Decompositions = aot_autograd.decompositions(_BY_TORCH) | {
        aten.native_dropout.default: dropout.forward,
        aten.native_dropout_backward.default: dropout.backward,
        aten.native_group_norm.default: _group_norm,
        aten._log_softmax.default: _log_softmax,
        aten.nll_loss_forward.default: _nll_loss,
        aten.nll_loss_backward.default: _nll_loss_backward,
    }
    return {
        **{operator: _for_floats(each) for operator, each in of_floats.items()},
        **aot_autograd.decompositions(["tril", "triu"]),
        **eager_strides.DECOMPOSITIONS,
    }


def _for_floats(decomposition: Callable[..., Any]) -> Callable[..., Any]:
    """Other types stay with the operator, which may refuse what its parts would take."""

    def decomposed(x: Tensor, *args: Any, **kwargs: Any) -> Any:
        return decomposition(x, *args, **kwargs) if x.is_floating_point() else NotImplemented

    return decomposed


def _wide(x: Tensor) -> Tensor:
    return x.to(torch.promote_types(x.dtype, torch.float32))


def _log_softmax(x: Tensor, dim: int, half_to_float: bool) -> Any:
    """With two numbers for each row in sight, the backward pass need not save the result."""
    if not x.dim() or any(isinstance(size, int) and not size for size in x.shape):
        return NotImplemented
    wide = _wide(x.contiguous())
    shifted = wide - wide.amax(dim, keepdim=True)
    result = shifted - shifted.exp().sum(dim, keepdim=True).log()
    return result if half_to_float else result.to(x.dtype)


def _group_norm(
    x: Tensor,
    weight: Tensor | None,
    bias: Tensor | None,
    batch: int,
    channels: int,
    points: int,
    groups: int,
    eps: float,
) -> tuple[Tensor, Tensor, Tensor]:
    """torch's own definition ends in `as_strided`, which would pin every layout of its graph."""
    grouped = _wide(x).reshape(batch, groups, channels // groups, points)
    variance, mean = torch.var_mean(grouped, (2, 3), correction=0, keepdim=True)
    scale = torch.rsqrt(variance + eps)
    result, along_channels = (grouped - mean) * scale, (groups, channels // groups, 1)
    result = result if weight is None else result * weight.view(along_channels)
    result = result if bias is None else result + bias.view(along_channels)
    statistics = (each.view(batch, groups).to(x.dtype) for each in (mean, scale))
    return result.to(x.dtype).reshape(x.shape), next(statistics), next(statistics)


def _counted(target: Tensor, weight: Tensor | None, ignore_index: int) -> tuple[Tensor, Any, Any]:
    """Which targets count, a class for each that is safe to read, and their weights."""
    counts = target != ignore_index
    classes = torch.where(counts, target.long(), 0)
    return counts, classes, counts if weight is None else _wide(weight)[classes] * counts


def _nll_loss(
    x: Tensor, target: Tensor, weight: Tensor | None, reduction: int, ignore_index: int
) -> Any:
    if x.dim() != 2:
        return NotImplemented
    counts, classes, weights = _counted(target, weight, ignore_index)
    picked = -_wide(x.gather(1, classes.unsqueeze(1)).squeeze(1))
    losses = torch.where(counts, picked if weight is None else picked * weights, 0)
    if reduction == _NONE:
        return losses.to(x.dtype), x.new_zeros(())
    total = weights.sum(dtype=losses.dtype)
    loss = losses.sum() / total if reduction == _MEAN else losses.sum()
    return loss.to(x.dtype), total.to(x.dtype)


def _nll_loss_backward(
    grad: Tensor,
    x: Tensor,
    target: Tensor,
    weight: Tensor | None,
    reduction: int,
    ignore_index: int,
    total: Tensor,
) -> Any:
    """A comparison in place of torch's scatter into zeros, so that it is never stored."""
    if x.dim() != 2:
        return NotImplemented
    counts, classes, weights = _counted(target, weight, ignore_index)
    grad = -_wide(grad) / total if reduction == _MEAN else -_wide(grad)
    rows = torch.where(counts, grad if weight is None else grad * weights, 0).to(x.dtype)
    hit = torch.arange(x.shape[1], device=x.device) == classes.unsqueeze(1)
    return torch.where(hit, rows.unsqueeze(1), 0)
