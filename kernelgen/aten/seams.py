"""Stores an output that was joined along its last dim piece by piece, and so with no masks.

One point of the space then makes an element of every piece. So both halves of a rotary step, or of
a gated activation's gradient, share their loads and their arithmetic.
"""

from __future__ import annotations

import dataclasses
from collections.abc import Sequence
from typing import NamedTuple

from truefold.kernelgen.aten.lazy import History, Lazy, Site
from truefold.kernelgen.aten.view_rules import window
from truefold.kernelgen.ir.computation import TensorSpec, structural_key

_MOST_PIECES = 4
_NARROWEST_VECTOR = 4


class Piece(NamedTuple):
    """A part of output number `output`, from `start` along its last dim."""

    tensor: Lazy
    output: int
    start: int = 0


class Cut(NamedTuple):
    """What to store, and the reductions, with the sizes that they have within one piece."""

    pieces: Sequence[Piece]
    sites: Sequence[Site]


def cuts(outputs: Sequence[Lazy], specs: Sequence[TensorSpec], at_seams: bool) -> list[Cut]:
    """The ways to store `outputs`, the best first. The last leaves them whole."""
    history = History.of([each.history for each in outputs])
    whole = Cut([Piece(each, number) for number, each in enumerate(outputs)], history.sites)
    if not at_seams or len(history.seams) != 1 or history.scanned:
        return [whole]
    ((length, width),) = history.seams

    def is_joined(sizes: Sequence[int]) -> bool:
        return structural_key(sizes[-1:]) == (length,)

    joined = [number for number, each in enumerate(outputs) if is_joined(each.sizes)]
    pays = (
        joined
        and 1 < length // width <= _MOST_PIECES
        and width % _NARROWEST_VECTOR == 0
        and all(structural_key(specs[number].strides[-1]) == 1 for number in joined)
        and not any(len(site.sizes) - 1 in site.dims for site in history.sites)
    )
    if not pays:
        return [whole]
    pieces = [each for each in whole.pieces if each.output not in joined]
    for number in joined:
        x, last = outputs[number], len(outputs[number].sizes) - 1
        windows = (
            (window(x, (*x.sizes[:-1], width), last, at), at) for at in range(0, length, width)
        )
        pieces += [Piece(part, number, start) for part, start in windows]
    sites = [
        dataclasses.replace(site, sizes=(*site.sizes[:-1], width))
        if is_joined(site.sizes)
        else site
        for site in history.sites
    ]
    return [Cut(pieces, sites), whole]
