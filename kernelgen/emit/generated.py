"""A finished kernel, as every family's emitter hands it to the plan."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass, replace

from truefold.compat.kernel import KernelSource
from truefold.kernelgen.emit.addressing import Addresser, Argument


@dataclass(frozen=True)
class Generated:
    """A kernel, and what to pass for each of its parameters.

    Attributes:
        rows: How many rows a program takes. The grid's first axis covers them all.
        per_split: Its second axis covers the splits of a row.
    """

    source: KernelSource
    arguments: tuple[Argument, ...]
    rows: int
    per_split: bool = False


def finish(name: str, comment: str, at: Addresser, helpers: Sequence[str] = ()) -> Generated:
    """The kernel whose body has been written through `at`, after the functions that it calls."""
    # The pointers go first, since the launcher binds the numbers once.
    arguments = (
        *sorted(key for key in at.params if key[0] == "pointer"),
        *sorted(key for key in at.params if key[0] == "partial"),
        *(key for key in at.params if key[0] not in ("pointer", "partial")),
    )
    params = tuple(at.params[key] for key in arguments)
    hints = ["# These are whole vectors, which the compiler must see to use wide loads."]
    body = [f"    {line}" for line in hints + at.hints if at.hints]
    head = f"@triton.jit\ndef {name}({', '.join(param.name for param in params)}):"
    functions = [*helpers, "\n".join([head, *body, *at.writer.lines])]
    text = f"# {comment}\n" + "\n\n\n".join(functions) + "\n"
    return Generated(KernelSource(name, text, params, at.tile.warps), arguments, at.tile.rows)


def finish_sweep(
    name: str, at: Addresser, helpers: Sequence[str], number: int, count: int
) -> Generated:
    """Like `finish`, for number `number` of the `count` kernels that sweep the same rows."""
    tile = at.tile
    span = tile.lanes * tile.unroll
    sizes = f"rows of any length, {span} at a time" if tile.looped else f"rows of up to {span}"
    part = f", kernel {number + 1} of {count}" if count > 1 else ""
    done = finish(name, f"{name}{part}: {sizes}; {tile.rows} to a program.", at, helpers)
    return replace(done, source=replace(done.source, leads=number + 1 < count, follows=number > 0))
