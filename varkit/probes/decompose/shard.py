"""One independent piece of a decomposition: episodes, branches from their states, and the sums of both.

Episodes are dealt round a fixed number of groups, and only each group's sums are kept, so memory does
not grow with the budget.
"""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import partial
from typing import Annotated, Any, NamedTuple

import numpy as np

from varkit.core.seeding import stream
from varkit.core.threads import chunks
from varkit.episodes.rollout import collect, revisit
from varkit.episodes.trajectories import Trajectories
from varkit.estimators import Batch
from varkit.policies import Family, Policy, emitted
from varkit.policies.choices import action_count, every_action, has_logits
from varkit.probes import unseen
from varkit.probes.decompose import branching, exploring, nested
from varkit.probes.decompose.models import SIGNALS, Models
from varkit.probes.decompose.screening import draw_rows, screen
from varkit.probes.decompose.sums import CELL, Products, TermSums
from varkit.probes.subject import Subject
from varkit.stats.jackknife import cross_sums
from varkit.stats.sums import Sums

GROUPS = 64
SAMPLED_ACTIONS = 4
MOST_ENUMERATED = 8
RARE_ODDS = 0.3
"""Where discrete actions are sampled, the rare ones together get these odds against the likeliest."""
MOST_SLOTS = 4096
METRIC_FLOATS = 2**23
"""The most entries of J J' held at once. They grow with the square of a policy's outputs."""


class ShardOrder(NamedTuple):
    """What one shard is to do."""

    name: tuple[int, int]
    """Names its random stream."""
    first_episode: int
    episodes: int
    branch_steps: float
    """What its branches should cost."""


@dataclass(frozen=True, eq=False)
class Shard(Sums):
    terms: TermSums
    """Its products are those of the spans alone. The others pair groups across shards, from `gradients`."""
    gradients: Annotated[np.ndarray, "group", "baseline", "signal", "parameter"]
    """The sums of (Y - b) u and of (Y - phi) u."""
    seen: unseen.Seen


def actions_per_state(family: Family) -> int:
    return int(count) if (count := action_count(family)) <= MOST_ENUMERATED else SAMPLED_ACTIONS


def rollout_costs(subject: Subject, batch: Batch) -> np.ndarray:
    """The expected simulator steps of one rollout from each step."""
    data, cuts = batch.trajectories, branching.cut_steps(subject.gamma, subject.horizon)
    return branching.expected_steps(data.steps_left + 1, cuts) + subject.simulator.replays * data.times


def pair_sums(gradients: np.ndarray, steps: np.ndarray) -> Products:
    """From a shard's gradients, and the steps of each group."""
    signal, residual = gradients[:, 0], gradients[:, 1]
    vectors = signal, residual, signal - residual, np.repeat(steps[:, None, None], len(SIGNALS), axis=1)
    own = [np.einsum("gsp,gsp->gs", x, x, dtype=np.float64) for x in vectors]
    return Products(*(cross_sums(x, x) for x in vectors), *own, leading=("group", "signal"))


def in_parts(each: Sequence[Products], before: int = 0, after: int = 0) -> Products:
    """As successive parts, with so many empty ones before and after them."""
    padding = [(0, 0), (0, 0), (before, after)]
    return each[0].map(lambda *x: np.pad(np.stack(x, axis=-1), padding), *each[1:], leading=CELL)


