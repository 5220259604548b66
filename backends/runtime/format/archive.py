"""The zip of a .tfold file: written the same way every time, and read with suspicion."""

from __future__ import annotations

import contextlib
import hashlib
import io
import mmap
import os
import secrets
import struct
import threading
import zipfile
import zlib
from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import IO, Any

from truefold.backends.runtime.errors import FormatError, brief, natural, reading

# An entry has a hash for each piece of this size, so that several cores can check it.
PIECE_BYTES = 16 << 20
MAX_DIRECTORY_BYTES = 4 << 20
MAX_INFLATED_BYTES = 256 << 20

_MAX_READERS = 8
_LOCAL_HEADER = struct.Struct("<4s22xHH")

# Told how many bytes are done, and of how many.
Progress = Callable[[int, int], None]
# An entry's size and hashes, as the manifest has them.
Record = dict[str, Any]


@contextlib.contextmanager
def replacing(path: str | os.PathLike[str]) -> Iterator[IO[bytes]]:
    """A new file that takes the place of `path` when the block succeeds, and vanishes if not."""
    target = Path(os.path.realpath(path))
    if target.exists() and not target.is_file():
        raise OSError(f"cannot write {os.fspath(path)}: it exists and is not a regular file")
    partial = target.with_name(f".{target.name[:64]}.{secrets.token_hex(6)}.partial")
    try:
        file = partial.open("xb")
    except OSError as error:
        raise OSError(error.errno, error.strerror, os.fspath(path)) from None
    try:
        with file:
            with contextlib.suppress(FileNotFoundError):
                partial.chmod(target.stat().st_mode & 0o777)
            yield file
            file.flush()
            os.fsync(file.fileno())
        partial.replace(target)
    finally:
        partial.unlink(missing_ok=True)


def add(archive: zipfile.ZipFile, name: str, data: Iterable[bytes], large: bool = False) -> Record:
    """Stores an entry, with nothing of the clock or the platform. `large` allows over 2 GB."""
    info = zipfile.ZipInfo(name)
    info.create_system, info.external_attr = 3, 0o100644 << 16
    size, hashes = 0, []
    with archive.open(info, "w", force_zip64=large) as entry:
        for part in data:
            entry.write(part)
            rest = memoryview(part)
            while rest:
                if size % PIECE_BYTES == 0:
                    hashes.append(hashlib.sha256())
                count = min(len(rest), PIECE_BYTES - size % PIECE_BYTES)
                hashes[-1].update(rest[:count])
                rest, size = rest[count:], size + count
    return {"size": size, "sha256": [each.hexdigest() for each in hashes]}


class _ShortReads(io.BufferedReader):
    """Keeps `zipfile` from working through a directory of millions of entries."""

    def read(self, size: int | None = -1, /) -> bytes:
        if size is not None and size > MAX_DIRECTORY_BYTES:
            raise FormatError(
                f"the zip's directory has {size} bytes, over the limit of {MAX_DIRECTORY_BYTES}"
            )
        return super().read(size)


