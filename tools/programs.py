"""Runs one of the programs that the checks need: from PATH, or else conda-forge's build.

Usage: python3 tools/programs.py {bazel|bazel9|buildifier|actionlint} [ARGUMENT...]
"""

from __future__ import annotations

import os
import shutil
import subprocess
import sys
from typing import NamedTuple

from environments import conda_prefix

_SPECS = {
    "actionlint": "actionlint",
    "bazel": "bazel=7.7.1",
    "bazel9": "bazel=9",  # Only to build a downstream workspace.
    "buildifier": "buildifier",
}


class Program(NamedTuple):
    path: str
    env: dict[str, str]


def find(name: str) -> Program | None:
    """The program `name`, installed first if need be; None where it cannot be had."""
    env = dict(os.environ)
    path = env.get("BAZEL_REAL") if name == "bazel" else None
    path = path or shutil.which(name)
    if not path or (name == "bazel" and not _is_bazel_7(path)):
        prefix = conda_prefix(name, _SPECS[name])
        if prefix is None:
            return None
        path = str(prefix / "bin" / _SPECS[name].partition("=")[0])
        if name.startswith("bazel"):
            env["JAVA_HOME"] = str(prefix / "lib" / "jvm")
    if name == "bazel":
        env["TRUEFOLD_BAZEL"] = path  # For the tests that build a workspace of their own.
    return Program(path, env)


def _is_bazel_7(path: str) -> bool:
    # Outside the workspace, where no wrapper hands over to tools/bazel.
    env = {**os.environ, "USE_BAZEL_VERSION": _SPECS["bazel"].removeprefix("bazel=")}
    said = subprocess.run([path, "--version"], cwd="/", env=env, capture_output=True, text=True)
    return said.stdout.startswith("bazel 7.")


if __name__ == "__main__":
    if len(sys.argv) < 2 or sys.argv[1] not in _SPECS:
        raise SystemExit(__doc__)
    program = find(sys.argv[1])
    if program is None:
        raise SystemExit(f"{sys.argv[1]} is not on PATH, and conda-forge's cannot be installed")
    os.execve(program.path, [program.path, *sys.argv[2:]], program.env)
