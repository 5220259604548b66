"""Turns a condition that has just been guarded into facts."""

from __future__ import annotations

from collections.abc import Container

from truefold.symshape import logic, rewriting
from truefold.symshape.expression import Expr, symbols_in
from truefold.symshape.facts import Facts
from truefold.symshape.intervals import INF

# Replacements nest inside one another, so these keep their total depth small.
_MAX_CHAIN = 10
_MAX_REPLACEMENT_DEPTH = 6
_MAX_REPLACEMENT_TERMS = 16


def learn(facts: Facts, condition: Expr, hinted: Container[Expr]) -> None:
    """Adds `condition` to `facts`. `hinted` holds the symbols that have a hint."""
    waiting = [condition]
    while waiting:
        waiting += _record(facts, waiting.pop(), hinted)
        facts.forget_conclusions()
        while facts.eliminated:
            # What was known of an eliminated symbol is now known of its replacement.
            stale = facts.mentions.pop(facts.eliminated.pop(), [])
            try:
                waiting += [rewriting.rebuild(facts, each) for each in stale]
            except (ArithmeticError, ValueError):
                continue  # Past a limit, or undefined there. The facts stand as they were stated.


def _record(facts: Facts, condition: Expr, hinted: Container[Expr]) -> list[Expr]:
    """Files one condition, and returns the further ones that it implies."""
    if condition.value is not None or condition in facts.truths:
        return []
    facts.guarded |= condition.mask
    facts.truths[condition] = True
    facts.truths[logic.negate(facts, condition)] = False
    op, args = condition.op, condition.args
    if op == "and":
        return list(args)
    if op == "not" and args[0].op == "or":
        return [logic.negate(facts, part) for part in args[0].args]
    for symbol in symbols_in(condition):
        facts.mentions.setdefault(symbol, []).append(condition)
    if logic.is_relation(condition):
        base, bound = args[0], args[1].value
        if op == "ne":
            facts.exclude(base, bound)
        else:
            facts.narrow(base, (-INF if op == "le" else bound, INF if op == "ge" else bound))
            low, high = facts.bounds(base)
            if low == high and 1 < len(base.terms) <= _MAX_REPLACEMENT_TERMS:
                _eliminate(facts, facts.pool.affine(base, 1, -low), hinted)
    return []


def _eliminate(facts: Facts, zero: Expr, hinted: Container[Expr]) -> None:
    """Solves `zero == 0` for one of its symbols, if it can be solved without dividing."""
    if zero.depth > _MAX_REPLACEMENT_DEPTH:
        return
    if any(symbol in facts.replacements for symbol in symbols_in(zero)):
        return  # It will come round again, restated.
    pool, chains = facts.pool, facts.chain_lengths
    lone = [x for x in zero.args if x.op == "symbol" and zero.terms.get((x,)) in (1, -1)]
    for symbol in sorted(lone, key=lambda x: (x in hinted, chains.get(x, 0), -x.serial)):
        value = pool.add(symbol, zero, -zero.terms[(symbol,)])
        others = symbols_in(value)
        chain = chains.get(symbol, 0) + 1
        loses_hint = symbol in hinted and not all(other in hinted for other in others)
        if symbol in others or loses_hint or chain > _MAX_CHAIN:
            continue
        facts.narrow(value, facts.bounds(symbol))
        facts.replacements[symbol] = value
        facts.eliminated.append(symbol)
        for other in others:
            chains[other] = max(chains.get(other, 0), chain)
        return
