"""Reads the symbolic sizes that torch records in an exported program or a traced graph.

They are sympy expressions, with classes of torch's own. They are taken apart by the names of
those classes, so that sympy is never imported here.
"""

from __future__ import annotations

import ast
from collections.abc import Iterable, Iterator, Mapping
from dataclasses import dataclass
from typing import Any

import torch

from truefold.compat.torch_internals.graphs import export

_SYMBOLIC = (torch.SymInt, torch.SymFloat, torch.SymBool)

_CLASSES_OF = {
    "add": "Add",
    "mul": "Mul",
    "floordiv": "FloorDiv CleanDiv",
    "mod": "Mod PythonMod",
    "modular_indexing": "ModularIndexing",
    "truediv": "IntTrueDiv FloatTrueDiv TrueDiv",
    "pow": "Pow PowByNatural FloatPow",
    "min": "Min",
    "max": "Max",
    "abs": "Abs",
    "floor": "floor FloorToInt",
    "ceil": "ceiling CeilToInt",
    "int": "TruncToInt",
    "float": "ToFloat",
    "trunc_to_float": "TruncToFloat",
    "round": "RoundToInt RoundDecimal",
    "sqrt": "OpaqueUnaryFn_sqrt",
    "same": "Identity",
    "where": "Where",
    "eq": "Equality",
    "ne": "Unequality",
    "lt": "StrictLessThan",
    "le": "LessThan",
    "gt": "StrictGreaterThan",
    "ge": "GreaterThan",
    "and": "And BitwiseFn_bitwise_and",
    "or": "Or BitwiseFn_bitwise_or",
    "xor": "BitwiseFn_bitwise_xor",
    "not": "Not",
}
_OPERATION_OF = {name: op for op, names in _CLASSES_OF.items() for name in names.split()}

_OPERATION_IN_TEXT: dict[object, str] = {
    ast.Add: "add",
    ast.Sub: "sub",
    ast.Mult: "mul",
    ast.Div: "truediv",
    ast.Pow: "pow",
    ast.FloorDiv: "floordiv",
    ast.Mod: "mod",
    ast.USub: "neg",
    ast.Not: "not",
    ast.And: "and",
    ast.BitAnd: "and",
    ast.Or: "or",
    ast.BitOr: "or",
    ast.BitXor: "xor",
    ast.Eq: "eq",
    ast.NotEq: "ne",
    ast.Lt: "lt",
    ast.LtE: "le",
    ast.Gt: "gt",
    ast.GtE: "ge",
    **{name: name for name in ("abs", "ceil", "floor", "max", "min", "round")},
    **{f"sym_{name}": name for name in ("max", "min")},
    "trunc": "int",
    "sym_float": "float",
    "_sym_sqrt": "sqrt",
}


@dataclass(frozen=True, eq=False)
class _Parsed:
    op: str
    operands: tuple[Any, ...]


def expression_of(value: Any) -> Any:
    """The sympy expression of one of torch's symbolic numbers. Anything else, as it is."""
    if not isinstance(value, _SYMBOLIC):
        return value
    return value.node.expr


def take_apart(expr: Any) -> tuple[str, tuple[Any, ...]]:
    """The outermost operation of `expr` and its operands.

    Besides the operations above, there are `("const", (number,))` and `("symbol", (name,))`.
    """
    if isinstance(expr, _Parsed):
        return expr.op, expr.operands
    name = type(expr).__name__
    if not hasattr(expr, "free_symbols"):
        raise TypeError(f"expected a number or one of torch's symbolic numbers, not {name}")
    if expr.is_Symbol:
        if getattr(expr, "is_integer", None) is not True:
            raise NotImplementedError(f"torch's symbol {expr} is not an integer")
        return "symbol", (expr.name,)
    if name in ("BooleanTrue", "BooleanFalse"):
        return "const", (bool(expr),)
    if getattr(expr, "is_Integer", False):
        return "const", (int(expr),)
    if getattr(expr, "is_Rational", False) or (name == "Pow" and not expr.exp.is_nonnegative):
        raise NotImplementedError(f"{expr} is an exact fraction, which Python's numbers are not")
    if getattr(expr, "is_Float", False):
        return "const", (float(expr),)
    if name == "Piecewise" and len(expr.args) == 2 and bool(expr.args[1][1] == True):  # noqa: E712
        (then, condition), (otherwise, _) = expr.args
        return "where", (condition, then, otherwise)
    if name not in _OPERATION_OF:
        raise NotImplementedError(f"torch's size expression {expr} uses {name}, which is unknown")
    return _OPERATION_OF[name], tuple(expr.args)


