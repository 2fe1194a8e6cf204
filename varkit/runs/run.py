"""`train`: from the keys that were given to a finished run, through its checkpoints; and its record."""

from collections.abc import Iterator, Sequence
from contextlib import ExitStack, closing, nullcontext
from dataclasses import replace
from functools import cache, partial
from pathlib import Path
from typing import Any

import numpy as np
import xarray as xr

from varkit.agents.checkpoint import Checkpoint, checkpoint_path, write_checkpoint
from varkit.config.editions import is_whole, later_keys
from varkit.config.env_kwargs import overridden, storable
from varkit.config.settings import FACTORY, TrainConfig, as_json, train_config
from varkit.config.validation import field_name, named_fields
from varkit.core.errors import UsageError
from varkit.core.progress import Progress, log, silent
from varkit.core.threads import available_cores, serial_blas
from varkit.estimators import Estimator, PolicyGradient
from varkit.estimators.catalog import run_estimator
from varkit.estimators.own import OwnEstimator, require_same_estimator
from varkit.policies.choices import is_discrete
from varkit.probes.catalog import probe_named
from varkit.probes.identity import TaskCode
from varkit.results import store
from varkit.results.formatting import number
from varkit.results.tables import Table
from varkit.runs.folder import (
    as_begun,
    claim,
    last_checkpoint,
    record_task,
    require_same_run,
    require_same_task,
    stored_settings,
)
from varkit.runs.probing import RunProbes, is_due
from varkit.runs.spreading import Spreader
from varkit.runs.unused import replaced_by_estimator, require_applied, unused_in_training
from varkit.simulators import EnvSpec, make_simulator, traits_of
from varkit.simulators.make import has_room, kind_of
from varkit.updates import RECORDS, Iterate, first_iterate, iterates
from varkit.updates.settings import run_settings
from varkit.updates.trust_region import OUTCOMES

COUNTS = ("episodes", "sampled_steps", "steps", "line_search")


def train(
    config: TrainConfig | None = None,
    *,
    out: str | Path | None = None,
    estimator: Estimator | str | None = None,
    progress: Progress = silent,
    **options: Any,
) -> xr.Dataset:
    """Train a policy, and return the record of the run.

    `options` are keys of `TrainConfig`, and override `config`; `env` may also be a function that makes an
    environment. `estimator` takes the place of the one that the config describes. A key that the run would
    not use is refused.

    With `out`, checkpoints and `run.nc` go to that folder, and the same call resumes the run, with the
    defaults that it began with.
    """
    if isinstance(estimator, str):
        options, estimator = options | {"estimator": estimator}, None
    options, factory = _unpacked(options)
    folder = None if out is None else Path(out)
    chose_streams = "streams" in options or (config is not None and "streams" in config.given)
    if isinstance(estimator, PolicyGradient) and not chose_streams:
        options = options | {"streams": 0}
    config, own, complete = _with_estimator(config, options, estimator, folder)
    settings, threads = recorded_settings(config, complete), config.threads or available_cores()
    env = EnvSpec.of_run(config)
    env = EnvSpec.of(factory, env.horizon).with_arguments(env.arguments) if factory else env
    probes = RunProbes([probe_named(name) for name in config.probes], env, progress)
    begun = folder is not None and require_same_run(folder, settings)
    if folder and own and begun:
        require_same_estimator(folder, own.digest)
    if begun and factory:
        raise UsageError(f"{out} holds a run with its own environment function: choose another folder")
    with (
        serial_blas(),
        closing(make_simulator(env, threads=threads)) as simulator,
        closing(Spreader(env, threads, config.iterations)) as spread,
        ExitStack() as opened,
    ):
        spare = cache(lambda: opened.enter_context(closing(make_simulator(env, threads=threads))))
        if not chose_streams and not has_room(simulator, config.streams or 0):
            config, settings = replace(config, streams=0), settings | {"streams": 0}
        if not (config.streams or chose_streams or begun or config.preset == "paper"):
            log.info("this run takes whole episodes. Compare it only with runs that have streams = 0")
        # Whatever can be refused is refused before the folder is touched.
        run_settings(config)
        start = first_iterate(config, simulator, run_estimator(config, own.first if own else None))
        kind = kind_of(simulator)
        for note in traits_of(simulator).notes:
            log.info("%s", note)
        first = _checkpoint(config, start, {name: [] for name in RECORDS}, own)
        discrete = is_discrete(start.policy.family)
        if config.estimator and config.capg and "capg" in unused_in_training(config, discrete):
            log.info("capg changes nothing here, since no action is ever clipped")
        if folder and begun:
            require_same_task(folder)
        if not begun:
            require_applied(config, own.first if own else None, discrete)
            probes.measure(first, None)
        with claim(folder, settings) if folder else nullcontext():
            if folder:
                record_task(folder, TaskCode.of(env, simulator).record())
            if folder and (saved := last_checkpoint(folder, config)):
                probes.catch_up(saved, folder)
                log.info("resuming %s from iteration %d of %d", folder, saved.iteration, config.iterations)
                first, start = (saved, _resumed(saved, own, start))
            elif folder and own:
                own.record(folder)
            later = iterates(first.config, simulator, start, threads, spread.around, spare)
            for checkpoint in _checkpoints(first, start.iteration, later, own, progress):
                if folder and not (path := checkpoint_path(folder, checkpoint.iteration)).exists():
                    write_checkpoint(checkpoint, path)
                probes.measure(checkpoint, folder)
                if folder and checkpoint.iteration:
                    store.save(run_dataset(checkpoint, settings, probes.joined(), kind), folder / "run.nc")
    return run_dataset(checkpoint, settings, probes.joined(), kind)


