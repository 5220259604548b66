"""Fills a module's tensors from its model's state dict, whatever lowering made of them.

A processed module may describe its sources; docs/tfold-format.md has the form. What the
description does not account for is a missing or an unexpected key, and is never passed over.
"""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

import torch

from truefold.backends.runtime.errors import natural, text
from truefold.backends.runtime.format import aliasing
from truefold.backends.runtime.program import linker
from truefold.compat.torch_internals.calls import aten_calls

# {"inputs": [[name, dtype, shape]], "block": block, "outputs": [name]}
Derivation = Mapping[str, Any]
Tensors = Mapping[str, torch.Tensor]


def derive(derivation: Derivation, tensors: Tensors, device: torch.device) -> Sequence[Any]:
    """The outputs of a derivation whose inputs are among `tensors`, computed on `device`."""
    run = linker.link(derivation["block"], linker.Scope(tensors, device, {}))
    with torch.no_grad(), aten_calls.no_autocast():
        # Copies, since a block may overwrite its inputs.
        inputs = [
            tensors[name].to(
                device,
                aliasing.dtype_named(dtype),
                copy=True,
                memory_format=torch.contiguous_format,
            )
            for name, dtype, _ in derivation["inputs"]
        ]
        return run(None, *inputs)


class Faults(NamedTuple):
    """What is wrong with a state dict. Nothing is loaded from one that has `errors`."""

    missing: list[str]
    unexpected: list[str]
    errors: list[str]


class WeightSources:
    """Made from a module's tensors, and the description that its backend gives."""

    def __init__(self, tensors: Tensors, description: Mapping[str, Any]) -> None:
        self._tensors = tensors
        self._unused = set(map(text, description.get("unused", ())))
        self._constants = set(map(text, description.get("constants", ())))
        self._derivations: list[Derivation] = list(description.get("derivations", ()))
        self._shapes = {name: tensor.shape for name, tensor in tensors.items()}
        # For each derived tensor, the names that it comes from and that are not derived.
        self._origins: dict[str, list[str]] = {}
        for derivation in self._derivations:
            origins: list[str] = []
            for name, _, shape in derivation["inputs"]:
                if text(name) not in self._origins:
                    self._shapes.setdefault(name, torch.Size(map(natural, shape)))
                origins += self._origins.get(name, [name])
            distinct = list(dict.fromkeys(origins))
            self._origins.update(dict.fromkeys(map(text, derivation["outputs"]), distinct))

    def knows(self, key: str) -> bool:
        return key in self._shapes or key in self._unused

    def load(self, state_dict: Mapping[str, Any], device: torch.device) -> Faults:
        """Copies and derives all that `state_dict` determines. It may be the module's own."""
        given = {key: value for key, value in state_dict.items() if key in self._shapes}
        errors = [
            f"{key} must be a tensor of {self._shapes[key]}"
            for key, value in given.items()
            if not isinstance(value, torch.Tensor) or value.shape != self._shapes[key]
        ]
        due = self._due(given, errors)
        unexpected = [key for key in state_dict if not self.knows(key)]
        filled = {*given, *(name for derivation in due for name in derivation["outputs"])}
        if not errors:
            self._write(given, due, device)
        return Faults(self._missing(filled), unexpected, errors)

    def _due(self, given: Tensors, errors: list[str]) -> list[Derivation]:
        """The derivations that have a new input, and an output that was not itself given."""
        stale = {
            name
            for name, origins in self._origins.items()
            if name in self._tensors and name not in given and not given.keys().isdisjoint(origins)
        }
        due = []
        for derivation in reversed(self._derivations):
            if wanted := stale.intersection(derivation["outputs"]):
                due.append(derivation)
                for name, *_ in derivation["inputs"]:
                    if name in given or name in self._tensors:
                        continue
                    if name in self._origins:
                        stale.add(name)
                    else:
                        errors.append(f"{name} must be given too: {min(wanted)} is made from it")
        return due[::-1]

    def _write(self, given: Tensors, due: Sequence[Derivation], device: torch.device) -> None:
        with torch.no_grad():
            # Where one tensor is part of another, as with a padded weight, the part prevails.
            for key in sorted(given.keys() & self._tensors, key=lambda key: -given[key].numel()):
                self._tensors[key].copy_(given[key])
            known = {**given, **self._tensors}
            last_use = {name: at for at, each in enumerate(due) for name, *_ in each["inputs"]}
            for at, derivation in enumerate(due):
                results = derive(derivation, known, device)
                for name, result in zip(derivation["outputs"], results, strict=True):
                    if name not in self._tensors:
                        known[name] = result
                    elif name not in given:
                        self._tensors[name].copy_(result)
                for name, *_ in derivation["inputs"]:
                    if last_use[name] == at and name not in self._tensors:
                        known.pop(name, None)

    def _missing(self, filled: set[str]) -> list[str]:
        written = [tensor for name, tensor in self._tensors.items() if name in filled]
        missing = []
        for name, tensor in self._tensors.items():
            # A padded weight is filled through the view of it that has the model's name.
            if name not in filled and not any(_pads(tensor, part) for part in written):
                missing += self._origins.get(name, [name])
        return [key for key in dict.fromkeys(missing) if key not in filled | self._constants]


def _pads(tensor: torch.Tensor, part: torch.Tensor) -> bool:
    return tensor.numel() > part.numel() and tensor.data_ptr() == part.data_ptr()
