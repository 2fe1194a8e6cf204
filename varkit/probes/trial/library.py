"""Forks that Stable-Baselines3 trains itself, one at a time: for a live model that varkit cannot stack."""

from collections.abc import Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, replace
from typing import Any, cast

import numpy as np
from gymnasium import spaces

from varkit.agents.agent import Agent
from varkit.agents.learners import live_settings
from varkit.agents.library import Library, LibraryPolicy, resize_buffer
from varkit.config.changes import Change
from varkit.config.probes import TrialConfig
from varkit.core.errors import RunError, UsageError
from varkit.core.importing import fault_of
from varkit.episodes.rollout import LARGEST
from varkit.probes.trial.forkers import StreamForker
from varkit.probes.trial.starts import KEYS, Start
from varkit.simulators import Simulator
from varkit.simulators.general.generators import seeded_globals
from varkit.updates.learner import Learner, Unforkable
from varkit.updates.loop import Log, Trained
from varkit.updates.streams import LOGGED_UPDATES

LOGGED_STEPS = 1024
"""The most steps of a batch on which its update is measured."""
FURTHER_INPUTS = ("action_masks", "lstm_states", "episode_starts")


@dataclass(frozen=True, eq=False)
class LibraryForker(StreamForker):
    """It reads and checks settings as `StreamForker` does. Its learner holds those, and no networks."""

    policy: LibraryPolicy  # type: ignore[assignment]

    @classmethod
    def of_library(cls, agent: Agent, library: Library, config: TrialConfig) -> "StreamForker":
        assert isinstance(agent.learner, Unforkable) and agent.origin
        model = library.load()
        own, scaler = live_settings(model), agent.origin.scaler
        learner = Learner(own.algo, own.settings, model.n_envs, cast(Any, None), np.empty(0), own.optimizer)
        learner = replace(learner, schedules=own.schedules, progress=own.progress, scaler=scaler)
        learner = replace(learner, held=own.held, notes=own.notes)
        return cls.of(agent.left_to_library(agent.learner.reason), learner, config)

    def checked(self, change: Change) -> Change:
        if refused := change.keys() & {"log_std", "rescale_actions"}:
            raise UsageError(f"the library trains this model's forks, so they cannot change {min(refused)}")
        if "norm_obs" in change and not self.start.afresh:
            raise UsageError("the library trains this model's forks, so norm_obs needs `afresh=`")
        change = super().checked(change)
        if "estimator" in {*change, *self.given}:
            raise UsageError("the library trains this model's forks, so only its own settings can change")
        return change

    @property
    def products(self) -> int:
        return self.policy.library.products

    def readings(self, simulator: Simulator, steps: int) -> Mapping[str, float]:
        return {}

    def _require_usable(self, name: str, settings: Any) -> None:
        """No estimator is, which `checked` says."""

    def side_by_side(self, simulator: Simulator) -> int:
        return 1

    def train(self, simulator: Simulator, forks: Sequence[tuple[Change, int]], steps: int) -> list[Trained]:
        return [self._train(simulator, {**self.given, **change}, seed, steps) for change, seed in forks]

    def _train(self, simulator: Simulator, change: Change, seed: int, steps: int) -> Trained:
        start, log = self.policy, Log(steps)
        with start.library.running(start.spec, simulator, seed, self._streams) as (model, envs):
            _apply(model, {key: x for key, x in change.items() if key not in KEYS})
            _begin(model, self.start, change)
            spread = _learn(model, log, steps, *self.learner.schedule_span(steps))
            policy: Any = start
            if spread is not None:
                policy = replace(start, library=Library.of(model), spread=spread)
        ends = (
            zip(np.cumsum(x.episode_lengths), x.episode_returns, x.episode_lengths, strict=True) for x in envs
        )
        for time, total, length in sorted(episode for stream in ends for episode in stream):
            log.episode(time * len(envs), total, length)
        return Trained(policy, log, diverged=spread is None)

    def notes(self, steps: int) -> list[str]:
        how = (
            f"{self.policy.library.kind.__name__} itself trained the forks, in new copies of the environment "
            "and without your callbacks."
        )
        return [how, *super().notes(steps)]


