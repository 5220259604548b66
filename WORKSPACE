workspace(name = "truefold")

load("//tools:python_env.bzl", "python_env")

# Stand-ins that re-export Bazel's native rules, so that a build downloads nothing.
# Only this file reads them: a downstream workspace brings the real rules.
[local_repository(
    name = name,
    path = "tools/offline/" + name,
) for name in [
    "bazel_skylib",
    "rules_cc",
    "rules_java",
    "rules_python",
]]

python_env(name = "python_env")

register_toolchains("@python_env//:toolchain")
