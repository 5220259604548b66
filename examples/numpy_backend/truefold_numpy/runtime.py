"""The half that is installed where models run."""

from typing import Any

import numpy as np
import torch

from truefold.backends.runtime import Backend

OPERATIONS: dict[str, Any] = {
    "aten.linear.default": lambda x, weight, bias=0: x @ weight.T + bias,
    "aten.relu.default": lambda x: np.maximum(x, 0),
    "aten.tanh.default": np.tanh,
}


class NumpyBackend(Backend):
    device_types = ("cpu",)

    def compile(self, processed: Any, method_compile_spec: Any) -> dict[str, Any]:
        weights = {name: tensor.numpy() for name, tensor in processed["weights"].items()}
        return {name: (weights, processed["methods"][name]) for name in method_compile_spec}

    def execute(self, handle: Any, inputs: Any) -> list[torch.Tensor]:
        weights, method = handle
        values = {name: weights[key] for name, key in method["weights"].items()}
        values |= {name: x.numpy() for name, x in zip(method["inputs"], inputs, strict=True)}
        for result, operation, operands in method["steps"]:
            values[result] = OPERATIONS[operation](*(values[name] for name in operands))
        return [torch.from_numpy(values[name]) for name in method["outputs"]]
