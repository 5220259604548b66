"""Builds each operation in its simplest form, and brings old expressions up to date."""

from __future__ import annotations

from truefold.symshape import division, logic, prover
from truefold.symshape.expression import Expr, Terms, accumulate, by_age, without
from truefold.symshape.facts import Facts
from truefold.symshape.operations import OPERATIONS, result_kind

_MAX_EXPANDED_POWER = 8


def build(facts: Facts, op: str, *args: Expr) -> Expr:
    """The operation `op` of the table on `args`, which are already simplified."""
    pool = facts.pool
    if op in logic.COMPARISONS:
        return logic.compare(facts, op, *args)
    if op == "and" or op == "or":
        return logic.connect(facts, op, args)
    if op == "not":
        return logic.recall(facts, logic.negate(facts, args[0]))
    kind = result_kind(op, args)
    if all(arg.value is not None for arg in args):
        return pool.constant(OPERATIONS[op].function(*[arg.value for arg in args]))
    if kind is float:
        return pool.atom(op, float, args)
    if kind is bool:
        return logic.recall(facts, pool.atom(op, bool, args))
    if op == "floordiv":
        return division.floordiv(facts, *args)
    if op == "mod":
        return division.mod(facts, *args)
    if op == "group":
        return pool.group(args[0])
    if op == "min" or op == "max":
        return extreme(facts, op, args)
    if op == "pow" and args[1].value is not None and 0 <= args[1].value <= _MAX_EXPANDED_POWER:
        product = pool.one
        for _ in range(args[1].value):
            product = pool.mul(product, args[0])
        return product
    if op in ("bitand", "bitor", "bitxor"):
        return _bitwise(facts, op, *args)
    return facts.settle(pool.atom(op, int, args))


def extreme(facts: Facts, op: str, args: tuple[Expr, ...]) -> Expr:
    """`min` or `max` of integers, less each operand that another is known to beat."""
    pool = facts.pool
    if len(args) == 2:
        for larger, smaller in (args, args[::-1]):
            if facts.bounds(larger)[0] >= facts.bounds(smaller)[1]:
                return larger if op == "max" else smaller

    def beats(a: Expr, b: Expr) -> bool:
        return prover.at_least(facts, a, b) if op == "max" else prover.at_least(facts, b, a)

    kept = logic.flatten(op, args[:1])
    for new in logic.flatten(op, args[1:]):
        # The cap matters only for a loaded expression, which may have any number of operands.
        rivals, others = kept[: logic.MAX_FLATTENED], kept[logic.MAX_FLATTENED :]
        if not any(beats(old, new) for old in rivals):
            kept = [*(old for old in rivals if not beats(new, old)), *others, new]
    if len(kept) == 1:
        return kept[0]
    return facts.settle(pool.atom(op, int, tuple(sorted(kept, key=by_age))))


def _bitwise(facts: Facts, op: str, a: Expr, b: Expr) -> Expr:
    pool = facts.pool
    if a.value is not None or (b.value is None and b.serial < a.serial):
        a, b = b, a
    if a is b:
        return pool.zero if op == "bitxor" else a
    mask = b.value
    if op == "bitand" and mask is not None:
        if mask >= 0 and mask & (mask + 1) == 0:
            return division.mod(facts, a, pool.integer(mask + 1))
        if mask < 0 and -mask & ~mask == 0:
            return pool.affine(division.floordiv(facts, a, pool.integer(-mask)), -mask)
    return a if mask == 0 else facts.settle(pool.atom(op, int, (a, b)))


def simplify(facts: Facts, expr: Expr) -> Expr:
    """`expr`, rebuilt with all that has been learned since it was made."""
    if not expr.mask & facts.guarded:
        return expr
    found = facts.simplified.get(expr)
    if found is None:
        if expr in facts.truths:
            found = logic.recall(facts, expr)
        elif expr in facts.replacements:
            found = simplify(facts, facts.replacements[expr])
        elif expr.op == "symbol":
            found = facts.settle(expr)
        elif expr.op == "sum":
            found = _simplify_sum(facts, expr)
        else:
            found = rebuild(facts, expr)
        facts.simplified[expr] = found
    return found


def rebuild(facts: Facts, atom: Expr) -> Expr:
    """`atom`'s operation on its simplified operands."""
    return build(facts, atom.op, *[simplify(facts, arg) for arg in atom.args])


def _simplify_sum(facts: Facts, expr: Expr) -> Expr:
    pool = facts.pool
    changed = False
    for atom in expr.args:
        changed |= simplify(facts, atom) is not atom
    if changed:
        total: Terms = {}
        for monomial, coefficient in expr.terms.items():
            product = pool.one
            for atom in monomial:
                product = pool.mul(product, simplify(facts, atom))
            accumulate(total, product.terms, coefficient)
        expr = pool.polynomial(total)
    return finish(facts, expr)


def finish(facts: Facts, expr: Expr) -> Expr:
    """The last steps for a polynomial whose atoms are already simplified."""
    if expr.op != "sum":
        return expr
    if expr.mask & facts.remainders:
        expr = _undo_exact_divisions(facts, expr)
    return facts.settle(expr) if expr.mask in facts.ranged_masks else expr


def _undo_exact_divisions(facts: Facts, expr: Expr) -> Expr:
    """Turns `8 * (n // 8)` into `n`, once `n % 8` is known to be 0."""
    for atom in expr.args:
        if atom.op != "floordiv" or not atom.mask & facts.remainders:
            continue
        if division.mod(facts, *atom.args).value is None:
            continue
        inside = {m: c for m, c in expr.terms.items() if atom in m}
        cofactor = {without(m, (atom,)) or (): c for m, c in inside.items()}
        product = division.undo_division(facts, cofactor, atom) if inside else None
        if product is not None:
            expr = facts.pool.add(facts.pool.add(expr, facts.pool.polynomial(inside), -1), product)
    return expr
