"""Writes the small files that stay in data/ for a format version. Run it once, for a new one.

The first model has a little of everything that the format can express. The second has kernels,
and is lowered where there is no GPU, in both forms of reduction: pass --kernels if a version
changes how those are stored.
"""

import sys
from pathlib import Path

import torch

from tests.backends import files
from truefold import backends, compat
from truefold.backends.runtime.format import tfold


class Model(torch.nn.Module):
    def __init__(self):
        super().__init__()
        self.weight = torch.nn.Parameter(torch.arange(6.0).view(3, 2))
        self.register_buffer("transposed", self.weight.detach().t())
        self.register_buffer("recent", torch.zeros(64, 3))
        self.register_buffer("calls", torch.zeros((), dtype=torch.int64))

    def forward(self, x, *, options):
        self.calls.add_(1)
        y = (x @ self.weight).clamp(max=float("inf")) @ self.transposed
        y = torch.cond(x.sum() > 0, lambda y: y + 1, lambda y: -y, (y,))
        self.recent[:1].copy_(y[:1])
        return {"y": y * options["gain"] + options["shift"], "calls": self.calls.double()}


if __name__ == "__main__":
    assert not torch.cuda.is_available()
    stem = Path(__file__).parent / "data" / f"version{tfold.VERSION}"
    batch = torch.export.Dim("batch", min=1, max=100)
    program = torch.export.export(
        Model(),
        (torch.ones(4, 3),),
        {"options": {"gain": 2, "shift": torch.ones(4, 1)}},
        dynamic_shapes={"x": {0: batch}, "options": {"gain": None, "shift": {0: batch}}},
    )
    module = backends.lower(program, "reference")
    module.metadata["example"] = {"blob": b"\0\1", "list": [1.5, None]}
    module.save(f"{stem}.tfold")

    if "--kernels" in sys.argv:
        shapes = [{0: batch}]
        program = torch.export.export(files.Ranker(), (torch.ones(4, 24),), dynamic_shapes=shapes)
        for name, tl_reduce in (("tl_reduce", True), ("mask_and_sum", False)):
            with compat.override(tl_reduce=tl_reduce):
                backends.lower(program, "triton", {"archs": ["sm_80"]}).save(f"{stem}_{name}.tfold")
