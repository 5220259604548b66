load("//tools:library.bzl", "truefold_library")

truefold_library(
    name = "symshape",
    srcs = glob(
        ["*.py"],
        exclude = ["torch_*.py"],
    ) + ["py.typed"],
    visibility = ["//:symshape_users"],
)

truefold_library(
    name = "torch_bridge",
    srcs = glob(["torch_*.py"]),
    visibility = ["//:symshape_users"],
    deps = [
        ":symshape",
        "//compat:torch_graphs",
    ],
)
