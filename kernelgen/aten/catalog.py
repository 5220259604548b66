"""The built-in operations: for each, its formula, the calls it takes, and torch's equivalent."""

from __future__ import annotations

import functools
import operator
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import torch

from truefold.kernelgen.errors import NoKernel
from truefold.kernelgen.ir import formulas, scans
from truefold.kernelgen.ir.computation import Computation, TensorSpec
from truefold.kernelgen.ir.expression import COMPUTE_TYPES, Node, apply, cast, convert
from truefold.kernelgen.ir.formulas import Row
from truefold.kernelgen.ir.opcodes import Op

Results = Sequence[Node]


class Arguments(NamedTuple):
    """What the user passed beside the tensor. `parameter` is a correction, or a norm's order."""

    dim: Any = None
    keepdim: Any = False
    dtype: Any = None
    parameter: Any = None


class Call(NamedTuple):
    """Arguments that a kernel can take. The input is first converted to `dtype`."""

    dims: tuple[int, ...]
    keepdim: bool
    dtype: torch.dtype
    parameter: float


@dataclass(frozen=True, eq=False)
class Operation:
    """One of torch's reductions.

    Attributes:
        in_torch: The same call, made of torch's operations.
        formula: The results, from the row, one element, and the call's parameter.
        results: The type of each result; None is the call's own.
        inputs: "float", "number" or "any".
        many_dims: Whether `dim` may be a sequence.
        elementwise: Whether the results have the input's shape.
        promotes: Whether integers are summed as int64.
        pack: From the tuple of results to what the caller gets.
        scan: For a scan, its results from what it runs along, and one element.
    """

    name: str
    in_torch: Callable[[torch.Tensor, Arguments], Any]
    formula: Callable[[Row, Node, float], Results]
    results: tuple[torch.dtype | None, ...] = (None,)
    inputs: str = "any"
    many_dims: bool = True
    elementwise: bool = False
    promotes: bool = False
    pack: Callable[[Any], Any] = operator.itemgetter(0)
    scan: Callable[[scans.Along, Node], Results] | None = None

    def resolve(self, sizes: Sequence[int], dtype: torch.dtype, given: Arguments) -> Call:
        """Checks the arguments. What is wrong, or merely rare, is torch's to reject or compute."""
        dims = resolve_dims(given.dim, len(sizes), self.many_dims)
        if not isinstance(given.keepdim, bool):
            raise NoKernel(f"keepdim is {given.keepdim!r}")
        parameter = given.parameter
        if parameter is not None and type(parameter) not in (int, float):
            raise NoKernel(f"{parameter!r} is not a plain number")
        target = given.dtype
        if target is None:
            target = torch.int64 if self.promotes and not dtype.is_floating_point else dtype
        if dtype not in COMPUTE_TYPES or target not in COMPUTE_TYPES:
            raise NoKernel(f"there is no kernel for {dtype} to {target}")
        if not self.takes(target):
            raise NoKernel(f"{self.name} has no kernel for {target}")
        if self.name == "vector_norm" and not (
            dtype.is_floating_point and torch.promote_types(dtype, target) is target
        ):
            raise NoKernel(f"vector_norm has no kernel for {dtype} to {target}")
        if self.name.startswith(("var", "std")) and row_length(sizes, dims) <= parameter:
            raise NoKernel("the correction leaves no degree of freedom")
        return Call(dims, given.keepdim, target, 0.0 if parameter is None else float(parameter))

    def takes(self, dtype: torch.dtype) -> bool:
        if self.inputs == "float":
            return dtype.is_floating_point
        return self.inputs == "any" or dtype is not torch.bool

    def result_types(self, call: Call) -> list[torch.dtype]:
        # torch's any and all keep uint8, from the time before it had bool.
        keeps = self.name in ("any", "all") and call.dtype is torch.uint8
        return [call.dtype if each is None or keeps else each for each in self.results]

    def describe(self, spec: TensorSpec, call: Call) -> Computation:
        computation = Computation(self.name, spec.sizes, call.dims, [spec])
        x = convert(computation.load(0, spec.strides), call.dtype)
        values = self.formula(Row(computation, call.dims), x, call.parameter)
        for value, dtype in zip(values, self.result_types(call), strict=True):
            if self.elementwise:
                computation.store_elements(value, dtype)
            else:
                computation.store_rows(value, dtype, call.keepdim)
        return computation


def resolve_dims(dim: Any, rank: int, many: bool = True) -> tuple[int, ...]:
    """The dims that `dim` names, in order. A 0-dim tensor has none, but accepts 0 and -1."""
    if dim is None:
        return tuple(range(rank))
    named = list(dim) if many and isinstance(dim, (tuple, list)) else [dim]
    extent = max(rank, 1)
    if not named or not all(type(each) is int and -extent <= each < extent for each in named):
        raise NoKernel(f"dim is {dim!r}, for a tensor of {rank} dims")
    wrapped = [each % extent for each in named]
    if len(set(wrapped)) != len(wrapped):
        raise NoKernel(f"dim is {dim!r}, which repeats a dim")
    return tuple(each for each in range(rank) if each in wrapped)


def result_sizes(sizes: Sequence[int], dims: Sequence[int], keepdim: bool) -> list[int]:
    return [1 if d in dims else n for d, n in enumerate(sizes) if keepdim or d not in dims]


def row_length(sizes: Sequence[int], dims: Sequence[int]) -> int:
    length = 1
    for dim in dims:
        length *= sizes[dim]
    return length


