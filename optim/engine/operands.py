"""Everything that one step reads and writes, in flat lists.

With a thousand small parameters, the host's time is the step's time. So each pass over the
parameters here is a call that loops in C, and nothing is built for each parameter until a plan
is made.
"""

from __future__ import annotations

from collections.abc import Iterator, Mapping, Sequence
from itertools import compress
from operator import attrgetter, is_, itemgetter, not_
from typing import Any, NamedTuple

import torch
from torch import Tensor

from truefold.optim import options
from truefold.optim.options import Hyperparameters, Rule

_GRAD = attrgetter("grad")
_STATE_KEYS = ("step", "exp_avg", "exp_avg_sq")


class Entry(NamedTuple):
    """One parameter's tensors. All but `grad` and `param` are named as in a state dict."""

    param: Tensor
    step: Tensor
    exp_avg: Tensor
    exp_avg_sq: Tensor
    max_exp_avg_sq: Tensor | None
    compensation: Tensor | None
    grad: Tensor | None


# Where the first six fields of an entry lie in `Operands.written`; None for those it lacks.
Slots = tuple[int | None, ...]


class Structure(NamedTuple):
    """What the tensors of a step are, as plain data.

    Attributes:
        rules: One for each group.
        groups: The group of each parameter.
        positions: Each parameter's number in the optimizer, which keys its random bits.
        with_maximum: The parameters that have a `max_exp_avg_sq`.
        with_compensation: The parameters that have a `compensation`.
    """

    rules: list[Rule]
    groups: list[int]
    positions: Sequence[int]
    with_maximum: list[int]
    with_compensation: list[int]

    def owners(self) -> list[int]:
        """The parameter that each written tensor belongs to."""
        return [*range(len(self.groups))] * 4 + self.with_maximum + self.with_compensation

    def slots(self) -> Iterator[Slots]:
        """The slots of each parameter."""
        count = len(self.groups)
        maxima = {owner: slot for slot, owner in enumerate(self.with_maximum, 4 * count)}
        after = 4 * count + len(maxima)
        compensations = {owner: slot for slot, owner in enumerate(self.with_compensation, after)}
        for index in range(count):
            yield *range(index, 4 * count, count), maxima.get(index), compensations.get(index)

    def name(self, index: int) -> str:
        """A parameter, as an error message calls it."""
        return f"parameter {self.positions[index]} (in group {self.groups[index]})"


class Scaling(NamedTuple):
    """What GradScaler hands over: gradients are divided by the one, and the other skips a step."""

    grad_scale: Tensor | None = None
    found_inf: Tensor | None = None


class Operands(NamedTuple):
    """One step's inputs.

    Attributes:
        written: All parameters, then all step counts, first moments, second moments, maxima
            and compensations.
        grads: One for each parameter. A parameter with None is left as it is.
        hyperparameters: One record for each group.
        sealed: Nobody has held the state since the last step, so it needs no checking.
    """

    structure: Structure
    written: list[Tensor]
    grads: list[Tensor | None]
    hyperparameters: list[Hyperparameters]
    scaling: Scaling
    sealed: bool = False

    def entry(self, slots: Slots) -> Entry:
        """The tensors of one parameter."""
        tensors: list[Any] = [None if slot is None else self.written[slot] for slot in slots]
        return Entry._make([*tensors, self.grads[slots[0] or 0]])


def needs_compensation(param: Tensor, rule: Rule) -> bool:
    """Whether `param` keeps the part of its value that its dtype cannot hold."""
    return rule.rounding == "kahan" and param.dtype in options.NARROW_DTYPES


