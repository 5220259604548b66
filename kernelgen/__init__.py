"""The kernel compiler: a computation goes in, and a launch plan of Triton kernels comes out."""
