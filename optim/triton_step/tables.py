"""The tables in device memory through which one launch reaches many tensors.

A launch's own table describes its tensors, and is sent once. The live table holds what may change
at every step: each gradient's address, then each group's options. Both are 64-bit words.
A table is never rewritten, only replaced, so a queued or captured launch keeps what it was given.
"""

from __future__ import annotations

import struct
from array import array
from collections.abc import Sequence
from itertools import accumulate
from typing import NamedTuple

import torch
from torch import Tensor

from truefold.compat.torch_internals import optimizer as internals
from truefold.optim.engine import capture, layout
from truefold.optim.engine.operands import Slots, Structure
from truefold.optim.options import GroupValues

# In place of a gradient's address. Zero is taken: it is the address of an empty tensor.
NO_GRADIENT = -1


class Row(NamedTuple):
    """The words that describe one tensor. Its addresses follow them.

    Attributes:
        grad: Which word of the live table holds the gradient's address.
        dense: Whether the operands are unbroken runs of memory in one order.
        dims: Which word of this table starts the tensor's `rank` dimensions, innermost first.
        group: Which word of the live table starts its group's record.
        key: What its random bits are made from.
        origin: The number of its first element, for those bits.
        direction: Where it starts in the scratch of a matrix stage, in bytes.
        lr_scale: The bits of an fp64.
    """

    grad: int = 0
    first_program: int = 0
    programs: int = 0
    numel: int = 0
    dense: int = 0
    dims: int = 0
    rank: int = 0
    group: int = 0
    clips: int = 0
    key: int = 0
    origin: int = 0
    direction: int = 0
    lr_scale: int = 0


class Columns(NamedTuple):
    """What a kernel finds in its table for each tensor, besides a `Row`.

    Attributes:
        addressed: The tensors whose addresses follow the row; 0 for one that it lacks.
        strided: What has strides. "element" is the number that random bits are made from.
    """

    addressed: tuple[str, ...]
    strided: tuple[str, ...]

    @property
    def row_words(self) -> int:
        """The length of a row, with its addresses."""
        return len(Row._fields) + len(self.addressed)

    @property
    def dim_words(self) -> int:
        """The length of a dimension's record. Any but a multiple of 8 costs a kernel registers."""
        return (len(self.strided) + 8) // 8 * 8

    def word(self, name: str) -> int:
        """Which word of a row holds the address of `name`."""
        return len(Row._fields) + self.addressed.index(name)


class Item(NamedTuple):
    """A tensor to put in a table.

    Attributes:
        row: Its row, less what follows from `dims`.
        operands: What the strides in `dims` belong to.
        slots: Where its addresses are found.
    """

    row: Row
    dims: tuple[layout.Dim, ...]
    operands: tuple[str, ...]
    slots: Slots


class Table:
    """One launch's tensors, cut into chunks of one program each.

    A dimension is written as a period, the count of elements inside it, and a jump for each
    operand: how much further it is, after each period, than the inner dimensions would have
    gone. So the offset of element `i` is the sum of `i // period * jump`, with no remainders.
    """

    def __init__(
        self, items: Sequence[Item], columns: Columns, chunk: int, device: torch.device
    ) -> None:
        self._device, self._columns, names = device, columns, columns.strided
        self._slots = [item.slots for item in items]
        self._words, dims, owners = array("q"), array("q"), array("i")
        for index, item in enumerate(items):
            numel = 1
            start = len(items) * columns.row_words + len(dims)
            reached = dict.fromkeys(names, 0)
            for size, strides in item.dims:
                stride = dict.fromkeys(names, 0) | dict(zip(item.operands, strides, strict=True))
                dims.extend([numel, *(stride[name] - reached[name] for name in names)])
                dims.extend([0] * (columns.dim_words - 1 - len(names)))
                reached = {name: size * stride[name] for name in names}
                numel *= size
            # An empty tensor gets a program too, which advances its step count.
            programs = max(1, -(-numel // chunk))
            row = item.row._replace(
                first_program=len(owners),
                programs=programs,
                numel=numel,
                dense=layout.is_dense(item.dims),
                dims=start,
                rank=len(item.dims),
            )
            self._words.extend([*row, *[0] * len(columns.addressed)])
            owners += array("i", [index]) * programs
        self._words += dims
        self.programs = len(owners)
        self._owners = capture.upload(owners.tobytes(), device)
        # Programs count themselves off here, and the last one puts the zero back.
        self._tickets = capture.upload(bytes(4 * len(items)), device)

    def point_at(self, addresses: Sequence[int]) -> None:
        """Sends the rows, with each slot's address taken from `addresses`."""
        width = self._columns.row_words
        for name in self._columns.addressed:
            column = array("q", [addresses[own[name]] if name in own else 0 for own in self._slots])
            self._words[self._columns.word(name) : len(column) * width : width] = column
        self._rows = capture.upload(self._words.tobytes(), self._device)

    def arguments(self) -> tuple[int, int, int]:
        """The kernels' `rows`, `owners` and `tickets`."""
        return self._rows.data_ptr(), self._owners.data_ptr(), self._tickets.data_ptr()


class LiveTable:
    """One device's live table, sent again only when it differs.

    A group's record has a value and an address for each of its rule's scalars, of which the
    address wins unless it is 0, and then a word for each switch.

    Attributes:
        group_starts: The first word of each group's record.
    """

    def __init__(self, device: torch.device, structure: Structure) -> None:
        rules = [config.rule for config in structure.configs]
        records = ["dq" * len(rule.scalars) + "q" * len(rule.switches) for rule in rules]
        self.group_starts = list(accumulate(map(len, records), initial=len(structure.positions)))
        self._pack = struct.Struct("".join(records)).pack
        self._device = device
        self._data = b""
        self._held: list[Tensor] = []
        self.address = 0

    def refresh(self, groups: Sequence[GroupValues], grad_addresses: bytes) -> None:
        """Brings the table up to date. Tensors among `groups` go in by address."""
        self._held = []
        words: list[float] = []
        for group in groups:
            for value in group.scalars:
                words += (0.0, self.refer_to(value)) if isinstance(value, Tensor) else (value, 0)
            words += group.switches
        data = grad_addresses + self._pack(*words)
        if data != self._data:
            self._memory = capture.upload(data, self._device)
            self._data, self.address = data, self._memory.data_ptr()

    def refer_to(self, value: Tensor | None) -> int:
        """A one-element tensor as the kernels' `scalar` takes it, valid until the next refresh."""
        if value is None:
            return 0
        if not internals.is_ordinary(value):
            # A wrapper has no address, and only it knows what its value is.
            value = torch.tensor(value.item(), dtype=torch.float64, device="cpu")
        if value.device != self._device or value.dtype not in (torch.float32, torch.float64):
            value = capture.moved(value, self._device, torch.float64)
        self._held.append(value)
        return tagged_address(value)


def tagged_address(value: Tensor) -> int:
    """The address of an fp32 tensor, or one more than that of an fp64 tensor."""
    return value.data_ptr() + (value.dtype == torch.float64)
