"""`lower`, and the registry of preprocess functions."""

from __future__ import annotations

import copy
import json
import warnings
from collections.abc import Callable, Mapping
from typing import Any

import torch
from torch.export import ExportedProgram

from truefold.backends.compiler.graph import flat, signatures, traits
from truefold.backends.runtime.backend import (
    BACKENDS,
    Backend,
    MethodCompileSpec,
    instantiate,
    obstacle,
)
from truefold.backends.runtime.format import document, tfold
from truefold.backends.runtime.module import LoweredModule, check_method_names, indexed
from truefold.backends.runtime.registry import Registry
from truefold.compat.torch_internals.graphs import export

Preprocess = Callable[[Mapping[str, ExportedProgram], MethodCompileSpec], Any]


def _check(function: object) -> None:
    if not callable(function):
        raise TypeError(f"a preprocess function is callable, got {function!r}")


PREPROCESSES: Registry[Preprocess] = Registry(
    "preprocess function",
    "truefold.preprocess",
    {
        "reference": "truefold.backends.compiler.reference:preprocess",
        "triton": "truefold.backends.compiler.fusion.preprocess:preprocess",
    },
    _check,
)


def register_preprocess(name: str, fn: Preprocess) -> None:
    """Makes `fn` what prepares a model for the backend `name`.

    It is called as `fn(programs, method_compile_spec)`, both by method name. What it returns
    becomes the module's `processed_module`. To be saved, that must be a nest of dicts, lists,
    tuples, JSON's scalars, tensors and bytes.

    >>> register_preprocess("count", lambda programs, spec: len(programs))
    >>> has_preprocess("count"), get_preprocess("count")({}, {})
    (True, 0)

    Raises:
        ValueError: `name` already has one.
    """
    PREPROCESSES.add(name, fn)


def has_preprocess(name: str) -> bool:
    """Whether a preprocess function is registered for `name`, by a call or an entry point.

    >>> has_preprocess("reference"), has_preprocess("abacus")
    (True, False)
    """
    return name in PREPROCESSES


def get_preprocess(name: str) -> Preprocess:
    """The function registered for `name`.

    >>> get_preprocess("reference").__name__
    'preprocess'

    Raises:
        LookupError: There is none. The message lists the names that have one.
    """
    return PREPROCESSES.get(name)


def lower(
    program: ExportedProgram | Mapping[str, ExportedProgram],
    backend: str,
    compile_spec: Mapping[str, Any] | None = None,
) -> LoweredModule:
    """Lowers a model to `backend`, which need not be able to run here.

    >>> model = torch.nn.Linear(4, 2)
    >>> batch = torch.export.Dim("batch", min=1, max=64)
    >>> program = torch.export.export(model, (torch.ones(3, 4),), dynamic_shapes=[{0: batch}])
    >>> lower(program, "reference")(torch.ones(5, 4)).shape
    torch.Size([5, 2])

    Args:
        program: The result of `torch.export.export`, which becomes the method `forward`; or
            several by method name.
        backend: A registered name.
        compile_spec: The backend's options, as JSON values: one dict for all the methods, or
            a dict of such dicts by method name.

    Raises:
        LoweringError: The backend cannot lower parts of the program. All are listed.
        LookupError: There is no such backend.
    """
    export.require_export()
    programs = _programs(program)
    spec = _spec(compile_spec, programs)
    cls = BACKENDS.get(backend)
    stand_in = _stand_in(backend)
    exported_on = flat.device_of(programs)
    if training := traits.training_operators(programs):
        warnings.warn(
            f"the model was exported in training mode, so it keeps its {', '.join(training)}; "
            "call model.eval() before export if it is for inference",
            stacklevel=2,
        )
    programs = {name: flat.functional(each) for name, each in programs.items()}
    described = {name: signatures.describe(each, exported_on) for name, each in programs.items()}

    instance = instantiate(stand_in or cls, _device(stand_in or cls, exported_on))
    own_method = None if has_preprocess(backend) else getattr(instance, "preprocess", None)
    processed = (own_method or get_preprocess(backend))(programs, copy.deepcopy(spec))

    device, available = instance.device, obstacle(instance) is None
    if available:
        device = indexed(device)
        processed = _placed(processed, device)
    kind, custom = _device(cls, exported_on).type, traits.custom_operators(programs)
    header = tfold.Header(backend, kind, spec, described, bool(training), custom)
    module = LoweredModule(header, processed, device, stand_in)
    if available:
        module.prepare()
    return module


def _programs(program: Any) -> dict[str, ExportedProgram]:
    programs = dict(program) if isinstance(program, Mapping) else {"forward": program}
    if not programs:
        raise ValueError("there is no method to lower")
    check_method_names(programs)
    for name, each in programs.items():
        if not isinstance(each, ExportedProgram):
            raise TypeError(
                f"the method {name!r} is a {type(each).__name__}; "
                "lower takes what torch.export.export(model, args) returns"
            )
    return programs


def _spec(given: object, programs: Mapping[str, object]) -> dict[str, dict[str, Any]]:
    options = {} if given is None else given
    if not isinstance(options, Mapping):
        raise TypeError(f"compile_spec is a dict, got {type(given).__name__}")
    if any(isinstance(options.get(name), Mapping) for name in programs):
        if strays := [key for key in options if key not in programs]:
            raise ValueError(f"compile_spec names the method {strays[0]!r}, which is not lowered")
        by_method = {name: options.get(name, {}) for name in programs}
    else:
        by_method = dict.fromkeys(programs, options)
    try:
        # Through JSON now, so that a loaded module has the very spec that this one has.
        text = json.dumps(
            {name: dict(each) for name, each in by_method.items()}, allow_nan=False, sort_keys=True
        )
    except (TypeError, ValueError) as error:
        raise TypeError(f"compile_spec holds only JSON values: {error}") from None
    normal = json.loads(text)
    return {name: normal[name] for name in programs}


def _stand_in(backend: str) -> type[Backend] | None:
    if backend != "triton":
        return None
    from truefold.backends.compiler.fusion import (
        interpreted,
    )  # Only this backend needs the generator.

    return interpreted.stand_in()


def _device(cls: type[Backend], exported_on: torch.device) -> torch.device:
    if cls.device_types and exported_on.type not in cls.device_types:
        return torch.device(cls.device_types[0])
    return exported_on


def _placed(processed: Any, device: torch.device) -> Any:
    try:
        tensors = document.named_tensors(processed).values()
    except TypeError:
        return processed  # It can still run. Saving it will say what is wrong.
    if all(tensor.device == device for tensor in tensors):
        return processed
    return document.decode(document.encode(processed).to(device))
