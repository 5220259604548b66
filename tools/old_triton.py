"""Runs on a GPU what the real Triton 2.0.0 compiles, though no recent torch can live beside it.

    tools/python torch2_0 -m tools.old_triton build kernels.zip     # anywhere, with no GPU
    PYTHONPATH=tools/site python -m tools.old_triton run kernels.zip [PYTEST OPTION...]

`build` compiles what each library's tests/LIBRARY/sources.py lists. `run` runs each library's
test_old_triton.py with those binaries in place of the compiler, so that a kernel that is not
among them is a failure. It does so as a pytest plugin.
"""

from __future__ import annotations

import hashlib
import importlib
import os
import sys
import zipfile
from collections.abc import Sequence

import pytest

from truefold import compat
from truefold.compat import compiler
from truefold.compat.kernel import Binary, KernelSource

_LIBRARIES = ("reductions", "optim")
_BUNDLE = "TRUEFOLD_TEST_BUNDLE"


def build(path: str, arch: str = "sm_90") -> None:
    with compat.override(tl_reduce=False) as flags:
        listings = [importlib.import_module(f"tests.{name}.sources") for name in _LIBRARIES]
        listed = (each for listing in listings for each in listing.sources())
        sources = list(dict.fromkeys([compiler.TRIAL, *listed]))
        binaries = compiler.compile_kernels(sources, arch)
    with zipfile.ZipFile(path, "w", zipfile.ZIP_DEFLATED) as bundle:
        bundle.comment = f"Triton {flags.triton_version}, {arch}".encode()
        for source, binary in zip(sources, binaries, strict=True):
            bundle.writestr(_entry(source), compiler.encode(binary))
    print(f"{len(sources)} kernels from Triton {flags.triton_version} for {arch} are in {path}")


def run(path: str, options: Sequence[str]) -> int:
    import torch

    if not torch.cuda.is_available():
        raise SystemExit("running the kernels needs an NVIDIA GPU")
    with zipfile.ZipFile(path) as bundle:
        print(f"{len(bundle.namelist())} kernels from {bundle.comment.decode()}")
    os.environ.update({_BUNDLE: os.path.abspath(path), "TRUEFOLD_DISABLE": "tl_reduce"})
    tests = [f"tests/{name}/test_old_triton.py" for name in _LIBRARIES]
    return pytest.main(["-p", "tools.old_triton", *tests, *options])


def pytest_configure() -> None:
    def from_bundle(source: KernelSource, arch: str) -> Binary:
        with zipfile.ZipFile(os.environ[_BUNDLE]) as bundle:
            if _entry(source) not in bundle.namelist():
                raise LookupError(f"the bundle does not hold this kernel:\n{source.text}")
            return compiler.decode(bundle.read(_entry(source)))

    compiler.compile_kernel = from_bundle


def _entry(source: KernelSource) -> str:
    return f"{source.name}-{hashlib.sha256(repr(source).encode()).hexdigest()}"


if __name__ == "__main__":
    match sys.argv[1:]:
        case ["build", path, *arch] if len(arch) <= 1:
            build(path, *arch)
        case ["run", path, *options]:
            sys.exit(run(path, options))
        case _:
            sys.exit(__doc__)
