"""One independent piece of a decomposition: episodes, branches from their states, and the sums of both.

Episodes are dealt round a fixed number of groups, and only each group's sums are kept, so memory does
not grow with the budget.
"""

from dataclasses import dataclass, replace
from functools import partial
from typing import Annotated, Any, NamedTuple

import numpy as np

from varkit.core.seeding import stream
from varkit.core.threads import chunks
from varkit.episodes.rollout import collect, revisit
from varkit.episodes.trajectories import Trajectories
from varkit.estimators import Batch
from varkit.policies import Family, emitted
from varkit.policies.choices import action_count, every_action, has_logits
from varkit.probes import unseen
from varkit.probes.decompose import branching, exploring, nested
from varkit.probes.decompose.gradients import GroupGradients
from varkit.probes.decompose.models import SIGNALS, Models
from varkit.probes.decompose.scores import score_products
from varkit.probes.decompose.screening import draw_rows, screen
from varkit.probes.decompose.sums import CELL, Products, TermSums
from varkit.probes.decompose.tally import GROUPS, Tally
from varkit.probes.subject import Subject
from varkit.stats.sketch import Sketch
from varkit.stats.sums import Sums

MOST_ENUMERATED = 8
RARE_ODDS = 0.3
"""Where discrete actions are sampled, the rare ones together get these odds against the likeliest."""
MOST_SLOTS = 4096


class Layout(NamedTuple):
    """The rollouts from one state: each of so many actions, under each of so many streams of noise."""

    actions: int
    streams: int

    @property
    def rollouts(self) -> int:
        return self.actions * self.streams


class ShardOrder(NamedTuple):
    """What one shard is to do."""

    name: tuple[int, int]
    """Names its random stream."""
    first_episode: int
    episodes: int
    branch_steps: float
    """What its branches should cost."""
    layout: Layout


@dataclass(frozen=True, eq=False)
class Shard(Sums):
    terms: TermSums
    """Its products are those of the spans alone. The others pair groups across shards, from `gradients`."""
    gradients: Annotated[np.ndarray, "group", "baseline", "signal", "parameter"]
    """The sums of (Y - b) u and of (Y - phi) u, or their sketch."""
    seen: unseen.Seen


def enumerated_actions(family: Family) -> int | None:
    """How many actions there are, if few enough to take each at every state."""
    return int(count) if (count := action_count(family)) <= MOST_ENUMERATED else None


def rollout_costs(subject: Subject, batch: Batch) -> np.ndarray:
    """The expected simulator steps of one rollout from each step."""
    data, cuts = batch.trajectories, branching.cut_steps(subject.gamma, subject.horizon)
    return branching.expected_steps(data.steps_left + 1, cuts) + subject.simulator.replays * data.times


def in_parts(products: Products, before: int = 0, after: int = 0) -> Products:
    """With so many empty parts before and after its own."""
    return products.map(lambda x: np.pad(x, [(0, 0), (0, 0), (before, after)]))


