load("//tools:library.bzl", "truefold_library")

truefold_library(
    name = "reductions",
    srcs = glob(["**/*.py"]) + ["py.typed"],
    visibility = ["//:reductions_users"],
    deps = [
        "//compat",
        "//kernelgen",
    ],
)
