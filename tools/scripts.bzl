"""Targets for a folder of scripts that may use any library."""

load("@rules_python//python:defs.bzl", "py_binary", "py_library")

def scripts(name, srcs):
    """A library of all `srcs`, and for each a binary that runs it as `python -m` would.

    Args:
      name: the library's name.
      srcs: the scripts, and the modules that they share.
    """
    py_library(
        name = name,
        srcs = srcs,
        visibility = ["//tests:__subpackages__"],
        deps = [Label("//hf")],  # It brings all the others.
    )

    # Run by its path instead, a script would read and write relative paths in its runfiles.
    main = Label(":module_main.py")
    for stem in [src.removesuffix(".py") for src in srcs]:
        py_binary(
            name = stem,
            srcs = [main],
            main = main,
            args = [native.package_name() + "." + stem],
            deps = [name],
        )
