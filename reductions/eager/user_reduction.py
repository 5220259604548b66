"""How a user's own reduction runs: as a kernel, in torch, fused, or sharded."""

from __future__ import annotations

import functools
import math
import uuid
import weakref
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

from truefold.compat.torch_internals import dispatch
from truefold.kernelgen.aten import reduction_rules, tracing
from truefold.kernelgen.aten.catalog import result_sizes
from truefold.kernelgen.aten.lazy import Context, Lazy, Site
from truefold.kernelgen.errors import NoKernel, NotFusable
from truefold.kernelgen.ir.computation import Computation, TensorSpec
from truefold.kernelgen.ir.expression import (
    COMPUTE_TYPES,
    Node,
    Number,
    cast,
    const,
    placeholder,
    substitute,
)
from truefold.kernelgen.ir.formulas import Row
from truefold.kernelgen.ir.monoids import Reduction, State
from truefold.kernelgen.ir.torch_eval import Tensors, by_halves
from truefold.reductions.eager import dry_run, eligibility, gradients, plan_cache
from truefold.reductions.eager.plan_cache import Runner

Identity = Sequence[Number] | Callable[[torch.dtype], Sequence[Number]]
# An input's type, or a tuple of them where a scan is given a tuple of tensors.
Types = torch.dtype | tuple[torch.dtype, ...]

# A compiled graph names a reduction by its handle, which no other process will ever give out.
by_handle: weakref.WeakValueDictionary[str, Definition] = weakref.WeakValueDictionary()


def lookup(handle: str) -> Definition:
    if handle not in by_handle:
        raise RuntimeError(
            "this graph calls a reduction from `define` that is gone, or is another process's"
        )
    return by_handle[handle]


def common_type(types: Types) -> torch.dtype:
    """What counts as the input's type."""
    found: torch.dtype = functools.reduce(torch.promote_types, _as_tuple(types))
    return found


