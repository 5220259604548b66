"""The gradients of torch's scans, as kernels. Each is a scan in the other direction."""

from __future__ import annotations

from collections.abc import Sequence

import torch
from torch import Tensor

from truefold.kernelgen.ir import scans
from truefold.kernelgen.ir.computation import Computation, TensorSpec
from truefold.kernelgen.ir.expression import convert
from truefold.kernelgen.ir.scans import Along
from truefold.reductions.eager import eligibility, plan_cache
from truefold.reductions.eager.plan_cache import Runner


def by_kernel(
    name: str, dims: tuple[int, ...], dtype: torch.dtype, grad: Tensor, *saved: Tensor
) -> Tensor:
    """The gradient of an input of `dtype`.

    What is `saved` is what torch's would need: nothing for `cumsum`, the input of `cumprod`, the
    indices of `cummax` and `cummin`, and the input and the result of `logcumsumexp`.

    Raises:
        NoKernel: It is torch's to compute.
    """
    tensors = (grad, *saved)

    def make() -> Runner:
        device, specs = eligibility.admit(tensors), list(map(TensorSpec.of, tensors))
        return plan_cache.prepare([describe(name, dims, dtype, specs)], device)[0]

    key = (name, dims, dtype, eligibility.circumstances(), *map(eligibility.tensor_key, tensors))
    return plan_cache.recall(key, make)(*map(Tensor.data_ptr, tensors))[0]


def describe(
    name: str, dims: tuple[int, ...], dtype: torch.dtype, specs: Sequence[TensorSpec]
) -> Computation:
    """What `by_kernel` computes, from tensors of these `specs`."""
    space = Computation(f"{name}_backward", specs[0].sizes, dims, specs)
    along = Along(space, dims)
    grad, *saved = (space.load(number, spec.strides) for number, spec in enumerate(specs))
    if name == "cumsum":
        found = scans.sum_gradient(along, grad)
    elif name == "cumprod":
        found = scans.product_gradient(along, grad, convert(saved[0], specs[0].dtype))
    elif name == "logcumsumexp":
        found = scans.log_sum_gradient(along, grad, *saved)
    else:
        found = scans.extremum_gradient(along, grad, along.position(), saved[0])
    space.store_elements(found, dtype)
    return space
