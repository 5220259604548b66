"""The family of the matrix-vector kernel: inner products with few rows, and all around them."""

from __future__ import annotations

import math
from collections.abc import Collection, Sequence
from dataclasses import replace

import torch

from truefold import compat
from truefold.kernelgen.emit import matvec_kernel
from truefold.kernelgen.emit.blocks import extent
from truefold.kernelgen.emit.expanding import flags_in_force
from truefold.kernelgen.emit.matvec_kernel import Part
from truefold.kernelgen.emit.packing import with_wide_operands
from truefold.kernelgen.errors import NotFusable
from truefold.kernelgen.families.launches import Plan
from truefold.kernelgen.ir.computation import Computation, roots_of
from truefold.kernelgen.ir.expression import walk
from truefold.kernelgen.ir.opcodes import Op
from truefold.kernelgen.ir.products import factors, is_dot
from truefold.kernelgen.ir.stages import stages
from truefold.kernelgen.ir.unrolling import unrolled
from truefold.kernelgen.tiling import decoding
from truefold.kernelgen.tiling.sizing import PROCESSORS

# Without tensor cores each row is a program of its own, which reads the weights again from L2.
_FMA_ROWS = 4
# A program of one row holds a whole row of weights.
MAX_DEPTH = 32768
_MAX_PIECES = 8


def max_rows(dtype: torch.dtype) -> int:
    """How many rows of this type the family takes, under the flags in force."""
    features = compat.features()
    if not features.tl_reduce or dtype not in (torch.float16, torch.bfloat16, torch.float32):
        return 0
    return decoding.DOT_ROWS if features.tl_dot and dtype.itemsize == 2 else _FMA_ROWS


def parts_of(computations: Sequence[Computation]) -> list[Part]:
    """Each computation in the form that reads the fewest weights.

    Raises:
        NotFusable: They are not products of few rows, or some weight is read twice.
    """
    parts = [_cheapest(with_wide_operands(each)) for each in computations]
    first = parts[0].computation
    stored = {buffer for part in parts for buffer in _matrices(part)}
    if sum(map(_words_read, parts)) > sum(math.prod(first.inputs[b].sizes) for b in stored):
        raise NotFusable("cannot fuse these steps with a product: it would be made twice")
    most = max_rows(parts[0].dots[0].detail.reduction.dtype)
    if not all(first.known(extent(part.computation, part.rows) <= most) for part in parts):
        raise NotFusable(f"cannot fuse a product of over {most} rows")
    return parts


def plan(parts: Sequence[Part], constant: Collection[int], processors: int = PROCESSORS) -> Plan:
    """No earlier kernel writes the `constant` inputs, so they are loaded early."""
    tensor_cores = max_rows(parts[0].dots[0].detail.reduction.dtype) > _FMA_ROWS
    use_dot = tensor_cores and any(extent(part.computation, part.rows) > 1 for part in parts)
    tiles = decoding.matvec_tiles([_shape(part) for part in parts], use_dot, processors)
    if use_dot and not compat.features().tl_batched_dot:
        # An older Triton's pipelines have one more buffer, too, so the step is halved.
        tiles = [replace(t, lanes=t.lanes * max(t.blocks // 2, 1), blocks=1) for t in tiles]
    kernels, scratch = [tiles], 0
    if use_dot and any(len(stages(roots_of(part.computation.stores))) > 1 for part in parts):
        parts, scratch = matvec_kernel.staged(parts)
        kernels.insert(0, [decoding.norm_tile(_shape(part)) for part in parts])
    launches = (matvec_kernel.generate(parts, each, constant, flags_in_force()) for each in kernels)
    outputs = tuple(spec for part in parts for spec in part.computation.outputs)
    return Plan(f"matvec by {tiles[0].schedule}", outputs, scratch, tuple(launches))


def _cheapest(computation: Computation) -> Part:
    """A rotary step reads each product for two outputs, which unrolling brings to one point."""
    best = _part(computation)
    if len(best.dots) > len(_matrices(best)):
        for axis in best.columns[::-1]:
            counts = (n for n in range(2, _MAX_PIECES + 1) if computation.sizes[axis] % n == 0)
            choices = (_part(unrolled(computation, axis, pieces)) for pieces in counts)
            best = min([best, *choices], key=_words_read)
    return best


def _part(computation: Computation) -> Part:
    space, roots = computation, roots_of(computation.stores)
    under = space.axes_under(roots)
    folds = [each for each in under if each.op is Op.FOLD]
    dots = tuple(filter(is_dot, folds))
    if not dots or any(fold.detail.axes != frozenset(space.reduced) for fold in folds):
        raise NotFusable("cannot fuse a product with a reduction over other dims")
    activations = [factors(fold).activation for fold in dots]
    before, after = walk(activations), walk(roots, lambda each: not is_dot(each))
    if any(each in (before if is_dot(each) else after) for each in folds):
        raise NotFusable("cannot fuse a product with another before it, or a reduction after it")
    along = frozenset[int]().union(*(under[each] for each in activations))
    kept = [axis for axis in space.kept if not space.known(space.sizes[axis] == 1)]
    rows, columns = (tuple(a for a in kept if (a in along) is side) for side in (True, False))
    weights = [each for fold in dots for each in factors(fold).weight]
    loads = [each for each in walk(weights) if each.op is Op.LOAD]
    blocks = all(under[each] >= {*space.reduced, *rows} for each in activations)
    fixed = all(isinstance(space.sizes[axis], int) for axis in (*columns, *space.reduced))
    if not (blocks and fixed and columns) or any(under[each] & {*rows} for each in weights):
        raise NotFusable("cannot fuse a product whose rows and columns are mixed")
    if any(not under[each] & {*columns} for each in loads):
        raise NotFusable("cannot fuse a product of one column")
    packed = {fold.detail.reduction.scaled for fold in dots}
    if len(packed) > 1 or len(space.reduced) not in ((2, 3) if True in packed else (1,)):
        raise NotFusable("cannot fuse products whose weights are stored in different ways")
    buffers = {space.accesses[each.detail.access].buffer for each in loads}
    within = space.reduced[-2:] if True in packed else ()
    return Part(space, dots, rows, columns, within, tuple(b for b in buffers if b is not None))


def _matrices(part: Part) -> list[int]:
    """The inputs that hold the weights themselves, and not their scales."""
    inputs = part.computation.inputs
    return [b for b in part.weights if not part.within_group or inputs[b].dtype is torch.int32]


def _shape(part: Part) -> decoding.Shape:
    space, within, dtype = part.computation, part.within_group, part.dots[0].detail.reduction.dtype
    return decoding.Shape(
        columns=extent(space, part.columns),
        dots=len(part.dots),
        depth=space.length,
        bits=32 // space.sizes[within[1]] if within else 8 * dtype.itemsize,
        group=extent(space, within),
    )


def _words_read(part: Part) -> int:
    """How many elements of its matrices, as they are stored."""
    shape, packed = _shape(part), bool(part.within_group)
    return shape.columns * shape.dots * shape.depth // (32 // shape.bits if packed else 1)