class Definition:
    """A user's functions, checked, and run on tensors or turned into a record."""

    def __init__(
        self,
        name: str,
        identity: Identity,
        lift: Callable[..., Any],
        combine: Callable[..., Any],
        finalize: Callable[..., Any],
    ) -> None:
        self.name, self._identity = name, identity
        self._lift, self._combine, self._finalize = lift, combine, finalize
        self._records: dict[Types, tuple[Reduction, list[torch.dtype], list[torch.dtype]]] = {}
        self.handle = uuid.uuid4().hex
        by_handle[self.handle] = self

    def run(self, x: Tensor, dims: tuple[int, ...], keepdim: bool) -> Tensors:
        """The results, by a kernel if there can be one."""
        if x.dtype in COMPUTE_TYPES and not dispatch.is_intercepted():
            self.record(x.dtype)  # A definition that no kernel could run fails on every route.
        if eligibility.is_sharded(x) and dims and x.numel():
            return self._sharded(x, dims, keepdim)

        def make() -> Runner:
            device = eligibility.admit([x])
            return plan_cache.prepare([self._describe(TensorSpec.of(x), dims, keepdim)], device)[0]

        try:
            key = (self, dims, keepdim, eligibility.tensor_key(x), eligibility.circumstances())
            runner = plan_cache.recall(key, make)
        except NoKernel as refusal:
            dry_run.report(refusal)
            return self.in_torch(x, dims, keepdim)
        if x.requires_grad and torch.is_grad_enabled():
            again = functools.partial(self.in_torch, dims=dims, keepdim=keepdim)
            return _Differentiated.apply(x, runner, again)  # type: ignore[no-any-return, no-untyped-call]
        return runner(x.data_ptr())

    # The user's functions, checked, on tensors.

    def identity(self, dtype: torch.dtype, like: Tensors) -> Tensors:
        """The identity for an input of `dtype`, with the shapes and types of the state `like`."""
        values = zip(self._identity_values(dtype), like, strict=True)
        return tuple(torch.full_like(field, _within(value, field.dtype)) for value, field in values)

    def lift(self, x: Tensor | Tensors, index: Tensor) -> Tensors:
        inputs, narrow = _as_tuple(x), (torch.float16, torch.bfloat16)
        wide = tuple(each.float() if each.dtype in narrow else each for each in inputs)
        computed = common_type(tuple(each.dtype for each in wide))
        values = self._identity_values(common_type(tuple(each.dtype for each in inputs)))
        fields = _as_tuple(self._lift(wide if isinstance(x, tuple) else wide[0], index))
        if len(fields) != len(values):
            raise ValueError(
                f"{self.name}: lift gave {len(fields)} fields, but the identity has {len(values)}"
            )

        def whole(field: Tensor | Number, empty: Number) -> Tensor:
            if isinstance(field, Tensor):
                return field.expand(inputs[0].shape)
            if isinstance(empty, float) and math.isfinite(empty):
                kind = computed if computed.is_floating_point else torch.float32
            else:
                kind = {bool: torch.bool, int: torch.int64}.get(type(field), computed)
            return torch.full_like(inputs[0], _within(field, kind), dtype=kind)

        return tuple(map(whole, fields, values))

    def combine(self, a: Tensors, b: Tensors) -> Tensors:
        merged = _as_tuple(self._combine(a, b))
        kinds = [getattr(field, "dtype", type(field)) for field in merged]
        if kinds != [field.dtype for field in a]:
            raise ValueError(
                f"{self.name}: combine gave a state of {kinds}, "
                f"but lift gives {[field.dtype for field in a]}; a state is a tuple, even of one"
            )
        return merged

    def finalize(self, state: Tensors, dtype: torch.dtype) -> Tensors:
        results = _as_tuple(self._finalize(state))
        if not results or not all(isinstance(result, Tensor) for result in results):
            raise ValueError(f"{self.name}: finalize must give a tensor, or a tuple of them")
        narrow = dtype in (torch.float16, torch.bfloat16)
        return tuple(r.to(dtype) if narrow and r.dtype is torch.float32 else r for r in results)

    def fold(self, state: Tensors, dtype: torch.dtype) -> Tensors:
        """`state` folded along its last dim, by halves."""
        if state[0].shape[-1] == 0:
            return self.identity(dtype, tuple(f.new_empty(f.shape[:-1]) for f in state))
        return by_halves(state, self.combine)

    def in_torch(self, x: Tensor, dims: Sequence[int], keepdim: bool) -> Tensors:
        """The results, by torch's vectorised operations."""
        kept = [dim for dim in range(x.dim()) if dim not in dims]
        length = math.prod(x.shape[dim] for dim in dims)
        rows = x.permute((*kept, *dims)).reshape([*(x.shape[dim] for dim in kept), length])
        index = torch.arange(length, device=x.device).expand(rows.shape)
        with dispatch.without_autocast(x.device.type):
            results = self.finalize(self.fold(self.lift(rows, index), x.dtype), x.dtype)
        sizes = result_sizes(x.shape, dims, keepdim)
        return tuple(r.reshape(sizes).clone(memory_format=torch.contiguous_format) for r in results)

    def _identity_values(self, dtype: torch.dtype) -> tuple[Number, ...]:
        values = _as_tuple(self._identity(dtype) if callable(self._identity) else self._identity)
        if not values or not all(isinstance(value, (bool, int, float)) for value in values):
            raise TypeError(f"{self.name}: the identity must be numbers, got {values!r}")
        return values

    # The same functions, as expressions.

    def record(self, types: Types) -> tuple[Reduction, list[torch.dtype], list[torch.dtype]]:
        """The reduction for inputs of these `types`, with its state's types and its results'."""
        if types not in self._records:
            dtype, packed = common_type(types), isinstance(types, tuple)
            lift, kinds = self._traced(
                "lift",
                lambda *s: self.lift(s[:-1] if packed else s[0], s[-1]),
                [*_as_tuple(types), torch.int64],
            )
            count = len(kinds)
            combine, _ = self._traced(
                "combine", lambda *s: self.combine(s[:count], s[count:]), kinds * 2
            )
            finalize, results = self._traced("finalize", lambda *s: self.finalize(s, dtype), kinds)
            values = zip(self._identity_values(dtype), kinds, strict=True)
            reduction = Reduction(
                self.name,
                tuple(f"state{number}" for number in range(count)),
                _carried([const(_within(v, kind), COMPUTE_TYPES[kind]) for v, kind in values]),
                lift=lambda *values: _carried(lift(*values)),
                combine=lambda a, b: _carried(combine(*a, *b)),
                finalize=finalize,
            )
            self._records[types] = reduction, kinds, results
        return self._records[types]

    def _traced(
        self, role: str, function: Callable[..., Tensors], kinds: Sequence[torch.dtype]
    ) -> tuple[Callable[..., State], list[torch.dtype]]:
        holes = [placeholder(COMPUTE_TYPES[kind], n) for n, kind in enumerate(kinds)]
        trace = tracing.Trace(torch.device("meta"))
        try:
            with dispatch.unintercepted():
                args = [trace.adopt(_hole(*pair)) for pair in zip(holes, kinds, strict=True)]
                results = [trace.lazy(result) for result in trace.run(function, *args)]
            context = Context(None)
            template = [context.element(result, (context.zero,)) for result in results]
        except (NotFusable, NoKernel) as error:
            raise NotFusable(f"{self.name}'s {role}: {error}") from None

        def filled(*values: Node) -> State:
            pairs = zip(holes, values, strict=True)
            return tuple(substitute(template, {h: cast(v, h.dtype) for h, v in pairs}))

        return filled, [result.dtype for result in results]

    def _results(self, dtype: torch.dtype, row: Row, x: Node) -> list[tuple[Node, torch.dtype]]:
        reduction, _, kinds = self.record(dtype)
        return list(zip(row.fold(reduction, x, row.position()), kinds, strict=True))

    def _describe(self, spec: TensorSpec, dims: tuple[int, ...], keepdim: bool) -> Computation:
        computation = Computation(self.name, spec.sizes, dims, [spec])
        x = computation.load(0, spec.strides)
        for value, kind in self._results(spec.dtype, Row(computation, dims), x):
            computation.store_rows(value, kind, keepdim)
        return computation

    def _sharded(self, x: Any, dims: tuple[int, ...], keepdim: bool) -> Tensors:
        from truefold.reductions.transforms import dtensor

        formula = functools.partial(self._results, x.dtype)
        return tuple(dtensor.reduce(self.name, x, dims, keepdim, formula))

    def fused(
        self, trace: tracing.Trace, x: Tensor, dims: tuple[int, ...], keepdim: bool
    ) -> list[Tensor]:
        reduction, _, kinds = self.record(x.dtype)
        results = reduction_rules.reduce(
            Site(self.name, tuple(x.shape), dims),
            trace.lazy(x, self.name),
            lambda row, value: row.fold(reduction, value, row.position()),
            [(result_sizes(x.shape, dims, keepdim), kind) for kind in kinds],
            discontinuous=True,
        )
        return [trace.derive(result, x) for result in results]


def _as_tuple(value: Any) -> tuple[Any, ...]:
    return tuple(value) if isinstance(value, (tuple, list)) else (value,)


def _within(value: Number, dtype: torch.dtype) -> Number:
    if dtype.is_floating_point or dtype.is_complex or dtype is torch.bool or math.isfinite(value):
        return value
    return torch.iinfo(dtype).max if value > 0 else torch.iinfo(dtype).min


def _hole(hole: Node, dtype: torch.dtype) -> Lazy:
    return Lazy((2,), dtype, lambda context, index: hole)


def _carried(state: Sequence[Node]) -> State:
    """A state as kernels hold it. One bit cannot be stored, or cross lanes."""
    return tuple(cast(each, torch.int32) if each.dtype is torch.bool else each for each in state)


class _Differentiated(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, x: Tensor, runner: Runner, again: Callable[[Tensor], Tensors]) -> Tensors:
        ctx.again = again
        ctx.set_materialize_grads(False)
        ctx.save_for_backward(x)
        return runner(x.data_ptr())

    @staticmethod
    def backward(ctx: Any, *grads: Tensor | None) -> tuple[Tensor | None, ...]:
        return *gradients.through_torch(ctx.again, ctx.saved_tensors, [True], grads), None, None
