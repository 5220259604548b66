load("//tools:library.bzl", "truefold_library")

truefold_library(
    name = "frameguard",
    srcs = glob(["**/*.py"]) + ["py.typed"],
    visibility = ["//:frameguard_users"],
    deps = ["//compat:torch_state"],
)
