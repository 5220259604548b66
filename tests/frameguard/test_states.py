"""Every state leaks from a bare graph, and none from a guarded one."""

import contextlib
import gc
import threading
import types
import weakref
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
import torch.fx
from hypothesis import given
from hypothesis import strategies as st

from tests.frameguard import scenes
from tests.frameguard.scenes import BAD, GOOD, SCENES, TOKEN, Scene, each, graph_in, lookup_fails
from truefold import frameguard
from truefold.frameguard import diff, guarded, restoring, snapshot

pytestmark = pytest.mark.usefixtures("repair")

X = torch.ones(2, 2)
C = torch._C
HOOKS_ARE_READABLE = hasattr(C._autograd, "_top_saved_tensors_default_hooks")


@each(SCENES.values())
def test_graph_module(scene, repair):
    # `forward` keeps the traceback, and the scopes in it. Calling the module drops both.
    graph = graph_in(scene)
    scenes.prove(scene, graph.forward, guarded(graph), repair)
    scenes.prove(scene, graph.forward, guarded(graph).forward, repair)


@each(SCENES.values())
def test_interpreted_graph_in_a_block(scene, repair):
    graph = graph_in(scene)

    def bare(*args):
        return torch.fx.Interpreter(graph).run(*args)

    def safe(*args):
        with restoring(process_wide=scene in scenes.PROCESS_WIDE):
            return bare(*args)

    scenes.prove(scene, bare, safe, repair)


@each(scenes.PROCESS_WIDE)
def test_shared_state_is_left_alone_unless_asked_for(scene):
    graph = graph_in(scene)
    with lookup_fails():
        guarded(lambda: graph.forward(X, BAD))()
    assert scene.later_work_fails()


@each([scene for scene in SCENES.values() if "inference" not in scene.name])
def test_normal_return_touches_nothing(scene):
    function, *args = scene.enter
    guarded(lambda: function(*args), process_wide=True)()
    assert scene.later_work_fails()


@each(SCENES.values())
def test_state_that_the_graph_left_is_entered_again(scene):
    if scene.name == "hooks" and not HOOKS_ARE_READABLE:
        pytest.skip("this torch cannot say which hooks were installed")
    if scene.name == "dispatch_mode":  # torch lifts a caller's mode by popping it.
        scene = Scene("", "", scene.enter, (torch.utils._python_dispatch._pop_mode,), None)

    def leave():
        scene.leave[0](*(token if arg is TOKEN else arg for arg in scene.leave[1:]))

    token = scene.enter[0](*scene.enter[1:])
    inside = snapshot()
    with pytest.raises(KeyError), restoring(process_wide=True):
        leave()
        assert diff(inside)
        raise KeyError
    assert diff(inside) == []


def test_jvp_counter_is_restored():
    from torch._functorch import eager_transforms

    if not hasattr(eager_transforms, "enter_jvp_nesting"):
        pytest.skip("this torch moves the counter only inside try/finally")
    enter, leave = eager_transforms.enter_jvp_nesting, eager_transforms.exit_jvp_nesting
    with lookup_fails():
        guarded(graph_in(Scene("", "", (enter,), (leave,), None)))(X, BAD)
    scenes.jvp_works()


def test_tensors_of_an_abandoned_transform_become_plain():
    with pytest.raises(KeyError), restoring():
        level = scenes.functorch._grad_increment_nesting()
        wrapped = scenes.functorch._wrap_for_grad(X, level)
        raise KeyError
    assert scenes.functorch.is_dead_tensor_wrapper(wrapped)


def test_weights_cast_by_the_failed_block_are_not_served_again():
    weight = torch.ones(2, 2, requires_grad=True)
    with torch.autocast("cpu"):
        with pytest.raises(KeyError), restoring():
            torch.autocast("cpu").__enter__()
            torch.mm(X, weight)
            raise KeyError
        weight.data.fill_(2)
        assert torch.mm(X, weight)[0, 0] == 4


def test_abandoned_dispatch_mode_takes_its_flags_along():
    dispatch = torch.utils._python_dispatch
    if not hasattr(dispatch, "is_in_torch_dispatch_mode"):
        pytest.skip("this torch keeps no flags beside the stack")
    with lookup_fails():
        guarded(graph_in(SCENES["dispatch_mode"]))(X, BAD)
    assert not dispatch.is_in_torch_dispatch_mode()


def test_fake_tensor_mode_is_ended():
    from torch._subclasses.fake_tensor import FakeTensorMode

    with pytest.raises(KeyError), restoring():
        FakeTensorMode().__enter__()
        scenes.NoNegDispatch().__enter__()
        raise KeyError
    assert type(torch.ones(1)) is torch.Tensor
    scenes.negation_works()


