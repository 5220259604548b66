"""Reductions of a DTensor. Each rank folds its own shard, and only partial states travel.

A computation is cut at its folds, as a split row's is, with ranks in place of programs. The
backward pass is another computation, cut in the same way.
"""

from __future__ import annotations

import dataclasses
import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor
from torch.autograd.function import once_differentiable
from torch.distributed.tensor import DTensor, Replicate, Shard

from truefold.compat.torch_internals.sharding import shard_of
from truefold.kernelgen.aten.catalog import Call, Operation, result_sizes
from truefold.kernelgen.errors import NoGradient, NoKernel
from truefold.kernelgen.ir import autodiff, formulas, torch_eval
from truefold.kernelgen.ir.computation import Computation, TensorSpec, by_row, contiguous_strides
from truefold.kernelgen.ir.expression import Node, apply, cast, const, convert, substitute, where
from truefold.kernelgen.ir.formulas import Row
from truefold.kernelgen.ir.monoids import fields_of
from truefold.kernelgen.ir.opcodes import Op
from truefold.kernelgen.ir.stages import stages
from truefold.kernelgen.ir.torch_eval import Tensors
from truefold.reductions.eager import dry_run, eligibility, gradients, plan_cache
from truefold.reductions.losses.cross_entropy_kernels import Settings, class_dim

# From the row and the element, to each result and its type. Further inputs are in the computation.
Formula = Callable[[Row, Node], Sequence[tuple[Node, torch.dtype]]]


@dataclass(frozen=True)
class _ShardRow(Row):
    """A row of which the computation holds a part. Lengths and indices are the whole row's."""

    whole: tuple[int, ...]
    start: tuple[int, ...]

    @property
    def length(self) -> int:
        return math.prod(self.whole[axis] for axis in self.axes)

    def position(self) -> Node:
        steps = contiguous_strides([self.whole[axis] for axis in self.axes])
        strides = [
            steps[self.axes.index(a)] if a in self.axes else 0 for a in range(len(self.whole))
        ]
        offset = sum(at * stride for at, stride in zip(self.start, strides, strict=True))
        return cast(self.computation.iota(strides, offset), self.computation.counter(self.length))


@dataclass(frozen=True)
class _Job:
    """A formula over some dims of a shard, and the process groups that hold the rest of them."""

    title: str
    formula: Formula
    dims: tuple[int, ...]
    elementwise: bool
    whole: tuple[int, ...]
    start: tuple[int, ...]
    groups: tuple[Any, ...]

    def forward(self, *tensors: Tensor, in_torch: bool = False) -> Tensors:
        space, _, results = self._describe(tensors)
        return self._run(space, list(tensors), results, self.elementwise, in_torch)

    def backward(self, tensors: Sequence[Tensor], grads: Sequence[Tensor]) -> Tensor:
        space, x, results = self._describe([*tensors, *grads])
        seeds, every = [], frozenset(range(len(space.sizes)))
        domain = every if self.elementwise else every.difference(self.dims)
        for buffer, (value, dtype) in enumerate(results, len(tensors)):
            if dtype.is_floating_point:
                own = space.inputs[buffer].strides
                grad = space.load(buffer, own if self.elementwise else by_row(own, self.dims))
                seeds.append(autodiff.Seed(cast(value, dtype), grad, domain))
        needed = [not buffer for buffer in range(len(space.inputs))]
        try:
            terms = autodiff.leaf_gradients(space, seeds, needed).get(x, {})
            found = sum(terms.values(), const(0, x.dtype))
        except NoGradient:
            # Results are replicated, so each rank can follow its own state back to its shard.
            again = lambda *inputs: self.forward(*inputs, in_torch=True)  # noqa: E731
            mine, *_ = gradients.through_torch(again, tensors, needed[: len(tensors)], grads)
            return torch.zeros_like(tensors[0]) if mine is None else mine
        return self._run(space, [*tensors, *grads], [(found, tensors[0].dtype)], True, False)[0]

    def _describe(
        self, tensors: Sequence[Tensor]
    ) -> tuple[Computation, Node, Sequence[tuple[Node, torch.dtype]]]:
        specs = list(map(TensorSpec.of, tensors))
        space = Computation(self.title, specs[0].sizes, self.dims, specs)
        x = space.load(0, specs[0].strides)
        return space, x, self.formula(_ShardRow(space, self.dims, self.whole, self.start), x)

    def _run(
        self,
        space: Computation,
        tensors: list[Tensor],
        results: Sequence[tuple[Node, torch.dtype]],
        elementwise: bool,
        in_torch: bool,
    ) -> Tensors:
        execute = torch_eval.evaluate if in_torch else _execute
        values = [value for value, _ in results]
        while (self.groups or not tensors[0].numel()) and (pending := stages(values)):
            partial = space.blank()
            for field in (field for fold in pending[0] for field in fields_of(fold)):
                partial.store_rows(field, field.dtype)
            states, loads = iter(execute(partial, tensors)), {}
            for fold in pending[0]:
                merged = self._merged(fold, tuple(next(states) for _ in fold.args))
                space = space.blank(list(map(TensorSpec.of, merged)))
                for field, tensor in zip(fields_of(fold), merged, strict=True):
                    loads[field] = space.load(len(tensors), by_row(tensor.stride(), self.dims))
                    tensors.append(tensor)
            values = substitute(values, loads)
        if not elementwise and not stages(values):
            space = dataclasses.replace(
                space, sizes=tuple(result_sizes(space.sizes, self.dims, True))
            )
        for value, (_, dtype) in zip(values, results, strict=True):
            (space.store_elements if elementwise else space.store_rows)(value, dtype)
        return execute(space, tensors)

    def _merged(self, fold: Node, state: Tensors) -> Tensors:
        for group in self.groups:
            state = torch_eval.merge(
                fold.detail.reduction, tuple(_gathered(field, group) for field in state)
            )
        return tuple(field.contiguous() for field in state)


