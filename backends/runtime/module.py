"""`LoweredModule`: what `lower` and `load` give."""

from __future__ import annotations

import copy
import dataclasses
import functools
import os
import threading
import weakref
from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import Any

import torch

from truefold.backends.runtime.backend import BACKENDS, Backend, instantiate, obstacle
from truefold.backends.runtime.errors import BackendUnavailableError, brief, reading
from truefold.backends.runtime.format import aliasing, document, tfold
from truefold.backends.runtime.format.archive import Progress
from truefold.backends.runtime.format.document import Document
from truefold.backends.runtime.program.signature import Signature
from truefold.backends.runtime.state import Snapshot, State
from truefold.backends.runtime.weight_sources import WeightSources
from truefold.compat.torch_internals.calls import aten_calls

# Files have always been free to call a method by one of these names, so there the method prevails.
_YIELDING = frozenset({"metadata", "reset_state", "session"})
# Zeroed state of this size or more is listed in a file, and not stored.
_LEFT_OUT_BYTES = 256


class LoweredModule(torch.nn.Module):
    """A model that a backend runs. `lower` and `load` make one.

    Calling it runs the method `forward`, and any other method is an attribute of its name.
    Its state is the compile spec and the processed module: a copy makes its own handles.

    Attributes:
        metadata: JSON values and bytes that are saved with it, such as what `generate` needs.
    """

    def __init__(
        self,
        header: tfold.Header,
        processed: Any,
        device: torch.device,
        stand_in: type[Backend] | None = None,
        annex: Mapping[str, Any] | None = None,
    ) -> None:
        """`processed` is on `device` already. A `stand_in` runs it in the named backend's place."""
        super().__init__()
        self.training = header.training
        self._header, self._stand_in = header, stand_in
        self._processed, self._device = processed, device
        with reading("the annex"):
            annex = {} if annex is None else annex
            self.metadata: dict[str, Any] = dict(annex.get("metadata", {}))
            self._initial: dict[str, Snapshot] = dict(annex.get("initial", {}))
        self._set_up()

    def _set_up(self) -> None:
        """Makes all that a copy does not take from its original."""
        self._signatures = {n: Signature(n, data) for n, data in self._header.signatures.items()}
        self._handles: _Handles | None = None
        self._state: State | None = None
        self._lock = threading.RLock()
        for name in self._signatures.keys() & _YIELDING:
            vars(self)[name] = functools.partial(self._call, name)

    @property
    def backend_name(self) -> str:
        """The name of the backend that it was lowered to."""
        return self._header.backend

    @property
    def processed_module(self) -> Any:
        """What the preprocess function returned, with its tensors on `device`."""
        return self._processed

    @property
    def method_compile_spec(self) -> dict[str, dict[str, Any]]:
        """Each method's name, with its options."""
        return copy.deepcopy(self._header.method_compile_spec)

    @property
    def device(self) -> torch.device:
        """Where it runs, and expects its inputs."""
        return self._device

    def forward(self, /, *args: Any, **kwargs: Any) -> Any:
        """Runs the method `forward`."""
        return self._call("forward", *args, **kwargs)

    def is_available(self) -> bool:
        """Whether its backend can run it in this process."""
        return obstacle(self._new_backend(self._device)) is None

    def prepare(self) -> None:
        """Makes the handles now, where the next call would have.

        Raises:
            BackendUnavailableError: The backend cannot run here.
        """
        self._prepared()

    def release(self) -> None:
        """Gives the handles back to the backend, once calls in flight end. A call makes more."""
        self._handles = None

    def session(self) -> LoweredModule:
        """A module over the same weights, with state of its own, as that was at lowering.

        Raises:
            NotImplementedError: The backend does not say which tensors are state.
        """
        self._required_state()
        stored = document.encode(self._processed)
        with torch.inference_mode(False):
            own = {name: stored.tensors[name].clone() for name in self._state_blocks(stored)}
        processed = document.decode(dataclasses.replace(stored, tensors=stored.tensors | own))
        annex = copy.deepcopy(self._annex()) | {"initial": self._initial}
        session = LoweredModule(self._header, processed, self._device, self._stand_in, annex)
        session._required_state().reset()
        return session

    def reset_state(self) -> None:
        """Gives the buffers that calls change the values that they had at lowering."""
        self._required_state().reset()

    def train(self, mode: bool = True) -> LoweredModule:
        """Changes nothing that it computes, so one exported in training mode refuses `eval()`."""
        if self._header.training and not mode:
            raise RuntimeError(
                "the model was exported in training mode, which a lowered module cannot leave; "
                "call model.eval(), then export and lower it again"
            )
        return super().train(mode)

    def save(self, path: str | os.PathLike[str], *, progress: Progress | None = None) -> None:
        """Writes a .tfold file, all or nothing. `progress` is told the bytes done, and of all."""
        if check := getattr(self._stand_in, "check_savable", None):
            check(self._processed)
        state = self._found_state()
        changed = state.changed() if state else {}
        annex = self._annex() | ({"initial": changed} if changed else {})
        stored = document.encode(self._processed, annex)
        blocks = {name: stored.tensors[name] for name in self._state_blocks(stored)}
        zeros = (
            n for n, x in blocks.items() if x.nbytes >= _LEFT_OUT_BYTES and aliasing.is_zero(x)
        )
        tfold.write(
            path, self._header, dataclasses.replace(stored, zeros=frozenset(zeros)), progress
        )

    def extra_repr(self) -> str:
        return f"{self.backend_name!r}, methods={list(self._signatures)}, device='{self._device}'"

    def __getattr__(self, name: str) -> Any:
        if name in vars(self).get("_signatures", ()):
            return functools.partial(self._call, name)
        return super().__getattr__(name)

    def _call(self, method: str, /, *args: Any, **kwargs: Any) -> Any:
        signature = self._signatures.get(method)
        if signature is None:
            raise NotImplementedError(
                f"this module has no method {method!r}; it has {', '.join(self._signatures)}"
            )
        handles = self._handles or self._prepared()
        inputs = signature.inputs(args, kwargs, self._device)
        tracked = [x for x in inputs if isinstance(x, torch.Tensor) and x.requires_grad]
        if tracked:
            inputs = [x.detach() if isinstance(x, torch.Tensor) else x for x in inputs]
        if aten_calls.any_autocast():
            # The program's dtypes were fixed at export, and kernels depend on them.
            with aten_calls.no_autocast():
                outputs = handles.backend.execute(handles.by_method[method], inputs)
        else:
            outputs = handles.backend.execute(handles.by_method[method], inputs)
        if tracked and torch.is_grad_enabled():
            outputs = _NoGradient.apply(outputs, *tracked)  # type: ignore[no-untyped-call]
        return signature.result(outputs)

    def _prepared(self) -> _Handles:
        with self._lock:
            handles = self._handles
            if handles is None:
                backend = available(self.backend_name, self._new_backend(self._device))
                handles = _Handles(backend, self._processed, self.method_compile_spec)
                self._found_state()  # Before any call changes it.
                self._handles = handles
            return handles

    def _new_backend(self, device: torch.device) -> Backend:
        backend = instantiate(self._stand_in or BACKENDS.get(self.backend_name), device)
        backend.custom_operators = self._header.custom_operators
        return backend

    def _found_state(self) -> State | None:
        """None if the backend does not say. The first use takes note of the initial values."""
        with self._lock, reading("the program"):
            if self._state is None:
                listed = self._new_backend(self._device).state(self._processed)
                if listed is None:
                    return None
                changing = {id(tensor) for tensor in listed}
                named = document.named_tensors(self._processed) if changing else {}
                tensors = {name: x for name, x in named.items() if id(x) in changing}
                self._state = State(tensors, self._initial)
                self._initial = self._state.initial
            return self._state

    def _required_state(self) -> State:
        if (state := self._found_state()) is None:
            raise NotImplementedError(
                f"the backend {self.backend_name!r} does not say which of its tensors are state; "
                "it needs a `state` method"
            )
        return state

    def _state_blocks(self, stored: Document) -> list[str]:
        """The names of the stored tensors that hold state."""
        state = self._found_state()
        return aliasing.holding(stored.tensors, state.tensors.values()) if state else []

    def _annex(self) -> dict[str, Any]:
        kept = self.metadata and "metadata" not in self._signatures
        return {"metadata": self.metadata} if kept else {}

    def _apply(self, fn: Callable[[torch.Tensor], torch.Tensor], recurse: bool = True) -> Any:
        """What `to`, `cuda`, `half` and their like come down to."""
        usable = self.is_available()
        weights = document.named_tensors(self._processed).values()
        floats = {w.dtype for w in weights if w.is_floating_point()}
        floats = floats or {d for s in self._signatures.values() for d in s.float_dtypes()}
        here = self._device if usable else torch.device("cpu")
        for dtype in floats:
            if (wanted := fn(torch.empty(0, dtype=dtype, device=here)).dtype) not in floats:
                raise TypeError(
                    f"a lowered module's dtypes are fixed, so it cannot become {wanted}; "
                    "convert the model, and lower it again"
                )
        device = fn(torch.empty(0, dtype=torch.bool, device=here)).device
        if device != here:
            backend = self._new_backend(device)
            check_device(self.backend_name, backend, self._device.type)
            backend = available(self.backend_name, backend)
            processed = document.decode(document.encode(self._processed).to(device))
            handles = _Handles(backend, processed, self.method_compile_spec)
            self._header = dataclasses.replace(self._header, device=device.type)
            self._found_state()
            self._processed, self._device, self._handles = processed, device, handles
            self._state = None
        return self

    def _save_to_state_dict(self, destination: Any, prefix: str, keep_vars: bool) -> None:
        for name, tensor in document.named_tensors(self._processed).items():
            destination[prefix + name] = tensor

    def _load_from_state_dict(
        self,
        state_dict: Mapping[str, Any],
        prefix: str,
        local_metadata: object,
        strict: bool,
        missing_keys: list[str],
        unexpected_keys: list[str],
        error_msgs: list[str],
    ) -> None:
        self._found_state()
        with reading("the program's sources"):
            description = self._new_backend(self._device).weight_sources(self._processed)
            sources = WeightSources(document.named_tensors(self._processed), description)
        # The model that was exported may have been a wrapper around the user's.
        inner = self._annex().get("metadata", {}).get("state_dict_prefix", "")
        keys = {key.removeprefix(prefix): key for key in state_dict if key.startswith(prefix)}
        wrapped = {name for name in keys if not sources.knows(name) and sources.knows(inner + name)}
        keys = {inner + name if name in wrapped else name: key for name, key in keys.items()}
        faults = sources.load({name: state_dict[key] for name, key in keys.items()}, self._device)
        missing_keys += [prefix + n.removeprefix(inner if wrapped else "") for n in faults.missing]
        unexpected_keys += [keys[name] for name in faults.unexpected]
        error_msgs += [prefix + message for message in faults.errors]
        self.release()  # A handle may hold something derived from the old values.

    def __getstate__(self) -> dict[str, Any]:
        remade: tuple[str, ...] = (
            "_compiled_call_impl",
            "_handles",
            "_lock",
            "_signatures",
            "_state",
        )
        remade += tuple(self._signatures.keys() & _YIELDING)
        state = {name: value for name, value in vars(self).items() if name not in remade}
        return state | {"_processed": document.encode(self._processed)}

    def __setstate__(self, state: dict[str, Any]) -> None:
        vars(self).update({"metadata": {}, "_initial": {}} | state)  # Older pickles have neither.
        self._set_up()
        stored: Document = self._processed
        # `torch.load(map_location=...)` moves the tensors, and the module follows where it can.
        if stored.tensors:
            device = next(iter(stored.tensors.values())).device
            if device.type in self._new_backend(device).device_types:
                self._device = device
                if self._stand_in is None:
                    self._header = dataclasses.replace(self._header, device=device.type)
        if self.is_available():
            self._device = indexed(self._device)
            stored = stored.to(self._device)
        self._processed = document.decode(stored)


