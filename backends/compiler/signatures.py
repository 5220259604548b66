"""From an exported program to the signature that its calls are checked against."""

from __future__ import annotations

import ast
import functools
import math
import operator
from collections.abc import Callable, Mapping
from typing import Any

import torch
from torch.export import ExportedProgram
from torch.export.graph_signature import OutputKind

from truefold import symshape
from truefold.backends.compiler.problems import LoweringError
from truefold.backends.compiler.sizes import Sizes
from truefold.backends.runtime import aliasing, trees
from truefold.compat.torch_internals import export

_OPERATORS: dict[type, Callable[..., Any]] = {
    ast.Add: operator.add,
    ast.Sub: operator.sub,
    ast.Mult: operator.mul,
    ast.Div: operator.truediv,
    ast.FloorDiv: operator.floordiv,
    ast.Mod: operator.mod,
    ast.Pow: operator.pow,
    ast.BitAnd: operator.and_,
    ast.BitOr: operator.or_,
    ast.And: operator.and_,
    ast.Or: operator.or_,
    ast.USub: operator.neg,
    ast.Not: symshape.sym_not,
    ast.Eq: operator.eq,
    ast.NotEq: operator.ne,
    ast.Lt: operator.lt,
    ast.LtE: operator.le,
    ast.Gt: operator.gt,
    ast.GtE: operator.ge,
}
_FUNCTIONS: dict[str, Callable[..., Any]] = {
    "abs": abs,
    "ceil": math.ceil,
    "floor": math.floor,
    "trunc": math.trunc,
    "round": round,
    **dict.fromkeys(("max", "sym_max"), symshape.sym_max),
    **dict.fromkeys(("min", "sym_min"), symshape.sym_min),
    **dict.fromkeys(("float", "sym_float"), symshape.sym_float),
    **dict.fromkeys(("int", "sym_int"), symshape.sym_int),
    **dict.fromkeys(("sqrt", "_sym_sqrt"), symshape.sym_sqrt),
}


def describe(program: ExportedProgram, device: torch.device) -> dict[str, Any]:
    """The signature of a functional program that was exported on `device`, as JSON."""
    positional, keywords = _arguments(program)
    sizes = sizes_of(program)
    signature = program.graph_signature
    updated = {o.target for o in signature.output_specs if o.kind == OutputKind.USER_INPUT_MUTATION}
    names = [spec.arg.name for spec in signature.input_specs if spec.kind.name == "USER_INPUT"]
    inputs = [
        _input(name, value, sizes, device, name in updated)
        for name, value in zip(names, sizes.inputs, strict=True)
    ]
    return {
        "positional": positional,
        "keywords": keywords,
        "inputs": inputs,
        "symbols": sizes.to_json(),
        "outputs": _checked(_tree(program.call_spec.out_spec), "the result"),
    }


def sizes_of(program: ExportedProgram) -> Sizes:
    """The program's sizes, with all that export assumed of them as guards."""
    positional, keywords = _arguments(program)
    labels = [path for name, tree in positional + keywords for path in trees.paths(tree, name)]
    sizes = Sizes(program, labels)
    leaves = [
        sizes.shape(value) if isinstance(value, torch.Tensor) else _number(value, sizes)
        for value in sizes.inputs
    ]
    scope = export.guard_scopes(program, leaves)
    # A program loaded from a .pt2 has these conditions only as text.
    for guard in export.extra_guards(program):
        try:
            condition = _evaluate(ast.parse(guard, mode="eval").body, scope)
            sizes.env.require(condition, "export assumed otherwise")
        except (LookupError, NotImplementedError, SyntaxError, TypeError, ValueError) as error:
            problem = f"export assumed {guard}, which a call could not be checked for"
            raise LoweringError([(None, problem)]) from error
    return sizes


def _number(value: Any, sizes: Sizes) -> Any:
    return sizes.convert(value) if isinstance(value, torch.SymInt) else value


def _arguments(program: ExportedProgram) -> tuple[list[list[Any]], list[list[Any]]]:
    """The name and tree of each positional argument, and of each keyword."""
    (_, by_position), (_, by_keyword, keywords) = _tree(program.call_spec.in_spec)[1]
    names = (export.argument_names(program) or [])[: len(by_position)]
    if len({*names, *keywords}) != len(by_position) + len(keywords):
        names = [f"arg{index}" for index in range(len(by_position))]
    first, second = (
        [[name, _checked(tree, name)] for name, tree in zip(*pair, strict=True)]
        for pair in ((names, by_position), (keywords, by_keyword))
    )
    return first, second


def _tree(spec: export.TreeSpec) -> trees.Tree:
    if (children := export.children(spec)) is None:
        return None
    cls, keys = export.container(spec)
    parts = [_tree(child) for child in children]
    if keys is None and issubclass(cls, tuple | list):
        return ["tuple" if issubclass(cls, tuple) else "list", parts]
    if keys is None:
        problem = f"an argument or a result is a {cls.__name__}, whose parts have no names"
        raise LoweringError([(None, problem)])
    is_dict = issubclass(cls, dict) and not hasattr(cls, "__dataclass_fields__")
    kind = "namedtuple" if issubclass(cls, tuple) else "dict" if is_dict else "record"
    return [kind, parts, list(keys)]


def _checked(tree: trees.Tree, name: str) -> trees.Tree:
    try:
        list(trees.paths(tree, name))
    except ValueError as error:
        raise LoweringError([(None, f"{error}; keys must be strings or ints")]) from None
    return tree


def _input(
    name: str, value: Any, sizes: Sizes, device: torch.device, updated: bool
) -> dict[str, Any]:
    if isinstance(value, float) and not math.isfinite(value):
        return {"float": str(value)}
    if value is None or isinstance(value, int | float | str):
        return {"constant": value}
    if isinstance(value, torch.SymInt) and (number := sizes.convert(value)) is not None:
        return {"int": symshape.to_json(number)}
    dense = isinstance(value, torch.Tensor) and value.layout == torch.strided
    if not dense or (shape := sizes.shape(value)) is None:
        raise LoweringError([(None, f"the input {name!r} is {value}, which cannot be checked")])
    flags = {"on_cpu": value.device != device, "updated": updated}
    return {
        "dtype": aliasing.dtype_name(value.dtype),
        "shape": [symshape.to_json(size) for size in shape],
        **{flag: True for flag, wanted in flags.items() if wanted},
    }


def _evaluate(node: ast.expr, scope: Mapping[str, Any]) -> Any:
    """A guard's value, where a tensor in `scope` is its tuple of sizes. Nothing is executed."""
    of = functools.partial(_evaluate, scope=scope)
    match node:
        case ast.Constant(value):
            return value
        case ast.Name("L"):
            return scope
        case ast.Subscript(container, key):
            return of(container)[of(key)]
        case ast.Attribute(container, field):
            return of(container)[field]
        case ast.Call(ast.Attribute(tensor, "size"), []):
            return of(tensor)
        case ast.Call(ast.Name(name) | ast.Attribute(_, name), args):
            return _FUNCTIONS[name](*map(of, args))
        case ast.UnaryOp(op, operand):
            return _OPERATORS[type(op)](of(operand))
        case ast.BinOp(left, op, right) | ast.Compare(left, [op], [right]):
            return _OPERATORS[type(op)](of(left), of(right))
        case ast.BoolOp(op, operands):
            return functools.reduce(_OPERATORS[type(op)], map(of, operands))
    raise NotImplementedError(ast.unparse(node))