def _with_dim(name: str) -> Callable[[torch.Tensor, Arguments], Any]:
    """torch's function, to which `dim=None` is not always the same as no `dim`."""
    function = getattr(torch, name)

    def call(x: torch.Tensor, given: Arguments) -> Any:
        options = {} if given.dtype is None else {"dtype": given.dtype}
        if given.parameter is not None:
            options["correction"] = given.parameter
        if given.dim is None and given.keepdim is False:
            return function(x, **options)
        return function(x, dim=given.dim, keepdim=given.keepdim, **options)

    return call


def _logsumexp(x: torch.Tensor, given: Arguments) -> torch.Tensor:
    return torch.logsumexp(
        x if given.dtype is None else x.to(given.dtype), given.dim, given.keepdim
    )


def _spread(row: Row, x: Node, correction: float, root: bool, mean: bool) -> Results:
    variance = formulas.variance(row, x, correction)
    spread = apply(Op.NORM_SQRT, variance) if root else variance
    return [spread, formulas.mean_beside_variance(row, x)] if mean else [spread]


def _directed(largest: bool) -> list[Operation]:
    name, logical = ("max", "any") if largest else ("min", "all")

    def bound(row: Row, x: Node, _: float) -> Results:
        return [formulas.bound(row, x, largest)]

    return [
        Operation(f"a{name}", _with_dim(f"a{name}"), bound),
        Operation(
            f"{name}_of_all",
            _with_dim(name),
            lambda row, x, _: [formulas.bound(row, x, largest, nan_ties=True)],
        ),
        Operation(
            f"arg{name}",
            _with_dim(f"arg{name}"),
            lambda row, x, _: formulas.extremum(row, x, largest)[1:],
            results=(torch.int64,),
            inputs="number",
            many_dims=False,
        ),
        Operation(
            name,
            _with_dim(name),
            lambda row, x, _: formulas.extremum(row, x, largest),
            results=(None, torch.int64),
            many_dims=False,
            pack=getattr(torch.return_types, name),
        ),
        Operation(
            logical,
            _with_dim(logical),
            lambda row, x, _: bound(row, cast(x, torch.bool), _),
            results=(torch.bool,),
        ),
    ]


def _scan(name: str, scan: Callable[[scans.Along, Node], Results], **how: Any) -> Operation:
    function = getattr(torch, name)

    def in_torch(x: torch.Tensor, given: Arguments) -> Any:
        return function(x, given.dim, **({} if given.dtype is None else {"dtype": given.dtype}))

    def formula(row: Row, x: Node, _: float) -> Results:
        return scan(scans.Along(row.computation, row.axes), x)

    return Operation(name, in_torch, formula, many_dims=False, elementwise=True, scan=scan, **how)


_OPERATIONS = [
    _scan("cumsum", scans.cumsum, inputs="number", promotes=True),
    _scan("cumprod", scans.cumprod, inputs="number", promotes=True),
    _scan("logcumsumexp", scans.logcumsumexp, inputs="float"),
    *(
        _scan(
            name,
            functools.partial(scans.cumulative_extremum, largest=name == "cummax"),
            results=(None, torch.int64),
            pack=getattr(torch.return_types, name),
        )
        for name in ("cummax", "cummin")
    ),
    *_directed(largest=True),
    *_directed(largest=False),
    Operation(
        "aminmax",
        _with_dim("aminmax"),
        lambda row, x, _: [formulas.bound(row, x, False), formulas.bound(row, x, True)],
        results=(None, None),
        many_dims=False,
        pack=torch.return_types.aminmax,
    ),
    Operation(
        "sum",
        _with_dim("sum"),
        lambda row, x, _: [formulas.total(row, x)],
        inputs="number",
        promotes=True,
    ),
    Operation(
        "prod",
        _with_dim("prod"),
        lambda row, x, _: [formulas.product(row, x)],
        inputs="number",
        many_dims=False,
        promotes=True,
    ),
    Operation("mean", _with_dim("mean"), lambda row, x, _: [formulas.mean(row, x)], inputs="float"),
    Operation(
        "count_nonzero",
        lambda x, given: torch.count_nonzero(x, given.dim),
        lambda row, x, _: [formulas.count_nonzero(row, x)],
        results=(torch.int64,),
    ),
    *(
        Operation(
            name,
            _with_dim(name),
            functools.partial(_spread, root="std" in name, mean="mean" in name),
            results=(None, None) if "mean" in name else (None,),
            inputs="float",
            pack=tuple if "mean" in name else operator.itemgetter(0),
        )
        for name in ("var", "std", "var_mean", "std_mean")
    ),
    Operation(
        "logsumexp", _logsumexp, lambda row, x, _: [formulas.logsumexp(row, x)], inputs="float"
    ),
    Operation(
        "vector_norm",
        lambda x, given: torch.linalg.vector_norm(
            x, given.parameter, given.dim, given.keepdim, dtype=given.dtype
        ),
        lambda row, x, order: [formulas.vector_norm(row, x, order)],
        inputs="float",
    ),
    Operation(
        "softmax",
        lambda x, given: torch.softmax(x, given.dim, dtype=given.dtype),
        lambda row, x, _: [formulas.softmax(row, x)],
        inputs="float",
        many_dims=False,
        elementwise=True,
    ),
    Operation(
        "log_softmax",
        lambda x, given: torch.log_softmax(x, given.dim, dtype=given.dtype),
        lambda row, x, _: [formulas.log_softmax(row, x)],
        inputs="float",
        many_dims=False,
        elementwise=True,
    ),
]

OPERATIONS = {operation.name: operation for operation in _OPERATIONS}
SCANS = {name: operation for name, operation in OPERATIONS.items() if operation.scan}
