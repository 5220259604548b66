"""Which tensors a kernel may take, and the reason when it may not."""

from __future__ import annotations

from collections.abc import Sequence

import torch

from truefold.compat import routes
from truefold.compat.flags import features
from truefold.compat.torch_internals import dispatch
from truefold.compat.torch_internals.sharding import dtensor_classes
from truefold.kernelgen.errors import NoKernel
from truefold.kernelgen.ir.expression import COMPUTE_TYPES
from truefold.reductions.eager import dry_run

PLAIN = (torch.Tensor, torch.nn.Parameter)


def may_have_kernels(tensor: torch.Tensor) -> bool:
    """A quick first test, which Dynamo can trace."""
    return tensor.is_cuda or (tensor.is_cpu and routes.interpreting())


def is_sharded(tensor: object) -> bool:
    """Whether `tensor` is a DTensor whose shards we may work on."""
    return isinstance(tensor, dtensor_classes()) and not dispatch.is_intercepted()


def circumstances() -> tuple[str, bool]:
    """All that decides a device's route, for a plan's key."""
    _refuse_interception()
    return features().fingerprint, routes.interpreting()


def tensor_key(tensor: torch.Tensor) -> tuple[object, ...]:
    """All of a tensor that a plan depends on."""
    if type(tensor) not in PLAIN or tensor.is_nested:
        _device(tensor)
    alignment = address_of(tensor) & 15
    return tensor.shape, tensor.stride(), tensor.dtype, tensor.device, alignment, tensor.is_neg()


def address_of(tensor: torch.Tensor) -> int:
    """Where the tensor's values are. A meta tensor has only an offset."""
    try:
        address = tensor.data_ptr()
    except RuntimeError:
        address = 0
    if not address and not tensor.is_meta:
        raise NoKernel("the tensor is empty, or its values are not in memory as they stand")
    return address


def admit(tensors: Sequence[object], check_route: bool = True) -> torch.device:
    """The device of `tensors`, if kernels can read them all.

    Raises:
        NoKernel: They cannot.
    """
    _refuse_interception()
    devices = {_device(tensor) for tensor in tensors}
    if len(devices) != 1:
        raise NoKernel(f"the tensors are on {len(devices)} devices")
    (device,) = devices
    if (
        check_route
        and not dry_run.is_inspected()
        and (route := routes.choose(device)).name == "aten"
    ):
        raise NoKernel(route.reason)
    return device


def _refuse_interception() -> None:
    if dispatch.is_intercepted():
        raise NoKernel(f"{dispatch.interception()} is active, and must see torch's operations")


def _device(tensor: object) -> torch.device:
    if not isinstance(tensor, torch.Tensor) or type(tensor) not in PLAIN:
        raise NoKernel(f"a {type(tensor).__name__} is not a plain tensor")
    if tensor.layout is not torch.strided or tensor.is_nested:
        raise NoKernel("the tensor is sparse or nested")
    if tensor.dtype not in COMPUTE_TYPES:
        raise NoKernel(f"there is no kernel for {tensor.dtype}")
    if tensor.numel() == 0:
        raise NoKernel("the tensor is empty")
    if tensor.is_neg():
        raise NoKernel("the tensor is a negated view")
    address_of(tensor)
    return tensor.device
