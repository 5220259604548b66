"""The tensors that calls change, and the values that they go back to."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any

import torch

from truefold.backends.runtime.errors import brief
from truefold.backends.runtime.format import aliasing
from truefold.compat.torch_internals.calls.aten_calls import zero_all

# A tensor's value, on the CPU. Zeros, as in an empty cache, are None and take no memory.
Snapshot = torch.Tensor | None


def snapshot(tensor: torch.Tensor) -> Snapshot:
    if aliasing.is_zero(tensor):
        return None
    with torch.inference_mode(False):
        return tensor.detach().to("cpu", copy=True)


def restore(tensor: torch.Tensor, value: Snapshot) -> None:
    with torch.no_grad():
        if value is None:
            tensor.zero_()
        else:
            tensor.copy_(value)


class State:
    """A module's changing tensors, by name.

    Args:
        tensors: The tensors.
        initial: Their values at lowering. One that is left out has not changed since.
    """

    def __init__(self, tensors: dict[str, torch.Tensor], initial: Mapping[str, Any]) -> None:
        for name, value in initial.items():
            tensor = tensors[name]
            if value is not None and (value.shape, value.dtype) != (tensor.shape, tensor.dtype):
                raise ValueError(f"the initial value of {brief(name)} has another shape or dtype")
        self.tensors = tensors
        self.initial: dict[str, Snapshot] = {
            name: initial[name] if name in initial else snapshot(tensor)
            for name, tensor in tensors.items()
        }

    def reset(self) -> None:
        with torch.no_grad():
            zero_all([self.tensors[name] for name, value in self.initial.items() if value is None])
        for name, value in self.initial.items():
            if value is not None:
                restore(self.tensors[name], value)

    def changed(self) -> dict[str, Snapshot]:
        """The initial values of the tensors that no longer have them."""
        return {n: value for n, value in self.initial.items() if not _has(self.tensors[n], value)}


def _has(tensor: torch.Tensor, value: Snapshot) -> bool:
    if value is None:
        return aliasing.is_zero(tensor)
    return torch.equal(aliasing.as_bytes(tensor).cpu(), aliasing.as_bytes(value).cpu())
