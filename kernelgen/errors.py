"""The ways in which the compiler declines a job."""


class NoKernel(Exception):
    """This call is left to torch, for the reason given. That includes calls that torch rejects."""


class NotFusable(ValueError):
    """A function cannot become one kernel. The message names the operation, and says why."""


class TorchRejects(NotFusable):
    """torch raises on an operation, so torch must run it: the error is then eager's own."""


class NoGradient(Exception):
    """A computation's gradient is left to torch."""
