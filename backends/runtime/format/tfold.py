"""The entries of a .tfold file, and the manifest that ties them together."""

from __future__ import annotations

import contextlib
import hashlib
import io
import json
import math
import os
import stat
import sys
import zipfile
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

import torch

from truefold.backends.runtime.errors import FormatError, brief, natural, reading, text
from truefold.backends.runtime.format import aliasing, archive, weights
from truefold.backends.runtime.format.archive import Progress
from truefold.backends.runtime.format.document import Document, decode, decode_annex
from truefold.compat.torch_internals.calls import aten_calls

VERSION = 2
MAX_MANIFEST_BYTES = 4 << 20
MAX_PROGRAM_BYTES = 64 << 20
MAX_METHODS = 256
MAX_BLOBS = 16384
MAX_ZERO_BYTES = 1 << 40

_MANIFEST = "manifest.json"
_MANIFEST_HASH = "manifest.sha256"
_PROGRAM = "program.json"
_ANNEX = "annex.json"
_WEIGHTS = "weights.safetensors"


@dataclass(frozen=True)
class Header:
    """All that a lowered module is, apart from its processed module, as JSON values.

    Attributes:
        backend: The backend's name.
        device: The kind of device that it runs on.
        method_compile_spec: Each method's options.
        signatures: What each method takes and gives.
        training: The model was exported in training mode, and that shows in what it computes.
        custom_operators: Those that it calls, each as `namespace::name`.
    """

    backend: str
    device: str
    method_compile_spec: dict[str, dict[str, Any]]
    signatures: dict[str, dict[str, Any]]
    training: bool = False
    custom_operators: tuple[str, ...] = ()


def write(
    path: str | os.PathLike[str],
    header: Header,
    document: Document,
    progress: Progress | None = None,
) -> None:
    """Writes the file, all or nothing. What `read` would refuse for its size is refused here."""
    _check_byte_order()
    archive.check_limit(_PROGRAM, len(document.text), MAX_PROGRAM_BYTES)
    archive.check_limit(_ANNEX, len(document.annex), MAX_PROGRAM_BYTES)
    _check_counts(len(header.signatures), len(document.blobs))
    decode(document), decode_annex(document)
    stored = {name: t for name, t in document.tensors.items() if name not in document.zeros}
    total = sum(tensor.nbytes for tensor in stored.values())

    def weight_pieces() -> Iterator[bytes]:
        done = 0
        for piece in weights.serialize(stored):
            yield piece
            if progress:
                progress(min(done := done + len(piece), total), total)

    with archive.replacing(path) as file, zipfile.ZipFile(file, "w") as zipped:
        entries = {_PROGRAM: archive.add(zipped, _PROGRAM, [document.text])}
        if document.annex:
            entries[_ANNEX] = archive.add(zipped, _ANNEX, [document.annex])
        entries[_WEIGHTS] = archive.add(zipped, _WEIGHTS, weight_pieces(), large=True)
        for index, blob in enumerate(document.blobs):
            name = _blob_name(index)
            entries[name] = archive.add(zipped, name, [blob], large=len(blob) >= 1 << 30)
        manifest = json.dumps(_manifest(header, document, entries), allow_nan=False).encode()
        archive.check_limit(_MANIFEST, len(manifest), MAX_MANIFEST_BYTES)
        archive.add(zipped, _MANIFEST, [manifest])
        archive.add(zipped, _MANIFEST_HASH, [_hash_line(manifest)])


class File:
    """An open .tfold file, whose manifest has been checked."""

    def __init__(self, file: io.FileIO) -> None:
        _check_byte_order()
        self._archive = archive.Reader(file)
        if _MANIFEST not in self._archive.names():
            raise FormatError(f"this is not a .tfold file: the entry {_MANIFEST!r} is missing")
        raw = self._archive.read_small(_MANIFEST, MAX_MANIFEST_BYTES)
        with reading("the manifest"):
            manifest = json.loads(raw)
            self.version = _version(manifest)
            if self._archive.read_small(_MANIFEST_HASH, 1024) != _hash_line(raw):
                raise FormatError(f"{_MANIFEST} was altered or damaged: its hash does not match")
            methods = manifest["methods"]
            self.entries: dict[str, archive.Record] = dict(manifest["entries"].items())
            self._texts = [_PROGRAM, *[_ANNEX] * (_ANNEX in self.entries)]
            self._blobs = list(map(_blob_name, range(len(self.entries) - len(self._texts) - 1)))
            _check_counts(len(methods), len(self._blobs))
            self.header = Header(
                text(manifest["backend"]),
                text(manifest["device"]),
                {name: dict(method["compile_spec"].items()) for name, method in methods.items()},
                {name: method["signature"] for name, method in methods.items()},
                bool(manifest.get("training")),
                tuple(map(text, manifest.get("custom_operators", ()))),
            )
            self._zeros = _zeros(manifest.get("zeros", {}))
            for name in self._texts:
                archive.check_limit(name, self.entries[name]["size"], MAX_PROGRAM_BYTES)
            self.weight_bytes = natural(self.entries[_WEIGHTS]["size"])
        expected = {*self._texts, _WEIGHTS, *self._blobs}
        present = self._archive.names() - {_MANIFEST, _MANIFEST_HASH, "blobs/"}
        if missing := expected - (present & set(self.entries)):
            raise FormatError(f"the entry {min(missing)!r} is missing")
        if unlisted := present - expected:
            raise FormatError(f"the entry {brief(min(unlisted))} is not in the manifest")

    def document(self, progress: Progress | None = None) -> Document:
        """The processed module, with its tensors on the CPU."""
        memory = self._archive.read(_WEIGHTS, self.entries[_WEIGHTS], progress)
        with torch.inference_mode(False):
            zeros = {name: _zeroed(like) for name, like in self._zeros.items()}
            return self._document(weights.deserialize(memory) | zeros)

    def outline(self, progress: Progress | None = None) -> Document:
        """`document`, as thoroughly checked, but with its tensors on the meta device."""
        record = self.entries[_WEIGHTS]
        head = self._archive.scan(_WEIGHTS, record, weights.MAX_HEADER_BYTES + 8, progress)
        tensors = {
            name: torch.empty(slot.shape, dtype=slot.dtype, device="meta")
            for name, slot in weights.parse_header(head, record["size"]).items()
        }
        return self._document(tensors | self._zeros)

    def _document(self, tensors: dict[str, torch.Tensor]) -> Document:
        def read(name: str) -> bytes:
            return bytes(self._archive.read(name, self.entries[name]))

        annex = read(_ANNEX) if _ANNEX in self._texts else b""
        blobs = list(map(read, self._blobs))
        return Document(read(_PROGRAM), tensors, blobs, annex, frozenset(self._zeros))