def gather(
    groups: list[options.Group], state: Mapping[Tensor, Any], scaling: Scaling
) -> Operands | None:
    """The operands of every parameter that has state, or None if some state is still to be made.

    Parameters without a gradient are included, so that a plan outlives their coming and going.
    """
    rules = [options.rule_of(group) for group in groups]
    params: list[Tensor] = []
    group_of: list[int] = []
    for index, group in enumerate(groups):
        params += group["params"]
        group_of += [index] * len(group["params"])
    positions: Sequence[int] = range(len(params))

    # Hashing a tensor runs Python code, and the state is usually in the parameters' order.
    in_order = len(state) == len(params) and all(map(is_, state, params))
    states: list[Any] = list(state.values() if in_order else map(state.get, params))
    if not all(states):
        if any(param.grad is not None for param in compress(params, map(not_, states))):
            return None
        params, group_of = list(compress(params, states)), list(compress(group_of, states))
        positions, states = list(compress(positions, states)), list(filter(None, states))

    with_maximum, with_compensation = _with_extras(params, group_of, rules)
    grads = list(map(_GRAD, params))
    written = params
    try:
        for key in _STATE_KEYS:
            written += map(itemgetter(key), states)
        written += [states[index]["max_exp_avg_sq"] for index in with_maximum]
        written += [states[index]["compensation"] for index in with_compensation]
    except KeyError:
        return None
    structure = Structure(rules, group_of, positions, with_maximum, with_compensation)
    hyperparameters = [options.hyperparameters_of(group) for group in groups]
    return Operands(structure, written, grads, hyperparameters, scaling)


def gather_traceably(
    groups: list[options.Group], state: Mapping[Tensor, Any], scaling: Scaling
) -> Operands:
    """`gather` in plain loops, for torch.compile, of the parameters that have a gradient."""
    rules = [options.rule_of(group) for group in groups]
    everyone = [(index, param) for index, group in enumerate(groups) for param in group["params"]]
    positions = [i for i, (_, param) in enumerate(everyone) if param.grad is not None]
    group_of = [everyone[i][0] for i in positions]
    params = [everyone[i][1] for i in positions]
    with_maximum, with_compensation = _with_extras(params, group_of, rules)
    written = list(params)
    for key in _STATE_KEYS:
        written += [state[param][key] for param in params]
    written += [state[params[index]]["max_exp_avg_sq"] for index in with_maximum]
    written += [state[params[index]]["compensation"] for index in with_compensation]
    structure = Structure(rules, group_of, positions, with_maximum, with_compensation)
    hyperparameters = [options.hyperparameters_of(group) for group in groups]
    return Operands(structure, written, [param.grad for param in params], hyperparameters, scaling)


def _with_extras(
    params: list[Tensor], group_of: list[int], rules: list[Rule]
) -> tuple[list[int], list[int]]:
    """The parameters that have a maximum, and those that have a compensation."""
    if not any(rule.amsgrad or rule.rounding == "kahan" for rule in rules):
        return [], []
    return (
        [i for i, group in enumerate(group_of) if rules[group].amsgrad],
        [i for i, group in enumerate(group_of) if needs_compensation(params[i], rules[group])],
    )


def check_gradient(grad: Tensor) -> None:
    """Raises torch's error for a sparse gradient."""
    if grad.layout != torch.strided:
        raise RuntimeError(
            "Adam does not support sparse gradients, please consider SparseAdam instead"
        )


def problem_with(entry: Entry) -> str | None:
    """Why no step can be taken on `entry`, if none can."""
    param = entry.param
    if not (param.is_floating_point() or param.is_complex()):
        return f"its dtype is {param.dtype}, which is neither floating point nor complex"
    for name, tensor in zip(Entry._fields, entry, strict=True):
        if tensor is None or name == "step":
            continue
        what = "it" if name == "param" else f"its {name}"
        if tensor.layout != torch.strided:
            return f"{what} has the layout {tensor.layout}"
        if tensor.shape != param.shape:
            return f"{what} has the shape {list(tensor.shape)}, not {list(param.shape)}"
        if tensor.device != param.device:
            return f"{what} is on {tensor.device}, not on {param.device}"
        kind = (tensor.is_complex(), tensor.is_floating_point())
        if kind != (param.is_complex(), param.is_floating_point()):
            return f"{what} has the dtype {tensor.dtype}, which does not go with {param.dtype}"
        if name != "grad" and _repeats_elements(tensor):
            return f"several elements of {what} share one memory location"
    return None


def _repeats_elements(tensor: Tensor) -> bool:
    strides = tensor.stride()
    if 0 not in strides or not tensor.numel():
        return False
    return any(size > 1 and not stride for size, stride in zip(tensor.shape, strides, strict=True))
