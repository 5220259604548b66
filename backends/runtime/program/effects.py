"""What a block changes in place, read off its steps and their operators' schemas."""

from __future__ import annotations

import functools
from collections.abc import Collection, Iterator, Sequence
from typing import Any

from truefold.backends.runtime.program.linker import Block
from truefold.compat.torch_internals.calls import aten_calls

# Memory that outlasts a call: a weight by its name, or an input by its position.
Root = str | int

_PASSING_ON = ("python.getitem", "truefold.conform")


def written_weights(block: Block) -> set[str]:
    """The weights that a block of ATen calls writes, directly or through views."""
    return {root for roots in _writes(block) for root in roots if isinstance(root, str)}


def first_write(block: Block, changing: Collection[Root]) -> int:
    """The position of the first step that may write one of `changing`, or else the block's end."""
    writing = (at for at, roots in enumerate(_writes(block)) if not roots.isdisjoint(changing))
    return next(writing, len(block["steps"]))


def _writes(block: Block) -> Iterator[set[Root]]:
    """For each step, the roots that it may write. A kernel may write whatever it is given."""
    viewed: dict[int, Root | None] = {index: index for index in range(block["inputs"])}

    def root(argument: Any) -> Root | None:
        if not isinstance(argument, dict):
            return None
        return argument.get("weight", viewed.get(argument.get("value", -1)))

    for value, step in enumerate(block["steps"], block["inputs"]):
        args, kwargs = step["args"], step.get("kwargs", {})
        places, is_view = _effect(step["op"])
        targets = [args[at] if at < len(args) else kwargs.get(name) for at, name in places]
        if is_view and args:
            viewed[value] = root((targets or args)[0])
        written = map(root, args if step["op"] == "truefold.launch" else targets)
        yield {each for each in written if each is not None}


@functools.lru_cache(maxsize=4096)
def _effect(op: str) -> tuple[Sequence[tuple[int, str]], bool]:
    """The arguments that `op` writes, and whether its result may share an argument's memory."""
    match op.split("."):
        case ["aten", name, overload] if found := aten_calls.find(f"aten::{name}", overload):
            return aten_calls.written_arguments(found), aten_calls.returns_view(found)
    return (), op in _PASSING_ON