@contextlib.contextmanager
def opened(path: str | os.PathLike[str]) -> Iterator[File]:
    """The file at `path`. A FormatError raised in the block gets the path put before it."""
    aten_calls.require_runtime()
    try:
        # Opening a pipe would wait for a writer.
        if not stat.S_ISREG(os.stat(path).st_mode):
            raise FormatError("this is not a .tfold file: it is not a regular file")
        with io.FileIO(path) as file:
            yield File(file)
    except FormatError as error:
        error.args = (f"{os.fspath(path)}: {error}",)
        raise


def _manifest(
    header: Header, document: Document, entries: dict[str, archive.Record]
) -> dict[str, Any]:
    methods = {
        name: {"compile_spec": header.method_compile_spec[name], "signature": signature}
        for name, signature in header.signatures.items()
    }
    zeros = {
        name: [aliasing.dtype_name(tensor.dtype), list(tensor.shape)]
        for name, tensor in document.tensors.items()
        if name in document.zeros
    }
    newer = {"training": header.training, "custom_operators": header.custom_operators}
    newer = {key: value for key, value in {**newer, "zeros": zeros}.items() if value}
    return {
        "format": "tfold",
        "version": 2 if newer or document.annex else 1,  # So that older readers open what they can.
        "backend": header.backend,
        "device": header.device,
        "methods": methods,
        "entries": entries,
        **newer,
    }


def _zeros(listed: dict[str, Any]) -> dict[str, torch.Tensor]:
    """The tensors that a manifest lists in place of storing them, on the meta device."""
    tensors, total = {}, 0
    for name, (kind, sizes) in listed.items():
        dtype, shape = aliasing.dtype_named(kind), [natural(size) for size in sizes]
        if len(shape) > 64 or 0 in shape or dtype not in weights.DTYPE_CODES:
            raise ValueError(f"{brief(name)} cannot be {brief(kind)} of {brief(shape)}")
        total += math.prod(shape) * dtype.itemsize
        archive.check_limit("the empty state", total, MAX_ZERO_BYTES)
        tensors[name] = torch.empty(shape, dtype=dtype, device="meta")
    return tensors


def _zeroed(like: torch.Tensor) -> torch.Tensor:
    return torch.frombuffer(archive.zeroed(like.nbytes), dtype=like.dtype).view(like.shape)


def _version(manifest: dict[str, Any]) -> int:
    if manifest.get("format") != "tfold":
        raise FormatError("this is not a .tfold file: its manifest names another format")
    version = natural(manifest["version"])
    if version > VERSION:
        raise FormatError(
            f"the file has format version {version}, and this truefold reads up to {VERSION}; "
            "upgrade truefold"
        )
    if version < 1:
        raise FormatError(f"there is no format version {version}")
    return version


def _check_counts(methods: int, blobs: int) -> None:
    if not 1 <= methods <= MAX_METHODS:
        raise FormatError(f"there are {methods} methods; a file holds from 1 to {MAX_METHODS}")
    if blobs > MAX_BLOBS:
        raise FormatError(f"there are {blobs} blobs, over the limit of {MAX_BLOBS}")


def _check_byte_order() -> None:
    if sys.byteorder != "little":
        raise NotImplementedError(".tfold files need a little-endian machine")


def _blob_name(index: int) -> str:
    return f"blobs/{index}"


def _hash_line(manifest: bytes) -> bytes:
    return f"{hashlib.sha256(manifest).hexdigest()}  {_MANIFEST}\n".encode()
