"""Training as a varkit run does: on streams, or on batches of whole episodes."""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, field, replace
from math import ceil
from typing import NamedTuple

import numpy as np

from varkit.config.settings import TrainConfig
from varkit.core.errors import Collapsed, Diverged, RunError, UsageError
from varkit.core.memory import require_memory
from varkit.core.seeding import named_rng
from varkit.episodes.playing import Play, Player, Position, block_of
from varkit.episodes.rollout import Order, collect, collect_together
from varkit.episodes.streams import Batching
from varkit.estimators import Batch, Estimator, PolicyGradient, Weights, needs_of
from varkit.estimators.catalog import has_critic
from varkit.estimators.protocol import require_bootstraps
from varkit.networks import Network
from varkit.optimizers import Moments
from varkit.policies import MLPPolicy, family_of
from varkit.policies.catalog import first_outputs
from varkit.simulators import Simulator
from varkit.simulators.protocol import baseline_horizon
from varkit.simulators.spaces import bounds_of
from varkit.updates.loop import Fork, Iteration, Log, Rollout, Trained, learn
from varkit.updates.normalizing import Running, normalizer_of, renormalized
from varkit.updates.settings import OPTIMIZERS, run_settings
from varkit.updates.stack import Generators, Samples, Stack
from varkit.updates.trust_region import OUTCOMES

PILOT_EPISODES = 8
LAG = 0.05
"""The share of a run that an episode of its streams may last, and still tell the present policy's return."""
PARAMETER_BYTES = 100
"""About what an update holds for each parameter."""

