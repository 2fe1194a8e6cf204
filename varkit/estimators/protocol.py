"""What an estimator is given and what it returns. The trainer and the probes use the same objects."""

from contextlib import suppress
from copy import deepcopy
from dataclasses import dataclass, replace
from functools import cached_property
from itertools import pairwise
from math import ceil
from typing import NamedTuple, Protocol, TypeVar

import numpy as np

from varkit.baselines import Steps
from varkit.core.errors import Diverged, UsageError
from varkit.core.reprs import short_repr
from varkit.episodes.returns import discounted_sums, following_values
from varkit.episodes.trajectories import Trajectories
from varkit.policies import Family, Jacobian, Policy
from varkit.simulators.spaces import Bounds

T = TypeVar("T")


@dataclass(frozen=True, eq=False)
class Weights:
    """An estimator's answer for a batch of n steps.

    An episode's gradient is the sum over its steps of `J' (weight * s + correction)`. Here eta is the
    policy's k outputs, `J = d eta / d theta`, and `s = d log pi(a) / d eta`, so that `J' s` is the score.

    Args:
        weights: (n,), the factor on each step's score.
        correction: (n, k), a term in the policy's outputs, such as an action baseline needs.
        values: (n,), the state baseline's predictions of the returns. They give only diagnostics: the
            baseline's error and its explained variance.
        family: The distribution whose score is s, where that is not the policy's own: see `capg`.
    """

    weights: np.ndarray
    correction: np.ndarray | None = None
    values: np.ndarray | None = None
    family: Family | None = None

    __repr__ = short_repr


class Values(NamedTuple):
    """What a critic says of a batch."""

    steps: np.ndarray
    """(n,): the value of each step's state."""
    ends: np.ndarray
    """(E,): the value of what follows each episode or segment."""


