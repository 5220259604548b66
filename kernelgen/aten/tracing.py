"""Turns a user's torch function into lazy tensors, by running it once on stand-ins."""

from __future__ import annotations

import threading
from collections.abc import Callable, Sequence
from typing import Any

import torch

from truefold.compat.torch_internals import tracing
from truefold.compat.torch_internals.pytree import flatten, tree_map
from truefold.compat.torch_internals.tracing import StandIn, operator_name
from truefold.kernelgen.aten import lowering
from truefold.kernelgen.aten.lazy import Lazy, source
from truefold.kernelgen.errors import NotFusable
from truefold.kernelgen.ir.computation import TensorSpec

_local = threading.local()


class Trace:
    """The lazy tensor behind each stand-in."""

    def __init__(self, device: torch.device) -> None:
        self._device = device
        # Each entry keeps its stand-in alive, so that the id is not used again.
        self._lazies: dict[int, tuple[StandIn, Lazy]] = {}
        self._buffers: dict[int, int] = {}
        self._shared: set[int] = set()

    def input(self, buffer: int, spec: TensorSpec) -> StandIn:
        meta = torch.empty_strided(spec.sizes, spec.strides, dtype=spec.dtype, device="meta")
        stand_in = self.adopt(source(buffer, spec), meta)
        self._buffers[id(stand_in)] = buffer
        self._shared.add(id(stand_in))
        return stand_in

    def adopt(self, lazy: Lazy, meta: torch.Tensor | None = None) -> StandIn:
        """A stand-in for `lazy`."""
        if meta is None:
            meta = torch.empty(lazy.sizes, dtype=lazy.dtype, device="meta")
        stand_in = StandIn(getattr(meta, "meta", meta), self._device)
        self._lazies[id(stand_in)] = (stand_in, lazy)
        return stand_in

    def lazy(self, value: Any, user: str = "the result") -> Any:
        """The lazy tensor for a stand-in. Anything but a tensor stays as it is."""
        if not isinstance(value, torch.Tensor):
            return value
        if id(value) not in self._lazies:
            raise NotFusable(
                f"cannot fuse {user}: it uses a tensor from outside the function; "
                "pass that tensor as an argument"
            )
        return self._lazies[id(value)][1]

    def run(self, function: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
        """Calls `function` on stand-ins."""
        recorder = tracing.Recorder(self._device, _accepts, self._record)
        outer, _local.trace = current(), self
        try:
            with torch.no_grad(), recorder:
                return function(*args, **kwargs)
        finally:
            _local.trace = outer

    def _record(self, operator: Any, args: Any, kwargs: Any, run: Callable[[], Any]) -> Any:
        name = operator_name(operator)
        if name == "lift_fresh" and args[0].numel() == 1:  # As in `torch.tensor(2.0)`.
            constant, full = args[0], torch.ops.aten.full.default
            results = [(tuple(constant.shape), constant.dtype)]
            return self.adopt(lowering.lower(full, ((), constant.item()), {}, results)[0])
        if tracing.is_mutating(operator):
            if not name.endswith("_") or id(args[0]) in self._shared:
                raise NotFusable(f"cannot fuse {name}: it writes to an input or through a view")
            name = name.removesuffix("_")
        lazy_args, lazy_kwargs = tree_map(lambda value: self.lazy(value, name), (args, kwargs))
        buffer = self._buffers.get(id(args[0])) if tracing.is_view(operator) else None
        if buffer is None and lowering.kind_of(name) is None:
            lowering.lower(operator, lazy_args, lazy_kwargs, [])  # It raises, with the reason.
        if kwargs.get("device") not in (None, self._device) and name == "_to_copy":
            raise NotFusable(f"cannot fuse a move to {kwargs['device']}")
        returned = run()
        outputs = [each for each in flatten(returned)[0] if isinstance(each, StandIn)]
        results = [(tuple(each.shape), each.dtype) for each in outputs]
        try:
            lazies = lowering.lower(operator, lazy_args, lazy_kwargs, results, name=name)
        except NotFusable:
            if buffer is None or any(each.dtype is not args[0].dtype for each in outputs):
                raise
            # Any view of an input can be read through its strides.
            lazies = [source(buffer, _spec(each), int(each.storage_offset())) for each in outputs]
        self._register(operator, args, outputs, lazies, buffer if name != "detach" else None)
        return returned

    def _register(
        self,
        operator: Any,
        args: Sequence[Any],
        outputs: Sequence[StandIn],
        lazies: Sequence[Lazy],
        buffer: int | None,
    ) -> None:
        for stand_in, lazy in zip(outputs, lazies, strict=True):
            self._lazies[id(stand_in)] = (stand_in, lazy)
            if tracing.is_view(operator):
                self._shared.update((id(stand_in), id(args[0])))
            if buffer is not None:
                self._buffers[id(stand_in)] = buffer


def current() -> Trace | None:
    """The trace that this thread is running, if any."""
    return getattr(_local, "trace", None)


def _spec(stand_in: StandIn) -> TensorSpec:
    return TensorSpec(tuple(stand_in.shape), stand_in.stride(), stand_in.dtype)


def _accepts(operator: Any) -> bool:
    # A composite view such as `reshape` may copy, so it is taken apart to see which it does.
    return lowering.kind_of(operator_name(operator)) == "reduction"
