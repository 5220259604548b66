"""The rules for top-k and for sampling."""

from __future__ import annotations

import dataclasses
import functools

import torch

from truefold.kernelgen.aten import iteration_space
from truefold.kernelgen.aten.lazy import Context, History, Lazy, Site
from truefold.kernelgen.aten.rules import AtenCall, Rules
from truefold.kernelgen.ir import selection
from truefold.kernelgen.ir.computation import contiguous_strides
from truefold.kernelgen.ir.expression import Node, apply, const, convert
from truefold.kernelgen.ir.formulas import Row
from truefold.kernelgen.ir.indexing import Index, Term
from truefold.kernelgen.ir.opcodes import Op

RULES = Rules()


@RULES.of("topk", "truefold::topk")
def _topk(call: AtenCall) -> list[Lazy]:
    x, k, largest = call.first, call.args["k"], bool(call.args["largest"])
    if not x.sizes or x.dtype is torch.bool:
        raise call.refusal("its input has no dims, or is bool")
    if not isinstance(k, int) or not 1 <= k <= selection.MAX_K:
        raise call.refusal(f"k is not a fixed number from 1 to {selection.MAX_K}")
    dim = call.args["dim"] % len(x.sizes)
    # To the iteration space, each of the `k` results is a fold over the whole row.
    site = Site("topk", (*call.sizes, x.sizes[dim]), (len(x.sizes),))

    def element(number: int, context: Context, index: Index) -> Node:
        row, inner, inside = _enter(call, context, site, index)
        each = inner.element(x, (*index[:dim], inside[-1], *index[dim + 1 :]))
        rank = index[dim].position(context.space)
        value, position = selection.ranked(row, each, x.dtype, rank, k, largest)
        if number or not value.is_float:
            return position if number else value
        # The gradient is that of a gather, which a forward kernel never makes.
        terms = (Term(position, x.sizes[dim]),)
        valid = (position >= 0) & (index[dim].valid or const(True, torch.bool))
        at = dataclasses.replace(context.zero, valid=valid, terms=terms)
        return apply(Op.OVERWRITE, context.element(x, (*index[:dim], at, *index[dim + 1 :])), value)

    history = History.of([x.history.moved()], site, discontinuous=x.is_computed_float)
    return [
        Lazy(call.sizes, dtype, functools.partial(element, number), history)
        for number, (_, dtype) in enumerate(call.results)
    ]


@RULES.of("truefold::sample")
def _sample(call: AtenCall) -> list[Lazy]:
    logits = call.first
    if logits.dtype not in selection.DRAW_TYPES or logits.sizes[-1] > selection.MAX_CLASSES:
        raise call.refusal(f"its logits are {logits.dtype}, or its rows are too long")
    site = Site("sample", logits.sizes, (len(call.sizes),))
    given = {
        name: call.args[name] for name in selection.DRAW_SETTINGS if call.args[name] is not None
    }

    def element(context: Context, index: Index) -> Node:
        row, inner, inside = _enter(call, context, site, index)
        number = context.offset(index, contiguous_strides(call.sizes)).position(context.space)
        settings = {name: context.element(each, index) for name, each in given.items()}
        logit = convert(inner.element(logits, inside), logits.dtype)
        return selection.drawn(
            row, logit, context.element(call.args["seed"], index), number, settings
        )

    jumps = any(each.is_computed_float for each in call.tensors)
    history = History.of([each.history for each in call.tensors], site, discontinuous=jumps)
    return [Lazy(call.sizes, call.dtype, element, history)]


def _enter(
    call: AtenCall, context: Context, site: Site, index: Index
) -> tuple[Row, Context, Index]:
    if call.known(site.sizes[-1] == 0):
        raise call.refusal("its rows are empty")
    row, inner, inside = iteration_space.enter(context, site, (*index, context.zero))
    if row.serial or len(context.space.real(row.axes)) > 1:
        raise call.refusal("its dim is not one whole axis of the kernel")
    return Row(row.computation, tuple(context.space.real(row.axes))), inner, inside
