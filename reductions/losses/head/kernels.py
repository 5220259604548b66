"""The head's computations between its products, on tensors that have names.

Every tensor is 2-D and broadcasts: logits are [tokens, classes], what a token has is
[tokens, 1], what a class has is [1, classes], and a total is [1, 1].
"""

from __future__ import annotations

from collections.abc import Callable, Mapping
from typing import NamedTuple

import torch

from truefold.kernelgen.ir import formulas, monoids
from truefold.kernelgen.ir.computation import Computation, TensorSpec
from truefold.kernelgen.ir.expression import Node, apply, cast, const, settled, where
from truefold.kernelgen.ir.formulas import Row
from truefold.kernelgen.ir.opcodes import Op
from truefold.reductions.losses.head.problem import Settings

Specs = Mapping[str, TensorSpec]

# Its exponential is 0 in every type, and unlike -inf it can be multiplied by that.
_NEGLIGIBLE = -1000


class Context(NamedTuple):
    """The numbers that a computation needs.

    Attributes:
        classes: How many the whole vocabulary has.
        first: The class of the logits' first column.
        gain: A factor on the logits' gradient, which the products take out again.
    """

    settings: Settings
    classes: int
    first: int = 0
    gain: float = 1.0


class Step(NamedTuple):
    """A computation with no stores yet: its results for each row, and its first input's update."""

    space: Computation
    results: dict[str, Node]
    update: Node | None = None


Describe = Callable[[Specs, Context], Step]


def statistics(specs: Specs, context: Context) -> Step:
    """All that the loss needs to know of each row of logits."""
    terms = _Terms("head_statistics", specs, context, (1,))
    return Step(terms.space, terms.statistics())


def gradient(specs: Specs, context: Context) -> Step:
    """Replaces some columns of the logits with their gradient, given the rows' statistics."""
    terms = _Terms("head_gradient", specs, context, (1,))
    return Step(terms.space, {}, terms.gradient({name: terms[name] for name in specs}))


def statistics_and_gradient(specs: Specs, context: Context) -> Step:
    """Both at once, so that the second sweep finds its row in the cache."""
    terms = _Terms("head", specs, context, (1,))
    found = terms.statistics()
    return Step(terms.space, found, terms.gradient(found))


def divisors(specs: Specs, context: Context) -> Step:
    """What a mean divides by: the targets' weights, and for the z-loss, their number."""
    terms = _Terms("head_divisors", specs, context, (0,))
    weights = where(terms.counted, terms.get("target_weight"), 0)
    count = terms.total(cast(terms.counted, torch.int64))
    return Step(terms.space, {"divisor": terms.total(weights), "count": cast(count, terms.dtype)})


def losses(specs: Specs, context: Context) -> Step:
    """The results, from every token's statistics."""
    settings = context.settings
    per_token = settings.reduction == "none"
    terms = _Terms("head_loss", specs, context, (1,) if per_token else (0,))
    shift, log_sum = terms["shift"], terms["log_sum"]

    def reduced(value: Node, divisor: str) -> Node:
        value = terms.masked(value)
        value = value if per_token else terms.total(value)
        return value / terms[divisor] if divisor in specs else value

    loss = terms.sharpness * (log_sum - (terms.activate(terms["picked"])[0] - shift))
    if settings.smoothing:
        loss += terms.smoothness * ((shift + log_sum) * terms.all_weights - terms["logit_sum"])
    loss = reduced(loss, "divisor")
    if settings.z_loss:
        squares = reduced((shift + log_sum) * (shift + log_sum), "count")
        loss += terms.number(settings.z_loss) * squares
    entropy = {"entropy": terms.masked(terms["entropy"])} if settings.entropy else {}
    return Step(terms.space, {"loss": loss, **entropy})


def column_sums(specs: Specs, context: Context) -> Step:
    """The bias's gradient, from the logits'."""
    terms = _Terms("head_bias_gradient", specs, context, (0,))
    return Step(terms.space, {"sums": terms.total(terms["logits"])})


def scale(specs: Specs, context: Context) -> Step:
    """Multiplies a gradient by a factor that is not first rounded to the gradient's type."""
    terms = _Terms("head_scale", specs, context, ())
    return Step(terms.space, {}, terms["gradient"] * terms["factor"])


