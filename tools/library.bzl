"""Libraries that live in flat folders and import as `truefold.*`."""

load("@rules_python//python:defs.bzl", "py_library")

_SITE = "truefold_site"

def _place_impl(ctx):
    links = {
        "/".join([_SITE, "truefold", file.owner.package, file.owner.name]): file
        for file in ctx.files.srcs
    }
    return [DefaultInfo(runfiles = ctx.runfiles(root_symlinks = links))]

_place = rule(
    implementation = _place_impl,
    attrs = {"srcs": attr.label_list(allow_files = True)},
)

def truefold_library(name, srcs, deps = [], visibility = None):
    """A py_library whose files import as truefold.PACKAGE.MODULE, and by no other name.

    The files are placed in the runfiles rather than listed as the py_library's sources.
    So the import path does not depend on what a downstream workspace calls this
    repository, and no bare `optim` or `compat` can shadow a user's own.

    Args:
      name: the target's name.
      srcs: its files.
      deps: the truefold libraries that it imports.
      visibility: who may depend on it; private by default.
    """
    _place(name = name + "_files", srcs = srcs)
    runfiles_root = "../" * (native.package_name().count("/") + 2)
    py_library(
        name = name,
        data = [name + "_files"],
        imports = [runfiles_root + _SITE],
        deps = deps,
        visibility = visibility,
    )

def users(name, allowed, libraries):
    """A package_group of everyone, except the `libraries` that are not `allowed`."""
    native.package_group(
        name = name,
        packages = ["public"] + ["-//" + each for each in libraries if each not in allowed],
    )
