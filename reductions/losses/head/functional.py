"""`linear_cross_entropy` and `linear_log_probs`: their arguments, and the way that a call takes."""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import Any, Literal, overload

import torch
from torch import Tensor

from truefold.compat.torch_internals import dispatch, sharding
from truefold.kernelgen.errors import NoKernel
from truefold.reductions.eager import dry_run, eligibility
from truefold.reductions.losses.head import passes, problem
from truefold.reductions.losses.head.problem import Head, Settings

# With cuBLAS's workspace and the allocator's rounding, this stays under 1 GB.
MAX_SCRATCH_BYTES = 960_000_000

_FLOATS = (torch.float16, torch.bfloat16, torch.float32, torch.float64)


def linear_cross_entropy(
    input: Tensor,
    linear_weight: Tensor,
    target: Tensor,
    *,
    linear_bias: Tensor | None = None,
    weight: Tensor | None = None,
    reduction: str = "mean",
    ignore_index: int | None = None,
    label_smoothing: float = 0.0,
    softcap: float | None = None,
    z_loss: float = 0.0,
    dtype: torch.dtype | None = None,
    max_scratch_bytes: int = MAX_SCRATCH_BYTES,
) -> Tensor:
    """`cross_entropy(linear(input, linear_weight, linear_bias), target)`, without all the logits.

    The arguments up to `label_smoothing` are torch's. `input` may have any leading dims, which
    `target` has too. If a gradient is needed, most of the backward pass's work is done here.

    Args:
        softcap: The logits become `softcap * tanh(logits / softcap)`.
        z_loss: Adds this much of each counted token's `logsumexp(logits) ** 2`.
        dtype: The loss's type: by default the input's, or float32 under autocast.
        max_scratch_bytes: A limit on the memory used beyond the inputs and their gradients.

    >>> linear_cross_entropy(torch.ones(2, 8), torch.ones(4, 8), torch.tensor([3, -100]))
    tensor(1.3863)
    """
    head = Head(input, linear_weight, linear_bias, target, weight)
    operands = _check(head, max_scratch_bytes)
    if reduction not in ("none", "mean", "sum"):
        raise ValueError(f"{reduction} is not a valid value for reduction")
    if ignore_index is not None and not isinstance(ignore_index, int):
        raise TypeError(f"ignore_index must be an int or None, got {ignore_index!r}")
    if ignore_index is not None and target.is_floating_point():
        raise RuntimeError("ignore_index cannot be specified when target contains probabilities")
    if not 0 <= _number("label_smoothing", label_smoothing) <= 1:
        raise RuntimeError(f"label_smoothing must be between 0.0 and 1.0. Got: {label_smoothing}")
    if not 0 <= _number("z_loss", z_loss) < math.inf:
        raise ValueError(f"z_loss must be finite and not negative, got {z_loss}")
    if dtype is not None and dtype not in _FLOATS:
        raise TypeError(f"dtype must be a floating-point type, got {dtype!r}")
    settings = Settings(
        operands,
        max_scratch_bytes,
        reduction,
        -100 if ignore_index is None else ignore_index,
        float(label_smoothing),
        float(z_loss),
        0.0 if softcap is None else _positive("softcap", softcap),
    )
    if dtype is None:
        dtype = settings.wide if dispatch.is_autocast_on(input.device.type) else operands
    return _results(head, settings)[0].to(dtype)


