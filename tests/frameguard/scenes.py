"""For each state: how a graph enters and leaves it, and later work that a leak would break.

The later work uses torch alone, so it judges the guard without relying on it.
"""

import contextlib
from collections.abc import Callable
from dataclasses import dataclass

import pytest
import torch
import torch.fx
from torch.autograd import forward_ad, grad_mode
from torch.overrides import TorchFunctionMode
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils.checkpoint import checkpoint

from truefold import frameguard

C = torch._C
functorch = C._functorch

# In a scene's `leave`, what its `enter` returned.
TOKEN = object()

GOOD, BAD = torch.tensor([0]), torch.tensor([99])


def leaf_can_require_grad():
    assert torch.ones(2).requires_grad_().requires_grad


def gradients_flow():
    x = torch.ones(2, requires_grad=True)
    (3 * x).sum().backward()
    assert x.grad.tolist() == [3, 3]


def plain_autograd_function_works():
    class Double(torch.autograd.Function):
        @staticmethod
        def forward(ctx, x):
            return 2 * x

    assert Double.apply(torch.ones(1)).item() == 2


def no_transform_is_on():
    leaf_can_require_grad()
    plain_autograd_function_works()
    gradients_flow()


def vmap_refuses_requires_grad():
    try:
        torch.vmap(lambda x: x + torch.ones(()).requires_grad_())(torch.ones(2))
    except RuntimeError:
        return
    raise AssertionError("requires_grad_() was allowed inside vmap")


def tangents_flow():
    with forward_ad.dual_level():
        dual = forward_ad.make_dual(torch.ones(1), torch.ones(1))
        assert forward_ad.unpack_dual(3 * dual).tangent is not None


def jvp_works():
    assert torch.func.jvp(lambda x: 3 * x, (torch.ones(1),), (torch.ones(1),))[1].item() == 3


def tensors_are_normal():
    assert not torch.ones(1).is_inference()
    gradients_flow()
    tangents_flow()


def autocast_is_off_and_sees_fresh_weights():
    weight, x = torch.ones(1, 1, requires_grad=True), torch.ones(1, 1)
    assert torch.mm(x, weight).dtype == torch.float32
    assert torch.is_autocast_cache_enabled()
    for value in (1, 2):
        weight.data.fill_(value)
        with torch.autocast("cpu"):
            result = torch.mm(x, weight)
        assert (result.item(), result.dtype) == (value, torch.bfloat16)


def checkpointing_works():
    x = torch.zeros(2, requires_grad=True)
    checkpoint(torch.exp, x, use_reentrant=False, preserve_rng_state=False).sum().backward()
    assert x.grad.tolist() == [1, 1]


def saved_tensors_are_intact():
    x = torch.full((1,), 3.0, requires_grad=True)
    (x * x).backward()
    assert x.grad.item() == 6


class Tagged(torch.Tensor):
    pass


def subclasses_survive():
    assert type(torch.ones(1).as_subclass(Tagged) + 1) is Tagged


def negation_works():
    assert torch.neg(torch.ones(1)).item() == -1
    # A mode left on the stack with its dispatch key off silences every later one.
    with NoNegDispatch():
        assert torch.neg(torch.ones(1)).item() == 1


def new_tensors_are_float32_on_the_cpu():
    assert (torch.ones(1).dtype, torch.ones(1).device.type) == (torch.float32, "cpu")
    torch.set_default_device(None)  # This fails if its bookkeeping is out of step.


def nondeterministic_operators_run():
    torch.zeros(2).put_(GOOD, torch.ones(1))


def determinism_is_not_mentioned():
    assert not torch.are_deterministic_algorithms_enabled()
    assert not torch.is_deterministic_algorithms_warn_only_enabled()


def every_attention_kernel_is_allowed():
    assert torch.backends.cuda.flash_sdp_enabled()
    assert torch.backends.cuda.math_sdp_enabled()


class NoNegFunction(TorchFunctionMode):
    def __torch_function__(self, func, types, args=(), kwargs=None):
        return args[0] if func is torch.neg else func(*args, **(kwargs or {}))


class NoNegDispatch(TorchDispatchMode):
    def __torch_dispatch__(self, func, types, args=(), kwargs=None):
        negation = func is torch.ops.aten.neg.default
        return args[0].clone() if negation else func(*args, **(kwargs or {}))


CONTEXTS = {
    "inference": torch.inference_mode,
    "autocast": lambda: torch.autocast("cpu", cache_enabled=False),
    "hooks": lambda: torch.autograd.graph.saved_tensors_hooks(torch.zeros_like, lambda x: x),
    "no_subclasses": C.DisableTorchFunctionSubclass,
    "no_torch_function": C.DisableTorchFunction,
    "function_mode": NoNegFunction,
    "dispatch_mode": NoNegDispatch,
}


def enter_context(name):
    context = CONTEXTS[name]()
    context.__enter__()
    return context


def leave_context(context):
    context.__exit__(None, None, None)


@dataclass(frozen=True)
class Scene:
    """`enter` and `leave` are each a function and its arguments. `state` must show in a diff."""

    name: str
    state: str
    enter: tuple
    leave: tuple
    later_work: Callable[[], None]

    def later_work_fails(self):
        try:
            self.later_work()
        except (AssertionError, RuntimeError):
            return True
        return False


def context(name, state, later_work):
    return Scene(name, state, (enter_context, name), (leave_context, TOKEN), later_work)


def switch(name, state, function, on, off, later_work):
    return Scene(name, state, (function, on), (function, off), later_work)


