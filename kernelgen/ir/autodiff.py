"""The backward pass of a computation, as further computations.

The first runs over the same rows, and computes again what the forward pass did, so nothing was
saved. An input that was broadcast across rows, such as a weight, needs a sum over other axes:
it gets a computation of its own, which reads the first one's per-row results.
"""

from __future__ import annotations

import dataclasses
import math
from collections import defaultdict
from collections.abc import Callable, Sequence
from dataclasses import dataclass

import torch

from truefold.kernelgen.ir import monoids
from truefold.kernelgen.ir.computation import Computation, TensorSpec, access_of, is_one
from truefold.kernelgen.ir.expression import Node, apply, cast, const, substitute, walk, where
from truefold.kernelgen.ir.indexing import Assembled, Index


class NoGradient(Exception):
    """This computation's gradient is left to torch."""


@dataclass(frozen=True)
class Step:
    """A computation, whose inputs are the forward inputs, the outputs' gradients, and then the
    first step's outputs. `inputs[i]` is the input whose gradient output `i` is, if any."""

    computation: Computation
    inputs: tuple[int | None, ...]


def _share(wins: Node, ties: Node, grad: Node) -> Node:
    return where(ties, grad * 0.5, where(wins, grad, 0))


def _power(g: Node, y: Node, a: Node, b: Node) -> tuple[Node, ...]:
    by_base = where(b.eq(0), 0, g * b * apply("pow", a, b - 1))
    return by_base, where(a.eq(0) & (b >= 0), 0, g * y * apply("log", a))


# From a result's gradient `g`, the result `y` and the operands, to the operands' gradients.
_RULES: dict[str, Callable[..., Sequence[Node | None]]] = {
    "add": lambda g, y, a, b: (g, g),
    "sub": lambda g, y, a, b: (g, -g),
    "mul": lambda g, y, a, b: (g * b, g * a),
    "rounded_mul": lambda g, y, a, b: (g * b, g * a),
    "div": lambda g, y, a, b: (g / b, -g * (y / b)),
    "fast_div": lambda g, y, a, b: (apply("fast_div", g, b), -g * apply("fast_div", y, b)),
    "where": lambda g, y, test, a, b: (None, where(test, g, 0), where(test, 0, g)),
    "maximum": lambda g, y, a, b: (_share(~(a < b), a.eq(b), g), _share(~(b < a), a.eq(b), g)),
    "minimum": lambda g, y, a, b: (_share(~(a > b), a.eq(b), g), _share(~(b > a), a.eq(b), g)),
    "abs": lambda g, y, x: (g * (cast(x > 0, x.dtype) - cast(x < 0, x.dtype)),),
    "exp": lambda g, y, x: (g * y,),
    "fast_exp": lambda g, y, x: (g * y,),
    "expm1": lambda g, y, x: (g * (y + 1),),
    "log": lambda g, y, x: (g / x,),
    "log1p": lambda g, y, x: (g / (x + 1),),
    "sqrt": lambda g, y, x: (g / (y * 2),),
    "root": lambda g, y, x: (where(y.eq(0), 0, g / (y * 2)),),
    "rsqrt": lambda g, y, x: (g * -0.5 * (y * y * y),),
    "pow": _power,
    "tanh": lambda g, y, x: (g * (1 - y * y),),
    "erf": lambda g, y, x: (g * (2 / math.sqrt(math.pi)) * apply("exp", -(x * x)),),
    "sin": lambda g, y, x: (g * apply("cos", x),),
    "cos": lambda g, y, x: (-g * apply("sin", x),),
    "cast": lambda g, y, x: (cast(g, x.dtype),),
    "round": lambda g, y, x: (g,),
}
_FLAT = ("detach", "floor", "ceil", "trunc", "rint")


def differentiate(
    forward: Assembled, grads: Sequence[TensorSpec | None], needed: Sequence[bool]
) -> list[Step]:
    """The steps that give the `needed` inputs' gradients. Inputs that get none are left out.

    Raises:
        NoGradient: An operation has no rule here, or an input is read through an odd view.
    """
    given = [spec for spec in grads if spec is not None]
    first = blank_copy(forward.computation, given, f"{forward.computation.title}_backward")
    if first.serial is not None:
        raise NoGradient
    leaves = leaf_gradients(first, _seeds(forward.computation, first, grads), needed)
    walks = [forward.walks[load] for load in leaves]
    if None in walks or len({each[0] for each in walks if each}) < len(walks):
        raise NoGradient

    own: list[int | None] = []
    summed = []
    for (load, grad), each in zip(leaves.items(), walks, strict=True):
        assert each is not None
        buffer, axes = each[0], _axes(each[1], first.inputs[each[0]].sizes, first)
        spec = TensorSpec.contiguous(first.inputs[buffer].sizes, first.inputs[buffer].dtype)
        level = _every(first) if _is_per_element(first, load) else _kept(first)
        if not set(axes) <= set(level):
            raise NoGradient  # An expanded input: each copy has a gradient of its own.
        missing = tuple(axis for axis in level if axis not in axes)
        if missing:
            summed.append((buffer, grad, spec, first.strides_over(axes), missing, level))
        else:
            first.store(grad, spec, first.strides_over(axes))
            own.append(buffer)

    # What the sums need of each row is stored by the first step, and loaded by theirs.
    roots = [grad for _, grad, *_ in summed]
    fields = [each for each in walk(roots, lambda n: n.op != "field") if each.op == "field"]
    fields_at = len(first.inputs) + len(first.outputs)
    for field in fields:
        first.store_rows(field, field.dtype)
        own.append(None)
    steps = [Step(first, tuple(own))] if own else []
    for buffer, grad, spec, strides, missing, level in summed:
        step = blank_copy(first, first.outputs, first.title)
        step.sizes = tuple(size if axis in level else 1 for axis, size in enumerate(step.sizes))
        step.reduced, by_row = missing, first.strides_over(_kept(first))
        loads = {field: step.load(fields_at + n, by_row) for n, field in enumerate(fields)}
        (grad,) = substitute([grad], loads)
        step.store(monoids.total(grad.dtype)(grad)[0], spec, strides)
        steps.append(Step(step, (buffer,)))
    return steps


