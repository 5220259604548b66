"""Builds the Python environment of a matrix leg, and prints its interpreter's path.

Usage: python3 tools/environments.py LEG

Environments live outside the checkout, under $TRUEFOLD_TOOLS_DIR (by default
~/.cache/truefold-tools). This script needs the standard library alone.
"""

from __future__ import annotations

import contextlib
import fcntl
import os
import runpy
import shlex
import shutil
import subprocess
import sys
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any

_MATRIX = runpy.run_path(str(Path(__file__).with_name("matrix.bzl")))
BASES: dict[str, dict[str, Any]] = _MATRIX["BASES"]
LEGS: dict[str, dict[str, Any]] = _MATRIX["LEGS"]

# torch 2.0.1 has no wheel for a later Python.
_PYTHON = "3.11"


class InstallError(RuntimeError):
    """An environment or a program could not be installed."""


def tools_dir() -> Path:
    """Where environments and programs are installed."""
    cache = Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache")
    return Path(os.environ.get("TRUEFOLD_TOOLS_DIR") or cache / "truefold-tools").absolute()


def conda_prefix(name: str, spec: str) -> Path | None:
    """A prefix that holds conda-forge's `spec`, or None where it cannot be had."""
    prefix = tools_dir() / "programs" / name
    with _building(prefix, spec) as stale:
        if stale:
            client = next(filter(None, map(shutil.which, ("micromamba", "mamba", "conda"))), None)
            if client is None:
                return None
            shutil.rmtree(prefix, ignore_errors=True)
            options = ("-y", "-q", "--override-channels", "-c", "conda-forge")
            try:
                _run(client, "create", "-p", prefix, *options, spec)
            except InstallError as error:
                print(error, file=sys.stderr)
                return None
            _stamp(prefix).write_text(spec)
    return prefix


def leg_python(name: str) -> Path:
    """The interpreter of leg `name`, installed first if need be."""
    leg = LEGS[name]
    base = base_python(leg["base"], **BASES[leg["base"]])
    if not leg["overlay"]:
        return base
    # Named for its base too, so that two checkouts with different bases can share the folder.
    root = tools_dir() / "legs" / f"{name}-{leg['base']}"
    python = root / "bin" / "python"
    with _building(root, repr((leg["base"], leg["overlay"]))) as stale:
        if stale:
            _run(base, "-m", "venv", "--clear", "--without-pip", root)
            (_site_packages(python) / "base.pth").write_text(f"{_site_packages(base)}\n")
            _pip(python, "install", "--no-deps", "--ignore-installed", *leg["overlay"])
            _stamp(root).write_text(repr((leg["base"], leg["overlay"])))
    return python


def base_python(name: str, install: Sequence[str], remove: Sequence[str] = ()) -> Path:
    """The interpreter of the virtual environment `name`, installed first if need be."""
    root = tools_dir() / "bases" / name
    python = root / "bin" / "python"
    recipe = repr({"install": list(install), "remove": list(remove)})
    with _building(root, recipe) as stale:
        if stale:
            sys.stderr.write(f"Installing {name} in {root}\n")  # One write, among threads.
            # An interrupted `venv` leaves an interpreter with no pip.
            if not (root / "bin" / "pip").exists():
                _run(_system_python(), "-m", "venv", "--clear", root)
            _pip(python, "install", *install)
            if remove:
                _pip(python, "uninstall", "-y", *remove)
            _stamp(root).write_text(recipe)
    return python


def _system_python() -> Path:
    if "{}.{}".format(*sys.version_info) == _PYTHON:
        return Path(sys.executable)
    found = shutil.which(f"python{_PYTHON}")
    # pyenv puts a name on PATH for versions that it will refuse to run.
    if found and subprocess.run([found, "-V"], capture_output=True).returncode == 0:
        return Path(found)
    prefix = conda_prefix("python", f"python={_PYTHON}")
    if prefix is None:
        raise InstallError(f"this needs python{_PYTHON} on PATH, or micromamba to install it")
    return prefix / "bin" / "python"


@contextlib.contextmanager
def _building(root: Path, recipe: str) -> Iterator[bool]:
    """Locks `root`, and tells whether it has yet to be built to the end from `recipe`."""
    root.parent.mkdir(parents=True, exist_ok=True)
    with root.with_suffix(".lock").open("w") as lock:
        fcntl.flock(lock, fcntl.LOCK_EX)
        yield not _stamp(root).exists() or _stamp(root).read_text() != recipe


def _stamp(root: Path) -> Path:
    return root / "recipe.txt"


def _site_packages(python: Path) -> Path:
    query = "import sysconfig; print(sysconfig.get_path('purelib'))"
    return Path(subprocess.check_output([python, "-c", query], text=True).strip())


def _pip(python: Path, command: str, *arguments: str) -> None:
    _run(python, "-m", "pip", command, "--quiet", "--no-cache-dir", *arguments)


def _run(*command: str | Path) -> None:
    # Even when quiet, pip warns of every overlay that a torch did not ask for.
    done = subprocess.run(command, stdout=subprocess.PIPE, stderr=subprocess.STDOUT, text=True)
    if done.returncode:
        raise InstallError(f"{shlex.join(map(str, command))} failed:\n{done.stdout.strip()}")


def main(arguments: Sequence[str]) -> None:
    if len(arguments) != 1 or arguments[0] not in LEGS:
        raise SystemExit(f"name one leg of the matrix: {', '.join(LEGS)}")
    try:
        print(leg_python(arguments[0]))
    except InstallError as error:
        raise SystemExit(str(error)) from None


if __name__ == "__main__":
    main(sys.argv[1:])
