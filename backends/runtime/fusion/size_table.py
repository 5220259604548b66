"""What a fused program's steps take that depends on sizes: shapes, strides and launches."""

from __future__ import annotations

import functools
from collections.abc import Callable, Mapping, Sequence
from typing import Any, NamedTuple

import torch

from truefold import symshape
from truefold.backends.runtime.errors import FormatError, brief, natural, reading
from truefold.backends.runtime.fusion.steps import OffPlan
from truefold.backends.runtime.program.symbols import Symbols
from truefold.compat.bound_plan import BoundPlan
from truefold.compat.kernel import Grid, Kernel

Values = Mapping[str, int]
Loader = Callable[[], Kernel]


class SizeTable:
    """Works out the table that a method's `{"slot": i}` arguments read."""

    def __init__(
        self,
        method: dict[str, Any],
        symbols: Symbols,
        kernels: Sequence[Loader],
        device: torch.device,
    ) -> None:
        self._conditions = [
            symshape.compile_expressions([symbols.expression(each)]) for each in method["requires"]
        ]
        numbers: list[Any] = []
        self._makers: list[Callable[[Values, tuple[Any, ...]], Any]] = []
        for slot in method["slots"]:
            ((kind, content),) = slot.items()
            if kind == "group":
                group = [_Variant(each, kernels, device) for each in content["variants"]]
                self._makers.append(functools.partial(_choose, group))
            elif kind in ("number", "sizes"):
                start = len(numbers)
                numbers += map(symbols.expression, content if kind == "sizes" else [content])
                place = slice(start, len(numbers)) if kind == "sizes" else start
                self._makers.append(functools.partial(_pick, place))
            elif kind == "call" and callable(content):  # Never from a file.
                self._makers.append(content)
            elif kind == "memo":
                self._makers.append(lambda values, numbers: [])
            else:
                raise ValueError(f"{brief(kind)} is not a kind of slot")
        self._numbers = symshape.compile_expressions(numbers)

    def at(self, values: Values) -> list[Any] | None:
        """The table at these sizes, or None if they are not for the fused program."""
        if not all(condition(values)[0] for condition in self._conditions):
            return None
        numbers = self._numbers(values)
        try:
            return [make(values, numbers) for make in self._makers]
        except OffPlan:
            return None


class _Variant:
    """The launches of one group of operations, for the sizes at which its guards hold."""

    def __init__(self, data: dict[str, Any], kernels: Sequence[Loader], device: torch.device):
        self._data, self._device = data, device
        self._loaders = [kernels[natural(launch["kernel"])] for launch in data["launches"]]

    # Most variants are never chosen, so nothing of one is decoded until it is tried.
    @functools.cached_property
    def env(self) -> symshape.ShapeEnv:
        return symshape.ShapeEnv.from_json(self._data["guards"])

    @functools.cached_property
    def _numbers(self) -> Callable[[Values], tuple[Any, ...]]:
        flat = [self._data["scratch_bytes"]]
        for launch in self._data["launches"]:
            flat += [*launch["grid"], *(offset for _, offset in launch["pointers"])]
            flat += launch["numbers"]
        return symshape.compile_expressions(symshape.from_json(each, self.env) for each in flat)

    def bind(self, values: Values) -> Callable[..., None]:
        """A function of the group's inputs and outputs that makes the launches."""
        numbers = iter(self._numbers(values))
        scratch_bytes, launches = next(numbers), []
        for launch, load in zip(self._data["launches"], self._loaders, strict=True):
            grid = (next(numbers), next(numbers), next(numbers))
            pointers = [(buffer, next(numbers)) for buffer, _ in launch["pointers"]]
            launches.append(
                _Launch(load, grid, pointers, [next(numbers) for _ in launch["numbers"]])
            )
        return BoundPlan(launches, lambda load: load(), scratch_bytes, self._device).run


class _Launch(NamedTuple):
    source: Loader
    grid: Grid
    pointers: list[tuple[int, int]]
    numbers: list[float]


def _pick(place: Any, values: Values, numbers: tuple[Any, ...]) -> Any:
    return numbers[place]


def _choose(variants: Sequence[_Variant], values: Values, numbers: object) -> Callable[..., None]:
    with reading("the program"):
        for variant in variants:
            if variant.env.holds(values):
                return variant.bind(values)
    raise FormatError(f"the program has no kernel for the sizes {dict(values)}")
