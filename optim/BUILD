load("//tools:library.bzl", "truefold_library")

truefold_library(
    name = "optim",
    srcs = glob(["**/*.py"]) + ["py.typed"],
    visibility = ["//:optim_users"],
    deps = ["//compat"],
)
