"""What a study is refused for, before any of it runs."""

from collections.abc import Collection, Iterable
from contextlib import closing

from varkit.config.probes import CompareConfig
from varkit.config.settings import TrainConfig
from varkit.estimators.unused import require_used
from varkit.policies import family_of
from varkit.policies.choices import is_discrete
from varkit.probes.catalog import probe_named
from varkit.probes.compare.rows import require_names
from varkit.runs.unused import chosen_keys, unused_in_training
from varkit.simulators import EnvSpec, make_simulator
from varkit.studies.plan import Study


def require_environments(configs: Iterable[TrainConfig]) -> set[EnvSpec]:
    """Make each once, and return those whose actions are discrete."""
    discrete = set()
    for env in dict.fromkeys(map(EnvSpec.of_run, configs)):
        with closing(make_simulator(env)) as simulator:
            if is_discrete(family_of(simulator.action_space)):
                discrete.add(env)
    return discrete


def require_keys_used(study: Study, discrete: Collection[EnvSpec]) -> None:
    """A grid crosses its keys, so a key is refused only if no cell that sets it has a use for it."""
    cells = [(x, unused_in_training(x, EnvSpec.of_run(x) in discrete)) for x in study.asked]
    used = {key for config, unused in cells for key in config.given if key not in unused}
    for config, unused in cells:
        if (unused.keys() & config.given.keys()) - used:
            require_used(config, [key for key in chosen_keys(config) if key not in used], unused)
    for name in {name for config in study.asked for name in config.probes}:
        probe_named(name)
    for probe in study.probes:
        probe.config.require_used()
        if isinstance(probe.config, CompareConfig):
            require_names(probe.config)
