"""The public interface: wrappers, modules, blocks, user states, snapshots and graph reading."""

import asyncio
import contextlib
import copy
import doctest
import functools
import importlib
import inspect
import operator
import pickle
import signal
import traceback
import weakref

import pytest
import torch
import torch.fx
from torch import nn

from tests.frameguard import scenes
from tests.frameguard.scenes import BAD, GOOD, SCENES, graph_in, lookup_fails
from truefold import frameguard
from truefold.frameguard import Change, diff, guarded, restoring, snapshot, watched_states

pytestmark = pytest.mark.usefixtures("repair")

X = torch.ones(2, 2)
PER_THREAD = watched_states(print)


def leak(error=KeyError):
    torch.set_grad_enabled(False)
    raise error


@pytest.fixture
def register():
    with contextlib.ExitStack() as stack:
        yield lambda *args, **kwargs: stack.callback(frameguard.register_state(*args, **kwargs))


class Setting:
    def __init__(self, value=0):
        self.value = value

    def read(self):
        return self.value

    def write(self, value):
        self.value = value


class TestWrapper:
    @pytest.mark.parametrize(
        "error", [KeyError(1), KeyboardInterrupt(), SystemExit(3), StopIteration(), GeneratorExit()]
    )
    def test_the_same_exception_goes_on(self, error):
        with pytest.raises(type(error)) as caught:
            guarded(leak)(error)
        assert caught.value is error
        assert traceback.extract_tb(error.__traceback__)[-1].name == "leak"
        assert error.__context__ is None and not hasattr(error, "__notes__")
        assert torch.is_grad_enabled()

    def test_it_looks_like_the_function(self):
        def add(a, *, target=2):
            """Adds."""
            return a + target

        add.tag = "kept"
        safe = guarded(add)
        assert safe(1, target=5) == 6
        assert (safe.__name__, safe.__doc__, safe.tag) == ("add", "Adds.", "kept")
        assert inspect.signature(safe) == inspect.signature(add)

    def test_methods(self):
        class Model:
            @guarded
            def method(self):
                leak()

            @guarded
            @staticmethod
            def static():
                leak()

        for call in (Model().method, Model().static):
            with pytest.raises(KeyError):
                call()
            assert torch.is_grad_enabled()

    def test_guards_nest_and_recurse(self):
        seen = []

        @guarded
        def descend(depth):
            torch.set_grad_enabled(depth % 2 == 0)
            try:
                descend(depth - 1) if depth else leak()
            finally:
                seen.append(torch.is_grad_enabled())

        with pytest.raises(KeyError):
            descend(3)
        assert seen == [False, False, True, False]
        assert torch.is_grad_enabled()

    def test_real_signals_at_random_moments(self):
        """The guard's own reads move some states, and must not be caught halfway."""
        armed = False

        def interrupt(*_):
            nonlocal armed
            if armed:
                armed = False
                raise KeyboardInterrupt

        safe = guarded(lambda: None, process_wide=True)

        def storm(x):
            nonlocal armed
            before = snapshot()
            for _ in range(300):
                try:
                    armed = True
                    while True:
                        safe()
                except KeyboardInterrupt:
                    assert diff(before) == []
            return x

        previous = signal.signal(signal.SIGALRM, interrupt)
        signal.setitimer(signal.ITIMER_REAL, 1e-4, 2e-4)
        try:
            torch.vmap(torch.vmap(storm))(X)
            with scenes.CONTEXTS["hooks"](), torch.autocast("cpu"):
                storm(X)
        finally:
            signal.setitimer(signal.ITIMER_REAL, 0)
            signal.signal(signal.SIGALRM, previous)

    @pytest.mark.parametrize("target", [None, 3, "forward"])
    def test_what_cannot_be_called_is_refused(self, target):
        with pytest.raises(TypeError, match="expected a function or a module"):
            guarded(target)

    def test_a_modules_class_is_refused(self):
        with pytest.raises(TypeError, match="class Linear would cover only its constructor"):
            guarded(nn.Linear)


def generator():
    yield


async def coroutine():
    pass


async def async_generator():
    yield


class AsyncCallable:
    async def __call__(self):
        pass


class Streaming(nn.Module):
    def forward(self):
        yield