def recorded_ranges(program: Any) -> dict[Any, tuple[int | None, int | None]]:
    """The range of each integer symbol and derived size. An open end is None."""
    ranges = _integer_ranges(program.range_constraints)
    # A `Dim` that is seen only through a multiple starts at 2, whatever the multiple's range says.
    for expr, (least, _) in list(ranges.items()):
        if least is not None and not expr.is_Symbol and len(expr.free_symbols) == 1:
            (symbol,) = expr.free_symbols
            low, high = ranges.get(symbol, (None, None))
            if low == 2 and (starts := [n for n in (0, 1) if expr.subs(symbol, n) == least]):
                ranges[symbol] = starts[0], high
    return ranges


def traced_ranges(values: Iterable[Any]) -> dict[Any, tuple[int | None, int | None]]:
    """The same, for the trace that the fake tensors and numbers in `values` belong to."""
    env = _shape_env(values)
    return {} if env is None else _integer_ranges(env.var_to_range)


def _integer_ranges(ranges: Mapping[Any, Any]) -> dict[Any, tuple[int | None, int | None]]:
    return {
        expr: (_end(limits.lower), _end(limits.upper))
        for expr, limits in ranges.items()
        if getattr(expr, "is_integer", False)
    }


def _end(end: Any) -> int | None:
    # Before torch had an integer infinity, it wrote the ends of int64.
    if not getattr(end, "is_Integer", False) or abs(int(end)) >= 2**63 - 2:
        return None
    return int(end)


def input_values(program: Any) -> dict[str, Any]:
    """The example value, a fake tensor or a number, of each of the user's inputs by its name."""
    names = {
        spec.arg.name
        for spec in program.graph_signature.input_specs
        if spec.kind.name == "USER_INPUT"
    }
    return {
        node.name: node.meta.get("val")
        for node in program.graph.nodes
        if node.op == "placeholder" and node.name in names
    }


def _symbolic_sizes(values: Iterable[Any]) -> Iterator[Any]:
    for value in values:
        numbers = value.shape if isinstance(value, torch.Tensor) else (value,)
        yield from (number for number in numbers if isinstance(number, _SYMBOLIC))


def _shape_env(values: Iterable[Any]) -> Any:
    return next((number.node.shape_env for number in _symbolic_sizes(values)), None)


def example_values(program: Any) -> dict[str, int]:
    """The value that each symbol of the inputs had when the program was traced."""
    env = _shape_env(input_values(program).values())
    if env is None:
        return {}
    values = env.backed_var_to_val if hasattr(env, "backed_var_to_val") else env.var_to_val
    return {
        symbol.name: int(value)
        for symbol, value in values.items()
        if symbol.is_Symbol and getattr(value, "is_Integer", False)
    }


def traced_guards(program: Any) -> list[Any]:
    """The conditions that tracing assumed of the inputs' sizes, beyond their ranges."""
    inputs = input_values(program).values()
    env = _shape_env(inputs)
    if env is None:
        return []
    symbols = {x for number in _symbolic_sizes(inputs) for x in number.node.expr.free_symbols}
    conditions = [env.replace(guard.expr) for guard in env.guards]
    found = [each for each in conditions if each.free_symbols and each.free_symbols <= symbols]
    # A program that was loaded from a file has them only as text.
    leaves = [getattr(value, "shape", value) for value in inputs]
    scope = export.guard_scopes(program, leaves)
    for text in export.extra_guards(program):
        if ".stride()" in text or ".storage_offset()" in text:
            continue  # These speak of the example's layout, and not of sizes.
        try:
            found.append(_parse(ast.parse(text, mode="eval").body, scope))
        except (LookupError, SyntaxError, TypeError) as error:
            raise NotImplementedError(f"the program's guard {text} is not understood") from error
    return found


def _parse(node: ast.expr, scope: Mapping[str, Any]) -> Any:
    """A guard's text as something that `take_apart` takes. Nothing in it is run."""

    def operation(name: object, *operands: ast.expr) -> _Parsed:
        return _Parsed(_OPERATION_IN_TEXT[name], tuple(_parse(x, scope) for x in operands))

    match node:
        case ast.Name("L"):
            return scope
        case ast.Constant(value):
            return value
        case ast.Subscript(whole, ast.Constant(key)) | ast.Attribute(whole, key):
            return _parse(whole, scope)[key]
        case ast.Call(ast.Attribute(tensor, "size"), []):
            return _parse(tensor, scope)
        case ast.Call(ast.Name(name) | ast.Attribute(_, name), operands):
            return operation(name, *operands)
        case ast.BinOp(a, op, b) | ast.Compare(a, [op], [b]):
            return operation(type(op), a, b)
        case ast.BoolOp(op, operands):
            return operation(type(op), *operands)
        case ast.UnaryOp(op, operand):
            return operation(type(op), operand)
    raise LookupError(type(node).__name__)
