"""Gives a Trainer our AdamW, and moves its clipping into that step."""

from __future__ import annotations

import math
from collections.abc import Iterable
from typing import Any

import torch
import transformers
from torch import Tensor

from truefold import optim
from truefold.hf.training.report import Report

_ADAMW = ("adamw_torch", "adamw_torch_fused")
_OPTIONS = ("lr", "betas", "eps", "weight_decay", "amsgrad", "maximize")
_TORCH_ONLY = ("capturable", "foreach", "fused")


def set_up(trainer: Any, report: Report) -> None:
    if any(isinstance(each, _Clipping) for each in trainer.callback_handler.callbacks):
        return
    if reason := _obstacle(trainer):
        report.kept("the optimizer", reason)
        return
    args, create = trainer.args, trainer.create_optimizer
    if trainer.optimizer_cls_and_kwargs is not None:
        # Trainer passes its arguments to no class that it is given.
        kind, given = trainer.optimizer_cls_and_kwargs
        betas = (args.adam_beta1, args.adam_beta2)
        defaults = {"lr": args.learning_rate, "betas": betas, "eps": args.adam_epsilon}
        trainer.optimizer_cls_and_kwargs = kind, defaults | given

    def create_optimizer(*given: Any, **named: Any) -> Any:
        # Trainer makes torch's, so its groups, its arguments and a subclass's choices all hold.
        create(*given, **named)
        made = trainer.optimizer
        if type(made) is torch.optim.AdamW:
            groups = [{k: g[k] for k in g if k not in _TORCH_ONLY} for g in made.param_groups]
            trainer.optimizer = optim.AdamW(groups, **{k: made.defaults[k] for k in _OPTIONS})
        elif _ours(trainer) is None:
            report.kept("the optimizer", f"the Trainer made a {type(made).__name__}")
        return trainer.optimizer

    trainer.create_optimizer = create_optimizer
    clipping = _Clipping(trainer)
    trainer.accelerator.clip_grad_norm_ = clipping.clip_grad_norm_
    trainer.add_callback(clipping)
    report.changed("the optimizer is truefold's AdamW, which clips in its step")


def _obstacle(trainer: Any) -> str | None:
    if trainer.is_deepspeed_enabled:
        return "DeepSpeed owns it"
    if trainer.is_fsdp_enabled and trainer.accelerator.state.fsdp_plugin.fsdp_version != 2:
        return "the norm of FSDP1's flat shards takes its own clipping"
    if trainer.optimizer is not None:
        return "the Trainer has one already, which a scheduler may hold"
    if trainer.optimizer_cls_and_kwargs is not None:
        kind = trainer.optimizer_cls_and_kwargs[0]
        return None if kind in (torch.optim.AdamW, optim.AdamW) else f"{kind} was asked for"
    name = trainer.args.optim
    return None if name in _ADAMW else f"optim={name.value!r} was asked for"


def _ours(trainer: Any) -> optim.AdamW | None:
    inner = getattr(trainer.optimizer, "optimizer", trainer.optimizer)  # Accelerate wraps it.
    return inner if isinstance(inner, optim.AdamW) else None


class _Clipping(transformers.TrainerCallback):  # type: ignore[misc]
    """Turns Trainer's call to clip into the step's limit, and gives it the step's norm to log."""

    def __init__(self, trainer: Any) -> None:
        self._trainer, self._clip = trainer, trainer.accelerator.clip_grad_norm_
        self._norm: Tensor | None = None

    def clip_grad_norm_(
        self, parameters: Iterable[Tensor], max_norm: float, norm_type: float = 2
    ) -> Any:
        ours, given = _ours(self._trainer), list(parameters)
        if ours is None:
            return self._clip(given, max_norm, norm_type)
        stepped = {id(p) for g in ours.param_groups for p in g["params"] if p.grad is not None}
        in_step = norm_type == 2 and stepped == {id(p) for p in given if p.grad is not None}
        own = ours.defaults["max_grad_norm"]
        for group in ours.param_groups:
            # With no clipping, Trainer still asks for the norm, by a limit of infinity.
            group["max_grad_norm"] = min(max_norm, own or math.inf) if in_step else own
        if not in_step:
            return self._clip(given, max_norm, norm_type)
        self._norm = torch.zeros((), device=self._trainer.args.device)
        return self._norm

    def on_optimizer_step(self, *args: Any, **kwargs: Any) -> None:
        ours, norm, self._norm = _ours(self._trainer), self._norm, None
        if norm is not None and ours is not None and ours.grad_norm is not None:
            norm.copy_(ours.grad_norm)
