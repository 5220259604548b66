"""Decoupled look-back: the programs that share a row hand on their states within one kernel.

Each program scans one split, and publishes its total in a slot. Splits form windows, and the last
of a window publishes instead the state of the whole row so far. So what precedes a split is a fold
over a fixed set of slots: the one before its window, and the earlier ones within it.

- The bits repeat, since that set and the order of its fold do not depend on timing.
- Nothing deadlocks. A program takes its split from a counter once it runs, and waits only for
  lower numbers, whose programs are therefore running too.
- No fence is needed. A slot's word holds 32 bits of state together with its own ready flag, is
  written once, and is read whole. An earlier kernel clears the words and the counter.
"""

from __future__ import annotations

from collections.abc import Sequence

import torch

from truefold.compat.kernel import KernelSource, Param
from truefold.kernelgen.emit.addressing import Addresser
from truefold.kernelgen.emit.folding import Folder
from truefold.kernelgen.emit.prefixes import Scanner
from truefold.kernelgen.emit.triton_writer import Shape
from truefold.kernelgen.ir import monoids
from truefold.kernelgen.ir.computation import ITEM_BYTES
from truefold.kernelgen.ir.expression import Node, apply, bitcast, cast, const, where
from truefold.kernelgen.ir.monoids import Reduction, State
from truefold.kernelgen.ir.opcodes import Op
from truefold.kernelgen.ir.scans import in_order

WORD_BYTES = 8
# The counter has a cache line to itself, and the slots follow.
HEADER_WORDS = 16
CLEARED_AT_ONCE = 1024
CLEAR = KernelSource(
    "clear_slots",
    f"""\
@triton.jit
def clear_slots(words, count):
    word = tl.program_id(0).to(tl.int64) * {CLEARED_AT_ONCE} + tl.arange(0, {CLEARED_AT_ONCE})
    tl.store(words + word, tl.zeros([{CLEARED_AT_ONCE}], tl.int64), mask=word < count)
""",
    (Param("words", "*i64", divisible_by_16=True), Param("count", "i64")),
    leads=True,
)

_READY = 1 << 32


def words_of(fields: Sequence[Node]) -> int:
    """How many words a slot has for these fields."""
    return sum(2 if ITEM_BYTES[each.dtype] == 8 else 1 for each in fields)


class LookBack:
    """Takes a program's row and split, and then writes a `carry_in` for each scan."""

    def __init__(self, at: Addresser, folder: Folder) -> None:
        self._at, self._writer, self._folder = at, at.writer, folder
        # A slot to each thread. With fewer, two warps would poll copies of one, and might disagree
        # on when to leave a loop that has barriers.
        self._window = Shape(lanes=32 * at.tile.warps)
        self._words = at.pointer(("partial", 0), "words", torch.int64, aligned=True)
        self._sections = 0
        taken = f'tl.atomic_add({self._words}, 1, sem="relaxed")'
        self._ticket = cast(self._writer.let("ticket", taken, torch.int64, Shape()), at.index_dtype)
        self.split = self._ticket = self._writer.keep("slot", self._ticket)
        if at.spec.kept:
            splits = at.argument(("splits",), "splits")
            at.move_to(apply(Op.QUOTIENT, self._ticket, splits))
            self.split = self._writer.keep("split", apply(Op.REST, self._ticket, splits))

    def carry_in(self, reduction: Reduction, total: State) -> State:
        """The state of all the splits before this one, whose own is `total`."""
        keep, size = self._writer.keep, self._window.lanes
        sections = [self._section() for _ in range(words_of(total))]
        place = keep("place", apply(Op.REST, self.split, size))
        closes = keep("closes", place.eq(size - 1))
        self._publish(sections, total, ~closes)
        back = keep("back", place + 1 - self._at.arange(self._window))
        needed = keep("needed", (back > 0) & (back <= self.split))
        found = _unpacked(self._wait(sections, self._ticket - back, needed), total)
        pairs = zip(found, reduction.identity, strict=True)
        carry = self._fold(reduction, tuple(where(needed, *pair) for pair in pairs))
        self._publish(sections, in_order(reduction)(carry, total), closes)
        return carry

    def _section(self) -> str:
        """A pointer to one more word of every slot."""
        start = self._at.argument(("slots",), "slots") * self._sections + HEADER_WORDS
        self._sections += 1
        section = self._writer.fresh("section")
        self._writer.line(f"{section} = {self._words} + {self._writer.tensor(start)}")
        return section

    def _publish(self, sections: Sequence[str], state: State, only_if: Node) -> None:
        # Atomic, since the memory model leaves a plain store undefined where it races with a load.
        for section, word in zip(sections, _packed(state), strict=True):
            slot, value, mask = self._writer.texts([self._ticket, word, only_if])
            self._writer.line(f'tl.atomic_xchg({section} + {slot}, {value}, {mask}, sem="relaxed")')

    def _wait(self, sections: Sequence[str], slots: Node, needed: Node) -> list[Node]:
        """The `needed` slots' words. Only those that are still missing are polled again."""
        at, writer, shape = self._at, self._writer, self._window
        offsets = writer.text(writer.keep("earlier", slots))
        words = [at.broadcast("word", cast(~needed, torch.int64), shape) for _ in sections]
        waiting = at.broadcast("waiting", const(1, torch.int32), Shape())
        with writer.loop_while(waiting):
            polled, missing = [], const(False, torch.bool)
            for section, word in zip(sections, words, strict=True):
                mask, other = writer.texts([word.eq(0), word])
                load = f"tl.load({section} + {offsets}, {mask}, {other}, volatile=True)"
                polled.append(writer.let("polled", load, torch.int64, shape))
                missing |= polled[-1].eq(0)
            count = self._fold(monoids.total(torch.int32), (cast(missing, torch.int32),))
            self._folder.update([*words, waiting], [*polled, *count])
        return words

    def _fold(self, reduction: Reduction, state: State) -> State:
        lanes = self._window.lanes
        if reduction.combine or reduction.fold:
            return self._folder.across_lanes(reduction, [(lanes, [state])], True, None)
        return Scanner(self._at, self._folder, lanes).total(reduction, [state])


def _packed(state: State) -> list[Node]:
    halves = []
    for value in state:
        if ITEM_BYTES[value.dtype] == 8:
            bits = bitcast(value, torch.int64)
            halves += [bits, apply(Op.SHIFT_RIGHT, bits, 32)]
        else:
            halves.append(
                cast(bitcast(value, torch.int32) if value.is_float else value, torch.int64)
            )
    return [(half & (_READY - 1)) | _READY for half in halves]


def _unpacked(words: Sequence[Node], like: State) -> State:
    rest, state = iter(words), []
    for dtype in (each.dtype for each in like):
        if ITEM_BYTES[dtype] == 8:
            bits = (next(rest) & (_READY - 1)) | apply(Op.SHIFT_LEFT, next(rest), 32)
        else:
            bits = cast(next(rest), torch.int32)
        state.append(bitcast(bits, dtype) if dtype.is_floating_point else cast(bits, dtype))
    return tuple(state)
