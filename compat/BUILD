load("//tools:library.bzl", "truefold_library")

truefold_library(
    name = "facade",
    srcs = [
        "__init__.py",
        "py.typed",
    ],
)

truefold_library(
    name = "kernel",
    srcs = [
        "kernel.py",
        "targets.py",
    ],
    deps = [":facade"],
)

truefold_library(
    name = "features",
    srcs = [
        "disk_cache.py",
        "flags.py",
        "probe.py",
        "toolchain.py",
        "versions.py",
        "worker.py",
    ],
    visibility = ["//:compat_users"],
    deps = [":facade"],
)

truefold_library(
    name = "compiler",
    srcs = [
        "compiler.py",
        "triton_compile.py",
    ],
    visibility = ["//:compat_users"],
    deps = [
        ":features",
        ":kernel",
    ],
)

truefold_library(
    name = "launcher",
    srcs = [
        "bound_plan.py",
        "driver.py",
        "launcher.py",
    ],
    visibility = ["//:launcher_users"],
    deps = [":kernel"],
)

truefold_library(
    name = "torch_base",
    srcs = [
        "torch_internals/__init__.py",
        "torch_internals/pytree.py",
    ],
    deps = [":features"],
)

[truefold_library(
    name = "torch_" + topic,
    srcs = glob(["torch_internals/{}/*.py".format(topic)]),
    visibility = ["//:torch_internals_users"],
    deps = [":torch_base"],
) for topic in [
    "calls",
    "graphs",
    "state",
]]

truefold_library(
    name = "torch_internals",
    srcs = glob(
        ["torch_internals/*.py"],
        exclude = [
            "torch_internals/__init__.py",
            "torch_internals/pytree.py",
        ],
    ),
    visibility = ["//:torch_internals_users"],
    deps = [
        ":torch_calls",
        ":torch_graphs",
        ":torch_state",
    ],
)

truefold_library(
    name = "compat",
    srcs = [
        "interpreter.py",
        "interpreter_shims.py",
        "routes.py",
    ],
    visibility = ["//:compat_users"],
    deps = [
        ":compiler",
        ":launcher",
        ":torch_internals",
    ],
)