class _Handles:
    """A backend's handles. They are released when the module and every call have let go."""

    def __init__(self, backend: Backend, processed: Any, spec: dict[str, dict[str, Any]]) -> None:
        aten_calls.require_runtime()
        self.backend = backend
        self.by_method = dict(backend.compile(processed, spec))
        weakref.finalize(self, _release, backend, list(self.by_method.values()))
        if missing := [name for name in spec if name not in self.by_method]:
            raise RuntimeError(f"{type(backend).__name__}.compile gave no handle for {missing}")


def _release(backend: Backend, handles: Iterable[Any]) -> None:
    for handle in handles:
        backend.release(handle)


class _NoGradient(torch.autograd.Function):
    """Makes a backward pass through a lowered module an error, and not a silent zero."""

    @staticmethod
    def forward(ctx: Any, outputs: Sequence[Any], *inputs: torch.Tensor) -> tuple[Any, ...]:
        return tuple(x.detach() if isinstance(x, torch.Tensor) else x for x in outputs)

    @staticmethod
    def backward(ctx: Any, *gradients: Any) -> Any:
        raise RuntimeError(
            "a lowered module has no backward pass; detach its inputs, "
            "or train through torch.compile(model, backend='truefold')"
        )


def check_method_names(names: Iterable[object]) -> None:
    """Raises ValueError for a name that a LoweredModule could not have as a method."""
    for name in names:
        if not isinstance(name, str) or not name.isidentifier() or name.startswith("_"):
            raise ValueError(f"a method's name is a public identifier, got {brief(name)}")
        taken = hasattr(LoweredModule, name) or name == "training"
        if taken and name != "forward" and name not in _YIELDING:
            raise ValueError(f"a method cannot be named {name!r}, as every lowered module has one")


def signatures(module: LoweredModule) -> Mapping[str, Signature]:
    """What each of its methods takes and gives."""
    return module._signatures


def indexed(device: torch.device) -> torch.device:
    """`device` as a tensor on it would report it: "cuda" is the current GPU."""
    return torch.empty(0, device=device).device


def available(name: str, backend: Backend) -> Backend:
    """`backend`, or BackendUnavailableError with the reason."""
    if reason := obstacle(backend):
        raise BackendUnavailableError(f"the backend {name!r} is not available: {reason}")
    return backend


def check_device(name: str, backend: Backend, lowered_for: str) -> None:
    """Raises unless the backend runs on the device that it was made for."""
    allowed = backend.device_types or (lowered_for,)
    if backend.device.type not in allowed:
        raise BackendUnavailableError(
            f"the backend {name!r} runs on {' or '.join(allowed)}, not on {backend.device}"
        )