@overload
def linear_log_probs(
    input: Tensor,
    linear_weight: Tensor,
    target: Tensor,
    *,
    linear_bias: Tensor | None = None,
    temperature: float = 1.0,
    softcap: float | None = None,
    entropy: Literal[False] = False,
    max_scratch_bytes: int = MAX_SCRATCH_BYTES,
) -> Tensor: ...
@overload
def linear_log_probs(
    input: Tensor,
    linear_weight: Tensor,
    target: Tensor,
    *,
    linear_bias: Tensor | None = None,
    temperature: float = 1.0,
    softcap: float | None = None,
    entropy: Literal[True],
    max_scratch_bytes: int = MAX_SCRATCH_BYTES,
) -> tuple[Tensor, Tensor]: ...
def linear_log_probs(
    input: Tensor,
    linear_weight: Tensor,
    target: Tensor,
    *,
    linear_bias: Tensor | None = None,
    temperature: float = 1.0,
    softcap: float | None = None,
    entropy: bool = False,
    max_scratch_bytes: int = MAX_SCRATCH_BYTES,
) -> Tensor | tuple[Tensor, Tensor]:
    """Each target's log-probability under a linear layer's logits, without all the logits.

    The result has the shape of `target`, and is float32, or float64 for float64 inputs. A target
    of -100 is ignored: its results are 0, and it has no gradient.

    Args:
        temperature: Divides the logits, after the soft cap.
        softcap: The logits become `softcap * tanh(logits / softcap)`.
        entropy: Also return each token's entropy, which is differentiable too.
        max_scratch_bytes: A limit on the memory used beyond the inputs and their gradients.

    >>> linear_log_probs(torch.ones(1, 8), torch.ones(4, 8), torch.tensor([3]), entropy=True)
    (tensor([-1.3863]), tensor([1.3863]))
    """
    head = Head(input, linear_weight, linear_bias, target, None)
    operands = _check(head, max_scratch_bytes)
    if linear_weight.dim() != 2 or target.is_floating_point():
        raise ValueError(
            "linear_log_probs takes a 2-D linear_weight and class indices, "
            f"got {linear_weight.dim()} dims and a target of {target.dtype}"
        )
    settings = Settings(
        operands,
        max_scratch_bytes,
        "none",
        softcap=0.0 if softcap is None else _positive("softcap", softcap),
        temperature=_positive("temperature", temperature),
        entropy=bool(entropy),
    )
    results = _results(head, settings)
    return (0 - results[0], results[1]) if entropy else 0 - results[0]


def _results(head: Head, settings: Settings) -> Sequence[Tensor]:
    """The results for any leading dims, in the type in which they are computed."""
    x, weight, _, target, _ = head
    if sharding.has_dtensor([x, weight]) and weight.dim() == 2 and not target.is_floating_point():
        from truefold.reductions.transforms import sharded_head

        return sharded_head.run(head, settings)
    leading = x.shape[:-1]
    tokens = math.prod(leading)
    flat = head._replace(
        input=x.reshape(tokens, x.shape[-1]),
        target=target.reshape(tokens, *target.shape[len(leading) :]),
    )
    results = _flat_results(flat, settings)
    if settings.reduction != "none":
        return results
    return [each.reshape((*leading, *each.shape[1:])) for each in results]


def _flat_results(head: Head, settings: Settings) -> Sequence[Tensor]:
    device = head.input.device
    try:
        if head.weight.dim() > 2 or head.target.is_floating_point():
            raise NoKernel("the targets are probabilities, or the weight has more than two dims")
        if head.class_weight is not None and head.class_weight.requires_grad:
            raise NoKernel("the classes' weight needs a gradient")
        if dispatch.is_dynamo_tracing() or dispatch.is_fake(head.input):
            # Dynamo runs an import for real, so this registers the operators on first use.
            from truefold.reductions.transforms import head_ops

            return head_ops.traced(head._replace(target=head.target.to(device)), settings)
        eligibility.admit([t for t in (*head[:3], head[4]) if t is not None], check_route=False)
        eligibility.admit([head.target], check_route=False)
        if device.type == "meta" and not dry_run.is_inspected():
            raise NoKernel("the tensors have no values")
    except NoKernel as refusal:
        if not dispatch.is_dynamo_tracing():
            dry_run.report(refusal)
        return problem.in_torch(head._replace(target=head.target.to(device)), settings)
    if head.target.is_cpu:
        return _of_counted_tokens(head, settings)
    return passes.run(head, settings)


