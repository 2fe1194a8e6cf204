"""Gradient noise from the batches of someone else's loop. It samples nothing, so it needs no runner."""

KIND = "meter"
"""The `kind` of its results, and its name in `ProbeCallback`."""
