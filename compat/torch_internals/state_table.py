"""Every piece of torch's state that we can put back."""

from truefold.compat.torch_internals import (
    state_autocast,
    state_autograd,
    state_cuda,
    state_functorch,
    state_inference,
    state_modes,
    state_process,
)

# In the order of restoring. Modes go first, or a leaked one would intercept the other writes.
# Inference mode goes before autograd's switches, which it overwrites.
STATES = (
    *state_modes.STATES,
    *state_functorch.STATES,
    *state_inference.STATES,
    *state_autograd.STATES,
    *state_autocast.STATES,
    *state_cuda.STATES,
    *state_process.STATES,
)
