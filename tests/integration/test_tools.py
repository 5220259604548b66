"""tools/test and tools/demo, on a small tree of their own whose tests pass, fail and crash."""

import importlib
import json
import shutil
import sys
from pathlib import Path

import pytest

from tests.integration.checkout import ROOT

FILES = {
    "good": "def test_a(): pass\ndef test_b(): import pytest; pytest.skip('why')",
    "skipped": "import pytest; pytest.importorskip('no_such_module')",
    "wrong": "def test_a(): pass\ndef test_b(): assert False",
    "crash": "import os\ndef test_a(): os._exit(3)",
    "quits": "import os\ndef test_a(): os._exit(0)",
    "empty": "",
}


@pytest.fixture
def load(monkeypatch):
    monkeypatch.syspath_prepend(ROOT / "tools")
    return importlib.import_module


@pytest.fixture
def runner(load, tmp_path, monkeypatch):
    """tools/test's module, where every leg is this Python and there is no Bazel."""
    (tmp_path / "tools").mkdir()
    shutil.copy(ROOT / "tools" / "pytest_main.py", tmp_path / "tools")
    (tmp_path / "pytest.ini").touch()
    (tmp_path / "tests").mkdir()
    for name, code in FILES.items():
        (tmp_path / "tests" / f"test_{name}.py").write_text(code)
    module = load("run_tests")
    monkeypatch.setattr(module, "ROOT", tmp_path)
    monkeypatch.setattr(module, "leg_python", lambda leg: Path(sys.executable))
    monkeypatch.setattr(module.programs, "find", lambda name: None)
    monkeypatch.setenv("TRUEFOLD_TOOLS_DIR", str(tmp_path / "installed"))
    monkeypatch.setenv("HF_HOME", str(tmp_path / "models"))
    monkeypatch.setenv("PYTEST_DISABLE_PLUGIN_AUTOLOAD", "1")
    monkeypatch.delenv("TESTBRIDGE_TEST_ONLY", raising=False)
    return module


@pytest.mark.parametrize(
    ("name", "status", "summary"),
    [
        ("good", 0, "1 passed, 0 failed, 1 skipped"),
        ("skipped", 0, "0 passed, 0 failed, 1 skipped"),
        ("wrong", 1, "1 passed, 1 failed, 0 skipped"),
        ("crash", 1, "0 passed, 1 failed, 0 skipped"),
        ("quits", 1, "0 passed, 1 failed, 0 skipped"),
        ("empty", 1, "0 passed, 1 failed, 0 skipped"),
    ],
)
def test_with_no_bazel_it_says_so_and_counts_what_pytest_finds(
    runner, capsys, name, status, summary
):
    assert runner.main([f"--only=test_{name}"]) == status
    lines = capsys.readouterr().out.splitlines()
    assert "No Bazel 7" in lines[0] and lines[-1] == summary


def test_a_leg_that_cannot_be_installed_fails(runner, capsys, monkeypatch):
    def refuse(leg):
        raise runner.InstallError("no such wheel")

    monkeypatch.setattr(runner, "leg_python", refuse)
    assert runner.main(["newest", "no_triton"]) == 1
    said = capsys.readouterr().out
    assert "no such wheel" in said and "FAILED its installation" in said


@pytest.mark.parametrize("argument", ["newst", "--only=nothing"])
def test_a_mistyped_argument_is_no_pass(runner, argument):
    with pytest.raises(SystemExit, match="2"):
        runner.main([argument])


def test_a_target_that_timed_out_or_was_not_built_has_failed(load, tmp_path):
    report = tmp_path / "a report.xml"
    report.write_text("<testsuite><testcase name='test_a'/></testsuite>")
    outputs = [{"name": "test.xml", "uri": report.as_uri()}]
    events = [
        {
            "id": {"testResult": {"label": f"//tests:{status}"}},
            "testResult": {"status": status, "testActionOutput": outputs},
        }
        for status in ("PASSED", "TIMEOUT")
    ]
    (tmp_path / "events").write_text("\n".join(map(json.dumps, events)))
    outcome = load("outcomes").of_bazel(tmp_path / "events", ["//tests:PASSED", "//tests:unbuilt"])
    assert outcome.passed == 2
    assert outcome.failures == ("//tests:TIMEOUT", "//tests:unbuilt did not run")


@pytest.mark.parametrize(
    ("gpu", "runs_here", "kernels_here", "installed"),
    [
        (False, True, False, None),
        (True, True, True, None),
        (False, False, False, {"torch==2.13.0"}),
        (True, True, False, {"torch==2.11.0", "triton==3.6.0"}),
    ],
)
def test_the_demo_installs_only_when_it_must(
    load, monkeypatch, gpu, runs_here, kernels_here, installed
):
    demo = load("run_demo")
    monkeypatch.setattr(demo, "has_nvidia_gpu", lambda: gpu)
    monkeypatch.setattr(demo, "can_run_here", lambda: runs_here)
    monkeypatch.setattr(demo, "can_run_kernels_here", lambda: kernels_here)
    monkeypatch.setattr(demo, "base_python", lambda _, wanted: {w for w in wanted if "==" in w})
    assert demo.choose_python() == (installed or Path(sys.executable))
