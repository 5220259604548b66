"""The guard under torch.compile and torch.export."""

import doctest
import sys
import traceback

import pytest
import torch
import torch.fx
from torch.autograd import forward_ad

from tests.frameguard import scenes
from tests.frameguard.scenes import BAD, GOOD, SCENES, Lookup, Scene, each, graph_in, lookup_fails
from truefold import frameguard
from truefold.frameguard import diff, guarded, snapshot, watched_states, wrap_backend

pytestmark = pytest.mark.usefixtures("repair")

X = torch.ones(2, 2)

needs_compile = pytest.mark.skipif(
    torch.__version__ < "2.1" and sys.version_info >= (3, 11),
    reason="this torch has no torch.compile on this Python",
)
needs_export = pytest.mark.skipif(torch.__version__ < "2.1", reason="this torch has no export")


@pytest.fixture(autouse=True)
def fresh_compiler():
    yield
    if "torch._dynamo" in sys.modules:
        torch._dynamo.reset()


def eager(graph, example_inputs):
    return graph.forward


def lookup(x, index):
    return torch.index_select(x, 0, index)


def inside(context):
    def function(x, index):
        with context():
            return lookup(x, index)

    return function


def math_attention():
    return torch.nn.attention.sdpa_kernel(torch.nn.attention.SDPBackend.MATH)


# Ordinary code whose state the tracers write into the graph: (function, scene that judges it).
TRACED = {
    "no_grad": (inside(torch.no_grad), "no_grad"),
    "inference": (inside(torch.inference_mode), "inference"),
    "autocast": (inside(lambda: torch.autocast("cpu")), "autocast_nesting"),
    "no_fwd_grad": (inside(lambda: forward_ad._set_fwd_grad_enabled(False)), "no_fwd_grad"),
    "dual_level": (inside(forward_ad.dual_level), "dual_level"),
    "attention": (inside(math_attention), "attention"),
    "vmap": (lambda x, index: torch.vmap(lambda row: lookup(row, index))(x), "vmap"),
    "grad": (lambda x, index: torch.func.grad(lambda y: lookup(y, index).sum())(x), "ban"),
    "jvp": (
        lambda x, index: torch.func.jvp(lambda y: lookup(y, index), (x,), (x,))[1],
        "dual_level",
    ),
}


class Calling(torch.nn.Module):
    def __init__(self, function):
        super().__init__()
        self.function = function

    def forward(self, x, index):
        return self.function(x, index)


def export(function):
    return torch.export.export(Calling(function), (X, GOOD))


