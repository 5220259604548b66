"""Reverse-mode differentiation of an expression, down to its loads.

A gradient is a sum of terms. Each term has a domain: the axes over which it has yet to be summed.
That of a weight, which all rows share, is still one term for each element when it gets there.
"""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Iterable, Sequence
from typing import NamedTuple

from truefold.kernelgen.errors import NoGradient
from truefold.kernelgen.ir import monoids, ops, scan_gradients, scans
from truefold.kernelgen.ir.computation import Axes, Computation
from truefold.kernelgen.ir.expression import Node, const
from truefold.kernelgen.ir.opcodes import Op

Terms = dict[Axes, Node]


class Seed(NamedTuple):
    """An output's value, its gradient, and the axes along which the output has elements."""

    value: Node
    grad: Node
    domain: Axes


def leaf_gradients(
    space: Computation, seeds: Sequence[Seed], needed: Sequence[bool]
) -> dict[Node, Terms]:
    """The gradient of each load of a `needed` input.

    Raises:
        NoGradient: It passes through something that has no rule here.
    """
    axes = space.axes_under(seed.value for seed in seeds)
    live, row = _live(space, axes, needed), frozenset(space.reduced)
    terms: dict[Node, Terms] = defaultdict(dict)

    def add(value: Node, domain: Axes, term: Node | None) -> None:
        if term is not None and value in live:
            so_far = terms[value].get(domain)
            terms[value][domain] = term if so_far is None else so_far + term

    def summed(value: Node, over: Axes) -> Terms:
        """The terms of `value`, each summed over those of `over` that are in its domain."""
        for domain in [each for each in terms[value] if each & over]:
            add(value, domain - over, total(terms[value].pop(domain), domain & over))
        return terms[value]

    for seed in seeds:
        add(seed.value, seed.domain, seed.grad)
    leaves = {}
    for each in reversed(axes):
        if each not in live or each.op is Op.FIELD:
            continue
        if each.op is Op.FOLD:
            fields = [summed(field, each.detail.axes) for field in monoids.fields_of(each)]
            for domain in dict.fromkeys(domain for field in fields for domain in field):
                grads = [field.get(domain) for field in fields]
                add(each.args[0], domain | each.detail.axes, _through_fold(each, grads))
        elif each.op is Op.SCAN:
            fields = [terms[field] for field in scans.reached(each)]
            for domain in dict.fromkeys(domain for field in fields for domain in field):
                grads = [field.get(domain) for field in fields]
                through = scan_gradients.through_scan(space, each, grads)
                for arg, term in zip(each.args[:-1], through, strict=True):
                    add(arg, domain, term)
        elif each.op is Op.LOAD:
            if terms[each]:
                leaves[each] = terms[each]
        else:
            # What a row shares is summed at once, so that the rest is done once for each row.
            shared = not axes[each] & row and all(row <= d or not row & d for d in terms[each])
            for domain, grad in summed(each, row if shared else frozenset()).items():
                found = ops.TABLE[each.op].derivative(grad, each, *ops.with_detail(each, each.args))
                for arg, term in zip(each.args, found, strict=True):
                    add(arg, domain, term)
    return leaves


def total(term: Node, axes: Iterable[int]) -> Node:
    """The sum of `term` over `axes`."""
    axes = frozenset(axes)
    return monoids.total(term.dtype).over(axes, term)[0] if axes else term


def _live(space: Computation, nodes: Iterable[Node], needed: Sequence[bool]) -> set[Node]:
    """The nodes that lie between a `needed` input and an output."""
    live: set[Node] = set()
    for each in nodes:
        if each.op is Op.LOAD:
            flows = needed[space.accesses[each.detail.access].buffer or 0]
        else:
            flows = each.op is not Op.DETACH and any(arg in live for arg in each.args)
        if flows and (each.is_float or each.op in (Op.FOLD, Op.SCAN)):
            live.add(each)
    return live


def _through_fold(fold: Node, grads: Sequence[Node | None]) -> Node:
    reduction, axes, serial = fold.detail
    if reduction.gradient is None or serial:
        raise NoGradient
    state = monoids.fields_of(fold)
    whole = tuple(grad or const(0, field.dtype) for grad, field in zip(grads, state, strict=True))
    found: Node = reduction.gradient(fold.args, state, whole, lambda term: total(term, axes))
    return found
