"""The usual causes of slow learning. Each check reads the agent's first batches, and names changes to try."""

from collections.abc import Iterator, Mapping, Sequence
from typing import NamedTuple

import numpy as np

from varkit.config.changes import UNCHANGED, Change
from varkit.episodes.trajectories import Trajectories
from varkit.policies import Gaussian, MLPPolicy
from varkit.probes.trial.forkers import StreamForker
from varkit.probes.trial.forks import GAMMA, KL, RATE, STEPS, Forker, Forks
from varkit.results.formatting import listed, number, percent
from varkit.simulators.spaces import bounds_of

FAR_NOTCHES = 1.4
"""A setting this far from its library's default is also tried there."""
FLAT_SLOPE = 0.1
"""A unit is saturated where its slope is below this fraction of its steepest."""
STEEPEST = {"tanh": 1.0, "sigmoid": 0.25}
USUAL_KL, USUAL_BATCH = 0.02, 2048
"""About what PPO and TRPO move by in one update of that many steps, where they learn well."""
LARGE_KL = 0.16
USUAL = "Common practice"
SPREAD, DISCOUNT = "Spread", "Discount"
SCALES = "Inputs", "Actions", SPREAD, "Rewards", "Norm clip", USUAL
"""The checks whose remedies go well together. Those change the size of an update, so it is mended later."""


class Check(NamedTuple):
    name: str
    reading: str
    """What was measured, as a sentence."""
    fault: str = ""
    """What is wrong, as a sentence. Empty if nothing is."""
    remedies: Sequence[Change] = ()
    """The likeliest first. The forker may refuse any."""
    grave: bool = False
    """Whether the verdict names the fault even if no remedy is confirmed."""
    lead: float = 0.0
    """The most that one of its remedies gained in the search."""


def diagnose(forks: Forks) -> list[Check]:
    """From the pilot's episodes, the forker's own readings, and unchanged forks that have run."""
    runner, forker = forks.runner, forks.forker
    subject, pilot = runner.subject, runner.pilot.trajectories
    before = subject.simulator.steps
    readings = forker.readings(subject.simulator, forks.steps)
    runner.steps += subject.simulator.steps - before

    checks: list[Check] = []
    if not subject.refusal:
        if isinstance(policy := subject.agent.policy, MLPPolicy):
            checks += _inputs(policy, pilot)
        checks += _actions(forks, pilot)
    checks += _rewards(forker)
    checks += _discount(forks, pilot)
    checks += _norm_clip(forker, readings)
    checks += _critic(forks)
    checks += _schedule(forker, readings, forks.steps)
    checks += update_size(forks, {})
    checks += _batch(forker, readings, forks.steps)
    return [*checks, *_far_settings(forker, forks.steps)]


