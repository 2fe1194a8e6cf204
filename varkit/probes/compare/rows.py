"""The estimators that a comparison measures, and the first fit of those that need one."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass, replace
from typing import Any

import joblib
import numpy as np

from varkit.agents.agent import Agent
from varkit.baselines import AdvantageModel, Baseline, FixedCritic, TDBaseline
from varkit.config.changes import change_of
from varkit.config.estimator_names import GROUP_BASELINES, NETWORK_KEYS, VALUE_FUNCTIONS, Name, read_name
from varkit.config.probes import CompareConfig
from varkit.config.settings import TrainConfig
from varkit.core.errors import UsageError
from varkit.core.seeding import named_rng
from varkit.episodes.returns import Critic, end_values
from varkit.estimators import Batch, Estimator, Needs, PolicyGradient, Weights, held_out_values, needs_of
from varkit.estimators.catalog import estimator_of, lacks_critic, with_critic
from varkit.estimators.frozen import Frozen, fit_thoroughly, with_fitted_actions
from varkit.estimators.own import named_code
from varkit.estimators.protocol import Values, require_estimator, unshared, weigh_checked

RUNS_OWN = "the run's own"
SAME_WEIGHTS = 1e-3
"""The relative difference that an epsilon beside a standard deviation may make."""


@dataclass(frozen=True, eq=False)
class Row:
    estimator: Estimator
    fit_state: bool = False
    """Whether its state baseline is first fitted thoroughly, on episodes that are never measured."""
    fit_action: bool = False
    frozen: bool = False


@dataclass(frozen=True, eq=False)
class InTrainingUnits:
    """The user's estimator, shown rewards and values as the agent's normaliser scales them.

    Its answer is scaled back, since a comparison is in the environment's own units.
    """

    estimator: Estimator
    reward_scale: float

    @property
    def needs(self) -> Needs:
        return needs_of(self.estimator)

    def weigh(self, batch: Batch, rng: np.random.Generator) -> tuple[Weights, "InTrainingUnits"]:
        scale = self.reward_scale
        weights, following = weigh_checked(unshared(self.estimator), _divided(batch, scale), rng)
        parts = {name: getattr(weights, name) for name in ("weights", "correction", "values")}
        weights = replace(weights, **{name: x * scale for name, x in parts.items() if x is not None})
        return weights, replace(self, estimator=following)

    def predict(self, observations: np.ndarray, times: np.ndarray) -> np.ndarray:
        return held_out_values(self.estimator, observations, times) * self.reward_scale


def _divided(batch: Batch, scale: float) -> Batch:
    """With its rewards and its critic's values divided by `scale`."""
    assert batch.critic is not None
    data = replace(batch.trajectories, rewards=batch.rewards / scale)
    critic = Values(batch.critic.steps / scale, batch.critic.ends / scale)
    return replace(batch, trajectories=data, critic=critic)


def names_of(config: CompareConfig, strict: bool = True) -> dict[str, Name]:
    return {name: read_name(name, TrainConfig, strict, agent=True) for name in config.estimators}


def require_names(config: CompareConfig) -> None:
    """Refuse what no agent could be measured with."""
    for name in names_of(config).values():
        estimator_of(name)
        _require_consistent(name)
    for change in config.changes:
        read_name(change, TrainConfig, agent=change == "standard")


def own_code(config: Any) -> str:
    """What tells the estimators that a probe's config names, as module:Class, from edited ones."""
    if not isinstance(config, CompareConfig):
        return ""
    texts = [*config.estimators, *config.changes, change_of(config.settings).get("estimator")]
    names = [read_name(text, TrainConfig, strict=False, agent=True) for text in dict.fromkeys(texts) if text]
    return " ".join(named_code(name.own) for name in names if name.own)


def baseline_name(agent: Agent, config: CompareConfig) -> str:
    """That of the rows K=... A run with groups has none to give them."""
    fits = agent.estimator is not None and agent.estimator.group is None
    return config.baseline or (RUNS_OWN if fits else "linear")


