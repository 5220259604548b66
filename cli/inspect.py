"""`truefold inspect`: what a .tfold file holds. It loads no weights, and runs nothing of it."""

from __future__ import annotations

import argparse
import collections
import os
from typing import Any

import torch

from truefold.backends.runtime.backend import BACKENDS, instantiate
from truefold.backends.runtime.errors import reading
from truefold.backends.runtime.format import aliasing, document, tfold
from truefold.backends.runtime.program.signature import Signature
from truefold.cli import display
from truefold.cli.run import output_names

_LONG_TEXT = 80


def run(options: argparse.Namespace, progress: display.Progress) -> dict[str, Any]:
    with tfold.opened(options.file) as file:
        header = file.header
        with progress.stage(f"checking {options.file}") as tell:
            outline = file.outline(tell)
        methods = {
            name: _method(Signature(name, data), header.method_compile_spec[name])
            for name, data in header.signatures.items()
        }
        processed = document.decode(outline)
        with reading("the annex"):
            metadata = _summary(document.decode_annex(outline).get("metadata", {}))
        details: Any = "the backend is not installed here"
        if header.backend in BACKENDS:
            backend = instantiate(BACKENDS.get(header.backend), torch.device("meta"))
            details = dict(backend.describe(processed))
    tensors = [tensor for name, tensor in outline.tensors.items() if name not in outline.zeros]
    return {
        "file": options.file,
        "size_bytes": os.path.getsize(options.file),
        "version": file.version,
        "backend": header.backend,
        "device": header.device,
        "training": header.training,
        "custom_operators": list(header.custom_operators),
        "methods": methods,
        "weights": {
            "tensors": dict(collections.Counter(aliasing.dtype_name(t.dtype) for t in tensors)),
            "size_bytes": sum(tensor.nbytes for tensor in tensors),
        },
        "empty_state_bytes": sum(outline.tensors[name].nbytes for name in outline.zeros),
        "metadata": metadata,
        "blobs": {"count": len(outline.blobs), "size_bytes": sum(map(len, outline.blobs))},
        "program": details,
    }


def _summary(value: Any) -> Any:
    """Metadata as short JSON values: a tokenizer or a template is shown by its size."""
    if isinstance(value, dict):
        return {str(key): _summary(item) for key, item in value.items()}
    if isinstance(value, list | tuple):
        return list(map(_summary, value))
    if isinstance(value, bytes) or (isinstance(value, str) and len(value) > _LONG_TEXT):
        return display.size(len(value))
    return value if value is None or isinstance(value, str | int | float) else str(value)


def _method(signature: Signature, spec: dict[str, Any]) -> dict[str, Any]:
    env = signature.symbols.env
    ranges = {
        name: f"{'any' if low is None else low} to {'any' if high is None else high}"
        for name, (low, high) in env.ranges.items()
    }
    return {
        "inputs": {leaf.name: str(leaf) for leaf in signature.leaves},
        "sizes": ranges,
        "conditions": [str(guard) for guard in env.guards],
        "outputs": output_names(signature),
        "compile_spec": spec,
    }
