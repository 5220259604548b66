"""Runnable targets for a folder of scripts."""

load("@rules_python//python:defs.bzl", "py_binary")

def module_binary(name, deps):
    """`bazel run` of NAME.py, in the caller's working directory, as `python -m` would run it.

    Run by path instead, it would read and write relative paths inside its runfiles.

    Args:
      name: the script's name, less `.py`.
      deps: the library that holds it.
    """
    main = Label(":module_main.py")
    py_binary(
        name = name,
        srcs = [main],
        main = main,
        args = [native.package_name().replace("/", ".") + "." + name],
        deps = deps,
    )
