load("//tools:library.bzl", "truefold_library")

truefold_library(
    name = "compiler",
    srcs = glob(["**/*.py"]),
    visibility = ["//:backends_users"],
    deps = [
        "//backends/runtime",
        "//compat",
        "//frameguard",
        "//kernelgen",
        "//reductions",
        "//symshape",
        "//symshape:torch_bridge",
    ],
)
