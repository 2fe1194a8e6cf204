"""From a change of a varkit run's keys to the trainer's forks."""

from collections.abc import Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, fields, replace
from typing import Any

import numpy as np

from varkit.agents.agent import Agent
from varkit.agents.checkpoint import Checkpoint
from varkit.config.changes import Change, change_of
from varkit.config.estimator_names import KEYS, SCALING_KEYS, layer_sizes, read_name
from varkit.config.probes import TrialConfig
from varkit.config.settings import TrainConfig
from varkit.config.validation import checked, label, named_fields
from varkit.core.errors import UsageError
from varkit.core.seeding import named_rng
from varkit.estimators import PolicyGradient, build_estimator, needs_of
from varkit.estimators.catalog import (
    Unused,
    has_critic,
    require_used,
    run_estimator,
    unused_by_estimator,
)
from varkit.estimators.own import OwnEstimator, made_estimator
from varkit.estimators.protocol import require_bootstraps
from varkit.policies import MLPPolicy
from varkit.probes.trial.forks import KNOBS, Knob
from varkit.simulators import EnvSpec, Simulator
from varkit.updates.loop import Trained, train_forks
from varkit.updates.runs import (
    Iterate,
    RunCollector,
    batch_episodes,
    require_streamable,
    sample_batches,
    stream_steps,
)
from varkit.updates.settings import (
    RULE_KEYS,
    learning_rate_of,
    max_kl_of,
    run_settings,
    unused_by_rule,
)

SIDE_BY_SIDE = 6
CHANGEABLE = tuple(
    x
    for x in ("algo", "batch_steps", "gamma", "estimator", *RULE_KEYS, *KEYS)
    if x not in ("linear_last_layer", "final_kl")
)
KEEP_FITS = ("folds", "same_batch", "pooled", "gae_lambda", "trajectory_control", "ipg", *SCALING_KEYS)
"""The keys of an estimator under which its fitted baselines stay of use."""


def _unused(config: TrainConfig) -> dict[str, Unused]:
    return unused_by_estimator(config) | unused_by_rule(config)


def _can_stream(config: TrainConfig) -> bool:
    own = made_estimator(config.own_estimator) if config.own_estimator else None
    estimator = run_estimator(config, own)
    return has_critic(estimator) and needs_of(estimator).group_size == 1


def own_names(config: TrialConfig) -> list[str]:
    """The user's estimators that a trial names, as module:Class."""
    texts = (change_of(x).get("estimator") for x in (*config.settings, *config.candidates))
    return [own for text in texts if text and (own := read_name(label(text), TrainConfig).own)]


def _named_again(agent: Agent, saved: Checkpoint, config: TrialConfig) -> tuple[PolicyGradient, TrainConfig]:
    """The estimator and the config of a run with the user's own estimator, which the trial must name."""
    names, run = own_names(config), saved.config
    for name in names:
        estimator = saved.named_again([OwnEstimator.named(name)])
        if estimator and run.own_estimator:
            return estimator, replace(run, estimator=name, fit_critic=run.fit_critic)
        if estimator:  # It was given as a complete object, so the config's keys did not apply to it.
            return estimator, replace(run, estimator=name, fit_critic=False, capg=False)
    if saved.own_state is None:
        raise UsageError(f"{agent.name} was trained with an estimator that its checkpoint does not hold")
    if run.own_estimator in names:
        raise UsageError(f"the code or the arguments of {run.own_estimator} are not those of {agent.name}")
    raise UsageError(
        f"{agent.name} was trained with an estimator of your own, which varkit imports only if you name it: "
        f"give `settings='estimator={run.own_estimator or 'module:Class'}'`"
    )


