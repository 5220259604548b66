"""The interface that a backend implements, and the registry of backends."""

from __future__ import annotations

import abc
from collections.abc import Iterable, Mapping, Sequence
from typing import Any, ClassVar

import torch

from truefold.backends.runtime.registry import Registry

# For each method's name, its options: JSON values that only the backend interprets.
MethodCompileSpec = Mapping[str, Mapping[str, Any]]


class Backend(abc.ABC):
    """Runs what a preprocess function made of a model. Each lowered module has its own instance.

    A backend may have a method `preprocess(programs, method_compile_spec)`. A function
    registered under its name comes first, and keeps the compiler out of the runtime.

    Attributes:
        device_types: The kinds of device that it runs on. A module can be moved among them,
            and one exported elsewhere is lowered for the first. If there are none, a module
            stays where it was exported.
        device: Where the module, and every tensor of `processed`, is. It is set before any
            method is called.
        custom_operators: Those that the module is allowed to call, each as `namespace::name`.
    """

    device_types: ClassVar[tuple[str, ...]] = ()
    device: torch.device
    custom_operators: Sequence[str] = ()

    def is_available(self) -> bool:
        """Whether this process has what the backend needs."""
        return True

    def why_unavailable(self) -> str:
        """What is missing, when `is_available` is false."""
        return f"{type(self).__name__}.is_available() is false"

    @abc.abstractmethod
    def compile(self, processed: Any, method_compile_spec: MethodCompileSpec) -> Mapping[str, Any]:
        """A handle for each method of the spec. A handle is any object, and is never saved.

        State that calls change, such as a model's buffers, belongs in the tensors of
        `processed`, updated in place: those are what is saved and copied.
        """

    @abc.abstractmethod
    def execute(self, handle: Any, inputs: Sequence[Any]) -> Sequence[Any]:
        """The flattened outputs of a method, for its flattened inputs.

        The inputs' ranks, dtypes, devices and sizes have been checked, and none requires a
        gradient. Their strides are arbitrary. Several threads may call this at once.
        """

    def release(self, handle: Any) -> None:  # noqa: B027
        """Frees what a handle holds. It is called once, when no call is using the handle."""

    def state(self, processed: Any) -> Iterable[torch.Tensor] | None:
        """The tensors of `processed` that calls change. With None, a module has no sessions."""
        return None

    def weight_sources(self, processed: Any) -> Mapping[str, Any]:
        """How the tensors of `processed` follow from the model's state dict.

        docs/tfold-format.md has the form. By default each is the entry of its own name.
        """
        return {}

    def describe(self, processed: Any) -> Mapping[str, Any]:
        """What `truefold inspect` shows of `processed`, as JSON values.

        The backend need not be available, and the tensors are on the meta device.
        """
        return {}


def _check(cls: object) -> None:
    if not (isinstance(cls, type) and issubclass(cls, Backend)):
        raise TypeError(f"a backend is a subclass of truefold.backends.Backend, got {cls!r}")


BACKENDS: Registry[type[Backend]] = Registry(
    "backend",
    "truefold.backends",
    {
        "reference": "truefold.backends.runtime.reference:ReferenceBackend",
        "triton": "truefold.backends.runtime.fusion.backend:TritonBackend",
    },
    _check,
)


def register_backend(name: str, cls: type[Backend]) -> None:
    """Makes `cls` the backend of modules lowered to `name`.

    >>> class Echo(Backend):
    ...     def compile(self, processed, method_compile_spec):
    ...         return dict.fromkeys(method_compile_spec)
    ...     def execute(self, handle, inputs):
    ...         return inputs
    >>> register_backend("echo", Echo)
    >>> register_backend("echo", Echo)
    Traceback (most recent call last):
    ValueError: a backend named 'echo' is already registered
    """
    BACKENDS.add(name, cls)


def instantiate(cls: type[Backend], device: torch.device) -> Backend:
    """An instance of `cls` for a module on `device`."""
    backend = cls()
    backend.device = device
    return backend


def obstacle(backend: Backend) -> str | None:
    """Why `backend` cannot run on its device here, or None."""
    if not backend.is_available():
        return backend.why_unavailable()
    device = backend.device
    if device.type == "cuda" and (device.index or 0) >= torch.cuda.device_count():
        advice = "; load it with device='cpu'" if "cpu" in backend.device_types else ""
        return f"the module is for {device}, and torch sees no such GPU{advice}"
    return None