class TestInferenceScopes:
    """A scope that the traceback keeps would reset the state when it is freed."""

    graph = graph_in(SCENES["no_grad"], SCENES["vmap"], SCENES["inference"], SCENES["inference"])

    def fail(self, run):
        try:
            run(X, BAD)
        except Exception as error:
            return error
        raise AssertionError("it did not throw")

    def test_freeing_the_exception_later_changes_nothing(self):
        with torch.inference_mode():
            error = self.fail(guarded(self.graph.forward))
        del error
        gc.collect(0)
        scenes.tensors_are_normal()
        scenes.no_transform_is_on()

    def test_scopes_freed_out_of_order(self):
        self.fail(guarded(self.graph))
        scenes.tensors_are_normal()

    def test_scope_behind_a_chained_exception(self):
        @guarded
        def translate(*args):
            try:
                with scenes.NoNegDispatch():
                    self.graph.forward(*args)
            except Exception as error:
                raise KeyError from error

        self.fail(translate)
        scenes.tensors_are_normal()
        scenes.negation_works()

    def test_scope_in_a_variable_of_the_block(self):
        def run():
            with contextlib.suppress(KeyError), restoring():
                torch.set_grad_enabled(False)
                scope = torch.inference_mode()
                scope.__enter__()
                raise KeyError

        run()
        scenes.tensors_are_normal()

    def test_the_callers_scope_is_left_armed(self):
        @guarded
        def fail_with(scope):
            raise KeyError

        scope = torch.inference_mode()
        with scope:
            with pytest.raises(KeyError), restoring():
                fail_with(scope)
            assert torch.ones(1).is_inference()
        scenes.tensors_are_normal()

    def test_recovery_keeps_no_tensor_alive(self):
        def caller():
            tensor = torch.ones(1)
            with contextlib.suppress(ZeroDivisionError):
                guarded(lambda x: 1 / 0)(tensor)
            return weakref.ref(tensor)

        gc.disable()
        try:
            assert caller()() is None
        finally:
            gc.enable()


HOLDERS = {
    "list": lambda scope: [scope],
    "dict": lambda scope: {"scope": scope},
    "attribute": lambda scope: types.SimpleNamespace(scope=scope),
    "closure": lambda scope: lambda: scope,
}


class TestInferenceScopesInOtherObjects:
    """A guard cannot tell whose these are. The docs give two ways to end them safely."""

    @pytest.mark.parametrize("hold", HOLDERS.values(), ids=HOLDERS)
    def test_the_callers_scope_is_left_armed(self, hold):
        @guarded
        def fail(holder):
            raise KeyError

        scope = torch.inference_mode()
        with scope:
            with pytest.raises(KeyError):
                fail(hold(scope))
            assert torch.ones(1).is_inference()
        scenes.tensors_are_normal()

    def test_an_exit_stack_ends_its_scopes(self):
        @guarded
        def fail():
            torch.set_grad_enabled(False)
            with contextlib.ExitStack() as stack:
                for scope in [torch.inference_mode(), torch.inference_mode()]:
                    stack.enter_context(scope)
                raise KeyError

        with contextlib.suppress(KeyError):
            fail()
        gc.collect(0)
        scenes.tensors_are_normal()

    @pytest.mark.parametrize("hold", HOLDERS.values(), ids=HOLDERS)
    def test_freeing_an_abandoned_scope_inside_another_changes_nothing(self, hold):
        def entered():
            scope = torch.inference_mode()
            scope.__enter__()
            return scope

        def fail(x):
            with torch.no_grad(), torch.autocast("cpu"):
                _holder = hold(entered())
                raise KeyError

        def dispatch_keys():
            return str(C._dispatch_tls_local_include_set()), str(
                C._dispatch_tls_local_exclude_set()
            )

        before = snapshot(), dispatch_keys()
        errors = []
        try:
            guarded(torch.vmap(fail))(X)
        except KeyError as error:
            errors.append(error)
        assert not diff(before[0])

        with torch.inference_mode():
            errors.clear()
            gc.collect()
            assert not torch.is_inference_mode_enabled()  # The abandoned scope's doing.
        assert (snapshot(), dispatch_keys()) == before
        scenes.tensors_are_normal()