def layer(name, *args):
    enter, leave = (getattr(functorch, f"_{name}_{way}crement_nesting") for way in ("in", "de"))
    return Scene(name, "functorch.layers", (enter, *args), (leave,), no_transform_is_on)


PER_THREAD = [
    layer("vmap", 2, "error"),
    layer("grad"),
    layer("jvp"),
    layer("func", True),
    switch(
        "requires_grad_allowed",
        "functorch.requires_grad_allowed",
        functorch.set_inplace_requires_grad_allowed,
        True,
        False,
        vmap_refuses_requires_grad,
    ),
    switch("no_grad", "grad_mode", C._set_grad_enabled, False, True, gradients_flow),
    switch("no_fwd_grad", "forward_grad_mode", C._set_fwd_grad_enabled, False, True, tangents_flow),
    context("inference", "inference_mode", tensors_are_normal),
    context("autocast", "autocast.cache_enabled", autocast_is_off_and_sees_fresh_weights),
    Scene(
        "autocast_nesting",
        "autocast.nesting",
        (torch.autocast_increment_nesting,),
        (torch.autocast_decrement_nesting,),
        autocast_is_off_and_sees_fresh_weights,
    ),
    context("hooks", "saved_tensor_hooks", saved_tensors_are_intact),
    Scene(
        "ban",
        "saved_tensor_hooks.ban",
        (C._autograd._saved_tensors_hooks_disable, "banned"),
        (C._autograd._saved_tensors_hooks_enable,),
        checkpointing_works,
    ),
    context("no_subclasses", "torch_function", subclasses_survive),
    context("no_torch_function", "torch_function", subclasses_survive),
    context("function_mode", "function_modes", negation_works),
    context("dispatch_mode", "dispatch_modes", negation_works),
    switch(
        "default_device",
        "function_modes",
        torch.set_default_device,
        "meta",
        None,
        new_tensors_are_float32_on_the_cpu,
    ),
]
if hasattr(grad_mode, "_enter_inference_mode"):
    PER_THREAD += [
        Scene(
            "inference_node",
            "inference_mode",
            (grad_mode._enter_inference_mode, True),
            (grad_mode._exit_inference_mode, TOKEN),
            tensors_are_normal,
        ),
        Scene(
            "autocast_node",
            "autocast.cpu.dtype",
            (torch.amp._enter_autocast, "cpu", torch.float16),
            (torch.amp._exit_autocast, TOKEN),
            autocast_is_off_and_sees_fresh_weights,
        ),
    ]

PROCESS_WIDE = [
    Scene(
        "dual_level",
        "forward_ad.level",
        (forward_ad.enter_dual_level,),
        (forward_ad.exit_dual_level,),
        tangents_flow,
    ),
    Scene(
        "native_dual_level",
        "forward_ad.level",
        (C._enter_dual_level,),
        (C._exit_dual_level, TOKEN),
        tangents_flow,
    ),
    switch(
        "attention",
        "attention.flash",
        torch.backends.cuda.enable_flash_sdp,
        False,
        True,
        every_attention_kernel_is_allowed,
    ),
    switch(
        "default_dtype",
        "default_dtype",
        torch.set_default_dtype,
        torch.float64,
        torch.float32,
        new_tensors_are_float32_on_the_cpu,
    ),
    switch(
        "warn_only",
        "deterministic.warn_only",
        torch.set_deterministic_debug_mode,
        "warn",
        "default",
        determinism_is_not_mentioned,
    ),
    switch(
        "deterministic",
        "deterministic",
        C._set_deterministic_algorithms,
        True,
        False,
        nondeterministic_operators_run,
    ),
]

SCENES = {scene.name: scene for scene in PER_THREAD + PROCESS_WIDE}


def each(scenes):
    return pytest.mark.parametrize("scene", scenes, ids=lambda scene: scene.name)


def add_call(graph, call, token=None):
    function, *args = call
    return graph.call_function(function, tuple(token if arg is TOKEN else arg for arg in args))


def surround(module, *scenes):
    """Puts the module's `index_select` inside `scenes`, as a graph pass might."""
    graph = module.graph
    (lookup,) = (node for node in graph.nodes if "index_select" in str(node.target))
    for scene in scenes:
        with graph.inserting_before(lookup):
            token = add_call(graph, scene.enter)
        with graph.inserting_after(lookup):
            add_call(graph, scene.leave, token)
    module.recompile()
    return module


class Lookup(torch.nn.Module):
    """Throws when it is given BAD."""

    def forward(self, x, index):
        return torch.index_select(x, 0, index)


def graph_in(*scenes):
    return surround(torch.fx.symbolic_trace(Lookup()), *scenes)


@contextlib.contextmanager
def lookup_fails():
    with pytest.raises((IndexError, RuntimeError), match=r"out of (range|bounds)") as caught:
        yield caught


def prove(scene, bare, safe, repair):
    """Shows that `bare` leaks and that `safe` does not. Both take a tensor and an index."""
    x = torch.ones(2, 2)
    assert torch.equal(safe(x, GOOD), bare(x, GOOD))
    before = frameguard.snapshot()
    scene.later_work()

    # Not `lookup_fails`: torch 2.11's own clean-up can fail, and replace the exception.
    with pytest.raises((IndexError, RuntimeError)) as caught:
        bare(x, BAD)
    assert scene.state in [change.name for change in frameguard.diff(before)]
    assert scene.later_work_fails()
    caught.value.__traceback__ = None
    del caught
    repair()

    with lookup_fails() as caught:
        safe(x, BAD)
    scene.later_work()
    caught.value.__traceback__ = None
    del caught
    scene.later_work()
    assert frameguard.diff(before) == []
