load("//tools:library.bzl", "truefold_library")

truefold_library(
    name = "runtime",
    srcs = glob(["**/*.py"]),
    visibility = ["//:backends_runtime_users"],
    deps = [
        "//backends",
        "//compat:launcher",
        "//compat:torch_calls",
        "//symshape",
    ],
)
