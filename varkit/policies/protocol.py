"""What the trainer and the probes need of a policy.

Write eta(x) for the k outputs that parameterise the distribution, and J = d eta / d theta. A score is
J' s with s = d log pi / d eta, and every estimator's gradient is J' c for some cotangent c. So a
policy needs to give only products with J, and nothing ever holds steps x parameters.
"""

from typing import Protocol, Self, runtime_checkable

import numpy as np

from varkit.policies.families import Family


class Jacobian(Protocol):
    """The derivative J of a policy's outputs at n fixed observations."""

    @property
    def outputs(self) -> np.ndarray:
        """eta, (n, k)."""

    def pullback(self, cotangent: np.ndarray) -> np.ndarray:
        """The sum over observations of J' c: (..., n, k) -> (..., parameters)."""

    def fisher_product(self, direction: np.ndarray) -> np.ndarray:
        """The Fisher matrix, averaged over observations, times a direction (parameters,)."""

    def norms(self, cotangent: np.ndarray) -> np.ndarray:
        """|J' c|^2 of each observation, within each parameter block: (n, k) -> (blocks, n)."""

    def metrics(self) -> np.ndarray:
        """J J' within each parameter block, (blocks, n, k, k). Two scores' inner product is s' J J' s."""


@runtime_checkable
class Policy(Protocol):
    """A frozen stochastic policy, with its observation normaliser inside it.

    It maps an observation to k outputs eta, which its family turns into a distribution over actions. With
    `J = d eta / d theta`, a score is `J' d log pi / d eta`, so the probes need only products with J.
    A torch module needs none of this: pass it to a probe as it is.
    """

    @property
    def family(self) -> Family:
        """The distribution: one from `varkit.policies`, such as `Gaussian`, or a `Family` of your own."""

    @property
    def parameters(self) -> np.ndarray:
        """All trainable parameters as one vector."""

    @property
    def blocks(self) -> dict[str, slice]:
        """Named spans that together cover the parameter vector."""

    def outputs(self, observations: np.ndarray) -> np.ndarray:
        """The distribution's parameters.

        Args:
            observations: (n, observation size), float32.

        Returns:
            eta, (n, k), such as logits, or a Gaussian's means and then its log standard deviations.
        """

    def linearize(self, observations: np.ndarray, threads: int = 1) -> Jacobian:
        """The derivative of `outputs` with respect to `parameters`.

        Args:
            observations: (n, observation size), float32.
            threads: The most that its products may use.

        Returns:
            A `varkit.policies.Jacobian`, which gives products with J at these observations.
        """


class Trainable(Policy, Protocol):
    """A policy that an update rule can move. The probes need only a `Policy`."""

    def with_parameters(self, parameters: np.ndarray) -> Self:
        """A new policy with these parameters, (parameters,). This one must not change."""
