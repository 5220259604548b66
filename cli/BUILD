load("//tools:library.bzl", "truefold_library")

truefold_library(
    name = "cli",
    srcs = glob(["**/*.py"]) + ["py.typed"],
    visibility = ["//visibility:public"],
    deps = [
        "//backends/compiler",
        "//backends/runtime",
        "//backends/runtime:generation",
        "//compat",
        "//hf",
    ],
)
