"""What a kernel may assume of each access, which is all that it knows of sizes and strides."""

from __future__ import annotations

from truefold.kernelgen.ir.computation import ITEM_BYTES, Computation
from truefold.kernelgen.tiling.kernel_spec import KernelSpec, Operand, StrideKind, Tile
from truefold.kernelgen.tiling.layout import Layout


def spec_of(
    computation: Computation, layout: Layout, tile: Tile, flags: frozenset[str]
) -> KernelSpec:
    """`computation` on `tile`, with its sizes taken out."""
    return KernelSpec(
        title=computation.title,
        stores=tuple(computation.stores),
        operands=_operands(computation, layout, tile),
        kept=len(layout.kept),
        reduced=len(layout.reduced),
        wide=layout.wide,
        tile=tile,
        flags=flags,
    )


def _operands(computation: Computation, layout: Layout, tile: Tile) -> tuple[Operand, ...]:
    vector_axes = (layout.kept if tile.across_rows else layout.reduced)[:1]
    vector_axes += layout.reduced[:1] if tile.both_ways else ()
    operands = []
    for number, access in enumerate(computation.used_accesses()):
        vectors = (
            tile.vector > 1
            and not tile.peel
            and any(layout.allows_vectors(number, axis, tile.vector) for axis in vector_axes)
        )
        other = StrideKind.VECTORS if vectors else StrideKind.ANY
        # Knowing that an outer stride is 1 gains nothing, and would make more kernels.
        innermost = [axes[0] for axes in (layout.kept, layout.reduced) if axes]
        steps = tuple(
            StrideKind.ZERO
            if not layout.moves(number, axis)
            else StrideKind.ONE
            if any(axis is each for each in innermost) and layout.is_dense(number, axis)
            else other
            for axis in layout.axes
        )
        if access.buffer is None:
            shifted = not layout.known(access.offset == 0)
            operands.append(Operand("position", None, steps, shifted=shifted))
            continue
        inputs = len(computation.inputs)
        name = f"in{access.buffer}" if access.buffer < inputs else f"out{access.buffer - inputs}"
        dtype = computation.spec(access.buffer).dtype
        peeled = tile.peel > 0 and _in_phase(layout, number, ITEM_BYTES[dtype], tile.vector)
        operands.append(Operand(name, dtype, steps, vectors, peeled))
    return tuple(operands)


def _in_phase(layout: Layout, access: int, item_bytes: int, width: int) -> bool:
    """Whether `access` is aligned at the same elements of every row as the leader."""
    leader = layout.leader
    return access == leader or bool(
        layout.aligned[access]
        and layout.aligned[leader]
        and item_bytes >= layout.item_bytes
        and access > leader  # The first peeled operand sets the phase.
        and layout.is_dense(access, layout.reduced[0])
        and all(
            layout.known((a.strides[access] - a.strides[leader]) % width == 0) for a in layout.kept
        )
    )
