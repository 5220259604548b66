"""The family of the decode attention kernel: a few queries over any number of keys."""

from __future__ import annotations

import torch

from truefold import compat
from truefold.kernelgen.emit import attention_kernel
from truefold.kernelgen.emit.attention_kernel import Axes
from truefold.kernelgen.emit.blocks import extent
from truefold.kernelgen.emit.expanding import flags_in_force
from truefold.kernelgen.errors import NotFusable
from truefold.kernelgen.families.launches import Plan
from truefold.kernelgen.ir.products import Attention
from truefold.kernelgen.tiling import decoding
from truefold.kernelgen.tiling.sizing import PROCESSORS, power_of_two

MAX_QUERIES = 8
_MAX_WIDTH = 256
# A program's accumulator has this many elements at most, so that it stays in registers.
_MAX_TILE = 8192


def axes_of(attention: Attention) -> Axes:
    """What each axis is for.

    Raises:
        NotFusable: The family does not take it, for the reason given.
    """
    space = attention.computation
    *outer, keys, key_width, value_width = range(len(space.sizes))
    if not compat.features().tl_dot:
        raise NotFusable("it is attention, whose kernel for few queries needs tl.dot")
    if attention.dtype not in (torch.float16, torch.bfloat16, torch.float32):
        raise NotFusable(f"there is no attention kernel for {attention.dtype}")
    widths = space.sizes[key_width:]
    if not all(isinstance(width, int) and 1 < width <= _MAX_WIDTH for width in widths):
        raise NotFusable(f"it is attention whose heads are not of a fixed width, 2 to {_MAX_WIDTH}")
    under = space.axes_under([attention.key, attention.value])
    cached = under[attention.key] | under[attention.value]
    rows = tuple(axis for axis in outer[1:] if axis not in cached)
    most = min(_MAX_TILE // power_of_two(max(widths)), 128)
    if not space.known(extent(space, rows) <= most):
        raise NotFusable(f"it is attention in which over {most} queries share their keys")
    return Axes(tuple(a for a in outer if a not in rows), rows, keys, key_width, value_width)


def plan(attention: Attention, processors: int = PROCESSORS) -> Plan:
    space, axes = attention.computation, axes_of(attention)
    caches, rows = extent(space, axes.caches), extent(space, axes.rows)
    key_bytes = power_of_two(max(space.sizes[axes.key_width :])) * attention.dtype.itemsize
    tokens = space.sizes[0] * space.sizes[axes.keys - 1]  # The batch, and a head's queries.
    beside_dots = attention.dtype.itemsize == 2 and bool(tokens > 1)
    shape = decoding.AttentionShape(caches, rows, space.sizes[axes.keys], key_bytes, beside_dots)
    tile = decoding.attention_tile(shape, processors)
    launches = attention_kernel.generate(attention, axes, tile, flags_in_force())
    floats = caches * rows * tile.splits * attention_kernel.partial_floats(attention)
    schedule, scratch = ("attention", 0) if tile.splits == 1 else ("split attention", 4 * floats)
    return Plan(schedule, tuple(space.outputs), scratch, tuple(launches))
