"""The entries of a .tfold file, and the manifest that ties them together."""

from __future__ import annotations

import contextlib
import hashlib
import io
import json
import os
import stat
import sys
import zipfile
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

import torch

from truefold.backends.runtime.errors import FormatError, brief, natural, reading, text
from truefold.backends.runtime.format import archive, weights
from truefold.backends.runtime.format.archive import Progress
from truefold.backends.runtime.format.document import Document
from truefold.compat.torch_internals.calls import aten_calls

VERSION = 1
MAX_MANIFEST_BYTES = 4 << 20
MAX_PROGRAM_BYTES = 64 << 20
MAX_METHODS = 256
MAX_BLOBS = 16384

_MANIFEST = "manifest.json"
_MANIFEST_HASH = "manifest.sha256"
_PROGRAM = "program.json"
_WEIGHTS = "weights.safetensors"


@dataclass(frozen=True)
class Header:
    """All that a lowered module is, apart from its processed module, as JSON values.

    Attributes:
        backend: The backend's name.
        device: The kind of device that it runs on.
        method_compile_spec: Each method's options.
        signatures: What each method takes and gives.
    """

    backend: str
    device: str
    method_compile_spec: dict[str, dict[str, Any]]
    signatures: dict[str, dict[str, Any]]


def write(
    path: str | os.PathLike[str],
    header: Header,
    document: Document,
    progress: Progress | None = None,
) -> None:
    """Writes the file, all or nothing. What `read` would refuse for its size is refused here."""
    _check_byte_order()
    archive.check_limit(_PROGRAM, len(document.text), MAX_PROGRAM_BYTES)
    _check_counts(len(header.signatures), len(document.blobs))
    total = sum(tensor.nbytes for tensor in document.tensors.values())

    def weight_pieces() -> Iterator[bytes]:
        done = 0
        for piece in weights.serialize(document.tensors):
            yield piece
            if progress:
                progress(min(done := done + len(piece), total), total)

    with archive.replacing(path) as file, zipfile.ZipFile(file, "w") as zipped:
        entries = {_PROGRAM: archive.add(zipped, _PROGRAM, [document.text])}
        entries[_WEIGHTS] = archive.add(zipped, _WEIGHTS, weight_pieces(), large=True)
        for index, blob in enumerate(document.blobs):
            name = _blob_name(index)
            entries[name] = archive.add(zipped, name, [blob], large=len(blob) >= 1 << 30)
        manifest = json.dumps(_manifest(header, entries), allow_nan=False).encode()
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
            self._blobs = [_blob_name(index) for index in range(len(self.entries) - 2)]
            _check_counts(len(methods), len(self._blobs))
            self.header = Header(
                text(manifest["backend"]),
                text(manifest["device"]),
                {name: dict(method["compile_spec"].items()) for name, method in methods.items()},
                {name: method["signature"] for name, method in methods.items()},
            )
            archive.check_limit(_PROGRAM, self.entries[_PROGRAM]["size"], MAX_PROGRAM_BYTES)
            self.weight_bytes = natural(self.entries[_WEIGHTS]["size"])
        expected = {_PROGRAM, _WEIGHTS, *self._blobs}
        present = self._archive.names() - {_MANIFEST, _MANIFEST_HASH, "blobs/"}
        if missing := expected - (present & set(self.entries)):
            raise FormatError(f"the entry {min(missing)!r} is missing")
        if unlisted := present - expected:
            raise FormatError(f"the entry {brief(min(unlisted))} is not in the manifest")

    def document(self, progress: Progress | None = None) -> Document:
        """The processed module, with its tensors on the CPU."""
        program, blobs = self._small_entries()
        memory = self._archive.read(_WEIGHTS, self.entries[_WEIGHTS], progress)
        with torch.inference_mode(False):
            return Document(program, weights.deserialize(memory), blobs)

    def outline(self, progress: Progress | None = None) -> Document:
        """`document`, as thoroughly checked, but with its tensors on the meta device."""
        program, blobs = self._small_entries()
        record = self.entries[_WEIGHTS]
        head = self._archive.scan(_WEIGHTS, record, weights.MAX_HEADER_BYTES + 8, progress)
        tensors = {
            name: torch.empty(slot.shape, dtype=slot.dtype, device="meta")
            for name, slot in weights.parse_header(head, record["size"]).items()
        }
        return Document(program, tensors, blobs)

    def _small_entries(self) -> tuple[bytes, list[bytes]]:
        names = (_PROGRAM, *self._blobs)
        program, *blobs = (bytes(self._archive.read(name, self.entries[name])) for name in names)
        return program, blobs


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


def _manifest(header: Header, entries: dict[str, archive.Record]) -> dict[str, Any]:
    methods = {
        name: {"compile_spec": header.method_compile_spec[name], "signature": signature}
        for name, signature in header.signatures.items()
    }
    return {
        "format": "tfold",
        "version": VERSION,
        "backend": header.backend,
        "device": header.device,
        "methods": methods,
        "entries": entries,
    }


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
