"""The pytest plugin and the imports, each in a process of its own."""

import subprocess
import sys
import textwrap
from xml.etree import ElementTree

import pytest

from tests.harness.process import python_env, run_python

SUITE = """
import sys
import pytest

def test_before_torch():
    assert "torch" not in sys.modules

def test_importer_leaks():
    global torch
    import torch
    torch.set_grad_enabled(False)
    torch.set_default_dtype(torch.float64)

def clean():
    x = torch.ones(2, 2, requires_grad=True)
    assert torch.mm(x, x).requires_grad and torch.mm(x, x).dtype == torch.float32

def test_victim():
    clean()

@pytest.mark.parametrize("level", [1])
def test_leaks_a_layer(level):
    torch._C._functorch._vmap_increment_nesting(2, "error")

def test_fails_with_a_scope_in_its_traceback():
    with torch.no_grad():
        scope = torch.inference_mode()
        scope.__enter__()
        raise KeyError("its own failure")

def test_victim_of_the_traceback():
    import gc
    gc.collect()
    clean()

@pytest.fixture
def tidy():
    yield
    torch.set_grad_enabled(True)

def test_cleaned_by_a_fixture(tidy):
    torch.set_grad_enabled(False)

def test_cleaned_by_a_finalizer(request):
    request.addfinalizer(lambda: torch.set_grad_enabled(True))
    torch.set_grad_enabled(False)

@pytest.fixture
def careless():
    torch.set_grad_enabled(False)

def test_with_a_leaking_fixture(careless):
    pass

@pytest.mark.leaks_torch_state
def test_excused():
    torch.set_grad_enabled(False)

@pytest.fixture(scope="class", params=["float64", "float16"])
def dtype(request):
    torch.set_default_dtype(getattr(torch, request.param))
    yield torch.get_default_dtype()
    torch.set_default_dtype(torch.float32)

class TestWide:
    def test_first(self, dtype):
        assert torch.get_default_dtype() == dtype

    def test_last(self, dtype):
        assert torch.get_default_dtype() == dtype

@pytest.fixture(scope="class")
def autocast():
    with torch.autocast("cpu"):
        yield

class TestAskedForByName:
    def test_asks_and_leaks(self, request):
        torch.set_grad_enabled(False)
        request.getfixturevalue("autocast")

    def test_still_has_it(self, autocast):
        x = torch.ones(2, 2)
        assert torch.mm(x, x).dtype == torch.bfloat16 and torch.is_grad_enabled()

def test_lazy_start():
    clean()
    assert not torch.cuda.is_initialized()
    if torch.cuda.is_available():
        q = torch.ones(1, 2, 64, 64, device="cuda", dtype=torch.float16)
        torch.nn.functional.scaled_dot_product_attention(q, q, q)
"""


@pytest.fixture(scope="module")
def problems(tmp_path_factory):
    """For each test of the suite that did not pass, what was reported: {name: {kind: text}}."""
    folder = tmp_path_factory.mktemp("suite")
    (folder / "test_suite.py").write_text(textwrap.dedent(SUITE))
    done = subprocess.run(
        [sys.executable, "-m", "pytest", "-p", "truefold.frameguard.pytest_plugin", "--junitxml=r"],
        cwd=folder,
        env=python_env(PYTEST_DISABLE_PLUGIN_AUTOLOAD=1, PYTEST_ADDOPTS=None),
        capture_output=True,
        text=True,
    )
    assert done.returncode == 1, done.stdout + done.stderr
    assert "collected 17 items" in done.stdout
    found = {}
    for case in ElementTree.parse(folder / "r").iter("testcase"):
        for problem in case:
            found.setdefault(case.get("name"), {})[problem.tag] = problem.text
    return found


def test_only_the_culprits_are_blamed(problems):
    assert set(problems) == {
        "test_importer_leaks",
        "test_leaks_a_layer[1]",
        "test_fails_with_a_scope_in_its_traceback",
        "test_with_a_leaking_fixture",
        "test_asks_and_leaks",
    }, problems


def test_the_report_names_each_state_with_both_values(problems):
    assert problems["test_importer_leaks"]["failure"].splitlines() == [
        "this test leaked torch state:",
        "  grad_mode: True -> False",
        "  default_dtype: torch.float32 -> torch.float64",
    ]
    assert "functorch.layers: [] -> [vmap]" in problems["test_leaks_a_layer[1]"]["failure"]


def test_a_failure_of_the_tests_own_is_kept(problems):
    assert "its own failure" in problems["test_fails_with_a_scope_in_its_traceback"]["failure"]


def test_a_test_with_fixtures_is_judged_after_their_teardown(problems):
    assert "grad_mode" in problems["test_with_a_leaking_fixture"]["error"]
    assert problems["test_asks_and_leaks"]["error"].splitlines()[1:] == [
        "  grad_mode: True -> False"
    ]


def test_the_guard_is_light_and_leaves_cuda_alone():
    printed = run_python("""
        import sys
        from truefold import frameguard
        assert "torch" not in sys.modules
        import torch
        loaded = set(sys.modules)
        from truefold.frameguard import snapshots
        assert frameguard.diff(snapshots.pristine()) == []
        try:
            frameguard.guarded(torch.nn.Linear(2, 2), process_wide=True)(None)
        except TypeError:
            frameguard.snapshot().restore()
        frameguard.wrap_backend(print)
        heavy = {"triton", "sympy", "torch._dynamo", "torch._inductor"} & set(sys.modules) - loaded
        print(sorted(heavy), torch.cuda.is_initialized())
        if torch.cuda.is_available():
            assert not torch._C._cuda_hasPrimaryContext(0)
    """)
    assert printed == "[] False"


@pytest.mark.gpu
def test_a_block_that_starts_cuda_is_undone_and_a_fork_still_works():
    printed = run_python("""
        import contextlib, os, torch
        from truefold import frameguard
        with contextlib.suppress(KeyError), frameguard.restoring():
            torch.cuda.set_stream(torch.cuda.Stream())
            torch.ones(1, device="cuda")
            raise KeyError
        print(torch.cuda.current_stream() == torch.cuda.default_stream(), flush=True)
        # As in a DataLoader's worker, where any call to CUDA raises.
        if os.fork() == 0:
            print(frameguard.guarded(len)("abc"), flush=True)
            os._exit(0)
        os.wait()
    """)
    assert printed.split() == ["True", "3"]