class TestOuterStateSurvives:
    def stumble(self, *names):
        with lookup_fails():
            guarded(graph_in(*map(SCENES.get, names)).forward)(X, BAD)

    def test_vmap_of_grad(self):
        def loss(x):
            square = x * x
            self.stumble("vmap", "grad", "no_grad", "func", "autocast")
            return square * x

        result = torch.vmap(torch.func.grad(loss))(torch.tensor([1.0, 2.0]))
        assert result.tolist() == [3, 12]

    def test_layer_that_was_lifted_and_replaced(self):
        def row(x):
            with pytest.raises(KeyError), restoring():
                scenes.functorch.pop_dynamic_layer_stack()
                scenes.functorch._vmap_increment_nesting(7, "error")
                raise KeyError
            return x + torch.rand(())

        assert torch.vmap(row, randomness="different")(torch.zeros(3)).unique().shape == (3,)

    def test_jvp(self):
        def triple(x):
            self.stumble("jvp", "no_fwd_grad")
            return 3 * x

        assert torch.func.jvp(triple, (X,), (X,))[1][0, 0] == 3

    def test_autocast(self):
        with torch.autocast("cpu"):
            self.stumble("autocast", "inference")
            assert torch.mm(X, X).dtype == torch.bfloat16
            assert torch.is_autocast_cache_enabled()
        scenes.autocast_is_off_and_sees_fresh_weights()

    @pytest.mark.skipif(not HOOKS_ARE_READABLE, reason="this torch cannot count its hooks")
    def test_the_same_hooks_installed_twice(self):
        packed = []
        hooks = torch.autograd.graph.saved_tensors_hooks(packed.append, None.__eq__)
        with hooks:
            with pytest.raises(KeyError), restoring():
                hooks.__enter__()
                raise KeyError
            torch.ones(1, requires_grad=True).sin()
        torch.ones(1, requires_grad=True).sin()
        assert len(packed) == 1

    def test_checkpoint(self):
        def body(x):
            self.stumble("no_grad", "vmap")
            return x.exp()

        x = torch.zeros(1, requires_grad=True)
        scenes.checkpoint(body, x, use_reentrant=False).backward()
        assert x.grad.item() == 1


# Nested blocks, as (scene, children). `default_device` is a setting, and does not nest.
NESTABLE = [name for name in SCENES if name != "default_device"]
blocks = st.recursive(
    st.just([]),
    lambda children: st.lists(st.tuples(st.sampled_from(NESTABLE), children), max_size=3),
    max_leaves=8,
)
OUTER = {
    "no_grad": torch.no_grad,
    "disabled_inference": lambda: torch.inference_mode(False),
    **{name: make for name, make in scenes.CONTEXTS.items() if name != "hooks"},
}


def graph_of(nesting, fault_at):
    """The graph of `nesting` with a failing node at one position, and how many there are."""
    graph = torch.fx.Graph()
    x, index = graph.placeholder("x"), graph.placeholder("index")
    positions = 0

    def position():
        nonlocal positions
        if positions == fault_at:
            graph.call_function(torch._assert, (False, "out of range"))
        positions += 1

    def emit(children, open_states):
        for name, grandchildren in children:
            scene = SCENES[name]
            family = scene.state.partition(".")[0]
            # torch itself refuses these inside one another.
            if family in ("forward_ad", "saved_tensor_hooks") and family in open_states:
                continue
            token = scenes.add_call(graph, scene.enter)
            position()
            emit(grandchildren, open_states | {family})
            scenes.add_call(graph, scene.leave, token)
            position()

    position()
    emit(nesting, set())
    graph.output((x, index))
    return torch.fx.GraphModule(torch.nn.Module(), graph), positions


def observe():
    """The state by another road than the guard's: the dispatcher's own keys."""
    return repr(C._dispatch_tls_local_include_set()), repr(C._dispatch_tls_local_exclude_set())


@given(blocks, st.lists(st.sampled_from(sorted(OUTER)), max_size=3), st.booleans())
def test_a_throw_at_every_node_of_any_nesting(nesting, outer, under_vmap):
    def throw_everywhere(x):
        before, keys = snapshot(), observe()
        for graph in graphs:
            with pytest.raises(AssertionError, match="out of range") as caught:
                graph(x, GOOD)
            assert (diff(before), observe()) == ([], keys)
            caught.value.__traceback__ = None
            del caught
            assert (diff(before), observe()) == ([], keys)
        return x

    _, positions = graph_of(nesting, None)
    graphs = [guarded(graph_of(nesting, fault_at)[0]) for fault_at in range(positions)]
    start = snapshot(), observe()
    with contextlib.ExitStack() as stack:
        for name in outer:
            stack.enter_context(OUTER[name]())
        (torch.vmap(throw_everywhere) if under_vmap else throw_everywhere)(X)
    assert (snapshot(), observe()) == start
    for later_work in {scene.later_work for scene in SCENES.values()}:
        later_work()


