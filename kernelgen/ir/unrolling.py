"""Cuts an axis into pieces that one point computes together, and decides the masks that allows.

A rotary step reads both halves of a head for each of its elements, under masks. With the head cut
in two, one point makes an element of each half, from the same two values and with no mask.
"""

from __future__ import annotations

from dataclasses import replace

import torch

from truefold.kernelgen.ir.computation import Access, Computation, access_of, roots_of
from truefold.kernelgen.ir.expression import Node, const, rebuild, walk
from truefold.kernelgen.ir.opcodes import Op

_ALWAYS = const(True, torch.bool)


def unrolled(computation: Computation, axis: int, pieces: int) -> Computation:
    """The same stores, each made `pieces` times, over an `axis` that is that many times shorter."""
    length = computation.sizes[axis] // pieces
    sizes = tuple(length if a == axis else n for a, n in enumerate(computation.sizes))
    result = replace(computation.blank(), sizes=sizes, outputs=computation.outputs)
    for start in range(0, length * pieces, length):
        moved = []
        for access in computation.accesses:
            strides = [0 if (a, length) == (axis, 1) else s for a, s in enumerate(access.strides)]
            offset = access.offset + start * access.strides[axis]
            moved.append(result.access(access.buffer, strides, offset))
        done: dict[Node, Node] = {}
        for each in walk(roots_of(computation.stores)):
            number = access_of(each)
            args = [done[arg] for arg in each.args]
            done[each] = _rebuilt(result, each, args, None if number is None else moved[number])
        result.stores += [
            replace(
                store,
                access=moved[store.access],
                value=done[store.value],
                only_if=store.only_if and done[store.only_if],
                plus=store.plus and done[store.plus],
            )
            for store in computation.stores
        ]
    return result


def _rebuilt(space: Computation, value: Node, args: list[Node], access: int | None) -> Node:
    if value.op is Op.IOTA:
        return rebuild(Op.IOTA, (), value.dtype, access)
    if value.op is Op.LOAD:
        if args and args[0] is ~_ALWAYS:
            return const(0, value.dtype)
        detail = value.detail._replace(access=access)
        return rebuild(Op.LOAD, () if args == [_ALWAYS] else args, value.dtype, detail)
    if value.op is Op.LT and args[0].op is Op.IOTA and args[1].op is Op.CONST:
        least, most = _range(space, space.accesses[args[0].detail])
        if space.known(most < args[1].value) or space.known(least >= args[1].value):
            return const(space.known(most < args[1].value), torch.bool)
    return rebuild(value.op, args, value.dtype, value.detail)


def _range(space: Computation, iota: Access) -> tuple[int, int]:
    reach = sum((n - 1) * step for n, step in zip(space.sizes, iota.strides, strict=True))
    return iota.offset, iota.offset + reach
