"""Checks the path of an output before the work that would fill it."""

from __future__ import annotations

import os


def check_output(output: str, *inputs: str) -> None:
    """Raises if `output` cannot be written, or would replace one of `inputs`."""
    folder = os.path.dirname(output) or "."
    if not os.path.isdir(folder):
        raise ValueError(f"cannot write {output}: there is no folder {folder}")
    if os.path.isdir(output):
        raise ValueError(f"cannot write {output}: it is a folder")
    for path in inputs:
        if os.path.exists(output) and os.path.samefile(output, path):
            raise ValueError(f"cannot write {output}: it is also an input")
