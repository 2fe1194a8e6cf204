"""The variance and bias of whole batch gradients, with every baseline refitted in each replicate batch."""

from varkit.probes.batches.probe import compare

__all__ = ["compare"]
