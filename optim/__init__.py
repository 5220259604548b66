"""Adam and AdamW that replace torch's, and take one kernel launch a step.

>>> import torch
>>> from truefold import optim
>>> weight = torch.ones(2, requires_grad=True)
>>> optimizer = optim.AdamW([weight], lr=torch.tensor(0.1), weight_decay=0, max_grad_norm=1.0)
>>> weight.grad = torch.tensor([3.0, -4.0])
>>> optimizer.step()
>>> weight.detach(), optimizer.grad_norm
(tensor([0.9000, 1.1000]), tensor(5.))
"""

from truefold.optim.engine.plan import Part
from truefold.optim.functional import adam, adamw
from truefold.optim.optimizers import Adam, AdamW, explain

__all__ = ["Adam", "AdamW", "Part", "adam", "adamw", "explain"]