def _gathered(field: Tensor, group: Any) -> Tensor:
    """Every rank's `field` along a new last dim, with this rank's own left differentiable."""
    parts = [field.new_empty(field.shape) for _ in range(dist.get_world_size(group))]
    if field.numel():
        dist.all_gather(parts, field.detach().contiguous(), group)
    parts[dist.get_rank(group)] = field
    return torch.stack(parts, -1)


def _execute(computation: Computation, tensors: Sequence[Tensor]) -> Tensors:
    # An input that is not read may be empty, when this rank has no part of the rows.
    read = {access.buffer for access in computation.used_accesses()}
    try:
        device = eligibility.admit([tensor for n, tensor in enumerate(tensors) if n in read])
        if not math.prod(computation.sizes):
            raise NoKernel("the shard is empty")
    except NoKernel as refusal:
        dry_run.report(refusal)
        return torch_eval.evaluate(computation, tensors)
    runner = plan_cache.recall(
        (computation.key(), device, eligibility.circumstances()),
        lambda: plan_cache.prepare([computation], device)[0],
    )
    return runner(*map(Tensor.data_ptr, tensors))


class _Differentiated(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, job: _Job, *tensors: Tensor) -> Tensors:
        ctx.job = job
        ctx.save_for_backward(*tensors)
        return job.forward(*tensors)

    @staticmethod
    @once_differentiable
    def backward(ctx: Any, *grads: Tensor) -> tuple[Tensor | None, ...]:
        tensors = ctx.saved_tensors
        return None, ctx.job.backward(tensors, grads), *[None] * (len(tensors) - 1)


def reduce(
    title: str,
    x: DTensor,
    dims: tuple[int, ...],
    keepdim: bool,
    formula: Formula,
    elementwise: bool = False,
    others: Sequence[Tensor] = (),
) -> list[DTensor]:
    """The results of `formula`, replicated across the ranks that shared each row."""
    x, mesh = _plainly_placed(x), x.device_mesh
    local = x.to_local()
    sharing = [n for n, p in enumerate(x.placements) if isinstance(p, Shard) and p.dim in dims]
    groups = tuple(mesh.get_group(n) for n in sharing)
    job = _Job(title, formula, dims, elementwise, tuple(x.shape), shard_of(x).offset, groups)
    # Every rank must build the same folds, whatever its shard's strides.
    if 0 in local.stride():
        local = local.clone(memory_format=torch.contiguous_format)
    results = _Differentiated.apply(job, local, *others)  # type: ignore[no-untyped-call]
    sizes, placements = list(x.shape), list(x.placements)
    if not elementwise:
        sizes, placements = result_sizes(x.shape, dims, keepdim), _of_rows(x, dims, keepdim)
        results = [result.reshape(result_sizes(local.shape, dims, keepdim)) for result in results]
    whole = {"shape": torch.Size(sizes), "stride": contiguous_strides(sizes)}
    return [DTensor.from_local(result, mesh, placements, **whole) for result in results]  # type: ignore[arg-type]


