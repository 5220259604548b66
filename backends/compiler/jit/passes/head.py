"""Makes a linear layer and its cross-entropy one call, which never holds all the logits.

It works on Dynamo's graph, ahead of autograd, since the fused head has its own backward pass.
"""

from __future__ import annotations

import inspect
import math
import operator
from dataclasses import dataclass, field
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor
from torch.fx import Graph, Node

from truefold import reductions
from truefold.compat.torch_internals.graphs import export

# With fewer classes than this for each feature, the logits cost about what the input does.
_MIN_CLASSES_PER_FEATURE = 2

_COPIES = ("bfloat16", "clone", "contiguous", "double", "float", "half", "to", "type", "type_as")
_RESHAPES = ("reshape", "view")
_METADATA = ("dim", "numel", "size")
_SIGNATURE = inspect.signature(F.cross_entropy)


class _Unfit(Exception):
    """A cross-entropy cannot take the fused head. With no reason, it is of no wide linear layer."""


@dataclass
class _Match:
    """The logits are `softcap * tanh(scale * linear)`, or with no cap, `scale * linear`.

    Attributes:
        chain: The calls from the loss back to the linear layer.
        rows: Those among them that pick or arrange rows.
    """

    chain: list[Node] = field(default_factory=list)
    rows: list[Node] = field(default_factory=list)
    scale: float = 1.0
    softcap: float | None = None


def fuse_heads(graph: Graph) -> list[str]:
    """Rewrites each head that it can. It returns what it did, and why it left any other."""
    notes = []
    for loss in graph.find_nodes(op="call_function", target=F.cross_entropy):
        given = _SIGNATURE.bind(*loss.args, **loss.kwargs)
        given.apply_defaults()
        try:
            match = _match(loss, given.arguments["input"])
            _check(match, given.arguments)
        except _Unfit as why:
            notes += [f"a cross-entropy holds all its logits: {reason}" for reason in why.args]
        else:
            _rewrite(loss, match, given.arguments)
            notes.append("a linear layer and its cross-entropy are the fused head")
    return notes


def fused_head(
    x: Tensor,
    weight: Tensor,
    bias: Tensor | None,
    target: Tensor,
    scale: float,
    products: torch.dtype,
    options: dict[str, Any],
) -> Tensor:
    """The loss, with operands of the type that the linear layer had: autocast may have ended."""
    if not math.isclose(scale, 1):
        x, bias = x * scale, None if bias is None else bias * scale
    mixed = any(each is not None and each.dtype != products for each in (x, weight, bias))
    with torch.autocast(x.device.type, products if mixed else None, enabled=mixed):
        return reductions.linear_cross_entropy(x, weight, target, linear_bias=bias, **options)


def _name(node: Node) -> str:
    if node.op == "call_method":
        return str(node.target)
    known = node.op == "call_function" and any(
        getattr(owner, getattr(node.target, "__name__", ""), None) is node.target
        for owner in (torch, F, operator)
    )
    return node.target.__name__ if known else ""  # type: ignore[union-attr]


def _example(node: Any) -> Tensor:
    value = node.meta.get("example_value") if isinstance(node, Node) else None
    if not isinstance(value, Tensor):
        raise _Unfit
    return value


def _match(loss: Node, node: Any) -> _Match:
    match = _Match([loss])
    if _example(node).dim() == 3 and _swaps_last_dims(node):
        match.chain.append(node)
        node = node.args[0]
    elif _example(node).dim() != 2:
        raise _Unfit
    while (name := _name(node)) not in ("linear", "matmul"):
        match.chain.append(node)
        if not name or not node.args:
            raise _Unfit
        source, *rest = node.args[::-1] if name == "mul" and _is_factor(node.args[0]) else node.args
        before, after = _example(source), _example(node)
        if not before.dim() or export.size_key(before.shape[-1]) != export.size_key(
            after.shape[-1]
        ):
            raise _Unfit
        if name in ("mul", "div", "truediv") and not node.kwargs and _is_factor(*rest):
            match.scale *= rest[0] if name == "mul" else 1 / rest[0]
        elif name == "tanh" and match.softcap is None:
            match.softcap, match.scale = match.scale, 1.0
        elif _arranges_rows(name, node):
            match.rows.append(node)
        elif name not in _COPIES or not _holds(before, after):
            raise _Unfit
        node = source
    match.chain.append(node)
    return match


