"""The two ways in which the compiler declines a job."""


class NoKernel(Exception):
    """This call is left to torch, for the reason given. That includes calls that torch rejects."""


class NotFusable(ValueError):
    """A function cannot become one kernel. The message names the operation, and says why."""