def built_in(operation: Operation, x: DTensor, call: Call) -> Any:
    def formula(row: Row, element: Node) -> list[tuple[Node, torch.dtype]]:
        values = operation.formula(row, convert(element, call.dtype), call.parameter)
        return list(zip(values, operation.result_types(call), strict=True))

    results = reduce(operation.name, x, call.dims, call.keepdim, formula, operation.elementwise)
    return operation.pack(results)


def cross_entropy(x: DTensor, target: Tensor, weight: Tensor | None, how: Settings) -> Tensor:
    """The target's logit is found by a fold too, since only one rank has it."""
    x, axis = _plainly_placed(x), class_dim(x.dim())
    if not isinstance(target, DTensor):
        target = DTensor.from_local(target, x.device_mesh, [Replicate()] * x.device_mesh.ndim)
    others = [target.redistribute(x.device_mesh, _of_rows(x, (axis,), False)).to_local()]
    if weight is not None:
        weight = weight.full_tensor() if isinstance(weight, DTensor) else weight
        others.append(weight[shard_of(x).offset[axis] :][: x.to_local().shape[axis]])

    def formula(row: Row, logit: Node) -> list[tuple[Node, torch.dtype]]:
        space, dtype = row.computation, logit.dtype
        chosen = space.load(1, by_row(space.inputs[1].strides, (axis,)))
        share = const(1, dtype)
        if weight is not None:
            strides = [space.inputs[2].strides[0] * (dim == axis) for dim in range(x.dim())]
            share = cast(space.load(2, strides), dtype)
        hit = where(cast(row.position(), torch.int64).eq(chosen), share, 0)
        pull = hit * space.number(1 - how.smoothing, dtype)
        pull += share * space.number(how.smoothing / row.length, dtype)
        pulls = formulas.total(row, pull)
        pulled = formulas.total(row, where(pull.eq(0), 0, pull * logit))
        shift, summed = formulas.softmax_terms(row, logit)
        loss = (shift * pulls - pulled) + apply(Op.LOG, summed) * pulls
        counted = chosen.ne(space.number(how.ignore_index, torch.int64))
        unknown = counted & ((chosen < 0) | (chosen >= row.count(torch.int64)))
        loss *= where(unknown, torch.nan, const(1, dtype))
        return [(where(counted, each, 0), dtype) for each in (loss, formulas.total(row, hit))]

    losses, weights = reduce("cross_entropy", x, (axis,), False, formula, others=others)
    if how.reduction == "none":
        return losses.to(how.dtype)
    total = _replicated(losses.sum())
    return (total if how.reduction == "sum" else total / _replicated(weights.sum())).to(how.dtype)


def _plainly_placed(x: DTensor) -> DTensor:
    """`x` with only shards and replicas. A pending sum, or an interleaved shard, is resolved."""
    plain = [Shard(p.dim % x.dim()) if type(p) is Shard else Replicate() for p in x.placements]
    return x if tuple(plain) == x.placements else x.redistribute(x.device_mesh, plain)


def _replicated(x: Any) -> Tensor:
    return x.redistribute(x.device_mesh, [Replicate()] * x.device_mesh.ndim)  # type: ignore[no-any-return]


def _of_rows(x: DTensor, dims: Sequence[int], keepdim: bool) -> list[Any]:
    """Where a result with one element for each row lies."""
    return [
        Shard(p.dim - (0 if keepdim else sum(dim < p.dim for dim in dims)))
        if isinstance(p, Shard) and p.dim not in dims
        else Replicate()
        for p in x.placements
    ]
