"""The split of one step's gradient variance into trajectory, action and state terms."""

from varkit.probes.terms.extension import extension_config
from varkit.probes.terms.models import fit_models
from varkit.probes.terms.probe import decompose

__all__ = ["decompose", "extension_config", "fit_models"]
