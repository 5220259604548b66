"""The safetensors format, streamed out and read in place.

The safetensors package reads only whole files and writes through a second copy in memory,
and these weights are an entry of a zip that may be most of the machine's memory.
"""

from __future__ import annotations

import ctypes
import json
import math
import struct
from collections.abc import Iterator, Mapping
from typing import Any, NamedTuple

import torch

from truefold.backends.runtime.errors import FormatError, brief, natural, reading

DTYPE_CODES: dict[torch.dtype, str] = {
    getattr(torch, name): code
    for name, code in {
        "bool": "BOOL",
        "uint8": "U8",
        "int8": "I8",
        "uint16": "U16",
        "int16": "I16",
        "uint32": "U32",
        "int32": "I32",
        "uint64": "U64",
        "int64": "I64",
        "float8_e4m3fn": "F8_E4M3",
        "float8_e5m2": "F8_E5M2",
        "float16": "F16",
        "bfloat16": "BF16",
        "float32": "F32",
        "float64": "F64",
    }.items()
    if hasattr(torch, name)
}
_DTYPES = {code: dtype for dtype, code in DTYPE_CODES.items()}

MAX_HEADER_BYTES = 16 << 20
_ALIGNMENT = 64
_PIECE_BYTES = 16 << 20
_LENGTH = struct.Struct("<Q")


class Slot(NamedTuple):
    """Where a tensor lies, from the start of the entry."""

    dtype: torch.dtype
    shape: list[int]
    start: int


def serialize(tensors: Mapping[str, torch.Tensor]) -> Iterator[bytes]:
    """The file, piece by piece. The tensors are contiguous, and on any device."""
    # The format allows no padding, so alignment comes from the order.
    names = sorted(tensors, key=lambda name: -math.gcd(tensors[name].nbytes, _ALIGNMENT))
    table, position = {}, 0
    for name in names:
        tensor = tensors[name]
        table[name] = {
            "dtype": DTYPE_CODES[tensor.dtype],
            "shape": list(tensor.shape),
            "data_offsets": [position, position + tensor.nbytes],
        }
        position += tensor.nbytes
    header = json.dumps(table, separators=(",", ":")).encode()
    header += b" " * (-(_LENGTH.size + len(header)) % _ALIGNMENT)
    _check_header_length(len(header))
    yield _LENGTH.pack(len(header)) + header
    for name in names:
        if not tensors[name].numel():
            continue
        raw = tensors[name].as_strided((tensors[name].numel(),), (1,)).view(torch.uint8)
        for piece in raw.split(_PIECE_BYTES):
            piece = piece.cpu()
            yield ctypes.string_at(piece.data_ptr(), len(piece))


def parse_header(head: memoryview, size: int) -> dict[str, Slot]:
    """The tensors of a file of `size` bytes that begins with `head`."""
    with reading("the header of the weights"):
        if len(head) < _LENGTH.size:
            raise ValueError("it is cut short")
        (length,) = _LENGTH.unpack_from(head)
        _check_header_length(length)
        data = _LENGTH.size + length
        table: dict[str, Any] = json.loads(bytes(head[_LENGTH.size : data]))
        table.pop("__metadata__", None)
        slots, position = {}, 0
        for name, entry in sorted(table.items(), key=lambda item: item[1]["data_offsets"]):
            if entry["dtype"] not in _DTYPES:
                raise ValueError(f"{brief(name)} has the unknown dtype {brief(entry['dtype'])}")
            dtype, shape = _DTYPES[entry["dtype"]], [natural(n) for n in entry["shape"]]
            if len(shape) > 64 or math.prod(filter(None, shape)) >= 2**60:
                raise ValueError(f"{brief(name)} has the shape {brief(shape)}")
            end = position + math.prod(shape) * dtype.itemsize
            if entry["data_offsets"] != [position, end]:
                raise ValueError(f"{brief(name)} should lie at bytes {position} to {end}")
            slots[name] = Slot(dtype, shape, data + position)
            position = end
        if data + position != size:
            raise ValueError(f"it accounts for {data + position} bytes of {size}")
        return slots


def deserialize(memory: memoryview) -> dict[str, torch.Tensor]:
    """The tensors of a whole file. They use `memory`, which must be writable, and keep it alive."""
    tensors = {}
    for name, (dtype, shape, start) in parse_header(memory, len(memory)).items():
        if not (count := math.prod(shape)):
            tensors[name] = torch.empty(shape, dtype=dtype, device="cpu")
            continue
        raw = torch.frombuffer(
            memory, dtype=torch.uint8, count=count * dtype.itemsize, offset=start
        )
        if raw.data_ptr() % dtype.itemsize:
            raw = raw.clone()
        tensors[name] = raw.view(dtype).view(shape)
    return tensors


def _check_header_length(length: int) -> None:
    if length > MAX_HEADER_BYTES:
        raise FormatError(
            f"the header of the weights has {length} bytes, over the limit of {MAX_HEADER_BYTES}"
        )