class TestThreads:
    def test_each_thread_gets_its_own_state_back(self):
        together = threading.Barrier(4, timeout=30)

        @guarded
        def flip_and_fail(enabled):
            torch.set_grad_enabled(not enabled)
            torch.autocast("cpu").__enter__()
            together.wait()
            raise KeyError

        def work(enabled):
            torch.set_grad_enabled(enabled)
            for _ in range(20):
                with pytest.raises(KeyError):
                    flip_and_fail(enabled)
                assert torch.is_grad_enabled() == enabled
                assert torch.mm(X, X).dtype == torch.float32

        with ThreadPoolExecutor(4) as pool:
            list(pool.map(work, [True, False, True, False]))

    @each(scenes.PROCESS_WIDE)
    def test_another_threads_shared_state_is_not_undone(self, scene):
        @guarded
        def fail_meanwhile():
            with ThreadPoolExecutor(1) as pool:
                pool.submit(*scene.enter).result()
            raise KeyError

        with pytest.raises(KeyError):
            fail_meanwhile()
        assert scene.later_work_fails()

    def test_a_snapshot_is_restored_only_by_its_thread(self):
        with ThreadPoolExecutor(1) as pool, pytest.raises(RuntimeError, match="only there"):
            pool.submit(snapshot().restore).result()


class TestCuda:
    @pytest.mark.gpu
    def test_stream(self, repair):
        side = torch.cuda.Stream()

        def work_is_on_the_default_stream():
            assert torch.cuda.current_stream() == torch.cuda.default_stream()

        scene = Scene(
            "stream",
            "cuda.streams",
            (switch_stream, side.stream_id),
            (switch_stream, 0),
            work_is_on_the_default_stream,
        )
        graph = graph_in(scene)
        scenes.prove(scene, graph, guarded(graph), repair)
        with torch.cuda.stream(side):
            with pytest.raises(KeyError), restoring():
                torch.cuda.set_stream(torch.cuda.Stream())
                raise KeyError
            assert torch.cuda.current_stream() == side

    @pytest.mark.gpu
    def test_autocast(self):
        x = torch.ones(2, 2, device="cuda")
        with pytest.raises(KeyError), restoring():
            torch.autocast("cuda", torch.bfloat16).__enter__()
            raise KeyError
        assert torch.mm(x, x).dtype == torch.float32
        with torch.autocast("cuda"):
            assert torch.mm(x, x).dtype == torch.float16

    @pytest.mark.gpu
    def test_a_guard_may_fail_during_graph_capture(self):
        x = torch.zeros(1, device="cuda")
        with torch.cuda.graph(captured := torch.cuda.CUDAGraph()):
            with pytest.raises(KeyError), restoring():
                torch.cuda.set_stream(torch.cuda.default_stream())
                raise KeyError
            x += 1
        captured.replay()
        assert x.item() == 1

    @pytest.mark.gpu
    def test_device(self):
        if torch.cuda.device_count() < 2:
            pytest.skip("needs two GPUs")
        with pytest.raises(KeyError), restoring():
            torch.cuda.set_stream(torch.cuda.Stream(1))
            raise KeyError
        assert torch.cuda.current_device() == 0
        assert torch.cuda.current_stream(1) == torch.cuda.default_stream(1)

    def test_three_simulated_devices(self, monkeypatch):
        from truefold.compat.torch_internals.state import cuda as state_cuda

        if "cuda.device" not in snapshot():
            pytest.skip("this torch was built without CUDA")
        if torch.cuda.is_available():
            pytest.skip("the simulation would mix with the real devices")
        cuda = SimulatedCuda()
        with monkeypatch.context() as patch:
            patch.setattr(state_cuda, "_C", cuda)
            patch.setattr(state_cuda, "_started", lambda: True)
            patch.setattr(torch.cuda, "_initialized", True)
            patch.setattr(state_cuda, "_defaults", [(0, i, 1) for i in range(3)])
            patch.setattr(C, "_cuda_setDevice", cuda.select)
            cuda._cuda_setStream(5, 0, 1)
            with pytest.raises(KeyError), frameguard.restoring():
                cuda._cuda_setStream(6, 0, 1)
                cuda._cuda_setStream(7, 1, 1)
                raise KeyError
        assert (cuda.device, cuda.streams, cuda.selected) == (0, [5, 0, 0], {0, 1})


def switch_stream(stream_id):
    default = torch.cuda.default_stream()
    C._cuda_setStream(
        stream_id=stream_id, device_index=default.device_index, device_type=default.device_type
    )


class SimulatedCuda:
    def __init__(self):
        self.device, self.streams, self.selected = 0, [0, 0, 0], set()

    def select(self, device):
        self.device = device
        self.selected.add(device)

    def _cuda_getDevice(self):
        return self.device

    def _cuda_getCurrentStream(self, device):
        return self.streams[device], device, 1

    def _cuda_setStream(self, stream_id, device_index, device_type):
        self.select(device_index)
        self.streams[device_index] = stream_id