@dataclass(frozen=True, eq=False)
class Sharding:
    """All that the shards of one decomposition share. Calling it with an order runs that shard."""

    subject: Subject
    models: Models
    time_edges: np.ndarray
    streams: int
    seed: int
    critic_shares: np.ndarray
    """(horizon,): what multiplies the agent's critic, as a baseline for the return, at each time step."""
    exploration: exploring.Exploration | None

    def __call__(self, order: ShardOrder) -> Shard:
        rng = stream(self.seed, "shard", *order.name)
        batch, reach, weights = self._episodes(order.episodes, rng)
        data, groups = batch.trajectories, (order.first_episode + np.arange(order.episodes)) % GROUPS
        tally = _Tally(data, groups, self.time_edges, len(batch.policy.blocks))
        signals = self.models.signals(batch)
        states, extras = self._baselines(data.observations, data.times, data.actions)
        residuals = np.array([signals - states, signals - states - extras])
        gradients, products, norms = self._gradients(batch, residuals, reach, weights[data.episodes], tally)
        less_critic = self._less_critic(data, signals)
        branched, forms = self._branches(batch, norms.sum(axis=0), reach, order.branch_steps, tally, rng)

        def total(residual: np.ndarray) -> np.ndarray:
            return tally.of_steps(slice(None), residual[:, None] ** 2 * norms)

        terms = TermSums(
            episodes=tally.of_episodes(np.ones(order.episodes)),
            episode_return=tally.of_episodes(weights * data.episode_returns),
            weight=tally.of_episodes(weights) if self.exploration else None,
            length=tally.of_episodes(weights * data.lengths) if self.exploration else None,
            products=products,
            total_none=total(signals),
            total_state=total(residuals[0]),
            total_action=total(residuals[1]),
            total_critic=None if less_critic is None else total(less_critic),
            steps=tally.of_steps(slice(None), np.broadcast_to(reach, (len(SIGNALS), 1, len(data)))),
            states=branched,
            forms=forms,
        )
        return Shard(terms, gradients, unseen.tally(batch))

    def _episodes(self, count: int, rng: np.random.Generator) -> tuple[Batch, np.ndarray, np.ndarray]:
        """Episodes, the weight of each of their states (n,), and that of each whole episode (E,)."""
        subject, exploration = self.subject, self.exploration
        if exploration is None:
            batch = subject.sample(count, rng)
            return batch, np.ones(len(batch.trajectories)), np.ones(count)
        data = collect(subject.simulator, subject.agent.policy, count, rng, exploration.tilt)
        batch = Batch(data, subject.agent.policy, subject.gamma, subject.horizon, subject.threads)
        return batch, *exploration.weights(batch)

    def _baselines(
        self, observations: np.ndarray, times: np.ndarray, actions: np.ndarray
    ) -> tuple[np.ndarray, np.ndarray]:
        """The state baseline b, and what the action baseline adds to it, each (signals, n)."""
        policy = self.subject.agent.policy
        states = [b.predict(observations, times) for b in self.models.states]
        return np.array(states), np.array(
            [phi.control(policy, observations, times, actions).values for phi in self.models.actions]
        )

    def _less_critic(self, data: Trajectories, signals: np.ndarray) -> np.ndarray | None:
        """GAE has the agent's critic in it already."""
        if (critic := self.subject.agent.critic) is None:
            return None
        values = self.critic_shares[data.times] * critic(data.observations, data.times)
        return np.array([signals[0] - values, signals[1]])

    def _gradients(
        self, batch: Batch, residuals: np.ndarray, reach: np.ndarray, weights: np.ndarray, tally: "_Tally"
    ) -> tuple[np.ndarray, Products, np.ndarray]:
        """The groups' gradients, their products within each span, and each step's weighted w (blocks, n).

        `reach` weighs each step's state, and `weights` what depends on its action and its future too.
        """
        data, agent, products = batch.trajectories, self.subject.agent, []
        norms = np.empty((tally.blocks, len(data)))
        gradients = np.zeros((GROUPS, *residuals.shape[:2], len(agent.policy.parameters)), np.float32)
        for span in range(tally.spans):
            within, counts = np.zeros_like(gradients), np.zeros(GROUPS)
            for group, rows in tally.rows_by_group(span):
                jacobian = agent.policy.linearize(data.observations[rows])
                scores = agent.policy.family.score(jacobian.outputs, data.actions[rows])
                norms[:, rows] = weights[rows] * jacobian.norms(scores)
                within[group], counts[group] = (
                    jacobian.pullback((weights[rows] * residuals[..., rows])[..., None] * scores),
                    reach[rows].sum(),
                )
            # A gradient kept for each span would multiply the memory, so spans pair groups within a shard.
            products.append(pair_sums(within, counts))
            gradients += within
        return gradients, in_parts(products, before=1 + tally.blocks), norms

    def _branches(
        self,
        batch: Batch,
        norms: np.ndarray,
        reach: np.ndarray,
        steps: float,
        tally: "_Tally",
        rng: np.random.Generator,
    ) -> tuple[np.ndarray, nested.Forms]:
        """The number of states that were branched from, and the sums of their forms."""
        slots = actions_per_state(batch.policy.family) * self.streams
        rates = screen(batch, self.models, norms, reach, rng)
        rates *= steps / (slots * rates @ rollout_costs(self.subject, batch))
        rows = draw_rows(rates, rng)
        forms = nested.Forms.full(tally.zeros(), CELL)
        played = replace(batch.trajectories, actions=emitted(batch.policy.family, batch.trajectories.actions))
        snapshots = revisit(self.subject.simulator, played, rows)
        for part in chunks(len(rows), min(self.subject.simulator.capacity, MOST_SLOTS) // slots):
            found = self.at_states(batch, rows[part], snapshots[part], rng)
            forms += found.map(
                partial(tally.of_steps, rows[part], weights=(reach / rates)[rows[part]]), leading=CELL
            )
        return tally.of_steps(rows, np.ones((len(SIGNALS), 1, len(rows)))), forms

    def at_states(
        self, batch: Batch, rows: np.ndarray, snapshots: list[Any], rng: np.random.Generator
    ) -> nested.Forms:
        """At the given steps, by signal, block and state."""
        observations, times = batch.trajectories.observations[rows], batch.trajectories.times[rows]
        outputs = batch.policy.outputs(observations)
        design, actions = _choose_actions(batch.policy.family, outputs, rng)
        n, m = actions.shape[:2]
        parts = chunks(n, max(1, METRIC_FLOATS // (len(batch.policy.blocks) * outputs.shape[1] ** 2)))
        each = [_score_products(batch.policy, observations[part], actions[part]) for part in parts]
        gram, fisher = (np.concatenate(x, axis=1) for x in zip(*each, strict=True))

        depths = branching.draw_depths(n, branching.cut_steps(batch.gamma, batch.horizon), rng)
        signals, ratios = branching.branch(
            self.subject, self.models, snapshots, times, actions, self.streams, depths, rng, self.exploration
        )
        flat = actions.reshape(n * m, *actions.shape[2:])
        states, extras = (
            x.reshape(-1, n, m) for x in self._baselines(observations.repeat(m, 0), times.repeat(m), flat)
        )
        levels = branching.level_weights(depths)
        forms = [
            nested.state_forms(design, gram, fisher, y - b[:, :1, None], ratios, levels, phi)
            for y, b, phi in zip(signals, states, extras, strict=True)
        ]
        return nested.Forms.stack(forms, "signal")


def _score_products(
    policy: Policy, observations: np.ndarray, actions: np.ndarray
) -> tuple[np.ndarray, np.ndarray]:
    """By block: the Gram matrix (n, M, M) of these actions' scores, and E_a |u|^2 (n,)."""
    family, jacobian = policy.family, policy.linearize(observations)
    outputs, metrics, (n, k) = jacobian.outputs[:, None], jacobian.metrics(), jacobian.outputs.shape
    scores = family.score(outputs, actions)
    fisher = family.fisher(outputs, np.broadcast_to(np.eye(k), (n, k, k)))
    return scores @ metrics @ scores.swapaxes(-1, -2), np.einsum("bnij,nij->bn", metrics, fisher)


def _choose_actions(
    family: Family, outputs: np.ndarray, rng: np.random.Generator
) -> tuple[nested.ActionDesign, np.ndarray]:
    if action_count(family) <= MOST_ENUMERATED:
        actions, probabilities = every_action(family, outputs)
        # A masked action has no weight and may be illegal, so the likeliest one runs in its place.
        run = np.where(probabilities > 0, np.arange(len(actions)), probabilities.argmax(axis=1)[:, None])
        return nested.Enumerated(probabilities), actions[run]
    own, noise = outputs[:, None], family.noise(rng, len(outputs), SAMPLED_ACTIONS)
    if not has_logits(family):
        return nested.Sampled(np.ones(noise.shape[:2])), family.sample(own, noise)
    tilted = exploring.raised(family, own, RARE_ODDS)
    actions = family.sample(tilted, noise)
    return nested.Sampled(exploring.ratios(family, own, tilted, actions)), actions


class _Tally:
    """Sums values by group, signal and part."""

    def __init__(self, data: Trajectories, groups: np.ndarray, time_edges: np.ndarray, blocks: int) -> None:
        """`groups` are those of the episodes."""
        self.groups, self.blocks, self.spans = groups, blocks, len(time_edges) - 1
        self.cells = np.digitize(data.times, time_edges[1:-1]) * GROUPS + groups[data.episodes]
        self._order = np.argsort(self.cells, kind="stable")
        self._starts = np.searchsorted(self.cells[self._order], np.arange(self.spans * GROUPS + 1))

    def rows_by_group(self, span: int) -> list[tuple[int, np.ndarray]]:
        starts = self._starts[span * GROUPS :]
        return [
            (g, self._order[starts[g] : starts[g + 1]]) for g in range(GROUPS) if starts[g] < starts[g + 1]
        ]

    def zeros(self) -> np.ndarray:
        return np.zeros((GROUPS, len(SIGNALS), 1 + self.blocks + self.spans))

    def of_steps(
        self, rows: np.ndarray | slice, values: np.ndarray, weights: np.ndarray | None = None
    ) -> np.ndarray:
        """values (signals, blocks, n); or (signals, 1, n) for a count, which is the same in every block."""
        values = values if weights is None else values * weights
        counted = [
            [np.bincount(self.cells[rows], x, self.spans * GROUPS) for x in signal] for signal in values
        ]
        cells = np.reshape(counted, (*values.shape[:2], self.spans, GROUPS)).transpose(3, 0, 1, 2)
        sums = self.zeros()
        sums[..., 0] = cells.sum(axis=(2, 3))
        sums[..., 1 : 1 + self.blocks] = cells.sum(axis=3)
        sums[..., 1 + self.blocks :] = cells.sum(axis=2)
        return sums

    def of_episodes(self, values: np.ndarray) -> np.ndarray:
        sums = self.zeros()
        sums[..., 0] = np.bincount(self.groups, values, GROUPS)[:, None]
        return sums
