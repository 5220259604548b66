"""A parameter group's options: checked when it is added, and read at each step."""

from __future__ import annotations

import math
import numbers
from collections.abc import Mapping
from typing import Any, Literal, NamedTuple, get_args

import torch
from torch import Tensor

Scalar = float | Tensor
Rounding = Literal["nearest", "stochastic", "kahan"]
Group = dict[str, Any]

NARROW_DTYPES = (torch.bfloat16, torch.float16)
STATE_DTYPES = {"bfloat16": torch.bfloat16, "float32": torch.float32}


class Rule(NamedTuple):
    """The options of a group that decide which code runs. Changing one makes a new plan.

    Attributes:
        dither_moments: 16-bit moments are rounded stochastically. Rounded to nearest,
            `0.999 * v` is `v` again in bf16, so the second moment would never decay.
    """

    amsgrad: bool
    clips: bool
    rounding: Rounding
    dither_moments: bool
    seed: int


class Hyperparameters(NamedTuple):
    """The options of a group that a step takes as data. They may change at every step."""

    lr: Scalar
    beta1: Scalar
    beta2: Scalar
    eps: Scalar
    weight_decay: Scalar
    max_grad_norm: Scalar
    maximize: bool
    decoupled: bool


# The fields that may be tensors come first.
SCALARS = Hyperparameters._fields[:6]

# In torch's words, which other people's tests match.
_INVALID = {
    "lr": "Invalid learning rate",
    "beta1": "Invalid beta parameter at index 0",
    "beta2": "Invalid beta parameter at index 1",
    "eps": "Invalid epsilon value",
    "weight_decay": "Invalid weight_decay value",
    "max_grad_norm": "Invalid max_grad_norm value",
}


def rule_of(group: Mapping[str, Any]) -> Rule:
    """The rule that `group` has now."""
    return Rule(
        bool(group["amsgrad"]),
        group["max_grad_norm"] is not None,
        group["rounding"],
        group["rounding"] != "nearest" or group["state_dtype"] is not None,
        group["seed"],
    )


def hyperparameters_of(group: Mapping[str, Any]) -> Hyperparameters:
    """The hyperparameters that `group` has now. Tensors are not read."""
    beta1, beta2 = group["betas"]
    limit = group["max_grad_norm"]
    return Hyperparameters(
        group["lr"],
        beta1,
        beta2,
        group["eps"],
        group["weight_decay"],
        math.inf if limit is None else limit,
        bool(group["maximize"]),
        bool(group["decoupled_weight_decay"]),
    )


def get_scalar(group: Mapping[str, Any], name: str) -> Any:
    """The value of one of `SCALARS` in `group`."""
    return group["betas"][name == "beta2"] if name.startswith("beta") else group[name]


def set_scalar(group: Group, name: str, value: Any) -> None:
    """Replaces one of `SCALARS` in `group`."""
    if name.startswith("beta"):
        beta1, beta2 = group["betas"]
        group["betas"] = (value, beta2) if name == "beta1" else (beta1, value)
    else:
        group[name] = value


def check_group(group: Mapping[str, Any], where: str) -> None:
    """Raises unless every option of `group` is valid. This waits for tensors on a GPU."""
    betas = group["betas"]
    if not hasattr(betas, "__len__") or len(betas) != 2:
        raise ValueError(f"betas must be a pair, got {betas!r} in {where}")
    for name, value in zip(SCALARS, hyperparameters_of(group), strict=False):
        _check_kind(name, value, where)
        if not (isinstance(value, Tensor) and value.is_meta):
            _check_range(name, _number(value), where)
    # A tensor of 0 may be waiting for its value. A plain 0 is how Trainer says "off".
    if not isinstance(limit := group["max_grad_norm"], Tensor) and limit == 0:
        raise ValueError(
            f"max_grad_norm=0 would scale every gradient to zero in {where}; "
            "pass None for no clipping"
        )
    check_rule(rule_of(group), where)
    if group["state_dtype"] not in (None, *STATE_DTYPES.values()):
        raise ValueError(
            "state_dtype must be None, torch.bfloat16 or torch.float32, "
            f"got {group['state_dtype']!r} in {where}"
        )
    if group["differentiable"] and rule_of(group).dither_moments:
        raise ValueError(
            f"differentiable=True needs rounding='nearest' and state_dtype=None in {where}"
        )


def check_rule(rule: Rule, where: str) -> None:
    """Raises unless `rule` is valid."""
    if rule.rounding not in get_args(Rounding):
        raise ValueError(
            f"rounding must be 'nearest', 'stochastic' or 'kahan', got {rule.rounding!r} in {where}"
        )
    if not isinstance(rule.seed, int) or not 0 <= rule.seed < 2**63:
        raise ValueError(f"seed must be an int in [0, 2**63), got {rule.seed!r} in {where}")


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


def settle(values: Hyperparameters, group: int) -> Hyperparameters:
    """`values` as one step uses them: floats, but for tensors that the host would wait to read.

    Raises:
        ValueError: Since the group was added, a value became one that no step can use.
    """
    settled: list[Any] = list(values)
    for index, name in enumerate(SCALARS):
        value = settled[index]
        if type(value) is not float:
            _check_kind(name, value, f"parameter group {group}")
            if isinstance(value, Tensor) and not value.is_cpu:
                continue
            value = settled[index] = _number(value)
        # As in torch, a schedule may take the others anywhere. A beta of 1 would divide by zero.
        if index in (1, 2) and not 0.0 <= value < 1.0:
            _check_range(name, value, f"parameter group {group}")
    return Hyperparameters(*settled)


def _number(value: Scalar) -> float:
    return float(value.item() if isinstance(value, Tensor) else value)


def _check_kind(name: str, value: object, where: str) -> None:
    shown = {"beta1": "betas[0]", "beta2": "betas[1]"}.get(name, name)
    if not isinstance(value, Tensor):
        if not isinstance(value, numbers.Real):
            raise TypeError(f"{shown} must be a float or a tensor, got {value!r} in {where}")
    elif value.numel() != 1:
        raise ValueError(f"Tensor {shown} must be 1-element, got {value!r} in {where}")
    elif value.is_complex():
        raise TypeError(f"Tensor {shown} must be real, got {value!r} in {where}")


def _check_range(name: str, value: float, where: str) -> None:
    if not (0.0 <= value < 1.0 if name.startswith("beta") else value >= 0.0):
        raise ValueError(f"{_INVALID[name]}: {value} in {where}")
