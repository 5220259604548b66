"""Enough of rules_python for Bazel 9, which has no Python rules. A binary runs $PYTHON."""

_ImportsInfo = provider("The folders of the runfiles to import from.", fields = ["paths"])

_LAUNCHER = """#!/bin/sh
R="$0.runfiles"
PYTHONPATH="{path}" exec "$PYTHON" "$R/{main}" "$@"
"""

def _impl(ctx):
    folder = "/".join([ctx.label.workspace_name or ctx.workspace_name, ctx.label.package])
    paths = depset(
        ["$R/{}/{}".format(folder, each) for each in ctx.attr.imports],
        transitive = [dep[_ImportsInfo].paths for dep in ctx.attr.deps],
    )
    others = [each[DefaultInfo].default_runfiles for each in ctx.attr.deps + ctx.attr.data]
    runfiles = ctx.runfiles(ctx.files.srcs + ctx.files.data).merge_all(others)
    launcher = getattr(ctx.outputs, "executable", None)
    if launcher:
        main = "{}/{}.py".format(folder, ctx.label.name)
        text = _LAUNCHER.format(path = ":".join(paths.to_list()), main = main)
        ctx.actions.write(launcher, text, is_executable = True)
    return [DefaultInfo(runfiles = runfiles), _ImportsInfo(paths = paths)]

_ATTRS = {
    "data": attr.label_list(allow_files = True),
    "deps": attr.label_list(providers = [_ImportsInfo]),
    "imports": attr.string_list(),
    "srcs": attr.label_list(allow_files = [".py"]),
}

py_library = rule(implementation = _impl, attrs = _ATTRS)
py_binary = rule(implementation = _impl, attrs = _ATTRS, executable = True)