def _is_beside_k(name: Name) -> bool:
    """Whether it takes the baseline of the rows K=..., so as to differ from those in its own parts alone."""
    if name.own or "baseline" in name.keys or "standard" in name.of_agent:
        return False
    return bool(
        name.keys.keys() & {"pooled", "capg"} or name.keys.get("action_baseline") == "td" or name.of_agent
    )


def rows_of(
    agent: Agent, config: CompareConfig, gae_lambda: float, own: Mapping[str, Estimator]
) -> dict[str, Row]:
    """The standard rows use plain returns and no standardising, so that only the fitting differs."""
    if config.baseline in ("leave-one-out", *GROUP_BASELINES):
        instead = "give baseline = time, or " if config.baseline == "leave-one-out" else ""
        raise UsageError(f"{config.baseline} has no K: {instead}add it as a row with estimators")
    if agent.estimator is not None and baseline_name(agent, config) == RUNS_OWN:
        baseline = agent.estimator.fitted[0]
    else:
        baseline = estimator_of(Name({"baseline": config.baseline or "linear"})).baseline
    fit = config.baseline == "td"
    rows = {"none": Row(PolicyGradient(folds=1))}
    if config.same_batch:
        rows["same-batch"] = Row(PolicyGradient(baseline, same_batch=True), fit)
    rows |= {f"K={k}": Row(PolicyGradient(baseline, k), fit) for k in sorted(set(config.folds))}
    named = {label: _row(x, agent, gae_lambda, baseline, fit) for label, x in names_of(config).items()}
    for label, estimator in own.items():
        require_estimator(estimator, repr(label))
    for label, row in [*named.items(), *((label, Row(x)) for label, x in own.items())]:
        if label in rows and (label in own or label != "none"):
            raise UsageError(f"two rows are named {label!r}")
        rows.setdefault(label, row)
    for label, row in rows.items():
        needs = needs_of(row.estimator)
        if not row.frozen and needs.episodes > config.episodes:
            raise UsageError(
                f"{label} needs at least {needs.episodes} episodes in a batch, but episodes is "
                f"{config.episodes}"
            )
        if config.episodes % needs.group_size:
            raise UsageError(
                f"{label} takes groups of {needs.group_size}, which do not divide {config.episodes} episodes"
            )
    return rows


def _row(name: Name, agent: Agent, gae_lambda: float, beside: Baseline, fit_beside: bool) -> Row:
    _require_consistent(name)
    standard, frozen = "standard" in name.of_agent, bool(name.of_agent - {"gae"})
    estimator = estimator_of(
        name, start={"gae_lambda": gae_lambda} if name.of_agent & {"standard", "gae"} else {}
    )
    fit_state = frozen or isinstance(estimator.baseline, TDBaseline)
    fit_action = frozen or isinstance(estimator.action_baseline, AdvantageModel)
    if standard:
        critic = _agents_critic(agent)
        if critic is None:
            raise UsageError(
                f"the standard estimator needs the agent's own critic, and {agent.name} has none"
            )
        clip = agent.batching.reward_clip if agent.batching else np.inf
        signal: dict[str, Any] = {"bootstrap": agent.bootstrap, "reward_clip": clip}
        estimator = replace(estimator, baseline=FixedCritic(critic), **signal)
    elif _is_beside_k(name):
        estimator, fit_state = replace(estimator, baseline=beside), fit_beside or frozen
    return Row(estimator, fit_state, fit_action, frozen)


def _require_consistent(name: Name) -> None:
    if "standard" in name.of_agent and "baseline" in name.keys:
        raise UsageError(
            f"standard has the agent's own critic, so it cannot have {name.keys['baseline']} too"
        )
    if name.of_agent and name.keys.get("baseline") in GROUP_BASELINES:
        raise UsageError(
            f"{name.keys['baseline']} fits nothing, and takes whole returns: leave out {min(name.of_agent)}"
        )
    if "gae" in name.of_agent and "gae_lambda" in name.keys:
        raise UsageError("gae stands for the agent's lambda, so gae_lambda cannot go with it")
    paced = {"folds", "same_batch", "pooled", *NETWORK_KEYS} - {"baseline_sizes"}
    if name.of_agent - {"gae"} and (keys := paced & name.keys.keys()):
        raise UsageError(f"{min(keys)} would have no effect: a frozen baseline is fitted once, beforehand")


