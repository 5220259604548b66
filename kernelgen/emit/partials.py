"""The partial states that the programs of a split row leave, and the next kernel merges."""

from __future__ import annotations

from collections.abc import Sequence

import torch

from truefold.kernelgen.emit.addressing import Addresser
from truefold.kernelgen.emit.folding import Folder
from truefold.kernelgen.emit.triton_writer import Shape, identifier
from truefold.kernelgen.ir.expression import Node, apply, cast, const, where
from truefold.kernelgen.ir.monoids import State
from truefold.kernelgen.ir.opcodes import Op
from truefold.kernelgen.ir.stages import partial_states


def store(at: Addresser, fold: Node, split: Node, state: State) -> None:
    """Leaves `state` as `fold`'s partial state number `split`."""
    mask = at.mask_text(at.rows.valid)
    for address, value in zip(_addresses(at, fold, split), state, strict=True):
        at.writer.line(f"tl.store({address}, {at.writer.tensor(value)}{mask})")


def merge(at: Addresser, folder: Folder, folds: Sequence[Node]) -> dict[Node, State]:
    """Each fold's state of the whole row. They share a loop, and so their waits for memory."""
    writer, lanes = at.writer, at.tile.lanes
    shape, lane = Shape(at.tile.rows, lanes), at.arange(Shape(lanes=lanes))
    splits = at.argument(("splits",), "splits")
    running = {fold: folder.start(fold.detail.reduction, shape) for fold in folds}
    blocks = cast(apply(Op.QUOTIENT, splits + (lanes - 1), lanes), torch.int32)
    with writer.loop("merge", const(0, torch.int32), blocks) as counter:
        split = writer.keep("which", cast(counter, at.index_dtype) * lanes + lane)
        inside = writer.keep("inside", split < splits)
        mask = at.mask_text(inside & at.rows.valid)
        for fold, so_far in running.items():
            reduction, state = fold.detail.reduction, []
            for address, empty in zip(_addresses(at, fold, split), reduction.identity, strict=True):
                part = writer.let("part", f"tl.load({address}{mask})", empty.dtype, shape)
                state.append(where(inside, part, empty))
            folder.update(so_far, folder.in_thread(reduction, [so_far, tuple(state)], False))
    return {
        fold: folder.across_lanes(fold.detail.reduction, [(lanes, [so_far])], False, at.length)
        for fold, so_far in running.items()
    }


def _addresses(at: Addresser, fold: Node, split: Node) -> list[str]:
    """The address of each field of `fold`'s partial state number `split`."""
    order = partial_states(at.spec.stores)
    if at.tile.across_rows:
        offset = split * at.row_count + at.rows.index
    else:
        offset = at.rows.index * at.argument(("splits",), "splits") + split
    text = at.writer.tensor(at.writer.keep("slot", offset))
    hints = [f"partial_{identifier(field)}" for field in fold.detail.reduction.fields]
    return [
        f"{at.pointer(('partial', order.index((fold, i))), hint, arg.dtype, True)} + {text}"
        for i, (arg, hint) in enumerate(zip(fold.args, hints, strict=True))
    ]