@needs_compile
class TestCompile:
    @pytest.mark.parametrize("name", TRACED)
    def test_state_that_dynamo_puts_in_the_graph(self, name, repair):
        function, judge = TRACED[name]
        graphs = []

        def keep(graph, example_inputs):
            graphs.append(graph)
            return graph.forward

        bare = torch.compile(function, backend=keep, fullgraph=True)
        safe = torch.compile(function, backend=wrap_backend("eager"), fullgraph=True)
        if name == "vmap":
            # torch.compile pops this one stack itself, so the leak shows in its graph alone.
            bare(X, GOOD)
            bare = Calling(lambda x, index: graphs[0].forward(L_x_=x, L_index_=index)[0])
        scenes.prove(SCENES[judge], bare, safe, repair)
        if name != "grad":  # Its graph calls the autograd engine, which runs anyone's code.
            assert len(watched_states(graphs[0])) <= 6 < len(watched_states(lookup))

    @each(SCENES.values())
    def test_every_state(self, scene, repair):
        def compiled(backend):
            return torch.compile(
                lookup, backend=lambda graph, inputs: backend(scenes.surround(graph, scene), inputs)
            )

        bare, safe = compiled(eager), compiled(wrap_backend(eager))
        if scene.state == "functorch.layers":
            bare = graph_in(scene)  # torch.compile pops this one stack itself.
        scenes.prove(scene, bare, safe, repair)

    @pytest.mark.parametrize("name", ["no_grad", "inference", "autocast", "no_fwd_grad"])
    def test_guard_outside_the_compiled_function(self, name, repair):
        function, judge = TRACED[name]
        bare = torch.compile(function, backend="eager")
        scenes.prove(SCENES[judge], bare, guarded(bare), repair)

    @pytest.mark.parametrize("wrap", [lambda function: function, Calling])
    def test_compiling_a_guarded_callable_keeps_the_guard(self, wrap):
        graphs = []
        compiled = torch.compile(
            guarded(wrap(TRACED["no_grad"][0])),
            backend=lambda graph, inputs: graphs.append(graph) or graph.forward,
        )
        with lookup_fails():
            compiled(X, BAD)
        assert torch.is_grad_enabled()
        assert [watched_states(graph) for graph in graphs] == [["grad_mode"]]

    def test_a_guarded_stock_module_is_still_compiled(self):
        graphs = []
        layers = torch.nn.Sequential(torch.nn.Linear(2, 2), torch.nn.Tanh())
        compiled = torch.compile(
            guarded(layers), backend=lambda graph, inputs: graphs.append(graph) or graph.forward
        )
        assert torch.equal(compiled(X), layers(X))
        assert len(graphs) == 1 and "tanh" in graphs[0].code

    def test_guards_inside_a_compiled_function(self):
        safe = guarded(TRACED["no_grad"][0])

        def calls_a_guard(x, index):
            return safe(x + 1, index) + 1

        def has_a_block(x, index):
            with frameguard.restoring():
                torch.set_grad_enabled(False)
                result = lookup(x + 1, index)
                torch.set_grad_enabled(True)
            return result + 1

        for function in (calls_a_guard, has_a_block):
            compiled = torch.compile(function, backend="eager")
            assert compiled(X, GOOD).tolist() == [[3, 3]]
            with lookup_fails():
                compiled(X, BAD)
            assert torch.is_grad_enabled()

    @pytest.mark.parametrize("part", [lambda graph: graph, lambda graph: graph.forward])
    def test_a_guard_simple_enough_to_trace_is_not_compiled_away(self, part):
        safe = guarded(part(graph_in(SCENES["no_grad"])))
        with lookup_fails():
            torch.compile(lambda x, index: safe(x + 1, index), backend="eager")(X, BAD)
        assert torch.is_grad_enabled()

    def test_guarding_a_compiled_module(self):
        safe = guarded(torch.compile(Calling(TRACED["no_grad"][0]), backend="eager"))
        with lookup_fails():
            safe(X, BAD)
        assert torch.is_grad_enabled()

    def test_a_graph_break_may_carry_state_from_one_graph_to_the_next(self):
        def function(x, index):
            with torch.no_grad():
                x = x + 1
                torch._dynamo.graph_break()
                return lookup(x, index)

        compiled = torch.compile(function, backend=wrap_backend("eager"))
        assert not compiled(X.clone().requires_grad_(), GOOD).requires_grad
        with lookup_fails():
            compiled(X, BAD)
        assert torch.is_grad_enabled()

    def test_forward_and_backward_compilers_of_aot_autograd(self):
        from functorch.compile import make_boxed_func
        from torch._dynamo.backends.common import aot_autograd

        inner = wrap_backend(lambda graph, inputs: make_boxed_func(graph.forward))
        inside_backward = []

        def compiler(graph, inputs):
            if "index_add" in graph.code:
                with graph.graph.inserting_before(graph.graph.output_node()):
                    graph.graph.call_function(torch.set_default_dtype, (torch.float64,))
                    graph.graph.call_function(torch._assert, (False, "out of range"))
                graph.recompile()
                inside_backward.append(True)
                return inner(graph, inputs)
            return inner(scenes.surround(graph, SCENES["default_dtype"]), inputs)

        compiled = torch.compile(lookup, backend=aot_autograd(fw_compiler=compiler))
        x = X.clone().requires_grad_()
        with lookup_fails():
            compiled(x, BAD)
        assert torch.get_default_dtype() == torch.float32
        with pytest.raises(AssertionError, match="out of range"):
            compiled(x, GOOD).sum().backward()
        assert inside_backward and torch.get_default_dtype() == torch.float32

    def test_a_backend_that_disables_dynamo_keeps_its_guard(self, repair):
        def backend(graph, inputs):
            return torch.compiler.disable(lambda *args: graph.forward(*args))

        function = TRACED["no_grad"][0]
        bare, safe = (torch.compile(function, backend=b) for b in (backend, wrap_backend(backend)))
        scenes.prove(SCENES["no_grad"], bare, safe, repair)

    @pytest.mark.parametrize("name", ["eager", "aot_eager"])
    def test_the_guard_is_a_single_frame(self, name):
        def files(backend):
            with lookup_fails() as caught:
                torch.compile(TRACED["no_grad"][0], backend=backend)(X, BAD)
            return [frame.filename for frame in traceback.extract_tb(caught.tb)]

        ours = files(wrap_backend(name))
        assert "<frameguard>" in ours and len(ours) == len(files(name)) + 1

    def test_equal_backends_share_compiled_code(self):
        graphs = []

        def backend(graph, inputs, *, options):
            graphs.append(options)
            return graph.forward

        for _ in range(2):
            torch.compile(lookup, backend=wrap_backend(backend), options={"a": 1})(X, GOOD)
        assert graphs == [{"a": 1}]

    def test_inductor_gets_its_options(self, monkeypatch):
        from torch._inductor import compile_fx

        patches = []

        def fake(graph, inputs, config_patches, **_):
            patches.append(config_patches)
            return graph.forward

        monkeypatch.setattr(compile_fx, "compile_fx", fake)
        backend = wrap_backend("inductor")
        torch.compile(lookup, backend=backend, mode="max-autotune-no-cudagraphs")(X, GOOD)
        assert patches[0]["max_autotune"]

    def test_an_unknown_name_is_refused_at_once(self):
        with pytest.raises(Exception, match="no_such_backend"):
            wrap_backend("no_such_backend")

    def test_docstring(self):
        (example,) = doctest.DocTestFinder().find(wrap_backend)
        # Dynamo keeps its own entries among the globals, and expects to find them again.
        result = doctest.DocTestRunner().run(example, clear_globs=False)
        assert result.attempted and not result.failed