def _unpacked(options: dict[str, Any]) -> tuple[dict[str, Any], EnvSpec | None]:
    """The options with a spec's parts under their own keys, and the spec if no config can describe it."""
    if isinstance(options.get("env"), str | None):
        return options, None
    spec = EnvSpec.of(options["env"])
    own = spec if spec.factory or spec.time_feature else None
    try:
        arguments = storable(spec.arguments)
    except UsageError:
        own, arguments = spec, None
    parts = {key: x for key, x in {"env_kwargs": arguments, "horizon": spec.horizon}.items() if x}
    return overridden(parts, options) | {"env": FACTORY if own else spec.id}, own


def _with_estimator(
    config: TrainConfig | None, options: dict[str, Any], given: Estimator | None, folder: Path | None
) -> tuple[TrainConfig, OwnEstimator | None, Estimator | None]:
    """The run's config; the user's estimator, if any; and that again, if no key applies to it."""
    if given is None:
        config = _settled(config, options, folder)
        return config, OwnEstimator.named(config.own_estimator) if config.own_estimator else None, None
    own = OwnEstimator.given(given)
    if config and config.estimator:
        raise UsageError(f"the config names the estimator {config.estimator!r}, and another is given")
    stored = stored_settings(folder) if folder else None
    if isinstance(given, PolicyGradient) or (stored and "baseline" not in stored):
        return _settled(config, options, folder, given), own, given
    name = f"{type(given).__module__}:{type(given).__name__}"
    return _settled(config, options | {"estimator": name}, folder), own, None


def _settled(
    config: TrainConfig | None,
    options: dict[str, Any],
    folder: Path | None,
    complete: Estimator | None = None,
) -> TrainConfig:
    """The config of the keys that were given, under the defaults with which the folder's run began."""
    given = overridden(config.given if config else {}, named_fields(TrainConfig, options))
    if is_whole(given):
        given = named_fields(TrainConfig, later_keys(TrainConfig)) | given
    config = train_config(given)
    recorded = partial(recorded_settings, own_estimator=complete)
    if folder and (earlier := as_begun(folder, config, recorded)) != config:
        log.info("%s keeps the defaults that it began with", folder)
        return earlier
    return config


