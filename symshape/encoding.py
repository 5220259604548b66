"""Expressions as a table of JSON rows, and back. No text is ever parsed or run.

A row refers to earlier rows by their position, so a shared part is stored once:

    ["symbol", name, min, max]          an end that is open is null
    ["const", 3], ["const", true]
    ["const", "0x1.8p+0"]               a float, as `float.hex` writes it: NaN and -0.0 survive
    ["sum", [coefficient, row, ...], ...]
    [operation, row, ...]
"""

from __future__ import annotations

import reprlib
from collections.abc import Iterable, Mapping
from typing import Any

from truefold.symshape.errors import MAX_JSON_ITEMS, LimitError
from truefold.symshape.expression import (
    Expr,
    Pool,
    Symbol,
    Terms,
    accumulate,
    by_age,
    reading_order,
    walk,
)
from truefold.symshape.intervals import INF
from truefold.symshape.operations import OPERATIONS, result_kind


def encode(roots: Iterable[Expr]) -> tuple[list[list[Any]], dict[Expr, int]]:
    """The rows for `roots`, and the position of each expression among them."""
    positions = {node: position for position, node in enumerate(walk(roots))}
    rows = [_encode_node(node, positions) for node in positions]
    check_size(rows)
    return rows, positions


def declared_range(symbol: Symbol) -> tuple[int | None, int | None]:
    return (
        None if symbol.low == -INF else int(symbol.low),
        None if symbol.high == INF else int(symbol.high),
    )


def _encode_node(node: Expr, positions: dict[Expr, int]) -> list[Any]:
    if isinstance(node, Symbol):
        return ["symbol", node.name, *declared_range(node)]
    if node.value is not None:
        return ["const", node.value.hex() if node.kind is float else node.value]
    if node.op == "sum":
        order = sorted(node.terms, key=reading_order)
        return ["sum", *([node.terms[m], *(positions[atom] for atom in m)] for m in order)]
    return [node.op, *(positions[arg] for arg in node.args)]


def check_size(*tables: object) -> None:
    """Refuses what is not a list, or is too large, before any work is done on it."""
    count = 0
    for table in tables:
        if not isinstance(table, list):
            raise ValueError(f"expected a JSON list, not {reprlib.repr(table)}")
        for row in table:
            parts = row[: MAX_JSON_ITEMS + 1] if isinstance(row, list) else ()
            count += 1 + sum(len(part) if isinstance(part, list) else 1 for part in parts[1:])
            if count > MAX_JSON_ITEMS:
                raise LimitError(f"the JSON has over {MAX_JSON_ITEMS} items, which is the limit")


def decode(rows: list[Any], pool: Pool, symbols: Mapping[str, Symbol]) -> list[Expr]:
    """The expression of each row, over `symbols`. `rows` has passed `check_size`."""
    nodes: list[Expr] = []
    for position, row in enumerate(rows):
        try:
            nodes.append(_decode_row(row, nodes, pool, symbols))
        except LimitError:
            raise
        except (TypeError, ValueError, OverflowError) as error:
            raise ValueError(f"node {position}, {reprlib.repr(row)}: {error}") from None
    return nodes


def pick(nodes: list[Expr], position: object) -> Expr:
    if type(position) is not int or not 0 <= position < len(nodes):
        raise ValueError(f"{reprlib.repr(position)} is not the position of an earlier node")
    return nodes[position]


def _decode_row(row: Any, nodes: list[Expr], pool: Pool, symbols: Mapping[str, Symbol]) -> Expr:
    match row:
        case ["symbol", str(name), int() | None as low, int() | None as high]:
            return _find_symbol(symbols, name, low, high)
        case ["const", int(value)]:
            return pool.constant(value)
        case ["const", str(text)]:
            return pool.constant(float.fromhex(text))
        case ["sum", *terms]:
            return _decode_sum(terms, nodes, pool)
        case [str(op), *positions] if op in OPERATIONS:
            args = tuple(pick(nodes, position) for position in positions)
            return pool.atom(op, result_kind(op, args), args)
    raise ValueError("this is not a known kind of node")


def _find_symbol(
    symbols: Mapping[str, Symbol], name: str, low: int | None, high: int | None
) -> Symbol:
    if name not in symbols:
        raise ValueError("the ShapeEnv has no such symbol")
    symbol = symbols[name]
    if (low is not None and symbol.low < low) or (high is not None and symbol.high > high):
        # The expression may have been simplified in ways that hold only in its own range.
        raise ValueError(f"the ShapeEnv gives it the wider range [{symbol.low}, {symbol.high}]")
    return symbol


def _decode_sum(terms: list[Any], nodes: list[Expr], pool: Pool) -> Expr:
    total: Terms = {}
    for term in terms:
        if not isinstance(term, list) or not term or type(term[0]) is not int:
            raise ValueError("a term is a list that starts with its integer coefficient")
        atoms = [pick(nodes, position) for position in term[1:]]
        if any(atom.kind is not int or atom.op in ("sum", "const") for atom in atoms):
            raise ValueError("a term's factors are integer symbols or operations")
        accumulate(total, {tuple(sorted(atoms, key=by_age)): term[0]})
    return pool.polynomial(total)
