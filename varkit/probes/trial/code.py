"""The code to paste, which gives a change to the agent's own library as the forks had it.

Whatever comes from the user or from a file enters the code through `repr`, so it stays text.
"""

import textwrap
from collections.abc import Sequence
from dataclasses import dataclass, field, fields, replace
from typing import Any, NamedTuple

import numpy as np

from varkit.agents.agent import Origin
from varkit.agents.inputs import LAYOUTS
from varkit.agents.library import Library
from varkit.agents.model import spans_of
from varkit.agents.sb3 import LIBRARIES
from varkit.config.changes import Change
from varkit.config.env_kwargs import as_recorded
from varkit.config.settings import FACTORY, TrainConfig
from varkit.estimators.catalog import unused_by_estimator
from varkit.policies import MLPPolicy
from varkit.probes.subject import Subject
from varkit.probes.trial import starts
from varkit.probes.trial.forkers import StreamForker
from varkit.probes.trial.forks import Forker
from varkit.probes.trial.runs import RunForker
from varkit.updates.learner import Learner, Schedule
from varkit.updates.normalizing import Running
from varkit.updates.settings import unused_by_rule

WIDTH = 88
VEC_ENV = "stable_baselines3.common.vec_env"
VEC_NORMALIZE = {
    "training": True,
    "norm_obs": True,
    "norm_reward": True,
    "clip_obs": 10.0,
    "clip_reward": 10.0,
    "gamma": 0.99,
    "epsilon": 1e-8,
}
"""The defaults of its arguments."""
DEPENDENT_DEFAULTS = {"baseline_updates", "capg", "final_kl"}
"""A run's keys whose defaults follow from others, so they may come right once those are given."""
SCHEDULE_ERROR = 1e-3
"""A curved schedule is written as straight pieces that stay within this fraction of its largest value."""


class Paste(NamedTuple):
    """How to act on a verdict."""

    recommendation: Change
    """The part of the change that the agent's library takes as settings."""
    code: str = ""
    caveat: str = ""
    """How that code departs from what the forks did."""


def how_to_apply(subject: Subject, forker: Forker, change: Change, steps: int) -> Paste:
    """Where `change` is empty, a Stable-Baselines3 agent gets the code of its unchanged forks."""
    if isinstance(forker, RunForker):
        return _for_run(forker, change)
    if not isinstance(forker, StreamForker):
        return Paste(change)
    settings = dict(change or forker.given)
    estimator = settings.pop("estimator", None)
    recommendation = {key: x for key, x in settings.items() if change and key not in starts.KEYS}
    is_cleanrl = forker.learner.algo == "CleanRL"
    if estimator is None and is_cleanrl:
        return _for_cleanrl(subject, forker, change)
    if estimator in (None, "capg", "capg=false") and not is_cleanrl:
        return Paste(recommendation, _sb3_code(subject, forker, settings, steps, estimator == "capg"))
    if not change:
        return Paste({})
    caveat = (
        f"{'CleanRL' if is_cleanrl else 'Stable-Baselines3'} cannot use this estimator, so the change needs "
        "varkit's trainer. That starts a new run, which was not tried."
    )
    return Paste(recommendation, "", caveat)


def _for_run(forker: RunForker, change: Change) -> Paste:
    if not change:
        return Paste({})
    run, task = forker.trained_with, forker.task
    config = replace(
        forker.config_with(change),
        env=task.id or FACTORY,
        horizon=task.horizon,
        env_kwargs=dict(task.arguments) or None,
    )
    if "max_kl" not in change:  # The forks held the limit still, but a new run follows its schedule.
        config = replace(config, max_kl=run.max_kl, final_kl=run.final_kl)
    arguments = {key: repr(value) for key, value in _fewest_keys(config, ["env", *change]).items()}
    script = _Script({"import varkit"})
    if config.env == FACTORY:
        script.lines.append("# make_env is the function that makes the environment.")
        arguments["env"] = "make_env"
    keywords = [f"{key}={value}" for key, value in arguments.items()]
    script.call("run = varkit.train", *keywords, "out='runs/changed'")
    caveat = "The forks went on from the checkpoint. The code starts a new run, which was not tried."
    return Paste(change, str(script), caveat)