def _resumed(saved: Checkpoint, own: OwnEstimator | None, first: Iterate) -> Iterate:
    """Where training goes on: at the checkpoint, or at `first` if that lacks the user's estimator."""
    if own is None or saved.iteration == saved.config.iterations:
        return saved
    if (estimator := own.restored(saved.own_state)) is None:
        log.info(
            "the checkpoint cannot hold this estimator, so its %d iterations are repeated", saved.iteration
        )
        return first
    return replace(saved, estimator=saved.estimator_with(estimator))


def _checkpoints(
    last: Checkpoint,
    start: int,
    later: Iterator[tuple[Iterate, dict[str, float]]],
    own: OwnEstimator | None,
    progress: Progress,
) -> Iterator[Checkpoint]:
    """`last`, and each later one that is due to be saved or probed. `start` is its iteration, or earlier."""
    config, history = last.config, {name: last.history[name].tolist() for name in RECORDS}
    progress("train", start, config.iterations)
    yield last
    for iterate, record in later:
        progress("train", iterate.iteration, config.iterations)
        repeated = iterate.iteration == last.iteration
        if repeated and not np.array_equal(iterate.policy.parameters, last.policy.parameters):
            raise UsageError(
                "the run cannot be resumed: repeating its iterations gave another policy. An estimator must "
                "draw all its randomness from `rng`. After an upgrade, the updates may also round otherwise: "
                "finish it with the release that began it, or give another folder as `out=`"
            )
        if iterate.iteration <= last.iteration:
            continue
        for name, value in record.items():
            history[name].append(value)
        if any(is_due(config, iterate.iteration, n) for n in (config.checkpoint_every, config.probe_every)):
            yield _checkpoint(config, iterate, history, own)


def _checkpoint(
    config: TrainConfig, iterate: Iterate, history: dict[str, list[float]], own: OwnEstimator | None
) -> Checkpoint:
    state: dict[str, Any] = vars(iterate)
    if own and iterate.estimator.own is not None:
        has_critic = config.fit_critic and not isinstance(own.first, PolicyGradient)
        critic = replace(iterate.estimator, own=None) if has_critic else None
        state = state | {"estimator": critic, "own_state": own.state(iterate.estimator.own)}
    arrays = {name: np.array(values, np.float64) for name, values in history.items()}
    return Checkpoint(**state, config=config, history=arrays)


def recorded_settings(config: TrainConfig, own_estimator: Estimator | None) -> dict[str, Any]:
    if own_estimator is None:
        return as_json(config)
    replaced = replaced_by_estimator(config)
    kept = {key: x for key, x in as_json(config).items() if field_name(TrainConfig, key) not in replaced}
    return kept | {"estimator": type(own_estimator).__name__}


def run_dataset(
    last: Checkpoint, settings: dict[str, Any], probed: Sequence[xr.Dataset], simulator: str
) -> xr.Dataset:
    """The run up to `last`, with each probe's estimates along `probe_iteration`."""
    variables = {}
    for name, (long_name, units) in RECORDS.items():
        values = last.history[name].astype(np.int64 if name in COUNTS else np.float64)
        variables[name] = ("iteration", values, {"long_name": long_name, "units": units})
    run = xr.Dataset(variables, {"iteration": np.arange(1, last.iteration + 1)})
    run["line_search"].attrs |= {"flag_values": np.arange(len(OUTCOMES)), "flag_meanings": " ".join(OUTCOMES)}
    for estimates in probed:
        run = run.merge(estimates, join="outer", compat="no_conflicts")
    steps = sum(int(x.attrs["simulator_steps"]) for x in probed)
    complete = int(last.iteration == last.config.iterations)
    run.attrs = store.attributes(
        "train", settings, last.steps + last.test_steps + steps, complete=complete, simulator=simulator
    )
    return run


def run_table(run: xr.Dataset) -> Table:
    shown = np.unique(np.linspace(0, run.sizes["iteration"] - 1, 5).round().astype(int))
    names = {"iteration": "iteration", "steps": "steps", "episode_return": "return", "kl": "KL"}
    names |= {"explained_variance": "explained variance"}
    values = [[float(run[name][i]) for name in names] for i in shown]
    return Table(
        "Training", list(names.values()), [["-" if np.isnan(x) else number(x) for x in v] for v in values]
    )
