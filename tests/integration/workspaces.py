"""Another team's Bazel workspace, in each way that it can declare truefold. None downloads."""

import contextlib
import os
import shutil
import subprocess
import sys
from pathlib import Path

from tests.integration.checkout import ROOT

WORKSPACE = """
local_repository(name = "{name}", path = "../checkout")

# A real workspace downloads these.
[local_repository(name = name, path = "../checkout/tools/offline/" + name)
 for name in ["bazel_skylib", "rules_cc", "rules_java", "rules_python"]]

register_toolchains("//toolchain")
"""

TOOLCHAIN = """
load("@bazel_tools//tools/python:toolchain.bzl", "py_runtime_pair")

py_runtime(name = "runtime", interpreter_path = {python!r}, python_version = "PY3")
py_runtime_pair(name = "pair", py3_runtime = ":runtime")
toolchain(
    name = "toolchain",
    toolchain = ":pair",
    toolchain_type = "@bazel_tools//tools/python:toolchain_type",
)
"""

MODULE = """
bazel_dep(name = "rules_python", version = "1.7.0")
bazel_dep(name = "truefold")
local_path_override(module_name = "truefold", path = "../checkout")
"""

# The modules that Bazel itself depends on, with what it reads of them to build a py_binary.
PUBLIC = 'package(default_visibility = ["//visibility:public"])\n'
STAND_INS = {
    "apple_support": {},
    "buildozer": {},
    "platforms": {
        "host/BUILD": PUBLIC + 'platform(name = "host")',
        "host/constraints.bzl": "HOST_CONSTRAINTS = []",
        "os/BUILD": PUBLIC
        + 'constraint_setting(name = "os")\n'
        + 'constraint_value(name = "windows", constraint_setting = ":os")',
    },
    "protobuf": {},
    "rules_cc": {},
    "rules_java": {},
    "rules_license": {},
    "rules_proto": {},
    "rules_python": {
        "python/BUILD": "",
        "python/defs.bzl": (ROOT / "tools/offline/rules_python/python/starlark.bzl").read_text(),
    },
    "rules_shell": {
        "shell/BUILD": "",
        "shell/sh_binary.bzl": "def sh_binary(name, **kwargs): native.filegroup(name = name)",
    },
    "zlib": {},
}
UNKNOWN_TO = {7: "rules_shell", 9: "rules_proto"}


def write(folder, files):
    for name, text in files.items():
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        (folder / name).write_text(text)


def with_workspace(team, name):
    """Declares ../checkout as `name` in a WORKSPACE, with Bazel 7's native Python rules."""
    files = {
        "WORKSPACE": WORKSPACE.format(name=name),
        "toolchain/BUILD": TOOLCHAIN.format(python=sys.executable),
        ".bazelrc": "common --noenable_bzlmod\n",
    }
    write(team, files)


def with_module(team, version):
    """Declares ../checkout in a MODULE.bazel, beside an empty registry."""
    modules = team.with_name(f"{team.name}_modules")
    options = [f"--registry={modules.as_uri()}", "--lockfile_mode=off"]
    for name, files in STAND_INS.items():
        if name == UNKNOWN_TO[version]:
            continue
        write(modules / name, {"MODULE.bazel": f'module(name = "{name}")', **files})
        options.append(f"--override_module={name}={modules / name}")
    write(team, {"MODULE.bazel": MODULE, ".bazelrc": "".join(f"common {o}\n" for o in options)})


@contextlib.contextmanager
def server(program, team, java=None):
    """A function that runs a command of the Bazel `program` in `team`."""
    # Neither our import path nor the outer test's runfiles may reach the inner build.
    outer = ("PYTHON", "RUNFILES_", "TEST_", "JAVA_RUNFILES")
    env = {name: value for name, value in os.environ.items() if not name.startswith(outer)}
    env["PYTHON"] = sys.executable
    if java:
        env["JAVA_HOME"] = str(java)
    else:
        shutil.copy(ROOT / ".bazelversion", team)
    # conda-forge's Bazel finds its zipper on PATH. Its helpers run only as it unpacked them,
    # beside its `lib`, and a sandbox cannot write there.
    prefix = Path(program).parent.parent
    home, unpacked = team.with_name(f"home_of_{prefix.name}"), "share/bazel/install"
    env["PATH"] += f"{os.pathsep}{prefix / 'bin'}"
    if (prefix / unpacked).exists() and not home.exists():
        shutil.copytree(prefix / unpacked, home / unpacked)
        (home / "lib").symlink_to(prefix / "lib")
    startup = [
        f"--output_user_root={home}/share/bazel",
        "--nohome_rc",
        "--max_idle_secs=60",
        "--host_jvm_args=-XX:TieredStopAtLevel=1",  # The server is too short-lived for its JIT.
    ]

    def run(command, *arguments):
        line = [program, *startup, command, "--experimental_repository_disable_download"]
        # A sandbox has a /tmp of its own, and the zipper may be installed under the real one.
        line += [f"--sandbox_add_mount_pair={prefix}"] * (command in ("build", "run", "test"))
        return subprocess.run(
            [*line, *arguments], cwd=team, env=env, capture_output=True, text=True
        )

    try:
        yield run
    finally:
        run("clean", "--expunge")  # It stops the server too.
