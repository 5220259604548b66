"""Runs a computation with torch's operations, where no kernel can: on an empty or a CPU shard.

It also merges the few states that ranks exchange, by the reduction's own combine.
"""

from __future__ import annotations

import functools
from collections.abc import Callable, Mapping, Sequence

import torch
from torch import Tensor

from truefold.kernelgen.ir.computation import Computation, access_of
from truefold.kernelgen.ir.expression import Node, node, walk
from truefold.kernelgen.ir.monoids import Members, Reduction

Tensors = tuple[Tensor, ...]

# Every other operation has the name of torch's function.
_FUNCTIONS: dict[str, Callable[..., Tensor]] = {
    **{op: getattr(torch, f"bitwise_{op}") for op in ("and", "or", "xor", "not")},
    "max": torch.fmax,
    "min": torch.fmin,
    "rest": torch.fmod,
    "rint": torch.round,
    "fast_div": torch.div,
    "rounded_mul": torch.mul,
    "fast_exp": torch.exp,
    "root": torch.sqrt,
    "detach": torch.detach,
    "quotient": functools.partial(torch.div, rounding_mode="trunc"),
}


def evaluate(computation: Computation, tensors: Sequence[Tensor]) -> Tensors:
    """The outputs, which must be contiguous. Loads must be plain: no gather, no condition."""
    sizes, device = computation.sizes, tensors[0].device
    kept = [axis for axis in range(len(sizes)) if axis not in computation.reduced]
    row_sizes = [size if axis in kept else 1 for axis, size in enumerate(sizes)]
    known: dict[Node, Tensor] = {}
    for each in walk(value for _, value in computation.stores):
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
        elif each.op == "number":
            value = computation.numbers[each.detail][0]
            known[each] = torch.full((), value, dtype=each.dtype, device=device)
        elif each.op == "fold":
            lifted = _compute(each.args, known, device)
            rows = [t.expand(sizes).permute(*kept, *computation.reduced) for t in lifted]
            state = merge(each.detail, tuple(t.flatten(len(kept)) for t in rows))
            for number, field in enumerate(state):
                known[node("field", (each,), field.dtype, number)] = field.reshape(row_sizes)
    outputs = []
    for (store, value), spec in zip(computation.stores, computation.outputs, strict=True):
        per_element = any(computation.accesses[store].strides[a] for a in computation.reduced)
        (found,) = _compute([value], known, device)
        whole = found.expand(sizes if per_element or spec.sizes == sizes else row_sizes)
        outputs.append(whole.reshape(spec.sizes).to(spec.dtype).contiguous())
    return tuple(outputs)


def merge(reduction: Reduction, state: Tensors) -> Tensors:
    """The states along the last dim, as one."""
    device = state[0].device
    if not state[0].shape[-1]:
        return tuple(
            t.expand(state[0].shape[:-1]) for t in _compute(reduction.identity, {}, device)
        )
    a, b = (
        tuple(node("hole", (), field.dtype, (side, n)) for n, field in enumerate(state))
        for side in "ab"
    )
    if reduction.combine:
        merged = reduction.combine(a, b)

        def combine(low: Tensors, high: Tensors) -> Tensors:
            found = _compute(merged, dict(zip((*a, *b), (*low, *high), strict=True)), device)
            return tuple(field.expand(low[0].shape) for field in found)

        return by_halves(state, combine)
    assert reduction.fold
    folded = reduction.fold(a, Members(lambda op, value: node("across", (value,), value.dtype, op)))
    return tuple(t.squeeze(-1) for t in _compute(folded, dict(zip(a, state, strict=True)), device))


def by_halves(state: Tensors, combine: Callable[[Tensors, Tensors], Tensors]) -> Tensors:
    """`state` folded along its last dim, which is not empty, in as many steps as it has bits."""
    spare: list[Tensors] = []
    while half := state[0].shape[-1] // 2:
        if state[0].shape[-1] % 2:
            spare.append(tuple(field[..., -1] for field in state))
        low, high = (tuple(field[..., at : at + half] for field in state) for at in (0, half))
        state = combine(low, high)
    return functools.reduce(combine, spare[::-1], tuple(field[..., 0] for field in state))


def _compute(roots: Sequence[Node], given: Mapping[Node, Tensor], device: torch.device) -> Tensors:
    known = dict(given)
    for each in walk(roots, lambda each: each not in given):
        if each not in known:
            known[each] = _step(each, [known[arg] for arg in each.args], device)
    return tuple(known[root] for root in roots)


def _step(value: Node, args: Sequence[Tensor], device: torch.device) -> Tensor:
    if value.op == "const":
        return torch.full((), value.value, dtype=value.dtype, device=device)
    if value.op in ("cast", "round"):
        return args[0].to(value.detail or value.dtype).to(value.dtype)
    if value.op == "across":
        if value.detail.endswith("add"):
            return args[0].sum(-1, keepdim=True, dtype=value.dtype)
        return (torch.amax if value.detail.startswith("max") else torch.amin)(args[0], -1, True)
    function: Callable[..., Tensor] = _FUNCTIONS.get(value.op) or getattr(torch, value.op)
    return function(*args)
