"""Finds the one space over which a function's outputs can all be computed."""

from __future__ import annotations

import copy
import dataclasses
import itertools
import math
from collections.abc import Iterator, Sequence
from typing import NamedTuple

from truefold.kernelgen.aten import seams
from truefold.kernelgen.aten.axes import SplitAxis, laid_over, subsets
from truefold.kernelgen.aten.lazy import Context, Lazy, Site
from truefold.kernelgen.errors import NotFusable
from truefold.kernelgen.ir.computation import (
    Axes,
    Computation,
    Known,
    TensorSpec,
    is_one,
    structural_key,
)
from truefold.kernelgen.ir.expression import Node, walk
from truefold.kernelgen.ir.formulas import Row
from truefold.kernelgen.ir.indexing import Assembled, Index
from truefold.kernelgen.ir.opcodes import Op

_MAX_AXES = 12
# The site of an inner product, of whose results an output may read any part.
PRODUCT = "linear"


class _Space(NamedTuple):
    """A candidate. Its serial axis, if it has one, is the last."""

    sizes: tuple[int, ...]
    reduced: tuple[int, ...]
    serial: int | None = None

    def split(self, axis: int, inner: int) -> _Space:
        if axis == self.serial or len(self.sizes) >= _MAX_AXES:
            raise NotFusable("cannot fuse a reshape: it merges dims of a computed value")
        sizes = (*self.sizes[:axis], self.sizes[axis] // inner, inner, *self.sizes[axis + 1 :])
        reduced = tuple(a for a in range(len(sizes)) if a - (a > axis) in self.reduced)
        return _Space(sizes, reduced, None if self.serial is None else len(self.sizes))


class _NeedsSerialAxis(Exception):
    def __init__(self, site: Site) -> None:
        self.site = site


def assemble(
    title: str,
    inputs: Sequence[TensorSpec],
    outputs: Sequence[Lazy],
    strides: Sequence[Sequence[int]] | None = None,
    known: Known = bool,
    exact: bool = True,
    at_seams: bool = False,
) -> Assembled:
    """One computation of all `outputs`, stored with `strides` or contiguously.

    If it need not be `exact`, 16-bit intermediates stay in fp32. That is safe only where no value
    meets a jump, or is compared with one that another kernel has computed. With `at_seams` an
    output may be stored in pieces, and the result then serves for no backward pass.

    Raises:
        NotFusable: The outputs differ in shape, or their reductions in dims.
    """
    specs = [TensorSpec.contiguous(out.sizes, out.dtype) for out in outputs]
    if strides is not None:
        specs = [spec._replace(strides=tuple(s)) for spec, s in zip(specs, strides, strict=True)]
    for pieces, sites in seams.cuts(outputs, specs, at_seams):
        refusals = []
        for space in _spaces([each.tensor for each in pieces], sites, known):
            try:
                while True:
                    computation = Computation(title, *space[:2], inputs, space.serial, known)
                    try:
                        return _fill(Context(computation, exact), pieces, specs)
                    except _NeedsSerialAxis as need:
                        space = _with_serial_axis(space, need.site, sites, inputs, known)
                    except SplitAxis as need:
                        space = space.split(need.axis, need.inner)
            except NotFusable as error:
                refusals.append(_untraced(error))
    raise _untraced(refusals[0])


def enter(context: Context, site: Site, index: Index) -> tuple[Row, Context, Index]:
    """The row that `site` folds at `index` of its input, and the index of an element in it."""
    space = context.space
    if not site.row_sizes:
        return Row(space, ()), context, index
    kept = (at.axes(space) for dim, at in enumerate(index) if dim not in site.dims)
    axes = _axes_for(context, site, frozenset[int]().union(*kept))
    along = iter(laid_over(space, [site.sizes[dim] for dim in site.dims], axes) or ())
    inside = tuple(next(along) if dim in site.dims else at for dim, at in enumerate(index))
    row = Row(space, axes)
    within = (*context.within, "serial") if row.serial else context.within or ("fold",)
    return row, dataclasses.replace(context, within=within, bound=context.bound.union(axes)), inside


def _axes_for(context: Context, site: Site, moving: Axes) -> tuple[int, ...]:
    """The axes to fold, for a result that is asked for at an index that is `moving`."""
    space = context.space

    def fits(axes: Sequence[int]) -> bool:
        return laid_over(space, site.row_sizes, axes) is not None

    if not moving & {*space.reduced, space.serial} and fits(space.reduced):
        return space.reduced
    if "serial" not in context.within:
        free = [a for a in range(len(space.sizes)) if a not in moving and a != space.serial]
        for axes in filter(fits, subsets(free)):
            # To broadcast such a result back over whole rows would take a second pass over them.
            if context.bound.isdisjoint(axes) or moving.union(axes).isdisjoint(space.reduced):
                return axes
    if context.within == ("fold",) and len(site.row_sizes) == 1:
        if space.serial is None:
            raise _NeedsSerialAxis(site)
        if fits([space.serial]):
            return (space.serial,)
    raise _other_dims(site)


def _spaces(outputs: Sequence[Lazy], sites: Sequence[Site], known: Known) -> Iterator[_Space]:
    """The candidates. Filling a wrong one fails, and never gives a wrong result."""
    sizes = max((_real_sizes(out.sizes) for out in outputs), key=len)
    if not sites:
        yield _Space(sizes, ())
    # A norm's rows come before its weight's column sums, whichever was made last.
    whole = [s for s in sites if known(math.prod(sizes) == math.prod(s.sizes))]
    by_rows = [site for site in whole if len(site.sizes) - 1 in site.dims]
    for site in dict.fromkeys(reversed((*sites, *by_rows))):
        row, points = site.row_sizes, math.prod(site.sizes)
        if site.name == PRODUCT or known(math.prod(sizes) * math.prod(row) == points):
            yield _Space((*sizes, *row), tuple(range(len(sizes), len(sizes) + len(row))))
        elif known(math.prod(sizes) == points):
            choices = list(itertools.combinations(range(len(sizes)), len(row)))
            # Where sizes coincide, as a batch's and its channels' may, its own dims are likeliest.
            own = [axes for axes in choices if axes == _real_dims(site)]
            alike = structural_key(sizes) == structural_key(_real_sizes(site.sizes))
            for axes in dict.fromkeys(reversed(choices + own * alike)):
                if all(known(sizes[axis] == n) for axis, n in zip(axes, row, strict=True)):
                    yield _Space(sizes, axes)
    for site in sites:
        yield _Space(_real_sizes(site.sizes), _real_dims(site))


def _real_dims(site: Site) -> tuple[int, ...]:
    """The dims that it folds, counted among those that are not 1."""
    dims = [dim for dim, size in enumerate(site.sizes) if not is_one(size)]
    return tuple(axis for axis, dim in enumerate(dims) if dim in site.dims)


def _with_serial_axis(
    space: _Space, site: Site, sites: Sequence[Site], inputs: Sequence[TensorSpec], known: Known
) -> _Space:
    """A reduction inside another pays only over a broadcast, as between points and centroids."""
    sizes = (*space.sizes, *site.row_sizes)
    points = math.prod(sizes)
    repeats_work = not any(known(math.prod(each.sizes) == points) for each in sites)
    if repeats_work or any(known(math.prod(spec.sizes) >= points) for spec in inputs):
        raise _other_dims(site)
    return _Space(sizes, space.reduced, len(space.sizes))


def _fill(
    context: Context, pieces: Sequence[seams.Piece], specs: Sequence[TensorSpec]
) -> Assembled:
    outputs = [each.tensor for each in pieces]
    space, placed = context.space, dict[Lazy, tuple[Index, Node]]()
    # The largest go first, since they can lie in only one way, and so guide the others.
    for output in sorted(outputs, key=lambda each: -len(_real_sizes(each.sizes))):
        found: list[tuple[Index, Node]] = []
        refusals: list[Exception] = []
        for index in _placements(space, output):
            bound = frozenset[int]().union(*(at.axes(space) for at in index))
            try:
                found.append(
                    (index, dataclasses.replace(context, bound=bound).element(output, index))
                )
            except (NotFusable, _NeedsSerialAxis) as error:
                refusals.append(_untraced(error))
        if not found:
            shapes = " and ".join(str(list(each.sizes)) for each in outputs)
            unlike = NotFusable(f"cannot fuse outputs of shapes {shapes}: they are not of one row")
            raise _untraced(next(iter(refusals), unlike))
        # Where sizes coincide, a wrong guess would read everything again, transposed.
        so_far = [value for _, value in placed.values()]
        placed[output] = min(found, key=lambda p: _cost([*so_far, p[1]])) if found[1:] else found[0]
    buffers = [space.add_output(spec) for spec in specs]
    for output, number, start in pieces:
        index, value = placed[output]
        space.write(
            buffers[number], value, context.offset(index, specs[number].strides).steps, start
        )
    return Assembled(space, [placed[output][0] for output in outputs], context.gradients)


def _untraced(error: Exception) -> Exception:
    """A copy. An error that its own frame holds keeps every caller's tensors until a collection."""
    return copy.copy(error)


def _placements(space: Computation, output: Lazy) -> list[Index]:
    """The ways to store `output`: for each point, for each row, or as a fold's result elsewhere."""
    every = tuple(axis for axis in range(len(space.sizes)) if axis != space.serial)
    if (index := laid_over(space, output.sizes, every, may_split=True)) is not None:
        return [index]
    others = subsets(every) if output.history.sites else ()
    found = (laid_over(space, output.sizes, axes) for axes in dict.fromkeys([space.kept, *others]))
    return [index for index in found if index is not None]


def _cost(values: Sequence[Node]) -> int:
    """How many loads and folds they take together."""
    return sum(each.op in (Op.LOAD, Op.FOLD) for each in walk(values))


def _real_sizes(sizes: Sequence[int]) -> tuple[int, ...]:
    return tuple(size for size in sizes if not is_one(size))


def _other_dims(site: Site) -> NotFusable:
    return NotFusable(
        f"cannot fuse {site.name} over dims {list(site.dims)} of {list(site.sizes)}: "
        "the function's other reductions, or its output, have other rows"
    )