def _inputs(policy: MLPPolicy, pilot: Trajectories) -> Iterator[Check]:
    inputs = policy.inputs(pilot.observations[:: 1 + len(pilot) // 4096])
    largest, saturated = float(np.sqrt(np.square(inputs, dtype=float).mean(axis=0)).max()), 0.0
    reading = f"The largest input has a root mean square of {number(largest)}"
    if steepest := STEEPEST.get(next(iter(policy.network.activations), "")):
        slopes = policy.network.record(policy.layers, inputs).slopes[0]
        saturated = float((slopes < FLAT_SLOPE * steepest).mean())
        reading += f", and {percent(saturated)} of the first layer's units are saturated"
    fault = ""
    remedies: list[Change] = [{"norm_obs": True}]  # A layer that absorbs the normaliser stays saturated.
    if largest > 30 or (largest > 10 and saturated > 0.75):
        fault = "The observations are too large for the network."
    elif largest < 0.03:
        fault = "The observations are too small for the network to tell apart."
        remedies.append({"norm_obs": "absorbed"})
    yield Check("Inputs", f"{reading}.", fault, remedies, grave=largest > (30 if saturated > 0.75 else 100))


def _actions(forks: Forks, pilot: Trajectories) -> Iterator[Check]:
    subject, bonus = forks.runner.subject, forks.forker.current(forks.steps).get("ent_coef", 0)
    start, end = forks.first_spread, forks.mean(UNCHANGED, "spreads")
    later = f"and {number(end)} after {forks.steps:,} more steps"
    more = {"ent_coef": max(0.01, 10 * bonus)}
    if (bounds := bounds_of(subject.simulator.action_space)) is None:
        reading = f"The policy's entropy is {number(start)} nats, {later}."
        fault = "The policy has all but stopped exploring." if max(start, end) < 0.03 else ""
        yield Check(SPREAD, reading, fault, [more])
    if bounds is None or type(subject.agent.policy.family) is not Gaussian:
        return

    low, high = bounds
    reach = float(np.exp(np.log(high.astype(float) / 2 - low / 2).mean()))
    is_bounded, is_unit = reach < 1e30, np.allclose(low, -1) and np.allclose(high, 1)
    rescale = [] if is_unit else [{"rescale_actions": True}]
    narrower = [{"log_std": round(float(np.log(reach)) - 1, 1)}] if is_bounded else []
    clipped = float(((pilot.actions <= low) | (pilot.actions >= high)).mean())
    span = f"{number(float(low.min()))} to {number(float(high.max()))}"
    span += " at the widest" if np.ptp(low) or np.ptp(high) else ""
    reading = f"{percent(clipped)} of the sampled actions are clipped to the task's bounds, {span}."
    fault = "The policy's actions do not fit the task's bounds." if clipped > 0.6 else ""
    yield Check("Actions", reading, fault, [*rescale, *narrower], grave=clipped > 0.9)

    reading = f"The actions' standard deviation is {number(start)}, {later}."
    if bonus > 0 and (end > 1.03 * start or start > reach):
        less = {"ent_coef": 0.0}
        fault = "The entropy bonus makes the policy ever more random."
        yield Check(SPREAD, reading, fault, [less, *(less | x for x in narrower)])
    elif is_bounded and end < 0.04 * reach:
        fault = f"The policy explores very little of its actions' range, {span}."
        # In wide bounds, more noise alone does not help: the mean would take too long to follow.
        is_lost = reach > 5 and float(pilot.actions.std(axis=0).max()) < 0.1 * reach
        yield Check(SPREAD, reading, fault, [*rescale, *narrower, more], grave=is_lost)
    else:
        yield Check(SPREAD, reading)


def _rewards(forker: Forker) -> Iterator[Check]:
    """A critic's outputs start at about 1, and each step of its optimiser moves them by about its rate."""
    if not isinstance(forker, StreamForker) or forker.start.returns is None:
        return
    size, fault = float(np.sqrt(forker.start.returns.var)), ""
    if size < 0.03:
        fault = "The rewards are so small that the critic's own errors drown them."
    elif size > 1000:
        fault = "The rewards are so large that the critic takes very long to reach their sums."
    discount = forker.learner.scaler.gamma
    reading = f"Running sums of the rewards, discounted by {discount:g}, have a spread of {number(size)}."
    yield Check("Rewards", reading, fault, [{"norm_reward": True}], grave=size < 0.01)


def _discount(forks: Forks, pilot: Trajectories) -> Iterator[Check]:
    """Short forks seldom show its remedy's gain, since the critic must first learn far larger values."""
    gamma, length = forks.forker.current(forks.steps)["gamma"], float(pilot.lengths.mean())
    if gamma <= 0.8 and length * (1 - gamma) > 5:
        reading = (
            f"gamma={gamma:g} looks about {1 / (1 - gamma):.2g} steps ahead, in episodes of {length:,.0f}."
        )
        fault = "The discount hides what an action does to later rewards."
        yield Check(DISCOUNT, reading, fault, [{"gamma": forks.forker.defaults["gamma"]}], grave=True)


def _norm_clip(forker: Forker, readings: Mapping[str, float]) -> Iterator[Check]:
    if "critic_norm" not in readings:
        return
    critic, actor, limit = readings["critic_norm"], readings["actor_norm"], forker.current(1)["max_grad_norm"]
    reading = (
        f"The critic's gradient has a norm of {number(critic)} and the actor's {number(actor)}, "
        f"and both are clipped together to {number(limit)}."
    )
    fault = ""
    if critic > max(100 * actor, 10 * limit):
        fault = "The critic's errors are so large that its gradient takes all of the shared norm clip."
    remedies: list[Change] = [{"norm_reward": True}, {"max_grad_norm": float(f"{critic:.1g}")}]
    yield Check("Norm clip", reading, fault, remedies, grave=bool(fault) and critic > 1e4 * actor)


def _critic(forks: Forks) -> Iterator[Check]:
    if np.isnan(error := forks.mean(UNCHANGED, "medians", 2)):
        return
    current, remedies = forks.forker.current(forks.steps), [{"norm_reward": True}]
    if "n_critic_updates" in current:  # The rate is then the critic's alone.
        remedies.append({"learning_rate": RATE.turned(max(current["learning_rate"], 3e-4), 1)})
    reading = f"The critic's squared error is {number(100 * error)}% of its targets' variance."
    fault = "The critic hardly tells good states from bad ones." if error > 0.9 else ""
    yield Check("Critic", reading, fault, remedies)


def _schedule(forker: Forker, readings: Mapping[str, float], steps: int) -> Iterator[Check]:
    if "rate_now" not in readings:
        return
    now, mean, fault = readings["rate_now"], forker.current(steps)["learning_rate"], ""
    if now < 0.02 * readings["highest_rate"]:
        fault = (
            "The learning rate's schedule is spent, so the agent has stopped learning until it starts again."
        )
    elif readings["lowest_rate"] < 0:
        fault = "The learning rate's schedule goes below 0, where the agent unlearns."
    reading = f"The scheduled rate has come from {number(readings['highest_rate'])} to {number(now)}."
    remedies = [{"learning_rate": RATE.turned(mean, notches)} for notches in (-1, 0)]
    yield Check("Schedule", reading, fault, remedies, grave=True)


def update_size(forks: Forks, change: Change) -> Iterator[Check]:
    """Of the forks under `change`. A small batch makes many updates, so each may be smaller."""
    forker = forks.forker
    kl, clipped = (forks.mean(forks.label(change), "medians", column) for column in (0, 1))
    key = next((key for key, knob in forker.knobs.items() if knob is KL), "learning_rate")
    if np.isnan(kl) or key not in forker.knobs:
        return
    current, knob = forker.current(forks.steps) | dict(change), forker.knobs[key]
    reading = f"An update moves the policy by a KL divergence of {number(kl)}"
    reading += (
        "." if np.isnan(clipped) else f", and {percent(clipped)} of a batch ends outside the clip range."
    )

    # The KL divergence grows with the square of a rate, at most.
    usual = USUAL_KL * min(forker.batch_steps(change) / USUAL_BATCH, 1) ** 0.5
    factor = (usual / max(kl, 1e-12)) ** (1 if knob is KL else 0.5)
    notches = np.log(np.clip(factor, 1 / 100, 300)) / np.log(knob.factor)
    remedies = [{key: knob.turned(current[key], x)} for x in (notches, notches - 0.6 * np.sign(notches))]
    fault = ""
    if kl < usual / 10:
        fault = "The updates are far too small."
        passes = [x for x in ("n_epochs", "update_epochs") if current.get(x, 10) < 10 and x in forker.knobs]
        remedies += [{x: min(10, 4 * current[x])} for x in passes]
    elif kl > LARGE_KL or forks.diverged(forks.label(change)):
        fault = "The updates are far too large."
    yield Check("Updates", reading, fault, remedies if abs(notches) > 0.35 else [])


def _batch(forker: Forker, readings: Mapping[str, float], steps: int) -> Iterator[Check]:
    """The mean cosine between two batches' gradients is 1/2 where a batch is the size of the noise scale."""
    if "agreement" not in readings:
        return
    cosine, reach, size = readings["agreement"], 2 * readings["agreement_se"], forker.batch_steps({})
    reading = f"The gradients of two batches of {size:,} steps have a cosine of {cosine:.2f} ± {reach:.2f}."
    fault, notches = "", []
    if cosine - reach > 0.5:
        fault, notches = (
            "The batch is larger than the gradient's noise calls for, so updates are too rare.",
            [-1, -2],
        )
    elif cosine + reach < 0.01:
        fault, notches = "The batch is so small that its gradient is nearly all noise.", [1]
    [key], current = (key for key, knob in forker.knobs.items() if knob is STEPS), forker.current(steps)
    yield Check("Batch", reading, fault, [{key: STEPS.turned(current[key], x)} for x in notches])


def _far_settings(forker: Forker, steps: int) -> Iterator[Check]:
    current, defaults = forker.current(steps), forker.defaults
    for key, knob in forker.knobs.items():
        notches = knob.notches(defaults[key], current[key])
        if knob is STEPS:  # More streams make up for shorter ones, so only a large batch is odd.
            notches = max(notches, 0)
        if abs(notches) > FAR_NOTCHES:
            # Under another discount the critic has new values to learn, so half of the way pays sooner.
            halfway = [{key: knob.turned(current[key], -notches / 2)}] if knob is GAMMA else []
            reading = f"{key} is {forker.now(key, steps)}, where the library's default is {defaults[key]}."
            remedies = [*halfway, {key: defaults[key]}]
            yield Check("Settings", reading, f"The agent's {key} is unusual.", remedies)


def common_practice(possible: Sequence[Change]) -> Iterator[Check]:
    """What is known to help on most tasks, together. `possible` are the parts that this agent can take."""
    words = {
        "norm_obs": "raw observations",
        "norm_reward": "raw rewards",
        "log_std": "action noise that spans most of its range",
    }
    together = {key: x for part in possible for key, x in part.items()}
    if lacks := [text for key, text in words.items() if key in together]:
        scales = {key: x for key, x in together.items() if key.startswith("norm_")}
        reading = f"It trains with {listed(lacks)}."
        yield Check(USUAL, reading, "The agent lacks what commonly helps.", [together, scales])


def usual_changes(forks: Forks, checks: Sequence[Check]) -> Iterator[Change]:
    """The parts of common practice. Less noise and a lower lambda are for bodies with several joints."""
    if not any(check.name == "Inputs" and check.fault for check in checks):
        yield {"norm_obs": "absorbed"}
    yield {"norm_reward": True}
    bounds = bounds_of(forks.runner.subject.simulator.action_space)
    if bounds is not None and len(bounds[0]) > 2:
        reach = float(np.mean(bounds[1].astype(float) - bounds[0])) / 2
        if forks.mean(UNCHANGED, "spreads") > 0.6 * reach:
            yield {"log_std": round(float(np.log(reach)) - 1, 1)}
        if forks.forker.current(forks.steps)["gae_lambda"] >= 0.95:
            yield {"gae_lambda": 0.9}