def _is_factor(value: Any) -> bool:
    return isinstance(value, int | float) and 0 < value < math.inf


def _holds(before: Tensor, after: Tensor) -> bool:
    wide = torch.promote_types(before.dtype, after.dtype) == after.dtype
    return wide and after.is_floating_point() and before.device == after.device


def _swaps_last_dims(node: Node) -> bool:
    dims = export.leaves(node.args[1:])
    orders = {"transpose": ([1, 2], [2, 1]), "permute": ([0, 2, 1],)}.get(_name(node), ())
    return [dim % 3 if isinstance(dim, int) else None for dim in dims] in orders


def _arranges_rows(name: str, node: Node) -> bool:
    """Whether a call that keeps the last dim's size leaves each row whole and in order."""
    rank, arguments = _example(node.args[0]).dim(), export.leaves(node.args[1:])
    if name in _RESHAPES:
        sizes = (n.meta.get("example_value") if isinstance(n, Node) else n for n in arguments)
        return not node.kwargs and all(isinstance(n, int | torch.SymInt) for n in sizes)
    if name == "flatten":
        last = node.kwargs.get("end_dim", arguments[1] if arguments[1:] else -1)
        return isinstance(last, int) and last % rank != rank - 1
    if name != "getitem":
        return False
    index = node.args[1] if isinstance(node.args[1], tuple) else (node.args[1],)
    if not all(each is ... or type(each) in (int, slice) for each in index):
        return False
    return index[-1] in (..., slice(None)) or (... not in index and len(index) < rank)


def _operands(linear: Node) -> tuple[Any, Any, Any]:
    names = ("input", "weight", "bias") if _name(linear) == "linear" else ("input", "other", "")
    given = dict(zip(names, linear.args, strict=False)) | linear.kwargs
    return given.get(names[0]), given.get(names[1]), given.get(names[2])


def _check(match: _Match, given: dict[str, Any]) -> None:
    x, weight, bias = _operands(match.chain[-1])
    features, classes = _example(x).shape[-1], _example(match.chain[-1]).shape[-1]
    if _example(weight).dim() != 2 or (bias is not None and _example(bias).shape != (classes,)):
        raise _Unfit
    if classes < _MIN_CLASSES_PER_FEATURE * features:
        raise _Unfit
    for reader, node in zip(match.chain, match.chain[1:], strict=False):
        for user in node.users.keys() - {reader}:
            if user.op == "output":
                raise _Unfit("the compiled code returns them, or keeps them across a graph break")
            if _name(user) not in _METADATA:
                raise _Unfit(f"{_name(user) or user.name} reads them too")
    if _example(given["target"]).dtype != torch.int64:
        raise _Unfit("its targets are not int64 classes")
    if given["size_average"] is not None or given["reduce"] is not None:
        raise _Unfit("it is given size_average or reduce")
    if any(isinstance(given[name], Node) for name in ("ignore_index", "label_smoothing")):
        raise _Unfit("its ignore_index or label_smoothing is not a constant")


def _rewrite(loss: Node, match: _Match, given: dict[str, Any]) -> None:
    graph, linear = loss.graph, match.chain[-1]
    with graph.inserting_before(linear):
        # The copies keep the values and the grad mode of this place. None is ever made.
        x, weight, bias = (n and graph.call_method("clone", (n,)) for n in _operands(linear))
        weight = weight if _name(linear) == "linear" else graph.call_method("t", (weight,))
        features = graph.call_method("size", (x, -1))
    with graph.inserting_before(loss):
        for node in reversed(match.rows):
            if _name(node) in _RESHAPES:
                x = graph.call_method("reshape", (x, *export.leaves(node.args[1:])[:-1], features))
            else:
                x = graph.create_node(node.op, node.target, (x, *node.args[1:]), node.kwargs)
    options = {n: given[n] for n in ("weight", "reduction", "ignore_index", "label_smoothing")}
    options |= {"softcap": match.softcap, "dtype": _example(loss).dtype}
    scale = match.scale * (match.softcap or 1)
    loss.target, loss.kwargs = fused_head, {}
    loss.args = (x, weight, bias, given["target"], scale, _example(linear).dtype, options)
    for node in match.chain[1:]:
        if not node.users:
            graph.erase_node(node)
