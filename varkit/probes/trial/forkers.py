"""From a change of settings to the trainer's forks, for Stable-Baselines3, sb3-contrib and CleanRL."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import partial
from itertools import groupby
from typing import Any

import numpy as np

from varkit.agents.agent import Agent
from varkit.config.changes import Change, change_of, text_of
from varkit.config.estimator_names import KEYS, read_name
from varkit.config.probes import TrialConfig
from varkit.config.settings import TrainConfig
from varkit.config.validation import checked, label, named_fields
from varkit.core.errors import UsageError
from varkit.estimators import needs_of
from varkit.estimators.catalog import changed_estimator
from varkit.policies import MLPPolicy
from varkit.probes.trial import starts
from varkit.probes.trial.cost import CLASSIC_STEP, TASK_STEP, relative_cost
from varkit.probes.trial.forks import KL, KNOBS, Knob
from varkit.simulators import Simulator
from varkit.updates.learner import ALGORITHMS, Learner, Schedule
from varkit.updates.loop import Trained
from varkit.updates.ppo import first_gradient
from varkit.updates.settings import UpdateSettings
from varkit.updates.streams import Plan, StreamCollector, train_on_streams

FAR = 4
"""A setting without a knob is tried at its default if it is this factor away from that."""
LIBRARY_KEYS = {"gae_lambda": "gae_lambda", "standardize": "normalize_advantage"}
"""The keys of an estimator for which the libraries have a setting."""
CLEANRL_NAMES = {"n_steps": "num_steps", "normalize_advantage": "norm_adv"}
CLEANRL_SCRIPTS = {
    "ppo.py": "learning_rate=2.5e-4,num_envs=4,num_steps=128,num_minibatches=4,update_epochs=4,ent_coef=0.01",
    "ppo_continuous_action.py": "learning_rate=3e-4,num_envs=1,num_steps=2048,num_minibatches=32,"
    "update_epochs=10,ent_coef=0",
}
"""The arguments in which the two scripts differ. They share the rest."""
READ_BATCHES = 4, 256


@dataclass(frozen=True, eq=False)
class StreamForker:
    policy: MLPPolicy
    learner: Learner
    """With every setting known."""
    given: Change
    assumed: tuple[str, ...] = ()
    start: starts.Start = field(default_factory=starts.Start)
    task_step: float | None = TASK_STEP
    """Microseconds, for the cost. None where it is unknown."""

    @classmethod
    def of(cls, agent: Agent, learner: Learner, config: TrialConfig) -> "StreamForker":
        policy: Any = agent.policy
        given, is_stacked = change_of(config.settings), cls is StreamForker
        if is_stacked and not (isinstance(policy, MLPPolicy) and agent.inputs == learner.critic.sizes[0]):
            raise UsageError(f"{agent.name} no longer has the policy that its critic and optimiser belong to")
        n_envs = given.pop("num_envs", given.pop("n_envs", config.n_envs))
        n_envs = checked(TrialConfig, "n_envs", n_envs) or learner.n_envs
        for key in ("gamma", "gae_lambda", "n_steps", "normalize_advantage"):
            if getattr(config, key) is not None:
                given = change_of([given, {_library_name(learner.algo, key): getattr(config, key)}])
        given = _in_library_terms(learner.algo, given)
        schedules = {key: x for key, x in learner.schedules.items() if key not in given}
        settings = {**learner.settings, **given}
        missing = [key for key in vars(ALGORITHMS[learner.algo]()) if key not in {**settings, **schedules}]
        assumed = _assumed(agent.name, learner.algo, policy, missing, n_envs)
        notes = [f"CleanRL's defaults are assumed: {text_of(assumed)}."] if assumed else []
        if learner.n_envs not in (None, n_envs):
            notes.append(f"The forks have {n_envs} streams, where the agent had {learner.n_envs}.")

        had = dict(learner.settings)
        if learner.algo == "CleanRL":  # A run that does not record a setting had the one that is given.
            had = {key: x for key, x in given.items() if key != "estimator"} | had
        own = {key: settings[key] for key in learner.held}
        if "learning_rate" in own:
            own["learning_rate"] = float(f"{own['learning_rate']:.3g}")
        own |= {key: x for key, x in given.items() if key not in had or had[key] != x}
        known = replace(learner, settings=settings | assumed | own, schedules=schedules, n_envs=n_envs)
        return cls(policy, known, own, tuple(notes))

    @property
    def _streams(self) -> int:
        return self.learner.n_envs or 1

    @property
    def run_in(self) -> float:
        return 0

    @property
    def defaults(self) -> Change:
        return vars(ALGORITHMS[self.learner.algo]())

    @property
    def knobs(self) -> Mapping[str, Knob]:
        knobs = KNOBS | ({"target_kl": KL} if self.learner.algo == "TRPO" else {})
        return {key: knobs[key] for key in self.defaults if key in knobs}

    @property
    def alternatives(self) -> Sequence[Change]:
        def is_far(value: Any, usual: Any) -> bool:
            if isinstance(usual, bool) or value is None or usual is None:
                return bool(value != usual)
            return not usual / FAR < value < usual * FAR

        others = {key: x for key, x in self.learner.settings.items() if key not in {*self.knobs, "estimator"}}
        return [{key: self.defaults[key]} for key, x in others.items() if is_far(x, self.defaults[key])]

    def _scheduled(self, schedule: Schedule, taken: float, steps: int) -> float:
        done, planned = self.learner.schedule_span(steps)
        return schedule.at((done + taken) / planned)

    def _settings(self, change: Change, steps: int, taken: int) -> UpdateSettings:
        """Those of a fork of `steps` steps, when it has taken some."""
        scheduled = {key: self._scheduled(x, taken, steps) for key, x in self.learner.schedules.items()}
        values = {**self.learner.settings, **scheduled, **change}
        values = {key: x for key, x in values.items() if key not in ("estimator", *starts.KEYS)}
        settings = ALGORITHMS[self.learner.algo](**values).settings(self._streams)
        if not values.get("anneal_lr"):
            return settings
        left = 1 - max(taken - settings.n_steps * self._streams, 0) / steps
        return replace(settings, learning_rate=left * settings.learning_rate)

    def plan(self, change: Change, seed: int, steps: int) -> Plan:
        values = {**self.learner.settings, **change}
        if self.learner.schedules or values.get("anneal_lr"):
            return Plan(partial(self._settings, change, steps), seed, values.get("estimator"))
        constant = self._settings(change, steps, 0)
        return Plan(lambda taken: constant, seed, values.get("estimator"))

    def current(self, steps: int) -> dict[str, Any]:
        times, schedules = np.linspace(0, steps, 21), self.learner.schedules.items()
        means = {key: float(np.mean([self._scheduled(x, t, steps) for t in times])) for key, x in schedules}
        return {**self.learner.settings, **means}

    def now(self, key: str, steps: int) -> str:
        if (schedule := self.learner.schedules.get(key)) is None:
            return str(self.learner.settings.get(key))
        first, last = (self._scheduled(schedule, taken, steps) for taken in (0, steps))
        return f"a schedule from {first:.3g} to {last:.3g}"

    def checked(self, change: Change) -> Change:
        if change.keys() & {"n_envs", "num_envs"}:
            raise UsageError("all forks have the same number of streams: change the steps in each instead")
        scales = self.start.checked(self.policy, change)
        if scales and self.learner.algo == "CleanRL":
            raise UsageError(f"CleanRL's scripts have no flag for {next(iter(scales))}")
        rest = {key: x for key, x in change.items() if key not in scales}
        change = {
            **_in_library_terms(self.learner.algo, rest, self.learner.settings.get("estimator")),
            **scales,
        }
        settings, _, name, _ = self.plan(change, 0, 1)
        if name and "rescale_actions" in change:
            raise UsageError("rescale_actions cannot be tried together with an estimator")
        first, size = settings(0), self.batch_steps(change)
        minibatch = size if first.batch_size is None else min(first.batch_size, size)
        if minibatch < (2 if first.normalize_advantage else 1):
            raise UsageError(f"{text_of(change) or 'that'} leaves too few steps in a minibatch")
        if name:
            self._require_usable(name, first)
        return change

    def _require_usable(self, name: str, settings: UpdateSettings) -> None:
        estimator = changed_estimator(name, lambda inputs, times: np.zeros(len(times)), settings.gae_lambda)
        needs = needs_of(estimator)
        if needs.group_size > 1:
            raise UsageError(f"{name} needs groups of whole episodes, and this agent trains on streams")
        if needs.episodes > self._streams:
            raise UsageError(
                f"{name} needs {needs.episodes} streams for its folds, and the agent has {self._streams}: "
                "lower folds, or give every fork more and shorter streams with `n_envs=` and `n_steps=`"
            )
        if estimator.action_baseline and settings.clip_range < np.inf:
            raise UsageError("PPO's clip cannot bound an action baseline's correction term")
        if estimator.capg and not self.policy.log_std.size:
            raise UsageError(f"in {name}, capg would have no effect: discrete actions are never clipped")
        if estimator.ipg or estimator.standardize or estimator.scale != 1:
            raise UsageError(f"{self.learner.algo} scales the advantages itself, so {name} cannot")

    def batch_steps(self, change: Change) -> int:
        return self._settings(change, 1, 0).n_steps * self._streams

    def side_by_side(self, simulator: Simulator) -> int:
        if self._streams > simulator.capacity:
            raise UsageError(
                f"the agent has {self._streams:,} streams, and a trial on {simulator.name} can run "
                f"{simulator.capacity}: give fewer, and longer ones, with `n_envs=` and `n_steps=`"
            )
        return min(8, max(4, 48 // self._streams), simulator.capacity // self._streams)

    def train(self, simulator: Simulator, forks: Sequence[tuple[Change, int]], steps: int) -> list[Trained]:
        trained = []
        # Only forks with the same wrappers can run side by side.
        for _, group in groupby(forks, lambda fork: fork[0].keys() & {*starts.KEYS} - {"log_std"}):
            own = list(group)
            family, scaler = self.start.family(self.policy, own[0][0]), self.learner.scaler
            learner = replace(self.learner, scaler=self.start.scaler(scaler, own[0][0]))
            if learner.algo == "TRPO" and "norm_reward" in own[0][0]:  # As `absorb_norm_reward` does.
                learner = replace(learner, moments=None)
            plans = [
                self.plan(*fork, steps)._replace(
                    parameters=self.start.parameters(self.policy, learner, *fork)
                )
                for fork in own
            ]
            for fork in train_on_streams(
                simulator, replace(self.policy, family=family), learner, plans, steps
            ):
                is_rescaled = isinstance(family, starts.Rescaled)
                trained.append(
                    fork._replace(policy=family.in_task_units(fork.policy)) if is_rescaled else fork
                )
        return trained

    def cost(self, change: Change) -> float:
        changed, unchanged = (self._settings(x, 1, 0) for x in (change, {}))
        return relative_cost(changed, unchanged, self._streams, self.products, self.task_step or CLASSIC_STEP)

    @property
    def products(self) -> int:
        """The multiplications in one sample's forward pass."""
        return len(self.policy.parameters) + len(self.learner.critic_parameters)

    def readings(self, simulator: Simulator, steps: int) -> Mapping[str, float]:
        """Of the gradients of some batches at the checkpoint, and of its learning rate's schedule."""
        size, split = self.batch_steps({}), len(self.policy.parameters)
        count, plan = int(np.clip(steps // size, *READ_BATCHES)), self.plan({}, 0, steps)
        batches = StreamCollector(simulator, self.policy, self.learner, [plan], count * size)
        with np.errstate(all="ignore"):
            gradients = np.array([first_gradient(x.stack, x.samples, x.settings)[0] for x in batches], float)
            actor, critic = (np.linalg.norm(x, axis=1) for x in np.split(gradients, [split], axis=1))
            directions = gradients[:, :split] / actor[:, None]
        cosines = ((directions @ directions.T).sum(axis=1) - 1) / (count - 1)
        error = max(
            2 * cosines.std() / (count - 1) ** 0.5, 0.25 / count
        )  # A few batches can agree by chance.
        readings = {"agreement": cosines.mean(), "agreement_se": error}
        if self.learner.algo != "TRPO":
            readings |= {"actor_norm": np.median(actor), "critic_norm": np.median(critic)}
        if (rate := self.learner.schedules.get("learning_rate")) and self.learner.progress:
            now = rate.at(np.divide(*self.learner.progress))
            readings |= {"rate_now": now, "lowest_rate": min(rate.values), "highest_rate": max(rate.values)}
        return {key: float(x) for key, x in readings.items()} if np.isfinite(directions).all() else {}

    def notes(self, steps: int) -> list[str]:
        notes = [*self.learner.notes, *self.assumed]
        if self.start.afresh:
            notes = ["Each fork starts afresh, with new networks, optimiser and normaliser.", *self.assumed]
        for key in self.learner.schedules:
            how = (
                "The run has steps left, so it goes on from where it is"
                if self.learner.schedule_span(steps) == self.learner.progress
                else "The run has too few steps left, so it starts again, as in load(...).learn(...)"
            )
            how = "It spans the fork" if self.start.afresh else how
            notes.append(f"Unchanged, {key} is {self.now(key, steps)}. {how}.")
        if self.learner.settings.get("anneal_lr"):
            notes.append("Each fork anneals its learning rate to 0 over its own steps, as a new run would.")
        if self.task_step is None:
            notes.append(
                "Each change's time is for a task as quick as CartPole; a slower one has it nearer 1."
            )
        return notes


def _library_name(algo: str, key: str) -> str:
    return CLEANRL_NAMES.get(key, key) if algo == "CleanRL" else key


def _in_library_terms(algo: str, change: Change, base: str | None = None) -> dict[str, Any]:
    """The library's own settings, checked; and as `estimator`, one name for all that it has no setting for.

    `base` is the name that all forks have. Loose keys, such as folds=4, change it, and a new name takes over
    its capg.
    """
    kind, settings = ALGORITHMS[algo], dict(change)
    named = label(settings.pop("estimator")).replace(" ", "").split(",") if "estimator" in settings else []
    loose = [text_of({key: settings.pop(key)}) for key in KEYS if key in settings and key != "gae_lambda"]
    shared = base.split(",") if base else []
    parts: list[str] = []
    given: set[str] = set()
    for part in named + loose:
        keys = read_name(part, TrainConfig).keys
        given |= keys.keys()
        if "=" in part and keys.keys() & LIBRARY_KEYS.keys():
            [(key, value)] = keys.items()
            settings = change_of([settings, {_library_name(algo, LIBRARY_KEYS[key]): value}])
        elif keys == {"capg": True}:
            parts.append("capg")
        elif keys != {"capg": False} or "capg" in shared:
            parts.append(part)
    settings = {key: checked(kind, key, x) for key, x in named_fields(kind, settings).items()}
    if not parts:
        return settings
    kept = [part for part in shared if not read_name(part, TrainConfig).keys.keys() & given]
    name = [*parts, *(part for part in kept if part == "capg")] if named else [*kept, *parts]
    return settings | {"estimator": ",".join(name)}


def _assumed(
    name: str, algo: str, policy: MLPPolicy, missing: Sequence[str], n_envs: int | None
) -> dict[str, Any]:
    """The defaults for the settings that an agent lacks. Those that cannot be assumed are asked for."""
    kind = ALGORITHMS[algo]
    if algo != "CleanRL":
        if missing:
            raise UsageError(
                f"{name} holds {' and '.join(missing)} as a function, which varkit does not run. Give the "
                f"value to go on with, as in `settings='{missing[0]}={getattr(kind, missing[0])}'`; or "
                f"give the live model from {algo}.load, which has the whole schedule"
            )
        return {}
    script = "ppo_continuous_action.py" if policy.log_std.size else "ppo.py"
    usual = change_of(CLEANRL_SCRIPTS[script])
    unknown = missing if n_envs else ["num_envs", *missing]
    asked = {key: usual[key] for key in unknown if key in usual}
    if asked:
        raise UsageError(
            f"{name} does not say how it was trained. Give {', '.join(asked)} with `settings=`; for the "
            f"defaults of {script} that is `settings='{text_of(asked)}'`"
        )
    return {key: getattr(kind, key) for key in missing}