@dataclass(frozen=True, eq=False)
class Batch:
    """What an estimator is given: n steps from one policy, in the units that the agent trains in.

    The steps are whole episodes, end to end; or, where the agent trains on streams, one stream after the
    other. In a fork of another library's agent, the observations are normalised as the policy saw them.

    Args:
        trajectories: The episodes.
        policy: The policy that sampled them. It has k outputs.
        gamma: The discount.
        horizon: The most steps in an episode.
        threads: For passes through the policy. It does not change the numbers.
        bounds: The least and the greatest action, each (action size,), to which the environment clips. None
            for discrete actions.
        group_size: Each run of this many episodes shares a start state. Only such groups are independent.
        critic: What `values` and `next_values` come from. The trainer and the probes fill it in.

    Examples:
        One step of a unit Gaussian, with the action 2 and the reward 3. The scores of the mean and of the log
        standard deviation are `a` and `a^2 - 1`.

        >>> import varkit
        >>> x = np.zeros((1, 1))
        >>> policy = varkit.MLPPolicy.from_layers([(x, np.zeros(1))], log_std=np.zeros(1))
        >>> data = Trajectories(x, x + 2, np.array([3.0]), np.array([1]), np.array([True]), x, np.array([0]))
        >>> batch = Batch(data, policy, gamma=1.0, horizon=1)
        >>> batch.gradient(Weights(batch.returns))
        array([0., 6., 9.])
    """

    trajectories: Trajectories
    policy: Policy
    gamma: float
    horizon: int
    threads: int = 1
    bounds: Bounds | None = None
    group_size: int = 1
    critic: Values | None = None

    __repr__ = short_repr

    @property
    def rewards(self) -> np.ndarray:
        """(n,): each step's reward."""
        return self.trajectories.rewards

    @property
    def values(self) -> np.ndarray:
        """(n,): the critic's value of the state in which each step was taken."""
        return self._critic.steps

    @cached_property
    def next_values(self) -> np.ndarray:
        """(n,): the value after each step. It is 0 after an ending at which the agent does not bootstrap."""
        return following_values(self.trajectories, *self._critic)

    @cached_property
    def last(self) -> np.ndarray:
        """(n,), bool: whether an episode ends after the step, or the batch cuts it there."""
        return self.trajectories.steps_left == 0

    @property
    def _critic(self) -> Values:
        if self.critic is None:
            raise UsageError(
                "this batch has no critic. To give an estimator one, call it through "
                "varkit.PolicyGradient(baseline, own=estimator)"
            )
        return self.critic

    @property
    def from_streams(self) -> bool:
        """Whether its episodes are segments, cut from streams."""
        return self.trajectories.streams is not None

    @cached_property
    def returns(self) -> np.ndarray:
        """(n,): the discounted reward to the end of each step's episode. Streams end with the next value."""
        rewards = self.rewards
        if self.from_streams:
            rewards = rewards + self.gamma * np.where(self.last, self.next_values, 0)
        return discounted_sums(rewards, self.trajectories.steps_left, self.gamma)

    @cached_property
    def steps(self) -> Steps:
        """The batch as a baseline is fitted on it, with the returns as its targets."""
        data = self.trajectories
        columns = data.observations, data.times, data.actions, self.returns
        return Steps(*columns, self.policy, self.gamma, self.horizon, self.last)

    @cached_property
    def jacobian(self) -> Jacobian:
        """The derivative of the policy's outputs at the batch's observations."""
        return self.policy.linearize(self.trajectories.observations, self.threads)

    @cached_property
    def scores(self) -> np.ndarray:
        """(n, k): d log pi / d outputs, at the unclipped actions."""
        return self.policy.family.score(self.jacobian.outputs, self.trajectories.actions)

    def jacobian_of(self, rows: slice) -> Jacobian:
        """`jacobian` at only these rows."""
        if rows == slice(0, len(self.trajectories)):
            return self.jacobian
        return self.policy.linearize(self.trajectories.observations[rows], self.threads)

    @cached_property
    def _unit_offsets(self) -> np.ndarray:
        """The first row of each independent unit, and then n."""
        data = self.trajectories
        if data.streams is None:
            return data.offsets[:: self.group_size]
        return data.offsets[np.flatnonzero(np.diff(data.streams, prepend=-1, append=-1))]

    @property
    def groups(self) -> int:
        """The number of independent units: episodes, groups of them, or streams."""
        return len(self._unit_offsets) - 1

    def folds(self, count: int) -> list[slice]:
        """The rows of `count` folds. Each holds whole independent units, chosen by their place alone."""
        if count > self.groups:
            unit = "streams" if self.from_streams else "groups" if self.group_size > 1 else "episodes"
            raise UsageError(f"K = {count} folds need at least {count} {unit}, but a batch has {self.groups}")
        bounds = self._unit_offsets[np.arange(count + 1) * self.groups // count].tolist()
        return [slice(start, stop) for start, stop in pairwise(bounds)]

    def check(self, weights: Weights) -> None:
        """Refuse weights of the wrong shape, and any that are not finite."""
        shapes: dict[str, tuple[int, ...]] = {"weights": (len(self.trajectories),)}
        if weights.values is not None:
            shapes["values"] = shapes["weights"]
        if weights.correction is not None:
            outputs = self.policy.outputs(self.trajectories.observations[:1])
            shapes["correction"] = (len(self.trajectories), outputs.shape[1])
        for name, shape in shapes.items():
            given = getattr(weights, name)
            if np.shape(given) != shape:
                raise UsageError(f"the estimator gave {name} of shape {np.shape(given)}, not {shape}")
            if name != "values" and not np.isfinite(given).all():
                raise Diverged("the estimator's weights or correction hold a NaN or an infinity")

    def cotangent(self, weights: Weights) -> np.ndarray:
        """(n, k): each step's gradient with respect to the policy's outputs."""
        self.check(weights)
        family, actions = weights.family, self.trajectories.actions
        scores = self.scores if family is None else family.score(self.jacobian.outputs, actions)
        cotangent = weights.weights[:, None] * scores
        return cotangent if weights.correction is None else cotangent + weights.correction

    def gradient(self, weights: Weights) -> np.ndarray:
        """(parameters,): the mean over episodes of each episode's summed gradient."""
        return self.jacobian.pullback(self.cotangent(weights)) / len(self.trajectories.lengths)


class Estimator(Protocol):
    """Turns a batch into a gradient.

    `weigh` is all that is required. One that needs more than the batch has an attribute `needs`, which is a
    `Needs`. `lagged = True` is short for `needs = Needs(earlier_batch=True)`.

    Examples:
        >>> import varkit
        >>> class Halved:
        ...     def weigh(self, batch, rng):
        ...         return varkit.Weights(batch.returns / 2), self
        >>> varkit.check_estimator(Halved(), replicates=400).verdict
        'rescaled'
    """

    def weigh(self, batch: Batch, rng: np.random.Generator) -> tuple[Weights, "Estimator"]:
        """Weigh each step's score.

        Args:
            batch: The episodes, and the policy that sampled them.
            rng: The source of any randomness.

        Returns:
            This batch's weights, and the estimator for the next batch. This one must not change.
        """


@dataclass(frozen=True)
class Needs:
    """What must be arranged for an estimator to be measured as it would train.

    Args:
        earlier_batch: It learns from earlier batches. `compare` then shows it a batch from the previous
            policy before each batch that it measures.
        folds: The K of its state baseline, which cuts a batch as `Batch.folds` does. None if it has no K.
        held_out: Its baseline is fitted on the very batch, so its error must be measured on other episodes.
            The estimator that `weigh` returns then has `predict(observations, times)`, as a `Baseline` does.
        episodes: The fewest episodes that a batch may have.
        group_size: It needs episodes in groups of this many, each with one start state.
        bounds: It depends on the actions' bounds, so its bias is tested on a problem that has some.
    """

    earlier_batch: bool = False
    folds: int | None = None
    held_out: bool = False
    episodes: int = 1
    group_size: int = 1
    bounds: bool = False

    def enough(self, episodes: float) -> int:
        """The least batch that it can take, of at least that many episodes."""
        return ceil(max(episodes, self.episodes) / self.group_size) * self.group_size


def require_estimator(given: object, name: str) -> None:
    if isinstance(given, type):
        raise UsageError(f"{name} is the class {given.__name__}: give an object of it, {given.__name__}()")
    if not callable(getattr(given, "weigh", None)):
        raise UsageError(f"{name} is not an Estimator; for a Baseline, pass varkit.PolicyGradient(baseline)")


def weigh_checked(estimator: Estimator, batch: Batch, rng: np.random.Generator) -> tuple[Weights, Estimator]:
    """`estimator.weigh`, with a clear refusal of an answer in the wrong form."""
    answer = estimator.weigh(batch, rng)
    is_pair = isinstance(answer, tuple) and len(answer) == 2
    if not (is_pair and isinstance(answer[0], Weights) and hasattr(answer[1], "weigh")):
        raise UsageError(
            f"{type(estimator).__name__}.weigh must return the weights and the estimator for the next batch, "
            "as in `return varkit.Weights(advantages), self`"
        )
    batch.check(answer[0])
    return answer


def require_bootstraps(own: Estimator, batch: Batch) -> None:
    """Refuse, for streams, an estimator that adds up later rewards but not the value of what follows a cut.

    The test is on `batch`, as if all its episodes had been cut.
    """
    data, count = batch.trajectories, len(batch.trajectories.lengths)
    starts = data.times[data.offsets[:-1]]
    data = replace(data, terminated=np.zeros(count, bool), cut=np.ones(count, bool), starts=starts)
    data = replace(data, streams=np.arange(count))

    def weights(last_reward: float, end: float) -> np.ndarray:
        shown = replace(data, rewards=data.rewards + last_reward * batch.last)
        values = Values(np.zeros(len(data)), np.full(count, end))
        cut = replace(batch, trajectories=shown, critic=values)
        return weigh_checked(unshared(own), cut, np.random.default_rng(0))[0].weights

    size = float(np.abs(data.rewards).max()) or 1.0
    usual = weights(0, 0)
    if np.array_equal(weights(0, size), usual) and (weights(size, 0) != usual)[~batch.last].any():
        raise UsageError(
            f"{type(own).__name__} takes episodes to be whole, but this run's batches cut them, so it would "
            "lose all later rewards. Use batch.returns or batch.next_values, or train with streams = 0"
        )


def unshared(part: T) -> T:
    """An estimator or a baseline that may change itself. The user's is copied, where it can be."""
    if not type(part).__module__.startswith("varkit."):
        with suppress(Exception):
            return deepcopy(part)
    return part


def needs_of(estimator: Estimator) -> Needs:
    """What any estimator needs, whether or not it says so."""
    needs = getattr(estimator, "needs", None)
    needs = needs if isinstance(needs, Needs) else Needs()
    return replace(
        needs,
        earlier_batch=needs.earlier_batch or bool(getattr(estimator, "lagged", False)),
        episodes=max(needs.episodes, (needs.folds or 1) * needs.group_size),
    )


def held_out_values(fitted: Estimator, observations: np.ndarray, times: np.ndarray) -> np.ndarray:
    """(n,): the predicted returns of other episodes, from an estimator that needs some held out."""
    if not hasattr(fitted, "predict"):
        raise UsageError(f"{type(fitted).__name__} needs held-out episodes, but has no `predict` for them")
    return np.asarray(fitted.predict(observations, times))
