"""The estimator behind every built-in choice: a signal, less cross-fitted baselines, scaled."""

from collections.abc import Sequence
from dataclasses import KW_ONLY, dataclass, field, replace
from typing import Any, TypeGuard

import numpy as np

from varkit.baselines import (
    ActionBaseline,
    AdvantageModel,
    Baseline,
    FixedCritic,
    NeuralActionBaseline,
    Steps,
    ZeroBaseline,
)
from varkit.baselines.protocol import COLUMNS, FitsFolds
from varkit.config.validation import KnowsGiven
from varkit.core.errors import UsageError
from varkit.core.reprs import short_repr
from varkit.episodes.returns import discounted_sums, generalized_advantages, mean_and_spread
from varkit.estimators.protocol import (
    Batch,
    Estimator,
    Needs,
    Values,
    Weights,
    held_out_values,
    needs_of,
    unshared,
    weigh_checked,
)
from varkit.policies import Beta, Gaussian, TanhGaussian
from varkit.policies.choices import is_discrete
from varkit.policies.clipped import ClippedGaussian, Rescored


@dataclass(frozen=True)
class GroupBaseline:
    """An episode's return, less the mean of its group's.

    At step t, an episode's return is its rewards so far plus its discounted rewards to come. So at gamma 1
    every step has the episode's total, as published; below 1, RLOO's mean is still varkit's gradient.

    Args:
        size: G, the episodes that share a start state.
        leave_out: Take the mean of the others, as RLOO does (Ahmadian et al., 2024, arXiv:2402.14740). The
            whole group's mean gives (G - 1) / G of that: Dr. GRPO (Liu et al., 2025, arXiv:2503.20783).
        divide: Then divide by the group's sample standard deviation, as GRPO does (Shao et al., 2024,
            arXiv:2402.03300). Start states with little spread then count for more.
    """

    size: int = 4
    leave_out: bool = True
    divide: bool = False

    def __post_init__(self) -> None:
        if self.size < 2:
            raise UsageError(f"a group needs at least 2 episodes, not {self.size}")

    def advantages(self, batch: Batch) -> np.ndarray:
        """(n,)."""
        if batch.group_size != self.size:
            raise UsageError(f"the batch has groups of {batch.group_size} episodes, not {self.size}")
        data, parts = batch.trajectories, []
        for rows in batch.folds(len(data.lengths) // self.size):
            place = data.episodes[rows] % self.size, data.times[rows]
            rewards, returns = np.zeros((2, self.size, place[1].max() + 1))
            rewards[place], returns[place] = data.rewards[rows], batch.returns[rows]
            returns[:, 1:] += rewards.cumsum(axis=1)[:, :-1]
            parts.append(group_advantages(returns, self.leave_out, self.divide)[place])
        return np.concatenate(parts)


def group_advantages(returns: np.ndarray, leave_out: bool, divide: bool, epsilon: float = 0.0) -> np.ndarray:
    """The arithmetic of `GroupBaseline`, for returns (G, ...). `epsilon` is added to the spread."""
    size, (mean, spread) = len(returns), mean_and_spread(returns)
    unit = spread * np.sqrt(size / (size - 1)) + epsilon if divide else 1.0
    return (returns - mean) / unit * (size / (size - 1) if leave_out else 1)


def as_clipped(batch: Batch) -> Batch:
    """The batch with the actions that the environment got, and a policy that scores those."""
    family, data = batch.policy.family, batch.trajectories
    if is_discrete(family):
        return batch
    if batch.bounds is None:
        raise UsageError("capg needs the bounds of the actions: give the Batch its `bounds`")
    low, high = batch.bounds
    if type(family) in (TanhGaussian, Beta) or not np.isfinite([low, high]).any():
        return batch
    if type(family) is not Gaussian:
        raise UsageError(f"capg needs independent Gaussian actions, not {type(family).__name__}")
    clipped = ClippedGaussian(family.size, tuple(low.tolist()), tuple(high.tolist()))
    return replace(
        batch,
        trajectories=replace(data, actions=np.clip(data.actions, low, high)),
        policy=Rescored(batch.policy, clipped),
    )


@dataclass(frozen=True, eq=False)
class Earlier:
    """The previous batch, as the columns of `Steps`. Before the first batch there are none."""

    observations: np.ndarray | None = None
    times: np.ndarray | None = None
    actions: np.ndarray | None = None
    targets: np.ndarray | None = None
    last: np.ndarray | None = None

    __repr__ = short_repr

    @classmethod
    def of(cls, steps: Steps) -> "Earlier":
        return cls(*(getattr(steps, name) for name in COLUMNS))

    def after(self, steps: Steps) -> Steps:
        """`steps`, and then these."""
        if self.times is None:
            return steps
        earlier = replace(steps, **{name: getattr(self, name) for name in COLUMNS})
        both: dict[str, Any] = {x: np.concatenate([getattr(steps, x), getattr(earlier, x)]) for x in COLUMNS}
        return replace(steps, **both)


@dataclass(frozen=True, eq=False)
class PolicyGradient(KnowsGiven):
    """The estimator behind every built-in choice: a signal, less cross-fitted baselines, scaled.

    A step's gradient is `scale * ((A - phi) * score + correction)`. A is GAE under the state baseline b,
    which at lambda 1 is the return less b. phi and the correction come from the action baseline.

    The batch's episodes are cut into K folds, and each fold's baselines are fitted on the others, as in Kota
    et al. (2017), *A K-fold Method for Baseline Estimation in Policy Gradient Algorithms*, arXiv:1701.00867.
    With lambda 1 and no standardising it is unbiased for any K, however bad the fit: a step's baselines have
    seen nothing of its episode, so they are independent of its action. On streams the folds are whole
    streams. A return that the batch cuts ends with the critic's value, whose error is then the only bias.

    Args:
        baseline: The state baseline. The default is 0.
        folds: K. With 1 the baselines are those fitted on the previous batch; None is leave-one-out.
        same_batch: Fit on the batch itself, in place of the folds. This is biased.
        action_baseline: phi(s, a), which is fitted to what the state baseline leaves.
        gae_lambda: GAE's lambda. Below 1, a baseline that is not the true value function gives a bias.
        scale: A fixed factor on the gradient.
        standardize: Centre `A - phi`, and divide it and the correction by its spread in the batch.
        ipg: Scale and divide the signal but not the correction, as the interpolated policy gradient does.
            This is biased: see Tucker et al. (2018), arXiv:1802.10031.
        pooled: Fit each fold's baselines on the previous batch as well. Given the policy, that batch is
            independent of this one, so no bias is added.
        capg: Score the clipped action, which is all that the environment sees. It adds no bias.
        trajectory_control: Also subtract each later step's phi, times (gamma lambda)^k, as in Cheng et al.
            (2019), arXiv:1908.03263. It adds no bias, and needs an `AdvantageModel`, whose mean is 0.
        group: A `GroupBaseline`, in the place of all other baselines.
        own: An `Estimator` whose weights take the place of GAE. The state baseline is its critic.
        bootstrap: Where a time limit ends an episode, add the state baseline's value of what follows.
        reward_clip: Clip rewards to plus or minus this first, as `VecNormalize` does.
        fitted: Each fold's last fit, from which its next carries on. `weigh` sets it.
        fitted_actions: Likewise for the action baseline.

    Examples:
        >>> from varkit.baselines import LinearBaseline
        >>> PolicyGradient(LinearBaseline(), folds=8)
        PolicyGradient(baseline=LinearBaseline(), folds=8)
    """

    baseline: Baseline = field(default_factory=ZeroBaseline)
    folds: int | None = 4
    same_batch: bool = False
    action_baseline: ActionBaseline | None = None
    gae_lambda: float = 1.0
    scale: float = 1.0
    standardize: bool = False
    ipg: bool = False

    fitted: tuple[Baseline, ...] = field(default=(), repr=False)
    fitted_actions: tuple[ActionBaseline, ...] = field(default=(), repr=False)
    _: KW_ONLY
    pooled: bool = False
    capg: bool = False
    trajectory_control: bool = False
    group: GroupBaseline | None = None
    own: Estimator | None = None
    bootstrap: bool = False
    reward_clip: float = np.inf
    earlier: Earlier = field(default=Earlier(), repr=False)
    """The previous batch, if `pooled`."""
    _origin: tuple[Any, ...] = field(default=(), repr=False)
    """What `dataclasses.replace` hands on: the old estimator's baselines, and their fits."""

    __repr__ = short_repr

    def __post_init__(self) -> None:
        if self.folds is not None and (not isinstance(self.folds, int | np.integer) or self.folds < 1):
            raise UsageError(
                f"folds must be a whole number from 1, or None for leave-one-out, not {self.folds}"
            )
        if self.ipg and self.action_baseline is None:
            raise UsageError("ipg needs a correction term to leave unscaled: give an action_baseline as well")
        self._require_parts_fit()
        if self._origin:
            self._drop_stale_fits(*self._origin)
        else:
            self._require_applied()
        count = 1 if self.same_batch or self.folds is None else self.folds
        if len(self.fitted) != count:
            object.__setattr__(self, "fitted", (self.baseline,) * count)
        if self.action_baseline is not None and len(self.fitted_actions) != count:
            object.__setattr__(self, "fitted_actions", (self.action_baseline,) * count)
        origin = (self.baseline, self.action_baseline, self.fitted, self.fitted_actions)
        object.__setattr__(self, "_origin", origin)
        # The arguments hold the last estimator's origin, and with it fits that are no longer needed.
        object.__setattr__(self, "given", {})

    def _require_parts_fit(self) -> None:
        phi = self.action_baseline
        if self.pooled and (self.folds == 1 or self.same_batch):
            raise UsageError(
                "pooled needs folds: K=1 already fits on the previous batch, and on nothing else"
            )
        if self.trajectory_control and not isinstance(phi, AdvantageModel):
            raise UsageError("trajectory_control needs an action baseline whose mean is 0: an AdvantageModel")
        if self.capg and not isinstance(phi, AdvantageModel | NeuralActionBaseline | None):
            raise UsageError(
                f"capg cannot go with {type(phi).__name__}, whose correction is not for clipping"
            )
        if self.group and (phi or not isinstance(self.baseline, ZeroBaseline) or self.gae_lambda != 1):
            raise UsageError("a group baseline takes whole returns, and no other baseline")
        if self.own is not None and (phi or self.group):
            raise UsageError("an estimator of your own can have neither an action baseline nor groups added")

    def _require_applied(self) -> None:
        has_folds = "folds" in self.given and self.folds != 1
        if (has_folds or self.same_batch) and "baseline" not in self.given and self.action_baseline is None:
            raise UsageError(
                f"{'same_batch' if self.same_batch else 'folds'} would have no effect, since there is no "
                "baseline to fit: give one, such as PolicyGradient(varkit.baselines.LinearBaseline())"
            )
        if has_folds and self.same_batch:
            raise UsageError(f"folds = {self.folds} would have no effect: same_batch fits on the whole batch")

    def _drop_stale_fits(self, baseline: Any, action_baseline: Any, fitted: Any, fitted_actions: Any) -> None:
        """An action baseline was fitted to what the state baseline left, so its fits go with either."""
        new_state = self.baseline is not baseline
        new_action = self.action_baseline is not action_baseline
        if new_state and self.fitted is fitted:
            object.__setattr__(self, "fitted", ())
        if (new_state or new_action) and self.fitted_actions is fitted_actions:
            object.__setattr__(self, "fitted_actions", ())

    @property
    def _fits_state(self) -> bool:
        return not isinstance(self.baseline, ZeroBaseline | FixedCritic)

    @property
    def lagged(self) -> bool:
        """Whether its baselines are those fitted on the previous batch."""
        learns = self._fits_state or self.action_baseline is not None
        return learns and self.folds == 1 and not self.same_batch

    @property
    def needs(self) -> Needs:
        """What a probe must arrange for it."""
        if self.group:
            return Needs(group_size=self.group.size, bounds=self.capg)
        earlier, episodes = self.lagged or self.pooled, 1 if self.same_batch else self.folds or 2
        if self.own is not None:
            own = needs_of(self.own)
            return replace(
                own,
                earlier_batch=earlier or own.earlier_batch,
                episodes=max(own.episodes, episodes * own.group_size),
                bounds=self.capg or own.bounds,
            )
        if self.same_batch:
            return Needs(held_out=True, bounds=self.capg)
        return Needs(earlier, self.folds if self._fits_state else None, episodes=episodes, bounds=self.capg)

    def undivided(self, gae_lambda: float) -> "Undivided":
        """This estimator at that lambda, in the units of the reward."""
        gae_lambda = 1.0 if self.group else gae_lambda
        plain = replace(self, gae_lambda=gae_lambda, standardize=False)
        if isinstance(self.own, PolicyGradient) and self.own.standardize:
            return Undivided(replace(plain, own=self.own.undivided(self.own.gae_lambda)), centred=True)
        return Undivided(plain, centred=self.standardize)

    def predict(self, observations: np.ndarray, times: np.ndarray) -> np.ndarray:
        """(n,): the mean of the folds' state baselines, at observations (n, size) and times (n,)."""
        if self.own is not None and needs_of(self.own).held_out:
            return held_out_values(self.own, observations, times)
        return np.mean([_predict(baseline, observations, times) for baseline in self.fitted], axis=0)

    def seen(self, batch: Batch) -> Batch:
        """The batch as its baselines get it: with the rewards and the actions clipped, if it clips them."""
        if self.reward_clip < np.inf:
            rewards = np.clip(batch.rewards, -self.reward_clip, self.reward_clip)
            batch = replace(batch, trajectories=replace(batch.trajectories, rewards=rewards))
        return as_clipped(batch) if self.capg else batch

    def weigh(self, batch: Batch, rng: np.random.Generator) -> tuple[Weights, "PolicyGradient"]:
        """This batch's weights, and a copy of this estimator with the new fits."""
        batch = self.seen(batch)
        if self.folds == 1 or self.same_batch or self.group:
            folds = batch.folds(1)
        else:
            folds = batch.folds(self.folds or max(2, batch.groups))
        own_steps = self.bootstrapped(batch).steps
        steps = self.earlier.after(own_steps) if self.pooled else own_steps
        states = self._fit_states(steps, folds, rng)
        actions = self._fit_actions(steps, folds, states, rng) if self.fitted_actions else []
        if self.lagged:
            weights, own = self.weights(batch, folds, self.fitted, self.fitted_actions, rng)
        else:
            weights, own = self.weights(batch, folds, states, actions, rng)
        if self.same_batch and own is None:  # Only the last fit has not seen this batch.
            weights = replace(weights, values=self.predict(steps.observations, steps.times))
        kept = len(self.fitted)
        return weights, replace(
            self,
            fitted=tuple(states[:kept]),
            fitted_actions=tuple(actions[:kept]),
            own=own,
            earlier=Earlier.of(own_steps) if self.pooled else Earlier(),
        )

    def weights(
        self,
        batch: Batch,
        folds: Sequence[slice],
        states: Sequence[Baseline],
        actions: Sequence[ActionBaseline],
        rng: np.random.Generator,
    ) -> tuple[Weights, Estimator | None]:
        """Under each fold's baselines as they are, for a batch that has been `seen`; and the next `own`."""
        signal, own = self._signal(replace(batch, critic=self._values(batch, folds, states)), rng)
        weights, correction = signal.weights, signal.correction
        if actions:
            phi, correction = _controls(batch, folds, actions)
            if self.trajectory_control:
                phi = discounted_sums(phi, batch.trajectories.steps_left, batch.gamma * self.gae_lambda)
            weights = weights - phi
        family = batch.policy.family if self.capg else signal.family
        return self.scaled(Weights(weights, correction, signal.values, family))[0], own

    def scaled(self, raw: Weights) -> tuple[Weights, float]:
        """The weights after `standardize` and `scale`, and the spread that they were divided by."""
        mean, spread = mean_and_spread(raw.weights) if self.standardize else (0.0, 1.0)
        factor, correction = self.scale / spread, raw.correction
        if correction is not None and not self.ipg:
            correction = correction * factor
        return replace(raw, weights=(raw.weights - mean) * factor, correction=correction), float(spread)

    def _values(self, batch: Batch, folds: Sequence[slice], states: Sequence[Baseline]) -> Values:
        """Each fold's from its own baseline."""
        data = batch.trajectories
        parts = zip(states, folds, strict=True)
        values = np.concatenate([_predict(b, data.observations[rows], data.times[rows]) for b, rows in parts])
        return Values(values, self._ends(batch, folds, states))

    def _ends(self, batch: Batch, folds: Sequence[slice], states: Sequence[Baseline]) -> np.ndarray:
        """The value of what follows each episode or segment. Another library's agent has its own critic's."""
        data = batch.trajectories
        if batch.from_streams and batch.critic is not None:
            return batch.next_values[batch.last]
        ends, goes_on = np.zeros(len(data.lengths)), ~data.terminated if self.bootstrap else data.cut
        if goes_on is None:
            return ends
        times = data.times[data.offsets[1:] - 1] + 1
        for baseline, rows in zip(states, folds, strict=True):
            own = slice(data.episodes[rows.start], data.episodes[rows.stop - 1] + 1)
            ends[own] = _predict(baseline, data.last_observations[own], times[own])
        return np.where(goes_on, ends, 0)

    def bootstrapped(self, batch: Batch) -> Batch:
        """A run's streams, whose `returns` then end with the last fits' values where the batch cuts them."""
        if batch.critic is not None or not batch.from_streams:
            return batch
        ends = self._ends(batch, batch.folds(len(self.fitted)), self.fitted)
        return replace(batch, critic=Values(np.zeros(len(batch.trajectories)), ends))

    def _signal(self, batch: Batch, rng: np.random.Generator) -> tuple[Weights, Estimator | None]:
        """The advantages before any action baseline or scaling, and the next `own`."""
        if self.group:
            return Weights(self.group.advantages(batch)), None
        if self.own is None:
            columns = batch.rewards, batch.values, batch.next_values, batch.last
            advantages = generalized_advantages(*columns, batch.gamma, self.gae_lambda)
            return Weights(advantages, values=batch.values), None
        # Summing rewards in place is a usual way to get returns, and others read this batch too.
        private = replace(batch, trajectories=replace(batch.trajectories, rewards=batch.rewards.copy()))
        weights, own = weigh_checked(unshared(self.own), private, rng)
        if weights.correction is not None and self.capg and isinstance(batch.policy, Rescored):
            raise UsageError(
                "capg cannot follow an estimator whose correction is for the unclipped action: set capg=false"
            )
        return weights, own

    def _fit_states(self, steps: Steps, folds: list[slice], rng: np.random.Generator) -> list[Baseline]:
        """`steps` may go on past the last fold, with rows that every fold is fitted on."""
        if len(folds) > 1 and isinstance(self.baseline, FitsFolds):
            rest = [slice(folds[-1].stop, len(steps.times))] if folds[-1].stop < len(steps.times) else []
            return self.baseline.fit_folds(steps, folds + rest)[: len(folds)]
        return [
            unshared(self.fitted[k % len(self.fitted)]).fit(_others(steps, folds, k), stream)
            for k, stream in enumerate(rng.spawn(len(folds)))
        ]

    def _fit_actions(
        self, steps: Steps, folds: list[slice], states: list[Baseline], rng: np.random.Generator
    ) -> list[ActionBaseline]:
        """Fold k's targets come from its own state baseline, because every other one has seen fold k."""
        fits = []
        for k, stream in enumerate(rng.spawn(len(folds))):
            phi = unshared(self.fitted_actions[k % len(self.fitted)])
            targets = action_targets(phi, states[k], _others(steps, folds, k), self.gae_lambda)
            fits.append(phi.fit(targets, stream))
        return fits


def fits_for_next_batch(estimator: Estimator) -> TypeGuard[PolicyGradient]:
    """Whether its fit serves only the batch that follows. A subclass may weigh in another way."""
    return type(estimator) is PolicyGradient and estimator.lagged


def weigh_last(estimator: Estimator, batch: Batch, rng: np.random.Generator) -> tuple[Weights, Estimator]:
    """`estimator.weigh` of a batch that no other follows, without a fit that nothing would use."""
    if not fits_for_next_batch(estimator):
        return estimator.weigh(batch, rng)
    rng.spawn(1 + len(estimator.fitted_actions))  # As the fits do, so that later draws are the same.
    fits = estimator.fitted, estimator.fitted_actions
    weights, own = estimator.weights(estimator.seen(batch), batch.folds(1), *fits, rng)
    return weights, replace(estimator, own=own)


def action_targets(phi: ActionBaseline, state: Baseline, steps: Steps, gae_lambda: float) -> Steps:
    """What the state baseline leaves of the signal; or, for an `AdvantageModel`, its TD errors."""
    values = _predict(state, steps.observations, steps.times)
    return replace(
        steps, targets=steps.advantages(values, 0.0 if isinstance(phi, AdvantageModel) else gae_lambda)
    )


@dataclass(frozen=True, eq=False)
class Undivided:
    """A `PolicyGradient` times the spread that it would divide by: the same direction, in reward units."""

    plain: PolicyGradient
    """The estimator with no standardising."""
    centred: bool
    """Whether the batch's mean weight is subtracted."""

    @property
    def needs(self) -> Needs:
        return self.plain.needs

    def weigh(self, batch: Batch, rng: np.random.Generator) -> tuple[Weights, "Undivided"]:
        weights, plain = self.plain.weigh(batch, rng)
        return self.adjusted(weights), replace(self, plain=plain)

    def adjusted(self, weights: Weights) -> Weights:
        """From those of `plain`."""
        if not self.centred:
            return weights
        scale, correction = self.plain.scale, weights.correction
        mean, spread = mean_and_spread(weights.weights / scale)
        if self.plain.ipg and correction is not None:
            # IPG divides the signal alone by the spread, which is to multiply the correction by it.
            correction = correction * spread
        return replace(weights, weights=weights.weights - mean * scale, correction=correction)

    def predict(self, observations: np.ndarray, times: np.ndarray) -> np.ndarray:
        return self.plain.predict(observations, times)


def _controls(
    batch: Batch, folds: Sequence[slice], actions: Sequence[ActionBaseline]
) -> tuple[np.ndarray, np.ndarray]:
    """phi (n,) and its correction (n, k), each fold's from its own action baseline."""
    data = batch.trajectories
    controls = [
        phi.control(batch.policy, data.observations[rows], data.times[rows], data.actions[rows])
        for phi, rows in zip(actions, folds, strict=True)
    ]
    values, corrections = zip(*controls, strict=True)
    return np.concatenate(values), np.concatenate(corrections)


def _others(steps: Steps, folds: list[slice], k: int) -> Steps:
    return steps if len(folds) == 1 else steps.without(folds[k])


def _predict(baseline: Baseline, observations: np.ndarray, times: np.ndarray) -> np.ndarray:
    values = np.asarray(baseline.predict(observations, times), np.float64)
    if values.shape != times.shape:
        raise UsageError(f"{type(baseline).__name__}.predict gave shape {values.shape}, not {times.shape}")
    return values