@dataclass(frozen=True, eq=False)
class Sharding:
    """All that the shards of one decomposition share. Calling it with an order runs that shard."""

    subject: Subject
    models: Models
    time_edges: np.ndarray
    seed: int
    critic_shares: np.ndarray
    """(horizon,): what multiplies the agent's critic, as a baseline for the return, at each time step."""
    exploration: exploring.Exploration | None
    sketch: Sketch | None = None

    def __call__(self, order: ShardOrder) -> Shard:
        rng = stream(self.seed, "shard", *order.name)
        batch, reach, weights = self._episodes(order.episodes, rng)
        data, groups = batch.trajectories, (order.first_episode + np.arange(order.episodes)) % GROUPS
        tally = Tally(data, groups, self.time_edges, len(batch.policy.blocks))
        signals = self.models.signals(batch)
        states, extras = self._baselines(data.observations, data.times, data.actions)
        residuals = np.array([signals - states, signals - states - extras])
        # `reach` weighs each step's state, and `weights` what depends on its action and its future too.
        gradients = GroupGradients(batch, tally, weights[data.episodes] * residuals, self.sketch)
        products = in_parts(gradients.measure(reach), before=1 + tally.blocks)
        norms = weights[data.episodes] * gradients.norms
        less_critic = self._less_critic(data, signals)
        branched, forms = self._branches(batch, norms.sum(axis=0), reach, order, tally, rng)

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
        return Shard(terms, gradients.totals, unseen.tally(batch))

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
        return np.array(states), self.models.action_values(policy, observations, times, actions)

    def _less_critic(self, data: Trajectories, signals: np.ndarray) -> np.ndarray | None:
        """GAE has the agent's critic in it already."""
        if (critic := self.subject.agent.critic) is None:
            return None
        values = self.critic_shares[data.times] * critic(data.observations, data.times)
        return np.array([signals[0] - values, signals[1]])

    def _branches(
        self,
        batch: Batch,
        norms: np.ndarray,
        reach: np.ndarray,
        order: ShardOrder,
        tally: Tally,
        rng: np.random.Generator,
    ) -> tuple[np.ndarray, nested.Forms]:
        """The number of states that were branched from, and the sums of their forms."""
        slots = order.layout.rollouts
        rates = screen(batch, self.models, norms, reach, rng)
        rates *= order.branch_steps / (slots * rates @ rollout_costs(self.subject, batch))
        rows = draw_rows(rates, rng)
        forms = nested.Forms.full(tally.zeros(), CELL)
        played = replace(batch.trajectories, actions=emitted(batch.policy.family, batch.trajectories.actions))
        snapshots = revisit(self.subject.simulator, played, rows)
        for part in chunks(len(rows), min(self.subject.simulator.capacity, MOST_SLOTS) // slots):
            found = self.at_states(batch, rows[part], snapshots[part], order.layout, rng)
            forms += found.map(
                partial(tally.of_steps, rows[part], weights=(reach / rates)[rows[part]]), leading=CELL
            )
        return tally.of_steps(rows, np.ones((len(SIGNALS), 1, len(rows)))), forms

    def at_states(
        self, batch: Batch, rows: np.ndarray, snapshots: list[Any], layout: Layout, rng: np.random.Generator
    ) -> nested.Forms:
        """At the given steps, by signal, block and state."""
        observations, times = batch.trajectories.observations[rows], batch.trajectories.times[rows]
        outputs = batch.policy.outputs(observations)
        design, actions = _choose_actions(batch.policy.family, outputs, layout.actions, rng)
        n, m = actions.shape[:2]
        gram, fisher = score_products(batch.policy, observations, actions)

        depths = branching.draw_depths(n, branching.cut_steps(batch.gamma, batch.horizon), rng)
        signals, ratios = branching.branch(
            self.subject,
            self.models,
            snapshots,
            times,
            actions,
            layout.streams,
            depths,
            rng,
            self.exploration,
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


def _choose_actions(
    family: Family, outputs: np.ndarray, count: int, rng: np.random.Generator
) -> tuple[nested.ActionDesign, np.ndarray]:
    if enumerated_actions(family):
        actions, probabilities = every_action(family, outputs)
        # A masked action has no weight and may be illegal, so the likeliest one runs in its place.
        run = np.where(probabilities > 0, np.arange(len(actions)), probabilities.argmax(axis=1)[:, None])
        return nested.Enumerated(probabilities), actions[run]
    own, noise = outputs[:, None], family.noise(rng, len(outputs), count)
    if not has_logits(family):
        return nested.Sampled(np.ones(noise.shape[:2])), family.sample(own, noise)
    tilted = exploring.raised(family, own, RARE_ODDS)
    actions = family.sample(tilted, noise)
    return nested.Sampled(exploring.ratios(family, own, tilted, actions)), actions