def blank_copy(
    computation: Computation, more_inputs: Sequence[TensorSpec], title: str
) -> Computation:
    """The same space and loads, with more inputs and no outputs."""
    return dataclasses.replace(
        computation,
        title=title,
        inputs=[*computation.inputs, *more_inputs],
        outputs=[],
        accesses=list(computation.accesses),
        numbers=list(computation.numbers),
        stores=[],
    )


def _seeds(
    forward: Computation, backward: Computation, grads: Sequence[TensorSpec | None]
) -> list[tuple[Node, Node, bool]]:
    """Each output's value, its gradient, and whether it has an element for each point."""
    seeds, buffer = [], len(forward.inputs)
    for (access, value), spec in zip(forward.stores, grads, strict=True):
        if spec is not None:
            axes = [a for a, stride in enumerate(forward.accesses[access].strides) if stride]
            real = [s for n, s in zip(spec.sizes, spec.strides, strict=True) if not is_one(n)]
            strides = dict(zip(axes, real, strict=True))
            grad = backward.load(buffer, [strides.get(a, 0) for a in _every(forward)])
            seeds.append((value, grad, any(axis in axes for axis in forward.reduced)))
            buffer += 1
    return seeds


def leaf_gradients(
    space: Computation, seeds: Sequence[tuple[Node, Node, bool]], needed: Sequence[bool]
) -> dict[Node, Node]:
    """For each load, its gradient at one point, or for one row if it is the same along it."""
    order = walk(value for value, _, _ in seeds)
    live: set[Node] = set()
    per_element: set[Node] = set()
    for each in order:
        wanted = each.op == "load" and needed[space.accesses[each.detail[0]].buffer or 0]
        flows = each.op not in _FLAT and any(arg in live for arg in each.args)
        if (wanted or flows) and (each.is_float or each.op == "fold"):
            live.add(each)
        inherits = each.op != "fold" and any(arg in per_element for arg in each.args)
        if inherits or _is_per_element(space, each):
            per_element.add(each)

    # Terms are kept apart by whether they stand for one element or for a whole row.
    terms: dict[tuple[Node, bool], list[Node]] = defaultdict(list)
    for value, grad, elementwise in seeds:
        terms[value, elementwise].append(grad)

    def gradient(value: Node) -> Node:
        elementwise = _sum(terms[value, True], value.dtype)
        if value not in per_element and terms[value, True]:
            elementwise = monoids.total(value.dtype)(elementwise)[0]
        return elementwise + _sum(terms[value, False], value.dtype)

    leaves = {}
    for each in reversed(order):
        if each.op == "fold" and each in live:
            state = monoids.fields_of(each)
            if not any(terms[field, kind] for field in state for kind in (False, True)):
                continue
            if each.detail.gradient is None:
                raise NoGradient
            grads = tuple(map(gradient, state))
            terms[each.args[0], True].append(each.detail.gradient(each.args, state, grads))
        elif (
            each not in live or each.op == "field" or not (terms[each, True] or terms[each, False])
        ):
            continue
        elif each.op == "load":
            leaves[each] = gradient(each)
        elif each.op in _RULES:
            found = _RULES[each.op](gradient(each), each, *each.args)
            for arg, term in zip(each.args, found, strict=True):
                if term is not None:
                    terms[arg, each in per_element].append(term)
        else:
            raise NoGradient
    return leaves


def _sum(terms: Sequence[Node], dtype: torch.dtype) -> Node:
    return sum(terms, const(0, dtype))


def _is_per_element(space: Computation, value: Node) -> bool:
    access = access_of(value)
    return access is not None and any(space.accesses[access].strides[a] for a in space.reduced)


def _every(space: Computation) -> list[int]:
    return list(range(len(space.sizes)))


def _kept(space: Computation) -> list[int]:
    return [axis for axis in _every(space) if axis not in space.reduced]


def _axes(index: Index, sizes: Sequence[int], space: Computation) -> list[int]:
    """The axis of each dim of an input, which must be read whole, and in no stranger way."""
    axes = []
    for at, size in zip(index, sizes, strict=True):
        moving = [axis for axis, step in enumerate(at.steps) if step]
        if is_one(size):
            continue
        if len(moving) != 1 or at.valid is not None or space.sizes[moving[0]] != size:
            raise NoGradient
        axes += moving
    if len(set(axes)) < len(axes):
        raise NoGradient
    return axes
