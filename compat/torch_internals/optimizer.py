"""The private protocols that torch speaks with an optimizer, and its private fast paths."""

from __future__ import annotations

import operator
from collections.abc import Callable, Sequence
from typing import Any, TypeVar, cast

import torch
from torch import Tensor

from truefold.compat.versions import torch_at_least

_Step = TypeVar("_Step", bound=Callable[..., Any])

# Whether torch.compile can trace a step that is one mutating custom operation.
STEP_IS_TRACEABLE = torch_at_least("2.11")
# Whether `fused_adam` works, on the CPU and on CUDA.
HAS_FUSED_ADAM = torch_at_least("2.4")

_HAS_TENSOR_GUARDS = torch_at_least("2.4")
_ADVANCES_ONE_VERSION = torch_at_least("2.1")
_ADVANCES_MANY_VERSIONS = torch_at_least("2.5")

_layout = operator.attrgetter("__class__", "layout", "device", "dtype", "shape")


class OptimizerBase(torch.optim.Optimizer):
    """An optimizer that GradScaler need not wait for, and whose state torch.compile can make."""

    # GradScaler then hands over `grad_scale` and `found_inf`, and does not read them itself.
    _step_supports_amp_scaling = True

    def _create_state(self) -> None:
        """Creates whatever state the next step lacks."""
        raise NotImplementedError

    def _init_group(self) -> None:
        # torch.compile runs a method of this name while it traces, and leaves it out of the graph.
        # It drops what a traced step assigns to the optimizer, so the schedulers are told here.
        self._create_state()
        self._tell_schedulers()

    def _create_state_outside_graph(self) -> None:
        """`_create_state`, such that the first step and the later ones trace to one graph."""
        self._init_group()

    def _tell_schedulers(self) -> None:
        """Does the work of the wrapper that `keep_unwrapped` turns away."""
        self._opt_called = True

    def _has_saving_hooks(self) -> bool:
        """Whether `state_dict` has any hook. torch 2.0 has none."""
        return any(getattr(self, f"_optimizer_state_dict_{w}_hooks", ()) for w in ("pre", "post"))

    def _load_hooks(self, when: str) -> list[Callable[..., Any]]:
        """The "pre" or "post" hooks of `load_state_dict`. torch 2.0 has none."""
        return list(getattr(self, f"_optimizer_load_state_dict_{when}_hooks", {}).values())


def keep_unwrapped(step: _Step) -> _Step:
    """Stops schedulers from wrapping `step`, since torch.compile cannot trace their wrapper."""
    step._wrapped_by_lr_sched = True  # type: ignore[attr-defined]
    return step


is_compiling: Callable[[], bool] = (
    torch.compiler.is_compiling if torch_at_least("2.3") else torch._utils.is_compiling
)


def untraced(function: _Step) -> _Step:
    """`function`, which torch.compile calls as it is, between two graphs."""
    if torch_at_least("2.1"):
        return cast(_Step, torch._disable_dynamo(function))  # type: ignore[attr-defined]
    return cast(_Step, lambda *args: torch._dynamo.disable(function)(*args))


def define_mutating_op(name: str, schema: str, function: Callable[..., None]) -> Any:
    """Registers `truefold::name`, which returns nothing and which Inductor never captures."""
    tags = (torch.Tag.cudagraph_unsafe,)
    torch.library.define(f"truefold::{name}", schema, tags=tags)
    torch.library.impl(f"truefold::{name}", "CompositeExplicitAutograd", function)
    torch.library.register_fake(f"truefold::{name}", lambda *args: None)
    return getattr(torch.ops.truefold, name).default


def layout_check(tensors: Sequence[Tensor]) -> Callable[..., bool]:
    """A test that its arguments have the class, device, dtype, sizes and strides of `tensors`.

    It holds no tensor. It may also fail for a reason of its own, such as a change of grad mode.
    """
    if _HAS_TENSOR_GUARDS and all(tensor.layout == torch.strided for tensor in tensors):
        guards = torch._C._dynamo.guards.TensorGuards(
            *tensors, dynamic_dims_sizes=None, dynamic_dims_strides=None
        )
        return guards.check
    expected = [_describe(tensor) for tensor in tensors]
    return lambda *given: list(map(_describe, given)) == expected


