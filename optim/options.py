"""A parameter group's options: checked when it is added, and read at each step."""

from __future__ import annotations

import math
import numbers
from collections import Counter
from collections.abc import Mapping
from typing import Any, Literal, NamedTuple, get_args

import torch
from torch import Tensor

from truefold.optim.rules.rule import Hyperparameter, Rule, Scalar

Rounding = Literal["nearest", "stochastic", "kahan"]
Group = dict[str, Any]

NARROW_DTYPES = (torch.bfloat16, torch.float16)
STATE_DTYPES = {"bfloat16": torch.bfloat16, "float32": torch.float32, "int8": torch.int8}


class GroupConfig(NamedTuple):
    """The options of a group that decide which code runs. Changing one makes a new plan.

    Attributes:
        moments: Those of the rule's that the group keeps.
        counts: It keeps a step count, for the rule or for random bits.
        dither_moments: Narrow moments are rounded stochastically. Rounded to nearest,
            `0.999 * v` is `v` again in bf16, so the second moment would never decay.
        quantized: The moments of real parameters have 8 bits.
        settings: Of the rule's matrix stage.
    """

    rule: Rule
    moments: tuple[str, ...]
    counts: bool
    clips: bool = False
    rounding: Rounding = "nearest"
    dither_moments: bool = False
    quantized: bool = False
    seed: int = 0
    settings: tuple[int, ...] = ()


class GroupValues(NamedTuple):
    """The options of a group that a step takes as data, in the order of the rule's own lists."""

    scalars: list[Scalar]
    switches: list[bool]

    def by_name(self, rule: Rule) -> dict[str, Any]:
        """The same, as a dict."""
        names = [*(each.name for each in rule.scalars), *rule.switches]
        return dict(zip(names, [*self.scalars, *self.switches], strict=True))


def config_of(group: Mapping[str, Any], rule: Rule) -> GroupConfig:
    """The configuration that `group` has now."""
    dither = group["rounding"] != "nearest" or group["state_dtype"] is not None
    return GroupConfig(
        rule,
        tuple([each.name for each in rule.moments if each.when is None or each.when(group)]),
        dither or bool(rule.counts if isinstance(rule.counts, bool) else rule.counts(group)),
        group["max_grad_norm"] is not None,
        group["rounding"],
        dither,
        group["state_dtype"] == torch.int8,
        group["seed"],
        () if rule.matrix is None else rule.matrix.settings(group),
    )


def values_of(group: Mapping[str, Any], rule: Rule) -> GroupValues:
    """The values that `group` has now. Tensors are not read."""
    limit = group["max_grad_norm"]
    scalars = [each.read(group) for each in rule.hyperparameters]
    switches = [bool(group[name]) for name in rule.flags]
    return GroupValues(
        [*scalars, math.inf if limit is None else limit],
        [*switches, bool(group.get("maximize", False))],
    )


def check_group(group: Mapping[str, Any], rule: Rule, where: str) -> None:
    """Raises unless every option of `group` is valid. This waits for tensors on a GPU."""
    for key, size in Counter(each.within[0] for each in rule.scalars if each.within).items():
        if not hasattr(group[key], "__len__") or len(group[key]) != size:
            expected = "a pair" if size == 2 else f"{size} values"
            raise ValueError(f"{key} must be {expected}, got {group[key]!r} in {where}")
    for scalar, value in zip(rule.scalars, values_of(group, rule).scalars, strict=True):
        _check_kind(scalar, value, where)
        if not (isinstance(value, Tensor) and value.is_meta):
            _check_range(scalar, _number(value), where)
    # A tensor of 0 may be waiting for its value. A plain 0 is how Trainer says "off".
    if not isinstance(limit := group["max_grad_norm"], Tensor) and limit == 0:
        raise ValueError(
            f"max_grad_norm=0 would scale every gradient to zero in {where}; "
            "pass None for no clipping"
        )
    if rule.check is not None:
        try:
            rule.check(group)
        except ValueError as error:
            raise ValueError(f"{error} in {where}") from None
    if "skip_nonfinite" in group:
        raise ValueError(f"skip_nonfinite is an option of the whole optimizer, but is in {where}")
    config = config_of(group, rule)
    check_config(config, where)
    if group["state_dtype"] not in (None, *STATE_DTYPES.values()):
        raise ValueError(
            "state_dtype must be None, torch.int8, torch.bfloat16 or torch.float32, "
            f"got {group['state_dtype']!r} in {where}"
        )
    if group.get("differentiable") and rule.matrix is not None:
        raise ValueError(f"{rule.name} has no differentiable step, which is asked for in {where}")
    if group.get("differentiable") and config.dither_moments:
        raise ValueError(
            f"differentiable=True needs rounding='nearest' and state_dtype=None in {where}"
        )


