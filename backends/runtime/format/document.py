"""A processed module as JSON, with its tensors and its byte strings set beside it."""

from __future__ import annotations

import contextlib
import dataclasses
import json
import math
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import torch

from truefold.backends.runtime.errors import FormatError, brief, natural, reading, text
from truefold.backends.runtime.format import aliasing

Path = tuple[object, ...]

# Parsed, a value takes up to 200 bytes. Linked, a step takes 2,500 for a moment.
MAX_VALUES = 1 << 22
MAX_STEPS = 1 << 17

_ANNEX = "$annex"


@dataclass(frozen=True)
class Document:
    """JSON `text` that refers to `tensors`, which do not overlap, and to `blobs`.

    Attributes:
        annex: More such JSON, or nothing: what a module keeps that is not its backend's.
        zeros: The names of the tensors that are all zeros, and are neither stored nor copied.
    """

    text: bytes
    tensors: dict[str, torch.Tensor]
    blobs: list[bytes]
    annex: bytes = b""
    zeros: frozenset[str] = frozenset()

    def to(self, device: torch.device) -> Document:
        """The same, with its tensors on `device`."""
        if device.type == "cuda":
            _reserve([t for t in self.tensors.values() if t.device != device], device)
        # A buffer made in inference mode could not be updated outside it.
        with torch.inference_mode(False):
            tensors = {
                name: torch.zeros_like(tensor, device=device)
                if name in self.zeros and tensor.device != device
                else tensor.to(device, copy=tensor.is_inference())
                for name, tensor in self.tensors.items()
            }
        return dataclasses.replace(self, tensors=tensors)


def _reserve(tensors: list[torch.Tensor], device: torch.device) -> None:
    """Leaves one block in torch's cache, to be cut into `tensors`.

    Each would otherwise be rounded up by what is left of a block of its own, up to a megabyte.
    """
    large = sum(-(-t.nbytes // 512) * 512 for t in tensors if t.nbytes > 1 << 20)
    with contextlib.suppress(torch.cuda.OutOfMemoryError):
        torch.empty(large, dtype=torch.uint8, device=device)


def encode(processed: Any, annex: Any = None) -> Document:
    """`processed`, a nest of dicts, lists, tuples, JSON's scalars, tensors and bytes.

    Raises:
        TypeError: It holds anything else. The message says where.
    """
    walk = _Walk()
    value = walk.encode(processed, ())
    more = walk.encode(annex, (_ANNEX,))
    stored, references = aliasing.pack(walk.tensors)
    for name, placeholder in walk.placeholders.items():
        placeholder.update(references[name])
    return Document(_dump(value), stored, list(walk.blobs), _dump(more) if annex else b"")


def _dump(value: Any) -> bytes:
    return json.dumps(value, separators=(",", ":")).encode()


def decode(document: Document) -> Any:
    """The inverse of `encode`. The result uses the document's tensors, without copying them."""
    return _parse(document.text, document, "the program")


def decode_annex(document: Document) -> Any:
    return _parse(document.annex or b"{}", document, "the annex")


def _parse(source: bytes, document: Document, what: str) -> Any:
    # Every value but the first follows one of these. Those inside strings count too.
    if (values := sum(map(source.count, (b"[", b"{", b",")))) > MAX_VALUES:
        raise FormatError(f"{what} has {values} JSON values, over the limit of {MAX_VALUES}")
    steps = 0
    tags: dict[str, Callable[[dict[str, Any]], Any]] = {
        "$tensor": lambda tagged: aliasing.unpack(tagged, document.tensors),
        "$blob": lambda tagged: document.blobs[natural(tagged["$blob"])],
        "$float": lambda tagged: float(text(tagged["$float"])),
        "$tuple": lambda tagged: tuple(tagged["$tuple"]),
        "$dict": lambda tagged: dict(tagged["$dict"]),
    }

    def revive(mapping: dict[str, Any]) -> Any:
        nonlocal steps
        for key in mapping:
            if key in tags:
                return tags[key](mapping)
        if "steps" in mapping and (steps := steps + _block_size(mapping)) > MAX_STEPS:
            raise FormatError(f"{what} has more steps than the limit of {MAX_STEPS}")
        return mapping

    with reading(what), torch.inference_mode(False):
        return json.loads(source, object_hook=revive)


def _block_size(mapping: dict[str, Any]) -> int:
    """A block's steps and inputs. Another backend may use the same keys for something else."""
    steps, inputs = mapping["steps"], mapping.get("inputs")
    return len(steps) + max(inputs, 0) if isinstance(steps, list) and type(inputs) is int else 0


def named_tensors(processed: Any) -> dict[str, torch.Tensor]:
    """Each tensor in `processed`, named by its key, or by its whole path if that is taken."""
    walk = _Walk()
    walk.encode(processed, ())
    return walk.tensors


class _Walk:
    def __init__(self) -> None:
        self.tensors: dict[str, torch.Tensor] = {}
        self.placeholders: dict[str, aliasing.Reference] = {}
        self.blobs: dict[bytes, int] = {}

    def encode(self, value: Any, path: Path) -> Any:
        if value is None or isinstance(value, str | int):
            return value
        if isinstance(value, float):
            return value if math.isfinite(value) else {"$float": str(value)}
        if isinstance(value, list | tuple):
            items = [self.encode(item, (*path, index)) for index, item in enumerate(value)]
            return items if isinstance(value, list) else {"$tuple": items}
        if isinstance(value, dict):
            if all(isinstance(key, str) and not key.startswith("$") for key in value):
                return {key: self.encode(item, (*path, key)) for key, item in value.items()}
            pairs = value.items()
            return {"$dict": [[self.encode(k, path), self.encode(v, (*path, k))] for k, v in pairs]}
        if isinstance(value, bytes):
            return {"$blob": self.blobs.setdefault(value, len(self.blobs))}
        if isinstance(value, torch.Tensor):
            name = self._name(path)
            self.tensors[name] = value
            return self.placeholders.setdefault(name, {})
        root, keys = (path[1], path[2:]) if path[:1] == (_ANNEX,) else ("processed_module", path)
        where = "".join(f"[{key!r}]" for key in keys)
        raise TypeError(
            f"{root}{where} is {brief(value)}; only dicts, lists, tuples, strings, "
            "numbers, None, tensors and bytes can be saved"
        )

    def _name(self, path: Path) -> str:
        name = path[-1] if path else "tensor"
        if not isinstance(name, str) or name in self.tensors:
            name = ".".join(map(str, path))
        while name in self.tensors or name == "__metadata__":
            name += "_"
        return name
