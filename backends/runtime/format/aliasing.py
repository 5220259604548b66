"""Tensors that share memory, stored once and still shared when they come back."""

from __future__ import annotations

from collections.abc import Iterable, Iterator, Mapping
from typing import Any

import torch

from truefold.backends.runtime.errors import brief, natural, text
from truefold.backends.runtime.format import weights

# How to get a tensor from the stored ones: a name, and perhaps a view of its bytes.
Reference = dict[str, Any]


def pack(named: Mapping[str, torch.Tensor]) -> tuple[dict[str, torch.Tensor], dict[str, Reference]]:
    """Contiguous tensors that do not overlap, and a reference into them for each of `named`."""
    tensors = {name: _plain(name, tensor) for name, tensor in named.items()}
    order = {name: index for index, name in enumerate(tensors)}
    stored: dict[str, torch.Tensor] = {}
    references: dict[str, Reference] = {}
    for group in _overlapping(tensors):
        members = {name: tensors[name] for name in sorted(group, key=order.__getitem__)}
        home, block, start = _block(members)
        stored[home] = block
        for name, tensor in members.items():
            references[name] = {"$tensor": home}
            if start is not None and _geometry(tensor) != _geometry(block):
                references[name] |= {
                    "dtype": dtype_name(tensor.dtype),
                    "size": list(tensor.shape),
                    "stride": list(tensor.stride()),
                    "offset": (_span(tensor)[0] - start) // tensor.element_size(),
                }
    return dict(sorted(stored.items(), key=lambda item: order[item[0]])), references


def unpack(reference: Reference, stored: Mapping[str, torch.Tensor]) -> torch.Tensor:
    """The tensor that `reference` stands for."""
    block = stored[text(reference["$tensor"])]
    if len(reference) == 1:
        return block
    dtype, offset = dtype_named(reference["dtype"]), natural(reference["offset"])
    size, stride = ([natural(n) for n in reference[key]] for key in ("size", "stride"))
    last = offset + sum((n - 1) * step for n, step in zip(size, stride, strict=True))
    if 0 not in size and (last + 1) * dtype.itemsize > block.nbytes:
        raise ValueError(f"a view reaches past the end of {brief(reference['$tensor'])}")
    try:
        flat = block.reshape(-1).view(torch.uint8)
        flat = flat[: len(flat) - len(flat) % dtype.itemsize].view(dtype)
        return flat.as_strided(size, stride, flat.storage_offset() + offset)
    except RuntimeError as error:
        raise ValueError(error) from error


def snapshot(named: Mapping[str, torch.Tensor]) -> dict[str, torch.Tensor]:
    """Copies of `named` that share memory with each other as the originals do."""
    stored, references = pack(named)
    with torch.inference_mode(False):
        copies = {name: tensor.clone() for name, tensor in stored.items()}
        return {name: unpack(references[name], copies) for name in named}


def may_overlap(a: torch.Tensor, b: torch.Tensor) -> bool:
    """Whether the stretches of memory that two tensors span have a byte in common."""
    (a_start, a_end), (b_start, b_end) = _span(a), _span(b)
    distance = b.untyped_storage().data_ptr() - a.untyped_storage().data_ptr()
    shared = min(a_end, b_end + distance) - max(a_start, b_start + distance)
    return a.device == b.device and shared > 0


def holding(stored: Mapping[str, torch.Tensor], tensors: Iterable[torch.Tensor]) -> list[str]:
    """The names of the `stored` tensors, as `pack` gave them, that one of `tensors` lies in."""
    by_storage: dict[int, list[torch.Tensor]] = {}
    for tensor in tensors:
        by_storage.setdefault(tensor.untyped_storage().data_ptr(), []).append(tensor)
    return [
        name
        for name, block in stored.items()
        if any(
            may_overlap(block, x) for x in by_storage.get(block.untyped_storage().data_ptr(), ())
        )
    ]


def as_bytes(tensor: torch.Tensor) -> torch.Tensor:
    """The bytes of its elements, in order."""
    return tensor.detach().contiguous().as_strided((tensor.numel(),), (1,)).view(torch.uint8)


def is_zero(tensor: torch.Tensor) -> bool:
    """Whether every bit is zero, which -0.0's are not."""
    return not as_bytes(tensor).any()


def dtype_name(dtype: torch.dtype) -> str:
    return str(dtype).removeprefix("torch.")


def dtype_named(name: object) -> torch.dtype:
    # `vars`, since `getattr` would import whichever of torch's lazy modules a file names.
    dtype = vars(torch).get(text(name))
    if not isinstance(dtype, torch.dtype) or dtype_name(dtype).startswith(("qint", "quint")):
        raise ValueError(f"{brief(name)} is not a dtype")
    return dtype


def _plain(name: str, tensor: torch.Tensor) -> torch.Tensor:
    ordinary = type(tensor) in (torch.Tensor, torch.nn.Parameter) and not tensor.is_nested
    if not ordinary or tensor.layout != torch.strided or tensor.is_quantized or tensor.is_meta:
        raise TypeError(
            f"{name!r} cannot be stored: it is a {type(tensor).__name__} of {tensor.dtype} and "
            f"{tensor.layout} on {tensor.device}, and only plain dense tensors with data can be"
        )
    return tensor.detach().resolve_conj().resolve_neg()


def _geometry(tensor: torch.Tensor) -> tuple[object, ...]:
    return tensor.storage_offset(), tensor.dtype, tensor.shape, tensor.stride()


def _span(tensor: torch.Tensor) -> tuple[int, int]:
    """The bytes of its storage from its first element to the end of its last."""
    start = int(tensor.storage_offset())
    reach = sum((n - 1) * step for n, step in zip(tensor.shape, tensor.stride(), strict=True))
    end = start + reach + 1 if tensor.numel() else start
    return start * tensor.element_size(), end * tensor.element_size()


def _overlapping(tensors: Mapping[str, torch.Tensor]) -> Iterator[list[str]]:
    by_storage: dict[object, list[str]] = {}
    for name, tensor in tensors.items():
        storage = (tensor.device, tensor.untyped_storage().data_ptr())
        by_storage.setdefault(storage if tensor.numel() else name, []).append(name)
    for names in by_storage.values():
        group: list[str] = []
        reached = 0
        for name in sorted(names, key=lambda name: _span(tensors[name])):
            start, end = _span(tensors[name])
            if group and start >= reached:
                yield group
                group = []
            group.append(name)
            reached = max(reached, end)
        yield group


def _block(members: Mapping[str, torch.Tensor]) -> tuple[str, torch.Tensor, int | None]:
    """A name and a tensor that holds all `members`, and the byte of their storage where it starts.

    That is None where the members are all one tensor, which has been compacted.
    """
    spans = [_span(tensor) for tensor in members.values()]
    start, end = min(span[0] for span in spans), max(span[1] for span in spans)
    start -= start % max(tensor.element_size() for tensor in members.values())
    for name, tensor in members.items():
        storable = tensor.dtype in weights.DTYPE_CODES and tensor.is_contiguous()
        if storable and _span(tensor) == (start, end):
            return name, tensor, start
    name, first = next(iter(members.items()))
    alone = len({_geometry(tensor) for tensor in members.values()}) == 1
    if alone and first.nbytes < end - start and first.dtype in weights.DTYPE_CODES:
        return name, first.contiguous(), None
    raw = torch.empty(0, dtype=torch.uint8, device=first.device)
    return name, raw.set_(first.untyped_storage(), start, (end - start,), (1,)), start