def _fewest_keys(config: TrainConfig, named: Sequence[str]) -> dict[str, Any]:
    """The named keys, and as few others as give `config`. One key's default may depend on another's value."""
    unused = {*unused_by_estimator(config), *unused_by_rule(config), "threads"}
    values = {x.name: getattr(config, x.name) for x in fields(config) if x.name not in unused}
    keys = set(named)
    keys |= {key for key in ("preset", "estimator") if getattr(config, key) != getattr(TrainConfig, key)}
    if config.final_kl is None and config.preset == "default":
        keys.add("max_kl")  # Only a limit that is given stays constant.
    while True:
        given = {key: value for key, value in values.items() if key in keys}
        made = TrainConfig(**given)
        differing = {key for key, value in values.items() if getattr(made, key) != value} - keys
        if not differing:
            return given
        keys |= (differing - DEPENDENT_DEFAULTS) or differing


def _for_cleanrl(subject: Subject, forker: StreamForker, change: Change) -> Paste:
    if not change:
        return Paste({})
    caveat = (
        "The forks went on from the saved weights. CleanRL's scripts cannot load those, so these flags start "
        "a new run, which was not tried."
    )
    learner = forker.learner
    if "gamma" in change and learner.scaler.returns is not None:
        caveat += " There --gamma also sets the discount of the reward normaliser."
    settings, own = dict(change), subject.agent.learner
    if isinstance(own, Learner) and own.n_envs not in (None, learner.n_envs):
        settings["num_envs"] = learner.n_envs
    flags = []
    for key, value in settings.items():
        name = key.replace("_", "-")
        if isinstance(value, bool):
            flags.append(f"--{name}" if value else f"--no-{name}")
        else:
            flags.append(f"--{name} {value}")
    return Paste(change, " ".join(flags), "" if forker.start.afresh else caveat)


@dataclass
class _Script:
    imports: set[str] = field(default_factory=set)
    lines: list[str] = field(default_factory=list)

    def call(self, start: str, *arguments: str) -> None:
        """Adds `start(arguments)`, with a line for each argument if one line would be too long."""
        line = f"{start}({', '.join(arguments)})"
        if len(line) > WIDTH:
            line = f"{start}(\n" + "".join(f"    {x},\n" for x in arguments) + ")"
        self.lines.append(line)

    def wrap(self, module: str, wrapper: str, *arguments: str) -> None:
        self.imports.add(f"from {module} import {wrapper}")
        self.call(f"env = {wrapper}", "env", *arguments)

    def __str__(self) -> str:
        imports = sorted(self.imports, key=lambda line: (line.startswith("from"), line))
        return "\n".join([*imports, "", *self.lines])


def _sb3_code(subject: Subject, forker: StreamForker, change: Change, steps: int, capg: bool) -> str:
    """Given `path` and a bare vector environment `env`, the code leaves `model` ready for `learn`.

    Args:
        change: All that differs from the agent's own settings.
        steps: The forks' length.
        capg: Whether they score the clipped action.
    """
    script, origin, learner, start = _Script(), subject.agent.origin, forker.learner, forker.start
    if origin is None:
        return ""
    scales = {key: x for key, x in change.items() if key in starts.KEYS}
    if start.afresh or scales.keys() & {"norm_obs", "norm_reward"}:
        origin = replace(origin, scaler=start.scaler(origin.scaler, scales), normalizer_file=None)
    script.lines += [
        "# path: the agent's zip. env: a vector environment, without vector wrappers.",
        f"assert env.num_envs == {learner.n_envs}, {_task(subject, learner)!r}",
    ]
    _add_wrappers(script, subject, origin)
    if "rescale_actions" in scales:
        script.wrap("varkit.wrappers", "VecRescaleAction")
        origin = replace(origin, unportable=tuple(dict.fromkeys([*origin.unportable, "action_space"])))
    stack = subject.agent.frame_stack
    if stack and stack.padding is None:  # The normaliser, if there is one, sees whole stacks.
        script.wrap(VEC_ENV, "VecFrameStack", f"n_stack={stack.frames}")
    _add_normalizer(script, origin, new_bounds="rescale_actions" in scales)
    if stack and stack.padding is not None:
        script.wrap(VEC_ENV, "VecFrameStack", f"n_stack={stack.frames}")
    settings = {key: x for key, x in change.items() if key not in scales}
    _add_model(script, _model_class(script, subject, learner), origin, learner, settings, steps)
    _add_start(script, start.afresh, scales, subject.agent.library)
    if capg:
        script.imports.add("from varkit.wrappers import ClippedGaussianDistribution")
        script.lines.append("# This is capg. A saved model does not keep it, so set it after each load.")
        script.lines.append("model.policy.action_dist = ClippedGaussianDistribution(env.action_space)")
    return str(script)