def _of_counted_tokens(head: Head, settings: Settings) -> Sequence[Tensor]:
    """Targets on the host tell, with no wait for the GPU, which tokens need no product."""
    x, target = head.input, head.target
    if x.is_cuda and torch.cuda.is_current_stream_capturing():
        raise RuntimeError("a CUDA graph would not see new targets on the CPU: put them on the GPU")
    passes.check_targets(target, settings.ignore_index, len(head.weight))

    def sent(indices: Tensor) -> Tensor:
        indices = indices.pin_memory() if x.is_cuda else indices
        return indices.to(x.device, non_blocking=x.is_cuda)

    kept = (target != settings.ignore_index).nonzero()[:, 0]
    if len(kept) == len(target):
        return passes.run(head._replace(target=sent(target.clone())), settings)
    # With nothing counted, one ignored token gives the results and the zero gradients.
    kept = kept if len(kept) else kept.new_zeros(1)
    target, kept = sent(target[kept]), sent(kept)
    results = passes.run(head._replace(input=x.index_select(0, kept), target=target), settings)
    if settings.reduction != "none":
        return results
    return [each.new_zeros(len(x)).index_copy(0, kept, each) for each in results]


def _check(head: Head, max_scratch_bytes: Any) -> torch.dtype:
    """Checks what both functions take, and gives the type of the products' operands."""
    x, weight, bias, target, class_weight = head
    names = ("input", "linear_weight", "linear_bias", "target", "weight")
    for name, each in zip(names, head, strict=True):
        if each is None and name in ("linear_bias", "weight"):
            continue
        if not isinstance(each, Tensor):
            raise TypeError(f"{name} must be a tensor, got a {type(each).__name__}")
        if each.device != x.device and not (name == "target" and each.is_cpu):
            raise RuntimeError(f"{name} is on {each.device}, but input is on {x.device}")
    if not isinstance(max_scratch_bytes, int) or max_scratch_bytes <= 0:
        raise ValueError(f"max_scratch_bytes must be a positive int, got {max_scratch_bytes!r}")
    _check_shapes(head)
    if not (target.is_floating_point() or target.dtype is torch.int64):
        raise RuntimeError(f"expected target of torch.int64 or probabilities, got {target.dtype}")
    if class_weight is not None and not class_weight.is_floating_point():
        raise RuntimeError(f"expected a floating-point weight, got {class_weight.dtype}")
    autocast = dispatch.autocast_dtype(x.device.type)
    types = [
        autocast if autocast is not None and each.dtype in _FLOATS[:3] else each.dtype
        for each in (x, weight, bias)
        if each is not None
    ]
    if types[0] not in _FLOATS or any(each is not types[0] for each in types):
        raise RuntimeError(
            f"expected input, linear_weight and linear_bias of one floating-point type, got {types}"
        )
    return types[0]


def _check_shapes(head: Head) -> None:
    x, weight, bias, target, class_weight = head
    if x.dim() < 1 or weight.dim() < 2:
        raise RuntimeError(
            "expected input with dimensionality at least 1 and linear_weight with at least 2, "
            f"got {x.dim()} and {weight.dim()}"
        )
    if x.shape[-1] != weight.shape[-1]:
        raise RuntimeError(
            "expected equal input and linear_weight last dimensions (in_features), "
            f"got {x.shape[-1]} and {weight.shape[-1]}, respectively"
        )
    if bias is not None and bias.shape != weight.shape[:-1]:
        raise RuntimeError(
            f"expected linear_bias shape {tuple(weight.shape[:-1])}, got {tuple(bias.shape)}"
        )
    if class_weight is not None and class_weight.shape != weight.shape[:1]:
        raise RuntimeError(
            f"expected weight shape {tuple(weight.shape[:1])}, got {tuple(class_weight.shape)}"
        )
    expected = (*x.shape[:-1], *weight.shape[0 if target.is_floating_point() else 1 : -1])
    if tuple(target.shape) != expected:
        raise ValueError(
            f"expected a {target.dtype} target of shape {expected}, got {tuple(target.shape)}"
        )


def _number(name: str, value: Any) -> float:
    if not isinstance(value, (int, float)):
        raise TypeError(f"{name} must be a number, got {value!r}")
    return float(value)


def _positive(name: str, value: Any) -> float:
    if not 0 < _number(name, value) < math.inf:
        raise ValueError(f"{name} must be positive and finite, got {value}")
    return float(value)
