"""What a method takes and gives. Every call is checked against it, whatever the backend."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import torch

from truefold import symshape
from truefold.backends.runtime.errors import InputError, brief, reading, text
from truefold.backends.runtime.format import aliasing
from truefold.backends.runtime.program import trees
from truefold.backends.runtime.program.symbols import Symbols

_REMEMBERED = 1024
_CPU = torch.device("cpu")


@dataclass(frozen=True)
class Input:
    """One leaf of the arguments: a tensor, an integer that may vary, or a constant.

    Attributes:
        name: How a user would reach it, such as `batch['ids']`.
        kind: "tensor", "int" or "constant".
        sizes: A tensor's sizes, or the integer alone, as ints and SymInts.
        on_cpu: The tensor stays on the CPU wherever the module is.
        updated: The method changes the tensor in place.
    """

    name: str
    kind: str
    sizes: tuple[Any, ...] = ()
    dtype: torch.dtype | None = None
    on_cpu: bool = False
    updated: bool = False
    constant: Any = None

    def __str__(self) -> str:
        if self.dtype is not None:
            return f"{aliasing.dtype_name(self.dtype)}{list(self.sizes)}"
        return f"int, {self.sizes[0]}" if self.sizes else repr(self.constant)


class Signature:
    """Made from a method's `signature` in the manifest."""

    def __init__(self, method: str, data: dict[str, Any]) -> None:
        self.method = method
        with reading(f"the signature of {brief(method)}"):
            self.symbols = Symbols(data["symbols"])
            self.positional = {text(name): tree for name, tree in data["positional"]}
            self.keywords = {text(name): tree for name, tree in data["keywords"]}
            self._trees = self.positional | self.keywords
            names = [path for n, tree in self._trees.items() for path in trees.paths(tree, n)]
            self.leaves = [self._input(*pair) for pair in zip(names, data["inputs"], strict=True)]
            for source in self.symbols.sources.values():
                leaf = self.leaves[source.input]
                kind = "int" if source.dim is None else "tensor"
                if leaf.kind != kind or (source.dim or 0) >= len(leaf.sizes):
                    raise ValueError(f"a symbol is read from {leaf.name}, which is {leaf}")
            self.outputs: trees.Tree = data["outputs"]
            self.output_names = list(trees.paths(self.outputs, ""))
            self._nest = trees.builder(self.outputs)
        self._flat = not self.keywords and all(tree is None for tree in self._trees.values())
        self._updated = [index for index, leaf in enumerate(self.leaves) if leaf.updated]
        self._accepted: set[tuple[Any, ...]] = set()

    def float_dtypes(self) -> set[torch.dtype]:
        return {x.dtype for x in self.leaves if x.dtype is not None and x.dtype.is_floating_point}

    def inputs(
        self, args: Sequence[Any], kwargs: Mapping[str, Any], device: torch.device
    ) -> Sequence[Any]:
        """The flattened arguments of a call to a module on `device`.

        Raises:
            TypeError: An argument is missing, or is one too many.
            InputError: An argument is not what the method was lowered for.
        """
        simple = self._flat and not kwargs and len(args) == len(self.leaves)
        inputs = args if simple else self._flatten(args, kwargs)
        key: list[Any] = [device]
        try:
            for x in inputs:
                if isinstance(x, torch.Tensor):
                    key.append((type(x), x.shape, x.dtype, x.device, x.layout))
                else:
                    key.append((type(x), repr(x)))  # Unlike `==`, it tells 0.0 from -0.0.
        except RuntimeError:  # A nested tensor has no shape.
            self._check(inputs, device)
            raise
        if (seen := tuple(key)) not in self._accepted:
            self._check(inputs, device)
            if len(self._accepted) >= _REMEMBERED:
                self._accepted.clear()
            self._accepted.add(seen)
        if self._updated:
            self._check_overlap(inputs)
        return inputs

    def result(self, outputs: Sequence[Any]) -> Any:
        """The flattened `outputs`, nested as the model's were."""
        if isinstance(outputs, torch.Tensor) or len(outputs) != len(self.output_names):
            got = "a bare tensor" if isinstance(outputs, torch.Tensor) else len(outputs)
            raise RuntimeError(
                f"{self.method} has {len(self.output_names)} outputs, but the backend gave {got}"
            )
        return self._nest(outputs)

    def _input(self, name: str, data: dict[str, Any]) -> Input:
        if "constant" in data:
            return Input(name, "constant", constant=data["constant"])
        if "float" in data:
            return Input(name, "constant", constant=float(text(data["float"])))
        if "int" in data:
            return Input(name, "int", (self._size(data["int"]),))
        sizes = tuple(map(self._size, data["shape"]))
        flags = (bool(data.get(flag)) for flag in ("on_cpu", "updated"))
        return Input(name, "tensor", sizes, aliasing.dtype_named(data["dtype"]), *flags)

    def _size(self, data: object) -> Any:
        size = self.symbols.expression(data)
        if not isinstance(size, int | symshape.SymInt):
            raise ValueError(f"the size {size} is not an integer")
        return size

    def _flatten(self, args: Sequence[Any], kwargs: Mapping[str, Any]) -> list[Any]:
        given = dict(zip(self.positional, args, strict=False), **kwargs)
        if len(given) != len(args) + len(kwargs) or given.keys() != self._trees.keys():
            raise TypeError(self._mismatch(args, kwargs))
        leaves: list[Any] = []
        for name, tree in self._trees.items():
            trees.flatten(tree, given[name], name, leaves)
        return leaves

    def _mismatch(self, args: Sequence[Any], kwargs: Mapping[str, Any]) -> str:
        parameters = [*self.positional, *(["*", *self.keywords] if self.keywords else [])]
        by_position = list(self.positional)[: len(args)]
        if len(args) > len(self.positional):
            fault = f"takes {len(self.positional)} positional arguments, but got {len(args)}"
        elif twice := [name for name in kwargs if name in by_position]:
            fault = f"got {twice[0]!r} twice"
        elif unknown := [name for name in kwargs if name not in self._trees]:
            fault = f"was exported without the argument {unknown[0]!r}"
        else:
            missing = [name for name in self._trees if name not in (*by_position, *kwargs)]
            fault = f"needs {', '.join(map(repr, missing))}"
        return f"{self.method}({', '.join(parameters)}) {fault}"

    def _check(self, inputs: Sequence[Any], device: torch.device) -> None:
        for leaf, value in zip(self.leaves, inputs, strict=True):
            if fault := _kind_fault(leaf, value, device):
                raise InputError(f"input {leaf.name!r}: {fault}")
        values = self.symbols.values(inputs)
        for name, (low, high) in self.symbols.env.ranges.items():
            if fault := _range_fault(name, values[name], low, high):
                source = self.symbols.sources[name]
                where = _place(self.leaves[source.input], source.dim or 0)
                raise InputError(f"{where} is {source.read(inputs)}, but {fault}")
        for index, (leaf, value) in enumerate(zip(self.leaves, inputs, strict=True)):
            actual = value.shape if leaf.kind == "tensor" else (value,)
            for dim, (size, got) in enumerate(zip(leaf.sizes, actual, strict=False)):
                if (wanted := symshape.evaluate(size, values)) != got:
                    fault = self._relation_fault(size, wanted, index, dim)
                    raise InputError(f"{_place(leaf, dim)} is {got}, but {fault}")
        if failure := self.symbols.env.explain(values):
            origins = self._origins(self.symbols.sources)
            raise InputError(f"the inputs' sizes do not fit together: {failure} ({origins})")

    def _relation_fault(self, size: Any, wanted: int, index: int, dim: int) -> str:
        names = symshape.free_symbols(size)
        if not names:
            return f"it was lowered for {wanted}"
        source = self.symbols.sources[names[0]]
        if (source.input, source.dim or 0) == (index, dim):
            return f"it must be {size} for a whole number {names[0]}"
        return f"it must be {size}, which is {wanted} ({self._origins(names)})"

    def _origins(self, names: Any) -> str:
        sources = ((name, self.symbols.sources[name]) for name in names)
        return "; ".join(
            f"{name} comes from {'' if s.dim is None else f'dim {s.dim} of '}"
            f"{self.leaves[s.input].name!r}"
            for name, s in sources
        )

    def _check_overlap(self, inputs: Sequence[Any]) -> None:
        for index in self._updated:
            for other, value in enumerate(inputs):
                tensor = other != index and isinstance(value, torch.Tensor)
                if tensor and aliasing.may_overlap(inputs[index], value):
                    raise InputError(
                        f"input {self.leaves[index].name!r}: is updated in place, so it must not "
                        f"share memory with {self.leaves[other].name!r}"
                    )


