"""Runs Python in a fresh process that can import what this one can."""

import os
import subprocess
import sys
import textwrap


def python_env(*, path=(), **variables):
    """The environment for such a process. A variable given as None is removed."""
    env = {**os.environ, "PYTHONPATH": os.pathsep.join([*map(str, path), *sys.path]), **variables}
    return {name: str(value) for name, value in env.items() if value is not None}


def run_python(code, *, path=(), **variables):
    """What `code` prints, with `path` first on its import path. It must succeed."""
    done = subprocess.run(
        [sys.executable, "-c", textwrap.dedent(code)],
        env=python_env(path=path, **variables),
        capture_output=True,
        text=True,
    )
    assert done.returncode == 0, done.stdout + done.stderr
    return done.stdout.strip()
