"""Measurements at a frozen policy: an agent in, a Dataset out, and no side effects."""

from varkit.probes.batches import compare
from varkit.probes.terms import decompose, extension_config, fit_models

__all__ = ["compare", "decompose", "extension_config", "fit_models"]