class Reader:
    """The entries of a zip. None is ever given more memory than the file can account for."""

    def __init__(self, file: io.FileIO) -> None:
        self._file, self._lock = file, threading.Lock()
        self._size = os.fstat(file.fileno()).st_size
        directory = _ShortReads(file)
        try:
            infos = zipfile.ZipFile(directory).infolist()
        except FormatError:
            raise
        except (zipfile.BadZipFile, NotImplementedError, OSError, OverflowError, ValueError) as why:
            if self._bytes_at(0, min(self._size, 2)) == b"PK":
                raise FormatError(f"the zip is truncated or damaged ({why})") from None
            raise FormatError("this is not a .tfold file: it is not a zip") from None
        finally:
            directory.detach()
        self._infos = {info.filename: info for info in infos}
        if len(self._infos) != len(infos):
            raise FormatError("two entries of the zip have the same name")
        if sum(info.compress_size for info in infos) > self._size:
            raise FormatError("the zip is truncated or damaged: its entries are larger than it is")
        inflated = sum(i.file_size for i in infos if i.compress_type != zipfile.ZIP_STORED)
        if inflated > MAX_INFLATED_BYTES:
            raise FormatError(
                f"the compressed entries would inflate to {inflated} bytes, "
                f"over the limit of {MAX_INFLATED_BYTES}; large entries must be stored"
            )

    def names(self) -> set[str]:
        return set(self._infos)

    def read_small(self, name: str, limit: int) -> bytes:
        """An entry that has no record."""
        info = self._info(name)
        check_limit(name, info.file_size, limit)
        return self._whole(info)

    def read(self, name: str, record: Record, progress: Progress | None = None) -> memoryview:
        """An entry, in writable memory of its own, checked against its `record`."""
        info, hashes = self._recorded(name, record)
        # A copy, and not a map of the file, which could change after it has been checked.
        memory = zeroed(info.file_size)
        start = self._start(info)
        stored = info.compress_type == zipfile.ZIP_STORED
        if not stored:
            memory[:] = self._whole(info)

        def check(index: int) -> int:
            piece = memory[index * PIECE_BYTES : (index + 1) * PIECE_BYTES]
            if stored:
                self._fill(piece, start + index * PIECE_BYTES)
            _check_hash(name, piece, hashes[index])
            return index * PIECE_BYTES + len(piece)

        for done in _in_parallel(check, len(hashes)):
            if progress:
                progress(done, info.file_size)
        return memory

    def scan(
        self, name: str, record: Record, keep: int, progress: Progress | None = None
    ) -> memoryview:
        """Checks an entry as `read` does, but keeps only about its first `keep` bytes."""
        info, hashes = self._recorded(name, record)
        if info.compress_type != zipfile.ZIP_STORED:
            return self.read(name, record, progress)
        start, size = self._start(info), info.file_size
        head: list[bytes] = []
        for at, expected in zip(range(0, size, PIECE_BYTES), hashes, strict=True):
            piece = self._bytes_at(start + at, min(PIECE_BYTES, size - at))
            _check_hash(name, piece, expected)
            head += [piece] * (at < keep)
            if progress:
                progress(at + len(piece), size)
        return memoryview(b"".join(head))

    def _info(self, name: str) -> zipfile.ZipInfo:
        if name not in self._infos:
            raise FormatError(f"the entry {brief(name)} is missing")
        info = self._infos[name]
        if info.flag_bits & 1:
            raise FormatError(f"{name} is encrypted")
        if info.compress_type not in (zipfile.ZIP_STORED, zipfile.ZIP_DEFLATED):
            raise FormatError(f"{name} uses compression method {info.compress_type}, not deflate")
        if info.compress_type == zipfile.ZIP_STORED and info.compress_size != info.file_size:
            raise FormatError(f"{name} is damaged: the zip gives it two sizes")
        return info

    def _recorded(self, name: str, record: Record) -> tuple[zipfile.ZipInfo, list[str]]:
        info = self._info(name)
        with reading(f"the manifest's record of {name}"):
            size, hashes = natural(record["size"]), list(record["sha256"])
            if len(hashes) != -(-size // PIECE_BYTES):
                raise ValueError(f"it has {len(hashes)} hashes for {size} bytes")
        if info.file_size != size:
            raise FormatError(f"{name} has {info.file_size} bytes, but the manifest says {size}")
        return info, hashes

    def _start(self, info: zipfile.ZipInfo) -> int:
        """Where an entry's data begins."""
        header = self._bytes_at(info.header_offset, _LOCAL_HEADER.size)
        magic, name_length, extra_length = _LOCAL_HEADER.unpack(header)
        if magic != b"PK\x03\x04":
            raise FormatError(f"{info.filename} is damaged: it is not where the zip says")
        return int(info.header_offset + _LOCAL_HEADER.size + name_length + extra_length)

    def _whole(self, info: zipfile.ZipInfo) -> bytes:
        name, size = info.filename, info.file_size
        if info.compress_size > 2 * size + 1024:
            raise FormatError(f"{name} inflates past its declared size of {size} bytes")
        data = self._bytes_at(self._start(info), info.compress_size)
        if info.compress_type == zipfile.ZIP_STORED:
            return data
        try:
            data = zlib.decompressobj(-zlib.MAX_WBITS).decompress(data, size + 1)
        except zlib.error as error:
            raise FormatError(f"{name} is damaged: {error}") from None
        if len(data) != size:
            how = "past" if len(data) > size else "short of"
            raise FormatError(f"{name} inflates {how} its declared size of {size} bytes")
        return data

    def _bytes_at(self, position: int, count: int) -> bytes:
        buffer = bytearray(count)
        self._fill(memoryview(buffer), position)
        return bytes(buffer)

    def _fill(self, memory: memoryview, position: int) -> None:
        while memory:
            if not 0 <= position < self._size or not (count := self._read_at(memory, position)):
                raise FormatError("the zip is truncated or damaged: an entry lies past its end")
            memory, position = memory[count:], position + count

    def _read_at(self, memory: memoryview, position: int) -> int:
        if hasattr(os, "preadv"):
            return os.preadv(self._file.fileno(), [memory], position)
        with self._lock:
            self._file.seek(position)
            return self._file.readinto(memory) or 0


def check_limit(name: str, size: int, limit: int) -> None:
    if size > limit:
        raise FormatError(f"{name} has {size} bytes, over the limit of {limit}")


def _check_hash(name: str, piece: memoryview | bytes, expected: str) -> None:
    if hashlib.sha256(piece).hexdigest() != expected:
        raise FormatError(f"{name} was altered or damaged: its hash is not the manifest's")


def zeroed(size: int) -> memoryview:
    """Writable zeros, which take memory only as they are written."""
    if size < mmap.PAGESIZE:
        return memoryview(bytearray(size))
    memory = mmap.mmap(-1, size, access=mmap.ACCESS_COPY)
    with contextlib.suppress(AttributeError, OSError):
        memory.madvise(mmap.MADV_HUGEPAGE)  # Page faults would cost more than the reading.
    return memoryview(memory)


def _in_parallel(work: Callable[[int], int], count: int) -> Iterator[int]:
    if count <= 1:
        yield from map(work, range(count))
        return
    pool = ThreadPoolExecutor(min(os.cpu_count() or 1, _MAX_READERS))
    try:
        yield from pool.map(work, range(count))
    finally:
        pool.shutdown(cancel_futures=True)
