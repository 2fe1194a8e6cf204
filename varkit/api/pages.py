"""The report, for a policy in any form that users have."""

from __future__ import annotations

from collections.abc import Mapping
from pathlib import Path
from typing import Any

from varkit.agents.given import as_agent
from varkit.api.arguments import SETTINGS, AgentSource, configured, entry_point, environment, site_of
from varkit.config.probes import ReportConfig
from varkit.core.progress import Mapper, Progress, reporting
from varkit.reports import Report, make_report
from varkit.simulators import EnvSource


@entry_point(ReportConfig, settings=SETTINGS)
def report(
    agent: AgentSource,
    env: EnvSource | None = None,
    *,
    env_kwargs: Mapping[str, Any] | None = None,
    out: str | Path = "report.html",
    overwrite: bool = False,
    config: ReportConfig | None = None,
    progress: bool | Progress = False,
    mapper: Mapper = map,
    **options: Any,
) -> Report:
    """Write one self-contained page that says which change makes an agent learn faster, and why.

    Args:
        agent: One agent, in any form that `decompose` takes. A folder of checkpoints means its last.
        out: The page. Its datasets are written beside it, and the same call resumes if it was killed.

    Returns:
        The recommendation, the answers and their datasets. In a notebook it shows the page.

    Examples:
        >>> import tempfile, varkit
        >>> problem = varkit.problems.tabular()
        >>> with tempfile.TemporaryDirectory() as folder:
        ...     page = varkit.report(problem.policy, problem.make_env, budget=3e4, out=f"{folder}/page.html")
        >>> [path.name for path in page.paths]
        ['page.html', 'page-decompose.nc', 'page-compare.nc']
    """
    config = configured(config or ReportConfig(), options)
    with reporting(progress) as shown:
        subject = as_agent(agent, environment(env, env_kwargs), config.horizon)
        return make_report(subject, config, Path(out), overwrite, site_of(shown, mapper))