def _add_start(script: _Script, afresh: bool, scales: Change, library: Library | None) -> None:
    if afresh:
        script.lines.append("# New networks of the same shape, with a new optimiser.")
        arguments = "env.observation_space", "env.action_space", "model.lr_schedule", "**model.policy_kwargs"
        held = ["use_sde=True"] if library and library.load().use_sde else []
        script.call("model.policy = model.policy_class", *arguments, *held)
        script.lines.append("model.policy.to(model.device)")
    elif absorbed := [key for key in ("norm_obs", "norm_reward") if key in scales]:
        if scales.get("norm_obs") is True:
            absorbed.remove("norm_obs")
        for key in absorbed:
            script.imports.add(f"from varkit.wrappers import absorb_{key}")
            script.lines.append(f"absorb_{key}(model)  # Makes up for that normaliser in the networks.")
    if "log_std" in scales:
        script.lines.append(f"model.policy.log_std.data.fill_({scales['log_std']!r})")
    if scales.keys() - {"log_std"}:
        script.lines.append("# From now on the model needs these wrappers, also to be evaluated.")


def _task(subject: Subject, learner: Learner) -> str:
    spec, task = subject.agent.spec, subject.simulator.name
    for key, value in as_recorded(spec.arguments).items():
        task += f", {key}={value}"
    if subject.limit is not None:
        task += f" (time limit {subject.limit})"
    return f"the forks had n_envs={learner.n_envs} of {task}"


def _add_wrappers(script: _Script, subject: Subject, origin: Origin) -> None:
    spec, policy = subject.agent.spec, subject.agent.policy
    if isinstance(policy, MLPPolicy) and spec.id in LAYOUTS and origin.inputs != policy.network.sizes[0]:
        contacts = policy.normalizer is None or bool(np.isfinite(policy.normalizer.std).all())
        script.wrap("varkit.wrappers", "VecRetiredLayout", repr(spec.id), f"contacts={contacts}")
    if spec.time_feature:
        script.wrap("varkit.wrappers", "VecTimeFeature", f"horizon={subject.horizon}")


def _add_normalizer(script: _Script, origin: Origin, new_bounds: bool) -> None:
    """From its file. A live one has none, and an old file needs `gym`, so then the code holds the numbers."""
    scaler = origin.scaler
    if scaler.observations is None and scaler.returns is None:
        return
    if origin.normalizer_file is not None:
        script.imports.add(f"from {VEC_ENV} import VecNormalize")
        script.call("env = VecNormalize.load", repr(str(origin.normalizer_file)), "env")
        script.lines.append(f"env.norm_reward = {scaler.returns is not None}")
        if new_bounds:
            script.lines.append("env.action_space = env.venv.action_space  # The file holds the old bounds.")
        return
    by_key = _observation_statistics(origin)
    statistics = {"obs_rms" if key is None else f"obs_rms[{key!r}]": x for key, x in by_key.items()}
    if scaler.returns is not None:
        statistics["ret_rms"] = scaler.returns
    options = {
        "training": any(np.isfinite(x.samples) for x in statistics.values()),
        "norm_obs": scaler.observations is not None,
        "norm_reward": scaler.returns is not None,
        "clip_obs": float(min(np.min(scaler.observation_clip), 1e30)),
        "clip_reward": float(min(scaler.reward_clip, 1e30)),
        "gamma": scaler.gamma,
        "epsilon": scaler.epsilon,
    }
    arguments = [f"{key}={value!r}" for key, value in options.items() if value != VEC_NORMALIZE[key]]
    if origin.parts:
        arguments.append(f"norm_obs_keys={list(by_key)!r}")
    script.wrap(VEC_ENV, "VecNormalize", *arguments)
    for name, running in statistics.items():
        if np.all(running.samples == starts.FIRST_COUNT):
            continue
        script.lines.append(_numbers(f"env.{name}.mean.flat = ", running.mean, 9))
        script.lines.append(_numbers(f"env.{name}.var.flat = ", running.var, 7))
        if options["training"]:
            script.lines.append(f"env.{name}.count = {float(running.samples):.10g}")


