"""One pass as a CUDA graph: the buffers that its inputs go to, and how its outputs get out."""

from __future__ import annotations

import weakref
from collections.abc import Callable, Collection, Iterable
from typing import Any, NamedTuple

import torch
from torch import Tensor

from truefold.backends.compiler.jit.writer import copy_into
from truefold.backends.runtime.fusion.cuda_graphs import storage_address
from truefold.compat.torch_internals.graphs import buffers

# An input's number, and its offset in its storage.
_Source = tuple[int, int]


class Operands:
    """The inputs of a pass that is about to be recorded.

    Attributes:
        addresses: For each input that is read where it lies, where that is.
        copies: For each other tensor on `device`, the buffer that it is copied to.
        numbers: The ints, which a recording holds as they were.
    """

    def __init__(self, inputs: list[Any], in_place: Collection[int], device: torch.device) -> None:
        tensors = {
            i: x for i, x in enumerate(inputs) if isinstance(x, Tensor) and x.device == device
        }
        self.addresses = {index: inputs[index].data_ptr() for index in in_place}
        with torch.inference_mode(False):
            self.copies = {
                index: torch.empty_strided(x.shape, x.stride(), dtype=x.dtype, device=device)
                for index, x in tensors.items()
                if index not in self.addresses
            }
        self.numbers = {i: x for i, x in enumerate(inputs) if not isinstance(x, Tensor)}
        self._values = [self.copies.get(index, x) for index, x in enumerate(inputs)]
        self._sources: weakref.WeakKeyDictionary[torch.UntypedStorage, _Source]
        self._sources, self.device = weakref.WeakKeyDictionary(), device

    def take(self, stand_in: Callable[[Any], Any] = lambda value: value) -> list[Any]:
        """What to record the pass with. It is given once, so that no tensor is kept alive here."""
        values, self._values = list(map(stand_in, self._values)), []
        for index, x in enumerate(values):
            if isinstance(x, Tensor):
                self._sources.setdefault(x.untyped_storage(), (index, int(x.storage_offset())))
        return values

    def source_of(self, output: Tensor) -> _Source | None:
        """The input that `output` views. Addresses cannot tell, since a freed input's is reused."""
        return self._sources.get(output.untyped_storage())


class _View(NamedTuple):
    """An output, in the storage at `address`, which may be an input's."""

    address: int
    source: _Source | None
    sizes: tuple[int, ...]
    strides: tuple[int, ...]
    offset: int
    dtype: torch.dtype


class Recording:
    """A graph with its operands. It owns none of its outputs' memory, which is its pool's.

    Args:
        results: How many of the `outputs` are copied out after a replay. The rest are lent.

    Attributes:
        lent: For each storage that it lends, a flat tensor over it.
    """

    def __init__(self, graph: Any, operands: Operands, outputs: list[Any], results: int) -> None:
        self.graph, self._operands, self._results = graph, operands, results
        self._view = buffers.viewer()
        self._copied: dict[int, Tensor] = {}
        self.lent: dict[int, Tensor] = {}
        self._outputs: list[Any] = []
        for index, x in enumerate(outputs):
            if isinstance(x, Tensor) and x.device == operands.device:
                address, blocks = storage_address(x), self._copied if index < results else self.lent
                if (source := operands.source_of(x)) is None:
                    with torch.inference_mode(False):
                        blocks.setdefault(address, buffers.borrowed(x))
                x = _View(
                    address, source, tuple(x.shape), x.stride(), int(x.storage_offset()), x.dtype
                )
            self._outputs.append(x)
        self._storages = [block.untyped_storage() for block in self.lent.values()]
        self._idle = sum(map(buffers.users_of, self._storages))

    def is_lent(self) -> bool:
        """Whether anything still holds a tensor that a replay has lent."""
        return sum(map(buffers.users_of, self._storages)) > self._idle

    def accepts(self, inputs: list[Any]) -> bool:
        operands = self._operands
        return all(inputs[i].data_ptr() == at for i, at in operands.addresses.items()) and all(
            inputs[i] == number for i, number in operands.numbers.items()
        )

    def replay(self, inputs: list[Any]) -> list[Any]:
        """The outputs for `inputs`, which it empties. The host makes them while the graph runs."""
        for index, buffer in self._operands.copies.items():
            copy_into(buffer, inputs[index])
        self.graph.replay()
        copies = dict(zip(self._copied, _cloned(self._copied.values()), strict=True))
        outputs = [
            self._tensor(x, copies if index < self._results else self.lent, inputs)
            if isinstance(x, _View)
            else x
            for index, x in enumerate(self._outputs)
        ]
        inputs.clear()
        return outputs

    def _tensor(self, view: _View, blocks: dict[int, Tensor], inputs: list[Any]) -> Tensor:
        address, source, sizes, strides, offset, dtype = view
        if source is None:
            block = blocks[address]
            return self._view(
                block if block.dtype is dtype else block.view(dtype), sizes, strides, offset
            )
        index, start = source
        given: Tensor = inputs[index]
        if given.shape == sizes and given.stride() == strides and offset == start:
            return given
        # A view of torch's own, so that autograd notices if the input is changed before it is read.
        return given.as_strided(sizes, strides, given.storage_offset() + offset - start)


def _cloned(blocks: Iterable[Tensor]) -> list[Tensor]:
    """In one launch for each type."""
    pairs = [(torch.empty_like(block), block) for block in blocks]
    for dtype in {block.dtype for _, block in pairs}:
        buffers.copy_all(*zip(*(pair for pair in pairs if pair[1].dtype is dtype), strict=True))
    return [copy for copy, _ in pairs]
