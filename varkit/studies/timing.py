"""How long a study will take, from a short trial of each kind of run."""

from dataclasses import replace
from functools import cache

from varkit.config import TrainConfig
from varkit.experiment import train
from varkit.studies.plan import Probe

TRIAL_STEPS = 5000


def expected_seconds(config: TrainConfig, probes: tuple[Probe, ...] = ()) -> float:
    """On one core of this machine. It is rough, since the cost of a step changes as the policy learns."""
    trial = TrainConfig(
        env=config.env,
        horizon=config.horizon,
        policy_sizes=config.policy_sizes,
        cg_steps=config.cg_steps,
        baseline=config.baseline,
        baseline_epochs=config.baseline_epochs,
    )
    sampling, learning, length = _trial(trial)
    every = config.probe_every
    looks = len({*range(0, config.iterations, every), config.iterations}) if every else 1
    in_training = {
        "decompose": config.probe_budget,
        "compare": 2 * config.probe_replicates * config.batch_steps,
    }
    probed = looks * sum(in_training[kind] for kind in config.probes)
    for probe in probes:
        c = probe.config
        steps = c.budget if probe.kind == "decompose" else 2 * c.replicates * c.episodes * length
        probed += steps * len(probe.files(config))
    return config.iterations * config.batch_steps * (sampling + learning) + probed * sampling


@cache
def _trial(config: TrainConfig) -> tuple[float, float, float]:
    """The seconds for each step to sample it and to learn from it, and the mean episode length."""
    run = train(replace(config, iterations=2, batch_steps=TRIAL_STEPS, folds=1, threads=1)).isel(iteration=-1)
    steps = float(run["sampled_steps"])
    learning = float(run["fit_seconds"] + run["update_seconds"])
    return float(run["sample_seconds"]) / steps, learning / steps, float(run["episode_length"])
