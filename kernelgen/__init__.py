"""The kernel compiler: a computation goes in, and a launch plan of Triton kernels comes out.

It serves truefold's own libraries, and has no public names. There are three ways in:

    ir.computation      a `Computation` written by hand, as the losses are
    aten.functions      a user's torch function, traced
    aten.lowering       a graph's ATen calls, which `aten.iteration_space` assembles

and one way out, `plan`. docs/architecture.md follows one kernel through the stages.
"""
