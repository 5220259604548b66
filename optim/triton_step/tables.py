"""The tables in device memory through which one launch reaches many tensors.

A launch's own table describes its tensors, and is sent once. The live table holds what may change
at every step: each group's hyperparameters, then each gradient's address. Both are 64-bit words.
A table is never rewritten, only replaced, so a queued or captured launch keeps what it was given.
"""

from __future__ import annotations

import struct
from array import array
from collections.abc import Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from truefold.compat.torch_internals import optimizer as internals
from truefold.optim.engine import capture, layout
from truefold.optim.engine.operands import Entry, Slots
from truefold.optim.options import SCALARS, Hyperparameters

# What has strides. `element` is the number from which an element's random bits are made.
OPERANDS = ("param", "grad", "exp_avg", "exp_avg_sq", "max_exp_avg_sq", "compensation", "element")

# In place of a gradient's address. Zero is taken: it is the address of an empty tensor.
NO_GRADIENT = -1

# A value and an address for each scalar, of which the address wins unless it is 0; two flags.
_GROUP = struct.Struct("dq" * len(SCALARS) + "qq")
GROUP_WORDS = _GROUP.size // 8


class Row(NamedTuple):
    """The words that describe one tensor. The first six are addresses, or 0 where there is none.

    Attributes:
        grad: Which word of the live table holds the gradient's address.
        dense: Whether the operands are unbroken runs of memory in one order.
        dims: Which word of this table starts the tensor's `rank` dimensions, innermost first.
        key: What its random bits are made from.
        origin: The number of its first element, for those bits.
    """

    param: int = 0
    step: int = 0
    exp_avg: int = 0
    exp_avg_sq: int = 0
    max_exp_avg_sq: int = 0
    compensation: int = 0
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


assert Row._fields[:6] == Entry._fields[:6]


class Item(NamedTuple):
    """A tensor to put in a table.

    Attributes:
        row: Its row, less the addresses and what follows from `dims`.
        operands: Which of `OPERANDS` the strides in `dims` belong to.
        slots: Where its addresses are found; none if the kernel reads only the gradient.
    """

    row: Row
    dims: tuple[layout.Dim, ...]
    operands: tuple[str, ...]
    slots: Slots = ()


class Table:
    """One launch's tensors, cut into chunks of one program each.

    A dimension is written as a period, the count of elements inside it, and a jump for each
    operand: how much further it is, after each period, than the inner dimensions would have
    gone. So the offset of element `i` is the sum of `i // period * jump`, with no remainders.
    """

    def __init__(self, items: Sequence[Item], chunk: int, device: torch.device) -> None:
        self._device = device
        self._slots = [item.slots for item in items]
        self._words, dims, owners = array("q"), array("q"), array("i")
        for index, item in enumerate(items):
            numel = 1
            start = len(items) * len(Row._fields) + len(dims)
            reached = dict.fromkeys(OPERANDS, 0)
            for size, strides in item.dims:
                stride = dict.fromkeys(OPERANDS, 0) | dict(zip(item.operands, strides, strict=True))
                dims.extend([numel, *(stride[name] - reached[name] for name in OPERANDS)])
                reached = {name: size * stride[name] for name in OPERANDS}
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
            self._words.extend(row)
            owners += array("i", [index]) * programs
        self._words += dims
        self.programs = len(owners)
        self._owners = capture.upload(owners.tobytes(), device)
        # Programs count themselves off here, and the last one puts the zero back.
        self._tickets = capture.upload(bytes(4 * len(items)), device)

    def point_at(self, addresses: Sequence[int]) -> None:
        """Sends the rows, with each slot's address taken from `addresses`."""
        width = len(Row._fields)
        for field, slots in enumerate(zip(*self._slots, strict=True)):
            column = array("q", [0 if slot is None else addresses[slot] for slot in slots])
            self._words[field : len(column) * width : width] = column
        self._rows = capture.upload(self._words.tobytes(), self._device)

    def arguments(self) -> tuple[int, int, int]:
        """The kernels' `rows`, `owners` and `tickets`."""
        return self._rows.data_ptr(), self._owners.data_ptr(), self._tickets.data_ptr()


class LiveTable:
    """One device's live table, sent again only when it differs."""

    def __init__(self, device: torch.device) -> None:
        self._device = device
        self._data = b""
        self._held: list[Tensor] = []
        self.address = 0

    def refresh(self, groups: Sequence[Hyperparameters], grad_addresses: bytes) -> None:
        """Brings the table up to date. Tensors among `groups` go in by address."""
        self._held = []
        records = []
        for group in groups:
            words: list[float] = []
            for value in group[: len(SCALARS)]:
                words += (0.0, self.refer_to(value)) if isinstance(value, Tensor) else (value, 0)
            records.append(_GROUP.pack(*words, group.maximize, group.decoupled))
        data = b"".join([*records, grad_addresses])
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
