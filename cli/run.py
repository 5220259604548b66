"""`truefold run`: one call of a .tfold file, with safetensors in and out."""

from __future__ import annotations

import argparse
import os
import stat
from typing import Any

import safetensors
import safetensors.torch
import torch

from truefold.backends import runtime
from truefold.backends.runtime.format import aliasing, archive, tfold, weights
from truefold.backends.runtime.program import trees
from truefold.backends.runtime.program.signature import Input, Signature
from truefold.cli import display
from truefold.cli.outputs import check_output


def run(options: argparse.Namespace, progress: display.Progress) -> dict[str, Any]:
    with tfold.opened(options.file) as file:
        method = _method(options.method, list(file.header.signatures))
        signature = Signature(method, file.header.signatures[method])
    given = _read(options.input, signature)
    check_output(options.output, options.file, *filter(None, [options.input]))
    with progress.stage(f"loading {options.file}") as tell:
        module = runtime.load(
            options.file, options.device, allow_operators=options.allow_operator, progress=tell
        )

    leaves = [_leaf(leaf, given, module.device) for leaf in signature.leaves]
    arguments = signature.positional | signature.keywords
    nested = trees.builder(["dict", list(arguments.values()), list(arguments)])(leaves)
    with progress.stage(f"running {method}"):
        result = getattr(module, method)(**nested)

    values: list[Any] = []
    trees.flatten(signature.outputs, result, "result", values)
    named = zip(output_names(signature), values, strict=True)
    tensors = {name: _tensor(name, value) for name, value in named if value is not None}
    with archive.replacing(options.output) as output:
        output.writelines(weights.serialize(tensors))
    shapes = {n: f"{aliasing.dtype_name(t.dtype)}{list(t.shape)}" for n, t in tensors.items()}
    return {"file": options.output, "outputs": shapes}


def output_names(signature: Signature) -> list[str]:
    """The names under which `run` writes the results: `logits`, `output` or `output[0]`."""
    return [path[1:] if path[:1] == "." else f"output{path}" for path in signature.output_names]


def _method(asked: str | None, methods: list[str]) -> str:
    method = asked or (methods[0] if len(methods) == 1 else "forward")
    if method not in methods:
        raise ValueError(f"there is no method {method!r}; pass --method {' or '.join(methods)}")
    return method


def _read(path: str | None, signature: Signature) -> dict[str, torch.Tensor]:
    if path is not None and stat.S_ISDIR(os.stat(path).st_mode):
        raise ValueError(f"{path} is a folder, not a safetensors file")
    try:
        given = {} if path is None else safetensors.torch.load_file(path)
    except safetensors.SafetensorError as error:
        raise ValueError(f"{path} is not a safetensors file: {error}") from None
    wanted = [leaf.name for leaf in signature.leaves if leaf.kind != "constant"]
    if set(given) != set(wanted):
        source = f"{path} has {sorted(given)}" if path else "there is no --input"
        raise ValueError(f"{signature.method} takes the tensors {wanted}, but {source}")
    return given


def _leaf(leaf: Input, given: dict[str, torch.Tensor], device: torch.device) -> Any:
    if leaf.kind == "constant":
        return leaf.constant
    tensor = given[leaf.name]
    if leaf.kind == "int":
        return tensor.item() if tensor.numel() == 1 else tensor
    return tensor if leaf.on_cpu else tensor.to(device)


def _tensor(name: str, value: Any) -> torch.Tensor:
    if isinstance(value, int | float):
        value = torch.tensor(value, dtype=torch.float64 if isinstance(value, float) else None)
    if isinstance(value, torch.Tensor) and value.is_complex():
        value = torch.view_as_real(value.resolve_conj())
    if not isinstance(value, torch.Tensor) or value.dtype not in weights.DTYPE_CODES:
        what = getattr(value, "dtype", type(value).__name__)
        raise ValueError(f"the result {name!r} is {what}, which safetensors cannot hold")
    return value.resolve_neg().contiguous()