RECORDS = {
    "episode_return": ("mean undiscounted return", "reward"),
    "episode_return_se": ("standard error of the batch's mean return", "reward"),
    "episode_length": ("mean episode length", "steps"),
    "episodes": ("episodes that gave the return", "1"),
    "sampled_steps": ("steps in the batch", "steps"),
    "steps": ("training steps so far", "steps"),
    "kl": ("realised mean KL divergence of the update", "nat"),
    "line_search": ("outcome of the line search (the worst of the folds')", "1"),
    "line_search_trials": ("line-search tries (the mean of the folds')", "1"),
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
    """The state of a run after `iteration` updates. It holds all that the next one depends on."""

    iteration: int
    steps: int
    policy: MLPPolicy
    previous_policy: MLPPolicy | None
    estimator: PolicyGradient
    episode_length: float
    """The last batch's mean, which sets the number of whole episodes in the next."""
    observations: Running
    """Of all that the run has seen."""
    moments: Moments = field(default_factory=dict)
    """The optimiser's, once it has taken a step."""
    episode_return: float = np.nan
    """Like the length, it is carried over a batch of streams in which no episode ends."""
    position: Position | None = None
    """Of its streams, once they have begun."""
    test_steps: int = 0
    """Of the episodes that only measured the return."""


class _Sampled(NamedTuple):
    """A batch, and the episodes that ended in it."""

    batch: Batch
    returns: np.ndarray
    """Of each independent episode, or group."""
    lengths: np.ndarray

    @classmethod
    def of_episodes(cls, batch: Batch) -> "_Sampled":
        data = batch.trajectories
        return cls(batch, data.episode_returns.reshape(batch.groups, -1).mean(axis=1), data.lengths)


def stream_steps(config: TrainConfig) -> int:
    """What each stream adds to a batch."""
    assert config.streams
    return ceil(config.batch_steps / config.streams)


def batching_of_run(config: TrainConfig) -> Batching:
    return Batching(config.streams, stream_steps(config), centred=config.standardize, staggered=True)


def batch_episodes(config: TrainConfig, episode_length: float, estimator: Estimator) -> int:
    """Fixed before sampling: were one episode's length to decide how many others exist, folds would leak."""
    needs = needs_of(estimator)
    folds = 1 if config.same_batch else config.folds
    needs = replace(needs, episodes=max(needs.episodes, folds * needs.group_size))
    return needs.enough(config.batch_steps / episode_length)


def sample_batches(
    simulator: Simulator, runs: Sequence[tuple[TrainConfig, Iterate]], rngs: Generators, threads: int = 1
) -> list[Batch]:
    """Whole episodes for each run, side by side. Their estimators must take groups of one size."""
    group_size, orders = needs_of(runs[0][1].estimator).group_size, []
    for (config, last), rng in zip(runs, rngs, strict=True):
        orders.append(Order(last.policy, batch_episodes(config, last.episode_length, last.estimator), rng))
    batches, bounds = [], bounds_of(simulator.action_space)
    for (config, last), data in zip(runs, collect_together(simulator, orders, group_size), strict=True):
        horizon = baseline_horizon(simulator, last.episode_length)
        batches.append(Batch(data, last.policy, config.gamma, horizon, threads, bounds, group_size))
    return batches


def require_streamable(streams: int, estimator: PolicyGradient) -> None:
    needs = needs_of(estimator)
    if needs.group_size > 1 or not has_critic(estimator):
        raise UsageError(
            "this estimator needs whole episodes, since it compares them or has no critic to value what "
            "follows a cut: set streams = 0"
        )
    if needs.episodes > streams:
        raise UsageError(
            f"K = {needs.episodes} folds need at least as many streams, and there are {streams}: lower "
            "folds, or raise streams"
        )


def _require_room(config: TrainConfig, simulator: Simulator, first: Iterate) -> None:
    """Where the user has set the batch's size, it must hold the episodes that the estimator needs."""
    length = first.episode_length
    episodes, fewest = ceil(config.batch_steps / length), batch_episodes(config, np.inf, first.estimator)
    if config.streams:
        require_streamable(config.streams, first.estimator)
        if config.streams > simulator.capacity:
            raise UsageError(f"{simulator.name} can run {simulator.capacity} streams, not {config.streams}")
        if config.streams > config.batch_steps:
            raise UsageError(
                f"a batch of {config.batch_steps} steps cannot come from {config.streams} streams"
            )
        if own := first.estimator.own:
            require_bootstraps(
                own, *sample_batches(simulator, [(config, first)], [named_rng(config.seed, "cuts")])
            )
        fewest = 0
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
    return config.initial_std or (0.85 if size <= 3 else config.initial_noise / size**0.5)


def first_iterate(config: TrainConfig, simulator: Simulator, estimator: PolicyGradient) -> Iterate:
    """A new policy. A few pilot episodes give its mean episode length and its first normaliser."""
    family = family_of(simulator.action_space, config.family)
    bias, constants = first_outputs(family, config.family, first_std(config, family.size))
    network = Network.tanh(
        simulator.observation_size, config.policy_sizes, len(bias), config.linear_last_layer
    )
    require_memory(network.spans[-1].stop, "parameters", PARAMETER_BYTES, advice="Lower `policy_sizes=`")
    # rllab starts its output layer at full size; a small one starts nearer to the uniform policy.
    parameters = network.initial(named_rng(config.seed, "policy"), 1.0 if config.preset == "paper" else 0.01)
    parameters[-len(bias) :] += bias
    policy = MLPPolicy(network, family, np.concatenate([parameters, constants], dtype=np.float32))
    pilot = collect(simulator, policy, PILOT_EPISODES, named_rng(config.seed, "pilot"))
    length, seen = float(pilot.lengths.mean()), Running.of(pilot.observations)
    if config.normalize_observations:
        policy = replace(policy, normalizer=normalizer_of(seen))
    first = Iterate(0, len(pilot), policy, None, estimator, length, seen)
    first = replace(first, episode_return=float(pilot.episode_returns.mean()))
    _require_room(config, simulator, first)
    return first


def iterates(
    config: TrainConfig,
    simulator: Simulator,
    start: Iterate,
    threads: int = 1,
    spread: Callable[[Player], Play] | None = None,
    spare: Callable[[], Simulator] | None = None,
) -> Iterator[tuple[Iterate, dict[str, float]]]:
    """Each iterate after `start`, up to `config.iterations`, with its `RECORDS`.

    `spread` may have other processes share the streams. `spare` gives another simulator, on which to measure
    the return where the streams' episodes are too old to tell it.
    """
    collector = RunCollector(simulator, [(config, start)], threads=threads, spread=spread)
    [run] = collector.runs
    try:
        for _ in learn(collector):
            if run.fault:
                break
            if spare and (length := _lagging_length(config, run.last)):
                _test(run, spare(), length)
            yield run.last, run.record
        if run.fault:
            raise run.fault
    except RunError as error:
        raise type(error)(f"iteration {run.last.iteration + 1}: {error}") from error


@dataclass(eq=False, kw_only=True)
class _Run(Fork):
    config: TrainConfig
    last: Iterate
    record: dict[str, float] = field(default_factory=dict)
    """Of the iteration that gave `last`."""
    sampled: _Sampled | None = None
    """The batch that it is learning from."""
    out_of_steps: bool = False


class RunCollector:
    """A `Collector` for a run or its forks, each of which is a stack of its own.

    Forks on whole episodes share the simulator's steps. A fork on streams must be the only one.
    With `steps`, a fork ends at the last update whose batch lies within so many steps.
    """

    def __init__(
        self,
        simulator: Simulator,
        starts: Sequence[tuple[TrainConfig, Iterate]],
        steps: int | None = None,
        threads: int = 1,
        spread: Callable[[Player], Play] | None = None,
    ) -> None:
        self.player = Player(simulator, block_of(starts[0][0].streams or 1))
        self.play = spread(self.player) if spread else self.player
        self.simulator, self.steps, self.threads = simulator, steps, threads
        self.runs = [
            _Run(config.seed, start.estimator, Log(steps or 0), start.iteration, config=config, last=start)
            for config, start in starts
        ]

    def __iter__(self) -> Iterator[Rollout]:
        while going := [run for run in self.runs if self._goes_on(run)]:
            sizes = [needs_of(run.last.estimator).group_size for run in going]
            for size in sorted(set(sizes)):
                alike = [run for run, own in zip(going, sizes, strict=True) if own == size]
                for run, sampled in self._sample(alike):
                    run.sampled = sampled
                    yield self._rollout(run, sampled.batch)

    def _goes_on(self, run: _Run) -> bool:
        last = run.last
        if run.fault or run.out_of_steps or last.iteration >= run.config.iterations:
            return False
        if self.steps is None:
            return True
        if run.config.streams:
            return last.steps + run.config.streams * stream_steps(run.config) <= self.steps
        expected = batch_episodes(run.config, last.episode_length, last.estimator) * last.episode_length
        return last.steps + expected / 2 < self.steps

    def _sample(self, runs: list[_Run]) -> list[tuple[_Run, _Sampled]]:
        """Without the runs whose policies turn out to have diverged."""
        rngs = [named_rng(run.seed, "batch", run.updates + 1) for run in runs]
        try:
            if runs[0].config.streams:
                [run] = self.runs
                return [(run, self._streams(run, rngs[0]))]
            batches = sample_batches(self.simulator, [(x.config, x.last) for x in runs], rngs, self.threads)
        except (Diverged, Collapsed) as error:
            if len(runs) > 1:  # Sampled alone, each shows whether it is to blame.
                return [pair for run in runs for pair in self._sample([run])]
            runs[0].fault = error
            return []
        return list(zip(runs, map(_Sampled.of_episodes, batches), strict=True))

    def _streams(self, run: _Run, rng: np.random.Generator) -> _Sampled:
        config, last, simulator = run.config, run.last, self.simulator
        assert config.streams
        if (position := last.position) is None:
            start = named_rng(run.seed, "run-in")
            position, steps = self.player.run_in(last.policy, config.streams, last.episode_length, start)
            # A fork's steps are those that it learns from, as on whole episodes.
            run.last = replace(last, position=position, steps=last.steps + (0 if self.steps else steps))
        noise = last.policy.family.noise(rng, stream_steps(config), config.streams)
        data, finished = self.play(position, last.policy, noise)
        horizon, bounds = baseline_horizon(simulator, last.episode_length), bounds_of(simulator.action_space)
        _, returns, lengths = np.reshape(finished, (-1, 3)).T
        return _Sampled(
            Batch(data, last.policy, config.gamma, horizon, self.threads, bounds), returns, lengths
        )

    def _rollout(self, run: _Run, batch: Batch) -> Rollout:
        policy, data = run.last.policy, batch.trajectories
        settings, optimizer = run_settings(run.config, run.updates), OPTIMIZERS.get(run.config.algo)
        moments = (run.last.moments or optimizer.start(len(policy.parameters))) if optimizer else {}
        stack = Stack.of(1, policy, optimizer, moments, threads=self.threads)
        folds = batch.folds(settings.trust_region.folds) if settings.trust_region else ()
        inputs = policy.inputs(data.observations)
        samples = Samples(inputs[None], data.actions[None], np.zeros((1, len(data))), folds=folds)
        rng = named_rng(run.seed, "update", run.updates + 1)
        return Rollout([run], stack, [settings], [rng], samples, lambda _: batch, slice(None))

    def updated(self, iteration: Iteration) -> None:
        [run] = iteration.rollout.forks
        assert isinstance(run, _Run) and run.sampled
        if run.fault:
            return
        following = _next_iterate(run, iteration.rollout.stack, run.sampled)
        record = _record(iteration, run.sampled, run.last, following)
        if self.steps is not None:
            run.log.episode(following.steps, record["episode_return"], record["episode_length"])
            if following.steps > self.steps:
                run.out_of_steps = True
                return
            run.log.update(record["kl"], np.nan, 1 - record["explained_variance"])
        run.last, run.record = following, record

    def trained(self) -> list[Trained]:
        return [Trained(run.last.policy, run.log, run.fault is not None) for run in self.runs]


def _lagging_length(config: TrainConfig, last: Iterate) -> float:
    """The length of the streams' episodes, if they outlast both a batch and `LAG` of the run. Otherwise 0.

    Their returns are then those of much earlier policies, and leave out the episodes that have yet to fail.
    """
    if last.position is None:
        return 0
    length = max(last.episode_length, *map(len, last.position.actions))
    return length if length > stream_steps(config) * max(1, LAG * config.iterations) else 0


def _test(run: _Run, simulator: Simulator, length: float) -> None:
    """Records whole episodes of the policy that gave the batch. Nothing learns from them."""
    assert run.last.previous_policy
    count, rng = max(2, ceil(run.config.batch_steps / length)), named_rng(run.seed, "test", run.updates)
    data = collect(simulator, run.last.previous_policy, count, rng)
    run.record |= _episode_record(data.episode_returns, data.lengths)
    run.last = replace(run.last, test_steps=run.last.test_steps + len(data))


def _episode_record(returns: np.ndarray, lengths: np.ndarray) -> dict[str, float]:
    record = {"episodes": len(lengths), "episode_return_se": np.nan}
    if len(returns):
        record |= {"episode_return": returns.mean(), "episode_length": lengths.mean()}
    if len(returns) > 1:
        record["episode_return_se"] = returns.std(ddof=1) / np.sqrt(len(returns))
    return record


def _next_iterate(run: _Run, stack: Stack, sampled: _Sampled) -> Iterate:
    last, data, any_ended = run.last, sampled.batch.trajectories, len(sampled.returns) > 0
    policy, seen = last.policy.with_parameters(stack.actors[0]), last.observations
    if run.config.normalize_observations:
        seen = seen.added(data.observations)
        if not np.array_equal(policy.parameters, last.policy.parameters):
            policy = renormalized(policy, normalizer_of(seen))
    assert run.estimator is not None
    return Iterate(
        iteration=run.updates,
        steps=last.steps + len(data),
        policy=policy,
        previous_policy=last.policy,
        estimator=run.estimator,
        episode_length=float(sampled.lengths.mean()) if any_ended else last.episode_length,
        observations=seen,
        moments={name: x[0] for name, x in stack.moments.items()},
        episode_return=float(sampled.returns.mean()) if any_ended else last.episode_return,
        position=last.position.after(data) if last.position else None,
        test_steps=last.test_steps,
    )


def _record(iteration: Iteration, sampled: _Sampled, last: Iterate, following: Iterate) -> dict[str, float]:
    (batch, returns, lengths), [update], [weights] = sampled, iteration.updates, iteration.weights
    data, kl, old = batch.trajectories, update.kl, last.policy
    if kl is None:
        new = old.with_parameters(iteration.rollout.stack.actors[0])
        kl = float(old.family.kl(old.outputs(data.observations), new.outputs(data.observations)).mean())
    return {
        "episode_return": following.episode_return,
        "episode_length": following.episode_length,
        **_episode_record(returns, lengths),
        "sampled_steps": len(data),
        "steps": following.steps,
        "kl": kl,
        "line_search": OUTCOMES.index(update.outcome),
        "line_search_trials": update.tries,
        "fold_kl": update.fold_kl,
        "fold_cosine": update.fold_cosine,
        "explained_variance": _explained_variance(last.estimator.bootstrapped(batch), weights),
        **dict(zip(("sample_seconds", "fit_seconds", "update_seconds"), iteration.seconds, strict=True)),
    }


def _explained_variance(batch: Batch, weights: Weights | None) -> float:
    if weights is None or weights.values is None or not batch.returns.var():
        return np.nan
    return 1 - (batch.returns - weights.values).var() / batch.returns.var()