def _apply(model: Any, change: Change) -> None:
    """As `load(path, env, **change)` would, but on the model as it is."""
    from stable_baselines3.common.utils import FloatSchedule

    for key, value in change.items():
        is_function = key.startswith("clip_range") and value is not None
        setattr(model, key, FloatSchedule(value) if is_function else value)
        if key in ("gamma", "gae_lambda"):
            setattr(model.rollout_buffer, key, value)
    if "learning_rate" in change:
        model._setup_lr_schedule()
    resize_buffer(model)


def _begin(model: Any, start: Start, change: Change) -> None:
    """Gives it any new normaliser and new networks, as the code to paste does."""
    from stable_baselines3.common.vec_env import VecNormalize

    from varkit.wrappers import absorb_norm_reward

    if change.keys() & KEYS and model.get_vec_normalize_env() is None:
        model.set_env(VecNormalize(model.env, norm_obs="norm_obs" in change, norm_reward=False))
    if env := model.get_vec_normalize_env():
        env.norm_obs, env.norm_reward = (
            env.norm_obs or "norm_obs" in change,
            env.norm_reward or "norm_reward" in change,
        )
        if start.afresh:
            new = VecNormalize(env.venv, norm_obs=env.norm_obs, norm_obs_keys=env.norm_obs_keys)
            env.obs_rms, env.ret_rms, env.training = vars(new).get("obs_rms"), new.ret_rms, True
        elif "norm_reward" in change and start.returns:
            env.ret_rms.mean, env.ret_rms.var, env.ret_rms.count = start.returns
            absorb_norm_reward(model)
    if start.afresh:
        options = model.policy_kwargs | ({"use_sde": True} if model.use_sde else {})
        model.policy = model.policy_class(
            model.observation_space, model.action_space, model.lr_schedule, **options
        )


def _learn(model: Any, log: Log, steps: int, done: int, planned: int) -> float | None:
    """Train for `steps`, from that point of its schedules. Gives its last spread, or None if it diverges."""
    train, batch, spread = model.train, model.n_steps * model.n_envs, np.nan
    every = max(1, steps // batch // LOGGED_UPDATES)

    def train_and_log() -> None:
        nonlocal spread
        train()
        if (done + steps - model.num_timesteps) // batch % every == 0:
            with suppress(Exception), seeded_globals(0):  # A subclass may lay out its batch in any way.
                *figures, spread = _last_update(model)
                log.update(*figures)

    def is_moderate() -> bool:
        return all(x.abs().max() < LARGEST for x in model.policy.parameters() if x.numel())

    model.num_timesteps, model.train = done, train_and_log
    try:
        model.learn(
            planned - done, callback=lambda *_: model.num_timesteps <= done + steps, reset_num_timesteps=False
        )
    except Exception as error:  # The user's own code runs here, and torch refuses a NaN or a spread of 0.
        if is_moderate() and "to satisfy the constraint" not in str(error):
            raise RunError(f"{type(model).__name__} fails in a fork: {fault_of(error)}") from error
        return None
    model.train = train
    return spread if is_moderate() else None


def _last_update(model: Any) -> tuple[float, float, float, float]:
    """Its KL divergence, clipped fraction and critic's error, and the spread that it leaves.

    The library logs a KL from before its steps.
    """
    import torch

    buffer = model.rollout_buffer
    batch = next(buffer.get(min(LOGGED_STEPS, buffer.buffer_size * buffer.n_envs)))
    more = {key: getattr(batch, key) for key in FURTHER_INPUTS if hasattr(batch, key)}
    actions = batch.actions if model.action_space.shape else batch.actions.long().flatten()
    model.policy.set_training_mode(False)
    with torch.no_grad():
        _, log_probs, entropy = model.policy.evaluate_actions(batch.observations, actions, **more)
    rows = batch.mask > 0 if hasattr(batch, "mask") else slice(None)
    change = (log_probs - batch.old_log_prob)[rows].double().numpy()
    spread = float((-log_probs if entropy is None else entropy)[rows].mean())
    if isinstance(model.action_space, spaces.Box):  # That of a Gaussian with this entropy.
        spread = np.exp(spread / model.action_space.low.size - 0.5) / np.sqrt(2 * np.pi)
    clipped = np.nan
    if hasattr(model, "clip_range"):
        clipped = np.mean(np.abs(np.expm1(change)) > model.clip_range(model._current_progress_remaining))
    error = np.var(buffer.returns - buffer.values) / (np.var(buffer.returns) or np.nan)
    return np.mean(np.expm1(change) - change), clipped, error, spread
