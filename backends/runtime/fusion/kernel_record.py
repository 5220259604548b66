"""A kernel as a processed module stores it: its source, and a binary for each architecture."""

from __future__ import annotations

from collections.abc import Iterable
from typing import Any

from truefold.backends.runtime.errors import natural, text
from truefold.compat.kernel import Binary, KernelSource, Param

Record = dict[str, Any]

_COUNTS = ("hidden_params", "threads", "shared_bytes")


def encode(source: KernelSource, binaries: Iterable[Binary]) -> Record:
    return {
        "name": source.name,
        "text": source.text,
        "params": [[p.name, p.type, p.divisible_by_16] for p in source.params],
        "num_warps": source.num_warps,
        "binaries": {
            binary.arch: {
                "entry": binary.entry,
                **{key: getattr(binary, key) for key in _COUNTS},
                "carveout": binary.carveout,
                "cubin": binary.cubin,
                "ptx": binary.ptx.encode(),
            }
            for binary in binaries
        },
    }


def decode_source(record: Record) -> KernelSource:
    """Enough for the interpreter. Whether a launch may overlap another is in the binaries."""
    return KernelSource(record["name"], record["text"], _params(record), record["num_warps"])


def decode_binary(record: Record, arch: str) -> Binary:
    built = record["binaries"][arch]
    if not isinstance(built["cubin"], bytes):
        raise ValueError("a kernel's cubin is not a blob")
    return Binary(
        source=text(record["text"]),
        arch=arch,
        entry=text(built["entry"]),
        params=_params(record),
        cubin=built["cubin"],
        ptx=built["ptx"].decode(),
        carveout=natural(built.get("carveout", 0)),
        **{key: natural(built[key]) for key in _COUNTS},
    )


def _params(record: Record) -> tuple[Param, ...]:
    return tuple(Param(*param) for param in record["params"])
