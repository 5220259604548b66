"""All that decides a binary besides its source: Triton's files, and the variables that it reads."""

from __future__ import annotations

import os
import shutil
from collections.abc import Iterable
from pathlib import Path

# Within Triton's folder, in any version: the language, the compiler, ptxas and libdevice.
_FILES = (
    "__init__.py",
    "_C/libtriton*",
    "compiler.py",
    "compiler/*.py",
    "language/*.py",
    "backends/nvidia/compiler.py",
    "backends/nvidia/lib/*.bc",
)
_ASSEMBLERS = ("backends/nvidia/bin/ptxas*", "third_party/cuda/bin/ptxas")

# How the names of the variables that Triton, MLIR and LLVM read begin.
_PREFIXES = (
    "TRITON_",
    "PTXAS_",
    "NVPTX_",
    "LLVM_",
    "MLIR_",
    "DISABLE_LLVM_",
    "DISABLE_PTXAS_",
    "DISABLE_MMA_",
    "ENABLE_MMA_",
    "ENABLE_TMA",
    "ALLOW_LHS_TMEM_",
    "STORE_TMEM_",
    "USE_IR_LOC",
)
# A worker has its own value of these.
_IGNORED = ("TRITON_CACHE_DIR", "TRITON_INTERPRET")


def stamp(folder: Path) -> str:
    """Text that changes when the Triton in `folder` is replaced or edited."""
    files = [file for pattern in _FILES for file in sorted(folder.glob(pattern))]
    assemblers = [file for pattern in _ASSEMBLERS for file in sorted(folder.glob(pattern))]
    # A distribution's build of Triton brings no ptxas of its own.
    on_path = None if assemblers else shutil.which("ptxas")
    return f"{folder.resolve()} {_identities([*files, *assemblers, on_path])}"


def settings() -> str:
    """Text that changes with a variable that Triton reads, or with a file that one names."""
    names = sorted(name for name in os.environ if name.startswith(_PREFIXES))
    variables = {name: os.environ[name] for name in names if name not in _IGNORED}
    files = [value for name, value in variables.items() if name.endswith("_PATH")]
    return f"{variables} {_identities(shutil.which(file) or file for file in files)}"


def _identities(files: Iterable[str | Path | None]) -> list[tuple[int, int]]:
    stats = (os.stat(file) for file in files if file and os.path.isfile(file))
    return [(stat.st_size, stat.st_mtime_ns) for stat in stats]