def _place(leaf: Input, dim: int) -> str:
    return f"input {leaf.name!r}: {f'dim {dim}' if leaf.kind == 'tensor' else 'its value'}"


def _kind_fault(leaf: Input, value: Any, device: torch.device) -> str | None:
    if leaf.kind == "int":
        return None if type(value) is int else f"got {type(value).__name__}, expected an int"
    if leaf.kind == "constant":
        if _same_constant(value, leaf.constant):
            return None
        got = "a tensor" if isinstance(value, torch.Tensor) else brief(value)
        return f"got {got}, but export fixed it at {leaf.constant!r}"
    if type(value) not in (torch.Tensor, torch.nn.Parameter):
        return f"got {type(value).__name__}, expected a plain tensor of {leaf}"
    if value.layout != torch.strided or value.is_nested:
        return f"is {'nested' if value.is_nested else value.layout}, expected a dense tensor"
    if value.dim() != len(leaf.sizes):
        return f"has rank {value.dim()}, {list(value.shape)}, expected {len(leaf.sizes)}: {leaf}"
    if value.dtype != leaf.dtype:
        return f"has dtype {value.dtype}, expected {leaf.dtype}"
    wanted = _CPU if leaf.on_cpu else device
    return None if value.device == wanted else f"is on {value.device}, expected {wanted}"


def _same_constant(value: object, constant: object) -> bool:
    if isinstance(value, float) and isinstance(constant, float):
        return value.hex() == constant.hex()
    return type(value) is type(constant) and value == constant


def _range_fault(name: str, value: int, low: int | None, high: int | None) -> str | None:
    if high is not None and value > high:
        return f"{name} <= {high} (lowered with max={high})"
    if low is None or value >= low:
        return None
    advice = "; Dim.DYNAMIC and Dim.AUTO start at 2, so export with Dim(name, min=1)"
    return f"{name} >= {low} (lowered with min={low}{advice if (low, value) == (2, 1) else ''})"