def _observation_statistics(origin: Origin) -> dict[str | None, Running]:
    """By the key of each entry that is normalised. That of a whole observation is None."""
    running = origin.scaler.observations
    if running is None:
        return {}
    if not origin.parts:
        return {None: running}
    samples = np.broadcast_to(running.samples, running.mean.shape)
    clips = np.broadcast_to(origin.scaler.observation_clip, running.mean.shape)
    statistics = {}
    for key, span in spans_of(origin.parts).items():
        if np.isfinite(clips[span[0]]) or np.isfinite(samples[span[0]]):
            statistics[key] = Running(running.mean[span], running.var[span], samples[span[0]])
    return statistics


def _numbers(start: str, values: np.ndarray | list[float], digits: int) -> str:
    text = ", ".join(f"{x:.{digits}g}" for x in np.ravel(values))
    if len(start + text) < WIDTH:
        return f"{start}[{text}]"
    lines = textwrap.fill(text, WIDTH, initial_indent="    ", subsequent_indent="    ")
    return f"{start}[\n{lines}\n]"


def _model_class(script: _Script, subject: Subject, learner: Learner) -> str:
    """Imports it, and gives its name."""
    module, name = "sb3_contrib" if learner.algo == "TRPO" else "stable_baselines3", learner.algo
    if subject.agent.library and not isinstance(subject.agent.learner, Learner):
        kind = subject.agent.library.kind
        module, name = kind.__module__, kind.__qualname__
        script.lines.append("# A zip lacks what was changed on the live model, such as frozen parameters.")
    if module.startswith(LIBRARIES):
        module = module.partition(".")[0]
    if module == "__main__" or not name.isidentifier():
        script.lines.append("# The class of the model must be defined here.")
    else:
        script.imports.add(f"from {module} import {name}")
    return name.rpartition(".")[2]


def _add_model(
    script: _Script, name: str, origin: Origin, learner: Learner, change: Change, steps: int
) -> None:
    arguments = {key: repr(value) for key, value in change.items()}

    # SB3 runs a schedule over one call of `learn`, so each is restated from where the forks took it up.
    done, planned = learner.schedule_span(steps)
    schedules = {key: x for key, x in learner.schedules.items() if key not in change}
    for key, schedule in schedules.items():
        arguments[key] = _schedule(script, key, schedule, done / planned)

    if origin.unportable:
        script.lines.append("# These entries of the zip are out of date, or may not load.")
        script.lines.append("replaced = {")
        for key in origin.unportable:
            stand_in = f"env.{key}" if key.endswith("_space") else "None"
            script.lines.append(f"    {key!r}: {stand_in},")
            if key in learner.settings:
                arguments.setdefault(key, repr(learner.settings[key]))
        script.lines.append("}")
        arguments["custom_objects"] = "replaced"
    keywords = [f"{key}={value}" for key, value in arguments.items()]
    script.call(f"model = {name}.load", "path", "env", *keywords)
    if schedules:
        script.lines.append("model.num_timesteps = 0")
        script.lines.append(f"# A schedule spans one call of learn. The forks had learn({planned - done}).")


def _schedule(script: _Script, name: str, schedule: Schedule, start: float) -> str:
    """What is left of a schedule from the fraction `start` of its run. It never passes its last value."""
    knots = np.array([start, *(x for x in schedule.done if x > start)])
    done, values = (knots - start) / (1 - start), np.array([schedule.at(x) for x in knots])
    kept = sorted({0, len(done) - 1})
    while True:
        errors = np.abs(np.interp(done, done[kept], values[kept]) - values)
        if errors.max() <= SCHEDULE_ERROR * np.abs(values).max():
            break
        kept = sorted([*kept, int(errors.argmax())])
    if len(kept) == 1:
        return f"{values[0]:.6g}"
    if len(kept) == 2:
        script.imports.add("from stable_baselines3.common.utils import LinearSchedule")
        return f"LinearSchedule({values[0]:.6g}, {values[-1]:.6g}, {done[-1]:.6g})"
    script.imports.add("import numpy as np")
    script.lines.append(_numbers(f"{name}_times = ", done[kept], 6))
    script.lines.append(_numbers(f"{name}_values = ", values[kept], 6))
    return f"lambda left: np.interp(1 - left, {name}_times, {name}_values)"
