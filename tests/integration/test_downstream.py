"""Another team's Bazel workspace, which knows this repository as @folds."""

import os
import shutil
import subprocess
import sys

import pytest

from tests.integration.checkout import ROOT, copy_to

WORKSPACE = """
local_repository(name = "folds", path = "../folds")

# A real workspace downloads these.
[local_repository(name = name, path = "../folds/tools/offline/" + name)
 for name in ["bazel_skylib", "rules_cc", "rules_java", "rules_python"]]

register_toolchains("//:toolchain")
"""

BUILD = """
load("@bazel_tools//tools/python:toolchain.bzl", "py_runtime_pair")
load("@rules_python//python:defs.bzl", "py_binary")

py_runtime(name = "runtime", interpreter_path = {python!r}, python_version = "PY3")
py_runtime_pair(name = "pair", py3_runtime = ":runtime")
toolchain(
    name = "toolchain",
    toolchain = ":pair",
    toolchain_type = "@bazel_tools//tools/python:toolchain_type",
)

py_binary(name = "app", srcs = ["app.py"], deps = ["@folds//reductions"])
"""

APP = """
import importlib.util, os, torch, truefold
from truefold import compat, reductions

x = torch.tensor([1.0, 5.0, 5.0, 0.0])
print(reductions.argmax(x).item())
print(*sorted(name for folder in truefold.__path__ for name in os.listdir(folder)))
print([name for name in ("compat", "reductions") if importlib.util.find_spec(name)])
if compat.features().triton:
    assert reductions.precompile(reductions.argmax, x, arch="sm_90")[0].cubin
"""

PUBLIC = [
    "//backends/compiler",
    "//backends/runtime",
    "//cli",
    "//compat",
    "//compat:compiler",
    "//compat:features",
    "//compat:launcher",
    "//compat:torch_internals",
    "//frameguard",
    "//optim",
    "//reductions",
    "//symshape",
    "//symshape:torch_bridge",
]

# A library's package, a target, and whether the one may depend on the other.
EDGES = [
    ("optim", "//compat", True),
    ("optim", "//reductions", False),
    ("reductions", "//optim", False),
    ("kernelgen", "//reductions", False),
    ("backends/runtime", "//kernelgen", False),
    ("frameguard", "//compat:compiler", False),
    ("symshape", "//compat:launcher", False),
    ("compat", "//symshape", False),
    ("backends/compiler", "//reductions", True),
    ("backends/runtime", "//backends/compiler", False),
    ("backends/runtime", "//compat:compiler", False),
    ("backends/runtime", "//reductions", False),
]


@pytest.fixture(scope="module")
def bazel(tmp_path_factory):
    """Runs a Bazel command in the downstream workspace."""
    program = os.environ.get("TRUEFOLD_BAZEL") or shutil.which("bazel")
    if not program:
        pytest.skip("needs Bazel: run it with tools/test")
    folder = tmp_path_factory.mktemp("bazel")
    folds, team = copy_to(folder / "folds"), folder / "team"
    for index, (package, target, _) in enumerate(EDGES):
        with (folds / package / "BUILD").open("a") as build:
            build.write(f'\ntruefold_library(name = "edge{index}", srcs = [], deps = ["{target}"])')
    team.mkdir()
    shutil.copy(ROOT / ".bazelversion", team)
    (team / "WORKSPACE").write_text(WORKSPACE)
    takes_all = f'filegroup(name = "takes_all", srcs = {["@folds" + each for each in PUBLIC]})'
    (team / "BUILD").write_text(BUILD.format(python=sys.executable) + takes_all)
    (team / "app.py").write_text(APP)
    (team / ".bazelrc").write_text("common --noenable_bzlmod\n")
    # Neither our import path nor the outer test's runfiles may reach the inner build.
    outer = ("PYTHON", "RUNFILES_", "TEST_", "JAVA_RUNFILES")
    env = {name: value for name, value in os.environ.items() if not name.startswith(outer)}
    startup = [
        f"--output_user_root={folder}/output",
        "--nohome_rc",
        "--max_idle_secs=60",
        "--host_jvm_args=-XX:TieredStopAtLevel=1",  # The server is too short-lived for its JIT.
    ]

    def run(*arguments):
        command = [program, *startup, *arguments]
        return subprocess.run(command, cwd=team, env=env, capture_output=True, text=True)

    yield run
    run("clean", "--expunge")  # It stops the server too.


def test_a_binary_that_takes_reductions_runs_and_receives_only_what_that_needs(bazel):
    done = bazel("run", "//:app")
    assert done.returncode == 0, done.stderr
    assert done.stdout.splitlines() == ["1", "compat kernelgen reductions", "[]"]


def test_every_documented_target_is_visible_downstream(bazel):
    done = bazel("build", "--nobuild", "//:takes_all")
    assert done.returncode == 0, done.stderr
    page = (ROOT / "docs" / "bazel.md").read_text()
    assert [target for target in PUBLIC if f"| `{target}` |" not in page] == []


@pytest.mark.parametrize("edge", EDGES, ids=lambda edge: f"{edge[0]} on {edge[1]}")
def test_visibility_holds_the_dependency_table(bazel, edge):
    package, _, allowed = edge
    done = bazel("build", "--nobuild", f"@folds//{package}:edge{EDGES.index(edge)}")
    assert (done.returncode == 0, "not visible" in done.stderr) == (allowed, not allowed), (
        done.stderr
    )