class TestSuspension:
    @pytest.mark.parametrize(
        "target",
        [
            generator,
            coroutine,
            async_generator,
            functools.partial(AsyncCallable()),
            AsyncCallable(),
            Streaming(),
        ],
    )
    def test_guarded_refuses(self, target):
        with pytest.raises(TypeError, match="async function or a generator"):
            guarded(target)

    def test_a_block_that_yields_is_refused(self):
        def stream():
            with restoring(), contextlib.nullcontext():
                try:
                    raise KeyError
                except KeyError:
                    yield

        with pytest.raises(TypeError, match="in stream contains yield or await"):
            next(stream())

    def test_a_block_that_awaits_is_refused(self):
        async def handler():
            with restoring():
                await asyncio.sleep(0)

        with pytest.raises(TypeError, match="yield or await"):
            handler().send(None)

    def test_a_block_between_awaits_works(self):
        async def handler():
            await asyncio.sleep(0)
            with pytest.raises(KeyError):
                with restoring():
                    leak()
                await asyncio.sleep(0)
            await asyncio.sleep(0)
            return torch.is_grad_enabled()

        assert asyncio.run(handler())

    def test_a_context_manager_may_be_built_on_a_block(self):
        @contextlib.contextmanager
        def request():
            with restoring():
                yield

        with pytest.raises(KeyError), request():
            leak()
        assert torch.is_grad_enabled()


class TestBlock:
    def test_it_may_be_used_again_but_not_twice_at_once(self):
        block = restoring()
        for enabled in (False, True):
            torch.set_grad_enabled(enabled)
            with pytest.raises(RuntimeError, match="already in use"), block:
                torch.set_grad_enabled(not enabled)
                block.__enter__()
            assert torch.is_grad_enabled() == enabled

    def test_it_is_no_decorator(self):
        with pytest.raises(TypeError, match="use guarded"):
            restoring(leak)


class Net(nn.Module):
    def __init__(self):
        super().__init__()
        self.linear, self.norm, self.steps = nn.Linear(2, 2), nn.BatchNorm1d(2), 0

    def forward(self, x, *, fail=False):
        return leak() if fail else self.norm(self.linear(x))

    def get_extra_state(self):
        return self.steps

    def set_extra_state(self, steps):
        self.steps = steps


def assert_guards(call):
    with pytest.raises(KeyError):
        call(X, fail=True)
    assert torch.is_grad_enabled()


class TestModules:
    def test_it_is_the_same_module(self):
        net = Net()
        safe = guarded(net)
        assert isinstance(safe, Net) and repr(safe) == repr(net)
        assert list(safe.state_dict()) == list(net.state_dict())
        assert list(nn.Sequential(safe).state_dict()) == list(nn.Sequential(net).state_dict())
        assert inspect.signature(safe.forward) == inspect.signature(net.forward)
        assert safe.eval().double() is safe
        assert not net.training and net.linear.weight.dtype == torch.float64
        safe.load_state_dict({**net.state_dict(), "_extra_state": 7})
        assert net.steps == 7
        assert torch.equal(safe(X.double()), net(X.double()))

    def test_the_original_stays_unguarded(self):
        net = Net()
        assert_guards(guarded(net))
        assert_guards(guarded(net).forward)
        with pytest.raises(KeyError):
            net(X, fail=True)
        assert not torch.is_grad_enabled()

    def test_hooks_run_once_and_under_the_guard(self):
        safe, calls = guarded(guarded(Net())), []
        safe.register_forward_hook(lambda *_: calls.append(1))
        safe(X)
        assert calls == [1]
        safe.register_forward_hook(lambda *_: leak())
        with pytest.raises(KeyError):
            safe(X)
        assert torch.is_grad_enabled()

    @pytest.mark.parametrize(
        "clone", [copy.copy, copy.deepcopy, lambda module: pickle.loads(pickle.dumps(module))]
    )
    def test_copies_are_guarded(self, clone):
        safe = guarded(Net())
        twin = clone(safe)
        assert_guards(twin)
        assert torch.equal(twin.linear.weight, safe.linear.weight)
        assert (twin.linear is safe.linear) == (clone is copy.copy)
        with lookup_fails():
            clone(guarded(graph_in(SCENES["default_dtype"])))(X, BAD)
        assert torch.get_default_dtype() == torch.float32

    def test_instances_made_from_the_class_are_their_own(self):
        layers = guarded(nn.Sequential(nn.ReLU(), nn.Threshold(5, 9)))
        assert torch.equal(layers[:1](X), X)
        assert_guards(guarded(Net())._replicate_for_data_parallel())

    def test_fx_traces_through_it(self):
        model = nn.Sequential(guarded(nn.Sequential(nn.Linear(2, 3), nn.Tanh())))
        assert torch.equal(torch.fx.symbolic_trace(model)(X), model(X))

    def test_forward_may_be_patched(self):
        safe = guarded(Net())
        inner = safe.forward
        safe.forward = lambda x, **options: 0 * inner(x, **options) + 4
        assert safe(X)[0, 0] == 4
        assert_guards(safe)

    def test_lazy_and_scripted_modules(self):
        lazy = guarded(nn.LazyLinear(3))
        assert lazy(X).shape == lazy(X).shape == (2, 3)
        traced = torch.jit.trace(nn.Linear(2, 3), X)
        assert torch.equal(guarded(traced)(X), traced(X))
        assert list(guarded(traced).state_dict()) == ["weight", "bias"]

    def test_the_weights_are_freed_with_the_last_reference(self):
        safe = guarded(Net())
        safe(X)
        weight = weakref.ref(safe.linear.weight)
        del safe
        assert weight() is None

    @pytest.mark.parametrize("through_the_guard", [False, True])
    def test_a_graph_edited_later_is_read_again(self, through_the_guard):
        graph = graph_in()
        safe = guarded(graph)
        safe(X, GOOD)
        scenes.surround(safe if through_the_guard else graph, SCENES["no_grad"])
        with lookup_fails():
            safe(X, BAD)
        assert torch.is_grad_enabled()

    def test_a_hook_added_to_a_graph_later_is_guarded(self):
        graph = graph_in()
        safe = guarded(graph)
        graph.register_forward_pre_hook(lambda *_: leak())
        with pytest.raises(KeyError):
            safe(X, GOOD)
        assert torch.is_grad_enabled()


