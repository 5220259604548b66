"""Every piece of torch's state that we can put back."""

from truefold.compat.torch_internals.state import (
    autocast,
    autograd,
    cuda,
    functorch,
    inference,
    modes,
    process,
)

# In the order of restoring. Modes go first, or a leaked one would intercept the other writes.
# Inference mode goes before autograd's switches, which it overwrites.
STATES = (
    *modes.STATES,
    *functorch.STATES,
    *inference.STATES,
    *autograd.STATES,
    *autocast.STATES,
    *cuda.STATES,
    *process.STATES,
)
