"""Muon, with AdamW for the parameters that are not hidden matrices."""

from __future__ import annotations

from collections.abc import Iterable
from typing import Any

import torch
from torch import Tensor, nn

from truefold.optim.base import Optimizer, Params
from truefold.optim.options import Group, Rounding
from truefold.optim.rules.adam import ADAM
from truefold.optim.rules.muon import MUON
from truefold.optim.rules.rule import Rule, Scalar

_ADAMW_DEFAULTS = {
    "betas": (0.9, 0.999),
    "eps": 1e-8,
    "amsgrad": False,
    "decoupled_weight_decay": True,
}
_EMBEDDINGS = (nn.Embedding, nn.EmbeddingBag)
_CONVOLUTIONS = (
    nn.Conv1d,
    nn.Conv2d,
    nn.Conv3d,
    nn.ConvTranspose1d,
    nn.ConvTranspose2d,
    nn.ConvTranspose3d,
)


class Muon(Optimizer):
    """`torch.optim.Muon`, on batches of matrices of one shape. `Optimizer` has the shared options.

    A group with `use_muon=False` takes AdamW's step. Its `betas`, `eps` and `amsgrad` default to
    AdamW's, and its other options to this optimizer's.

    Args:
        flatten: How to read a parameter of more than two dimensions. True: as one matrix, with
            `shape[0]` rows. False: as a stack of matrices, in its last two dimensions. None: three
            dimensions are a stack, such as of experts, and more are one convolution's weight.

    >>> weight = torch.zeros(2, 2, requires_grad=True)
    >>> optimizer = Muon([weight], lr=1.0)
    >>> weight.grad = torch.tensor([[100.0, 0.0], [0.0, -5.0]])
    >>> optimizer.step()
    >>> weight.detach().diagonal().round()
    tensor([-1.,  1.])
    """

    rule = MUON

    def __init__(
        self,
        params: Params,
        lr: Scalar = 1e-3,
        weight_decay: Scalar = 0.1,
        momentum: Scalar = 0.95,
        nesterov: bool = True,
        ns_coefficients: tuple[float, float, float] = (3.4445, -4.775, 2.0315),
        eps: Scalar = 1e-7,
        ns_steps: int = 5,
        adjust_lr_fn: str | None = None,
        *,
        flatten: bool | None = None,
        maximize: bool = False,
        max_grad_norm: Scalar | None = None,
        rounding: Rounding = "nearest",
        state_dtype: torch.dtype | None = None,
        seed: int = 0,
        skip_nonfinite: bool = False,
    ) -> None:
        defaults = {
            "lr": lr,
            "weight_decay": weight_decay,
            "momentum": momentum,
            "nesterov": nesterov,
            "ns_coefficients": ns_coefficients,
            "eps": eps,
            "ns_steps": ns_steps,
            "adjust_lr_fn": adjust_lr_fn,
            "flatten": flatten,
            "maximize": maximize,
            "use_muon": True,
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

    def add_param_group(self, param_group: dict[str, Any]) -> None:
        """Adds a group, unless one of its options or parameters is invalid."""
        if isinstance(param_group, dict) and not param_group.get("use_muon", True):
            for key, default in _ADAMW_DEFAULTS.items():
                param_group.setdefault(key, default)
        super().add_param_group(param_group)

    def _rule_of(self, group: Group) -> Rule:
        return MUON if group["use_muon"] else ADAM

    def _check_params(self, group: Group) -> None:
        for param in group["params"]:
            if group["use_muon"] and param.dim() < 2:
                raise ValueError(
                    "Muon only supports 2D parameters and those of more dimensions, but got one of "
                    f"shape {list(param.shape)}: put it in a group with use_muon=False, as "
                    "`muon_groups` does"
                )


def muon_groups(
    model: nn.Module, *, heads: Iterable[nn.Module | Tensor] | None = None, **adamw_options: Any
) -> list[dict[str, Any]]:
    """The trainable parameters of `model`, as groups for `Muon`. An empty group is left out.

    Hidden matrices come first, and then convolutions' weights. The last group takes AdamW:
    embeddings, heads, and whatever has fewer than two dimensions longer than 1.

    Args:
        heads: The output layers, and any other modules or parameters that should take AdamW. By
            default it is the last `nn.Linear` of `model.modules()`.
        **adamw_options: Of the last group, such as its `lr`.

    >>> model = nn.Sequential(nn.Embedding(9, 4), nn.Linear(4, 4), nn.Linear(4, 9))
    >>> [(len(group["params"]), group["use_muon"]) for group in muon_groups(model, lr=3e-4)]
    [(1, True), (4, False)]
    """
    modules = list(model.modules())
    if heads is None:
        heads = [module for module in modules if isinstance(module, nn.Linear)][-1:]
    excluded: set[Tensor] = set()
    for each in (*heads, *(module for module in modules if isinstance(module, _EMBEDDINGS))):
        excluded.update([each] if isinstance(each, Tensor) else each.parameters())
    filters = {p for m in modules if isinstance(m, _CONVOLUTIONS) for p in m.parameters()}

    matrices: Group = {"params": [], "use_muon": True}
    convolutions: Group = {"params": [], "use_muon": True, "flatten": True}
    others: Group = {**adamw_options, "params": [], "use_muon": False}
    for param in model.parameters():
        if param.requires_grad:
            is_matrix = param not in excluded and sum(size > 1 for size in param.shape) >= 2
            group = (convolutions if param in filters else matrices) if is_matrix else others
            group["params"].append(param)
    return [group for group in (matrices, convolutions, others) if group["params"]]
