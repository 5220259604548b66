"""Adam, AdamW, SGD and Muon that replace torch's, and Lion, on one multi-tensor engine.

>>> import torch
>>> from truefold import optim
>>> weight = torch.ones(2, requires_grad=True)
>>> optimizer = optim.AdamW([weight], lr=torch.tensor(0.1), weight_decay=0, max_grad_norm=1.0)
>>> weight.grad = torch.tensor([3.0, -4.0])
>>> optimizer.step()
>>> weight.detach(), optimizer.grad_norm
(tensor([0.9000, 1.1000]), tensor(5.))
"""

from truefold.optim.base import Optimizer, explain
from truefold.optim.engine.passes import Part
from truefold.optim.functional import adam, adamw
from truefold.optim.muon import Muon, muon_groups
from truefold.optim.optimizers import SGD, Adam, AdamW, Lion
from truefold.optim.rules import ops
from truefold.optim.rules.rule import Hyperparameter, Moment, Rule

__all__ = [
    "SGD",
    "Adam",
    "AdamW",
    "Hyperparameter",
    "Lion",
    "Moment",
    "Muon",
    "Optimizer",
    "Part",
    "Rule",
    "adam",
    "adamw",
    "explain",
    "muon_groups",
    "ops",
]
