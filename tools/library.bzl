"""Libraries that live in flat folders and import as `truefold.*`."""

load("@rules_python//python:defs.bzl", "py_library")

# It holds a link to each library's folder, so Bazel reads each BUILD file under both names.
_SITE = "truefold_site/truefold/"

def truefold_library(name, srcs, deps = [], visibility = None):
    """A py_library whose files import as truefold.PACKAGE.MODULE, and by no other name.

    The py_library is in the package under `truefold_site`, and the flat folder has an alias of
    it. So the import path does not depend on what a downstream workspace calls this
    repository, and no bare `optim` or `compat` can shadow a user's own.

    Args:
      name: the target's name.
      srcs: its files.
      deps: the truefold libraries that it imports.
      visibility: who may depend on it; private by default.
    """
    package = native.package_name()
    if not package.startswith(_SITE):
        actual = "//{}{}:{}".format(_SITE, package, name)
        native.alias(name = name, actual = actual, visibility = visibility)
        return
    py_library(
        name = name,
        srcs = [each for each in srcs if each.endswith(".py")],
        data = [each for each in srcs if not each.endswith(".py")] + [Label("//:redirect")],
        imports = ["/".join([".."] * package.count("/"))],
        deps = deps,
        visibility = ["//{}:__pkg__".format(package.removeprefix(_SITE))],
    )

def _redirect_impl(ctx):
    files = []
    if ctx.label.workspace_name == "truefold":
        files.append(ctx.actions.declare_file("__init__.py"))
        ctx.actions.write(files[0], '__path__ = [__path__[0] + "/{}"]\n'.format(_SITE[:-1]))
    return [DefaultInfo(runfiles = ctx.runfiles(files))]

redirect = rule(
    doc = """The `__init__.py` of this repository's root, where a WORKSPACE names it `truefold`.

    Bazel would put an empty one there, and that package would hide the one under `truefold_site`.
    """,
    implementation = _redirect_impl,
)

def users(name, allowed, libraries):
    """A package_group of everyone, except the `libraries` that are not `allowed`."""
    barred = [_SITE + each for each in libraries if each not in allowed]
    native.package_group(name = name, packages = ["public"] + ["-//" + each for each in barred])