class _Terms:
    """The named tensors as expressions, over the first one's elements."""

    def __init__(
        self, title: str, specs: Specs, context: Context, reduced: tuple[int, ...]
    ) -> None:
        self._names, self._context = list(specs), context
        self._settings, self.dtype = context.settings, context.settings.wide
        inputs = list(specs.values())
        self.space = Computation(title, inputs[0].sizes, reduced, inputs)
        self._row = Row(self.space, reduced)

    def __getitem__(self, name: str) -> Node:
        buffer = self._names.index(name)
        sizes, strides, *_ = self.space.inputs[buffer]
        walk = [stride if size > 1 else 0 for size, stride in zip(sizes, strides, strict=True)]
        value = self.space.load(buffer, walk)
        return cast(value, self.dtype) if value.is_float else value

    def get(self, name: str, default: float = 1) -> Node:
        return self[name] if name in self._names else const(default, self.dtype)

    def number(self, value: float) -> Node:
        return const(1, self.dtype) if value == 1 else self.space.number(value, self.dtype)

    def total(self, value: Node) -> Node:
        return formulas.total(self._row, value)

    @property
    def counted(self) -> Node:
        return self["target"].ne(self.space.number(self._settings.ignore_index, torch.int64))

    def masked(self, value: Node) -> Node:
        """`value`, but 0 for an ignored token, and NaN for a target that is no class."""
        target, classes = self["target"], self.space.number(self._context.classes, torch.int64)
        return where(self.counted, where((target >= 0) & (target < classes), value, torch.nan), 0)

    @property
    def sharpness(self) -> Node:
        """The weight of the target's own term."""
        return self.number(1 - self._settings.smoothing) * self.get("target_weight")

    @property
    def smoothness(self) -> Node:
        """The weight that smoothing gives to the term of a class of weight 1."""
        return self.number(self._settings.smoothing / self._context.classes)

    @property
    def all_weights(self) -> Node:
        weighted = "all_weights" in self._names
        return self["all_weights"] if weighted else self.number(self._context.classes)

    def activate(self, linear: Node) -> tuple[Node, Node]:
        """A logit after the soft cap and the temperature, and the soft cap's slope."""
        cap, temperature = self._settings.softcap, self._settings.temperature
        if not cap:
            return settled(linear * self.number(1 / temperature)), const(1, self.dtype)
        if self._settings.dtype is self.dtype:
            tanh = apply(Op.TANH, linear * self.number(1 / cap))
        else:
            # A fifth of the instructions, and still far finer than 16-bit logits are.
            tanh = 1 - apply(
                Op.FAST_DIV, 2, apply(Op.FLUSHED_EXP, linear * self.number(2 / cap)) + 1
            )
        return settled(tanh * self.number(cap / temperature)), 1 - tanh * tanh

    def statistics(self) -> dict[str, Node]:
        logit, _ = self.activate(self._linear)
        peak, shift, summed = self._row.fold(monoids.exponentials(self.dtype), logit)
        # A rank's part of a row may be masked whole. Its log-sum is then -inf, and merges.
        summed = where(peak.eq(torch.inf), torch.nan, summed)
        log_sum, picked = apply(Op.LOG, summed), self["gathered"] + self.get("target_bias", 0)
        here = (self._column >= 0) & (self._column < self._row.count(torch.int64))
        found = {"picked": where(here, picked, 0), "shift": shift, "log_sum": log_sum}
        if self._settings.smoothing:
            found["logit_sum"] = self.total(self.get("class_weight") * logit)
        if self._settings.entropy:
            gap = apply(Op.FMAX, logit - shift, _NEGLIGIBLE)
            found["entropy"] = log_sum - self.total(apply(Op.FLUSHED_EXP, gap) * gap) / summed
        return found

    def gradient(self, found: Mapping[str, Node]) -> Node:
        settings, shift, log_sum = self._settings, found["shift"], found["log_sum"]
        unit = self.number(self._context.gain / settings.temperature)

        def seed(grad: str, divisor: str = "") -> Node:
            value = self.get(grad) * unit
            return self.masked(value / self[divisor] if divisor in self._names else value)

        # The gradient is probability * push - pull, and the target has a pull of its own.
        of_loss = seed("grad", "divisor")
        push = target_pull = of_loss * self.sharpness
        if settings.smoothing:
            push += of_loss * self.smoothness * self.all_weights
        if settings.z_loss:
            push += seed("grad", "count") * self.number(2 * settings.z_loss) * (shift + log_sum)

        def at(linear: Node, class_weight: Node, pull: Node) -> Node:
            logit, slope = self.activate(linear)
            log_prob, all_push = (logit - shift) - log_sum, push
            if "entropy_grad" in self._names:
                surprise = apply(Op.FMAX, log_prob, _NEGLIGIBLE) + found["entropy"]
                all_push -= seed("entropy_grad") * surprise
            if settings.smoothing:
                pull += of_loss * self.smoothness * class_weight
            return (apply(Op.FLUSHED_EXP, log_prob) * all_push - pull) * slope

        # The target's logit is the one that the statistics saw. Computed again it may round the
        # other way, and where its probability is nearly 1, that would be all of its gradient.
        at_target = at(found["picked"], self.get("target_weight"), target_pull)
        elsewhere = at(self._linear, self.get("class_weight"), const(0, self.dtype))
        position = self._row.position()
        return where(position.eq(cast(self._column, position.dtype)), at_target, elsewhere)

    @property
    def _linear(self) -> Node:
        return self["logits"] + self["bias"] if "bias" in self._names else self["logits"]

    @property
    def _column(self) -> Node:
        return self["target"] - self.space.number(self._context.first, torch.int64)
