"""The Python toolchain of one leg of the matrix, with real installed packages."""

_BUILD = """
load("@bazel_tools//tools/python:toolchain.bzl", "py_runtime_pair")

py_runtime(
    name = "runtime",
    files = ["packages.txt"],
    interpreter = "python",
    python_version = "PY3",
)

py_runtime_pair(
    name = "pair",
    py3_runtime = ":runtime",
)

toolchain(
    name = "toolchain",
    toolchain = ":pair",
    toolchain_type = "@bazel_tools//tools/python:toolchain_type",
)
"""

def _run(ctx, *command):
    result = ctx.execute(list(command), timeout = 3600)
    if result.return_code:
        fail("{} failed:\n{}".format(command, result.stderr))
    return result.stdout.strip()

def _python_env_impl(ctx):
    ctx.watch(Label(":matrix.bzl"))
    leg = ctx.os.environ.get("TRUEFOLD_LEG", "newest")
    python = _run(ctx, "python3", ctx.path(Label(":environments.py")), leg)
    ctx.watch(python)

    # An input of every test, so that a cached result dies with the packages it saw.
    ctx.file("packages.txt", _run(ctx, python, "-m", "pip", "freeze"))
    ctx.file("python", '#!/bin/sh\nexec "{}" "$@"\n'.format(python), executable = True)
    ctx.file("BUILD", _BUILD)

python_env = repository_rule(
    doc = "Holds the leg that $TRUEFOLD_LEG names, so a build installs that one and no other.",
    implementation = _python_env_impl,
    environ = ["TRUEFOLD_LEG", "TRUEFOLD_TOOLS_DIR", "XDG_CACHE_HOME"],
    local = True,
)
