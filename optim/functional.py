"""`adam` and `adamw`, with the signatures of torch's functional forms."""

from __future__ import annotations

from collections.abc import Sequence

import torch
from torch import Tensor

from truefold.compat.torch_internals import optimizer as internals
from truefold.compat.torch_internals import sharding
from truefold.optim.aten_step import differentiable as autograd_route
from truefold.optim.engine import capture, stateless
from truefold.optim.engine.operands import Operands, Scaling, Structure, columns_of, is_step_for
from truefold.optim.options import GroupConfig, GroupValues
from truefold.optim.rules.adam import ADAM
from truefold.optim.rules.rule import Scalar


def adam(
    params: Sequence[Tensor],
    grads: Sequence[Tensor],
    exp_avgs: Sequence[Tensor],
    exp_avg_sqs: Sequence[Tensor],
    max_exp_avg_sqs: Sequence[Tensor],
    state_steps: Sequence[Tensor],
    foreach: bool | None = None,
    capturable: bool = False,
    differentiable: bool = False,
    fused: bool | None = None,
    grad_scale: Tensor | None = None,
    found_inf: Tensor | None = None,
    has_complex: bool = False,
    decoupled_weight_decay: bool = False,
    *,
    amsgrad: bool,
    beta1: Scalar,
    beta2: Scalar,
    lr: Scalar,
    weight_decay: Scalar,
    eps: Scalar,
    maximize: bool,
) -> None:
    """One step of Adam, in place, as `torch.optim.adam.adam` takes it.

    `foreach`, `capturable`, `fused` and `has_complex` have no effect. Step counts may be anywhere,
    but only fp32 ones beside their parameters keep the step to one launch.

    >>> p, m, v, step = torch.ones(1), torch.zeros(1), torch.zeros(1), torch.tensor(0.0)
    >>> adam([p], [torch.ones(1)], [m], [v], [], [step], amsgrad=False, maximize=False,
    ...      beta1=torch.tensor([[0.9]]), beta2=0.999, lr=0.25, weight_decay=0.0, eps=1e-8)
    >>> p, step
    (tensor([0.7500]), tensor(1.))
    """
    count = len(params)
    columns = {"grads": grads, "exp_avgs": exp_avgs, "exp_avg_sqs": exp_avg_sqs}
    columns["state_steps"] = state_steps
    if amsgrad:
        columns["max_exp_avg_sqs"] = max_exp_avg_sqs
    for name, column in columns.items():
        if len(column) != count:
            raise ValueError(f"there are {count} params, but {len(column)} {name}")
    if not all(isinstance(step, Tensor) and step.numel() == 1 for step in state_steps):
        raise RuntimeError("`state_steps` argument must contain a list of singleton tensors")

    staged = [] if differentiable else _misplaced(state_steps, params)
    steps = list(state_steps)
    for index in staged:
        steps[index] = _stage(steps[index], params[index].device)
    moments = ("exp_avg", "exp_avg_sq", "max_exp_avg_sq")[: 3 if amsgrad else 2]
    configs = [GroupConfig(ADAM, moments, counts=True)]
    values = GroupValues(
        [lr, beta1, beta2, eps, weight_decay, 0.0], [bool(decoupled_weight_decay), bool(maximize)]
    )
    operands = Operands(
        Structure(configs, [count], range(count), columns_of(configs, [count], params)),
        [*params, *steps, *exp_avgs, *exp_avg_sqs, *(max_exp_avg_sqs if amsgrad else ())],
        list(grads),
        [values],
        Scaling(grad_scale, found_inf),
    )
    if differentiable:
        autograd_route.step(operands, [torch.is_grad_enabled()])
        return
    with torch.no_grad():
        if internals.is_compiling() and _is_traceable(params):
            stateless.traced_step(operands)
        elif internals.is_compiling():
            _untraced_step(operands)
        else:
            stateless.step(operands)
        for index in staged:
            if found_inf is None:
                state_steps[index].add_(1)
            else:
                state_steps[index].copy_(steps[index])


def adamw(
    params: Sequence[Tensor],
    grads: Sequence[Tensor],
    exp_avgs: Sequence[Tensor],
    exp_avg_sqs: Sequence[Tensor],
    max_exp_avg_sqs: Sequence[Tensor],
    state_steps: Sequence[Tensor],
    foreach: bool | None = None,
    capturable: bool = False,
    differentiable: bool = False,
    fused: bool | None = None,
    grad_scale: Tensor | None = None,
    found_inf: Tensor | None = None,
    has_complex: bool = False,
    *,
    amsgrad: bool,
    beta1: Scalar,
    beta2: Scalar,
    lr: Scalar,
    weight_decay: Scalar,
    eps: Scalar,
    maximize: bool,
) -> None:
    """`adam` with decoupled weight decay, as `torch.optim.adamw.adamw` takes it.

    >>> p, m, v, step = torch.ones(1), torch.zeros(1), torch.zeros(1), torch.tensor(0.0)
    >>> adamw([p], [torch.zeros(1)], [m], [v], [], [step], amsgrad=False, maximize=False,
    ...       beta1=0.9, beta2=0.999, lr=0.5, weight_decay=0.5, eps=1e-8)
    >>> p
    tensor([0.7500])
    """
    adam(
        params,
        grads,
        exp_avgs,
        exp_avg_sqs,
        max_exp_avg_sqs,
        state_steps,
        differentiable=differentiable,
        grad_scale=grad_scale,
        found_inf=found_inf,
        decoupled_weight_decay=True,
        amsgrad=amsgrad,
        beta1=beta1,
        beta2=beta2,
        lr=lr,
        weight_decay=weight_decay,
        eps=eps,
        maximize=maximize,
    )


_untraced_step = internals.untraced(stateless.step)


def _is_traceable(params: Sequence[Tensor]) -> bool:
    return internals.STEP_IS_TRACEABLE and not sharding.has_dtensor(params)


def _misplaced(steps: Sequence[Tensor], params: Sequence[Tensor]) -> list[int]:
    return [i for i in range(len(params)) if not is_step_for(steps[i], params[i])]


def _stage(step: Tensor, device: torch.device) -> Tensor:
    """A copy of `step` in the form that a plan takes."""
    if step.is_cpu and not internals.is_compiling() and capture.in_progress():
        raise RuntimeError("a CUDA graph cannot advance `state_steps` that are on the CPU")
    return capture.moved(step.detach().reshape(()).clone(), device, torch.float32)
