"""Runs a computation with torch's operations, where no kernel can: on an empty or a CPU shard.

It also merges the few states that ranks exchange, by the reduction's own combine.
"""

from __future__ import annotations

import functools
from collections.abc import Callable, Mapping, Sequence

import torch
from torch import Tensor

from truefold.kernelgen.ir import ops
from truefold.kernelgen.ir.computation import Computation, access_of, roots_of
from truefold.kernelgen.ir.expression import Node, node, placeholder, walk
from truefold.kernelgen.ir.monoids import Across, Members, Reduction
from truefold.kernelgen.ir.opcodes import Op

Tensors = tuple[Tensor, ...]


def evaluate(computation: Computation, tensors: Sequence[Tensor]) -> Tensors:
    """The outputs, which must be contiguous. Every access is plain, and every fold over a row."""
    sizes, device = computation.sizes, tensors[0].device
    kept = [axis for axis in range(len(sizes)) if axis not in computation.reduced]
    row_sizes = [size if axis in kept else 1 for axis, size in enumerate(sizes)]
    known: dict[Node, Tensor] = {}
    for each in walk(roots_of(computation.stores)):
        if (number := access_of(each)) is not None:
            access = computation.accesses[number]
            shape = [n if s or not n else 1 for n, s in zip(sizes, access.strides, strict=True)]
            if access.buffer is None:
                steps = torch.meshgrid(
                    *(torch.arange(n, device=device) for n in shape), indexing="ij"
                )
                found = sum(
                    (i * s for i, s in zip(steps, access.strides, strict=True)), access.offset
                )
            else:
                tensor = tensors[access.buffer]
                found = tensor.as_strided(
                    shape, access.strides, tensor.storage_offset() + access.offset
                )
            known[each] = torch.as_tensor(found).to(each.dtype)
        elif each.op is Op.NUMBER:
            value = computation.numbers[each.detail][0]
            known[each] = torch.full((), value, dtype=each.dtype, device=device)
        elif each.op is Op.FOLD:
            lifted = compute(each.args, known, device)
            rows = [t.expand(sizes).permute(*kept, *computation.reduced) for t in lifted]
            state = merge(each.detail.reduction, tuple(t.flatten(len(kept)) for t in rows))
            for number, field in enumerate(state):
                known[node(Op.FIELD, (each,), field.dtype, number)] = field.reshape(row_sizes)
    outputs = []
    for store, spec in zip(computation.stores, computation.outputs, strict=True):
        per_element = any(
            computation.accesses[store.access].strides[a] for a in computation.reduced
        )
        (found,) = compute([store.value], known, device)
        whole = found.expand(sizes if per_element or spec.sizes == sizes else row_sizes)
        outputs.append(whole.reshape(spec.sizes).to(spec.dtype).contiguous())
    return tuple(outputs)


def merge(reduction: Reduction, state: Tensors) -> Tensors:
    """The states along the last dim, as one."""
    device = state[0].device
    if not state[0].shape[-1]:
        return tuple(t.expand(state[0].shape[:-1]) for t in compute(reduction.identity, {}, device))
    a, b = (
        tuple(placeholder(field.dtype, (side, n)) for n, field in enumerate(state)) for side in "ab"
    )
    if reduction.combine:
        merged = reduction.combine(a, b)

        def combine(low: Tensors, high: Tensors) -> Tensors:
            found = compute(merged, dict(zip((*a, *b), (*low, *high), strict=True)), device)
            return tuple(field.expand(low[0].shape) for field in found)

        return by_halves(state, combine)
    assert reduction.fold
    known = dict(zip(a, state, strict=True))

    def across(op: Across, value: Node) -> Node:
        (block,), result = compute([value], known, device), placeholder(value.dtype, len(known))
        if op.endswith("add"):
            known[result] = block.sum(-1, keepdim=True, dtype=value.dtype)
        else:
            known[result] = (torch.amax if op.startswith("max") else torch.amin)(block, -1, True)
        return result

    return tuple(t.squeeze(-1) for t in compute(reduction.fold(a, Members(across)), known, device))


def by_halves(state: Tensors, combine: Callable[[Tensors, Tensors], Tensors]) -> Tensors:
    """`state` folded along its last dim, which is not empty, in as many steps as it has bits."""
    spare: list[Tensors] = []
    while half := state[0].shape[-1] // 2:
        if state[0].shape[-1] % 2:
            spare.append(tuple(field[..., -1] for field in state))
        low, high = (tuple(field[..., at : at + half] for field in state) for at in (0, half))
        state = combine(low, high)
    return functools.reduce(combine, spare[::-1], tuple(field[..., 0] for field in state))


def compute(roots: Sequence[Node], given: Mapping[Node, Tensor], device: torch.device) -> Tensors:
    """The values of pointwise expressions, some of whose nodes are `given`."""
    known = dict(given)
    for each in walk(roots, lambda each: each not in given):
        if each not in known:
            known[each] = _step(each, [known[arg] for arg in each.args], device)
    return tuple(known[root] for root in roots)


def _step(value: Node, args: Sequence[Tensor], device: torch.device) -> Tensor:
    if value.op is Op.CONST:
        return torch.full((), value.value, dtype=value.dtype, device=device)
    return ops.TABLE[value.op].torch(*ops.with_detail(value, args))
