"""Triton source to cubin and PTX for a named architecture. It needs no GPU."""

from __future__ import annotations

import functools
import hashlib
import json
import os
import pkgutil
import re
from collections.abc import Iterable
from concurrent.futures import ThreadPoolExecutor

from truefold.compat import disk_cache, targets, toolchain, worker
from truefold.compat.flags import features
from truefold.compat.kernel import Binary, KernelSource, Param, capability

_MAX_WORKERS = 16
_FIRST_DEPENDENT_LAUNCH = 90

# The least kernel that takes an exchange between threads through every stage of the compiler.
TRIAL = KernelSource(
    "trial",
    "@triton.jit\ndef trial(x):\n    tl.store(x, tl.sum(tl.load(x + tl.arange(0, 32)), 0))\n",
    (Param("x", "*fp32"),),
    num_warps=1,
)


class CompileError(RuntimeError):
    """A kernel did not compile. The message holds Triton's reason and the source."""


def compile_kernel(source: KernelSource, arch: str) -> Binary:
    """Compiles `source` for `arch`, such as "sm_90", or finds it in the disk cache.

    Raises:
        CompileError: There is no usable Triton, or it refused the source, or crashed on it.
    """
    number, flags = capability(arch), features()
    if not flags.triton:
        raise CompileError(f"cannot compile {source.name}: {flags.triton_problem}")
    key = repr((_own_digest(), flags.fingerprint, toolchain.settings(), arch, source))
    if (entry := disk_cache.read("kernels", key)) is not None:
        return decode(entry)
    try:
        built = worker.call(
            "truefold.compat.triton_compile",
            "build",
            source,
            number,
            str(flags.triton_version),
            flags.dependent_launch and number >= _FIRST_DEPENDENT_LAUNCH,
        )
    except worker.WorkerError as error:
        raise CompileError(
            f"Triton {flags.triton_version} failed to compile {source.name} for {arch}: "
            f"{error}\n\nThe source:\n{source.text}"
        ) from None
    binary = _binary(source, arch, *built)
    disk_cache.write("kernels", key, encode(binary))
    return binary


def compile_kernels(sources: Iterable[KernelSource], arch: str) -> list[Binary]:
    """`compile_kernel` of each source, on several cores, and once for equal sources."""
    sources = list(sources)
    distinct = list(dict.fromkeys(sources))
    if len(distinct) <= 1:
        return [compile_kernel(source, arch) for source in sources]
    cores = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count()
    with ThreadPoolExecutor(min(cores or 1, _MAX_WORKERS)) as pool:
        binaries = pool.map(lambda source: compile_kernel(source, arch), distinct)
        by_source = dict(zip(distinct, binaries, strict=True))
    return [by_source[source] for source in sources]


def trial(arch: str) -> Binary | None:
    """A trivial kernel for `arch`, or None if that architecture is beyond the installed Triton.

    Raises:
        CompileError: This Triton compiles nothing, even for the card that all of them know.
    """
    try:
        return compile_kernel(TRIAL, arch)
    except CompileError:
        compile_kernel(TRIAL, targets.OLDEST_ARCH)
        return None


def encode(binary: Binary) -> bytes:
    """`binary` as one string of bytes: a line of JSON, then the cubin."""
    return json.dumps([binary.metadata(), binary.ptx]).encode() + b"\n" + binary.cubin


def decode(entry: bytes) -> Binary:
    """The inverse of `encode`."""
    header, _, cubin = entry.partition(b"\n")
    metadata, ptx = json.loads(header)
    return Binary.from_metadata(metadata, cubin, ptx)


@functools.cache
def _own_digest() -> str:
    """Of the modules that turn a source into an entry, so that no entry outlives them."""
    names = ("compiler.py", "kernel.py", "targets.py", "triton_compile.py", "worker.py")
    texts = (pkgutil.get_data(__name__, name) or b"" for name in names)
    return hashlib.sha256(b"".join(texts)).hexdigest()


def _binary(source: KernelSource, arch: str, cubin: bytes, ptx: str, shared_bytes: int) -> Binary:
    # The entry's name and parameters change between Tritons, so read them off the PTX.
    signature = re.search(r"\.entry\s+(\w+)\s*\(([^)]*)\)", ptx)
    if signature is None:
        raise CompileError(f"the PTX of {source.name} has no entry")
    return Binary(
        source=source.text,
        arch=arch,
        entry=signature[1],
        params=source.params,
        hidden_params=signature[2].count(".param") - len(source.params),
        threads=32 * source.num_warps,
        shared_bytes=shared_bytes,
        cubin=cubin,
        ptx=targets.portable(ptx),
        carveout=source.carveout,
    )
