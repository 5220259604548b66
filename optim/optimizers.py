"""The optimizers that work element by element. `Optimizer` describes their shared options."""

from __future__ import annotations

import torch

from truefold.optim.base import Optimizer, Params
from truefold.optim.options import Group, Rounding
from truefold.optim.rules import adam, lion, sgd
from truefold.optim.rules.rule import Scalar


class Adam(Optimizer):
    """`torch.optim.Adam`. `foreach`, `fused` and `capturable` have no effect.

    >>> weight = torch.ones(2, requires_grad=True)
    >>> optimizer = Adam([weight], lr=0.25, betas=(torch.tensor([[[0.9]]]), 0.999))
    >>> weight.sum().backward()
    >>> optimizer.step()
    >>> weight.detach()
    tensor([0.7500, 0.7500])
    """

    rule = adam.ADAM

    def __init__(
        self,
        params: Params,
        lr: Scalar = 1e-3,
        betas: tuple[Scalar, Scalar] = (0.9, 0.999),
        eps: Scalar = 1e-8,
        weight_decay: Scalar = 0,
        amsgrad: bool = False,
        *,
        foreach: bool | None = None,
        maximize: bool = False,
        capturable: bool = False,
        differentiable: bool = False,
        fused: bool | None = None,
        decoupled_weight_decay: bool = False,
        max_grad_norm: Scalar | None = None,
        rounding: Rounding = "nearest",
        state_dtype: torch.dtype | None = None,
        seed: int = 0,
        skip_nonfinite: bool = False,
    ) -> None:
        defaults = {
            "lr": lr,
            "betas": betas,
            "eps": eps,
            "weight_decay": weight_decay,
            "amsgrad": amsgrad,
            "maximize": maximize,
            "foreach": foreach,
            "capturable": capturable,
            "differentiable": differentiable,
            "fused": fused,
            "decoupled_weight_decay": decoupled_weight_decay,
        }
        super().__init__(
            params,
            defaults,
            max_grad_norm=max_grad_norm,
            rounding=rounding,
            state_dtype=state_dtype,
            seed=seed,
            skip_nonfinite=skip_nonfinite,
        )


class AdamW(Adam):
    """`torch.optim.AdamW`: `Adam` with decoupled weight decay, of 0.01 by default.

    >>> weight = torch.ones(1000, dtype=torch.bfloat16, requires_grad=True)
    >>> optimizer = AdamW([weight], lr=1e-3, weight_decay=0.1, rounding="kahan")
    >>> weight.grad = torch.zeros_like(weight)
    >>> for _ in range(100):
    ...     optimizer.step()  # Each step is too small for bf16 to see.
    >>> round(weight.float().mean().item(), 2)
    0.99
    """

    def __init__(
        self,
        params: Params,
        lr: Scalar = 1e-3,
        betas: tuple[Scalar, Scalar] = (0.9, 0.999),
        eps: Scalar = 1e-8,
        weight_decay: Scalar = 1e-2,
        amsgrad: bool = False,
        *,
        maximize: bool = False,
        foreach: bool | None = None,
        capturable: bool = False,
        differentiable: bool = False,
        fused: bool | None = None,
        max_grad_norm: Scalar | None = None,
        rounding: Rounding = "nearest",
        state_dtype: torch.dtype | None = None,
        seed: int = 0,
        skip_nonfinite: bool = False,
    ) -> None:
        super().__init__(
            params,
            lr,
            betas,
            eps,
            weight_decay,
            amsgrad,
            foreach=foreach,
            maximize=maximize,
            capturable=capturable,
            differentiable=differentiable,
            fused=fused,
            decoupled_weight_decay=True,
            max_grad_norm=max_grad_norm,
            rounding=rounding,
            state_dtype=state_dtype,
            seed=seed,
            skip_nonfinite=skip_nonfinite,
        )

    def _after_loading(self, group: Group) -> None:
        group["decoupled_weight_decay"] = True


class SGD(Optimizer):
    """`torch.optim.SGD`. `foreach` and `fused` have no effect.

    >>> weight = torch.ones(2, requires_grad=True)
    >>> optimizer = SGD([weight], lr=0.25, momentum=0.5)
    >>> weight.sum().backward()
    >>> optimizer.step()
    >>> optimizer.step()
    >>> weight.detach()
    tensor([0.3750, 0.3750])
    """

    rule = sgd.SGD

    def __init__(
        self,
        params: Params,
        lr: Scalar = 1e-3,
        momentum: Scalar = 0,
        dampening: Scalar = 0,
        weight_decay: Scalar = 0,
        nesterov: bool = False,
        *,
        maximize: bool = False,
        foreach: bool | None = None,
        differentiable: bool = False,
        fused: bool | None = None,
        max_grad_norm: Scalar | None = None,
        rounding: Rounding = "nearest",
        state_dtype: torch.dtype | None = None,
        seed: int = 0,
        skip_nonfinite: bool = False,
    ) -> None:
        defaults = {
            "lr": lr,
            "momentum": momentum,
            "dampening": dampening,
            "weight_decay": weight_decay,
            "nesterov": nesterov,
            "maximize": maximize,
            "foreach": foreach,
            "differentiable": differentiable,
            "fused": fused,
        }
        super().__init__(
            params,
            defaults,
            max_grad_norm=max_grad_norm,
            rounding=rounding,
            state_dtype=state_dtype,
            seed=seed,
            skip_nonfinite=skip_nonfinite,
        )


class Lion(Optimizer):
    """Lion, with decoupled weight decay: each element moves by `lr`, against its momentum's sign.

    The step follows `lerp(exp_avg, grad, 1 - betas[0])`, and `exp_avg` then decays by `betas[1]`.

    >>> weight = torch.ones(2, requires_grad=True)
    >>> optimizer = Lion([weight], lr=0.25)
    >>> weight.grad = torch.tensor([1e-9, -30.0])
    >>> optimizer.step()
    >>> weight.detach()
    tensor([0.7500, 1.2500])
    """

    rule = lion.LION

    def __init__(
        self,
        params: Params,
        lr: Scalar = 1e-4,
        betas: tuple[Scalar, Scalar] = (0.9, 0.99),
        weight_decay: Scalar = 0.0,
        *,
        maximize: bool = False,
        differentiable: bool = False,
        max_grad_norm: Scalar | None = None,
        rounding: Rounding = "nearest",
        state_dtype: torch.dtype | None = None,
        seed: int = 0,
        skip_nonfinite: bool = False,
    ) -> None:
        defaults = {
            "lr": lr,
            "betas": betas,
            "weight_decay": weight_decay,
            "maximize": maximize,
            "differentiable": differentiable,
        }
        super().__init__(
            params,
            defaults,
            max_grad_norm=max_grad_norm,
            rounding=rounding,
            state_dtype=state_dtype,
            seed=seed,
            skip_nonfinite=skip_nonfinite,
        )