class TestBackendAlone:
    def test_a_graph_that_changes_nothing_gets_no_wrapper(self):
        assert wrap_backend(lambda graph, inputs: lookup)(graph_in(), []) is lookup

    def test_the_graph_is_read_before_the_compiler_rewrites_it(self):
        def consuming(graph, inputs):
            forward = graph.forward
            graph.graph = graph_in().graph
            return forward

        with lookup_fails():
            wrap_backend(consuming)(graph_in(SCENES["no_grad"]), [])(X, BAD)
        assert torch.is_grad_enabled()

    def test_a_boxed_callable_can_still_free_its_arguments(self):
        class Boxed:
            _boxed_call = True

            def __call__(self, args):
                args.clear()

        compiled = wrap_backend(lambda *_: Boxed())(graph_in(SCENES["no_grad"]), [])
        compiled(args := [X])
        assert compiled._boxed_call and not isinstance(compiled, Boxed) and args == []

    @pytest.mark.parametrize("count", range(4))
    @pytest.mark.parametrize("kwargs", [{}, {"arg0": 9}])
    def test_any_arguments_reach_the_compiled_function(self, count, kwargs):
        def fail(*args, **kwargs):
            torch.set_grad_enabled(False)
            raise KeyError(args, kwargs)

        compiled = wrap_backend(lambda *_: fail)(graph_in(SCENES["no_grad"]), [X, GOOD])
        with pytest.raises(KeyError) as caught:
            compiled(*range(count), **kwargs)
        assert caught.value.args == (tuple(range(count)), kwargs)
        assert torch.is_grad_enabled()

    def test_a_state_registered_after_compiling_is_watched(self):
        log = []
        backend = wrap_backend(lambda *_: lambda x: log.append(x) or 1 / 0)
        compiled = backend(graph_in(SCENES["hooks"]), [X])
        remove = frameguard.register_state("log", log.copy, lambda _: log.clear())
        try:
            with pytest.raises(ZeroDivisionError):
                compiled(1)
        finally:
            remove()
        assert log == []

    def test_what_is_no_backend_is_refused(self):
        with pytest.raises(TypeError, match="name or a callable"):
            wrap_backend(None)


@pytest.fixture(scope="module")
def program():
    return torch.export.export(Lookup(), (X, GOOD))


@needs_export
class TestExport:
    @pytest.mark.parametrize(
        ("name", "states"), [("no_grad", ["grad_mode"]), ("vmap", ["functorch.layers"])]
    )
    def test_state_that_export_puts_in_the_graph(self, name, states, repair):
        function, judge = TRACED[name]
        module = export(function).module()
        assert watched_states(module) == states
        scenes.prove(SCENES[judge], module, guarded(module), repair)

    @each(SCENES.values())
    def test_every_state(self, scene, program, repair):
        module = scenes.surround(program.module(), scene)
        scenes.prove(scene, module, guarded(module), repair)

    def test_a_plain_program_changes_nothing(self, program):
        assert watched_states(program.module()) == []
        assert watched_states(torch.export.unflatten(program)) == []

    def test_subgraphs_are_read(self, repair):
        def branch(x, index):
            return torch.cond(x.sum() > 0, lookup, lambda x, index: x[:1].clone(), (x, index))

        module = export(branch).module()
        assert watched_states(module) == []
        scene = SCENES["default_dtype"]
        scenes.surround(module.true_graph_0, scene)
        assert watched_states(module) == ["default_dtype"]
        scenes.prove(scene, module, guarded(module), repair)

    def test_a_guarded_module_exports_like_the_original(self):
        linear, before = torch.nn.Linear(2, 2), snapshot()
        program = torch.export.export(torch.nn.Sequential(guarded(linear)), (X,))
        assert list(program.state_dict) == ["0.weight", "0.bias"]
        assert torch.equal(program.module()(X), linear(X))
        assert diff(before) == []

    def test_the_program_itself_is_refused(self, program):
        with pytest.raises(TypeError, match=r"\.module\(\)"):
            guarded(program)


@needs_compile
@pytest.mark.gpu
def test_stream_under_torch_compile(repair):
    side = torch.cuda.Stream()

    def on_the_default_stream():
        assert torch.cuda.current_stream() == torch.cuda.default_stream()

    def function(x, index):
        torch.cuda.set_stream(side)
        result = lookup(x, index)
        torch.cuda.set_stream(torch.cuda.default_stream())
        return result

    safe = guarded(torch.compile(function, backend="eager"))
    scene = Scene("stream", "cuda.streams", (), (), on_the_default_stream)
    scenes.prove(scene, function, safe, repair)