def graph_calling(op, target, *args, **members):
    root, graph = nn.Module(), torch.fx.Graph()
    for name, member in members.items():
        setattr(root, name, member)
    graph.output(graph.create_node(op, target, (graph.placeholder("x"), *args)))
    return torch.fx.GraphModule(root, graph)


class TestReadingGraphs:
    @pytest.mark.parametrize(
        "target",
        [
            operator.neg,
            len,
            torch.relu,
            torch.einsum,
            torch.linalg.norm,
            nn.functional.gelu,
            nn.functional.max_pool2d,
            torch.ops.aten.relu,
            torch.ops.aten.relu.default,
        ],
        ids=lambda target: target.__name__,
    )
    def test_arithmetic_changes_nothing(self, target):
        assert watched_states(graph_calling("call_function", target)) == []

    def test_stock_layers_and_tensor_methods_change_nothing(self):
        assert watched_states(graph_calling("call_method", "relu")) == []
        layer = nn.TransformerEncoderLayer(4, 2, 4)
        assert watched_states(graph_calling("call_module", "layer", layer=layer)) == []

    def test_only_what_is_written_is_watched(self):
        assert watched_states(graph_in(SCENES["no_grad"])) == ["grad_mode"]
        assert watched_states(graph_in(SCENES["no_grad"]).forward) == ["grad_mode"]
        assert watched_states(guarded(graph_in(SCENES["vmap"]))) == ["functorch.layers"]
        assert watched_states(graph_in(SCENES["default_dtype"])) == ["default_dtype"]
        assert "default_dtype" in watched_states(graph_in(), process_wide=True)

    def test_submodules_are_read_at_any_depth(self):
        inner = nn.Sequential(graph_in(SCENES["no_grad"], SCENES["default_dtype"]))
        outer = graph_calling("call_module", "inner", inner=inner)
        assert watched_states(outer) == ["grad_mode", "default_dtype"]
        assert watched_states(inner) == [*PER_THREAD, "default_dtype"]

    def test_what_cannot_be_seen_into_may_change_anything_per_thread(self):
        library = torch.library.Library("frameguard_test", "DEF")
        library.define("relu(Tensor x) -> Tensor")
        hooked = nn.ReLU()
        hooked.register_forward_hook(print)

        def relu(x):
            return x

        for graph in (
            graph_calling("call_function", relu),
            graph_calling("call_function", torch.ops.frameguard_test.relu.default),
            graph_calling("call_function", torch.no_grad),
            graph_calling("call_method", "backward"),
            graph_calling("call_method", "__enter__"),
            graph_calling("call_module", "layer", layer=Net()),
            graph_calling("call_module", "layer", layer=hooked),
            graph_calling(
                "call_module", "layer", layer=nn.TransformerEncoderLayer(4, 2, 4, activation=relu)
            ),
        ):
            assert watched_states(graph) == PER_THREAD, graph.code
        assert "grad_mode" in PER_THREAD and "default_dtype" not in PER_THREAD