def _describe(tensor: object) -> object:
    if not isinstance(tensor, Tensor) or tensor.layout != torch.strided:
        return type(tensor)
    return _layout(tensor), tensor.stride(), tensor.is_conj(), tensor.is_neg()


def is_ordinary(tensor: Tensor) -> bool:
    """Whether `tensor`'s values are simply what lies at its address."""
    return (
        type(tensor).__torch_dispatch__ is Tensor.__torch_dispatch__
        and tensor.layout == torch.strided
        and tensor.device.type in ("cpu", "cuda")
        and not (tensor.is_conj() or tensor.is_neg() or tensor._is_zerotensor())
    )


def unresizable_view(tensor: Tensor) -> Tensor:
    """A view of all of `tensor`, through which its memory can be written but not freed or moved.

    Its storage is a slice of `tensor`'s. That keeps the original alive, and is left dangling if
    the original is resized.
    """
    with torch.inference_mode(False):
        view, storage = tensor.detach(), tensor.untyped_storage()[:]
        # Assigning to `data` keeps the version counter, which `detach` shares.
        view.data = view.new_empty(0).set_(
            storage, tensor.storage_offset(), tensor.shape, tensor.stride()
        )
    return view


def current_stream(gpu: int) -> int:
    """The handle of a GPU's current stream, without the cost of a `Stream` object."""
    return torch._C._cuda_getCurrentRawStream(gpu)


def version(tensor: Tensor) -> int | None:
    """How many times `tensor` was written in place. An inference tensor keeps no count."""
    return None if tensor.is_inference() else tensor._version


def advance_versions(tensors: Sequence[Tensor]) -> None:
    """Tells autograd that `tensors` were written behind its back. torch 2.0 offers no way."""
    if _ADVANCES_MANY_VERSIONS:
        torch.autograd.graph.increment_version(tensors)
    elif _ADVANCES_ONE_VERSION:
        for tensor in tensors:
            if not tensor.is_inference():
                torch.autograd.graph.increment_version(tensor)


def count_step(steps: list[Tensor], found_inf: Tensor | None) -> None:
    """Adds 1 to each of `steps`, unless `found_inf`, which is on their device, is 1."""
    if steps[0].device.type not in ("cpu", "cuda"):
        for step in steps:
            step.add_(1 if found_inf is None else 1 - found_inf)
    elif found_inf is not None:
        torch._foreach_add_(steps, [1 - found_inf] * len(steps))
    elif steps[0].is_cpu:
        # A Python number would be wrapped in a new tensor for each of them.
        torch._foreach_add_(steps, [steps[0].new_ones(())] * len(steps))
    else:
        torch._foreach_add_(steps, 1)


def products(tensors: Sequence[Tensor], factor: float | Tensor) -> list[Tensor]:
    """Each of `tensors` times `factor`, in few launches."""
    return list(torch._foreach_mul(list(tensors), factor))


def fused_adam(columns: Sequence[Sequence[Tensor]], *, decoupled: bool, **options: Any) -> None:
    """torch's fused step, which ignores strides: each row of `columns` must be dense and alike.

    Args:
        columns: Parameters, gradients, step counts that are already advanced, both moments, and
            with amsgrad the maxima.
        decoupled: AdamW rather than Adam.
        **options: lr, beta1, beta2, weight_decay and eps as floats; maximize and found_inf.
    """
    params, grads, steps, exp_avgs, exp_avg_sqs, *rest = map(list, columns)
    fused: Any = torch._fused_adamw_ if decoupled else torch._fused_adam_
    maxima = rest[0] if rest else []
    fused(params, grads, exp_avgs, exp_avg_sqs, maxima, steps, amsgrad=bool(rest), **options)
