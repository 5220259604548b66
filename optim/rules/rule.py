"""The record that defines an optimizer: its hyperparameters, its state and its arithmetic."""

from __future__ import annotations

import itertools
import math
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple, Protocol

from torch import Tensor

from truefold.optim.rules.ops import Value

Scalar = float | Tensor
Condition = Callable[[Mapping[str, Any]], bool]

# The tensors of a step that are not a rule's moments.
_RESERVED = ("param", "grad", "step", "compensation", "direction", "element")
# The scalars that the engine gives the arithmetic.
_GIVEN = ("step", "lr_scale", "gain", "unfused")


class Hyperparameter(NamedTuple):
    """An option that is a float or a tensor of one element, and may change at every step.

    Attributes:
        name: What the arithmetic calls it, and its key in a group unless `within` is set.
        within: The key of a tuple that holds it, and its index there.
        least: The smallest valid value.
        below: What it must stay under, if anything. This bound is checked at every step.
        invalid: How the error for any other value begins.
    """

    name: str
    within: tuple[str, int] | None = None
    least: float = 0.0
    below: float = math.inf
    invalid: str | None = None

    def read(self, group: Mapping[str, Any]) -> Any:
        """Its value in `group`."""
        return group[self.name] if self.within is None else group[self.within[0]][self.within[1]]

    def write(self, group: dict[str, Any], value: Any) -> None:
        """Replaces its value in `group`."""
        if self.within is None:
            group[self.name] = value
        else:
            key, index = self.within
            group[key] = (*group[key][:index], value, *group[key][index + 1 :])


class Moment(NamedTuple):
    """A tensor of the parameter's shape that starts as zeros and is kept between steps.

    Attributes:
        name: Its key in the state.
        squared: It averages squares. In 8 bits it then has no sign, and never rounds down to 0.
        when: Which groups keep it; by default all. The arithmetic of a group that does not
            either finds no such key, or finds zeros, and must give the same result with both.
    """

    name: str
    squared: bool = False
    when: Condition | None = None


class FusedStep(Protocol):
    """One of torch's multi-tensor steps, which the `aten` route prefers to the arithmetic."""

    def suits(self, options: Mapping[str, Any], moments: Sequence[str]) -> bool:
        """Whether it is right for a group with these hyperparameters and flags."""

    def run(
        self,
        columns: Mapping[str, Sequence[Tensor]],
        options: Mapping[str, Any],
        found_inf: Tensor | None,
    ) -> None:
        """Steps dense tensors that are laid out alike, whose counts are already advanced."""


class MatrixStage(Protocol):
    """Work on whole matrices, between two element-wise passes.

    The first pass, `direction`, advances the moments and leaves a bf16 tensor for each parameter.
    `transform` rewrites those, and the rule's `update` gets them in place of the gradients.
    """

    def settings(self, group: Mapping[str, Any]) -> tuple[int, ...]:
        """The options of `group` that the methods below depend on."""

    def direction(self, h: Any, g: Value, state: dict[str, Value]) -> Value:
        """The arithmetic of the first pass."""

    def stack_dims(self, rank: int, settings: Sequence[int]) -> int:
        """How many leading dimensions number a parameter's matrices. The next is their rows."""

    def lr_scale(self, rows: int, columns: int, settings: Sequence[int]) -> float:
        """What `update` finds as `h.lr_scale`."""

    def transform(
        self, matrices: Tensor, options: Mapping[str, Scalar], settings: Sequence[int]
    ) -> Tensor:
        """From a contiguous (batch, rows, columns), which it may overwrite, to another."""


LR = Hyperparameter("lr", invalid="Invalid learning rate")
WEIGHT_DECAY = Hyperparameter("weight_decay")
MAX_GRAD_NORM = Hyperparameter("max_grad_norm")
BETAS = tuple(
    Hyperparameter(f"beta{i + 1}", ("betas", i), 0.0, 1.0, f"Invalid beta parameter at index {i}")
    for i in range(2)
)

# A compiled graph can name a rule only by a number.
RULES: dict[int, Rule] = {}
_numbers = itertools.count()


@dataclass(eq=False)
class Rule:
    """An optimizer. Clipping, `maximize`, rounding and the state's dtype are the engine's.

    Attributes:
        name: As errors give it. In lower case it begins the kernel's name.
        update: `update(h, p, g, state)` returns the new parameter, and assigns the new moments to
            the dict `state`. It is called on symbolic values, with the operators and `ops`.
            `h` has each hyperparameter and flag, and `step`, which is 1 at the first step.
        hyperparameters: The options that are numbers.
        moments: Its state.
        flags: The options that are bools. Groups that differ in them share a launch.
        counts: Whether `update` needs `h.step`; or which groups do, the others finding 1.
        check: `check(group)` raises ValueError for anything else that is wrong with a group.
        takes_sparse: Whether a sparse gradient is made dense. If not, it is an error.
        sparse_hint: How that error ends.
        fused: See `FusedStep`.
        matrix: See `MatrixStage`.
    """

    name: str
    update: Callable[[Any, Value, Value, dict[str, Value]], Value]
    hyperparameters: Sequence[Hyperparameter]
    moments: Sequence[Moment] = ()
    flags: Sequence[str] = ()
    counts: bool | Condition = False
    check: Callable[[Mapping[str, Any]], None] | None = None
    takes_sparse: bool = False
    sparse_hint: str = ""
    fused: FusedStep | None = None
    matrix: MatrixStage | None = None

    def __post_init__(self) -> None:
        self.scalars = (*self.hyperparameters, MAX_GRAD_NORM)
        self.switches = (*self.flags, "maximize")
        options = [*(each.name for each in self.scalars), *self.switches, *_GIVEN]
        tensors = [*(each.name for each in self.moments), *_RESERVED]
        # The names go into a kernel's source.
        for name in (self.name, *options, *tensors):
            if not (name.isascii() and name.isidentifier()):
                raise ValueError(f"a rule's names must be ASCII identifiers, got {name!r}")
            if options.count(name) > 1 or tensors.count(name) > 1:
                raise ValueError(f"the name {name!r} in the rule {self.name} is already taken")
        self.number = next(_numbers)
        RULES[self.number] = self
