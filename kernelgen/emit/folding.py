"""Folds many states into one: within each thread, and then across a block's lanes."""

from __future__ import annotations

import functools
from collections.abc import Callable, Sequence
from typing import TypeVar

import torch

from truefold.kernelgen.emit.addressing import Addresser
from truefold.kernelgen.emit.triton_writer import Shape, Writer, identifier, name, shape_of
from truefold.kernelgen.ir.expression import Node, apply, cast, const, group, is_nan, where
from truefold.kernelgen.ir.monoids import (
    ACROSS_OPS,
    Across,
    Combine,
    Members,
    Reduction,
    State,
    sum_of_bits,
    without_last_bit,
)
from truefold.kernelgen.ir.opcodes import Op

T = TypeVar("T")

_BUILT_IN = {"add": "sum", "max": "max", "min": "min", "maximum": "max", "minimum": "min"}


class Folder:
    """Writes folds, and collects the combine functions that `tl.reduce` calls."""

    def __init__(self, addresser: Addresser) -> None:
        self._addresser, self._writer = addresser, addresser.writer
        self._spec = addresser.spec
        self._helper_names: dict[object, str] = {}
        self.helpers: list[str] = []

    def in_thread(self, reduction: Reduction, states: Sequence[State], in_order: bool) -> State:
        """`states` of one shape, folded lane by lane. `in_order`: each precedes the next."""
        combine = (in_order and reduction.combine_in_order) or reduction.combine
        if combine:
            return _tree(states, combine)
        assert reduction.fold
        members = Members(lambda op, value: _each(op, _members(value, len(states))))
        return reduction.fold(_grouped(states), members) if len(states) > 1 else states[0]

    def across_lanes(
        self,
        reduction: Reduction,
        blocks: Sequence[tuple[int, Sequence[State]]],
        in_order: bool,
        length: Node | None,
    ) -> State:
        """One state for each row, from runs of blocks, each run with its number of lanes."""
        if reduction.combine:
            rows = [
                self._combine_lanes(reduction, self.in_thread(reduction, run, in_order), lanes)
                for lanes, run in blocks
            ]
            return self.keep(reduction, _tree(rows, reduction.combine))
        states = [state for _, run in blocks for state in run]

        def across(op: Across, value: Node) -> Node:
            values = iter(_members(value, len(states)))
            runs = [(lanes, _each(op, [next(values) for _ in run])) for lanes, run in blocks]
            op = "add" if op == "steady_add" else op  # What is left has no product to fuse.
            return _each(op, [self._lanes(op, each, lanes) for lanes, each in runs])

        assert reduction.fold
        return self.keep(reduction, reduction.fold(_grouped(states), Members(across, length)))

    def picked(self, state: State, chosen: Node, lanes: int) -> State:
        """The state in each row's one `chosen` lane, by mask-and-sum."""
        return tuple(sum_of_bits(value, chosen, self._members(lanes)) for value in state)

    def keep(self, reduction: Reduction, state: State) -> State:
        hints = map(identifier, reduction.fields)
        return tuple(self._writer.keep(*pair) for pair in zip(hints, state, strict=True))

    def start(self, reduction: Reduction, shape: Shape) -> State:
        """Variables for a loop to update, which hold the identity."""
        hints = (f"{identifier(field)}_so_far" for field in reduction.fields)
        pairs = zip(hints, reduction.identity, strict=True)
        return tuple(self._addresser.broadcast(hint, value, shape) for hint, value in pairs)

    def update(self, variables: Sequence[Node], values: Sequence[Node]) -> None:
        values = tuple(
            value
            if shape_of(value) == shape_of(variable) and value.op is not Op.CONST
            else self._addresser.broadcast("update", value, shape_of(variable))
            for variable, value in zip(variables, values, strict=True)
        )
        targets, sources = self._writer.texts(variables), self._writer.texts(values)
        self._writer.line(f"{', '.join(targets)} = {', '.join(sources)}")

    def _combine_lanes(self, reduction: Reduction, state: State, lanes: int) -> State:
        assert reduction.combine
        if lanes == 1:
            return state
        if self._spec.tl_reduce:
            return self._tl_reduce(
                reduction.name, reduction.fields, reduction.combine, state, lanes
            )
        state = self.keep(reduction, state)
        if reduction.fold:
            return reduction.fold(state, self._members(lanes))
        # Any other combine meets the lanes one at a time, each picked out by mask-and-sum.
        lane = cast(self._addresser.arange(Shape(lanes=lanes)), torch.int32)
        so_far = self.start(reduction, Shape(self._spec.tile.rows))
        with self._writer.loop("pick", const(0, torch.int32), const(lanes, torch.int32)) as pick:
            self.update(so_far, reduction.combine(so_far, self.picked(state, lane.eq(pick), lanes)))
        return so_far

    def _members(self, lanes: int) -> Members:
        return Members(lambda op, value: self._lanes(op, value, lanes))

    def _lanes(self, op: Across, value: Node, lanes: int) -> Node:
        if lanes == 1:
            return self._writer.keep(f"row_{_BUILT_IN[op]}", value)
        keeps_nan = op in ("maximum", "minimum") and value.is_float
        if keeps_nan and self._spec.tl_reduce:
            return self._tl_reduce(op, ["value"], _pairwise(op), (value,), lanes)[0]
        block = self.block("lanes", value, lanes)
        text = f"tl.{_BUILT_IN[op]}({self._writer.text(block)}, {self._addresser.lane_axis})"
        result = self._row_value(f"row_{_BUILT_IN[op]}", text, value.dtype)
        if keeps_nan:
            any_nan = self._lanes("max", cast(is_nan(block), torch.int32), lanes) > 0
            return where(any_nan, torch.nan, result)
        return result

    def _tl_reduce(
        self, title: str, fields: Sequence[str], combine: Combine, state: State, lanes: int
    ) -> State:
        hints = [identifier(field) for field in fields]
        blocks = [self.block(*pair, lanes) for pair in zip(hints, state, strict=True)]
        operand = ", ".join(self._writer.texts(blocks))
        operand = f"({operand})" if len(blocks) > 1 else operand
        helper = self.helper(title, hints, combine, [value.dtype for value in state])
        results = [self._writer.fresh(f"{hint}_found") for hint in hints]
        axis = self._addresser.lane_axis
        self._writer.line(f"{', '.join(results)} = tl.reduce({operand}, {axis}, {helper})")
        return tuple(
            self._row_value(f"row_{hint}", text, value.dtype)
            for hint, text, value in zip(hints, results, state, strict=True)
        )

    def helper(
        self, title: str, hints: Sequence[str], combine: Combine, dtypes: Sequence[torch.dtype]
    ) -> str:
        """The name of a Triton function that computes `combine`."""
        if combine not in self._helper_names:
            self._helper_names[combine] = self._writer.fresh(f"combine_{identifier(title)}")
            writer = Writer(self._spec.flags)
            a, b = (
                tuple(
                    name(writer.fresh(f"{hint}_{side}"), dtype, Shape())
                    for hint, dtype in zip(hints, dtypes, strict=True)
                )
                for side in "ab"
            )
            merged = combine(a, b)
            texts = zip(merged, writer.texts(merged), strict=True)
            results = [writer.tensor(v) if v.op is Op.CONST else text for v, text in texts]
            writer.line(f"return {', '.join(results)}")
            head = f"def {self._helper_names[combine]}({', '.join(writer.texts([*a, *b]))}):"
            self.helpers.append("\n".join(["@triton.jit", head, *writer.lines]))
        return self._helper_names[combine]

    def block(self, hint: str, value: Node, lanes: int) -> Node:
        """`value` in a variable that has all the tile's rows, and `lanes` lanes."""
        shape = Shape(self._spec.tile.rows, lanes)
        if shape_of(value) == shape:
            return self._writer.keep(hint, value)
        return self._addresser.broadcast(hint, value, shape)

    def _row_value(self, hint: str, text: str, dtype: torch.dtype) -> Node:
        text, shape = text + self._addresser.spread(True), Shape(self._spec.tile.rows)
        if text.isidentifier():
            return name(text, dtype, shape)
        return self._writer.let(hint, text, dtype, shape)


@functools.cache
def _pairwise(op: Across) -> Combine:
    return lambda a, b: (apply(ACROSS_OPS[op], a[0], b[0]),)


def _grouped(states: Sequence[State]) -> State:
    return tuple(group(field) for field in zip(*states, strict=True))


def _members(value: Node, count: int) -> Sequence[Node]:
    return value.args if value.op is Op.GROUP else [value] * count


def _each(op: Across, values: Sequence[Node]) -> Node:
    if op == "steady_add":
        return without_last_bit(_each("add", values))
    if any(value.op is Op.MUL for value in values):
        # In a chain each product fuses with its addition. The accumulator, the first, goes last.
        return functools.reduce(lambda a, b: apply(ACROSS_OPS[op], a, b), reversed(values))
    return _tree(values, lambda a, b: apply(ACROSS_OPS[op], a, b))


def _tree(items: Sequence[T], combine: Callable[[T, T], T]) -> T:
    """Pairwise, which rounds less than a chain, and keeps the order."""
    if len(items) == 1:
        return items[0]
    half = len(items) // 2
    return combine(_tree(items[:half], combine), _tree(items[half:], combine))
