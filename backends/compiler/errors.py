"""What a backend cannot lower, reported all at once with the model's own source lines."""

from __future__ import annotations

import collections
import os
import re
from collections.abc import Iterable

import torch

_FRAME = re.compile(r'File "(?P<file>[^"]+)", line (?P<line>\d+), in \S+(\n +(?P<code>.*))?')
_TORCH = os.path.dirname(torch.__file__) + os.sep

# A node of the graph, or None where the trouble is with the whole, and what is wrong.
Problem = tuple[torch.fx.Node | None, str]


class LoweringError(ValueError):
    """A program has parts that the backend cannot lower.

    Args:
        problems: Every one of them, each a node (or None) with a reason.

    >>> print(LoweringError([(None, "the inputs are on two GPUs")]))
    cannot lower the program:
      the inputs are on two GPUs
    """

    def __init__(self, problems: Iterable[Problem] | str) -> None:
        if not isinstance(problems, str):
            counts = collections.Counter((why, _source_line(node)) for node, why in problems)
            lines = [
                f"  {why}{f' ({count} times)' if count > 1 else ''}{where}"
                for (why, where), count in counts.items()
            ]
            problems = "\n".join(["cannot lower the program:", *lines])
        super().__init__(problems)


def _source_line(node: torch.fx.Node | None) -> str:
    """The innermost line that is the model's and not torch's."""
    frames = list(_FRAME.finditer(node.meta.get("stack_trace") or "")) if node else []
    own = [f for f in frames if not f["file"].startswith((_TORCH, "<eval_with_key>"))] or frames
    if not own:
        return ""
    code = own[-1]["code"]
    quoted = f": {code.strip()}" if code and not code.startswith("File ") else ""
    return f"\n    {own[-1]['file']}:{own[-1]['line']}{quoted}"
