"""`truefold lower`: from .pt2 files to a .tfold file."""

from __future__ import annotations

import argparse
import json
import logging
import os
import zipfile
from typing import Any

import torch

from truefold.backends import compiler
from truefold.backends.runtime.backend import BACKENDS
from truefold.cli import display
from truefold.cli.outputs import check_output
from truefold.compat.torch_internals import export


def run(options: argparse.Namespace, progress: display.Progress) -> dict[str, Any]:
    # All that can be found wrong quickly comes before the slow work.
    export.require_export()
    BACKENDS.get(options.backend)
    try:
        spec = json.loads(options.spec)
    except ValueError as error:
        raise ValueError(f"--spec is not JSON: {error}") from None
    paths = _paths(options.programs)
    check_output(options.output, *paths.values())

    programs = {}
    for method, path in paths.items():
        with progress.stage(f"reading {path}"):
            programs[method] = _read(path)
    with progress.stage(f"lowering to {options.backend}"):
        lowered = compiler.lower(programs, options.backend, spec)
    with progress.stage(f"writing {options.output}") as tell:
        lowered.save(options.output, progress=tell)
    return {
        "file": options.output,
        "size_bytes": os.path.getsize(options.output),
        "backend": options.backend,
        "methods": list(programs),
    }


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
    # torch logs a whole traceback before it raises.
    logger = logging.getLogger("torch.export")
    was_disabled, logger.disabled = logger.disabled, True
    try:
        with open(path, "rb") as file:
            return torch.export.load(file)
    except Exception as error:
        cause = error.__context__ or error
        raise ValueError(f"{refusal}, or needs a package that is not imported: {cause}") from error
    finally:
        logger.disabled = was_disabled