class TestUserStates:
    def test_guards_made_earlier_watch_it_until_it_is_removed(self):
        setting = Setting()
        safe = guarded(lambda: (setting.write(setting.value + 1), leak()))
        remove = frameguard.register_state("setting", setting.read, setting.write)
        for expected in (0, 1):
            with pytest.raises(KeyError):
                safe()
            assert setting.value == expected
            remove()

    def test_registering_inside_a_guard(self, register):
        setting = Setting()
        with pytest.raises(KeyError), restoring():
            register("setting", setting.read, setting.write)
            leak()
        assert torch.is_grad_enabled()

    def test_a_tensor_valued_state_with_an_operator_as_its_writer(self, register):
        noise = torch.ops.aten.rand_like
        register(
            "rng", torch.get_rng_state, torch.set_rng_state, process_wide=True, writers=[noise]
        )
        assert watched_states(graph_calling("call_function", noise.default)) == ["rng"]
        assert "rng" not in watched_states(leak)
        with pytest.raises(KeyError), restoring(process_wide=True):
            first = torch.rand(3)
            raise KeyError
        before = snapshot()
        assert diff(before) == []
        assert torch.equal(torch.rand(3), first)
        assert [change.name for change in diff(before)] == ["rng"]

    def test_a_failed_restore_stops_nothing_and_hides_nothing(self, register, caplog):
        stuck, free = Setting(), Setting()
        register("stuck", stuck.read, lambda value: 1 / 0)
        register("free", free.read, free.write)
        before = snapshot()
        with pytest.raises(KeyError) as caught, restoring():
            stuck.value = free.value = 1
            leak()
        assert free.value == 0 and torch.is_grad_enabled()
        (note,) = caught.value.__notes__
        assert "could not restore stuck: ZeroDivisionError" in note and note in caplog.text
        free.value = 1
        with pytest.raises(RuntimeError, match="could not restore stuck"):
            before.restore()
        assert free.value == 0

    def test_an_interrupt_during_the_restore_waits_for_its_end(self, register):
        setting, interrupts = Setting(), [KeyboardInterrupt()]

        def write(value):
            if interrupts:
                raise interrupts.pop()
            setting.write(value)

        register("setting", setting.read, write)
        with pytest.raises(KeyboardInterrupt) as caught, restoring():
            setting.value = 1
            leak()
        assert isinstance(caught.value.__context__, KeyError)
        assert setting.value == 0 and torch.is_grad_enabled()

    def test_a_state_that_became_unreadable_is_written(self, register):
        setting = Setting()
        register("setting", setting.read, setting.write)
        with pytest.raises(KeyError), restoring():
            del setting.value
            raise KeyError
        assert setting.value == 0

    @pytest.mark.parametrize(
        ("args", "error", "message"),
        [
            (("grad_mode", int, print), ValueError, "already registered"),
            (("", int, print), TypeError, "non-empty string"),
            (("mine", 0, print), TypeError, "read must be callable"),
            (("mine", lambda: 1 / 0, print), ZeroDivisionError, "zero"),
        ],
    )
    def test_a_bad_state_is_refused_whole(self, args, error, message):
        with pytest.raises(error, match=message):
            frameguard.register_state(*args)
        assert watched_states(leak) == PER_THREAD


class TestSnapshots:
    def test_a_diff_names_each_state_with_both_values(self):
        before = snapshot()
        with torch.no_grad(), torch.autocast("cpu"):
            assert diff(before, snapshot()) == [
                Change("grad_mode", True, False),
                Change("autocast.cpu.enabled", False, True),
                Change("autocast.nesting", 0, 1),
            ]

    def test_layers_print_by_kind(self):
        before, lines = snapshot(), []

        def report(x):
            lines.extend(map(str, diff(before)))
            return x.sum()

        torch.vmap(torch.func.grad(report))(X)
        assert "functorch.layers: [] -> [vmap, grad]" in lines

    def test_attention_priority(self):
        if "attention.priority" not in snapshot():
            pytest.skip("this torch has no order among its attention kernels")
        before, stock = snapshot(), torch._C._get_sdp_priority_order()
        torch._C._set_sdp_priority_order([3, 1, 2, 0, 4])  # As torch does on a first call.
        assert diff(before) == []
        torch._C._set_sdp_priority_order([0, 1, 2, 3, 4])
        assert [change.name for change in diff(before)] == ["attention.priority"]
        before.restore()
        assert torch._C._get_sdp_priority_order() == stock

    def test_only_snapshots_are_compared(self):
        with pytest.raises(TypeError, match="but got dict"):
            diff({}, snapshot())


@pytest.mark.parametrize("name", ["", ".block", ".guard", ".registry", ".snapshots"])
def test_docstrings(name):
    result = doctest.testmod(
        importlib.import_module(f"truefold.frameguard{name}"), optionflags=doctest.ELLIPSIS
    )
    assert result.attempted and not result.failed
