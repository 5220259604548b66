"""From an exported program to the signature that its calls are checked against."""

from __future__ import annotations

import math
from typing import Any

import torch
from torch.export import ExportedProgram
from torch.export.graph_signature import OutputKind

from truefold import symshape
from truefold.backends.compiler.errors import LoweringError
from truefold.backends.compiler.graph.sizes import Sizes
from truefold.backends.runtime.format import aliasing
from truefold.backends.runtime.program import trees
from truefold.compat.torch_internals.graphs import export
from truefold.symshape import torch_bridge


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
    try:
        traced = torch_bridge.from_exported(program, hints=False)
        return Sizes(traced, export.user_inputs(program), labels)
    except NotImplementedError as error:
        raise LoweringError([(None, f"a call could not be checked: {error}")]) from error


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
        problem += "; export a wrapper that takes and gives tensors, and keeps a cache in buffers"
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
