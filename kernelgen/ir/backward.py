"""The backward pass of a computation, as another one over the same space.

It computes again what the forward pass did, so nothing was saved. What remains after autodiff is
where each load's gradient goes: straight to its element if the load reads none twice, and else,
for a gather, added to it atomically.
"""

from __future__ import annotations

import functools
import math
from collections import defaultdict
from collections.abc import Sequence
from typing import NamedTuple

from truefold.kernelgen.errors import NoGradient
from truefold.kernelgen.ir import autodiff
from truefold.kernelgen.ir.computation import Computation, Region, TensorSpec
from truefold.kernelgen.ir.expression import Node, cast, where
from truefold.kernelgen.ir.indexing import Assembled, Coordinate, flattened

# For each dim of a tensor, the indices that a view of it takes.
_Box = tuple[range, ...]


class Backward(NamedTuple):
    """A computation of the forward inputs and the outputs' gradients.

    Its output number `i` is the gradient of forward input number `inputs[i]`.
    """

    computation: Computation
    inputs: tuple[int, ...]


class _Share(NamedTuple):
    """What one load adds to its input's gradient, and where."""

    at: Coordinate
    value: Node


def differentiate(
    forward: Assembled, grads: Sequence[TensorSpec | None], needed: Sequence[bool], atomics: bool
) -> Backward:
    """The gradients of the `needed` inputs. Those that no gradient reaches are left out.

    Raises:
        NoGradient: An operation has no rule here, an input is read through an odd view, or a
            scatter is needed and `atomics` is false.
    """
    given = [(number, spec) for number, spec in enumerate(grads) if spec is not None]
    title = f"{forward.computation.title}_backward"
    space = forward.computation.blank([spec for _, spec in given], title)
    seeds = []
    for buffer, (number, spec) in enumerate(given, len(forward.computation.inputs)):
        store = forward.computation.stores[number]
        at = flattened(forward.outputs[number], spec.strides, len(space.sizes))
        domain = forward.computation.store_axes(store)
        seeds.append(autodiff.Seed(store.value, space.load(buffer, at.steps), domain))

    shares: dict[int, list[_Share]] = defaultdict(list)
    for load, terms in autodiff.leaf_gradients(space, seeds, needed).items():
        if (place := forward.gradients[load]) is None:
            raise NoGradient
        axes = place.axes(space)
        if not all(axes <= domain for domain in terms):
            raise NoGradient  # An expanded input: each copy has a gradient of its own.
        parts = [autodiff.total(term, domain - axes) for domain, term in terms.items()]
        buffer = space.accesses[load.detail.access].buffer or 0
        shares[buffer].append(_Share(place, functools.reduce(Node.__add__, parts)))
    for buffer, found in shares.items():
        _write(space, space.add_output(space.inputs[buffer].densified()), found, atomics)
    return Backward(space, tuple(shares))


def _write(space: Computation, output: int, shares: list[_Share], atomics: bool) -> None:
    spec, shares = space.spec(output), _with_gathers_as_masks(space, shares)
    scatters = any(share.at.terms for share in shares)
    if scatters and not atomics:
        raise NoGradient
    gaps = None if scatters else _gaps(space, spec, [share.at for share in shares])
    space.zeroed += (
        [Region(output, spec.sizes)]
        if gaps is None
        else [Region(output, tuple(map(len, gap)), _start(gap, spec.strides)) for gap in gaps]
    )
    for at, value in shares:
        how = {"only_if": at.valid, "plus": at.computed(space)}
        space.write(output, value, at.steps, at.offset, accumulate=scatters, **how)


def _with_gathers_as_masks(space: Computation, shares: list[_Share]) -> list[_Share]:
    """Where one element is picked from each row, as a label's logit is, no scatter is needed."""
    merged: dict[object, _Share] = {}
    for share in shares:
        at, value = share
        if len(at.terms) == 1:
            ((index, size, step),) = at.terms
            free = [axis for axis in space.reduced if axis not in at.axes(space)]
            axis = next((axis for axis in free if space.sizes[axis] == size), None)
            steps = tuple(step if each == axis else s for each, s in enumerate(at.steps))
            if axis is not None and at.axes(space) <= space.moving(at.steps):
                position = space.iota([int(each == axis) for each in range(len(steps))])
                assert at.valid is not None
                chosen = position.eq(where(at.valid, cast(index, position.dtype), -1))
                at, value = Coordinate(steps, at.offset), where(chosen, value, 0)
        other = merged.get(at.key())
        merged[at.key()] = _Share(at, value if other is None else other.value + value)
    return list(merged.values())


def _gaps(space: Computation, spec: TensorSpec, walks: Sequence[Coordinate]) -> list[_Box] | None:
    """What the walks leave of a tensor, or None if that is not a few boxes.

    Raises:
        NoGradient: They may meet an element twice.
    """
    views = [TensorSpec(_moving_sizes(space, at), at.steps, spec.dtype) for at in walks]
    if any(at.valid for at in walks) or any(view.may_overlap() for view in views):
        raise NoGradient
    if len(walks) == 1 and math.prod(views[0].sizes) == math.prod(spec.sizes):
        return []
    gaps: list[_Box] = [tuple(map(range, spec.sizes))]
    for at, view in zip(walks, views, strict=True):
        box = _box(spec, view, at.offset)
        if box is None and len(walks) == 1:
            return None
        before = sum(map(_volume, gaps))
        gaps = [rest for gap in gaps for rest in _without(gap, box)] if box else gaps
        if box is None or sum(map(_volume, gaps)) != before - _volume(box):
            raise NoGradient
    return gaps


def _moving_sizes(space: Computation, at: Coordinate) -> tuple[int, ...]:
    return tuple(size if step else 1 for size, step in zip(space.sizes, at.steps, strict=True))


def _box(spec: TensorSpec, view: TensorSpec, offset: int) -> _Box | None:
    """`view` as a range along each dim of the dense `spec`, if it is that."""
    lengths = {
        stride: size for size, stride in zip(view.sizes, view.strides, strict=True) if size > 1
    }
    box = []
    for size, stride in zip(spec.sizes, spec.strides, strict=True):
        start, length = (offset // stride % size, lengths.pop(stride, 1)) if size > 1 else (0, 1)
        if start + length > size:
            return None
        box.append(range(start, start + length))
    return None if lengths else tuple(box)


def _without(gap: _Box, box: _Box) -> list[_Box]:
    """`gap` less `box`, cut along one dim after another."""
    common = [
        range(max(a.start, b.start), min(a.stop, b.stop)) for a, b in zip(gap, box, strict=True)
    ]
    if not all(common):
        return [gap]
    return [
        (*common[:dim], side, *gap[dim + 1 :])
        for dim, (whole, middle) in enumerate(zip(gap, common, strict=True))
        for side in (range(whole.start, middle.start), range(middle.stop, whole.stop))
        if side
    ]


def _volume(box: _Box) -> int:
    return math.prod(map(len, box))


def _start(box: _Box, strides: Sequence[int]) -> int:
    return sum(each.start * stride for each, stride in zip(box, strides, strict=True))
