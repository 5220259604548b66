"""The back end: from a kernel spec to Triton source."""
