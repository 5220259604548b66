"""ATen operators by name, and the quickest way to call each from Python."""

from __future__ import annotations

import contextlib
from collections.abc import Callable, Sequence
from typing import Any

import torch

from truefold.compat import versions

Operator = Any  # A `torch._ops.OpOverload`.

# `torch.ops` boxes every argument, which costs microseconds more than torch's generated
# bindings. For these overloads the binding of the same name takes the schema's arguments in
# the schema's order.
_BINDINGS: dict[Any, str] = {
    torch._C._VariableFunctions: """
        add.Tensor addmm.default baddbmm.default batch_norm.default bmm.default cat.default
        conv1d.default conv2d.default conv3d.default convolution.default cos.default div.Tensor
        embedding.default empty_strided.default exp.default group_norm.default layer_norm.default
        log_softmax.int matmul.default max_pool2d.default mm.default mul.Tensor neg.default
        pow.Tensor_Scalar relu.default rsqrt.default sigmoid.default sin.default softmax.int
        split.Tensor sub.Tensor tanh.default
    """,
    torch._C._nn: """
        gelu.default gelu_.default linear.default scaled_dot_product_attention.default
        silu.default silu_.default
    """,
    torch.Tensor.__base__: """
        add_.Tensor as_strided.default div_.Tensor exp_.default expand.default mean.dim
        mul_.Tensor neg_.default permute.default pow_.Scalar relu_.default reshape.default
        rsqrt_.default select.int sigmoid_.default sub_.Tensor t.default tanh_.default
        transpose.int unsqueeze.default
    """,
}
QUICK: dict[str, Callable[..., Any]] = {
    overload: getattr(owner, overload.partition(".")[0])
    for owner, overloads in _BINDINGS.items()
    for overload in overloads.split()
} | {"sym_size.int": torch.Tensor.size}

any_autocast: Callable[[], bool] = torch._C._is_any_autocast_enabled


def zero_all(tensors: Sequence[torch.Tensor]) -> None:
    """Zeroes each. Few launches do it, if they have one type and no gaps."""
    # On a GPU, the foreach kernel lacks fp8 and the wide unsigned types.
    if tensors and all(x.is_floating_point() and x.element_size() > 1 for x in tensors):
        torch._foreach_zero_(list(tensors))
    else:
        for tensor in tensors:
            tensor.zero_()


def no_autocast() -> contextlib.AbstractContextManager[Any]:
    """Turns autocast off for every kind of device."""
    return torch._C._DisableAutocast()


def require_runtime() -> None:
    """Raises unless this torch can run a lowered module."""
    versions.require_torch("2.4", "running a lowered module")


def find(name: str, overload: str) -> Operator | None:
    """`namespace::name.overload`, if the dispatcher has it. TorchScript's builtins do not count."""
    qualified = name if overload == "default" else f"{name}.{overload}"
    if not (overload.isascii() and overload.isidentifier()) or overload.startswith("__"):
        return None
    if not torch._C._dispatch_has_kernel(qualified):
        return None
    namespace, _, base = name.partition("::")
    return getattr(getattr(getattr(torch.ops, namespace), base), overload)


def written_arguments(operator: Operator) -> list[tuple[int, str]]:
    """The position and the name of each argument that it changes in place."""
    arguments = enumerate(operator._schema.arguments)
    return [(at, a.name) for at, a in arguments if a.alias_info and a.alias_info.is_write]


def returns_view(operator: Operator) -> bool:
    """Whether a result may share the memory of an argument."""
    return any(result.alias_info for result in operator._schema.returns)


def caller(operator: Operator) -> Callable[..., Any]:
    """What to call, with the schema's positional arguments by position."""
    quick = QUICK.get(operator.__name__) if operator.namespace == "aten" else None
    return quick or operator._op


def keywords(operator: Operator) -> list[str]:
    """The names of the arguments that can be passed only by keyword."""
    return [argument.name for argument in operator._schema.arguments if argument.kwarg_only]
