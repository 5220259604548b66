"""What a wrapper has to know in order to live beside torch.compile."""

from __future__ import annotations

import inspect
from collections.abc import Callable, Mapping
from types import FunctionType
from typing import Any

import torch
import torch.fx

Backend = Callable[..., Callable[..., Any]]


def never_compile(function: Any, *, callees: bool) -> None:
    """Has Dynamo run `function` as plain Python, and with `callees`, all that it calls too.

    `torch.compiler.disable` would import Dynamo, and add its own cost to every call.
    """
    if callees:
        # Otherwise a compiled caller would inline it, and fold what it reads into constants.
        function._torchdynamo_disable = True
    frames: Any = getattr(getattr(torch._C, "_dynamo", None), "eval_frame", None)
    if hasattr(frames, "set_code_exec_strategy"):
        action = frames._FrameAction
        strategy = frames._FrameExecStrategy(
            action.SKIP, action.SKIP if callees else action.DEFAULT
        )
        frames.set_code_exec_strategy(function.__code__, strategy)
    elif hasattr(frames, "skip_code"):
        frames.skip_code(function.__code__)


def compilable(module: torch.nn.Module) -> Callable[..., Any]:
    """A way to call `module` that Dynamo compiles, though its caller is `never_compile`.

    Dynamo starts on no frame of torch's own, so torch's layers need one of ours round them.
    """
    if not str(getattr(module.forward, "__module__", "")).startswith("torch.nn."):
        return module

    def call(*args: Any, **kwargs: Any) -> Any:
        return module(*args, **kwargs)

    # Compiled code is cached on the code object, up to a limit.
    call.__code__ = call.__code__.replace()
    return call


def lookup_backend(backend: str | Backend) -> Backend:
    """The compiler that `torch.compile(backend=backend)` would call."""
    if not isinstance(backend, str):
        return backend
    if backend == "inductor":
        return _inductor
    from torch._dynamo.backends import registry

    return registry.lookup_backend(backend)


def _inductor(
    graph: torch.fx.GraphModule, inputs: list[Any], mode: str | None = None, options: Any = None
) -> Any:
    # The registry's entry of this name knows neither `mode` nor `options`.
    return torch._TorchCompileInductorWrapper(mode, options, None)(graph, inputs)


def _materialized(compiled: Callable[..., Any]) -> Callable[..., Any]:
    """`compiled`, with a lazy graph's code generated.

    Dynamo does this for a backend's result, but cannot see through a wrapper. Left lazy, the
    `forward` of such a graph would go the long way round on every call.
    """
    graph = getattr(compiled, "__self__", compiled)
    if not (isinstance(graph, torch.fx.GraphModule) and hasattr(graph, "real_recompile")):
        return compiled
    lazy: Any = graph
    lazy.real_recompile()
    return graph.forward if getattr(compiled, "__name__", "") == "_lazy_forward" else compiled


def wrap_compiled(
    compiled: Callable[..., Any], wrap: Callable[[Callable[..., Any]], Callable[..., Any]]
) -> Callable[..., Any]:
    """`wrap(compiled)` for a backend's result, without costing it Dynamo's own shortcuts."""
    if not (isinstance(compiled, FunctionType) and hasattr(compiled, "_torchdynamo_disable")):
        return wrap(_materialized(compiled))
    from torch._dynamo import disable, eval_frame

    # Dynamo replaces an outermost `disable` with its own. Under a wrapper, both would run.
    wrapper: Callable[..., Any] = disable(wrap(eval_frame.innermost_fn(compiled)))
    vars(wrapper).update(wrapper_attributes(compiled))
    return wrapper


def _is_boxed(function: object) -> bool:
    """Whether `function` takes one list of arguments, which it may empty to free them early."""
    return bool(getattr(function, "_boxed_call", False))


def arity(compiled: object, inputs: int) -> int:
    """How many arguments to expect in a call of what was compiled from a graph of `inputs`."""
    # AOTAutograd's result takes *args, but inherits the boxed mark from what it wraps.
    spread = isinstance(compiled, FunctionType) and compiled.__code__.co_flags & inspect.CO_VARARGS
    return 1 if _is_boxed(compiled) and not spread else inputs


def wrapper_attributes(function: object) -> Mapping[str, Any]:
    """The attributes that a wrapper of `function` should carry.

    AOTAutograd reads the calling convention from one. Dynamo's own are withheld, because it
    follows them to the innermost function and would step over the wrapper.
    """
    own = vars(function) if isinstance(function, FunctionType) else {}
    attributes = {name: value for name, value in own.items() if "_torchdynamo" not in name}
    if _is_boxed(function):
        attributes["_boxed_call"] = True
    return attributes
