"""Losses that save no probabilities for the backward pass."""
