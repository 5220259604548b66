"""`truefold lower`: from .pt2 files or a transformers model to a .tfold file."""

from __future__ import annotations

import argparse
import contextlib
import json
import logging
import os
import zipfile
from collections.abc import Iterator
from typing import Any

import torch

from truefold.backends import compiler
from truefold.backends.runtime.backend import BACKENDS
from truefold.backends.runtime.module import LoweredModule
from truefold.cli import display
from truefold.cli.outputs import check_output
from truefold.compat import routes
from truefold.compat.torch_internals.graphs import export

_HF = "hf:"
# An entry that only a .pt2 has: today's, and that of torch 2.7 and before.
_MARKS = ("archive_format", "serialized_exported_program.json")


def run(options: argparse.Namespace, progress: display.Progress) -> dict[str, Any]:
    # All that can be found wrong quickly comes before the slow work.
    export.require_export()
    named = [word for word in options.programs if word.startswith(_HF) and not os.path.exists(word)]
    backend = options.backend or ("triton" if named and _has_kernels() else "reference")
    BACKENDS.get(backend)
    try:
        spec = None if options.spec is None else json.loads(options.spec)
    except ValueError as error:
        raise ValueError(f"--spec is not JSON: {error}") from None
    lowered = (_lower_model if named else _lower_programs)(options, backend, spec, progress)
    with progress.stage(f"writing {options.output}") as tell:
        lowered.save(options.output, progress=tell)
    return {
        "file": options.output,
        "size_bytes": os.path.getsize(options.output),
        "backend": backend,
        "methods": list(lowered.method_compile_spec),
    }


def _has_kernels() -> bool:
    return torch.cuda.is_available() and routes.choose(torch.device("cuda")).name == "gpu"


def _lower_model(
    options: argparse.Namespace, backend: str, spec: Any, progress: display.Progress
) -> LoweredModule:
    name = options.programs[0].removeprefix(_HF)
    if len(options.programs) > 1 or not name:
        raise ValueError("give one model, as hf:NAME or hf:FOLDER, and no .pt2 beside it")
    check_output(options.output)
    # The reference backend is for the CPU, where 16 bits are slow.
    dtype = options.dtype or ("float32" if backend == "reference" else None)
    given = vars(options)
    sizes = {key: given[key] for key in ("max_batch", "max_length") if given[key] is not None}
    if options.quiet:
        os.environ["HF_HUB_DISABLE_PROGRESS_BARS"] = "1"
    with progress.stage(f"reading {name}"):
        from truefold import hf  # It imports transformers.

        model, tokenizer = hf.load_pretrained(name, getattr(torch, dtype) if dtype else None)
    with progress.stage(f"lowering to {backend}"):
        return hf.lower(model, tokenizer, backend=backend, compile_spec=spec, **sizes)


def _lower_programs(
    options: argparse.Namespace, backend: str, spec: Any, progress: display.Progress
) -> LoweredModule:
    for key in ("max_batch", "max_length", "dtype"):
        if vars(options)[key] is not None:
            raise ValueError(f"--{key.replace('_', '-')} is for hf:NAME; export fixed a .pt2's")
    paths = _paths(options.programs)
    check_output(options.output, *paths.values())
    programs = {}
    for method, path in paths.items():
        with progress.stage(f"reading {path}"):
            programs[method] = _read(path)
    with progress.stage(f"lowering to {backend}"):
        return compiler.lower(programs, backend, spec)


def _paths(words: list[str]) -> dict[str, str]:
    paths: dict[str, str] = {}
    for word in words:
        method, named, path = word.partition("=")
        if not named or not method.isidentifier() or os.path.exists(word):
            method, path = "forward", word
        if method in paths:
            raise ValueError(f"two programs are the method {method!r}; name each as METHOD=FILE")
        os.stat(path)
        paths[method] = path
    return paths


def _read(path: str) -> torch.export.ExportedProgram:
    refusal = f"{path} is not what torch.export.save writes"
    if not os.path.isfile(path) or not zipfile.is_zipfile(path):
        raise ValueError(f"{refusal}: it is not a zip")
    with _logged_errors() as logged, open(path, "rb") as file:
        try:
            return torch.export.load(file)
        except Exception as error:
            if not _holds_a_program(path):
                raise ValueError(f"{refusal}: it holds no exported program") from error
            cause = logged[0] if logged else error.__context__ or error
            raise ValueError(
                f"torch cannot read {path}, which may need another torch, or a package that is "
                f"not imported: {cause}"
            ) from error


def _holds_a_program(path: str) -> bool:
    with zipfile.ZipFile(path) as archive:
        return any(os.path.basename(name) in _MARKS for name in archive.namelist())


@contextlib.contextmanager
def _logged_errors() -> Iterator[list[BaseException]]:
    """Collects what torch.export logs. It logs the cause, and raises only "see the warnings"."""
    errors: list[BaseException] = []

    def collect(record: logging.LogRecord) -> bool:
        if record.exc_info and record.exc_info[1]:
            errors.append(record.exc_info[1])
        return False

    logger = logging.getLogger("torch.export")
    logger.addFilter(collect)
    try:
        yield errors
    finally:
        logger.removeFilter(collect)
