"""What stands between a call and its kernel in torch, and the quickest way to allocate."""

from __future__ import annotations

import contextlib
import functools
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import torch
from torch.autograd import forward_ad
from torch.utils import _python_dispatch

from truefold.compat.versions import torch_at_least

# Dynamo 2.4 breaks the graph at our checks, and fills in `torch.return_types` wrongly.
DYNAMO_TRACES_OPERATORS = torch_at_least("2.9")

_C: Any = torch._C
_AUTOCAST_BY_DEVICE = hasattr(torch, "get_autocast_dtype")
are_transforms_active = _C._are_functorch_transforms_active
_dispatch_modes = _C._len_torch_dispatch_stack
_jit_tracing = _C._get_tracing_state


def _never() -> bool:
    return False


_compiler = getattr(torch, "compiler", None)
# True while Dynamo traces the caller. An older Dynamo breaks its graph at our calls instead.
is_dynamo_tracing: Callable[[], bool] = getattr(_compiler, "is_dynamo_compiling", _never)
is_any_autocast_on: Callable[[], bool] = _C._is_any_autocast_enabled


def is_exporting() -> bool:
    # On torch 2.11, Dynamo takes `torch.compiler.is_exporting()` to be true under any compile.
    return bool(getattr(_compiler, "_is_exporting_flag", False))


def is_fake(tensor: torch.Tensor) -> bool:
    """Whether `tensor` stands for another in a trace, as when AOTAutograd runs a graph."""
    return type(tensor).__name__ in ("FakeTensor", "FunctionalTensor")


def escapes_likeness_test() -> bool:
    """Whether something intercepts operations that a likeness test cannot see."""
    return _dispatch_modes() or forward_ad._current_level >= 0


def likeness_test(tensor: torch.Tensor) -> Callable[[torch.Tensor], bool]:
    """A quick test that torch would dispatch another tensor just as it now would `tensor`.

    It is Dynamo's guard, which compares the class, sizes, strides, type, device, `requires_grad`,
    and the dispatch keys of the tensor and the thread. Those tell of transforms and autocast.
    """
    guards = getattr(getattr(_C, "_dynamo", None), "guards", None)
    try:
        guard = guards.TensorGuards(tensor, dynamic_dims_sizes=None, dynamic_dims_strides=None)  # type: ignore[union-attr]
    except (AttributeError, TypeError):
        return lambda other: False  # An old torch goes the long way.
    return guard.check  # type: ignore[no-any-return]


def is_intercepted() -> bool:
    """Whether something needs to see torch's operations, and would miss a kernel of ours."""
    return bool(are_transforms_active() or _jit_tracing() or escapes_likeness_test())


def interception() -> str:
    """What `is_intercepted` found."""
    if are_transforms_active():
        return "a torch.func transform"
    if _dispatch_modes():
        return "a dispatch mode"
    return "torch.jit.trace" if _jit_tracing() else "forward-mode differentiation"


@contextlib.contextmanager
def unintercepted() -> Iterator[None]:
    """Sets the dispatch modes and inference mode aside, for a trace of our own."""
    with _python_dispatch._disable_current_modes(), torch.inference_mode(False):
        yield


@contextlib.contextmanager
def autograd_restored() -> Iterator[None]:
    """Lets the body of an operator, which runs below autograd, use autograd itself."""
    excluded = _C._dispatch_tls_local_exclude_set()
    for name in (
        "AutogradFunctionality",
        "AutogradOther",
        "AutogradNestedTensor",
        "ADInplaceOrView",
    ):
        excluded = excluded.remove(getattr(_C.DispatchKey, name))
    with _C._ForceDispatchKeyGuard(_C._dispatch_tls_local_include_set(), excluded):
        yield


def is_innermost_vmap_over(tensor: torch.Tensor) -> bool:
    """Whether the innermost transform is a vmap, and batches `tensor`."""
    functorch = _C._functorch
    layer = functorch.peek_interpreter_stack()
    return bool(
        layer is not None
        and functorch.is_batchedtensor(tensor)
        and functorch.maybe_get_level(tensor) == layer.level()
    )


def is_autocast_on(device_type: str) -> bool:
    if device_type not in ("cpu", "cuda"):
        return False
    if _AUTOCAST_BY_DEVICE:
        return bool(torch.is_autocast_enabled(device_type))
    return bool(
        torch.is_autocast_enabled() if device_type == "cuda" else torch.is_autocast_cpu_enabled()
    )


def autocast_dtype(device_type: str) -> torch.dtype | None:
    """The type that autocast gives to products; None where it is off."""
    return _autocast_type(device_type) if is_autocast_on(device_type) else None


def autocast_state() -> tuple[torch.dtype | None, ...]:
    """The type that autocast uses on the CPU and on the GPU; None where it is off."""
    return autocast_dtype("cpu"), autocast_dtype("cuda")


def autocast_as_now(device_type: str) -> Callable[[], torch.autocast]:
    """Makes contexts that bring back autocast's present state."""
    dtype, enabled = _autocast_type(device_type), is_autocast_on(device_type)
    return lambda: torch.autocast(device_type, dtype, enabled)


def without_autocast(device_type: str) -> contextlib.AbstractContextManager[Any]:
    on = device_type in ("cpu", "cuda") and is_autocast_on(device_type)
    return torch.autocast(device_type, enabled=False) if on else contextlib.nullcontext()


def _autocast_type(device_type: str) -> torch.dtype:
    if _AUTOCAST_BY_DEVICE:
        return torch.get_autocast_dtype(device_type)
    return (
        torch.get_autocast_gpu_dtype() if device_type == "cuda" else torch.get_autocast_cpu_dtype()
    )


def is_overwrite_checked(tensor: torch.Tensor) -> bool:
    """Whether `tensor` is an intermediate, which autograd would refuse to use once overwritten."""
    if (tensor if tensor._base is None else tensor._base).is_leaf:
        return False
    try:
        # What goes through these hooks has no version, and torch will not ban hooks in use.
        with torch.autograd.graph.disable_saved_tensors_hooks(""):
            return True
    except RuntimeError:
        return False


def allocator(
    sizes: Sequence[int], strides: Sequence[int], dtype: torch.dtype, device: torch.device
) -> Callable[[], torch.Tensor]:
    """A function that allocates such a tensor. On a lone GPU it goes around the dispatcher."""
    guards = getattr(getattr(_C, "_dynamo", None), "guards", None)
    direct = getattr(guards, "_empty_strided_cuda", None)
    if direct and device.type == "cuda" and torch.cuda.device_count() == 1:
        return functools.partial(direct, tuple(sizes), tuple(strides), dtype)
    return functools.partial(torch.empty_strided, sizes, strides, dtype=dtype, device=device)


def softmax_backward(grad: torch.Tensor, result: torch.Tensor, dim: int, log: bool) -> torch.Tensor:
    """torch's own fused gradient of softmax, or of log_softmax."""
    backward = torch._log_softmax_backward_data if log else torch._softmax_backward_data
    return backward(grad, result, dim, result.dtype)
