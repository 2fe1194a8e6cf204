"""A probe of one agent or of several, with its result saved."""

import json
from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

import xarray as xr

from varkit.agents.given import Unreadable
from varkit.agents.record import Agent
from varkit.config.probes import ProbeConfig
from varkit.core.errors import RunError, UsageError
from varkit.core.progress import log
from varkit.core.seeding import draw_seeds, stream
from varkit.probes.journal import journals_beside
from varkit.probes.protocol import Probe
from varkit.probes.runner import Site, run
from varkit.results import series, store
from varkit.results.delivery import deliver


def run_and_save(
    probe: Probe[Any],
    agents: Sequence[Agent | Unreadable],
    config: ProbeConfig,
    site: Site,
    out: str | Path | None = None,
    overwrite: bool = False,
    **parts: Any,
) -> xr.Dataset:
    """With `out`, the same call resumes, and the result's `encoding["source"]` is its file."""
    if out is None:
        return _each(probe, agents, config, site, parts)
    store.require_netcdf_name(out := Path(out))
    store.require_writable(out, overwrite)
    with journals_beside(out) as journals:
        result = _each(probe, agents, config, replace(site, journals=journals), parts)
        content = store.as_netcdf(result)
        result.encoding["source"] = str(deliver(lambda path: {path: content}, out, overwrite, result))
    return result


def _each(
    probe: Probe[Any],
    agents: Sequence[Agent | Unreadable],
    config: ProbeConfig,
    site: Site,
    parts: dict[str, Any],
) -> xr.Dataset:
    """One agent's result, or several agents' along `checkpoint`, less those that fail."""
    if len(agents) == 1 and isinstance(agents[0], Agent):
        return run(probe, agents[0], config, site, **parts)
    results, errors = {}, {}
    for index, agent in enumerate(agents):
        site.progress("checkpoints", index, len(agents))
        # Shared noise would make a curve look smoother than its intervals say.
        own = replace(config, seed=int(draw_seeds(stream(config.seed, "checkpoint", index), 1)[0]))
        try:
            if isinstance(agent, Unreadable):
                raise agent.error
            results[index] = run(probe, agent, own, site, **parts)
        except (RunError, UsageError) as error:
            errors[index] = error.with_traceback(None)
    site.progress("checkpoints", len(agents), len(agents))
    if not results:
        raise errors[0]
    joined = series.along_checkpoints(results)
    joined.attrs["config"] = json.dumps(store.settings_of(joined) | {"seed": config.seed})
    if failures := [f"checkpoint {index} is left out: {error}" for index, error in errors.items()]:
        joined.attrs["failures"] = "\n".join(failures)
        log.warning("%s", joined.attrs["failures"])
    return joined
