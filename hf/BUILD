load("//tools:library.bzl", "truefold_library")

# It also needs the `transformers` package, and `accelerate` for a Trainer.
truefold_library(
    name = "hf",
    srcs = glob(["**/*.py"]) + ["py.typed"],
    visibility = ["//:hf_users"],
    deps = [
        "//backends/compiler",
        "//backends/runtime:generation",
        "//compat:torch_internals",
        "//optim",
        "//reductions",
    ],
)