def _agents_critic(agent: Agent) -> Critic | None:
    if agent.critic:
        return agent.critic
    if agent.estimator and agent.training and agent.training.baseline in VALUE_FUNCTIONS:
        return agent.estimator.fitted[0].predict
    return None


@dataclass(frozen=True, eq=False)
class Units:
    """Finds the estimators whose weights have no units, as standardised ones do."""

    sample: Callable[[int], Batch]
    """A batch, in groups of that many episodes."""
    critic: Critic

    def lacked_by(self, estimator: Estimator) -> bool:
        if not isinstance(estimator, PolicyGradient):
            return self._ignores_scale(estimator)
        if estimator.standardize or (estimator.group and estimator.group.divide):
            return True
        return estimator.own is not None and self.lacked_by(estimator.own)

    def _ignores_scale(self, estimator: Estimator) -> bool:
        """Whether its weights follow the rewards, but stay the same where rewards and values are doubled."""
        needs = needs_of(estimator)
        batch = self.sample(needs.group_size)
        data = batch.trajectories
        values = Values(self.critic(data.observations, data.times), end_values(data, None))
        batch = replace(batch, critic=values)
        noise = np.random.default_rng(0).normal(size=len(data)) * np.abs(data.rewards).max()

        def weights(shown: Batch, divisor: float = 1.0) -> np.ndarray:
            learned, rng = unshared(estimator), np.random.default_rng(0)
            if needs.earlier_batch:
                _, learned = weigh_checked(learned, _divided(shown, divisor), rng)
            return weigh_checked(learned, _divided(shown, divisor), rng)[0].weights

        usual, doubled = weights(batch), weights(batch, 0.5)
        other = weights(replace(batch, trajectories=replace(data, rewards=data.rewards + noise)))
        tolerance = SAME_WEIGHTS * np.linalg.norm(usual)
        return bool(np.linalg.norm(doubled - usual) < tolerance < np.linalg.norm(other - usual))


def as_trained(estimator: Estimator, agent: Agent, units: Units) -> PolicyGradient:
    """The user's estimator gets the agent's critic and rewards, as in a fork; or else a refitted critic."""
    if lacks_critic(estimator) and (critic := _agents_critic(agent)):
        estimator = replace(with_critic(estimator, critic), bootstrap=agent.bootstrap)
    estimator = with_critic(estimator, units.critic)
    own, batching = estimator.own, agent.batching
    if own is None or batching is None:
        return estimator
    if batching.reward_scale != 1 and not units.lacked_by(own):
        own = InTrainingUnits(own, batching.reward_scale)
    return replace(estimator, own=own, reward_clip=min(estimator.reward_clip, batching.reward_clip))


def is_unbiased(estimator: Estimator) -> bool:
    """Whether its mean on whole episodes is the true gradient by construction, however poor its fits are."""
    x = estimator.plain if isinstance(estimator, Frozen) else estimator
    if type(x) is not PolicyGradient or x.own is not None:
        return False
    if x.group and (x.group.divide or not x.group.leave_out):
        return False
    whole_returns = x.gae_lambda == 1 and not x.bootstrap and x.reward_clip == np.inf
    return whole_returns and x.scale == 1 and not (x.same_batch or x.standardize)


def first_fitted(rows: Mapping[str, Row], fitting: Batch, seed: int) -> dict[str, Estimator]:
    """Every fit draws the same numbers, so adding a row changes no other, and equal baselines share a fit."""
    estimators: dict[str, Estimator] = {}
    states = {}
    for label, row in rows.items():
        estimator = row.estimator
        assert isinstance(estimator, PolicyGradient)
        if row.fit_state and not isinstance(estimator.baseline, FixedCritic):
            key = joblib.hash(estimator.baseline)
            if key not in states:
                states[key] = fit_thoroughly(estimator.baseline, fitting.steps, named_rng(seed, "first fit"))
            estimator = replace(estimator, baseline=states[key])
        if row.fit_action:
            estimator = with_fitted_actions(estimator, fitting, named_rng(seed, "first action fit"))
        estimators[label] = (
            Frozen.after(estimator, fitting, named_rng(seed, "own fit")) if row.frozen else estimator
        )
    return estimators
