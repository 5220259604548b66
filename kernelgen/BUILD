load("//tools:library.bzl", "truefold_library")

truefold_library(
    name = "kernelgen",
    srcs = glob(["**/*.py"]) + ["py.typed"],
    visibility = ["//:kernelgen_users"],
    deps = ["//compat"],
)