def check_config(config: GroupConfig, where: str) -> None:
    """Raises unless `config` is valid."""
    if config.rounding not in get_args(Rounding):
        raise ValueError(
            "rounding must be 'nearest', 'stochastic' or 'kahan', "
            f"got {config.rounding!r} in {where}"
        )
    if not isinstance(config.seed, int) or not 0 <= config.seed < 2**63:
        raise ValueError(f"seed must be an int in [0, 2**63), got {config.seed!r} in {where}")


def check_one_limit(groups: list[Group]) -> None:
    """Raises if two groups clip to different norms, which would read as a norm for each group."""
    limits = {
        index: _number(group["max_grad_norm"])
        for index, group in enumerate(groups)
        if group["max_grad_norm"] is not None
    }
    first = next(iter(limits), 0)
    for index, limit in limits.items():
        if not math.isclose(limit, limits[first], rel_tol=1e-6):
            raise ValueError(
                f"max_grad_norm is {limit} in parameter group {index} but {limits[first]} in "
                f"group {first}: there is one norm, so give each group the same limit or None"
            )


def settle(values: GroupValues, rule: Rule, group: int) -> GroupValues:
    """`values` as one step uses them: floats, but for tensors that the host would wait to read.

    Raises:
        ValueError: Since the group was added, a value became one that no step can use.
    """
    settled = []
    for scalar, value in zip(rule.scalars, values.scalars, strict=True):
        if type(value) is int:  # As torch's defaults of 0 are, which should cost no more.
            value = float(value)
        elif type(value) is not float:
            _check_kind(scalar, value, f"parameter group {group}")
            value = value if isinstance(value, Tensor) and not value.is_cpu else _number(value)
        # As in torch, a schedule may take the others anywhere. A beta of 1 would divide by zero.
        if scalar.below != math.inf and isinstance(value, float):
            _check_range(scalar, value, f"parameter group {group}")
        settled.append(value)
    return GroupValues(settled, values.switches)


def _number(value: Scalar) -> float:
    return float(value.item() if isinstance(value, Tensor) else value)


def _check_kind(scalar: Hyperparameter, value: object, where: str) -> None:
    shown = "{}[{}]".format(*scalar.within) if scalar.within else scalar.name
    if not isinstance(value, Tensor):
        if not isinstance(value, numbers.Real):
            raise TypeError(f"{shown} must be a float or a tensor, got {value!r} in {where}")
    elif value.numel() != 1:
        raise ValueError(f"Tensor {shown} must be 1-element, got {value!r} in {where}")
    elif value.is_complex():
        raise TypeError(f"Tensor {shown} must be real, got {value!r} in {where}")


def _check_range(scalar: Hyperparameter, value: float, where: str) -> None:
    if not (value >= scalar.least and (value < scalar.below or scalar.below == math.inf)):
        # In torch's words, which other people's tests match.
        invalid = scalar.invalid or f"Invalid {scalar.name} value"
        raise ValueError(f"{invalid}: {value} in {where}")
