"""Finds the one space over which a function's outputs can all be computed."""

from __future__ import annotations

import dataclasses
import itertools
import math
from collections.abc import Iterator, Sequence
from typing import NamedTuple

from truefold.kernelgen.aten.lazy import Context, Lazy, Site, sites_of
from truefold.kernelgen.errors import NotFusable
from truefold.kernelgen.ir.computation import Computation, Known, TensorSpec, is_one
from truefold.kernelgen.ir.formulas import Row
from truefold.kernelgen.ir.indexing import Assembled, Index


class _Space(NamedTuple):
    sizes: tuple[int, ...]
    reduced: tuple[int, ...]
    serial: int | None = None


class _NeedsSerialAxis(Exception):
    def __init__(self, site: Site) -> None:
        self.site = site


def assemble(
    title: str,
    inputs: Sequence[TensorSpec],
    outputs: Sequence[Lazy],
    strides: Sequence[Sequence[int]] | None = None,
    known: Known = bool,
) -> Assembled:
    """One computation of all `outputs`, stored with `strides` or contiguously.

    Raises:
        NotFusable: The outputs differ in shape, or their reductions in dims.
    """
    specs = [TensorSpec.contiguous(out.sizes, out.dtype) for out in outputs]
    if strides is not None:
        specs = [spec._replace(strides=tuple(s)) for spec, s in zip(specs, strides, strict=True)]
    sites, refusal = sites_of(outputs), None
    for space in _spaces(outputs, sites, known):
        try:
            try:
                return _fill(title, space, inputs, outputs, specs, known)
            except _NeedsSerialAxis as need:
                wider = _with_serial_axis(space, need.site, sites, inputs, known)
                return _fill(title, wider, inputs, outputs, specs, known)
        except NotFusable as error:
            refusal = refusal or error
        except RecursionError:
            raise NotFusable(
                f"cannot fuse {title}: too many operations follow each other"
            ) from None
    raise refusal or NotFusable(
        f"cannot fuse {sites[-1].name}: its result is broadcast to another shape than its input's"
    )


def enter(context: Context, site: Site, index: Index) -> tuple[Row, Context, Index]:
    """The row that `site` folds at `index` of its input, and the index of an element in it."""
    space, known = context.space, context.space.known
    inner = [*space.reduced, *([] if space.serial is None else [space.serial])]
    kept = [at for dim, at in enumerate(index) if dim not in site.dims]
    moving = {axis for at in kept for axis in inner if not known(at.steps[axis] == 0)}
    if not site.row_sizes:
        return Row(space, ()), context, index
    if not moving and _same(site.row_sizes, [space.sizes[a] for a in space.reduced], known):
        row = Row(space, space.reduced)
    elif context.within != ("fold",) or len(site.row_sizes) != 1:
        raise _other_dims(site)
    elif space.serial is None:
        raise _NeedsSerialAxis(site)
    elif known(space.sizes[space.serial] == site.row_sizes[0]):
        row = Row(space, (space.serial,))
    else:
        raise _other_dims(site)
    axes = iter(row.axes)
    inside = tuple(
        at if dim not in site.dims else context.zero if is_one(size) else context.along(next(axes))
        for dim, (at, size) in enumerate(zip(index, site.sizes, strict=True))
    )
    within = (*context.within, "serial") if row.serial else context.within or ("fold",)
    return row, dataclasses.replace(context, within=within), inside


def _spaces(outputs: Sequence[Lazy], sites: Sequence[Site], known: Known) -> Iterator[_Space]:
    """The candidates. Filling a wrong one fails, and never gives a wrong result."""
    sizes = max((_real_sizes(out.sizes) for out in outputs), key=len)
    if not sites:
        yield _Space(sizes, ())
    for site in reversed(sites):
        row, points = site.row_sizes, math.prod(site.sizes)
        if known(math.prod(sizes) * math.prod(row) == points):
            yield _Space((*sizes, *row), tuple(range(len(sizes), len(sizes) + len(row))))
        elif known(math.prod(sizes) == points):
            for axes in reversed(list(itertools.combinations(range(len(sizes)), len(row)))):
                if _same([sizes[axis] for axis in axes], row, known):
                    yield _Space(sizes, axes)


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
    title: str,
    space: _Space,
    inputs: Sequence[TensorSpec],
    outputs: Sequence[Lazy],
    specs: Sequence[TensorSpec],
    known: Known,
) -> Assembled:
    computation = Computation(title, space.sizes, space.reduced, inputs, space.serial, known)
    context = Context(computation)
    every = [axis for axis in range(len(space.sizes)) if axis != space.serial]
    kept = [axis for axis in every if axis not in space.reduced]
    for output, spec in zip(outputs, specs, strict=True):
        real = _real_sizes(output.sizes)
        fitting = [a for a in (every, kept) if _same(real, [space.sizes[n] for n in a], known)]
        if not fitting:
            shapes = " and ".join(str(list(each.sizes)) for each in outputs)
            raise NotFusable(f"cannot fuse outputs of shapes {shapes}: they are not of one row")
        axes = iter(fitting[0])
        index = tuple(
            context.zero if is_one(n) else context.along(next(axes)) for n in output.sizes
        )
        value = context.element(output, index)
        computation.store(value, spec, context.offset(index, spec.strides).steps)
    return Assembled(computation, context.walks)


def _real_sizes(sizes: Sequence[int]) -> tuple[int, ...]:
    return tuple(size for size in sizes if not is_one(size))


def _same(a: Sequence[int], b: Sequence[int], known: Known) -> bool:
    return len(a) == len(b) and all(known(x == y) for x, y in zip(a, b, strict=True))


def _other_dims(site: Site) -> NotFusable:
    return NotFusable(
        f"cannot fuse {site.name} over dims {list(site.dims)} of {list(site.sizes)}: "
        "the function's other reductions, or its output, have other rows"
    )
