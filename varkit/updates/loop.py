"""The training loop. Each iterate holds all that the next one depends on."""

from collections.abc import Iterator
from dataclasses import dataclass, field, replace
from math import ceil
from time import perf_counter

import numpy as np

from varkit.config.settings import TrainConfig
from varkit.core.errors import RunError, UsageError
from varkit.core.memory import require_memory
from varkit.core.seeding import stream
from varkit.episodes.rollout import collect
from varkit.estimators import Batch, Estimator, needs_of
from varkit.networks import Network
from varkit.policies import MLPPolicy, family_of
from varkit.policies.catalog import first_outputs
from varkit.simulators import Simulator
from varkit.simulators.protocol import baseline_horizon
from varkit.simulators.spaces import bounds_of
from varkit.updates.normalizing import moments, normalizer_from, renormalized
from varkit.updates.protocol import RuleState, UpdateRule
from varkit.updates.trust_region import OUTCOMES

PILOT_EPISODES = 8
PARAMETER_BYTES = 100
"""About what an update holds for each parameter."""

RECORDS = {
    "episode_return": ("mean undiscounted return of the batch", "reward"),
    "episode_return_se": ("standard error of the batch's mean return", "reward"),
    "episode_length": ("mean episode length", "steps"),
    "episodes": ("episodes in the batch", "1"),
    "sampled_steps": ("steps in the batch", "steps"),
    "steps": ("training steps so far", "steps"),
    "kl": ("realised mean KL divergence of the update", "nat"),
    "line_search": ("outcome of the line search (the worst of the folds')", "1"),
    "line_search_trials": ("line-search trials (the mean of the folds')", "1"),
    "fold_kl": ("mean KL divergence of the folds' own steps", "nat"),
    "fold_cosine": ("mean Fisher cosine between the folds' steps", "1"),
    "explained_variance": ("held-out explained variance of the state baseline", "1"),
    "sample_seconds": ("time to sample", "s"),
    "fit_seconds": ("time to fit the baselines", "s"),
    "update_seconds": ("time to update the policy", "s"),
}
"""What each iteration records: long name and units."""


@dataclass(frozen=True, eq=False)
class Iterate:
    """The state of a run after `iteration` updates."""

    iteration: int
    steps: int
    policy: MLPPolicy
    previous_policy: MLPPolicy | None
    estimator: Estimator
    episode_length: float
    """The last batch's mean, which sets the number of episodes in the next."""
    observation_sums: np.ndarray
    rule_state: RuleState = field(default_factory=dict)


def batch_episodes(config: TrainConfig, episode_length: float, estimator: Estimator) -> int:
    """Fixed before sampling: were one episode's length to decide how many others exist, folds would leak."""
    needs = needs_of(estimator)
    folds = 1 if config.same_batch else config.folds
    return replace(needs, episodes=max(needs.episodes, folds * needs.group_size)).enough(
        config.batch_steps / episode_length
    )


def sample_batch(
    config: TrainConfig, simulator: Simulator, current: Iterate, rng: np.random.Generator, threads: int = 1
) -> Batch:
    """The batch that the iterate's estimator takes."""
    policy, length, size = current.policy, current.episode_length, needs_of(current.estimator).group_size
    data = collect(simulator, policy, batch_episodes(config, length, current.estimator), rng, group_size=size)
    horizon, bounds = baseline_horizon(simulator, length), bounds_of(simulator.action_space)
    return Batch(data, policy, config.gamma, horizon, threads, bounds, size)


def _require_room(config: TrainConfig, simulator: Simulator, first: Iterate) -> None:
    """Where the user has set the batch's size, it must hold the episodes that the estimator needs."""
    length = first.episode_length
    episodes, fewest = ceil(config.batch_steps / length), batch_episodes(config, np.inf, first.estimator)
    if episodes < fewest and "batch_steps" in config.given and needs_of(first.estimator).group_size == 1:
        raise UsageError(
            f"K = {fewest} folds need at least {fewest} episodes, but a batch of {config.batch_steps} steps "
            f"holds {episodes} on {simulator.name}: lower folds, or raise batch_steps to "
            f"{ceil(fewest * length)}"
        )
    # A few copies of each step's observation and of the policy's outputs.
    outputs = first.policy.network.sizes[-1] + first.policy.log_std.size
    step = 24 * simulator.observation_size + 64 * outputs + 200
    require_memory(
        max(config.batch_steps, fewest * length), "steps in a batch", step, advice="Lower `batch_steps=`"
    )