@dataclass(frozen=True, eq=False)
class RunForker:
    start: Iterate
    trained_with: TrainConfig
    task: EnvSpec
    given: Change

    @classmethod
    def of(cls, agent: Agent, start: Iterate, config: TrialConfig) -> "RunForker":
        if agent.training is None or not isinstance(agent.policy, MLPPolicy):
            raise UsageError(f"{agent.name} no longer has the policy and the config of its run")
        if any(x is not None for x in (config.n_steps, config.n_envs, config.normalize_advantage)):
            raise UsageError("a varkit run's config sets its batches: give batch_steps with `settings=`")
        if agent.estimator is None:
            assert isinstance(start, Checkpoint)
            estimator, run = _named_again(agent, start, config)
        else:
            estimator, run = agent.estimator, replace(agent.training, estimator=None)
        plain = Iterate(**{x.name: getattr(start, x.name) for x in fields(Iterate)})
        task = EnvSpec.of(agent.spec, config.horizon)
        forker = cls(replace(plain, policy=agent.policy, estimator=estimator), run, task, {})
        overrides = {key: x for key in ("gamma", "gae_lambda") if (x := getattr(config, key)) is not None}
        given = dict(forker.checked(change_of([*config.settings, overrides])))
        if given.get("estimator") == run.estimator:
            given.pop("estimator", None)
        return replace(forker, given=given)

    def config_with(self, change: Change, **more: Any) -> TrainConfig:
        """The forks hold the KL limit where the run's schedule has come to.

        They keep its streams, unless their estimator needs whole episodes.
        """
        run, keys = self.trained_with, {**self.given, **change, **more}
        if run.final_kl is not None:
            keys = {"max_kl": float(f"{max_kl_of(run, self.start.iteration):.3g}"), "final_kl": None} | keys
        if keys.get("estimator", run.estimator) != run.estimator:
            keys["fit_critic"] = None
        config = replace(run, **keys, streams=run.streams)
        return config if not run.streams or _can_stream(config) else replace(config, streams=0)

    @property
    def defaults(self) -> Change:
        return self._settings(TrainConfig(algo=self.config_with({}).algo))

    @property
    def knobs(self) -> Mapping[str, Knob]:
        unused = _unused(self.config_with({}))
        return {key: KNOBS[key] for key in CHANGEABLE if key in KNOBS and key not in unused}

    @property
    def alternatives(self) -> Sequence[Change]:
        """K, and the estimator."""
        config, changes = self.config_with({}), []
        options: list[Change] = [
            *({"folds": count} for count in (1, 4)),
            *({"baseline": name} for name in ("linear", "td")),
            {"action_baseline": "td" if config.action_baseline == "none" else "none"},
            {"capg": True},
            {"standardize": True},
            {"same_batch": False},
        ]
        for change in options:
            with suppress(UsageError):
                changes.append(self.checked(change))
        return changes

    @staticmethod
    def _settings(config: TrainConfig) -> dict[str, Any]:
        settings = {key: getattr(config, key) for key in CHANGEABLE}
        return settings | {
            "gae_lambda": build_estimator(config).gae_lambda,
            "learning_rate": learning_rate_of(config),
        }

    def current(self, steps: int) -> dict[str, Any]:
        return self._settings(self.config_with({}))

    def now(self, key: str, steps: int) -> str:
        return label(self.current(steps).get(key))

    def checked(self, change: Change) -> Change:
        if "n_steps" in change:
            raise UsageError("the size of a varkit run's batches is batch_steps")
        change = self._spelled_out(named_fields(TrainConfig, change))
        for key, value in change.items():
            if key not in CHANGEABLE:
                raise UsageError(f"a fork cannot change {key}; it can change {', '.join(CHANGEABLE)}")
            if value is None and isinstance(getattr(self.trained_with, key), str):
                value = "none"
            elif key == "baseline_sizes" and not isinstance(value, list | tuple):
                value = layer_sizes(label(value))
            change[key] = checked(TrainConfig, key, value)
        config = self.config_with(change)
        require_used(config, change, _unused(config))
        if config.own_estimator and isinstance(made_estimator(config.own_estimator), PolicyGradient):
            replaced = {key: Unused(f"{config.own_estimator} takes its place") for key in KEYS}
            require_used(config, [key for key in change if key not in SCALING_KEYS], replaced)
        run_settings(config)
        if config.streams:
            require_streamable(config.streams, self._unfitted(config))
        return change

    def _spelled_out(self, change: dict[str, Any]) -> dict[str, Any]:
        """With the keys that a built-in estimator's name stands for in its place."""
        if "estimator" not in change:
            return change
        text = label(change.pop("estimator"))
        name, run = read_name(text, TrainConfig), self.config_with({})
        folds = change.get("folds", run.folds)
        keys = name.over(folds if folds > 1 or "folds" in change else None)
        twice = [key for key, x in keys.items() if change.get(key, x) != x]
        if twice:
            raise UsageError(f"the estimator sets {twice[0]} already")
        if name.own:
            keys = {"estimator": name.own} | keys
        elif run.own_estimator and "baseline" in keys:  # A built-in one takes the place of the user's.
            keys = {"estimator": keys["baseline"]} | keys
        return change | keys

    def batch_steps(self, change: Change) -> int:
        length, config = self.start.episode_length, self.config_with(change)
        if config.streams:
            return config.streams * stream_steps(config)
        return round(batch_episodes(config, length, self._unfitted(config)) * length)

    def side_by_side(self, simulator: Simulator) -> int:
        return 1 if self.trained_with.streams else SIDE_BY_SIDE

    @property
    def run_in(self) -> float:
        return (self.trained_with.streams or 0) * self.start.episode_length / 2

    def cost(self, change: Change) -> float:
        return np.nan

    def readings(self, simulator: Simulator, steps: int) -> Mapping[str, float]:
        return {}

    def train(self, simulator: Simulator, forks: Sequence[tuple[Change, int]], steps: int) -> list[Trained]:
        starts, start = [], replace(self.start, iteration=0, steps=0, position=None)
        for change, seed in forks:
            config = self.config_with(change, seed=seed, iterations=1_000_000)
            moments = self.start.moments if config.algo == self.trained_with.algo else {}
            estimator = self._estimator(config, simulator)
            starts.append((config, replace(start, estimator=estimator, moments=moments)))
        if self.trained_with.streams:
            return [train_forks(RunCollector(simulator, [own], steps))[0] for own in starts]
        return train_forks(RunCollector(simulator, starts, steps))

    def _unfitted(self, config: TrainConfig) -> PolicyGradient:
        """With the user's estimator as the run left it, or else a new one."""
        if config.own_estimator is None:
            return run_estimator(config, None)
        if config.own_estimator == self.trained_with.own_estimator:
            return run_estimator(config, self.start.estimator.own)
        return run_estimator(config, made_estimator(config.own_estimator))

    def carried(self, config: TrainConfig) -> tuple[PolicyGradient, set[str]]:
        """The estimator, with the run's fits where it can keep them; and the keys under which it cannot."""
        old, new = self.start.estimator, self._unfitted(config)
        changed = {x for x in KEYS if getattr(config, x) != getattr(self.trained_with, x)} - set(KEEP_FITS)
        if type(new.baseline) is not type(old.baseline):
            changed.add("baseline")
        count = len(new.fitted)
        if changed <= {"action_baseline"}:
            new = replace(new, fitted=(old.fitted * count)[:count])
        if not changed:
            actions = (old.fitted_actions * count)[:count] if new.action_baseline else ()
            new = replace(new, fitted_actions=actions, earlier=old.earlier)
        return new, changed

    def _estimator(self, config: TrainConfig, simulator: Simulator) -> PolicyGradient:
        """Whatever is new in it first learns from a spare batch."""
        new, changed = self.carried(config)
        if not changed and (new.own is None or new.own is self.start.estimator.own):
            return new
        rng = named_rng(config.seed, "first fit")
        [spare] = sample_batches(simulator, [(config, replace(self.start, estimator=new))], [rng])
        if new.own and config.streams:
            require_bootstraps(new.own, spare)
        _, shown = new.weigh(spare, rng)
        return shown if changed else replace(new, own=shown.own)

    def notes(self, steps: int) -> list[str]:
        config = self.config_with({})
        if not self.trained_with.final_kl or "max_kl" in {*self.given, *_unused(config)}:
            return []
        return [f"The run's KL limit falls. The forks hold it at {config.max_kl:g}, where it has come to."]
