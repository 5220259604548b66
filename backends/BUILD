load("//tools:library.bzl", "truefold_library")

# The facade loads its names lazily, so depend on //backends/runtime or //backends/compiler.
truefold_library(
    name = "backends",
    srcs = [
        "__init__.py",
        "py.typed",
    ],
    visibility = ["//visibility:public"],
)