def first_std(config: TrainConfig, size: int) -> float:
    """Noise of 1 in each of many joints is a stumble. With few, less of it settles on the first gait."""
    return config.initial_std or (0.85 if size <= 3 else 1.2 / size**0.5)


def first_iterate(config: TrainConfig, simulator: Simulator, estimator: Estimator) -> Iterate:
    """A new policy. A few pilot episodes give its mean episode length and its first normaliser."""
    family = family_of(simulator.action_space, config.family)
    bias, constants = first_outputs(family, config.family, first_std(config, family.size))
    network = Network.tanh(
        simulator.observation_size, config.policy_sizes, len(bias), config.linear_last_layer
    )
    require_memory(network.spans[-1].stop, "parameters", PARAMETER_BYTES, advice="Lower `policy_sizes=`")
    # rllab starts its output layer at full size; a small one starts nearer to the uniform policy.
    parameters = network.initial(stream(config.seed, "policy"), 1.0 if config.preset == "paper" else 0.01)
    parameters[-len(bias) :] += bias
    policy = MLPPolicy(network, family, np.concatenate([parameters, constants], dtype=np.float32))
    pilot = collect(simulator, policy, PILOT_EPISODES, stream(config.seed, "pilot"))
    length, sums = float(pilot.lengths.mean()), moments(pilot.observations)
    if config.normalize_observations:
        policy = replace(policy, normalizer=normalizer_from(sums))
    first = Iterate(0, len(pilot), policy, None, estimator, length, sums)
    _require_room(config, simulator, first)
    return first


def iterates(
    config: TrainConfig, rule: UpdateRule, simulator: Simulator, current: Iterate, threads: int
) -> Iterator[tuple[Iterate, dict[str, float]]]:
    """Each iterate after `current`, up to `config.iterations`, with its `RECORDS`."""
    for iteration in range(current.iteration + 1, config.iterations + 1):
        try:
            current, record = _iterate(config, rule, simulator, current, threads)
        except RunError as error:
            raise RunError(f"iteration {iteration}: {error}") from error
        yield current, record


def _iterate(
    config: TrainConfig, rule: UpdateRule, simulator: Simulator, last: Iterate, threads: int
) -> tuple[Iterate, dict[str, float]]:
    iteration, started = last.iteration + 1, perf_counter()
    batch = sample_batch(config, simulator, last, stream(config.seed, "batch", iteration), threads)
    data, episodes, sampled = batch.trajectories, len(batch.trajectories.lengths), perf_counter()
    weights, estimator = last.estimator.weigh(batch, stream(config.seed, "fit", iteration))
    fitted = perf_counter()
    update = rule.update(
        last.policy, batch, weights, last.rule_state, stream(config.seed, "update", iteration)
    )
    policy, sums = last.policy.with_parameters(update.parameters), last.observation_sums
    if config.normalize_observations:
        sums = sums + moments(data.observations)
        if not np.array_equal(policy.parameters, last.policy.parameters):
            policy = renormalized(policy, normalizer_from(sums))

    returns, spread = data.episode_returns.reshape(batch.groups, -1).mean(axis=1), batch.returns.var()
    explained = (
        np.nan
        if weights.values is None or not spread
        else 1 - (batch.returns - weights.values).var() / spread
    )
    steps, length = last.steps + len(data), len(data) / episodes
    record = {
        "episode_return": returns.mean(),
        "episode_return_se": returns.std(ddof=1) / np.sqrt(len(returns)) if len(returns) > 1 else np.nan,
        "episode_length": length,
        "episodes": episodes,
        "sampled_steps": len(data),
        "steps": steps,
        "kl": update.kl,
        "line_search": OUTCOMES.index(update.outcome),
        "line_search_trials": update.trials,
        "fold_kl": update.fold_kl,
        "fold_cosine": update.fold_cosine,
        "explained_variance": explained,
        "sample_seconds": sampled - started,
        "fit_seconds": fitted - sampled,
        "update_seconds": perf_counter() - fitted,
    }
    return Iterate(iteration, steps, policy, last.policy, estimator, length, sums, update.state), record
